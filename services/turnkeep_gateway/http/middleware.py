"""The middleware for every request under /v1, and for MCP.

It authenticates the caller, applies admission control and rate limits, buffers the body, converts exceptions to
error responses, assigns a request id and records metrics. No route has to do any of these itself.
"""

import itertools
import secrets
import time
from collections.abc import Awaitable, Callable
from urllib.parse import unquote_to_bytes

from pydantic import ValidationError
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnkeep import limits
from turnkeep.errors import BadRequest, TooLarge, TurnkeepError
from turnkeep_core.application.container import Services
from turnkeep_core.observability.logging import log, request_id
from turnkeep_core.observability.metrics import get_request_histogram
from turnkeep_core.observability.usage import record_request
from turnkeep_gateway.http.admission import (
    MCP_PATH,
    AdmissionController,
    Owner,
    SharedCapacity,
    apply_rate_limits,
    build_overload_error,
)
from turnkeep_gateway.http.disconnect import ClientDisconnectedError
from turnkeep_gateway.http.protocol import LimitedHttpProtocol
from turnkeep_gateway.http.responses import JsonResponse, build_error_response, convert_validation_errors

# Takes the scope and the headers. Returns the handler's coroutine, or None to use the wrapped application.
type FastPathMatcher = Callable[[Scope, dict[bytes, bytes]], Awaitable[Response] | None]

# The console polls these routes. Counting them as usage would hide that an application sends no requests.
_CONSOLE_POLLING_ROUTES = frozenset(
    {"read_tenant", "read_activity", "read_backlog", "list_dead_letters", "list_cleanups", "list_receipts"}
)
_REQUEST_ID_HEADER = b"x-turnkeep-request-id"


class RequestMiddleware:
    def __init__(self, app: ASGIApp, match_fast_path: FastPathMatcher) -> None:
        self._app = app
        self._match_fast_path = match_fast_path
        self._request_ids = map(f"{secrets.token_hex(6)}-{{:x}}".format, itertools.count())
        self._admission = AdmissionController()
        self._unauthenticated_request_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not is_api_request(scope):
            return await self._app(scope, receive, send)

        start_time = time.perf_counter()
        request_id.set(current_id := next(self._request_ids))
        scope["request_id_header"] = (_REQUEST_ID_HEADER, current_id.encode())
        scope["status"] = 0  # until the response starts
        try:
            await self._handle_request(scope, receive, send)
        except Exception as error:
            api_error = _convert_exception(error)
            if scope["status"]:
                raise  # the response has started, so only closing the connection can signal the failure
            response = build_error_response(api_error, is_json_rpc=scope["path"] == MCP_PATH)
            await response(scope, receive, _wrap_send(scope, send))
        finally:
            _observe_request(scope, time.perf_counter() - start_time)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        services: Services = scope["state"]["services"]
        headers = dict(reversed(scope["headers"]))  # the first of two equal names wins, as in FastAPI
        self._unauthenticated_request_count += 1
        try:
            if (request_count := self._unauthenticated_request_count) > limits.MAX_REQUESTS_IN_FLIGHT:
                raise build_overload_error("unauthenticated requests", request_count, limits.MAX_REQUESTS_IN_FLIGHT)
            scope["caller"] = caller = await services.auth.authenticate_request(headers.get(b"authorization", b""))
        finally:
            self._unauthenticated_request_count -= 1

        pool, owner = self._admission.classify_request(caller, scope["path"], headers)
        pool.requests.reserve(owner, 1)
        scope["body_bytes"] = 0
        try:
            if b"%" in scope["raw_path"]:
                _validate_path_encoding(scope["raw_path"])
            if caller.tenant.settings.requests_per_minute or caller.tenant.settings.user_requests_per_minute:
                await apply_rate_limits(services.rate_limiter, caller, scope["method"], scope["path"])
            has_body = b"content-length" in headers or b"transfer-encoding" in headers
            scope["body"] = await _read_body(scope, receive, headers, pool.body_bytes, owner) if has_body else b""
            if (pending_response := self._match_fast_path(scope, headers)) is None:
                await self._app(scope, receive, _wrap_send(scope, send))
            elif not _try_write_response(scope, response := await pending_response):
                await response(scope, receive, _wrap_send(scope, send))
        finally:
            pool.requests.release(owner, 1)
            if scope["body_bytes"]:
                pool.body_bytes.release(owner, scope["body_bytes"])


def is_api_request(scope: Scope) -> bool:
    return bool(scope["type"] == "http" and (scope["path"].startswith("/v1/") or scope["path"] == MCP_PATH))


def _wrap_send(scope: Scope, send: Send) -> Send:
    """Return a `send` that adds the request id to the response, and records its status in `scope`."""

    def send_message(message: Message) -> Awaitable[None]:
        if not scope["status"]:
            scope["status"] = message["status"]
            message["headers"] = [*message["headers"], scope["request_id_header"]]
        return send(message)

    return send_message


def _try_write_response(scope: Scope, response: Response) -> bool:
    """Bypass `send` if the server allows it. `LimitedHttpProtocol` does."""
    protocol: LimitedHttpProtocol | None = scope["state"].get("protocol")
    if protocol is None or not isinstance(response, JsonResponse):
        return False
    if is_written := protocol.try_write_response(scope, response, scope["request_id_header"]):
        scope["status"] = response.status_code
    return is_written


async def _read_body(
    scope: Scope, receive: Receive, headers: dict[bytes, bytes], capacity: SharedCapacity, owner: Owner
) -> bytes:
    """Reserve each chunk in `capacity`. The caller must release `scope["body_bytes"]`, even after an exception."""
    if (content_length := int(headers.get(b"content-length", 0))) > limits.MAX_BODY_BYTES:
        raise _build_body_size_error(content_length)
    chunks = []
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnectedError("The client disconnected before the request body was complete.")
        if chunk := message["body"]:
            if (byte_count := scope["body_bytes"] + len(chunk)) > limits.MAX_BODY_BYTES:
                raise _build_body_size_error(byte_count)
            capacity.reserve(owner, len(chunk))
            scope["body_bytes"] = byte_count
            chunks.append(chunk)
        if not message["more_body"]:
            return b"".join(chunks)


def _observe_request(scope: Scope, seconds: float) -> None:
    status = scope["status"]
    route = scope["endpoint"].__name__ if "endpoint" in scope else "none"
    get_request_histogram(route, status).observe(seconds)
    if "caller" in scope and route not in _CONSOLE_POLLING_ROUTES:
        record_request(scope["caller"].tenant.id, status)
    log.debug("request", route=route, status=status, seconds=seconds)


def _validate_path_encoding(raw_path: bytes) -> None:
    """Routing uses the decoded path, where an encoded slash or invalid UTF-8 could select another route or user."""
    if b"%2f" in raw_path.lower():
        raise BadRequest("Ids in the path must not contain '/' (%2F).", param="path")
    try:
        unquote_to_bytes(raw_path).decode()
    except UnicodeDecodeError:
        raise BadRequest("Ids in the path must be percent-encoded UTF-8.", param="path") from None


def _convert_exception(error: Exception) -> TurnkeepError:
    """Return the API error for `error`, and log it if it is a server error."""
    if isinstance(error, ValidationError):
        return convert_validation_errors(error.errors())
    if not isinstance(error, TurnkeepError):
        log.error("request failed", exc_info=error)
        return TurnkeepError(f"Internal server error. Search the gateway log for request_id {request_id.get()}.")
    if error.status >= 500:
        log.warning("request rejected", code=error.code, cause=error.message)
    return error


def _build_body_size_error(byte_count: int) -> TooLarge:
    return TooLarge(
        f"Request body too large: at least {byte_count:,} bytes (limit {limits.MAX_BODY_BYTES // 2**20} MiB).",
        param="body",
    )
