"""Erasing an agent: its conversations and memories disappear at once, and nothing restores them."""

from contextlib import asynccontextmanager, nullcontext

import pytest
from openai import InternalServerError

from tests.integration.gateway.proxy.chat_client import (
    RETRY_HEADERS,
    ChatClient,
    assert_rejected,
    assert_stream_rejected,
    read_stream_text,
    start_paused_stream,
)
from tests.integration.memories.conftest import MemoryScript
from tests.integration.memories.helpers import ALLERGY, BEES, MEMORIES_PATH, state_memories
from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path, build_user_message, get_contents
from tests.support.provider import ErrorResponse
from tests.support.stored_rows import open_lock_transaction
from tests.support.time_travel import advance_time
from tests.support.traces import find_stores_containing
from tests.support.waiting import wait_until
from turnkeep_core.repositories import api_keys

AGENT_PATH = f"{USER_PATH}/agents/tutor"


@pytest.fixture
async def chat(api):
    async with ChatClient(api) as chat:
        yield chat


@pytest.fixture
def pause_deletion(stack):
    """Hold a lock that each deletion step needs first, and that no request does."""

    @asynccontextmanager
    async def hold_lock():
        async with open_lock_transaction(stack.database) as session:
            await session.execute("LOCK turnkeep.cleanups IN EXCLUSIVE MODE")
            yield

    return hold_lock


async def list_conversation_ids(api):
    return sorted(conversation["id"] for conversation in await api.list_all(f"{USER_PATH}/conversations"))


async def test_agent_is_hidden_at_once_and_then_deleted_from_every_store(api, stack, provider, marker, pause_deletion):
    MemoryScript(provider)
    expired_path = build_path("ann", "expired")
    await api.request_json("PUT", expired_path, {"agent": marker, "ttl_seconds": 3600})
    await state_memories(api, f"I used to visit {marker}.", path=expired_path)
    await state_memories(api, f"I study {marker} on Mondays.", agent=marker)
    await state_memories(api, ALLERGY, path=build_path("ann", "shared"))
    await state_memories(api, BEES, path=build_path("ann", "other"), agent="coach")
    await api.request_json("POST", MEMORIES_PATH, {"text": f"Likes {marker}", "agent": marker})
    for index in range(60):  # more than one page
        await api.request_json("PUT", build_path("ann", f"empty{index}"), {"agent": marker})
    await advance_time(stack.database, api.tenant, hours=2)
    assert marker in str(await api.get_context())

    async with pause_deletion():
        receipt = await api.request_json("DELETE", f"{USER_PATH}/agents/{marker}")
        assert await list_conversation_ids(api) == ["other", "shared"]
        assert await api.list_memory_texts(history=True) == [ALLERGY, BEES]
        assert marker not in str((await api.get_context(agent=marker, input="What do I study?"))["messages"])
        assert marker not in (await api.get(f"{USER_PATH}/export")).text

    receipt = await api.wait_for_receipt(receipt)
    assert receipt["scope"] == "agent"
    assert receipt["removed"]["memories"] == 3
    assert receipt["removed"]["conversations"] >= 61
    assert await find_stores_containing(stack, marker) <= {"users"}  # the sweep clears `erased_agents`

    async def is_marker_deleted():
        return not await find_stores_containing(stack, marker)

    await wait_until(is_marker_deleted)
    assert await api.list_memory_texts(history=True) == [ALLERGY, BEES]


async def test_writes_after_the_erasure_survive_it(api, stack, marker, pause_deletion):
    await api.append_exchange(marker, agent="tutor")
    async with pause_deletion():
        receipt = await api.request_json("DELETE", AGENT_PATH)
        assert await api.append_exchange("A new start.", agent="tutor") == 1
        await api.request_json("POST", MEMORIES_PATH, {"text": BEES, "agent": "tutor"})
    assert (await api.wait_for_receipt(receipt))["removed"]["turns"] == 1
    assert await find_stores_containing(stack, marker) == set()
    assert get_contents(await api.get_messages()) == ["A new start.", "Noted."]
    assert await api.list_memory_texts() == [BEES]


async def test_shared_memories_survive_although_the_agent_had_the_only_conversation(api, stack, provider):
    MemoryScript(provider)
    await api.request_json("PUT", CONVERSATION_PATH, {"ttl_seconds": 3600})
    await state_memories(api, ALLERGY)
    await api.append_exchange("Hi", path=build_path("ann", "lesson"), agent="tutor")
    await advance_time(stack.database, api.tenant, hours=2)
    await api.request_json("DELETE", AGENT_PATH)
    assert await api.list_memory_texts() == [ALLERGY]


@pytest.mark.parametrize("is_cascade_done", [False, True])
async def test_streamed_reply_is_rejected(api, chat, provider, pause_deletion, is_cascade_done):
    await api.append_exchange("secret", agent="tutor")
    response, gate = await start_paused_stream(chat, provider, "What did I say?")
    async with nullcontext() if is_cascade_done else pause_deletion():
        await (api.erase_and_wait(AGENT_PATH) if is_cascade_done else api.request_json("DELETE", AGENT_PATH))
        gate.release()
        await assert_stream_rejected(response, "erased_since_read")
    assert await list_conversation_ids(api) == []


async def test_first_reply_of_a_conversation_is_rejected(api, chat, provider):
    response, gate = await start_paused_stream(chat, provider, "secret", headers={"X-Agent-Id": "tutor"})
    await api.erase_and_wait(AGENT_PATH)
    gate.release()
    await assert_stream_rejected(response, "erased_since_read")


@pytest.mark.parametrize("agent", [None, "coach"])
async def test_reply_of_another_agent_is_stored(api, chat, provider, agent):
    await api.append_exchange("secret", path=build_path("ann", "lesson"), agent="tutor")
    await api.append_exchange("Hello.", agent=agent)
    response, gate = await start_paused_stream(chat, provider, "What did I say?")
    await api.erase_and_wait(AGENT_PATH)
    gate.release()
    await read_stream_text(response)
    assert len(await api.list_turns()) == 2


@pytest.mark.parametrize("is_cascade_done", [False, True])
async def test_retry_that_names_no_agent_is_rejected(api, chat, provider, pause_deletion, is_cascade_done):
    await api.append_exchange("Hello.", agent="tutor")
    provider.chat.enqueue(ErrorResponse(503))
    with pytest.raises(InternalServerError):
        await chat.send_messages("secret")
    async with nullcontext() if is_cascade_done else pause_deletion():
        await (api.erase_and_wait(AGENT_PATH) if is_cascade_done else api.request_json("DELETE", AGENT_PATH))
        await assert_rejected(chat.send_messages("secret", headers=RETRY_HEADERS), "erased_since_read")


async def test_read_token_of_a_new_conversation_is_rejected(api):
    await api.request_json("POST", MEMORIES_PATH, {"text": BEES, "agent": "tutor"})
    read_token = (await api.get_context(agent="tutor"))["read_token"]
    await api.erase_and_wait(AGENT_PATH)
    body = {"messages": [build_user_message("Hi")], "read_token": read_token}
    assert (await api.post(f"{CONVERSATION_PATH}/turns", json=body)).json()["error"]["code"] == "erased_since_read"


async def test_every_receipt_names_the_key_that_requested_it(api, stack):
    (key,) = await api_keys.list_keys(stack.database, api.tenant)
    for text in ("First.", "Edited."):
        await api.append_exchange(text, id="turn")
    for path in ("/turns/2", "/turns/9", "/turns?from=2", "/turns", ""):
        await api.request_json("DELETE", CONVERSATION_PATH + path)
    for path in (f"{USER_PATH}/facts/plan", MEMORIES_PATH, AGENT_PATH, USER_PATH):
        await api.request_json("DELETE", path)
    await api.request_json("POST", "/v1/erasures", {"users": ["bob"]})
    assert [receipt["requested_by"] for receipt in await api.list_all("/v1/erasures")] == [key.id] * 11
