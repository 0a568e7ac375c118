"""Request encoding, retries and response decoding. This module does no I/O: it yields steps for a client to execute."""

import os
import random
import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlencode

import httpx2
import msgspec

from turnkeep import errors
from turnkeep.errors import BadRequest, Misconfigured, TurnkeepError
from turnkeep.models import Page

T = TypeVar("T")

# Yields a request to send, or a delay in seconds. The client sends in the response, or throws in the transport error.
Steps = Generator[httpx2.Request | float, httpx2.Response, T]
# Takes a cursor, which is None for the first page.
PageFetcher = Callable[[str | None], Steps[Page[T]]]

_UNSENT_REQUEST_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_INITIAL_RETRY_DELAY_SECONDS = 0.2
_MAX_RETRY_DELAY_SECONDS = 10
_ERROR_CLASS_BY_STATUS = {
    error_class.status: error_class
    for error_class in (
        errors.BadRequest,
        errors.Unauthorized,
        errors.Forbidden,
        errors.NotFound,
        errors.Conflict,
        errors.TooLarge,
        errors.RateLimited,
        errors.Unavailable,
        errors.TimedOut,
    )
}


class Unreachable(errors.Unavailable):
    """No response was received, so the outcome of a write is unknown."""

    code = "unreachable"


class _ErrorDetail(msgspec.Struct):
    message: str
    code: str | None = None
    param: str | None = None


class _ErrorResponse(msgspec.Struct):
    error: _ErrorDetail


@dataclass(slots=True)
class ApiRequest(Generic[T]):
    method: str
    path: str
    response_type: type[T]
    body: object = None
    query: Mapping[str, object] | None = None
    headers: Mapping[str, str] | None = None
    # Whether the request may be resent when its outcome is unknown. An erasure may not: if the first attempt
    # succeeded, the second would also delete data written between the two.
    idempotent: bool = False


class Transport:
    def __init__(self, url: str | None, api_key: str | None, timeout: float, max_retries: int) -> None:
        url = _resolve_setting(url, "url", r"https?://[^\s?#@/][^\s?#@]*", "an http(s) URL without '?', '#' or '@'")
        self.url = url.rstrip("/").removesuffix("/v1")
        try:
            self._base_url = httpx2.URL(self.url)
        except httpx2.InvalidURL as error:
            raise Misconfigured(f"The url is not valid: {error}.") from None
        self._path_prefix = self._base_url.raw_path.rstrip(b"/")
        api_key = _resolve_setting(api_key, "api_key", r"[!-~]+", "printable ASCII without spaces")
        self._headers = [(b"authorization", f"Bearer {api_key}".encode()), (b"content-type", b"application/json")]
        self._extensions = {"timeout": httpx2.Timeout(timeout, connect=min(timeout, 5)).as_dict()}
        self._max_retries = max_retries

    @property
    def trust_env(self) -> bool:
        """False for a loopback host: an HTTP_PROXY cannot reach it, and must not receive the API key."""
        return self._base_url.host not in ("localhost", "127.0.0.1", "::1")

    def fetch_json(self, request: ApiRequest[T]) -> Steps[T]:
        response = yield from self.fetch_response(request)
        return self.decode_json(response.content, request.response_type)

    def fetch_response(self, request: ApiRequest[Any]) -> Steps[httpx2.Response]:
        """Return a successful response. Retry up to `max_retries` times if resending `request` is safe."""
        http_request, retry_count = self._build_http_request(request), 0
        while True:
            try:
                response = yield http_request
            except httpx2.LocalProtocolError:
                header_names = ", ".join(map(repr, request.headers or ["Authorization"]))
                message = (
                    f"A header must not contain a line break, or start or end with whitespace. Check {header_names}."
                )
                raise BadRequest(message) from None
            except httpx2.RequestError as cause:
                error: TurnkeepError = self.build_unreachable_error(cause)
                is_retryable = request.idempotent or isinstance(cause, _UNSENT_REQUEST_ERRORS)
            else:
                if response.is_success:
                    return response
                error = self._parse_error_response(response)
                is_retryable = error.status == 429 or (request.idempotent and error.status in (502, 503, 504))
            backoff_seconds = min(_INITIAL_RETRY_DELAY_SECONDS * 2**retry_count, _MAX_RETRY_DELAY_SECONDS)
            delay_seconds = max(backoff_seconds * random.uniform(0.5, 1), error.retry_after or 0)
            if not is_retryable or retry_count >= self._max_retries or delay_seconds > _MAX_RETRY_DELAY_SECONDS:
                raise error
            yield delay_seconds
            retry_count += 1

    def decode_json(self, document: bytes, response_type: type[T]) -> T:
        try:
            return msgspec.json.decode(document, type=response_type)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            message = f"The response from {self.url} is not a valid Turnkeep API response: {error}."
            raise TurnkeepError(message, code="invalid_answer") from None

    def build_unreachable_error(self, cause: httpx2.RequestError) -> Unreachable:
        error = Unreachable(f"No response from Turnkeep at {self.url}: {str(cause) or type(cause).__name__}")
        error.retry_after, error.__cause__ = 0, cause
        return error

    def _build_http_request(self, request: ApiRequest[Any]) -> httpx2.Request:
        try:
            target = f"{request.path}?{urlencode(request.query)}" if request.query else request.path
            extra_headers = [(name.encode(), value.encode()) for name, value in (request.headers or {}).items()]
            return httpx2.Request(
                request.method,
                self._base_url.copy_with(raw_path=self._path_prefix + target.encode("ascii")),
                headers=self._headers + extra_headers,
                content=None if request.body is None else encode_body(request.body),
                extensions=self._extensions,
            )
        except (TypeError, UnicodeEncodeError, httpx2.InvalidURL) as error:
            raise BadRequest(f"The request cannot be encoded: {error}.") from None

    def _parse_error_response(self, response: httpx2.Response) -> TurnkeepError:
        status = response.status_code
        try:
            detail = self.decode_json(response.content, _ErrorResponse).error
        except TurnkeepError:  # a load balancer's error page, or a different service at this URL
            detail = _ErrorDetail(f"{self.url} returned HTTP {status} {response.reason_phrase}.")
        error_class = _ERROR_CLASS_BY_STATUS.get(status, errors.Unavailable if status == 502 else TurnkeepError)
        error = error_class(detail.message, param=detail.param, code=detail.code)
        retry_after = response.headers.get("retry-after", "")
        error.status, error.retry_after = status, int(retry_after) if retry_after.isdecimal() else None
        return error


def encode_body(body: object) -> bytes:
    try:
        return _encode_json(body)
    except (TypeError, UnicodeEncodeError) as error:
        raise BadRequest(f"The request cannot be encoded: {error}.") from None


def encode_path_segment(name: str, param: str) -> str:
    """Percent-encode the id `name`. Reject values that would change the path's structure and match another route."""
    if not isinstance(name, str) or name in ("", ".", "..") or "/" in name:
        raise BadRequest(f"{param} must be a non-empty string without '/', and must not be '.' or '..'.", param=param)
    return quote(name, safe="", errors="surrogatepass")


def _resolve_setting(argument: str | None, name: str, pattern: str, expected_format: str) -> str:
    """Return `argument`, or the environment variable if it is None. Errors omit the value, which may be a secret."""
    variable = f"TURNKEEP_{name.upper()}"
    value = (os.environ.get(variable, "") if argument is None else argument).strip()
    if not re.fullmatch(pattern, value):
        problem = f"not valid: expected {expected_format}" if value else "missing"
        raise Misconfigured(
            f"The {name} is {problem}. Pass {name}= or set {variable} to the value that `turnkeep up` prints."
        )
    return value


def _dump_pydantic_model(value: Any) -> object:
    """Provider SDKs return replies as pydantic models. This hook lets callers store them without conversion."""
    if not hasattr(value, "model_dump"):
        raise TypeError(f"{type(value).__name__} is not JSON serializable")
    return value.model_dump(mode="json", exclude_unset=True)


_encode_json = msgspec.json.Encoder(enc_hook=_dump_pydantic_model).encode
