"""The gateway's Prometheus counters and histograms. No label identifies a user or a tenant.

Several gateway processes are aggregated with prometheus_client's multiprocess mode: each process writes to
memory-mapped files in a shared directory, and a scrape sums them. The files of an exited process are kept, so that
counters never decrease.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from tempfile import TemporaryDirectory

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

_MULTIPROCESS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

# Not the default registry, which workers serve and which includes per-process metrics.
_REGISTRY = CollectorRegistry()

_REQUEST_SECONDS = Histogram(
    "turnkeep_request_seconds",
    "Request duration in seconds.",
    ["route", "status"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0),
    registry=_REGISTRY,
)
OMITTED_RECALLS = Counter("turnkeep_omitted_recalls", "Omitted recalls, by cause.", ["cause"], registry=_REGISTRY)
for _cause in ("timeout", "error"):  # `rate` misses the first increment of a series that did not exist at 0
    OMITTED_RECALLS.labels(_cause)
_CACHE_READS = Counter("turnkeep_cache_reads", "Cache reads, by result.", ["result"], registry=_REGISTRY)
CACHE_HITS = _CACHE_READS.labels("hit")
CACHE_MISSES = _CACHE_READS.labels("miss")
SEARCHES_WITHOUT_EMBEDDER = Counter(
    "turnkeep_searches_without_embedder",
    "Searches that fell back to keywords because the embedder was unavailable.",
    registry=_REGISTRY,
)
_PLAIN_TEXT_RETRIES = Counter(
    "turnkeep_plain_text_retries",
    "Proxied requests that the provider rejected and that were repeated with stored history as plain text, by result.",
    ["result"],
    registry=_REGISTRY,
)
ACCEPTED_RETRIES = _PLAIN_TEXT_RETRIES.labels("accepted")
FAILED_RETRIES = _PLAIN_TEXT_RETRIES.labels("failed")
_CHAT_TOKENS = Counter(
    "turnkeep_chat_tokens", "Tokens in proxied requests, as reported by the provider.", ["kind"], registry=_REGISTRY
)
CHAT_PROMPT_TOKENS = _CHAT_TOKENS.labels("prompt")
CHAT_COMPLETION_TOKENS = _CHAT_TOKENS.labels("completion")


@cache
def get_request_histogram(route: str, status: int) -> Histogram:
    """`route` is the name of the handler function. The result is cached, because `labels` is slow."""
    return _REQUEST_SECONDS.labels(route, status)


@contextmanager
def configure_metrics(process_count: int) -> Iterator[None]:
    """Configure metrics for a gateway whose `process_count` processes are started inside this block.

    prometheus_client reads the directory variable when it is imported, so the processes must be spawned, not forked.
    A single process keeps its metrics in memory.
    """
    if process_count == 1:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # multiprocess mode has no `_created` series either
        yield
        return
    with TemporaryDirectory(prefix="turnkeep-metrics-") as directory:
        os.environ[_MULTIPROCESS_DIRECTORY_VARIABLE] = directory
        try:
            yield
        finally:
            del os.environ[_MULTIPROCESS_DIRECTORY_VARIABLE]


def render_metrics(extra_collector: Collector) -> bytes:
    """Return the metrics of all gateway processes and of `extra_collector`, in the Prometheus text format."""
    collector: Collector = _REGISTRY
    if _MULTIPROCESS_DIRECTORY_VARIABLE in os.environ:
        collector = MultiProcessCollector(None)  # type: ignore[no-untyped-call]
    return generate_latest(collector) + generate_latest(extra_collector)
