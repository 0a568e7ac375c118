"""Distinguishes a provider's rejection of a prompt from the errors that no other prompt would avoid."""

import json
import re
from typing import Any

from turnkeep_core.application.chat.plain_text_retry import PromptRejection
from turnkeep_core.llm.error_responses import CONTENT_FILTER_PATTERN, CONTEXT_OVERFLOW_PATTERN
from turnkeep_gateway.proxy.provider_json import parse_json_object

# Servers report a chat template's exception with 500, and OpenRouter a model without image input with 404.
_REJECTION_STATUSES = frozenset({400, 404, 413, 415, 422, 500})
_MAX_SEARCHED_BYTES = 16 * 1024

# Errors unrelated to the prompt, which some providers report with one of the statuses above or in a 200 response.
_UNRELATED_ERROR_PATTERN = re.compile(
    r"api[ _-]?key|authenticat|unauthori[sz]ed|permission[ _](?:denied|error)|rate[ _-]?limit|too many requests"
    r"|throttl|quota|credit balance|insufficient[ _]balance|arrearage|overloaded|model_not_found",
    re.IGNORECASE,
)
_TOKEN_COUNT_PATTERN = re.compile(r"\b(\d{1,9}) (?:tokens|maximum)", re.ASCII)
# Most Responses API responses have `"error": null`, which does not match.
_ERROR_KEY_PATTERN = re.compile(rb'"error"(?!: ?null)')
_USAGE_OPTION_PATTERN = re.compile(rb"stream_options|include_usage")
# A 404 from an endpoint that exists names the resource that it lacks.
_RESOURCE_PATTERN = re.compile(
    rb"model|deployment|with id|item|previous|conversation|prompt|endpoints found", re.IGNORECASE
)


def is_success(status: int) -> bool:
    return 200 <= status < 300


def find_rejection(status: int, payload: bytes) -> PromptRejection | None:
    """`payload` is the response's body, or the data of a stream's first event."""
    if is_success(status):
        if (error := parse_error(payload)) is None:
            return None
        # The rest of a failed Responses API response repeats the request, whose text must not match the patterns.
        status, payload = _get_error_status(error), json.dumps(error, ensure_ascii=False).encode(errors="replace")
    message = payload[:_MAX_SEARCHED_BYTES].decode(errors="replace")
    if status not in _REJECTION_STATUSES or _UNRELATED_ERROR_PATTERN.search(message):
        return None
    if CONTEXT_OVERFLOW_PATTERN.search(message):
        # Most of these messages state both the limit and the length of the prompt, in either order.
        counts = set(map(int, _TOKEN_COUNT_PATTERN.findall(message)))
        excess_tokens = max(counts) - min(counts) if len(counts) > 1 else None
        return PromptRejection(requires_less_memory=True, excess_tokens=excess_tokens)
    return PromptRejection(requires_less_memory=bool(CONTENT_FILTER_PATTERN.search(message)))


def parse_error(payload: bytes) -> Any:
    """Return the error object of a 200 response or of a stream's event, or None if it has none."""
    if not _ERROR_KEY_PATTERN.search(payload):
        return None
    match parse_json_object(payload):
        case {"error": error} | {"response": {"error": error}} if error:
            return error
        case {"type": "error"} as event:
            return event
    return None


def rejects_usage_option(status: int, payload: bytes) -> bool:
    is_error = status in _REJECTION_STATUSES or (is_success(status) and parse_error(payload) is not None)
    return is_error and _USAGE_OPTION_PATTERN.search(payload, 0, _MAX_SEARCHED_BYTES) is not None


def is_unknown_endpoint(status: int, body: bytes) -> bool:
    if status != 404:
        return status in (405, 501)
    return not (parse_json_object(body) and _RESOURCE_PATTERN.search(body, 0, _MAX_SEARCHED_BYTES))


def _get_error_status(error: object) -> int:
    """Return the HTTP status that `error` states, or 400."""
    codes = [str(error.get(name)) for name in ("code", "status", "status_code")] if isinstance(error, dict) else []
    return next((int(code) for code in codes if re.fullmatch(r"[45][0-9]{2}", code)), 400)
