"""An in-process LRU cache of what searches derive from users' data, bounded in size and in age.

It has no invalidation. A reader validates an entry against PostgreSQL on every use, and stores only the valid part
again. Erased data therefore leaves an entry at its next use, or with the entry after `TTL_SECONDS`.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable
from contextvars import Context
from typing import NamedTuple

from turnkeep_core.common.json_codec import encode_json

TTL_SECONDS = 600

ENTRY_OVERHEAD_BYTES = 1_000
_OBJECT_BYTES_PER_JSON_BYTE = 4


type _TypedKey = tuple[type, Hashable]


class _Entry(NamedTuple):
    value: object
    byte_count: int
    expires_at: float  # on the event loop's clock


class SearchCache:
    def __init__(self, max_bytes: int, ttl_seconds: float = TTL_SECONDS) -> None:
        self._max_bytes, self._ttl_seconds = max_bytes, ttl_seconds
        self._entries: OrderedDict[_TypedKey, _Entry] = OrderedDict()  # least recently stored first
        self._expiry_timer: asyncio.TimerHandle | None = None
        self.byte_count = 0

    @property
    def max_search_bytes(self) -> int:
        """The most that one search may store, so that a large index does not evict all others."""
        return self._max_bytes // 4

    def get[T](self, value_type: type[T], key: Hashable) -> T | None:
        """The result may be stale. `key` must include the user's id."""
        entry = self._entries.get((value_type, key))
        return entry.value if entry and isinstance(entry.value, value_type) else None

    def put(self, key: Hashable, value: object, byte_count: int) -> None:
        """Replace the entry of `key` and the type of `value`. `byte_count` estimates the memory that `value` holds."""
        loop, typed_key = asyncio.get_running_loop(), (type(value), key)
        self._remove_entry(typed_key)
        if (byte_count := byte_count + ENTRY_OVERHEAD_BYTES) > self.max_search_bytes:
            return
        entry = _Entry(value, byte_count, loop.time() + self._ttl_seconds)
        self._entries[typed_key] = entry
        self.byte_count += entry.byte_count
        while self.byte_count > self._max_bytes:
            self._remove_entry(next(iter(self._entries)))
        if self._expiry_timer is None:
            self._remove_expired_entries()

    def close(self) -> None:
        if self._expiry_timer:
            self._expiry_timer.cancel()

    def _remove_entry(self, typed_key: _TypedKey) -> None:
        if entry := self._entries.pop(typed_key, None):
            self.byte_count -= entry.byte_count

    def _remove_expired_entries(self) -> None:
        """Also schedule the next call, for when the oldest remaining entry expires."""
        loop, self._expiry_timer = asyncio.get_running_loop(), None
        while self._entries:
            typed_key, entry = next(iter(self._entries.items()))
            if entry.expires_at > loop.time():
                # A new context keeps the timer from retaining the context variables of a request.
                self._expiry_timer = loop.call_at(entry.expires_at, self._remove_expired_entries, context=Context())
                return
            self._remove_entry(typed_key)


def estimate_object_bytes(value: object) -> int:
    """Estimate the memory of wire models, such as a list of `Memory`."""
    return _OBJECT_BYTES_PER_JSON_BYTE * len(encode_json(value))
