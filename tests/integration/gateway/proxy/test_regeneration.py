"""A regeneration changes only the reply, an edit erases only what it saw, and an overtaken attempt stores nothing."""

import asyncio
from contextlib import suppress

import openai
import pytest

from tests.integration.gateway.proxy.chat_client import (
    DEFAULT_REPLY_MESSAGE,
    REPLY_CHUNKS,
    RETRY_HEADERS,
    assert_stream_rejected,
    get_last_prompt,
    list_turn_messages,
    read_stream_text,
    start_paused_stream,
)
from tests.support.api import (
    CONVERSATION_PATH,
    USER_PATH,
    build_assistant_message,
    build_path,
    build_tool_result,
    build_user_message,
    get_contents,
)
from tests.support.provider import ErrorResponse, Reply, build_facts_reply, build_tool_call
from tests.support.traces import find_stores_containing
from tests.support.waiting import wait_until

FIRST_EXCHANGE = [build_user_message("Q1"), DEFAULT_REPLY_MESSAGE]
STREAMED_REPLY = "".join(REPLY_CHUNKS)


@pytest.fixture(params=["inferred", "by turn id"])
async def regeneration(request, chat, provider):
    """Store the turns Q1 and Q2, and return the arguments of a request that regenerates the reply to Q2."""
    headers = {"X-Turn-Id": "second"} if request.param == "by turn id" else {}
    provider.chat.enqueue("Noted.", "Old reply.")
    await chat.send_messages("Q1")
    await chat.send_messages(*FIRST_EXCHANGE, "Q2", headers=headers)
    return (*FIRST_EXCHANGE, "Q2"), headers


async def list_contents(api, path=CONVERSATION_PATH):
    return [get_contents(messages) for messages in await list_turn_messages(api, path)]


async def list_receipts(api):
    return await api.list_all("/v1/erasures")


async def test_regeneration_keeps_position_and_time_and_leaves_no_receipt(api, chat, provider, regeneration, stream):
    messages, headers = regeneration
    _, old_turn = await api.list_turns()
    provider.chat.enqueue("Second reply.", "Third reply.")
    for _ in range(2):
        await chat.send_messages(*messages, headers=headers, stream=stream)

    _, turn = await api.list_turns()
    assert turn["seq"] == old_turn["seq"]
    assert turn["created_at"] == old_turn["created_at"]
    assert get_contents(turn["messages"]) == ["Q2", "Third reply."]
    expected_replies = [] if headers else [["Old reply."], ["Second reply."]]
    assert [get_contents(reply) for reply in turn["previous_replies"]] == expected_replies
    assert await list_receipts(api) == []


async def test_old_reply_leaves_prompts_summaries_and_search(api, chat, provider, regeneration):
    messages, headers = regeneration
    await api.update_settings(summary_every=1)
    provider.chat.enqueue("About zeppelins.", "About submarines.")
    await chat.send_messages(*messages, headers=headers)
    await api.append_exchange("Q3")
    await api.flush_user()
    assert "zeppelins" in (await api.get_context())["summary"]["text"]
    await api.erase_and_wait(f"{CONVERSATION_PATH}/turns/3")

    await chat.send_messages(*messages, headers=headers)

    for _ in ("before the workers run", "after"):
        assert "zeppelins" not in str((await api.get_context())["messages"])
        assert (await api.request_json("POST", f"{USER_PATH}/search", {"query": "zeppelins"}))["data"] == []
        assert "submarines" in str(await api.request_json("POST", f"{USER_PATH}/search", {"query": "submarines"}))
        await api.flush_user()
    assert "submarines" in (await api.get_context())["summary"]["text"]


@pytest.mark.parametrize("erased_seq", [2, 3], ids=["turn", "merged tool round"])
async def test_previous_replies_include_tool_rounds_and_are_erased(stack, api, chat, provider, erased_seq):
    call = build_tool_call("lookup", id="call-1")
    call_message = {"role": "assistant", "content": None, "tool_calls": [call]}
    provider.chat.enqueue("Noted.", Reply(tool_calls=[call]), "It is quince-5521.")
    await chat.send_messages("Q1")
    await chat.send_messages(*FIRST_EXCHANGE, "Q2")
    await chat.send_messages(*FIRST_EXCHANGE, "Q2", call_message, build_tool_result("call-1"))

    await chat.send_messages(*FIRST_EXCHANGE, "Q2")

    _, turn = await api.list_turns()
    assert turn["previous_replies"] == [
        [call_message, build_tool_result("call-1"), build_assistant_message("It is quince-5521.")]
    ]
    await api.erase_and_wait(f"{CONVERSATION_PATH}/turns/{erased_seq}")
    assert await find_stores_containing(stack, "quince-5521") == set()


async def test_regeneration_cut_short_keeps_old_reply(api, chat, provider, regeneration):
    messages, headers = regeneration
    provider.chat.enqueue(Reply(REPLY_CHUNKS, disconnect_after=3))
    with pytest.raises(openai.APIError):
        await chat.send_messages(*messages, headers=headers, stream=True)
    assert await list_contents(api) == [["Q1", "Noted."], ["Q2", "Old reply."]]


async def test_regeneration_stopped_before_first_token_keeps_old_reply(stack, api, chat, provider, regeneration):
    messages, headers = regeneration
    gate = provider.chat.hold_calls()
    request_task = asyncio.create_task(chat.send_messages(*messages, headers=headers, stream=True))
    await gate.wait_for_calls()
    request_task.cancel()
    count_attempts_sql = "SELECT count(*) FROM turnkeep.idempotency_keys WHERE user_id > $1 AND user_id < $2"
    await wait_until(lambda: stack.database.fetchval(count_attempts_sql, *api.tenant.user_id_bounds))
    assert await list_contents(api) == [["Q1", "Noted."], ["Q2", "Old reply."]]


async def test_later_of_two_overlapping_regenerations_wins(api, chat, provider, regeneration):
    messages, headers = regeneration
    response, gate = await start_paused_stream(chat, provider, *messages, headers=headers)
    provider.chat.enqueue("Later reply.")
    await chat.send_messages(*messages, headers=headers)
    gate.release()
    await assert_stream_rejected(response, "turn_overtaken")
    assert await list_contents(api) == [["Q1", "Noted."], ["Q2", "Later reply."]]


async def test_overlapping_regenerations_that_finish_in_order_both_commit(api, chat, provider, regeneration):
    messages, headers = regeneration
    streams = [await start_paused_stream(chat, provider, *messages, headers=headers) for _ in range(2)]
    for response, gate in streams:
        gate.release()
        await read_stream_text(response)
    assert await list_contents(api) == [["Q1", "Noted."], ["Q2", STREAMED_REPLY]]


async def test_question_sent_during_regeneration_stays_after_it(api, chat, provider, regeneration):
    messages, headers = regeneration
    response, gate = await start_paused_stream(chat, provider, *messages, headers=headers)
    await chat.send_messages("Q3")
    gate.release()
    await read_stream_text(response)
    assert await list_contents(api) == [["Q1", "Noted."], ["Q2", STREAMED_REPLY], ["Q3", "Noted."]]
    assert await list_receipts(api) == []


@pytest.mark.parametrize("erased_path", ["/turns/2", "/turns?from=2", "/turns", ""])
async def test_turn_erased_during_its_regeneration_stays_erased(api, chat, provider, regeneration, erased_path):
    messages, headers = regeneration
    response, gate = await start_paused_stream(chat, provider, *messages, headers=headers)
    await api.erase_and_wait(CONVERSATION_PATH + erased_path)
    gate.release()
    await assert_stream_rejected(response, "erased_since_read")
    assert "Q2" not in str(await api.list_turns())


async def test_regeneration_does_not_fence_another_conversation(api, chat, provider, regeneration):
    messages, headers = regeneration
    provider.extraction.responder = lambda call: build_facts_reply(("likes", "Q1", "Q1"), ("likes", "Q2", "Q2"))
    await api.flush_user()
    response, gate = await start_paused_stream(chat, provider, "other", headers={"X-Conversation-Id": "b"})
    await chat.send_messages(*messages, headers=headers)
    gate.release()
    await read_stream_text(response)
    assert await list_contents(api, build_path("ann", "b")) == [["other", STREAMED_REPLY]]


@pytest.mark.parametrize("headers", [{}, {"X-Turn-Id": "paris"}], ids=["inferred", "by turn id"])
@pytest.mark.parametrize("has_moved", [False, True], ids=["fact deleted", "fact superseded"])
async def test_regeneration_does_not_restate_facts(api, chat, provider, headers, has_moved):
    cities = {"I live in Paris": "Paris", "I moved to Berlin": "Berlin"}
    provider.extraction.responder = lambda call: build_facts_reply(
        *[("city", city, quote) for quote, city in cities.items() if quote in call.messages[-1]["content"]]
    )
    await chat.send_messages("Q1")
    await chat.send_messages(*FIRST_EXCHANGE, "I live in Paris.", headers=headers)
    await api.flush_user()
    if has_moved:
        await api.append_exchange("I moved to Berlin.", path=build_path("ann", "other"))
    else:
        await api.erase_and_wait(f"{USER_PATH}/facts/city")

    await chat.send_messages(*FIRST_EXCHANGE, "I live in Paris.", headers=headers)

    await api.flush_user()
    assert await api.list_facts() == ([("city", "Berlin")] if has_moved else [])


async def test_same_text_from_another_speaker_is_new_turn(api, chat):
    await chat.send_messages("Q1")
    for name in ("alice", "bob"):
        await chat.send_messages(*FIRST_EXCHANGE, build_user_message("+1") | {"name": name})
    assert [messages[0].get("name") for messages in await list_turn_messages(api)] == [None, "alice", "bob"]


async def test_example_that_equals_stored_exchange_loses_no_reply(api, chat, provider):
    provider.chat.enqueue("Noted.", "One.", "Two.")
    await chat.send_messages("Q1")
    for _ in range(2):
        await chat.send_messages(*FIRST_EXCHANGE, "next")
    _, turn = await api.list_turns()
    assert get_contents(turn["messages"]) == ["next", "Two."]
    assert turn["previous_replies"] == [[build_assistant_message("One.")]]


async def test_regeneration_by_id_erases_later_turns_with_one_receipt(api, chat):
    await chat.send_messages("Q1", headers={"X-Turn-Id": "first"})
    await chat.send_messages("Q2")
    await chat.send_messages("Q1", headers={"X-Turn-Id": "first"})
    assert [turn["seq"] for turn in await api.list_turns()] == [1]
    (receipt,) = await list_receipts(api)
    assert receipt["reason"] == "replaced"
    assert receipt["target"]["first_seq"] == 2


async def test_edit_erases_only_turns_that_it_saw(api, chat, provider):
    await chat.send_messages("Q1", headers={"X-Turn-Id": "first"})
    await chat.send_messages("Q2")
    response, gate = await start_paused_stream(chat, provider, "Q1 edited", headers={"X-Turn-Id": "first"})
    await chat.send_messages("Q3")
    gate.release()
    await read_stream_text(response)
    assert await list_contents(api) == [["Q3", "Noted."], ["Q1 edited", STREAMED_REPLY]]


@pytest.mark.parametrize("headers", [{}, {"X-Turn-Id": "later"}, {"Idempotency-Key": "later"}])
async def test_edit_fences_later_reply_that_may_quote_old_text(api, chat, provider, headers):
    await chat.send_messages("My number is 5521.", headers={"X-Turn-Id": "first"})
    response, gate = await start_paused_stream(chat, provider, "Repeat it.", headers=headers)
    await chat.send_messages("I have no number.", headers={"X-Turn-Id": "first"})
    gate.release()
    await assert_stream_rejected(response, "erased_since_read")
    assert await list_contents(api) == [["I have no number.", "Noted."]]


@pytest.mark.parametrize("headers", [{}, {"X-Turn-Id": "first"}, {"Idempotency-Key": "first"}])
async def test_stalled_attempt_that_breaks_after_its_retry_changes_nothing(api, chat, provider, headers):
    stalled_reply = Reply(REPLY_CHUNKS, pause_after=2, disconnect_after=3)
    provider.chat.enqueue(stalled_reply)
    stalled_response = await chat.create_completion("Q1", stream=True, headers=headers)
    await stalled_reply.gate.wait_for_calls()
    await chat.send_messages("Q1", stream=True, headers=headers | RETRY_HEADERS)
    await chat.send_messages("Q2")
    await chat.send_messages("Q3")

    stalled_reply.gate.release()

    await assert_stream_rejected(stalled_response, "turn_overtaken")
    assert await list_contents(api) == [["Q1", "Noted."], ["Q2", "Noted."], ["Q3", "Noted."]]


async def test_tool_round_of_replaced_reply_is_not_stored(api, chat, provider):
    call = build_tool_call("lookup", id="call-1")
    provider.chat.enqueue(Reply(tool_calls=[call]))
    await chat.send_messages("Q1", headers={"X-Turn-Id": "first"})
    call_message = {"role": "assistant", "content": None, "tool_calls": [call]}
    response, gate = await start_paused_stream(chat, provider, "Q1", call_message, build_tool_result("call-1"))
    await chat.send_messages("Q1", headers={"X-Turn-Id": "first"})
    assert get_last_prompt(provider) == [build_user_message("Q1")]
    gate.release()
    await assert_stream_rejected(response, "turn_overtaken")
    assert await list_contents(api) == [["Q1", "Noted."]]


@pytest.mark.parametrize(
    ("first_reply", "headers", "retry_headers"),
    [
        (Reply(["It ", "is ", "cut"], disconnect_after=2), {"Idempotency-Key": "key-1"}, {}),
        (Reply(["It ", "is ", "cut"], disconnect_after=2), {}, RETRY_HEADERS),
        ("A lost response.", {}, RETRY_HEADERS),
    ],
)
async def test_retry_keeps_turns_that_followed_its_first_attempt(
    api, chat, provider, first_reply, headers, retry_headers
):
    headers = headers | {"X-Turn-Id": "first"}
    provider.chat.enqueue(first_reply)
    with suppress(openai.APIError):
        await chat.send_messages("Q1", stream=True, headers=headers)
    await chat.send_messages("Q2")
    await chat.send_messages("Q1", stream=True, headers=headers | retry_headers)
    assert await list_contents(api) == [["Q1", "Noted."], ["Q2", "Noted."]]


@pytest.mark.parametrize("failure", [ErrorResponse(503), Reply(["It ", "is ", "cut"], disconnect_after=2)])
async def test_second_retry_keeps_turns_that_followed_the_first_attempt(api, chat, provider, failure):
    headers = {"X-Turn-Id": "first"}
    await chat.send_messages("Q1", stream=True, headers=headers)  # the client does not receive this response
    await chat.send_messages("Q2")
    provider.chat.enqueue(failure)
    with pytest.raises(openai.APIError):
        await chat.send_messages("Q1", stream=True, headers=headers | RETRY_HEADERS)
    await chat.send_messages("Q1", stream=True, headers=headers | RETRY_HEADERS)
    assert await list_contents(api) == [["Q1", "Noted."], ["Q2", "Noted."]]


async def test_second_retry_does_not_undo_an_edit(api, chat, provider):
    headers = {"X-Turn-Id": "first"}
    await chat.send_messages("Q1", headers=headers)
    provider.chat.enqueue(ErrorResponse(503))
    with pytest.raises(openai.InternalServerError):
        await chat.send_messages("Q1", headers=headers | RETRY_HEADERS)
    await chat.send_messages("Edited", headers=headers)
    with pytest.raises(openai.ConflictError):
        await chat.send_messages("Q1", headers=headers | RETRY_HEADERS)
    assert await list_contents(api) == [["Edited", "Noted."]]


async def test_empty_regeneration_keeps_the_stored_reply(api, chat, provider, regeneration, stream):
    messages, headers = regeneration
    provider.chat.enqueue("")
    await chat.send_messages(*messages, headers=headers, stream=stream)
    assert await list_contents(api) == [["Q1", "Noted."], ["Q2", "Old reply."]]


async def test_reply_that_is_continued_twice_keeps_its_question(api, chat, provider):
    parts = ["One.", "Two.", "Three."]
    provider.chat.enqueue(*parts)
    for part_count in range(3):
        prefill = map(build_assistant_message, parts[:part_count])
        await chat.send_messages("Q1", *prefill, headers={"X-Turn-Id": "first"})
    assert await list_contents(api) == [["Q1", *parts]]
