"""Forwarding of bodies and headers, API key redaction, and request validation."""

import json
import subprocess
import sys

import openai
import pytest

from tests.integration.gateway.proxy.chat_client import COMPLETIONS_PATH, ID_HEADERS, list_turn_messages
from tests.support.api import build_assistant_message, build_user_message
from tests.support.provider import API_KEY, ErrorResponse, RawResponse

REQUEST_BODY = {"messages": [build_user_message("hi")]}
SSE_CONTENT_TYPE = "text/event-stream"
DELTA_EVENT = b'data:{"choices":[{"index":0,"delta":{"content":"Hi"},"finish_reason":"stop"}]}'


@pytest.mark.parametrize(
    "reply",
    [
        RawResponse(b'\n\n{ "choices": [{"message": {"content": "H\\u0069"}}], "cost": 1.10 }'),
        RawResponse(
            b": waiting\r\n\r\n" + DELTA_EVENT + b"\r\n\r\ndata: [DONE]\r\n\r\n: bye\n", content_type=SSE_CONTENT_TYPE
        ),
        RawResponse(DELTA_EVENT + b"\n\ndata: [DONE]", content_type=SSE_CONTENT_TYPE),
        RawResponse(DELTA_EVENT + b"\n\n", content_type=SSE_CONTENT_TYPE),
    ],
)
async def test_response_body_is_forwarded_unchanged(api, provider, reply):
    provider.chat.enqueue(reply)
    response = await api.post(COMPLETIONS_PATH, json=REQUEST_BODY, headers=ID_HEADERS)
    assert response.content == reply.body
    assert response.headers["content-type"] == reply.content_type
    (turn,) = await api.list_turns()
    assert turn["messages"] == [build_user_message("hi"), build_assistant_message("Hi")]
    assert turn["interrupted"] is False


async def test_stream_with_wrong_content_type_is_stored(api, chat, provider):
    provider.chat.enqueue(RawResponse(DELTA_EVENT + b"\n\ndata: [DONE]\n\n", content_type="text/plain"))
    assert await chat.send_messages("hi", stream=True) == "Hi"
    assert await list_turn_messages(api) == [[build_user_message("hi"), build_assistant_message("Hi")]]


async def test_extra_fields_are_forwarded_and_model_has_default(api, provider):
    fields = {"temperature": 0.1, "enable_thinking": False, "tools": [{"type": "function"}], "seed": 2**63 - 1}
    await api.request_json("POST", COMPLETIONS_PATH, REQUEST_BODY | fields, headers=ID_HEADERS)
    await api.request_json("POST", COMPLETIONS_PATH, REQUEST_BODY | {"model": "other"}, headers=ID_HEADERS)
    assert provider.chat.calls[0].body == REQUEST_BODY | fields | {"model": "chat"}
    assert provider.chat.calls[1].body["model"] == "other"


async def test_client_api_key_and_ids_are_not_forwarded(api, chat, provider):
    private_headers = {"X-User-Id": "secret-user", "X-Conversation-Id": "secret-chat", "Cookie": "secret=1"}
    await chat.send_messages(
        "hi", headers=private_headers | {"X-Turn-Id": "secret-turn", "Idempotency-Key": "secret-key"}
    )
    (call,) = provider.chat.calls
    assert call.headers["authorization"] == f"Bearer {API_KEY}"
    assert "secret" not in repr(call)
    assert api.key not in repr(call)


@pytest.mark.parametrize(
    "reply",
    [
        ErrorResponse(401, f"Incorrect API key provided: {API_KEY}.", headers={"X-Key": API_KEY}),
        RawResponse(json.dumps({"error": {"message": API_KEY}}).encode()),
        RawResponse(b'data: {"error": {"message": "%b"}}\n\n' % API_KEY.encode(), content_type=SSE_CONTENT_TYPE),
    ],
)
async def test_provider_error_stores_nothing_and_redacts_api_key(api, provider, reply):
    provider.chat.enqueue(reply)
    response = await api.post(COMPLETIONS_PATH, json=REQUEST_BODY, headers=ID_HEADERS)
    assert response.status_code == reply.status
    assert "[redacted]" in response.text
    assert API_KEY not in f"{response.text} {response.headers}"
    assert await list_turn_messages(api) == []


async def test_rate_limit_status_and_retry_after_are_forwarded(api, chat, provider, stream):
    provider.chat.enqueue(ErrorResponse(429, "Slow down.", headers={"Retry-After": "7"}))
    with pytest.raises(openai.RateLimitError, match="Slow down") as error_info:
        await chat.send_messages("hi", stream=stream)
    assert error_info.value.response.headers["retry-after"] == "7"
    assert len(provider.chat.calls) == 1
    assert await list_turn_messages(api) == []


async def test_model_list_is_forwarded(chat):
    assert [model.id async for model in chat.models.list()] == ["chat", "memory"]


async def test_headers_are_documented_in_openapi(api):
    operation = (await api.request_json("GET", "/openapi.json"))["paths"][COMPLETIONS_PATH]["post"]
    assert {*ID_HEADERS, "X-Memory", "X-Turn-Id"} <= {parameter["name"] for parameter in operation["parameters"]}


@pytest.mark.parametrize(
    ("headers", "body", "param"),
    [
        ({"X-Conversation-Id": "chat"}, REQUEST_BODY, "X-User-Id"),
        ({"X-User-Id": "ann"}, REQUEST_BODY, "X-Conversation-Id"),
        (ID_HEADERS | {"X-User-Id": "a%2Fb"}, REQUEST_BODY, "X-User-Id"),
        (ID_HEADERS | {"X-User-Id": "%ff"}, REQUEST_BODY, "X-User-Id"),
        ([*ID_HEADERS.items(), ("X-User-Id", "bob")], REQUEST_BODY, "X-User-Id"),
        (ID_HEADERS | {"X-Turn-Id": "%00"}, REQUEST_BODY, "X-Turn-Id"),
        (ID_HEADERS | {"X-Memory": "of"}, REQUEST_BODY, "X-Memory"),
        (ID_HEADERS | {"X-Memory-Scope": "all"}, REQUEST_BODY, "X-Memory-Scope"),
        (ID_HEADERS | {"Idempotency-Key": "k" * 5_000}, REQUEST_BODY, "Idempotency-Key"),
        (ID_HEADERS, [], "body"),
        (ID_HEADERS, {"messages": []}, "messages"),
        (ID_HEADERS, {"messages": ["hi"]}, "messages[0]"),
        (ID_HEADERS, {"messages": [build_user_message("hi"), build_user_message(1)]}, "messages[1].content"),
        (ID_HEADERS, {"messages": [build_user_message("hi")] * 1_000}, "messages"),
    ],
)
async def test_invalid_request_is_rejected_before_model_call(api, provider, headers, body, param):
    response = await api.post(COMPLETIONS_PATH, json=body, headers=headers)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param
    assert provider.chat.calls == []


async def test_disabled_proxy_error_names_required_setting(new_stack):
    stack = await new_stack()
    await stack.start_gateway()
    api = await stack.create_tenant_client()
    for response in (
        await api.post(COMPLETIONS_PATH, json=REQUEST_BODY, headers=ID_HEADERS),
        await api.get("/v1/models"),
    ):
        assert response.status_code == 400
        assert "TURNKEEP_MODEL" in response.json()["error"]["message"]


def test_importing_gateway_does_not_import_openai_sdk():
    script = "import sys, turnkeep_gateway.app; sys.exit('openai' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
