"""The mock upstream provider of the proxy benchmark: an ASGI application that runs in a separate process."""

import asyncio
import json
import random

from starlette.types import Receive, Scope, Send

from bench.workload import generate_turn

DONE_EVENT = b"data: [DONE]\n\n"
# The model "paced" streams this many extra chunks at this interval. Any other model responds immediately.
PACED_CHUNK_COUNT, CHUNK_INTERVAL_SECONDS = 100, 0.1


def _encode_completion(object_type: str, **choice: object) -> bytes:
    envelope = {"id": "chatcmpl-1", "object": object_type, "created": 1, "model": "instant"}
    return json.dumps(envelope | {"choices": [{"index": 0, "finish_reason": None, **choice}]}).encode()


def _encode_event(delta: object, finish_reason: str | None = None) -> bytes:
    return b"data: %b\n\n" % _encode_completion("chat.completion.chunk", delta=delta, finish_reason=finish_reason)


_REPLY = generate_turn(random.Random(0))[1]
_COMPLETION_BODY = _encode_completion("chat.completion", message=_REPLY, finish_reason="stop")
_FIRST_CHUNK = _encode_event(_REPLY)
_PACED_CHUNK = _encode_event({"content": " and"})
_LAST_CHUNK = _encode_event({}, "stop") + DONE_EVENT


def _encode_response_event(event_type: str, **fields: object) -> bytes:
    return f"event: {event_type}\ndata: {json.dumps({'type': event_type, **fields})}\n\n".encode()


RESPONSE_ID = "resp_1"
_OUTPUT_PART = {"type": "output_text", "text": _REPLY["content"], "annotations": []}
_OUTPUT_ITEM = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [_OUTPUT_PART]}
_RESPONSE = {
    "id": RESPONSE_ID,
    "object": "response",
    "model": "instant",
    "status": "completed",
    "output": [_OUTPUT_ITEM],
}
_FIRST_RESPONSE_EVENTS = _encode_response_event(
    "response.created", response=_RESPONSE | {"status": "in_progress", "output": []}
) + _encode_response_event("response.output_text.delta", item_id="msg_1", delta=_REPLY["content"])
_LAST_RESPONSE_EVENTS = _encode_response_event("response.output_item.done", item=_OUTPUT_ITEM) + _encode_response_event(
    "response.completed", response=_RESPONSE
)
# By path: the non-streaming body, and the first and the last chunk of a stream.
_REPLIES = {
    "/v1/chat/completions": (_COMPLETION_BODY, _FIRST_CHUNK, _LAST_CHUNK),
    "/v1/responses": (json.dumps(_RESPONSE).encode(), _FIRST_RESPONSE_EVENTS, _LAST_RESPONSE_EVENTS),
}


async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
    """Inspect only a prefix of the body, so that the proxy's longer prompt adds no parsing time here."""
    message = await receive()
    body_prefix = message["body"][:64].replace(b" ", b"")
    while message["more_body"]:
        message = await receive()
        body_prefix = body_prefix or message["body"][:64].replace(b" ", b"")
    is_streaming = b'"stream":true' in body_prefix
    non_streaming_body, first_chunk, last_chunk = _REPLIES[scope["path"]]
    content_type = b"text/event-stream" if is_streaming else b"application/json"
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", content_type)]})
    if is_streaming:
        await send({"type": "http.response.body", "body": first_chunk, "more_body": True})
        for _ in range(PACED_CHUNK_COUNT if b'"paced"' in body_prefix else 0):
            await asyncio.sleep(CHUNK_INTERVAL_SECONDS)
            await send({"type": "http.response.body", "body": _PACED_CHUNK, "more_body": True})
    await send({"type": "http.response.body", "body": last_chunk if is_streaming else non_streaming_body})
