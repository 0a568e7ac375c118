import asyncio
import json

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
from tests.support.stack import TURNKEEP_COMMAND
from tests.support.stored_rows import lock_rows, open_lock_transaction
from tests.support.waiting import wait_until
from turnkeep import limits
from turnkeep.errors import Unavailable
from turnkeep_cli.importer import conflicts, staging, writer


def encode_turn_record(text="x", **fields):
    return json.dumps(build_turn_record(text, **fields))


async def test_order_timestamps_and_messages_are_preserved(run_cli, api, write_lines):
    edge_case_messages = [
        build_user_message("nul \0, \u2028 and 🙂"),
        build_tool_call_message("a"),
        build_tool_result("a"),
        build_assistant_message("好") | {"unknown": [1.5]},
    ]
    timestamps = [
        "2024-03-01T00:30:00+08:00",
        "2020-01-01T00:00:00Z",
        "2020-01-01T00:00:00Z",
        "2019-01-01T00:00:00.250000Z",
    ]
    records = [build_turn_record(f"turn {index}", created_at=timestamp) for index, timestamp in enumerate(timestamps)]
    records.insert(2, build_turn_record("", messages=edge_case_messages, user="007"))
    result = await run_cli("import", write_lines(*records, build_turn_record("x", user=7)))

    assert result.exit_code == 0
    assert result.stdout.splitlines()[-1] == "Imported 6 turns."
    turns = await api.list_turns()
    assert [turn["seq"] for turn in turns] == [1, 2, 3, 4]
    assert [turn["created_at"] for turn in turns] == timestamps
    assert get_user_texts(turns) == [f"turn {index}" for index in range(4)]
    assert await api.get_messages(build_path("007", "chat")) == edge_case_messages
    assert get_user_texts(await api.list_turns(build_path("7", "chat"))) == ["x"]


async def test_identical_lines_are_separate_turns_and_reimport_adds_only_new_turns(run_cli, api, write_lines):
    for texts, expected_added_count in (("aab", 3), ("aab", 0), ("aabac", 2)):
        result = await run_cli("import", write_lines(*map(build_turn_record, texts)), "--json")
        report = json.loads(result.stdout)
        assert report["turns_added"] == expected_added_count
        assert report["held_turns"] == len(texts) - expected_added_count
        assert get_user_texts(await api.list_turns()) == list(texts)


async def test_import_resumes_after_a_failed_batch(run_cli, api, write_lines, monkeypatch):
    append_imported_turns, batch_succeeds = writer.append_imported_turns, iter([True, True, False, True, True])

    async def fail_third_batch(*arguments):
        if not next(batch_succeeds):
            raise Unavailable("PostgreSQL is unavailable.")
        return await append_imported_turns(*arguments)

    monkeypatch.setattr(staging, "MAX_BATCH_RECORDS", 4)
    monkeypatch.setattr(writer, "append_imported_turns", fail_third_batch)
    texts = list("aaaaaaaaaabcdef")
    path = write_lines(*map(build_turn_record, texts))
    result = await run_cli("import", path)
    assert result.exit_code == 1
    assert "resume the import" in result.stderr
    assert len(await api.list_turns()) == 8

    assert (await run_cli("import", path)).exit_code == 0
    assert get_user_texts(await api.list_turns()) == texts


async def test_import_resumes_after_the_process_is_killed(run_cli, stack, api, write_lines, tmp_path):
    await api.request_json("PUT", build_path("ann", "locked"), {})
    texts = [f"turn {index}" for index in range(staging.MAX_BATCH_RECORDS + 10)]
    path = write_lines(*map(build_turn_record, texts), build_turn_record("last", conversation="locked"))
    arguments = ("import", path, "--skip-models")
    async with open_lock_transaction(stack.database) as connection:
        await lock_rows(connection, api.tenant, "conversations")  # blocks the second batch
        process = await asyncio.create_subprocess_exec(
            *TURNKEEP_COMMAND, *arguments, "--tenant", api.tenant.name, env=stack.environment, cwd=tmp_path
        )
        await wait_until(api.get_messages)
        process.kill()
        await process.wait()

    assert "Imported 11 turns." in (await run_cli(*arguments)).stdout
    assert get_user_texts(await api.list_all(f"{CONVERSATION_PATH}/turns", limit=1000)) == texts


async def test_concurrent_imports_add_each_turn_once(stack, api):
    texts = [f"turn {index}" for index in range(1200)]
    content = "".join(encode_turn_record(text) + "\n" for text in texts).encode()
    results = await asyncio.gather(
        *(stack.run_command("import", "-", "--skip-models", "--json", api=api, stdin=content) for _ in range(2))
    )
    assert sum(json.loads(result.stdout)["turns_added"] for result in results) == 1200
    assert get_user_texts(await api.list_all(f"{CONVERSATION_PATH}/turns", limit=1000)) == texts


async def test_every_invalid_record_is_reported_and_skipped_only_with_skip_bad(run_cli, api, write_lines):
    expected_messages = {
        "{not json": "The line is not valid JSON",
        "[]": "one JSON object",
        encode_turn_record("\ud83d"): "surrogate",
        encode_turn_record(user="a/b"): "user may not hold '/'",
        encode_turn_record(user=None): "$.user",
        encode_turn_record(messages=[]): "1 to 1,000 messages",
        encode_turn_record(messages=[{"role": "robot"}]): "messages[0].role",
        encode_turn_record(previous_replies=[[{"role": "robot"}]]): "previous_replies[0][0].role",
        encode_turn_record(created_at="soon"): "not a valid timestamp",
        encode_turn_record(craeted_at="2024-01-01T00:00:00Z"): "craeted_at",
        encode_turn_record(type="chat"): "type must be",
        encode_turn_record(**{"\x1b[2J": 1}): "\\x1b[2J",
        encode_turn_record(id="one"): "id 'one' is already used on line 1",
        json.dumps({"type": "settings", "settings": {"summary_every": 0}}): "summary_every",
    }
    path = write_lines(build_turn_record("first", id="one"), *expected_messages, "", build_turn_record("last"))
    result = await run_cli("import", path)
    assert result.exit_code == 1
    messages_by_prefix = dict(line.split(": ", 1) for line in result.stderr.splitlines())
    for line_number, expected_message in enumerate(expected_messages.values(), 2):
        assert expected_message in messages_by_prefix[f"line {line_number}"]
    assert len(messages_by_prefix) == len(expected_messages) + 1  # the last line is the command's error
    assert await api.list_turns() == []

    assert (await run_cli("import", path, "--skip-bad")).exit_code == 3
    assert get_user_texts(await api.list_turns()) == ["first", "last"]


@pytest.mark.parametrize(
    ("content", "expected_hint"),
    [
        (encode_turn_record(created_at="2024-03-01 09:30").encode(), "--timezone"),
        (encode_turn_record(created_at="01/02/2024 09:30Z").encode(), "--date-order"),
        (json.dumps(build_turn_record("你好"), ensure_ascii=False).encode("gb18030"), "--encoding"),
        (encode_turn_record().encode("utf-16"), "--encoding"),
        (b"conversation_id,content,type,timestamp\n", "--id-format"),
        (json.dumps([build_turn_record("x")], indent=2).encode(), "jq -c"),
        (json.dumps(build_turn_record("x"), indent=2).encode(), "jq -c"),
        (b"", "is empty"),
    ],
)
async def test_ambiguous_input_aborts_the_import_with_a_hint(run_cli, api, tmp_path, content, expected_hint):
    path = tmp_path / "input"
    path.write_bytes(content)
    result = await run_cli("import", path, "--skip-bad", "--json")
    assert result.exit_code == 1
    assert expected_hint in json.loads(result.stdout)["error"]["message"]
    assert await api.list_turns() == []


async def test_model_call_estimate_matches_the_actual_calls(run_cli, api, provider, write_lines):
    path = write_lines(
        build_turn_record("我昨天拔了牙", created_at="2024-03-01T00:30+08:00"),
        *(build_turn_record(f"turn {index}") for index in range(11)),
        build_turn_record("short", conversation="other"),
    )
    assert "about 3 (1 for summaries, 2 for memories)" in (await run_cli("import", path, "--dry-run")).stdout
    assert await api.list_turns() == []

    await run_cli("import", path)
    await api.flush_user()
    assert len(provider.summary.calls) == 1
    assert len(provider.extraction.calls) == 2
    assert "2024-03-01" in provider.summary.calls[0].text


async def test_skip_models_indexes_turns_without_model_calls(run_cli, api, provider, write_lines):
    path = write_lines(*(build_turn_record(f"kettle {index}", user="bo") for index in range(12)))
    result = await run_cli("import", path, "--skip-models")
    await api.flush_user(build_path("bo"))
    assert "Model calls: none." in result.stdout
    assert provider.summary.calls == []
    assert provider.extraction.calls == []
    assert (await api.request_json("POST", f"{build_path('bo')}/search", {"query": "kettle"}))["data"]


async def test_turns_imported_without_models_are_counted_as_omitted(run_cli, api, write_lines):
    await run_cli("import", write_lines(*(build_turn_record(f"old {index}") for index in range(12))), "--skip-models")
    for index in range(8):
        await api.append_exchange(f"new {index}")
    await api.flush_user()

    context = await api.get_context()
    assert context["summary"]["through"] == 20
    assert context["omitted_turns"] == 12


@pytest.mark.parametrize("conflicting_fields", [{"id": "one"}, {"seq": 1, "created_at": "2020-01-01T00:00:00Z"}])
async def test_existing_turn_is_never_replaced(run_cli, api, write_lines, conflicting_fields):
    await api.append_exchange("existing", id="one")
    path = write_lines(build_turn_record("imported", **conflicting_fields), build_turn_record("after"))
    result = await run_cli("import", path, "--skip-bad")
    assert result.exit_code == 3
    assert "line 1: Conversation 'chat' of user 'ann' already exists" in result.stderr
    assert get_user_texts(await api.list_turns()) == ["existing"]


async def test_tenant_option_overrides_the_tenant_of_the_api_key(run_cli, api, other_api, stack, write_lines):
    path = write_lines(build_turn_record("a"))
    await run_cli("import", path, "--tenant", other_api.tenant.name)
    assert await api.list_turns() == []
    assert get_user_texts(await other_api.list_turns()) == ["a"]
    assert (await run_cli("import", path, "--tenant", "")).exit_code == 1

    result = await run_cli("import", path, api=await stack.create_client("tk_unknown"))
    assert result.exit_code == 1
    assert "--tenant" in result.stderr


@pytest.mark.parametrize("second_conversation", ["chat", "other"])
async def test_undated_turn_does_not_override_a_later_dated_turn(
    run_cli, api, provider, write_lines, second_conversation
):
    provider.extraction.responder = lambda call: build_facts_reply(
        ("city", "Leeds", "I live in Leeds"), ("city", "Porto", "I moved to Porto")
    )
    path = write_lines(
        build_turn_record("I live in Leeds"),
        build_turn_record("I moved to Porto", conversation=second_conversation, created_at="2024-03-01T09:30:00Z"),
    )
    await run_cli("import", path)
    await api.flush_user()
    assert await api.list_facts() == [("city", "Porto")]
    assert "Imported 0 turns." in (await run_cli("import", path)).stdout


async def test_undated_turn_is_in_the_tenants_time_zone(run_cli, api, write_lines):
    await api.update_settings(timezone="Asia/Shanghai")
    await run_cli("import", write_lines(build_turn_record("a")))
    [turn] = await api.list_turns()
    assert turn["created_at"].endswith("+08:00")


@pytest.mark.parametrize("number", ["1709280000.500", "1709280000500.0", "1.7092800005E9"])
async def test_unix_time_is_read_in_any_number_format(run_cli, api, write_lines, number):
    await run_cli("import", write_lines(encode_turn_record(created_at=None).replace("null", number)))
    assert [turn["created_at"] for turn in await api.list_turns()] == ["2024-03-01T08:00:00.500000Z"]


async def test_old_history_is_rejected_by_a_conversation_with_newer_turns(run_cli, api, write_lines):
    await api.append_exchange("live")
    path = write_lines(
        *(build_turn_record("old", conversation=name, created_at="2024-03-01T09:30:00Z") for name in ("other", "chat"))
    )
    result = await run_cli("import", path)
    assert result.exit_code == 1
    assert "line 2: Conversation 'chat' of user 'ann' already has a turn from" in result.stderr
    assert await api.list_turns(build_path("ann", "other")) == []

    assert (await run_cli("import", path, "--skip-bad")).exit_code == 3
    assert get_user_texts(await api.list_turns()) == ["live"]
    assert get_user_texts(await api.list_turns(build_path("ann", "other"))) == ["old"]


async def test_older_turn_is_accepted_only_after_the_last_stored_turn_in_the_file(run_cli, api, write_lines):
    newer, older = (build_turn_record(year, created_at=f"{year}-03-01T09:30:00Z") for year in ("2024", "2023"))
    await run_cli("import", write_lines(newer))
    assert (await run_cli("import", write_lines(older, newer))).exit_code == 1
    assert (await run_cli("import", write_lines(newer, older))).exit_code == 0
    assert get_user_texts(await api.list_turns()) == ["2024", "2023"]


async def test_temporary_turn_is_rejected_by_a_standard_conversation(run_cli, api, write_lines):
    await api.append_exchange("live")
    path = write_lines(
        build_turn_record("a", tier="temporary"),
        build_turn_record("b", conversation="other"),
        build_turn_record("c", conversation="other", tier="temporary"),
    )
    result = await run_cli("import", path)
    assert result.exit_code == 1
    assert "line 1: Conversation 'chat' of user 'ann' has tier 'standard'" in result.stderr
    assert "line 3: Conversation 'other' of user 'ann' has tier 'standard'" in result.stderr


async def test_tier_conflict_after_the_plan_fails_the_import(run_cli, api, write_lines, monkeypatch):
    async def skip_check(*_arguments):
        pass

    monkeypatch.setattr(conflicts, "remove_conflicting_conversations", skip_check)
    await api.append_exchange("live")
    result = await run_cli("import", write_lines(build_turn_record("a"), build_turn_record("b", tier="temporary")))
    assert result.exit_code == 1
    assert "Conversation 'chat' of user 'ann' changed to tier 'standard'" in result.stderr
    assert get_user_texts(await api.list_turns()) == ["live"]


async def test_excess_core_facts_are_rejected_before_any_write(run_cli, api, write_lines):
    await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": "gold"})
    keys = ["plan", *(f"key_{index}" for index in range(limits.MAX_CORE_FACTS))]
    core_facts = [{"type": "core_fact", "user": "ann", "key": key, "value": "x"} for key in keys]
    path = write_lines(build_turn_record("a"), *core_facts)
    result = await run_cli("import", path)
    assert result.exit_code == 1
    assert "line 202: Core fact 'key_199' would exceed the limit of 200" in result.stderr
    assert await api.list_turns() == []
    assert await api.list_facts() == [("plan", "gold")]

    assert (await run_cli("import", path, "--skip-bad")).exit_code == 3
    assert len(await api.list_facts()) == limits.MAX_CORE_FACTS
