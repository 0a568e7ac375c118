"""Fixed-window limits on the requests per minute of each tenant and each user.

Redis holds the count that all gateways share. Each process also keeps the last count that it saw, and continues from it
while Redis is unavailable or has lost the count.
"""

import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from turnkeep.errors import RateLimited
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.redis.cache import Cache, build_rate_limit_key, open_cache
from turnkeep_core.settings import Settings

_WINDOW_SECONDS = 60

# Counts the request if it is within the limit ARGV[1]. Returns the previous count and the window's remaining ms.
_COUNT_REQUEST_SCRIPT = (
    b"""
local count = tonumber(redis.call('GET', KEYS[1]) or 0)
if count < tonumber(ARGV[1]) and redis.call('INCR', KEYS[1]) == 1 then redis.call('EXPIRE', KEYS[1], %d) end
return {count, redis.call('PTTL', KEYS[1])}
"""
    % _WINDOW_SECONDS
)


@dataclass(slots=True)
class _Window:
    request_count: int = 0
    ends_at: float = -math.inf


class RateLimiter:
    def __init__(self, redis: Cache, clock: Callable[[], float] = time.monotonic) -> None:
        self._redis = redis
        self._clock = clock
        self._windows: defaultdict[bytes, _Window] = defaultdict(_Window)  # by Redis key
        self._next_eviction_at = -math.inf

    async def count_request(self, tenant: Tenant, user: UserRef | None) -> None:
        """Count one request, or raise `RateLimited`.

        The user's limit is checked first, so that the requests that it rejects do not consume the tenant's.
        """
        if user and (limit := tenant.settings.user_requests_per_minute):
            await self._count_in_window(user.id, limit, "user_requests_per_minute")
        if limit := tenant.settings.requests_per_minute:
            await self._count_in_window(tenant.sentinel_user_id, limit, "requests_per_minute")

    async def _count_in_window(self, user_id: bytes, limit: int, setting_name: str) -> None:
        key, sent_at = build_rate_limit_key(user_id), self._clock()
        reply = await self._redis.send_command(key, ("EVAL", _COUNT_REQUEST_SCRIPT, 1, key, limit))

        if (now := self._clock()) >= self._next_eviction_at:
            self._evict_expired_windows(now)
        window = self._windows[key]
        if now >= window.ends_at:
            window.request_count, window.ends_at = 0, now + _WINDOW_SECONDS
        if reply:
            shared_count, remaining_ms = reply
            if shared_count >= window.request_count:
                # Measured from `sent_at`, the local window cannot outlast the shared one.
                window.request_count, window.ends_at = shared_count, sent_at + remaining_ms / 1000
        if window.request_count >= limit:
            error = RateLimited(f"Rate limit exceeded: this tenant's {setting_name} is {limit:,}.")
            error.retry_after = max(math.ceil(window.ends_at - now), 1)
            raise error
        window.request_count += 1

    def _evict_expired_windows(self, now: float) -> None:
        self._windows = defaultdict(
            _Window, {key: window for key, window in self._windows.items() if window.ends_at > now}
        )
        self._next_eviction_at = now + _WINDOW_SECONDS


@asynccontextmanager
async def open_rate_limiter(settings: Settings, cache: Cache) -> AsyncIterator[RateLimiter]:
    """Count on the connection of `cache`, or on a connection to `redis_url` if the cache is off."""
    if settings.cache_url == "off" and settings.redis_url:
        async with open_cache(settings.model_copy(update={"cache_url": None})) as redis:
            yield RateLimiter(redis)
    else:
        yield RateLimiter(cache)
