"""The routes that append and read turns."""

import asyncio
from unittest.mock import ANY

import pytest

from tests.support.api import (
    CONVERSATION_PATH,
    USER_PATH,
    build_assistant_message,
    build_path,
    build_tool_call_message,
    build_tool_result,
    build_user_message,
    get_contents,
)
from tests.support.waiting import wait_until
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.redis.cache import build_conversation_key


def build_cache_key(api):
    conversation = ConversationRef.from_external_id(UserRef.from_external_id(api.tenant, "ann"), "chat")
    return build_conversation_key(conversation.user.id, conversation.id)


async def keep_turns_only_in_cache(stack, api, *, entry_length):
    """Wait until the cache entry has `entry_length` items, then delete the tenant's turns from PostgreSQL."""
    redis = await stack.connect_redis()

    async def is_entry_complete():
        return await redis.llen(build_cache_key(api)) == entry_length

    await wait_until(is_entry_complete)
    await stack.database.execute(
        "DELETE FROM turnkeep.turns WHERE substr(user_id, 1, 4) = $1", api.tenant.user_id_prefix
    )


async def test_messages_with_equal_timestamps_keep_order_in_cache_and_database(api, stack):
    for index in range(60):
        await api.append_turn(build_user_message(str(index)), created_at="2026-01-01T00:00:00Z")
    expected_contents = [str(index) for index in range(60)]
    assert get_contents(await api.get_messages(last=60)) == expected_contents
    await stack.clear_cache()
    assert get_contents(await api.get_messages(last=60)) == expected_contents
    assert get_contents(await api.get_messages(last=3)) == expected_contents[-3:]


async def test_append_after_cache_expiry_returns_full_window(api, stack):
    await api.append_exchange("one", "1")
    await api.get_messages()
    redis = await stack.connect_redis()
    await wait_until(lambda: redis.delete(build_cache_key(api)))
    await api.append_exchange("two", "2")
    assert get_contents(await api.get_messages()) == ["one", "1", "two", "2"]


async def test_append_extends_cache_entry_that_serves_reads(api, stack):
    await api.append_exchange("one", "1")
    await api.get_messages()
    await api.append_exchange("two", "2")
    await keep_turns_only_in_cache(stack, api, entry_length=4)
    assert get_contents(await api.get_messages()) == ["one", "1", "two", "2"]


async def test_turns_of_one_message_are_read_from_the_cache(api, stack):
    for text in "abcd":
        await api.append_turn(build_user_message(text))
    await api.get_messages()
    await keep_turns_only_in_cache(stack, api, entry_length=6)
    assert get_contents(await api.get_messages(last=3)) == list("bcd")


async def test_concurrent_appends_are_atomic_with_consecutive_seqs(api):
    seqs = await asyncio.gather(*(api.append_exchange(f"q{index}", f"a{index}") for index in range(20)))
    assert sorted(seqs) == list(range(1, 21))
    contents_by_seq = {turn["seq"]: get_contents(turn["messages"]) for turn in await api.list_turns()}
    assert contents_by_seq == {seq: [f"q{index}", f"a{index}"] for index, seq in enumerate(seqs)}


async def test_idempotency_key_deduplicates_concurrent_requests_and_survives_erasure(api):
    assert await asyncio.gather(*(api.append_exchange("hello", key="k") for _ in range(5))) == [1] * 5
    response = await api.post(
        f"{CONVERSATION_PATH}/turns", json={"messages": [build_user_message("other")]}, headers={"Idempotency-Key": "k"}
    )
    assert response.status_code == 409
    assert response.json()["error"]["param"] == "Idempotency-Key"
    assert await api.append_exchange("hello", key="k", path=build_path("ann", "elsewhere")) == 1
    assert len(await api.list_turns()) == 1

    await api.erase_and_wait(USER_PATH)
    assert await api.append_exchange("hello", key="k") == 1
    assert await api.list_turns() == []


async def test_reused_turn_id_replaces_that_turn_and_later_turns(api):
    for external_id in "abc":
        await api.append_exchange(external_id, id=external_id)
    await api.get_messages()
    assert await api.append_exchange("edited", id="b") == 4
    assert get_contents(await api.get_messages())[::2] == ["a", "edited"]
    assert [(turn["seq"], turn["id"]) for turn in await api.list_turns()] == [(1, "a"), (4, "b")]
    assert (await api.request_json("GET", CONVERSATION_PATH))["turns"] == 2


async def test_turn_is_stored_unmodified(api):
    message = {"role": "user", "name": "陈", "content": [{"type": "text", "text": "hi"}], "custom": {"n": [1, 2.5]}}
    await api.append_turn(message, created_at="2024-03-01T00:30:00+08:00", metadata={"trace": 7})
    (turn,) = await api.list_turns()
    assert turn == {
        "seq": 1,
        "id": None,
        "messages": [message],
        "created_at": "2024-03-01T00:30:00+08:00",
        "interrupted": False,
        "metadata": {"trace": 7},
        "previous_replies": [],
        "model": None,
        "usage": None,
    }


async def test_message_list_never_starts_with_tool_result(api):
    await api.append_turn(build_user_message("q"), build_tool_call_message("a", "b"))
    await api.append_turn(build_tool_result("a"), build_tool_result("b"), build_assistant_message("done"))
    assert [len(await api.get_messages(last=last)) for last in range(7)] == [0, 1, 1, 1, 4, 5, 5]


async def test_turns_too_large_to_cache_are_read_from_database(api):
    for index in range(4):
        await api.append_exchange(f"{index} " + "长" * 100_000)
    for _ in range(2):
        assert [text[:2] for text in get_contents(await api.get_messages())[::2]] == ["0 ", "1 ", "2 ", "3 "]


async def test_lists_are_paginated(api):
    for index in range(5):
        await api.append_exchange("hi", path=build_path("ann", f"对话 {index}"))
        await api.append_exchange("hi", path=build_path(f"user{index}", "chat"))
        await api.append_exchange(str(index))
    assert [turn["seq"] for turn in await api.list_all(f"{CONVERSATION_PATH}/turns", limit=2)] == [1, 2, 3, 4, 5]
    conversations = await api.list_all(f"{USER_PATH}/conversations", limit=2)
    assert [conversation["id"] for conversation in conversations] == [
        "对话 0",
        "chat",
        *(f"对话 {index}" for index in range(1, 5)),
    ]
    users = await api.list_all("/v1/users", limit=2)
    assert [user["id"] for user in users] == ["ann", *(f"user{index}" for index in range(5))]


async def test_ids_with_equal_concatenation_do_not_collide(api, stack):
    await api.append_exchange("first", path=build_path("a:b", "c"))
    await api.append_exchange("second", path=build_path("a", "b:c"))
    assert get_contents(await api.get_messages(build_path("a:b", "c")))[0] == "first"
    assert await api.get_messages(build_path("A:b", "c")) == []
    assert await (await stack.create_tenant_client()).get_messages(build_path("a:b", "c")) == []


async def test_unknown_conversation_reads_as_empty(api):
    assert await api.get_messages() == []
    assert await api.list_turns() == []
    assert await api.list_facts() == []
    assert await api.get_context() == {
        "messages": [],
        "tokens": 0,
        "summary": None,
        "facts": [],
        "memories": [],
        "recalled": [],
        "recalled_summaries": [],
        "omitted_turns": 0,
        "recall_omitted": False,
        "read_token": ANY,
        "token_counts": dict.fromkeys(("preamble", "facts", "memories", "summary", "window", "recall"), 0),
    }
    assert (await api.get(CONVERSATION_PATH)).status_code == 404


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [build_user_message("fine"), {"role": "robot", "content": "x"}]}, "messages[1].role"),
        ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].tool_call_id"),
        ({"messages": [build_user_message("x")], "tier": "gold"}, "tier"),
        ({"messages": [build_user_message("x")], "tire": "standard"}, "tire"),
        ({"messages": [build_user_message("x")], "created_at": "2024-03-01T00:30:00"}, "created_at"),
        ({"messages": [build_user_message("x")], "id": ""}, "id"),
        ([], "body"),
    ],
)
async def test_invalid_body_names_field_and_stores_nothing(api, body, field):
    response = await api.post(f"{CONVERSATION_PATH}/turns", json=body)
    assert response.status_code == 400
    assert set(response.json()["error"]) == {"message", "type", "code", "param"}
    assert response.json()["error"]["param"] == field
    assert await api.list_all("/v1/users") == []


async def test_openapi_example_is_a_valid_request(api):
    document = await api.request_json("GET", "/openapi.json")
    fields = document["components"]["schemas"]["AppendTurnRequest"]["properties"]
    assert await api.append_turn(*fields["messages"]["examples"][0]) == 1
    assert (await api.get("/docs")).is_success


async def test_tenant_setting_can_be_overridden_and_reset(api):
    updated_settings = await api.update_settings(summary_every=9, recall="on")
    assert updated_settings["summary_every"] == 9
    assert updated_settings["recall"] is True
    assert await api.update_settings(summary_every=None) == updated_settings | {"summary_every": 5}
