"""What the provider receives from `POST /v1/responses`, what the client receives, and what is stored."""

import asyncio
import json

import openai
import pytest

from tests.integration.gateway.proxy.chat_client import ID_HEADERS, REPLY_CHUNKS, get_last_prompt
from tests.integration.gateway.proxy.responses.responses_client import (
    REASONING_FIELDS,
    RESPONSES_PATH,
    TOOLS,
    WEB_SEARCH_ITEM,
    build_call_output,
    build_references,
    create_response,
    get_last_body,
    get_last_texts,
    list_output_items,
    list_turn_texts,
)
from tests.support.api import (
    CONVERSATION_PATH,
    USER_PATH,
    build_assistant_message,
    build_tool_result,
    build_user_message,
)
from tests.support.provider import API_KEY, ErrorResponse, RawResponse, Reply, build_tool_call
from tests.support.waiting import wait_until

CACHED_PART = {"type": "input_text", "text": "Be brief.", "prompt_cache_breakpoint": {"mode": "explicit"}}
CREATED_EVENT = {"type": "response.created", "response": {"id": "resp_raw", "output": []}}


@pytest.fixture
async def plan_fact(api):
    await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": "gold"})


def build_stream(*events):
    body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return RawResponse(body.encode(), content_type="text/event-stream")


async def test_request_is_forwarded_with_only_model_and_store_added(api, provider):
    content = [CACHED_PART, {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    body = {"input": [{"type": "message", "role": "user", "content": content}], "tools": TOOLS, "vendor_field": [1]}
    await api.request_json("POST", RESPONSES_PATH, body, headers=ID_HEADERS)

    assert get_last_body(provider) == body | {"model": "chat", "store": False}
    assert json.dumps(await api.list_turns()).count("AAAA") == 1


async def test_encrypted_reasoning_is_requested_with_reasoning(chat, provider):
    await create_response(chat, "hi", reasoning={"effort": "low"}, include=["file_search_call.results"])
    assert get_last_body(provider)["include"] == ["file_search_call.results", "reasoning.encrypted_content"]


@pytest.mark.usefixtures("plan_fact")
async def test_memory_extends_instructions_and_is_not_echoed(api, provider, stream):
    body = {"input": "hi", "instructions": "Be brief.", "stream": stream}
    response = await api.post(RESPONSES_PATH, json=body, headers=ID_HEADERS)

    assert get_last_body(provider)["instructions"].startswith("Be brief.\n\n")
    assert "gold" in get_last_body(provider)["instructions"]
    assert get_last_body(provider)["input"] == [build_user_message("hi")]
    assert '"instructions":"Be brief."' in response.text
    assert "gold" not in response.text


@pytest.mark.usefixtures("plan_fact")
async def test_memory_extends_system_item_and_keeps_its_fields(api, chat, provider):
    await create_response(chat, {"type": "message", "role": "developer", "content": [CACHED_PART]}, "hi")
    own_part, memory_part = get_last_body(provider)["input"][0]["content"]
    assert own_part == CACHED_PART
    assert "gold" in memory_part["text"]
    assert await list_turn_texts(api) == [["hi", "Noted."]]


async def test_recall_precedes_text_of_user_item(api, chat, provider):
    await api.append_exchange("The locker code word is marzipan.", path=f"{USER_PATH}/conversations/other")
    await api.flush_user()
    question = "What is the locker code word?"
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": question}]}
    await create_response(chat, item, headers={"X-Recall": "on"})

    recall_part, own_part = get_last_body(provider)["input"][-1]["content"]
    assert "marzipan" in recall_part["text"]
    assert own_part["text"] == question
    assert "marzipan" not in json.dumps(await api.list_turns())


async def test_directives_are_forwarded_and_not_stored(api, chat, provider):
    await create_response(chat, "q1")
    leading_item = {"type": "additional_tools", "role": "developer", "tools": TOOLS}
    trailing_item = {"type": "current_time_reminder", "time": "noon"}
    await create_response(chat, leading_item, "q2", trailing_item)

    assert get_last_body(provider)["input"][0] == leading_item
    assert get_last_body(provider)["input"][-1] == trailing_item
    assert await list_turn_texts(api) == [["q1", "Noted."], ["q2", "Noted."]]


async def test_conversation_moves_between_apis_within_tool_loops(chat, provider):
    calls = [build_tool_call("look_up", id=call_id) for call_id in "ab"]
    provider.chat.enqueue(
        Reply(None, calls[:1], REASONING_FIELDS, items=[WEB_SEARCH_ITEM]), Reply(None, calls[1:]), "r1", "r2"
    )
    await create_response(chat, "q1")
    await chat.send_messages(build_tool_result("a"))
    await create_response(chat, build_call_output("b"))
    await chat.send_messages("q2")

    assert get_last_prompt(provider) == [
        build_user_message("q1"),
        *[
            message
            for call in calls
            for message in (build_assistant_message(None) | {"tool_calls": [call]}, build_tool_result(call["id"]))
        ],
        build_assistant_message("r1"),
        build_user_message("q2"),
    ]
    assert len(provider.chat.calls) == 4


@pytest.mark.parametrize("resends_history", [False, True])
async def test_mcp_approval_is_a_tool_round(api, chat, provider, resends_history):
    request_item = {"type": "mcp_approval_request", "name": "send", "arguments": "{}", "server_label": "mail"}
    provider.chat.enqueue(Reply(items=[request_item]), "Sent.")
    history = [build_user_message("q1"), *list_output_items(await create_response(chat, "q1"))]
    approval = {"type": "mcp_approval_response", "approval_request_id": history[1]["id"], "approve": True}
    await create_response(chat, *history * resends_history, approval)

    assert get_last_body(provider)["input"] == [*history, approval]
    assert len(await api.list_turns()) == 2


async def test_hosted_tool_with_output_item_is_replayed_whole(chat, provider):
    call = {"type": "shell_call", "call_id": "a", "action": {"commands": ["ls"]}, "status": "completed"}
    output = {"type": "shell_call_output", "call_id": "a", "output": [], "status": "completed"}
    provider.chat.enqueue(Reply("r1", fields=REASONING_FIELDS, items=[call, output]))
    first = await create_response(chat, "q1")
    await create_response(chat, "q2", previous_response_id=first.id)
    assert get_last_body(provider)["input"][1:-1] == list_output_items(first)


@pytest.mark.parametrize(
    "item",
    [{"type": "image_generation_call", "result": "A" * 600_000}, {"type": "compaction", "encrypted_content": "A" * 9}],
    ids=lambda item: item["type"],
)
async def test_oversized_or_compaction_item_is_stored_but_not_replayed(api, chat, provider, item):
    provider.chat.enqueue(Reply("r1", items=[item]))
    await create_response(chat, "q1")
    await create_response(chat, "q2")

    assert "AAAA" in json.dumps(await api.list_turns())
    assert "AAAA" not in json.dumps(get_last_body(provider))
    assert get_last_texts(provider) == ["q1", "r1", "q2"]


async def test_large_items_yield_to_text_of_older_turns(chat, provider):
    provider.chat.responder = lambda call: Reply(
        "r", items=[{"type": "image_generation_call", "result": "A" * 450_000}]
    )
    for text in ("q1", "q2", "q3", "q4"):
        await create_response(chat, text, headers={"X-Recall": "off"})

    assert get_last_texts(provider) == ["q1", "r", "q2", "r", "q3", "r", "q4"]
    assert sum("result" in item for item in get_last_body(provider)["input"]) == 2


async def test_invalid_stored_items_are_ignored(api, chat, provider):
    await api.append_turn(build_user_message("q1"), build_assistant_message("r1") | {"turnkeep_items": [7]})
    await create_response(chat, "q2")
    assert get_last_texts(provider) == ["q1", "r1", "q2"]


async def test_reasoning_without_text_does_not_replace_reply(api, chat, provider):
    provider.chat.enqueue("r1", Reply(fields=REASONING_FIELDS, finish_reason="length"))
    for _ in range(2):
        await create_response(chat, "q1", headers={"X-Turn-Id": "t1"})
    assert await list_turn_texts(api) == [["q1", "r1"]]


async def test_repeated_key_returns_stored_response(chat, provider, stream):
    provider.chat.enqueue(Reply("r1", [build_tool_call("look_up", q=1)], REASONING_FIELDS, items=[WEB_SEARCH_ITEM]))
    first, second = [await create_response(chat, "q1", stream=stream, headers={"Idempotency-Key": "k"}) for _ in "12"]

    assert second.id == first.id
    assert list_output_items(second) == list_output_items(first)
    assert len(provider.chat.calls) == 1


async def test_erasure_during_stream_replaces_completed_event_with_error(api, chat, provider):
    provider.chat.enqueue(reply := Reply(REPLY_CHUNKS, pause_after=1))
    body = {"input": "q1", "stream": True}
    request = asyncio.create_task(api.post(RESPONSES_PATH, json=body, headers=ID_HEADERS))
    await reply.gate.wait_for_calls()
    await api.request_json("DELETE", USER_PATH)
    reply.gate.release()

    events = [json.loads(line[5:]) for line in (await request).text.splitlines() if line.startswith("data:")]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[-2:]] == ["response.output_item.done", "error"]
    assert events[-1]["code"] == events[-1]["error"]["code"] == "erased_since_read"
    assert await api.list_turns() == []


async def test_erasure_of_referenced_item_during_reply_is_a_conflict(api, chat, provider):
    first = await create_response(chat, "q1")
    gate = provider.chat.hold_calls()
    request = asyncio.create_task(create_response(chat, "q1", *build_references(first), "q2"))
    await gate.wait_for_calls()
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/1")
    gate.release()

    with pytest.raises(openai.ConflictError):
        await request
    assert await list_turn_texts(api) == [["q2"]]


async def test_broken_stream_stores_text_without_calls(api, chat, provider):
    provider.chat.enqueue(Reply(["Let ", "me"], [build_tool_call("look_up", q="long text")], disconnect_after=3))
    with pytest.raises(openai.APIError) as error_info:
        await create_response(chat, "q1", stream=True)

    assert error_info.value.code == "provider_failed"
    (turn,) = await api.list_turns()
    assert turn["interrupted"]
    assert [item["type"] for item in turn["messages"][1]["turnkeep_items"]] == ["message"]


async def test_disconnect_cancels_provider_request(api, chat, provider):
    provider.chat.enqueue(Reply(REPLY_CHUNKS, pause_after=1))
    async with await chat.responses.create(model="chat", input="q1", stream=True) as events:
        while (await anext(events)).type != "response.output_text.delta":
            pass
    await provider.chat.calls[0].wait_for_disconnect()
    assert await wait_until(lambda: list_turn_texts(api)) == [["q1", "0 "]]


async def test_created_event_is_forwarded_while_provider_is_silent(api, chat, provider):
    await api.append_exchange("q1")
    provider.chat.enqueue(reply := Reply(pause_after=0))
    async with await chat.responses.create(model="chat", input="q2", stream=True) as events:
        assert (await anext(events)).type == "response.created"
        reply.gate.release()
        assert [event.type async for event in events] == ["response.in_progress", "response.completed"]


async def test_failed_response_is_forwarded_and_not_stored(api, provider, stream):
    provider.chat.enqueue(Reply(finish_reason="error"))
    response = await api.post(RESPONSES_PATH, json={"input": "q1", "stream": stream}, headers=ID_HEADERS)
    assert "The scripted response failed." in response.text
    assert await api.list_turns() == []


async def test_api_key_is_redacted_from_error_event(api, provider):
    provider.chat.enqueue(build_stream(CREATED_EVENT, {"type": "error", "message": f"Bad key {API_KEY}."}))
    response = await api.post(RESPONSES_PATH, json={"input": "q1", "stream": True}, headers=ID_HEADERS)
    assert "Bad key [redacted]." in response.text


@pytest.mark.parametrize(
    "error_event",
    [
        {"type": "error", "code": "context_length_exceeded", "message": "Too long."},
        {
            "type": "response.failed",
            "response": {"instructions": "quota", "error": {"code": "context_length_exceeded"}},
        },
    ],
)
async def test_rejection_after_created_event_is_retried(api, provider, error_event):
    await api.append_exchange("q1")
    provider.chat.enqueue(build_stream(CREATED_EVENT, error_event))
    response = await api.post(RESPONSES_PATH, json={"input": "q2", "stream": True}, headers=ID_HEADERS)

    assert response.headers["x-turnkeep-history"] == "reduced"
    assert "resp_raw" not in response.text
    assert await list_turn_texts(api) == [["q1", "Noted."], ["q2", "Noted."]]


@pytest.mark.parametrize("refers_to_items", [False, True], ids=["window", "references"])
async def test_items_of_another_model_are_retried_as_text(chat, provider, refers_to_items, stream):
    provider.chat.enqueue(Reply("r1", fields=REASONING_FIELDS, items=[WEB_SEARCH_ITEM]))
    history = ["q1", *build_references(await create_response(chat, "q1"))] * refers_to_items
    provider.chat.enqueue(ErrorResponse(400, "The encrypted content could not be verified."), "r2")
    response = await create_response(chat, *history, "q2", stream=stream, instructions="Be brief.")

    assert response.output_text == "r2"
    assert all("role" in item and "id" not in item for item in get_last_body(provider)["input"])
    assert "r1" in provider.chat.calls[-1].text
    assert get_last_body(provider)["instructions"] == "Be brief."


@pytest.mark.parametrize("failure", [RawResponse(b"<p>No such item</p>", 404, "text/html"), ErrorResponse(405)])
async def test_provider_without_endpoint_is_a_clear_error(api, chat, provider, failure):
    await api.append_exchange("q1")
    provider.chat.enqueue(failure)
    with pytest.raises(openai.BadRequestError, match="Use Chat Completions") as error_info:
        await create_response(chat, "q2")
    assert error_info.value.code == "responses_api_unsupported"
    assert len(provider.chat.calls) == 1


async def test_unknown_model_error_is_forwarded(chat, provider):
    provider.chat.enqueue(ErrorResponse(404, "The model does not exist."))
    with pytest.raises(openai.NotFoundError, match="The model does not exist"):
        await create_response(chat, "q1")


async def test_unsupported_routes_are_clear_errors(api):
    upgrade_headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    for response in (
        await api.get(RESPONSES_PATH, headers=upgrade_headers),
        await api.get(f"{RESPONSES_PATH}/resp_1"),
        await api.delete(f"{RESPONSES_PATH}/resp_1"),
        await api.post(f"{RESPONSES_PATH}/compact", json={}),
        await api.post("/v1/conversations", json={}),
    ):
        assert response.status_code == 400
        assert response.json()["error"]["code"] == "unsupported_route"


async def test_invalid_request_is_rejected_before_model_call(api, provider):
    for body, param in (
        ([], "body"),
        ({}, "input"),
        ({"input": "hi", "background": True}, "background"),
        ({"input": "hi", "instructions": ["a"]}, "instructions"),
        ({"input": "hi", "previous_response_id": 1}, "previous_response_id"),
        ({"input": "hi", "conversation": "other"}, "conversation"),
        ({"input": "hi", "conversation": {}}, "conversation"),
        ({"input": "hi", "conversation": "chat", "previous_response_id": "resp_1"}, "conversation"),
        ({"input": [{"role": "tool", "content": "hi"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_text"}]}]}, "input[0].content[0].text"),
        ({"input": [build_user_message("hi")] * 1000}, "input"),
    ):
        response = await api.post(RESPONSES_PATH, json=body, headers=ID_HEADERS)
        assert response.status_code == 400
        assert response.json()["error"]["param"] == param
    assert provider.chat.calls == []
