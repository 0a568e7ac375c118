from types import SimpleNamespace

import pytest

from tests.support.fake_clock import FakeClock
from turnkeep.errors import RateLimited
from turnkeep_core.redis.rate_limiter import RateLimiter

TENANT = SimpleNamespace(
    sentinel_user_id=b"tenant", settings=SimpleNamespace(requests_per_minute=10, user_requests_per_minute=1)
)


class ScriptedRedis:
    """Returns `replies` in order, and then None, as during an outage."""

    def __init__(self, *replies):
        self._replies = iter(replies)

    async def send_command(self, key, command):
        return next(self._replies, None)


async def test_outage_continues_the_shared_count_and_window():
    clock = FakeClock()
    limiter = RateLimiter(ScriptedRedis([8, 20_000]), clock)
    await limiter.count_request(TENANT, None)
    await limiter.count_request(TENANT, None)
    with pytest.raises(RateLimited) as raised:
        await limiter.count_request(TENANT, None)
    assert raised.value.retry_after == 20

    clock.advance_time(20)
    for _ in range(10):
        await limiter.count_request(TENANT, None)
    with pytest.raises(RateLimited) as raised:
        await limiter.count_request(TENANT, None)
    assert raised.value.retry_after == 60


async def test_limit_holds_if_redis_loses_the_count():
    limiter = RateLimiter(ScriptedRedis([9, 20_000], [0, 60_000]), FakeClock())
    await limiter.count_request(TENANT, None)
    with pytest.raises(RateLimited):
        await limiter.count_request(TENANT, None)


async def test_eviction_keeps_the_windows_that_have_not_ended():
    clock = FakeClock()
    limiter = RateLimiter(ScriptedRedis(), clock)
    first_user, second_user = SimpleNamespace(id=b"first"), SimpleNamespace(id=b"second")
    await limiter.count_request(TENANT, first_user)
    clock.advance_time(40)
    await limiter.count_request(TENANT, second_user)
    clock.advance_time(30)

    await limiter.count_request(TENANT, first_user)
    with pytest.raises(RateLimited, match="user_requests_per_minute is 1"):
        await limiter.count_request(TENANT, second_user)
