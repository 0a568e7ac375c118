"""Client disconnects and retries, provider failures, and erasures and shutdowns during a reply."""

import asyncio
import os
import signal

import openai
import pytest

from tests.integration.gateway.proxy.chat_client import (
    COMPLETIONS_PATH,
    DEFAULT_REPLY_MESSAGE,
    ID_HEADERS,
    REPLY_CHUNKS,
    RETRY_HEADERS,
    ChatClient,
    assert_stream_rejected,
    get_last_prompt,
    list_turn_messages,
    read_stream_text,
    start_paused_stream,
)
from tests.support.api import CONVERSATION_PATH, USER_PATH, build_assistant_message, build_path, build_user_message
from tests.support.provider import ConnectionDrop, ErrorResponse, RawResponse, Reply, build_tool_call
from tests.support.stored_rows import open_lock_transaction
from tests.support.waiting import is_port_closed, wait_until
from turnkeep_core.domain.identifiers import UserRef


async def test_client_disconnect_mid_stream_stores_partial_text(api, chat, provider):
    response, gate = await start_paused_stream(chat, provider, "count")
    await response.close()

    await (await gate.wait_for_calls()).wait_for_disconnect()
    (turn,) = await wait_until(api.list_turns)
    assert turn["messages"] == [build_user_message("count"), build_assistant_message("0 1 2 ")]
    assert turn["interrupted"] is True


async def test_disconnect_before_first_byte_stores_user_message_once(api, chat, provider):
    gate = provider.chat.hold_calls()
    request_task = asyncio.create_task(chat.send_messages("one", stream=True))
    call = await gate.wait_for_calls()
    request_task.cancel()
    await call.wait_for_disconnect()
    gate.release()
    (turn,) = await wait_until(api.list_turns)
    assert turn["messages"] == [build_user_message("one")]
    assert turn["interrupted"] is True

    await chat.send_messages("one", "two")
    assert get_last_prompt(provider) == [build_user_message("one"), build_user_message("two")]
    assert await list_turn_messages(api) == [
        [build_user_message("one"), build_user_message("two"), DEFAULT_REPLY_MESSAGE]
    ]


async def test_partial_tool_call_is_not_stored(api, chat, provider):
    provider.chat.enqueue(Reply(["Let me look."], [build_tool_call("weather", city="Hangzhou")], disconnect_after=3))
    with pytest.raises(openai.APIError, match="provider"):
        await chat.send_messages("weather?", stream=True)
    (turn,) = await api.list_turns()
    assert turn["messages"] == [build_user_message("weather?"), build_assistant_message("Let me look.")]
    assert turn["interrupted"] is True


@pytest.mark.parametrize("stream_suffix", [b"", b'data: {"choi', b'data: {"error": {"message": "overloaded"}}\n\n'])
async def test_truncated_stream_returns_error_and_stores_interrupted_turn(api, chat, provider, stream_suffix):
    first_event = b'data: {"choices": [{"index": 0, "delta": {"content": "So"}}]}\n\n'
    provider.chat.enqueue(RawResponse(first_event + stream_suffix, content_type="text/event-stream"))
    with pytest.raises(openai.APIError):
        await chat.send_messages("hi", stream=True)
    (turn,) = await api.list_turns()
    assert turn["messages"] == [build_user_message("hi"), build_assistant_message("So")]
    assert turn["interrupted"] is True


@pytest.mark.parametrize("reply", [ConnectionDrop(), RawResponse(b'{"choices": [{"message": {"content": 7}}]}')])
async def test_dropped_connection_or_invalid_response_returns_502(api, provider, reply):
    provider.chat.enqueue(reply)
    response = await api.post(COMPLETIONS_PATH, json={"messages": [build_user_message("hi")]}, headers=ID_HEADERS)
    assert response.status_code == 502
    assert response.json()["error"]["code"] == "provider_failed"
    assert await list_turn_messages(api) == []


async def test_sdk_timeout_and_retry_store_one_turn(api, chat, provider, stream):
    retry_requests = []

    async def extend_retry_timeout(request):
        if request.headers["x-stainless-retry-count"] != "0":
            retry_requests.append(request)
            request.extensions["timeout"] = openai.Timeout(60).as_dict()

    gate = provider.chat.hold_calls()
    chat.max_retries = 1
    chat.http_client.event_hooks["request"].append(extend_retry_timeout)
    request_task = asyncio.create_task(chat.send_messages("hi", stream=stream, timeout=0.5))
    await wait_until(lambda: retry_requests)
    gate.release()
    assert await request_task == "Noted."
    assert await list_turn_messages(api) == [[build_user_message("hi"), DEFAULT_REPLY_MESSAGE]]


async def test_retry_without_key_after_complete_attempt_is_new_turn(api, chat, provider, stream):
    provider.chat.enqueue("First.")
    await chat.send_messages("continue", stream=stream)
    await chat.send_messages("continue", stream=stream, headers=RETRY_HEADERS)
    assert await list_turn_messages(api) == [
        [build_user_message("continue"), build_assistant_message("First.")],
        [build_user_message("continue"), DEFAULT_REPLY_MESSAGE],
    ]


async def test_retry_without_key_continues_interrupted_turn(api, chat, provider):
    gate = provider.chat.hold_calls()
    request_task = asyncio.create_task(chat.send_messages("hi", stream=True))
    await gate.wait_for_calls()
    request_task.cancel()
    await wait_until(api.list_turns)
    gate.release()

    await chat.send_messages("hi", stream=True, headers=RETRY_HEADERS)
    assert get_last_prompt(provider) == [build_user_message("hi")]
    (turn,) = await api.list_turns()
    assert turn["messages"] == [build_user_message("hi"), DEFAULT_REPLY_MESSAGE]
    assert turn["interrupted"] is False


async def test_attempt_overtaken_by_its_retry_stores_nothing(api, chat, provider):
    response, gate = await start_paused_stream(chat, provider, "hi")
    await chat.send_messages("hi", stream=True, headers=RETRY_HEADERS)
    gate.release()
    await assert_stream_rejected(response, "turn_overtaken")
    assert await list_turn_messages(api) == [[build_user_message("hi"), DEFAULT_REPLY_MESSAGE]]


async def test_retry_after_error_does_not_replace_identical_earlier_turn(api, chat, provider):
    provider.chat.enqueue("Part one.", ErrorResponse(429, headers={"Retry-After-Ms": "1"}), "Part two.")
    chat.max_retries = 1
    await chat.send_messages("go on")
    await chat.send_messages("go on")
    assert await list_turn_messages(api) == [
        [build_user_message("go on"), build_assistant_message(f"Part {part}.")] for part in ("one", "two")
    ]


async def test_interrupted_reply_does_not_consume_idempotency_key(api, chat, provider):
    provider.chat.enqueue(Reply(REPLY_CHUNKS, disconnect_after=3))
    with pytest.raises(openai.APIError):
        await chat.send_messages("hi", stream=True, headers={"Idempotency-Key": "k"})
    await chat.send_messages("hi", stream=True, headers={"Idempotency-Key": "k"})
    assert await list_turn_messages(api) == [[build_user_message("hi"), DEFAULT_REPLY_MESSAGE]]


@pytest.mark.parametrize("erased_path", [USER_PATH, CONVERSATION_PATH, f"{CONVERSATION_PATH}/turns"])
@pytest.mark.parametrize("conversation_exists", [False, True])
async def test_in_flight_reply_cannot_restore_erased_data(api, chat, provider, erased_path, conversation_exists):
    if conversation_exists:
        await api.append_exchange("my locker word is plum-7731")
    response, gate = await start_paused_stream(chat, provider, "it is plum-7731")
    await api.erase_and_wait(erased_path)
    await api.append_exchange("a fresh start")

    gate.release()

    await assert_stream_rejected(response, "erased_since_read")
    assert await list_turn_messages(api) == [[build_user_message("a fresh start"), DEFAULT_REPLY_MESSAGE]]


@pytest.mark.parametrize("erased_path", [f"{USER_PATH}/facts/locker", f"{CONVERSATION_PATH}/turns/1"])
async def test_reply_that_may_contain_erased_data_is_not_stored(api, chat, provider, erased_path):
    await api.request_json("PUT", f"{USER_PATH}/facts/locker", {"value": "plum-7731"})
    await api.append_exchange("my other locker word is pear-1377")
    response, gate = await start_paused_stream(chat, provider, "what are my words?")
    await api.erase_and_wait(erased_path)
    gate.release()
    await assert_stream_rejected(response, "erased_since_read")
    assert (await list_turn_messages(api))[-1] == [build_user_message("what are my words?")]


async def test_erasing_another_conversation_does_not_affect_pending_turn(api, chat, provider):
    await api.append_exchange("elsewhere", path=build_path("ann", "other"))
    response, gate = await start_paused_stream(chat, provider, "count")
    await api.erase_and_wait(build_path("ann", "other"))
    gate.release()
    await read_stream_text(response)
    assert await list_turn_messages(api) == [
        [build_user_message("count"), build_assistant_message("".join(REPLY_CHUNKS))]
    ]


async def test_failure_to_store_turn_returns_error(stack, api, chat, provider, stream):
    gate = provider.chat.hold_calls()
    request_task = asyncio.create_task(chat.send_messages("hi", stream=stream))
    await gate.wait_for_calls()
    async with open_lock_transaction(stack.database) as session:
        await session.execute(
            "SELECT turnkeep.lock_user($1, $2)", api.tenant.id, UserRef.from_external_id(api.tenant, "ann").id
        )
        gate.release()
        with pytest.raises(openai.APIError, match="Try again"):
            await request_task
    assert await list_turn_messages(api) == []


async def test_unresponsive_provider_times_out(new_stack, provider):
    stack = await new_stack(scripted=True, model_timeout_seconds=1.5)
    await stack.start_gateway()
    api = await stack.create_tenant_client()
    async with ChatClient(api) as chat:
        await chat.models.list()
        response, _ = await start_paused_stream(chat, provider, "count")
        provider.chat.hold_calls()
        with pytest.raises(openai.InternalServerError, match="TURNKEEP_MODEL_TIMEOUT_SECONDS"):
            await chat.send_messages("hi")
        with pytest.raises(openai.APIError, match="TURNKEEP_MODEL_TIMEOUT_SECONDS"):
            await read_stream_text(response)
    assert await list_turn_messages(api) == [[build_user_message("count"), build_assistant_message("0 1 2 ")]]


async def test_gateway_finishes_streams_after_sigterm(stack, api, provider):
    gateway = await stack.start_gateway()
    async with ChatClient(await stack.create_client(api.key, url=gateway.url)) as chat:
        response, gate = await start_paused_stream(chat, provider, "count")
        os.kill(gateway.pid, signal.SIGTERM)
        await wait_until(lambda: is_port_closed(gateway.port))
        gate.release()
        assert await read_stream_text(response) == "".join(REPLY_CHUNKS[3:])
    await wait_until(lambda: not gateway.is_running)
    assert await list_turn_messages(api) == [
        [build_user_message("count"), build_assistant_message("".join(REPLY_CHUNKS))]
    ]


async def test_streams_run_concurrently(api, chat, provider):
    stream_count = 120  # above the default connection pool size of 100 in aiohttp and httpx
    reply = Reply(REPLY_CHUNKS, pause_after=1)
    provider.chat.responder = lambda call: reply
    request_task = asyncio.gather(*(chat.send_messages(f"{number}", stream=True) for number in range(stream_count)))
    await reply.gate.wait_for_calls(stream_count)
    reply.gate.release()
    await request_task
    assert len(await list_turn_messages(api)) == stream_count
