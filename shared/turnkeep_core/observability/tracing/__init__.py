"""OpenTelemetry tracing. A span's name and attributes must contain no message text, API key or external id.

While tracing is off, OpenTelemetry is not imported and every `start_` function returns `NO_SPAN`. Reads and appends do
not even call those: a traced subclass replaces each of their components at start-up if `is_enabled()`.
"""

import asyncio
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from turnkeep.errors import Misconfigured
from turnkeep_core.observability.logging import log
from turnkeep_core.observability.tracing.span import NO_SPAN, Attributes, Span

if TYPE_CHECKING:
    from turnkeep_core.observability.tracing.recorder import SpanRecorder

_recorder: SpanRecorder | None = None


def start_tracing(service_name: str) -> None:
    """Turn tracing on if the environment asks for it. Call this before opening any connection.

    A failure is only logged, because platforms set OpenTelemetry's variables for every process that they run.
    """
    global _recorder
    from turnkeep_core.observability.tracing.configuration import create_tracer_provider

    try:
        provider = create_tracer_provider(service_name)
    except Misconfigured as error:
        log.warning("tracing is off", cause=error.message)
        return
    if provider:
        from turnkeep_core.observability.tracing.recorder import SpanRecorder

        _recorder = SpanRecorder(provider)
        log.info("tracing is on")


def stop_tracing() -> None:
    """Export the buffered spans. This blocks until the collector has responded or the export has timed out."""
    global _recorder
    recorder, _recorder = _recorder, None
    if recorder:
        recorder.close()


def is_enabled() -> bool:
    return _recorder is not None


def start_server_span(name: str, attributes: Attributes, carrier: Mapping[str, str]) -> Span:
    """The parent is the `traceparent` in `carrier`, and the current span is then a link. Otherwise it is the parent."""
    return _recorder.start_server_span(name, attributes, carrier) if _recorder else NO_SPAN


def start_job_span(name: str, attributes: Attributes, trace_contexts: Iterable[bytes] = ()) -> Span:
    """Start a new trace that links to `trace_contexts`, which are results of `encode_trace_context`."""
    return _recorder.start_job_span(name, attributes, trace_contexts) if _recorder else NO_SPAN


def start_span(name: str) -> Span:
    return _recorder.start_child_span(name, {}, is_client=False) if _recorder else NO_SPAN


def start_client_span(name: str, attributes: Attributes) -> Span:
    """Start the span of a call to another service."""
    return _recorder.start_child_span(name, attributes, is_client=True) if _recorder else NO_SPAN


def start_store_span(system: str, operation: str) -> Span:
    return start_client_span(f"{system} {operation}", {"db.system.name": system, "db.query.summary": operation})


def end_span_when_done(span: Span, future: asyncio.Future[Any]) -> None:
    future.add_done_callback(partial(_end_span, span))


def encode_trace_context() -> bytes | None:
    """Return the current span's trace id and span id, or None if it is not sampled."""
    return _recorder.encode_trace_context() if _recorder else None


def _end_span(span: Span, future: asyncio.Future[Any]) -> None:
    span.end(asyncio.CancelledError() if future.cancelled() else future.exception())
