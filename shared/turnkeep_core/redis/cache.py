"""The Redis cache and its keys.

An entry is a list: a version, a header, then items, newest first. It is valid only if its version equals the
current version in PostgreSQL, so the cache cannot cause a stale read, and any cache failure is a miss.

Erased text must not remain in Redis either. A fill therefore needs a lease acquired before PostgreSQL was read, and an
append extends only the entry with the preceding version. A purge deletes both entry and lease, so a write that was in
flight has no effect after it.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, override

from turnkeep.errors import Unavailable
from turnkeep_core.observability import tracing
from turnkeep_core.redis.connection import REDIS_ERRORS, RedisCommand, describe_redis_error
from turnkeep_core.redis.node import create_miss
from turnkeep_core.redis.router import RedisRouter
from turnkeep_core.settings import Settings

MAX_CACHED_TURNS = 48
MAX_CACHED_TURN_BYTES = 32 * 1024
_ENTRY_TTL_SECONDS = 600
_LEASE_TTL_SECONDS = 10
MAX_ENTRY_LIFETIME_SECONDS = _ENTRY_TTL_SECONDS + _LEASE_TTL_SECONDS

# Concurrent misses share one lease. If each replaced the previous lease, no fill might ever succeed.
_ACQUIRE_LEASE_SCRIPT = (
    b"""
local current = redis.pcall('LINDEX', KEYS[1], 0)
if type(current) == 'string' and current:sub(1, 6) == 'lease:' then return current end
redis.call('DEL', KEYS[1])
redis.call('RPUSH', KEYS[1], ARGV[1])
redis.call('EXPIRE', KEYS[1], %d)
return ARGV[1]
"""
    % _LEASE_TTL_SECONDS
)

_FILL_ENTRY_SCRIPT = (
    b"""
if redis.call('LINDEX', KEYS[1], 0) ~= ARGV[1] then return end
redis.call('DEL', KEYS[1])
redis.call('RPUSH', KEYS[1], unpack(ARGV, 2))
redis.call('EXPIRE', KEYS[1], %d)
"""
    % _ENTRY_TTL_SECONDS
)

_EXTEND_ENTRY_SCRIPT = b"""
local version, header = unpack(redis.call('LRANGE', KEYS[1], 0, 1))
if version ~= ARGV[1] then return end
redis.call('LSET', KEYS[1], 1, ARGV[3])
redis.call('LSET', KEYS[1], 0, header)
if redis.call('LPUSH', KEYS[1], ARGV[2]) > %d then redis.call('RPOP', KEYS[1]) end
""" % (MAX_CACHED_TURNS + 2)

_FIND_ITEM_SCRIPT = b"""
local entry = redis.call('LRANGE', KEYS[1], 0, -1)
if entry[1] ~= ARGV[1] then return end
for index = 3, #entry do
    if entry[index]:sub(1, #ARGV[2]) == ARGV[2] then return entry[index]:sub(#ARGV[2] + 1) end
end
"""


# The 1 is the version of the entry format. The braces are a hash tag, which keeps a user's keys on one cluster node.
def build_profile_key(user_id: bytes) -> bytes:
    return b"turnkeep:1:{%b}" % user_id.hex().encode()


def build_conversation_key(user_id: bytes, conversation_id: bytes) -> bytes:
    return f"turnkeep:1:{{{user_id.hex()}}}:{conversation_id.hex()}".encode()


def build_rate_limit_key(sentinel_user_id: bytes) -> bytes:
    return b"turnkeep:rate:%b" % sentinel_user_id.hex().encode()


def get_cache_url(settings: Settings) -> str | None:
    """Return None if the cache is disabled."""
    url = settings.cache_url or settings.require_url("redis_url")
    return None if url == "off" else url


class Cache:
    def __init__(self, settings: Settings) -> None:
        url = get_cache_url(settings)
        self._router = RedisRouter(url, settings) if url else None

    def read_entry(self, key: bytes, max_items: int = MAX_CACHED_TURNS) -> asyncio.Future[list[bytes] | None]:
        return self.send_command(key, ("LRANGE", key, 0, max_items + 1))

    def find_item(self, key: bytes, version: bytes, prefix: bytes) -> asyncio.Future[bytes | None]:
        """Resolve to the rest of the newest item that starts with `prefix`, if the entry has `version`."""
        return self.send_command(key, ("EVAL", _FIND_ITEM_SCRIPT, 1, key, version, prefix))

    def acquire_lease(self, key: bytes) -> asyncio.Future[bytes | None]:
        return self.send_command(key, ("EVAL", _ACQUIRE_LEASE_SCRIPT, 1, key, b"lease:" + secrets.token_bytes(12)))

    def fill_entry(self, key: bytes, lease: bytes, version: bytes, header: bytes, items: Sequence[bytes] = ()) -> None:
        self._defer_write(key, ("EVAL", _FILL_ENTRY_SCRIPT, 1, key, lease, version, header, *items))

    def extend_entry(self, key: bytes, old_version: bytes, new_version: bytes, item: bytes) -> None:
        self._defer_write(key, ("EVAL", _EXTEND_ENTRY_SCRIPT, 1, key, old_version, new_version, item))

    def send_command(self, key: bytes, command: RedisCommand) -> asyncio.Future[Any]:
        """Resolve to the reply of the node that owns `key`, or to None after any failure."""
        return self._router.get_node(key).send_command(command) if self._router else create_miss()

    async def purge_keys(self, keys: set[bytes]) -> None:
        """Delete `keys`. Unlike the other methods, this raises `Unavailable`, because a receipt depends on it."""
        if self._router:
            try:
                await self._router.delete_keys(keys)
            except REDIS_ERRORS as error:
                raise Unavailable(f"The cache is unavailable ({describe_redis_error(error)}).") from error

    async def close(self) -> None:
        if self._router:
            await self._router.close()

    def _defer_write(self, key: bytes, command: RedisCommand) -> None:
        if self._router:
            self._router.get_node(key).defer_write(command)


class _TracedCache(Cache):
    @override
    def send_command(self, key: bytes, command: RedisCommand) -> asyncio.Future[Any]:
        reply = super().send_command(key, command)
        if not reply.done():  # otherwise the cache is off, or the node is down
            tracing.end_span_when_done(tracing.start_store_span("redis", str(command[0])), reply)
        return reply


@asynccontextmanager
async def open_cache(settings: Settings) -> AsyncIterator[Cache]:
    cache = _TracedCache(settings) if tracing.is_enabled() else Cache(settings)
    try:
        yield cache
    finally:
        await cache.close()
