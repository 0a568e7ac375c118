"""Reads the `UserMemory` that one agent sees, through the cache.

A user has a single cache entry, so that one purge covers all agents. Its header is the shared memory, and each item is
what one agent sees. A read with no agent never transfers the items.
"""

from datetime import datetime

import msgspec

from turnkeep_core.common import json_codec
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.domain.memories import select_visible
from turnkeep_core.domain.user_memory import UserMemory, build_user_memory
from turnkeep_core.observability.metrics import CACHE_HITS, CACHE_MISSES
from turnkeep_core.postgres.database import Database
from turnkeep_core.redis.cache import Cache, build_profile_key
from turnkeep_core.repositories.recent_turns import MemoryVersions
from turnkeep_core.repositories.statements import StatementSnapshot, load_visible_statements


class _CachedProfile(msgspec.Struct, array_like=True, frozen=True):
    oldest_arrived_at: datetime
    valid_until: datetime
    user_memory: UserMemory


_EMPTY_USER_MEMORY = UserMemory()

_decode_profile = msgspec.json.Decoder(_CachedProfile).decode


class ProfileReader:
    def __init__(self, database: Database, cache: Cache) -> None:
        self._database = database
        self._cache = cache

    async def read_through_cache(
        self, user: UserRef, agent: str | None, versions: MemoryVersions, entry: list[bytes] | None
    ) -> UserMemory:
        """`entry` has the version and the header of the user's cache entry."""
        if versions.profile_version is None:
            return _EMPTY_USER_MEMORY
        version = _build_entry_version(user, versions.profile_version)
        encoded_profile = entry[1] if entry and len(entry) > 1 and entry[0] == version else None
        lacks_only_item = False
        if encoded_profile and agent is not None:
            encoded_profile = await self._cache.find_item(build_profile_key(user.id), version, _build_prefix(agent))
            lacks_only_item = encoded_profile is None
        if encoded_profile and (user_memory := _decode_if_current(encoded_profile, versions)):
            CACHE_HITS.inc()
            return user_memory
        CACHE_MISSES.inc()
        return await self._load_and_cache(user, agent, extends_entry=lacks_only_item)

    async def read_before_turn(
        self, user: UserRef, agent: str | None, conversation_id: bytes, before_seq: int
    ) -> UserMemory:
        """Omit what was derived from the conversation's turns from `before_seq` on."""
        exclude_from = conversation_id, before_seq
        snapshot = await load_visible_statements(self._database, user.id, agent, exclude_from=exclude_from)
        return _build_profile(user, snapshot, agent).user_memory

    async def _load_and_cache(self, user: UserRef, agent: str | None, *, extends_entry: bool) -> UserMemory:
        key = build_profile_key(user.id)
        lease = None if extends_entry else await self._cache.acquire_lease(key)
        snapshot = await load_visible_statements(self._database, user.id, agent)
        profile = _build_profile(user, snapshot, agent)
        if snapshot.version is None:
            return profile.user_memory
        version = _build_entry_version(user, snapshot.version)
        items = [] if agent is None else [_build_prefix(agent) + json_codec.encode_json(profile)]
        if extends_entry:
            self._cache.extend_entry(key, version, version, *items)
        elif lease:
            shared_profile = profile if agent is None else _build_profile(user, snapshot, None)
            self._cache.fill_entry(key, lease, version, json_codec.encode_json(shared_profile), items)
        return profile.user_memory


def has_snapshot_expired(versions: MemoryVersions, oldest_arrived_at: datetime, valid_until: datetime) -> bool:
    """Whether the maximum age or a TTL has changed a `StatementSnapshot` that has these fields."""
    return oldest_arrived_at <= versions.retention_cutoff or valid_until <= versions.read_at


def _decode_if_current(encoded_profile: bytes, versions: MemoryVersions) -> UserMemory | None:
    try:
        profile = _decode_profile(encoded_profile)
    except msgspec.DecodeError, UnicodeDecodeError:
        return None  # a corrupt entry is a miss
    return (
        None if has_snapshot_expired(versions, profile.oldest_arrived_at, profile.valid_until) else profile.user_memory
    )


def _build_entry_version(user: UserRef, profile_version: int) -> bytes:
    """It includes the tenant's settings, from which the facts are computed."""
    return b"%d:%b" % (profile_version, user.tenant.settings.fingerprint)


def _build_prefix(agent: str) -> bytes:
    return agent.encode() + b"/"  # an id cannot contain a slash


def _build_profile(user: UserRef, snapshot: StatementSnapshot, agent: str | None) -> _CachedProfile:
    statements, keys = select_visible(snapshot.statements, agent), user.tenant.settings.profile_keys
    user_memory = build_user_memory(statements, keys, is_enabled=snapshot.is_memory_enabled)
    return _CachedProfile(snapshot.oldest_arrived_at, snapshot.valid_until, user_memory)
