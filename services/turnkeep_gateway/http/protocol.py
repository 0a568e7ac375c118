"""Extends uvicorn's HTTP protocol with connection limits, cheaper writes, and the bodies of upgrade requests."""

import asyncio
import math
import weakref
from typing import Any, cast

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from turnkeep import limits
from turnkeep_gateway.http.responses import JsonResponse

_INVALID_REQUEST_MESSAGE = "Invalid HTTP request received."


class LimitedHttpProtocol(HttpToolsProtocol):
    """Limits the header size and the request read time, which uvicorn leaves unbounded before authentication.

    It also ignores `Upgrade`, as RFC 9110 allows. Java's HttpClient sends `Upgrade: h2c` by default, and httptools
    stops at the end of such a request's headers, so uvicorn would drop the body.

    A timer for each request is expensive. A request therefore only moves `_read_deadline` and `_idle_deadline`, which
    one recurring timer enforces.
    """

    _header_bytes = 0
    _idle_deadline = math.inf

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # uvicorn copies this to each request's scope["state"]. A strong reference would form a cycle.
        self.app_state = self.app_state | {"protocol": weakref.proxy(self)}
        self._socket_transport = transport
        self._coalescing_transport = _CoalescingTransport(transport, self.loop)
        self.transport = cast(asyncio.Transport, self._coalescing_transport)
        self._read_deadline = self.loop.time() + limits.REQUEST_READ_TIMEOUT_SECONDS
        self._enforce_deadlines()

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)
        try:
            self._parse_data(data)
        except httptools.HttpParserError:
            self.logger.warning(_INVALID_REQUEST_MESSAGE)
            self.send_400_response(_INVALID_REQUEST_MESSAGE)
        if self._header_bytes > limits.MAX_HEADER_BYTES:
            self.transport.abort()

    def on_message_begin(self) -> None:
        self._read_deadline = self.loop.time() + limits.REQUEST_READ_TIMEOUT_SECONDS
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._idle_deadline = math.inf
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._header_bytes = 0
            self._read_deadline = math.inf
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._coalescing_transport.flush_headers()  # a response to HEAD has no body
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            self.flow.resume_reading()
            self._idle_deadline = self.loop.time() + self.timeout_keep_alive

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline_timer.cancel()
        super().connection_lost(exc)

    def try_write_response(self, scope: Scope, response: JsonResponse, extra_header: tuple[bytes, bytes]) -> bool:
        """Write the response to a GET or POST request in one step, which is cheaper than two calls of ASGI's `send`.

        The headers are not validated. Return False if the connection is in a state that only `send` handles.
        """
        cycle = self.cycle
        if cycle.scope is not scope or not cycle.keep_alive or cycle.disconnected or self.flow.write_paused:
            return False
        header_lines = b"\r\n".join(map(b": ".join, (*cycle.default_headers, *response.raw_headers, extra_header)))
        self._socket_transport.write(
            b"".join((STATUS_LINE[response.status_code], header_lines, b"\r\n\r\n", response.body))
        )
        cycle.response_started = cycle.response_complete = True
        self.on_response_complete()
        return True

    def _parse_data(self, data: bytes | memoryview) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = memoryview(data)[upgrade.args[0] :]
                self._reparse_without_upgrade()

    def _reparse_without_upgrade(self) -> None:
        """Feed the current request's headers, except `Upgrade`, to a new parser, which then expects the body."""
        method, version = self.parser.get_method(), self.parser.get_http_version()
        if method == b"CONNECT":  # an upgrade regardless of its headers
            raise httptools.HttpParserError("The method CONNECT is not supported.")
        request_line = b"%b %b HTTP/%b\r\n" % (method, self.url, version.encode())
        header_lines = [b"%b: %b\r\n" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn configures its parser
        self.parser.feed_data(b"".join([request_line, *header_lines, b"\r\n"]))

    def _enforce_deadlines(self) -> None:
        now = self.loop.time()
        if now >= self._read_deadline:
            self.transport.abort()
        elif now >= self._idle_deadline:
            self.transport.close()
        else:
            # A deadline that is set later is at least `min_timeout` away, so the timer is never late.
            min_timeout = min(limits.REQUEST_READ_TIMEOUT_SECONDS, self.timeout_keep_alive)
            next_check_at = min(self._read_deadline, self._idle_deadline, now + min_timeout)
            self._deadline_timer = self.loop.call_at(next_check_at, self._enforce_deadlines)


class _CoalescingTransport:
    """Saves one system call per response by buffering the headers until the next write.

    The body of a response without Content-Length may be late, so its headers wait at most one event loop iteration.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._buffered_headers = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._buffered_headers:
            data, self._buffered_headers = self._buffered_headers + data, b""
        elif data.startswith(b"HTTP/1.1 "):
            self._buffered_headers = data
            if b"\r\ncontent-length: " not in data:
                self._loop.call_soon(self.flush_headers)
            return
        self._transport.write(data)

    def close(self) -> None:
        self.flush_headers()
        self._transport.close()

    def flush_headers(self) -> None:
        if self._buffered_headers and not self.is_closing():
            self.write(b"")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
