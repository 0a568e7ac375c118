import json
import re
import stat

import pytest

from tests.support.api import (
    CONVERSATION_PATH,
    USER_PATH,
    build_assistant_message,
    build_path,
    build_tool_call_message,
    build_tool_result,
    build_user_message,
)
from tests.support.import_records import build_turn_record, get_user_texts
from tests.support.provider import build_facts_reply
from tests.support.time_travel import advance_time
from turnkeep_cli.commands import export
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.repositories import erasures, exports

TEMPORARY_PATH = build_path("ann", "temporary")
EMPTY_PATH = build_path("ann", "empty")
SECOND_USER_CONVERSATION_PATH = build_path("陈 007", "chat")
CONVERSATION_PATHS = [CONVERSATION_PATH, TEMPORARY_PATH, EMPTY_PATH, SECOND_USER_CONVERSATION_PATH]


@pytest.fixture
def export_path(tmp_path):
    return tmp_path / "export.jsonl"


@pytest.fixture
async def populated_tenant(api, provider, stack):
    """Store data for every line type of an export, along with erased turns and an expired conversation."""
    cities = {"I live in Suzhou": "Suzhou", "I moved to Chengdu": "Chengdu", "I live in Lyon": "Lyon"}
    provider.extraction.responder = lambda call: build_facts_reply(
        *(("city", city, quote) for quote, city in cities.items())
    )
    await api.update_settings(summary_every=3, standard_ttl_seconds=None)
    await api.request_json("PUT", build_path("ann", "expired"), {"ttl_seconds": 3600})
    await api.append_exchange("I live in Lyon", path=build_path("ann", "expired"), created_at="2023-01-01T00:00:00Z")
    await api.append_exchange("I live in Suzhou", created_at="2024-03-01T00:30:00+08:00", id="first", metadata={"a": 1})
    await api.append_exchange("to be erased")
    await api.append_turn(build_user_message("look it up"), build_tool_call_message("a"), build_tool_result("a"))
    await api.append_exchange("I moved to Chengdu")
    await api.append_exchange("also erased")
    for seq in (2, 5):
        await api.erase_and_wait(f"{CONVERSATION_PATH}/turns/{seq}")
    await api.append_exchange("a secret", path=TEMPORARY_PATH, tier="temporary")
    await api.request_json("PUT", EMPTY_PATH, {"ttl_seconds": 99_999, "metadata": {"title": "none"}})
    await api.append_exchange("你好", path=SECOND_USER_CONVERSATION_PATH)
    await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": "gold"})
    await api.flush_user()
    await api.flush_user(build_path("陈 007"))
    await advance_time(stack.database, api.tenant, hours=2)
    provider.reset()


async def read_tenant_state(api):
    field_names = ("tier", "ttl_seconds", "metadata", "turns")
    conversations = [await api.request_json("GET", path) for path in CONVERSATION_PATHS]
    return {
        "turns": [await api.list_turns(path) for path in CONVERSATION_PATHS],
        "conversations": [[conversation[name] for name in field_names] for conversation in conversations],
        "contexts": [(await api.get_context(path))["messages"] for path in CONVERSATION_PATHS],
        "facts": await api.list_all(f"{USER_PATH}/facts", history=True),
        "settings": await api.request_json("GET", "/v1/settings"),
    }


async def test_import_into_empty_tenant_reproduces_the_state_without_model_calls(
    run_cli, api, other_api, populated_tenant, provider, export_path
):
    expected_state = await read_tenant_state(api)
    assert {fact["value"] for fact in expected_state["facts"]} == {"Lyon", "Suzhou", "Chengdu", "gold"}
    assert (await api.get_context())["summary"]
    assert (await run_cli("export", "-o", export_path)).exit_code == 0
    assert stat.S_IMODE(export_path.stat().st_mode) == 0o600

    for _ in range(2):
        result = await run_cli("import", export_path, "--tenant", other_api.tenant.name)
        await other_api.flush_user()
        await other_api.update_settings()  # makes the gateway reload the tenant's settings
        assert result.exit_code == 0
        assert "Model calls: none." in result.stdout
        assert await read_tenant_state(other_api) == expected_state
    assert provider.summary.calls == []
    assert provider.extraction.calls == []

    assert await other_api.append_exchange("next") == 6
    await other_api.erase_and_wait(f"{CONVERSATION_PATH}/turns/4")
    assert ("city", "Chengdu") not in await other_api.list_facts(history=True)


async def test_page_size_does_not_change_the_exported_lines(run_cli, populated_tenant, export_path, monkeypatch):
    await run_cli("export", "-o", export_path)
    expected_lines = sorted(export_path.read_text().splitlines()[1:])

    for name in ("LIST_USERS_SQL", "LIST_CONVERSATIONS_SQL", "LIST_TURNS_SQL", "LIST_STATEMENTS_SQL"):
        monkeypatch.setattr(exports, name, re.sub(r"LIMIT \d+", "LIMIT 1", getattr(exports, name)))
    assert (await run_cli("export", "-o", export_path)).exit_code == 0
    assert sorted(export_path.read_text().splitlines()[1:]) == expected_lines


async def test_import_into_source_tenant_adds_nothing_and_restores_no_erased_turn(
    run_cli, api, populated_tenant, export_path
):
    await run_cli("export", "-o", export_path)
    await api.erase_and_wait(f"{CONVERSATION_PATH}/turns/4")
    await api.flush_user()
    expected_state = await read_tenant_state(api)
    assert "Imported 0 turns." in (await run_cli("import", export_path)).stdout
    assert await read_tenant_state(api) == expected_state


async def test_previous_replies_are_imported_and_exported(run_cli, api, write_lines):
    previous_replies = [[build_tool_call_message("a"), build_tool_result("a")], [build_assistant_message("Old.")]]
    await run_cli(
        "import", write_lines(build_turn_record("a", previous_replies=previous_replies), build_turn_record("b"))
    )
    assert [turn["previous_replies"] for turn in await api.list_turns()] == [previous_replies, []]

    _, first_turn, second_turn, *_ = map(json.loads, (await api.get(f"{USER_PATH}/export")).text.splitlines())
    assert first_turn["previous_replies"] == previous_replies
    assert "previous_replies" not in second_turn


async def test_export_time_precedes_an_erasure_that_has_not_committed(stack, api, monkeypatch):
    monkeypatch.setattr(exports, "_MAX_WRITE_POLLS", 2)
    user = UserRef.from_external_id(api.tenant, "ann")
    async with stack.database.open_transaction() as session:
        erasure = await session.fetchrow(erasures.ERASE_USERS_SQL, api.tenant.id, [user.id], None)
        assert await exports.get_export_time(stack.database) < erasure["cutoff"]


async def test_user_export_excludes_other_users_and_erased_data(run_cli, stack, api, populated_tenant):
    response = await api.get(f"{USER_PATH}/export")
    lines = [json.loads(line) for line in response.text.splitlines()]
    assert response.headers["content-type"] == "application/x-ndjson"
    assert {line["type"] for line in lines} == {"export", "turn", "summary", "conversation", "fact", "core_fact", "end"}
    assert {line.get("user") for line in lines} == {"ann", None}
    assert "erased" not in response.text
    assert (await stack.run_command("export", "--user", "ann", api=api)).stdout.endswith(
        response.text.partition("\n")[2]
    )
    assert (await run_cli("export", "--user", "")).exit_code == 1

    await api.request_json("DELETE", USER_PATH)
    start_line, end_line = map(json.loads, (await api.get(f"{USER_PATH}/export")).text.splitlines())
    assert start_line.keys() == {"type", "version", "exported_at"}
    assert end_line == {"type": "end"}


async def test_truncated_export_is_rejected(run_cli, api, other_api, export_path, write_lines):
    await api.append_exchange("hello")
    await run_cli("export", "-o", export_path)
    result = await run_cli("import", write_lines(*export_path.read_text().splitlines()[:-1]), api=other_api)
    assert result.exit_code == 1
    assert "is truncated" in result.stderr
    assert await other_api.list_turns() == []


async def test_settings_are_not_applied_to_a_tenant_with_users(run_cli, api, write_lines):
    await api.append_exchange("hello")
    path = write_lines({"type": "settings", "settings": {"max_age_seconds": 1}}, build_turn_record("more"))
    assert "are not applied: max_age_seconds" in (await run_cli("import", path)).stdout
    assert (await api.update_settings())["max_age_seconds"] is None
    assert get_user_texts(await api.list_turns()) == ["hello", "more"]


async def test_failed_export_preserves_the_existing_output_file(run_cli, export_path, monkeypatch):
    def raise_disk_full(_lines):
        raise OSError(28, "No space left on device")

    export_path.write_text("previous export\n")
    monkeypatch.setattr(export, "encode_lines", raise_disk_full)
    result = await run_cli("export", "-o", export_path)
    assert result.exit_code == 1
    assert "No space left" in result.stderr
    assert [path.read_text() for path in export_path.parent.iterdir()] == ["previous export\n"]
