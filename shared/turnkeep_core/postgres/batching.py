"""Batches of queries. With tracing, each item has its own span, which covers the queue and the shared round trip."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from typing import Any, override

from turnkeep_core.common.batching import Batcher
from turnkeep_core.observability import tracing

type RunBatch[Item, Result] = Callable[[list[Item]], Awaitable[Sequence[Result]]]


def create_query_batcher[Item, Result](
    operation: str, run_batch: RunBatch[Item, Result], **options: Any
) -> Batcher[Item, Result]:
    """Create a `Batcher` for a PostgreSQL query. `operation` names its spans, if tracing is on."""
    return _TracedBatcher(operation, run_batch, **options) if tracing.is_enabled() else Batcher(run_batch, **options)


class _TracedBatcher[Item, Result](Batcher[Item, Result]):
    def __init__(self, operation: str, run_batch: RunBatch[Item, Result], **options: Any) -> None:
        super().__init__(run_batch, **options)
        self._operation = operation

    @override
    def submit(self, item: Item) -> asyncio.Future[Result]:
        span = tracing.start_store_span("postgresql", self._operation)
        # With this request's context, the batcher's task would attribute every later batch to it.
        future = Context().run(super().submit, item)
        tracing.end_span_when_done(span, future)
        return future
