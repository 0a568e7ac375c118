"""A streamed turn has its usage, and the client receives the stream that it asked for."""

import secrets

import pytest

from tests.integration.gateway.proxy.chat_client import COMPLETIONS_PATH, ID_HEADERS
from tests.support.api import build_user_message
from tests.support.provider import DEFAULT_REPLY, ErrorResponse, RawResponse

BODY = {"messages": [build_user_message("hi")], "stream": True}
TEXT_EVENT = b'data: {"model":"chat-2027","choices":[{"delta":{"content":"Hi."},"finish_reason":"stop"}]%b}\n\n'
USAGE_EVENT = b'data: {"choices":[],"usage":{"prompt_tokens":3}}\n\n'
ERROR_EVENT = b'data: {"error":{"message":"Invalid request."}}\n\n'
DONE_EVENT = b"data: [DONE]\n\n"
STREAM_WITH_USAGE = TEXT_EVENT % b',"usage":null' + USAGE_EVENT + DONE_EVENT


@pytest.mark.parametrize("stream_options", [None, {"include_usage": False}, {"include_usage": True}])
async def test_usage_is_stored_and_forwarded_only_on_request(api, provider, stream_options):
    provider.chat.enqueue(RawResponse(STREAM_WITH_USAGE, content_type="text/event-stream"))
    response = await api.post(COMPLETIONS_PATH, json=BODY | {"stream_options": stream_options}, headers=ID_HEADERS)

    is_requested = stream_options == {"include_usage": True}
    assert response.content == (STREAM_WITH_USAGE if is_requested else TEXT_EVENT % b"" + DONE_EVENT)
    assert provider.chat.calls[0].body["stream_options"] == {"include_usage": True}
    (turn,) = await api.list_turns()
    assert turn["model"] == "chat-2027"
    assert turn["usage"] == {"prompt_tokens": 3}


async def test_option_is_omitted_for_model_that_rejects_it(api, provider):
    rejection = ErrorResponse(422, "stream_options: Extra inputs are not permitted.")
    provider.chat.responder = lambda call: rejection if "stream_options" in call.body else DEFAULT_REPLY
    body = BODY | {"model": secrets.token_hex(4)}  # the shared gateway remembers the model
    for _ in range(2):
        response = await api.post(COMPLETIONS_PATH, json=body, headers=ID_HEADERS)
        assert response.content.endswith(DONE_EVENT)
    assert ["stream_options" in call.body for call in provider.chat.calls] == [True, False, False]


@pytest.mark.parametrize("stream_options", [None, {"include_obfuscation": False}])
@pytest.mark.parametrize(
    "rejection",
    [ErrorResponse(400, "Invalid request."), RawResponse(ERROR_EVENT, content_type="text/event-stream")],
    ids=["status", "first event"],
)
async def test_rejection_that_does_not_name_the_option_is_retried_without_it(api, provider, rejection, stream_options):
    def has_option(call):
        return "include_usage" in (call.body.get("stream_options") or {})

    provider.chat.responder = lambda call: rejection if has_option(call) else DEFAULT_REPLY
    body = BODY | {"model": secrets.token_hex(4), "stream_options": stream_options}
    for _ in range(4):
        response = await api.post(COMPLETIONS_PATH, json=body, headers=ID_HEADERS)
        assert response.content.endswith(DONE_EVENT)
        assert "x-turnkeep-history" not in response.headers
        assert provider.chat.calls[-1].body["stream_options"] == stream_options
    assert list(map(has_option, provider.chat.calls[-3:])) == [True, False, False]


async def test_request_for_encrypted_reasoning_is_retried_without_it(chat, provider):
    rejection = ErrorResponse(400, "Invalid request.")
    provider.chat.responder = lambda call: rejection if "include" in call.body else DEFAULT_REPLY
    response = await chat.responses.create(model=secrets.token_hex(4), input="hi", reasoning={"effort": "low"})
    assert response.output_text == DEFAULT_REPLY
