from contextlib import closing

from tests.support.waiting import wait_until
from turnkeep_core.application.search_cache import SearchCache


async def test_least_recently_stored_entry_is_evicted_first():
    with closing(SearchCache(100_000)) as cache:
        for key in (0, 1, 2, 3, 0, 4):
            cache.put(key, "value", 20_000)
        assert [key for key in range(5) if cache.get(str, key)] == [0, 2, 3, 4]
        assert cache.byte_count <= 100_000


async def test_oversized_value_removes_the_entry_that_it_replaces():
    with closing(SearchCache(100_000)) as cache:
        cache.put("key", "old", 1)
        cache.put("key", "new", 50_000)
        assert cache.get(str, "key") is None
        assert cache.byte_count == 0


async def test_entries_expire_without_any_further_access():
    with closing(SearchCache(100_000, ttl_seconds=0.01)) as cache:
        for key in range(2):
            cache.put(key, "value", 1)
            await wait_until(lambda: cache.byte_count == 0)
