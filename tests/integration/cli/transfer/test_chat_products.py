"""Titles, agents, usage and the sidebar's order in an export and an import."""

import pytest

from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path
from tests.support.import_records import build_turn_record
from tests.support.provider import build_facts_reply
from tests.support.time_travel import advance_time

MODEL_CALL = {"model": "chat-2027", "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


async def list_sidebar(api):
    conversations = await api.list_all(f"{USER_PATH}/conversations", order="recent", limit=1)
    return [(item["id"], item["title"], item["agent"], item["preview"]) for item in conversations]


async def test_the_sidebar_survives_a_round_trip(api, other_api, export_user, import_file):
    await api.append_exchange("Fractions?", path=build_path("ann", "a"), agent="tutor")
    await api.append_exchange("Soup?", path=build_path("ann", "b"))
    await api.append_exchange("Trains?", path=build_path("ann", "c"))
    await api.append_exchange("Decimals?", path=build_path("ann", "a"))
    await api.request_json("PATCH", build_path("ann", "b"), {"title": "晚饭\x00"})
    await api.request_json("PUT", build_path("ann", "empty"), {"title": "New", "agent": "chef"})
    await import_file(await export_user(api), api=other_api)
    assert await list_sidebar(other_api) == await list_sidebar(api)

    await other_api.append_exchange("Bread?", path=build_path("ann", "b"))
    assert [conversation for conversation, *_ in await list_sidebar(other_api)] == ["b", "empty", "a", "c"]


async def test_conversations_with_equal_times_are_each_listed_once(api, write_lines, import_file):
    records = [build_turn_record("Hi.", conversation=name, created_at="2024-03-01T00:00:00Z") for name in "abc"]
    await import_file(write_lines(*records))
    assert sorted(conversation for conversation, *_ in await list_sidebar(api)) == list("abc")


async def test_model_and_usage_survive_a_round_trip(api, other_api, write_lines, export_user, import_file):
    await import_file(write_lines(build_turn_record("Hi.", **MODEL_CALL)))
    await import_file(await export_user(api), api=other_api)
    (turn,) = await other_api.list_turns()
    assert turn.items() >= MODEL_CALL.items()


async def test_memories_keep_their_agent(stack, api, other_api, provider, export_user, import_file):
    provider.extraction.responder = lambda call: build_facts_reply(("city", "Lyon", "I live in Lyon"))
    await api.request_json("PUT", build_path("ann", "shared"), {})
    await api.request_json("PUT", CONVERSATION_PATH, {"agent": "tutor", "ttl_seconds": 3600})
    await api.append_exchange("I live in Lyon")
    await api.request_json("POST", f"{USER_PATH}/memories", {"text": "Is vegan", "agent": "chef"})
    await api.flush_user()
    await advance_time(stack.database, api.tenant, hours=2)

    await import_file(await export_user(api), api=other_api)
    agents_by_text = {memory["text"]: memory["agent"] for memory in await other_api.list_memories()}
    assert agents_by_text == {"Lyon": "tutor", "Is vegan": "chef"}


async def test_a_memory_without_an_agent_gets_that_of_its_source(api, write_lines, import_file):
    source = {"user": "ann", "conversation": "chat", "seq": 1, "stated_at": "2024-03-01T00:00:00Z"}
    memory_record = {"type": "memory", "text": "Is vegan", **source}
    await import_file(write_lines(build_turn_record("I am vegan", seq=1, agent="chef"), memory_record))
    assert [memory["agent"] for memory in await api.list_memories()] == ["chef"]


@pytest.mark.parametrize(
    "records",
    [
        [build_turn_record("a", conversation="stored", agent="chef")],
        [build_turn_record("a", agent="tutor"), build_turn_record("b", agent="chef")],
        [
            {"type": "conversation", "user": "ann", "conversation": "chat", "tier": "standard", "agent": "chef"},
            build_turn_record("a"),
        ],
        [build_turn_record("a", agent="a/b")],
    ],
    ids=["stored conversation", "later turn", "first turn has none", "invalid id"],
)
async def test_a_bad_agent_is_reported_before_anything_is_written(api, run_cli, write_lines, records):
    await api.request_json("PUT", build_path("ann", "stored"), {"agent": "tutor"})
    result = await run_cli("import", write_lines(build_turn_record("valid", conversation="other"), *records))
    assert result.exit_code != 0
    assert "agent" in result.stderr
    assert await list_sidebar(api) == [("stored", None, "tutor", None)]
