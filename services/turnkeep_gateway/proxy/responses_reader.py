"""Extracts the output of a Responses API response, streaming or non-streaming."""

import json
from typing import Any, override

import msgspec
from starlette.responses import Response

from turnkeep.errors import BadRequest, TurnkeepError
from turnkeep_core.application.chat.errors import ProviderFailedError
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.messages import ChatMessage
from turnkeep_core.domain.response_items import Item, convert_output_to_messages
from turnkeep_gateway.http.responses import ErrorDetail, JsonResponse
from turnkeep_gateway.proxy.interfaces import ReplyReader
from turnkeep_gateway.proxy.provider_json import parse_json_object, repair_surrogates
from turnkeep_gateway.proxy.rejections import is_unknown_endpoint
from turnkeep_gateway.proxy.responses_replay import build_response_object, iter_response_events
from turnkeep_gateway.proxy.sse import encode_event, extract_event_data, replace_event_data

_PREAMBLE_EVENT_TYPES = ("response.created", "response.queued", "response.in_progress")
# Like the `finish_reason` "length", a response that reached `max_output_tokens` is a finished reply.
_FINISHED_STATUSES = ("completed", "incomplete")


class ResponsesReplyReader(ReplyReader):
    def __init__(self, requested_model: str, *, is_stream_requested: bool, original_fields: dict[str, Any]) -> None:
        """`original_fields` replace the provider's echo of them, whose `instructions` contain the user's memory."""
        super().__init__(requested_model, is_stream_requested=is_stream_requested)
        self._original_fields = original_fields
        self._response_id: object = None
        self._output: list[Any] = []  # the finished items
        self._open_message_id: object = None
        self._text_fragments: list[str] = []  # of the message that is being streamed
        self._next_sequence_number = 0

    @override
    def read_body(self, body: bytes) -> bytes:
        response = parse_json_object(body)
        self.is_complete = isinstance(response.get("output"), list) and _is_finished(response)
        self._read_response(response)
        return _encode_document(response) if "output" in response and self._restore_fields(response) else body

    @override
    def read_event(self, event: bytes) -> bytes:
        document = parse_json_object(extract_event_data(event))
        match document:
            case {"type": "response.output_text.delta" | "response.refusal.delta", "delta": str(fragment)}:
                self._open_message_id = document.get("item_id")
                self._text_fragments.append(fragment)
            case {"type": "response.output_item.done", "item": dict(item)}:
                self._output.append(item)
                if item.get("type") == "message":
                    self._text_fragments.clear()
            case {"type": "response.completed" | "response.incomplete"}:
                self.is_complete = self.is_terminated = True
            case {"type": "response.failed" | "response.error" | "error"} | {"error": dict()}:
                self.has_error = self.is_terminated = True
        if not self.is_terminated and isinstance(sequence_number := document.get("sequence_number"), int):
            self._next_sequence_number = sequence_number + 1  # an error event replaces the terminal one

        if not isinstance(response := document.get("response"), dict):
            return event
        if self.is_complete and not _is_finished(response):
            self.is_complete, self.has_error = False, True
        self._read_response(response)
        return replace_event_data(event, _encode_document(document)) if self._restore_fields(response) else event

    @override
    def check_error_response(self, status: int, body: bytes) -> None:
        if is_unknown_endpoint(status, body):
            raise BadRequest(
                f"The provider at TURNKEEP_MODEL_BASE_URL does not serve the Responses API (status {status}). "
                "Use Chat Completions: OpenAIChatCompletionsModel in the Agents SDK, openai.chat(model) in the AI SDK, "
                "OpenAIChatModel in Pydantic AI, or use_responses_api=False in LangChain.",
                code="responses_api_unsupported",
            )

    @override
    def is_preamble(self, event_data: bytes) -> bool:
        return parse_json_object(event_data).get("type") in _PREAMBLE_EVENT_TYPES

    @override
    def build_replies(self) -> list[ChatMessage]:
        items, response_id = repair_surrogates([self._output + self._build_open_message(), self._response_id])
        try:
            return convert_output_to_messages(items, response_id, is_complete=self.is_complete)
        except BadRequest as error:
            raise ProviderFailedError(f"The provider returned an invalid response: {error.message}") from None

    @override
    def build_error_event(self, error: TurnkeepError) -> bytes:
        """The documented event is flat, but the OpenAI SDKs raise an exception only for a nested `error`."""
        detail = msgspec.structs.asdict(ErrorDetail(error.message, error.type, error.code, error.param))
        fields = {"type": "error", "sequence_number": self._next_sequence_number, "error": detail}
        return encode_event(encode_json(detail | fields), "error")

    @override
    def build_stored_response(self, replies: list[ChatMessage]) -> Response:
        response = build_response_object(replies, self.requested_model) | self._original_fields
        if not self.is_stream_requested:
            return JsonResponse(response)
        events = [
            encode_event(encode_json(event | {"sequence_number": index}), event["type"])
            for index, event in enumerate(iter_response_events(response))
        ]
        return Response(b"".join(events), media_type="text/event-stream")

    def _read_response(self, response: dict[str, Any]) -> None:
        self._response_id = response.get("id") or self._response_id
        self._read_model_call(response)
        # Some providers send the items only in their own events, and leave the final `output` empty.
        if self.is_complete and isinstance(output := response.get("output"), list) and output:
            self._output, self._text_fragments = output, []

    def _restore_fields(self, response: dict[str, Any]) -> bool:
        """Return whether `response` has changed."""
        changed_fields = {
            name: value
            for name, value in self._original_fields.items()
            if response.get(name) != value and (name in response or name != "instructions")
        }
        response.update(changed_fields)
        return bool(changed_fields)

    def _build_open_message(self) -> list[Item]:
        if not (text := "".join(self._text_fragments)):
            return []
        message: Item = {
            "type": "message",
            "role": "assistant",
            "status": "completed" if self.is_complete else "incomplete",
        }
        message |= {"id": self._open_message_id} if isinstance(self._open_message_id, str) else {}
        return [message | {"content": [{"type": "output_text", "text": text, "annotations": []}]}]


def _is_finished(response: dict[str, Any]) -> bool:
    return (response.get("status") or "completed") in _FINISHED_STATUSES and not response.get("error")


def _encode_document(document: dict[str, Any]) -> bytes:
    """An unpaired surrogate is written as the JSON escape that the provider sent."""
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
