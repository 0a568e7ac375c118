"""Records spans with the OpenTelemetry SDK. This module is imported only if tracing is on."""

import asyncio
import logging
import struct
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Self, override

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from turnkeep.errors import TurnkeepError
from turnkeep_core.observability.tracing.span import NO_SPAN, Attributes, Span

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

# Not the global propagator, which would also pass the caller's `baggage` to the provider.
_PROPAGATOR = TraceContextTextMapPropagator()
_TRACE_CONTEXT_FORMAT = struct.Struct("16s8s")  # the trace id and the span id

# The parent of new spans. Without one, a store call records nothing, so a worker's polling creates no traces.
_current_span: ContextVar[trace.Span | None] = ContextVar("current_span", default=None)


class _RecordedSpan(Span):
    def __init__(self, span: trace.Span, kind: SpanKind) -> None:
        self._span, self._kind = span, kind
        self._outer_span: trace.Span | None = None

    @override
    def __enter__(self) -> Self:
        # A client span has no children, so a query does not also record the connection that it acquires.
        self._outer_span = _current_span.get()
        _current_span.set(None if self._kind is SpanKind.CLIENT else self._span)
        return self

    @override
    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        _current_span.set(self._outer_span)  # `reset` would fail if a generator is closed in another context
        self.end(error)

    @override
    def end(self, error: BaseException | None = None) -> None:
        if isinstance(error, asyncio.CancelledError):
            self._span.set_attribute("turnkeep.cancelled", True)
        elif isinstance(error, Exception):
            self._set_error(error.code if isinstance(error, TurnkeepError) else type(error).__name__)
        self._span.end()

    @override
    def set_name(self, name: str) -> None:
        self._span.update_name(name)

    @override
    def set_attributes(self, attributes: Attributes) -> None:
        self._span.set_attributes(attributes)

    @override
    def set_http_status(self, status: int) -> None:
        self._span.set_attribute("http.response.status_code", status)
        if status >= (500 if self._kind is SpanKind.SERVER else 400):
            self._set_error(str(status))

    @override
    def build_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, trace.set_span_in_context(self._span))
        return headers

    def _set_error(self, error_type: str) -> None:
        self._span.set_attribute("error.type", error_type)
        self._span.set_status(StatusCode.ERROR)


class SpanRecorder:
    """`provider` is not made global, because FastAPI and the MCP library would record paths and messages with it."""

    def __init__(self, provider: TracerProvider) -> None:
        self._provider = provider
        self._tracer = provider.get_tracer("turnkeep")
        # This logger warns of each invalid `tracestate` and quotes it, even if the request is unauthenticated.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)

    def start_server_span(self, name: str, attributes: Attributes, carrier: Mapping[str, str]) -> Span:
        context, links = _PROPAGATOR.extract(carrier, Context()), []
        if outer_span := _current_span.get():
            if trace.get_current_span(context).get_span_context().is_valid:
                links.append(Link(outer_span.get_span_context()))
            else:
                context = trace.set_span_in_context(outer_span)
        span = self._tracer.start_span(name, context, SpanKind.SERVER, attributes, links)
        return _RecordedSpan(span, SpanKind.SERVER)

    def start_job_span(self, name: str, attributes: Attributes, trace_contexts: Iterable[bytes]) -> Span:
        links = [Link(_decode_trace_context(trace_context)) for trace_context in trace_contexts]
        span = self._tracer.start_span(name, Context(), SpanKind.CONSUMER, attributes, links)
        return _RecordedSpan(span, SpanKind.CONSUMER)

    def start_child_span(self, name: str, attributes: Attributes, *, is_client: bool) -> Span:
        if (span := _current_span.get()) is None:
            return NO_SPAN
        kind = SpanKind.CLIENT if is_client else SpanKind.INTERNAL
        if span.get_span_context().trace_flags.sampled:  # an unsampled span records nothing, so it can be reused
            span = self._tracer.start_span(name, trace.set_span_in_context(span), kind, attributes)
        return _RecordedSpan(span, kind)

    def encode_trace_context(self) -> bytes | None:
        if (span := _current_span.get()) is None or not (context := span.get_span_context()).trace_flags.sampled:
            return None
        return _TRACE_CONTEXT_FORMAT.pack(context.trace_id.to_bytes(16), context.span_id.to_bytes(8))

    def close(self) -> None:
        self._provider.shutdown()


def _decode_trace_context(trace_context: bytes) -> SpanContext:
    trace_id, span_id = map(int.from_bytes, _TRACE_CONTEXT_FORMAT.unpack(trace_context))
    return SpanContext(trace_id, span_id, is_remote=True, trace_flags=TraceFlags(TraceFlags.SAMPLED))
