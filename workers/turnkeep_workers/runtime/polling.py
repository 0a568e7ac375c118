"""Polls for work. LISTEN does not work through a transaction pooler, and NOTIFY would serialize commits."""

import asyncio
import time
from collections.abc import Awaitable, Callable

_MIN_INTERVAL_SECONDS = 0.05
_MAX_INTERVAL_SECONDS = 0.25
_INTERVAL_PER_IDLE_SECOND = 0.02


async def poll_for_work(enqueue_work: Callable[[], Awaitable[bool]]) -> None:
    """Call `enqueue_work` until cancelled. The longer it has found no work, the less often it is called."""
    found_at = time.monotonic()
    while True:
        if await enqueue_work():
            found_at = time.monotonic()
        await asyncio.sleep(compute_poll_interval(time.monotonic() - found_at))


def compute_poll_interval(idle_seconds: float) -> float:
    return min(max(_INTERVAL_PER_IDLE_SECOND * idle_seconds, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
