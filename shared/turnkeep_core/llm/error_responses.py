"""Classifies a provider's error response by its status and its message."""

import re
import time
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from turnkeep_core.llm.errors import (
    InputRejectedError,
    InputTooLongError,
    ModelError,
    ModelOutageError,
    ReplyTruncatedError,
    UnclassifiedModelError,
)
from turnkeep_core.llm.provider import Endpoint

_MAX_RETRY_AFTER_SECONDS = 600

# The HTTP statuses that indicate an outage without a probe, and their causes.
_OUTAGE_CAUSES = {
    401: "the provider rejected the API key (HTTP 401): check {endpoint.api_key_variable}",
    402: "the provider requires payment (HTTP 402)",
    404: "the model was not found (HTTP 404): check TURNKEEP_MEMORY_MODEL and {endpoint.base_url_variable}",
    429: "the provider's rate limit or quota was exceeded (HTTP 429)",
}

_THROTTLING_PATTERN = re.compile(r"throttlingexception|too many \w+, please wait", re.IGNORECASE)
_OUTPUT_LIMIT_PATTERN = re.compile(r"output limit was reached|higher max_\w*tokens", re.IGNORECASE)
CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context[ _](?:length|window|size)|maximum context|(?:prompt|input) is too long|too large for model"
    r"|range of input length|too many (?:input )?tokens|input token count|maximum model length",
    re.IGNORECASE,
)
CONTENT_FILTER_PATTERN = re.compile(
    r"content[ _]?(?:filter|policy|management|moderation|exists risk)|data_?inspection_?failed"
    r"|(?:inappropriate|prohibited|sensitive)[ _]content|was flagged|敏感内容",
    re.IGNORECASE,
)


def classify_error_response(endpoint: Endpoint, status: int, error_body: Any, retry_after: str = "") -> ModelError:
    """`error_body` is the decoded `error` object, or else the body's text. `retry_after` is the header's value."""
    message, retry_delay = _format_error_body(error_body), _parse_retry_after(retry_after)
    cause = _OUTAGE_CAUSES.get(status, f"the provider returned HTTP {status}").format(endpoint=endpoint)
    # OpenAI returns 429 without Retry-After for a single request that exceeds the limit of tokens per minute.
    is_too_large = status == 413 or (not retry_delay and "request too large" in message.lower())
    if not is_too_large and (status in _OUTAGE_CAUSES or retry_delay or _THROTTLING_PATTERN.search(message)):
        return ModelOutageError(cause, retry_delay, provider_message=message)
    if _OUTPUT_LIMIT_PATTERN.search(message):
        return ReplyTruncatedError(
            f"the model's reply exceeded its token limit (HTTP {status})", provider_message=message
        )
    if is_too_large or CONTEXT_OVERFLOW_PATTERN.search(message):
        cause = "the prompt exceeded the model's context window: lower TURNKEEP_MEMORY_CONTEXT_TOKENS"
        return InputTooLongError(cause, provider_message=message)
    if CONTENT_FILTER_PATTERN.search(message):
        return InputRejectedError(f"a content filter blocked the request (HTTP {status})", provider_message=message)
    if status == 200:
        cause = "the response contained an error object (HTTP 200)"
    return UnclassifiedModelError(cause, provider_message=message, status=status)


def _format_error_body(error_body: Any) -> str:
    match error_body:
        case [{"error": error}] | {"error": error}:  # Gemini wraps the object in an array
            return _format_error_body(error)
        case {"message": str(message), **fields}:
            details = ", ".join(f"{name}: {value}" for name, value in fields.items() if value)
            return f"{message} ({details})" if details else message
    return str(error_body or "")


def _parse_retry_after(header: str) -> float:
    """Return the delay in seconds from a number or an HTTP date, or 0 if `header` is neither."""
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return min(float(header), _MAX_RETRY_AFTER_SECONDS)
    date = parsedate_tz(header)
    return min(max(mktime_tz(date) - time.time(), 0), _MAX_RETRY_AFTER_SECONDS) if date else 0
