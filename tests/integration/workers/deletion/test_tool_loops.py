"""Erasing a turn erases its tool rounds, and fences the rest of its loop permanently."""

from contextlib import suppress

import pytest

from tests.integration.gateway.proxy.chat_client import ChatClient, assert_rejected, list_turn_messages
from tests.support.api import (
    CONVERSATION_PATH,
    USER_PATH,
    build_assistant_message,
    build_tool_call_message,
    build_tool_result,
    build_user_message,
)
from tests.support.provider import Reply, build_memories_reply, build_tool_call
from tests.support.search import search_contents
from tests.support.time_travel import advance_time
from tests.support.traces import find_stores_containing
from tests.support.waiting import wait_until
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.repositories.erasures import get_receipt, replay_erasure
from turnkeep_core.repositories.turn_erasures import open_tool_loop_erasures

REPLY = build_assistant_message("Reply")
REDACTED_MESSAGES = [build_tool_result("a", "[…]"), build_user_message("And Lisbon?"), REPLY]

COUNT_KEYS_SQL = """
SELECT count(*) FROM turnkeep.idempotency_keys WHERE user_id > $1 AND user_id < $2 AND expires_at <= now()
"""


@pytest.fixture
async def chat(api):
    async with ChatClient(api) as chat:
        yield chat


async def list_seqs(api):
    return [turn["seq"] for turn in await api.list_turns()]


async def append_interleaved_loop(api, question, marker):
    """Turn 3 belongs to another request."""
    await api.append_turn(build_user_message(question), build_tool_call_message("a"))
    await api.append_turn(build_tool_result("a", marker), build_tool_call_message("b"))
    await api.append_exchange("Unrelated.")
    await api.append_turn(build_tool_result("b", marker), build_assistant_message(marker))


@pytest.mark.parametrize(("erased_seq", "expected_seqs"), [(1, [3]), (2, [1, 3]), (3, [1, 2, 4]), (4, [1, 2, 3])])
async def test_erasing_a_turn_erases_its_later_rounds(api, erased_seq, expected_seqs):
    await append_interleaved_loop(api, "Question", "found")
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/{erased_seq}")
    assert await list_seqs(api) == expected_seqs


@pytest.mark.parametrize("erased", ["turn", "memory with its sources"])
async def test_no_store_has_a_round_once_the_receipt_is_done(api, stack, provider, marker, erased):
    question = f"I keep my savings in {marker}"
    provider.extraction.responder = lambda call: build_memories_reply((question, question))
    await append_interleaved_loop(api, question, marker)
    await api.flush_user()
    (memory,) = await api.list_memories()
    path = f"{CONVERSATION_PATH}/turns/1" if erased == "turn" else f"{USER_PATH}/memories/{memory['id']}?sources=true"
    await api.erase_and_wait(path)
    assert await find_stores_containing(stack, marker) == set()
    assert await list_seqs(api) == [3]


async def append_loop_with_shared_turn(api, marker):
    await api.append_turn(build_user_message("Question"), build_tool_call_message("a"))
    await api.append_turn(build_tool_result("a", marker), build_user_message("And Lisbon?"), REPLY)


async def test_result_before_a_user_message_is_erased_with_its_question(api, stack, provider, marker):
    await api.update_settings(summary_every=1)
    await append_loop_with_shared_turn(api, marker)
    await api.flush_user()
    await api.get_context()
    await api.erase_and_wait(f"{CONVERSATION_PATH}/turns/1")
    assert await find_stores_containing(stack, marker) == set()
    assert await list_turn_messages(api) == [REDACTED_MESSAGES]

    await api.flush_user()
    assert await search_contents(api, marker) == []
    assert "And Lisbon?" in await search_contents(api, "Lisbon")


async def test_replayed_receipt_erases_the_result_before_a_user_message(api, stack, marker):
    await append_loop_with_shared_turn(api, marker)
    conversation = ConversationRef.from_external_id(UserRef.from_external_id(api.tenant, "ann"), "chat")
    with suppress(RuntimeError):  # the rollback stands for a restore
        async with stack.database.open_transaction() as session:
            (erasure,) = await open_tool_loop_erasures(session, conversation, 1)
            receipt = await get_receipt(session, api.tenant, erasure["id"])
            raise RuntimeError
    await replay_erasure(stack.database, api.tenant, receipt)
    assert await list_turn_messages(api) == [REDACTED_MESSAGES]


@pytest.mark.parametrize("erased_path", [USER_PATH, CONVERSATION_PATH, f"{CONVERSATION_PATH}/turns/1"])
@pytest.mark.parametrize("is_erased_first", [True, False])
async def test_round_is_rejected_long_after_its_call(api, stack, chat, provider, erased_path, is_erased_first):
    async def has_no_expired_keys():
        return not await stack.database.fetchval(COUNT_KEYS_SQL, *api.tenant.user_id_bounds)

    provider.chat.enqueue(Reply(tool_calls=[build_tool_call("lookup", id="a")]))
    await chat.send_messages("secret")
    if is_erased_first:
        await api.erase_and_wait(erased_path)
    await advance_time(stack.database, api.tenant, days=40 if is_erased_first else 20)
    await wait_until(has_no_expired_keys)
    if not is_erased_first:
        await api.erase_and_wait(erased_path)
    request = chat.send_messages("secret", build_tool_call_message("a"), build_tool_result("a"))
    await assert_rejected(request, "erased_since_read")
