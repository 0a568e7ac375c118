"""Extracts the assistant message of the first choice from a chat completion, streaming or non-streaming."""

import re
import secrets
import time
from typing import Any, override

from starlette.responses import Response

from turnkeep.errors import TurnkeepError
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.messages import ChatMessage, remove_items
from turnkeep_gateway.http.responses import JsonResponse, build_error_response
from turnkeep_gateway.proxy.delta_merger import DeltaMerger
from turnkeep_gateway.proxy.interfaces import ReplyReader
from turnkeep_gateway.proxy.provider_json import parse_json_object, repair_surrogates
from turnkeep_gateway.proxy.sse import encode_event, extract_event_data

# The `finish_reason` values with which a provider reports a failure inside a 200 response.
_FAILURE_FINISH_REASONS = ("error", "insufficient_system_resource")
# With `include_usage`, OpenAI adds this field to every chunk. Inside a string, its quotes would be escaped.
_NULL_USAGE_PATTERN = re.compile(rb', ?"usage": ?null')


class ChatReplyReader(ReplyReader):
    def __init__(
        self, requested_model: str = "", *, is_stream_requested: bool = False, hides_usage: bool = False
    ) -> None:
        """`hides_usage` removes what `include_usage` adds to a stream, for a client that did not set that option."""
        super().__init__(requested_model, is_stream_requested=is_stream_requested)
        self._hides_usage = hides_usage
        self._merger = DeltaMerger()
        self._message: ChatMessage | None = None  # of a non-streaming response

    @override
    def read_body(self, body: bytes) -> bytes:
        completion = parse_json_object(body)
        choice = _get_first_choice(completion)
        if isinstance(choice.get("message"), dict) and choice.get("finish_reason") not in _FAILURE_FINISH_REASONS:
            self._message, self.is_complete = choice["message"], True
            self._read_model_call(completion)
        return body

    @override
    def read_event(self, event: bytes) -> bytes:
        if (data := extract_event_data(event)).startswith(b"[DONE]"):
            self.is_complete, self.is_terminated = not self.has_error, True
            return event
        chunk = parse_json_object(data)
        choice = _get_first_choice(chunk)
        if isinstance(delta := choice.get("delta"), dict):
            self._merger.add_delta(delta)
        self._read_model_call(chunk)
        if chunk.get("error"):
            self.has_error = self.is_terminated = True
        elif choice.get("finish_reason") in _FAILURE_FINISH_REASONS:
            self.has_error = True
        elif choice.get("finish_reason"):
            self.is_complete = True
        if not (self._hides_usage and "usage" in chunk) or self.is_terminated:
            return event
        return b"" if chunk["usage"] and not chunk.get("choices") else _NULL_USAGE_PATTERN.sub(b"", event)

    @override
    def build_replies(self) -> list[ChatMessage]:
        message = self._merger.build_object() if self._message is None else self._message
        if not self.is_complete:
            message = {name: value for name, value in message.items() if name == "content" or isinstance(value, str)}
        return [_normalize_message(message)] if self.is_complete or message.get("content") else []

    @override
    def build_error_event(self, error: TurnkeepError) -> bytes:
        return encode_event(bytes(build_error_response(error).body))

    @override
    def build_stored_response(self, replies: list[ChatMessage]) -> Response:
        reply = remove_items(replies[-1])
        envelope = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": self.requested_model,
        }
        finish_reason = "tool_calls" if reply.get("tool_calls") else "stop"
        if not self.is_stream_requested:
            choice = {"index": 0, "message": reply, "finish_reason": finish_reason}
            usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
            return JsonResponse(envelope | {"object": "chat.completion", "choices": [choice], "usage": usage})

        delta = dict(reply)
        if tool_calls := reply.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(tool_calls)]
        choices = ({"delta": delta, "finish_reason": None}, {"delta": {}, "finish_reason": finish_reason})
        chunks = [
            encode_json(envelope | {"object": "chat.completion.chunk", "choices": [{"index": 0, **choice}]})
            for choice in choices
        ]
        return Response(b"".join(map(encode_event, (*chunks, b"[DONE]"))), media_type="text/event-stream")


def _normalize_message(reply: dict[str, Any]) -> ChatMessage:
    """Make `reply` valid as input. Providers return `tool_calls: []` and null `content`, but reject both."""
    message = {"role": "assistant", "content": None} | {
        name: value for name, value in reply.items() if name != "role" and value not in (None, [])
    }
    match message["content"]:
        case [{"type": "text", "text": str(text), **other_fields}] if not other_fields:
            message["content"] = text
    if isinstance(tool_calls := message.get("tool_calls"), list):
        message["tool_calls"] = _normalize_tool_calls(tool_calls)
    elif not message["content"] and "function_call" not in message:
        message["content"] = ""
    normalized_message: ChatMessage = repair_surrogates(message)
    return normalized_message


def _normalize_tool_calls(items: list[Any]) -> list[dict[str, Any]]:
    """An item that names no function, such as a signature that was streamed alone, belongs to the adjacent call."""
    calls: list[dict[str, Any]] = []
    for item in items:
        if isinstance(item, dict):
            fields = {name: value for name, value in item.items() if name != "index"}
            if calls and not (_is_tool_call(fields) and _is_tool_call(calls[-1])):
                calls[-1] = fields | calls[-1] if _is_tool_call(calls[-1]) else calls[-1] | fields
            else:
                calls.append(fields)
    return [call | {"id": call.get("id") or ""} for call in calls]


def _is_tool_call(item: dict[str, Any]) -> bool:
    function = item.get("function") or item.get("custom")
    return bool(item.get("id") or (isinstance(function, dict) and any(function.values())))


def _get_first_choice(completion: dict[str, Any]) -> dict[str, Any]:
    choices = completion.get("choices")
    for choice in choices if isinstance(choices, list) else ():
        if isinstance(choice, dict) and not choice.get("index"):
            return choice
    return {}
