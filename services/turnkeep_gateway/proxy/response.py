"""Forwards the provider's response to the client, and stores the turn before the last byte is sent."""

import asyncio
from typing import TYPE_CHECKING

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from turnkeep.errors import TimedOut, TurnkeepError
from turnkeep_core.application.chat.errors import ProviderFailedError, ReplyAlreadyStoredError
from turnkeep_core.application.chat.pending_turn import PendingTurn
from turnkeep_core.domain.messages import ChatMessage
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.observability.logging import log
from turnkeep_core.observability.usage import record_chat_tokens
from turnkeep_gateway.http.disconnect import ClientDisconnectedError, cancel_on_disconnect
from turnkeep_gateway.proxy.provider_call import ProviderCall
from turnkeep_gateway.proxy.rejections import is_success
from turnkeep_gateway.proxy.sse import EventSplitter

if TYPE_CHECKING:
    from aiohttp import ClientResponse

# How long to keep reading after the terminal event. Only a fully read response leaves its connection reusable.
_DRAIN_TIMEOUT_SECONDS = 1

# `x-accel-buffering: no` stops nginx from buffering the events.
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class ProxyResponse(Response):
    """Starts `call` when ASGI calls this response."""

    def __init__(
        self, call: ProviderCall, *, tenant: Tenant | None = None, pending_turn: PendingTurn | None = None
    ) -> None:
        self.background = None
        self._call, self._upstream, self._reader = call, call.upstream, call.reader
        self._tenant = tenant  # whose chat tokens are counted
        self._pending_turn = pending_turn
        self._deferred_events = b""  # the terminal event and any later ones, sent after the turn is stored

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_streaming = False
        failure: TurnkeepError | None = None
        try:
            async with (
                cancel_on_disconnect(receive, self._upstream.timeout_seconds) as timeout,
                self._call.open_response() as (response, body, is_streaming, _),
            ):
                if is_streaming:
                    await self._forward_events(response, body, timeout, send)
        except (ClientDisconnectedError, ProviderFailedError) as error:
            failure = error
        except TimeoutError:
            failure = TimedOut(
                f"The provider request timed out after {self._upstream.timeout_seconds:g} s "
                "(TURNKEEP_MODEL_TIMEOUT_SECONDS)."
            )
        if is_streaming:
            await self._finish_stream(failure, send)
            return
        if failure:
            await self._abort_turn(failure)
            raise failure
        try:
            await self._forward_body(response, body, send)
        except ReplyAlreadyStoredError as error:
            await self._reader.build_stored_response(error.replies)(scope, receive, send)

    async def _abort_turn(self, error: TurnkeepError) -> None:
        if self._pending_turn and self._reader.is_stream_requested and isinstance(error, ClientDisconnectedError):
            await self._pending_turn.store_messages([], interrupted=True)
        elif self._pending_turn:
            await self._pending_turn.record_failure()

    def _build_headers(self, response: ClientResponse) -> list[tuple[bytes, bytes]]:
        return self._upstream.filter_response_headers(response) + self._call.extra_headers

    async def _forward_body(self, response: ClientResponse, body: bytes, send: Send) -> None:
        body = self._reader.read_body(body) if is_success(response.status) else body
        self._record_usage()
        if self._pending_turn and self._reader.is_complete:
            await self._store_reply(self._pending_turn, self._reader.build_replies())
        elif self._pending_turn:
            await self._pending_turn.record_failure()
        # A chat error can have status 200, so any body but a completion is redacted. The model list is exempt,
        # because it may contain a placeholder API key, such as "ollama", by coincidence.
        is_model_list = self._call.request_body is None and is_success(response.status)
        body = body if self._reader.is_complete or is_model_list else self._upstream.redact_api_key(body)
        headers = [*self._build_headers(response), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _forward_events(
        self, response: ClientResponse, chunk: bytes, timeout: asyncio.Timeout, send: Send
    ) -> None:
        """Forward only complete events, so that an error event can be appended wherever the stream fails.

        `chunk` is the part of the stream that has already been read.
        """
        headers = self._build_headers(response) + _STREAM_HEADERS
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        splitter = EventSplitter()
        while chunk := chunk or await response.content.readany():
            if output := b"".join(map(self._process_event, splitter.feed_chunk(chunk))):
                await send({"type": "http.response.body", "body": output, "more_body": True})
            if self._reader.is_terminated and not timeout.expired():
                drain_deadline = asyncio.get_running_loop().time() + _DRAIN_TIMEOUT_SECONDS
                timeout.reschedule(min(timeout.when() or 0, drain_deadline))
            chunk = b""
        trailing_event = self._process_event(bytes(splitter.buffer))
        if self._reader.is_complete:
            self._deferred_events += trailing_event

    def _process_event(self, event: bytes) -> bytes:
        """Read `event`. Return the bytes that can be forwarded now, which are empty if it was deferred."""
        if not self._reader.is_terminated:
            event = self._reader.read_event(event)
        if not self._reader.is_terminated:
            return event
        self._deferred_events += event
        return b""

    async def _finish_stream(self, failure: TurnkeepError | None, send: Send) -> None:
        reader, final_events = self._reader, self._deferred_events
        self._record_usage()
        if reader.has_error:
            final_events = self._upstream.redact_api_key(final_events)
        if not reader.is_terminated and (failure or not reader.is_complete):
            final_events = self._build_error_event(
                failure or ProviderFailedError("The provider closed the stream before the end of its reply.")
            )
        if self._pending_turn:
            try:
                if not (replies := reader.build_replies()) and reader.has_error:
                    await self._pending_turn.record_failure()
                else:
                    await self._store_reply(self._pending_turn, replies)
            except TurnkeepError as error:
                final_events = self._build_error_event(error)
        await send({"type": "http.response.body", "body": final_events})

    async def _store_reply(self, pending_turn: PendingTurn, replies: list[ChatMessage]) -> None:
        await pending_turn.store_messages(
            replies, interrupted=not self._reader.is_complete, model_call=self._reader.build_model_call()
        )

    def _record_usage(self) -> None:
        if self._tenant:
            record_chat_tokens(self._tenant.id, self._reader.usage)

    def _build_error_event(self, error: TurnkeepError) -> bytes:
        if error.status >= 500:
            log.warning("stream failed", code=error.code, cause=error.message)
        return self._reader.build_error_event(error)
