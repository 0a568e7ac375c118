"""Data written by the release with migrations 001 to 008 (commit 05e3b5c) opens whole in this version.

The files in `release_008/` were produced by that commit, and must never be edited: a `pg_dump --data-only` of its
database, its API responses for that data, its export and its receipts. The worker was stopped before the last two
writes, so the erasure of `carol` and the extraction for `dave` are pending. No row has a TTL.
"""

import json
import os
from pathlib import Path

import asyncpg
import pytest

from tests.integration.gateway.proxy.chat_client import ChatClient, assert_rejected
from tests.integration.memories.helpers import build_prompt_text
from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path, build_tool_call_message, build_tool_result
from tests.support.provider import build_facts_reply
from tests.support.released_schema import create_released_database
from tests.support.stack import TURNKEEP_COMMAND
from tests.support.traces import find_stores_containing
from tests.support.waiting import wait_until
from turnkeep_cli.embedded.process import Process

FIXTURE_DIRECTORY = Path(__file__).with_name("release_008")
ADMIN_KEY = "tk_upgrade_test_admin_key"

LIST_COLUMNS_SQL = """
SELECT attrelid, attnum, attrelid::regclass::text AS table_name, quote_ident(attname) AS column_name
FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
WHERE relnamespace = 'turnkeep'::regnamespace AND relkind = 'r' AND relname <> 'migrations'
    AND attnum > 0 AND NOT attisdropped
"""
DELETE_CALL_RECORDS_SQL = "DELETE FROM turnkeep.idempotency_keys WHERE body_hash = 'tool call'"
# These columns identified the proxy request that was last stored, and held no user data.
DROPPED_COLUMN_NAMES = {"last_request", "last_request_was_retry"}


def read_fixture(name):
    return (FIXTURE_DIRECTORY / name).read_text(encoding="utf-8")


def parse_lines(text):
    return [json.loads(line) for line in text.removesuffix("\n").split("\n")]


def keep_released_fields(actual, released):
    """Remove from `actual` the object fields that were added after the release."""
    if isinstance(actual, dict) and isinstance(released, dict):
        return {name: keep_released_fields(actual[name], released[name]) for name in actual if name in released}
    if isinstance(actual, list) and isinstance(released, list) and len(actual) == len(released):
        return [keep_released_fields(*pair) for pair in zip(actual, released, strict=True)]
    return actual


async def load_values_by_column(url):
    """The keys are each column's table OID and position, which a rename does not change."""
    connection = await asyncpg.connect(url)
    values_by_column = {
        (table_oid, position): await connection.fetch(f"SELECT {column_name} FROM {table_name}")
        for table_oid, position, table_name, column_name in await connection.fetch(LIST_COLUMNS_SQL)
        if column_name not in DROPPED_COLUMN_NAMES
    }
    await connection.close()
    return {column: sorted((row[0] for row in rows), key=repr) for column, rows in values_by_column.items()}


@pytest.fixture
async def released_url(postgres):
    return await create_released_database(postgres.url, read_fixture("data.sql"))


@pytest.fixture
async def upgraded_stack(new_stack, released_url):
    stack = await new_stack(scripted=True, database_url=released_url, cache_url="off", recall="off")  # the old default
    await stack.start_gateway()
    return stack


async def test_turnkeep_migrate_keeps_every_value_of_every_row(released_url, tmp_path):
    released_values = await load_values_by_column(released_url)
    environment = os.environ | {"TURNKEEP_DATABASE_URL": released_url}
    with Process([*TURNKEEP_COMMAND, "migrate"], env=environment, cwd=tmp_path) as process:
        assert process.wait() == 0

    connection = await asyncpg.connect(released_url)
    assert await connection.execute(DELETE_CALL_RECORDS_SQL) == "DELETE 1"  # the only rows that the upgrade adds
    await connection.close()
    upgraded_values = await load_values_by_column(released_url)
    assert sum(len(values) for (_, position), values in released_values.items() if position == 1) == 61
    assert {column: upgraded_values.get(column) for column in released_values} == released_values


async def test_the_api_returns_the_same_responses(upgraded_stack):
    api = await upgraded_stack.create_client(ADMIN_KEY)
    for request in parse_lines(read_fixture("responses.jsonl")):
        response = await api.request_json(request["method"], request["path"], request["body"])
        assert keep_released_fields(response, request["response"]) == request["response"], request["path"]


async def test_keys_keep_their_roles(upgraded_stack):
    app_api = await upgraded_stack.create_client("tk_upgrade_test_app_key")
    revoked_api = await upgraded_stack.create_client("tk_upgrade_test_revoked_key")
    assert len(await app_api.list_turns()) == 7
    assert (await app_api.get("/v1/settings")).status_code == 403
    assert (await revoked_api.get("/v1/settings")).status_code == 401


@pytest.mark.parametrize(("index", "expected_seq"), [(1, 2), (2, 3)], ids=["stored turn", "erased turn"])
async def test_a_retry_of_a_released_request_stores_nothing(upgraded_stack, index, expected_seq):
    api = await upgraded_stack.create_client(ADMIN_KEY)
    seq = await api.append_exchange(
        {1: "I like jazz.", 2: "My locker code is 4417."}[index],
        f"Reply {index}.",
        key=f"key-{index}",
        id=f"turn-{index}",
        created_at=f"2026-03-0{index + 1}T09:00:00+08:00",
        metadata={"index": index},
    )
    assert seq == expected_seq
    assert len(await api.list_turns()) == 7


@pytest.mark.parametrize("erased_path", [USER_PATH, f"{CONVERSATION_PATH}/turns/8"])
async def test_released_tool_loop_cannot_continue_after_its_erasure(upgraded_stack, erased_path):
    api = await upgraded_stack.create_client(ADMIN_KEY)
    upgraded_stack.start_worker()
    await api.erase_and_wait(erased_path)
    async with ChatClient(api) as chat:
        request = chat.send_messages("Look it up.", build_tool_call_message("call-1"), build_tool_result("call-1"))
        await assert_rejected(request, "erased_since_read")


async def test_pending_work_is_finished_and_conversations_continue(upgraded_stack, provider):
    api = await upgraded_stack.create_client(ADMIN_KEY)
    provider.extraction.responder = lambda call: build_facts_reply(("city", "Oslo", "I live in Oslo"))
    assert await find_stores_containing(upgraded_stack, "Erase me later") == {"turns"}
    upgraded_stack.start_worker()

    (receipt,) = await api.list_all("/v1/erasures", user="carol")
    assert (await api.wait_for_receipt(receipt))["removed"]["turns"] == 1
    assert await find_stores_containing(upgraded_stack, "Erase me later") == set()
    assert await wait_until(lambda: api.list_facts(build_path("dave"))) == [("city", "Oslo")]

    assert await api.append_exchange("One more question.") == 9
    await api.flush_user()
    assert (await api.get_context())["summary"]["through"] == 9
    assert "Summary 3 摘要." in provider.summary.calls[-1].text


async def test_the_upgraded_database_exports_the_same_records(upgraded_stack):
    released_records = parse_lines(read_fixture("export.jsonl"))
    records = parse_lines((await upgraded_stack.run_command("export", "--tenant", "shop")).stdout)
    assert keep_released_fields(records, released_records) == released_records


async def test_import_of_released_export_preserves_all_records(new_stack):
    stack = await new_stack()
    assert (await stack.run_command("tenant", "create", "copy")).exit_code == 0
    result = await stack.run_command("import", FIXTURE_DIRECTORY / "export.jsonl", "--tenant", "copy")
    assert result.exit_code == 0, result.stderr

    # The order of users and conversations depends on their salted ids, which differ between tenants.
    def sort_records(text):
        return sorted(
            parse_lines(text), key=lambda record: (record["type"], record.get("user"), record.get("conversation"))
        )

    released_records = sort_records(read_fixture("export.jsonl"))
    records = sort_records((await stack.run_command("export", "--tenant", "copy")).stdout)
    assert keep_released_fields(records, released_records) == released_records


async def test_released_facts_are_listed_as_memories(upgraded_stack):
    api = await upgraded_stack.create_client(ADMIN_KEY)
    memories = await api.list_memories(history=True)
    assert [(memory["key"], memory["text"], memory["current"]) for memory in memories] == [
        ("plan", "premium", True),
        ("city", "Porto", True),
        ("likes", "jazz", True),
        ("city", "Leeds", False),
    ]
    assert memories[1]["sources"] == [{"conversation": "chat", "seq": 4, "quote": "I moved to Porto"}]
    assert len({memory["id"] for memory in memories}) == 4


@pytest.mark.parametrize("origin", ["migration", "replayed receipt", "export and import"])
async def test_fact_deleted_before_the_upgrade_reaches_no_other_conversation(
    upgraded_stack, provider, tmp_path, origin
):
    stack, tenant_name, question = upgraded_stack, "shop", "Am I a nurse?"
    api = await stack.create_client(ADMIN_KEY)
    provider.extraction.responder = lambda call: build_facts_reply(("occupation", "nurse", "I am a nurse"))
    stack.start_worker()
    if origin == "replayed receipt":
        await stack.database.execute(
            "DELETE FROM turnkeep.erasures WHERE scope = 'facts'; "
            "UPDATE turnkeep.conversations SET deleted_spans = '{}', private_seqs = '{}'"
        )
        assert (await stack.run_command("receipts", "replay", FIXTURE_DIRECTORY / "receipts.jsonl")).exit_code == 0
    elif origin == "export and import":
        await stack.run_command("export", "--tenant", tenant_name, "--output", tmp_path / "export.jsonl")
        api = await stack.create_tenant_client()
        tenant_name = api.tenant.name
        assert (await stack.run_command("import", tmp_path / "export.jsonl", "--tenant", tenant_name)).exit_code == 0
    await api.flush_user()
    assert "nurse" not in await build_prompt_text(api, question)

    assert (await stack.run_command("rebuild", "facts", "--tenant", tenant_name, "--yes")).exit_code == 0
    assert "nurse" not in await build_prompt_text(api, question)
    assert await api.list_memory_texts(history=True) == ["Leeds", "Porto", "jazz", "premium"]


async def test_released_receipts_replay(upgraded_stack):
    await upgraded_stack.database.execute("DELETE FROM turnkeep.erasures")
    api = await upgraded_stack.create_client(ADMIN_KEY)

    result = await upgraded_stack.run_command("receipts", "replay", FIXTURE_DIRECTORY / "receipts.jsonl")

    assert result.exit_code == 0, result.stderr
    released_targets = {receipt["id"]: receipt["target"] for receipt in parse_lines(read_fixture("receipts.jsonl"))}
    assert {receipt["id"]: receipt["target"] for receipt in await api.list_all("/v1/erasures")} == released_targets
    assert len(await api.list_turns()) == 7
