"""Sends a proxied request to the provider, and returns the response to forward.

If the provider rejects a request to which Turnkeep has added history or fields, it is repeated before anything is
forwarded: with the history as plain text, and then in both forms without the fields.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from turnkeep_core.application.chat.plain_text_retry import PlainTextRetry, PromptRejection
from turnkeep_gateway.proxy.interfaces import ReplyReader
from turnkeep_gateway.proxy.optional_fields import OptionalFieldsRetry
from turnkeep_gateway.proxy.rejections import find_rejection, is_success, parse_error, rejects_usage_option
from turnkeep_gateway.proxy.sse import EventSplitter, extract_event_data

if TYPE_CHECKING:
    from aiohttp import ClientResponse

    from turnkeep_gateway.proxy.upstream import UpstreamClient

# How long to withhold a stream's keep-alive comments, in case its first event is an error that permits a retry.
_FIRST_EVENT_TIMEOUT_SECONDS = 10
# How long to wait for an error that needs no model call: a rejected field, or, after the Responses API's
# `response.created`, a prompt that is too long.
_BRIEF_TIMEOUT_SECONDS = 2


class ProviderResponse(NamedTuple):
    http_response: ClientResponse
    body: bytes  # for a stream, the part that has been read so far
    is_stream: bool
    first_event_data: bytes = b""

    @property
    def status(self) -> int:
        return self.http_response.status

    @property
    def payload(self) -> bytes:
        """The part of the response that contains the error object, if there is one."""
        return self.first_event_data if self.is_stream else self.body

    @property
    def is_accepted(self) -> bool:
        return is_success(self.status) and parse_error(self.payload) is None

    @property
    def names_usage_option(self) -> bool:
        return rejects_usage_option(self.status, self.payload)

    @property
    def rejection(self) -> PromptRejection | None:
        return find_rejection(self.status, self.payload)


class ProviderCall:
    """A GET if `request_body` is None, otherwise a POST. Together with its retries, it is one attempt of a turn."""

    def __init__(
        self,
        upstream: UpstreamClient,
        path: str,
        reader: ReplyReader,
        request_body: bytes | None = None,
        *,
        history_retry: PlainTextRetry | None = None,
        fields_retry: OptionalFieldsRetry | None = None,
    ) -> None:
        self.upstream, self.reader, self.request_body = upstream, reader, request_body
        self.extra_headers: list[tuple[bytes, bytes]] = []  # for the response to the client
        self._path = path
        self._history_retry, self._fields_retry = history_retry, fields_retry
        self._exit_stack = AsyncExitStack()  # holds the latest response open

    @asynccontextmanager
    async def open_response(self) -> AsyncIterator[ProviderResponse]:
        async with self._exit_stack:
            response = await self._send_with_history_retry()
            if self._fields_retry and response.is_accepted:
                self._fields_retry.record_acceptance()
            elif self._fields_retry and _may_reject_fields(response):
                self.request_body, names_field = self._fields_retry.build_request_body(), response.names_usage_option
                response = await self._send_with_history_retry()
                if response.is_accepted:
                    self._fields_retry.record_rejection(names_field=names_field)
            self._history_retry = self._fields_retry = None  # or else the prompt would live as long as the stream
            yield response

    async def _send_with_history_retry(self) -> ProviderResponse:
        initial_response = await self._send_request(self.request_body)
        if (
            (retry := self._history_retry) is None
            or (self._fields_retry and initial_response.names_usage_option)
            or (rejection := initial_response.rejection) is None
            or (retry_body := retry.build_request_body(rejection)) == self.request_body
        ):
            return initial_response
        is_accepted = False
        try:
            response = await self._send_request(retry_body)
            # The first error can hide that the prompt is also too long, or understate by how much.
            if (rejection := response.rejection) and rejection.requires_less_memory:
                body_without_memory = retry.build_request_body(PromptRejection(requires_less_memory=True))
                if body_without_memory != retry_body:
                    response = await self._send_request(body_without_memory)
            is_accepted = response.is_accepted
        finally:
            retry.record_result(is_accepted=is_accepted)
        if is_accepted:
            self.extra_headers.append((b"x-turnkeep-history", b"reduced" if retry.is_reduced else b"text"))
        # The retry is closer to the client's own request, so its error is the more relevant one. However, a 500
        # rarely names a cause, so an initial 4xx takes precedence over it.
        return initial_response if response.status == 500 and 400 <= initial_response.status < 500 else response

    async def _send_request(self, request_body: bytes | None) -> ProviderResponse:
        """Close the previous response. Of a stream, read only the first event, and only if a retry is possible."""
        await self._exit_stack.aclose()
        response = await self._exit_stack.enter_async_context(self.upstream.send_request(self._path, request_body))
        if not (is_success(response.status) and self._is_event_stream(response)):
            body = await response.read()
            self.reader.check_error_response(response.status, body)
            return ProviderResponse(response, body, is_stream=False)
        if self._history_retry or self._fields_retry:
            return await _read_first_event(response, self.reader, is_wait_brief=not self._history_retry)
        return ProviderResponse(response, b"", is_stream=True)

    def _is_event_stream(self, response: ClientResponse) -> bool:
        # SDKs parse a requested stream regardless of Content-Type, so a wrong type must not prevent storing the turn.
        content_type = response.headers.get("content-type", "")
        return "event-stream" in content_type or (self.reader.is_stream_requested and "json" not in content_type)


async def _read_first_event(response: ClientResponse, reader: ReplyReader, *, is_wait_brief: bool) -> ProviderResponse:
    """Read a stream up to its first event that has data and is not a preamble. A preamble sets `is_wait_brief`."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + (_BRIEF_TIMEOUT_SECONDS if is_wait_brief else _FIRST_EVENT_TIMEOUT_SECONDS)
    splitter, body, data = EventSplitter(), bytearray(), b""
    while not data and loop.time() < deadline:
        if is_wait_brief:
            chunk = b""
            with suppress(TimeoutError):
                chunk = await asyncio.wait_for(response.content.readany(), deadline - loop.time())
        else:
            chunk = await response.content.readany()
        body += chunk
        events = splitter.feed_chunk(chunk) if chunk else [bytes(splitter.buffer)]
        for event_data in filter(None, map(extract_event_data, events)):
            if not reader.is_preamble(event_data):
                data = event_data
                break
            is_wait_brief, deadline = True, min(deadline, loop.time() + _BRIEF_TIMEOUT_SECONDS)
        if not chunk:
            break
    return ProviderResponse(response, bytes(body), is_stream=True, first_event_data=data)


def _may_reject_fields(response: ProviderResponse) -> bool:
    rejection = response.rejection
    return response.names_usage_option or (rejection is not None and not rejection.requires_less_memory)
