"""Decides which steps of a search run in a thread. For a small input, a thread would cost more than the step."""

from collections.abc import Callable, Sequence

from turnkeep_core.application.request_limiter import run_in_thread
from turnkeep_core.search.documents import rank_documents
from turnkeep_core.search.query import Query, QueryEmbedding
from turnkeep_core.search.scan import estimate_scan_cost
from turnkeep_core.search.segments import Segment

# Each limit is a few milliseconds of work.
MAX_INLINE_SCAN_COST = 2_000_000  # see `estimate_scan_cost`
MAX_INLINE_TOKENS = 10_000  # of messages to decode
MAX_INLINE_MASKED_CHARACTERS = 12_000  # of messages to mask and cut to excerpts
MAX_INLINE_CHARACTERS = 4_000  # of text to split into terms


async def offload_if[T](is_large: bool, function: Callable[[], T]) -> T:
    return await run_in_thread(function) if is_large else function()


async def rank_without_blocking(
    documents: Sequence[Segment], query: Query, embedding: QueryEmbedding | None, *, only_relevant: bool
) -> list[int]:
    """Like `rank_documents`."""
    is_large = estimate_scan_cost(documents, query) > MAX_INLINE_SCAN_COST
    return await offload_if(is_large, lambda: rank_documents(documents, query, embedding, only_relevant=only_relevant))
