"""Reads memory from Redis if the cache entry is current, and otherwise from PostgreSQL.

Every read fetches the current versions from PostgreSQL concurrently with the cache entries. An entry with any other
version is a miss, which covers concurrent fills, network partitions and restored Redis snapshots.
"""

from collections.abc import Callable
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Literal, NamedTuple

import msgspec

from turnkeep import limits
from turnkeep.limits import MAX_SEQ
from turnkeep.models import Fact, Hit, Memory, Source
from turnkeep_core.application.profile_reader import ProfileReader
from turnkeep_core.application.request_limiter import RequestLimiter
from turnkeep_core.common import json_codec
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.prompt.budget import PromptContext
from turnkeep_core.domain.prompt.recent_turns import (
    EMPTY_RECENT_TURNS,
    ConversationHeader,
    InsufficientTurnsError,
    RecentTurns,
)
from turnkeep_core.domain.read_set import MEMORY_ID_PREFIX_LENGTH, ReadSet
from turnkeep_core.domain.user_memory import UserMemory
from turnkeep_core.domain.write_conflicts import check_agent
from turnkeep_core.observability.metrics import CACHE_HITS, CACHE_MISSES
from turnkeep_core.postgres.database import Database
from turnkeep_core.postgres.nodes import create_user_batcher
from turnkeep_core.redis.cache import (
    MAX_CACHED_TURN_BYTES,
    MAX_CACHED_TURNS,
    Cache,
    build_conversation_key,
    build_profile_key,
)
from turnkeep_core.repositories.recent_turns import (
    MemoryVersions,
    RecentTurnsQuery,
    RecentTurnsResult,
    decode_recent_turns,
    fetch_recent_turns,
    fetch_versions,
)

MemoryScope = Literal["user", "conversation"]

# The initial limits cover a typical window. If a reader needs more, the limit that was reached is multiplied.
_INITIAL_MAX_TURNS = 16
_INITIAL_MAX_BYTES = 256 * 1024
_LIMIT_GROWTH_FACTOR = 16
_MAX_BATCHED_TURNS = _INITIAL_MAX_TURNS * _LIMIT_GROWTH_FACTOR


class MemorySnapshot(NamedTuple):
    recent_turns: RecentTurns
    user_memory: UserMemory
    versions: MemoryVersions
    agent: str | None = None  # whose memories `user_memory` has, besides the shared ones

    def build_read_set(self, conversation: ConversationRef, context: PromptContext) -> ReadSet:
        """Call this after recall, once `context` has everything that the prompt will hold."""
        newest_turn = next(self.recent_turns.iter_turns(), None)
        memories: list[Fact | Memory] = [*context.facts, *context.memories, *context.recalled_memories]
        sources: list[Source | Hit] = [source for memory in memories for source in memory.sources]
        sources += context.recalled
        return ReadSet(
            conversation_id=conversation.id,
            logical_clock=self.versions.logical_clock,
            started_at=max(self.versions.read_at, self.versions.logical_clock),  # the system clock may step back
            last_seq=newest_turn.seq if newest_turn else 0,
            erased_seqs=self.recent_turns.header.erased_seqs,
            fact_keys=[fact.key for fact in context.facts],
            source_turns=list(
                {(source.conversation, source.seq) for source in sources if source.conversation and source.seq}
            ),
            memory_id_prefixes=[memory.id[:MEMORY_ID_PREFIX_LENGTH] for memory in memories],
            summarized_turns=[(summary.conversation, summary.through) for summary in context.recalled_summaries],
            agent=self.agent,
        )


_decode_header = msgspec.json.Decoder(ConversationHeader).decode


class MemoryReader:
    def __init__(self, database: Database, cache: Cache) -> None:
        self._database = database
        self._cache = cache
        self._profile_reader = ProfileReader(database, cache)
        self._versions_batcher = create_user_batcher(
            database, "get_versions", partial(fetch_versions, database, for_prompt=False), attrgetter("user.id")
        )
        self._prompt_versions_batcher = create_user_batcher(
            database, "get_versions", partial(fetch_versions, database, for_prompt=True), attrgetter("user.id")
        )
        self._turns_batcher = create_user_batcher(
            database,
            "get_recent_turns",
            partial(fetch_recent_turns, database),
            attrgetter("conversation.user.id"),
            max_batch_size=32,
        )
        self.large_read_limiter = RequestLimiter(3, "large reads")

    async def read_recent_turns[T](
        self, conversation: ConversationRef, reader: Callable[[RecentTurns], T], *, expected_turns: int
    ) -> T:
        """Call `reader` with the newest turns and return its result.

        `expected_turns` are read first. If `reader` needs more, they are read from the cache, and then from PostgreSQL.
        """
        entry = self._cache.read_entry(build_conversation_key(conversation.user.id, conversation.id), expected_turns)
        versions = await self._versions_batcher.submit(conversation)
        return await self._read_turns_through_cache(conversation, versions, await entry, reader, expected_turns)

    async def read_snapshot[T](
        self,
        conversation: ConversationRef,
        reader: Callable[[MemorySnapshot], T],
        *,
        agent: str | None = None,
        scope: MemoryScope = "user",
        before_seq: int | None = None,
    ) -> T:
        """Call `reader` with the newest turns and the profile, and return its result.

        `reader` must be pure, because it is called again if it needs more turns. If `before_seq` is given, the snapshot
        excludes the turns with `seq >= before_seq` and everything derived from them. `agent` defaults to the
        conversation's. If an existing conversation has another one or none, this raises `AgentConflictError`.
        """
        user = conversation.user
        turns_entry = self._cache.read_entry(build_conversation_key(user.id, conversation.id))
        profile_entry = self._cache.read_entry(build_profile_key(user.id), 0)
        versions = await self._prompt_versions_batcher.submit(conversation)
        if versions.conversation_version is not None:
            check_agent(agent, versions.agent)
            agent = versions.agent
        if before_seq is None:
            user_memory = await self._profile_reader.read_through_cache(user, agent, versions, await profile_entry)
        else:
            user_memory = await self._profile_reader.read_before_turn(user, agent, conversation.id, before_seq)
        if scope == "conversation" or not user_memory.is_enabled:
            user_memory = user_memory.restrict_to_conversation(conversation.external_id)

        def call_reader(recent_turns: RecentTurns) -> T:
            return reader(MemorySnapshot(recent_turns, user_memory, versions, agent))

        if before_seq is None:
            return await self._read_turns_through_cache(conversation, versions, await turns_entry, call_reader)
        return await self._read_turns_from_database(conversation, call_reader, before_seq=before_seq)

    async def _read_turns_through_cache[T](
        self,
        conversation: ConversationRef,
        versions: MemoryVersions,
        entry: list[bytes] | None,
        reader: Callable[[RecentTurns], T],
        max_entry_turns: int = MAX_CACHED_TURNS,
    ) -> T:
        """`entry` was read with the limit `max_entry_turns`."""
        if versions.conversation_version is None:
            return reader(EMPTY_RECENT_TURNS)
        if entry and len(entry) > 1 and entry[0] == b"%d" % versions.conversation_version:
            try:
                header = _decode_header(entry[1])
                if header.oldest_at > versions.retention_cutoff:
                    result = reader(RecentTurns(header, entry[2:]))
                    CACHE_HITS.inc()
                    return result
            except InsufficientTurnsError:
                if len(entry) > MAX_CACHED_TURNS:  # the entry is already full, so refilling it would not help
                    CACHE_MISSES.inc()
                    return await self._read_turns_from_database(conversation, reader)
                if len(entry[2:]) == max_entry_turns:
                    entry = await self._cache.read_entry(build_conversation_key(conversation.user.id, conversation.id))
                    return await self._read_turns_through_cache(conversation, versions, entry, reader)
            except msgspec.DecodeError, UnicodeDecodeError:
                pass  # a corrupt entry is a miss
        CACHE_MISSES.inc()
        lease = await self._cache.acquire_lease(build_conversation_key(conversation.user.id, conversation.id))
        return await self._read_turns_from_database(conversation, reader, lease=lease)

    async def _read_turns_from_database[T](
        self,
        conversation: ConversationRef,
        reader: Callable[[RecentTurns], T],
        *,
        before_seq: int = MAX_SEQ,
        lease: bytes | None = None,
    ) -> T:
        """Load more turns until `reader` has enough. If `lease` is given, also fill the cache entry."""
        max_turns, max_bytes = _INITIAL_MAX_TURNS, _INITIAL_MAX_BYTES
        while True:
            query = RecentTurnsQuery(conversation, before_seq, min(max_turns, MAX_SEQ), max_bytes)
            if (query_result := await self._load_recent_turns(query)) is None:
                return reader(EMPTY_RECENT_TURNS)
            reached_byte_limit = len(query_result.newest_first) < max_turns
            is_truncated = reached_byte_limit and max_bytes == limits.MAX_READ_BYTES
            try:
                result = reader(RecentTurns(query_result.header, query_result.newest_first, is_truncated=is_truncated))
            except InsufficientTurnsError:
                if reached_byte_limit:
                    max_bytes = min(max_bytes * _LIMIT_GROWTH_FACTOR, limits.MAX_READ_BYTES)
                else:
                    max_turns *= _LIMIT_GROWTH_FACTOR
                continue
            if lease:
                self._fill_turns_entry(conversation, lease, query_result)
            return result

    async def _load_recent_turns(self, query: RecentTurnsQuery) -> RecentTurnsResult | None:
        if query.max_turns <= _MAX_BATCHED_TURNS and query.max_bytes == _INITIAL_MAX_BYTES:
            row = await self._turns_batcher.submit(query)
        else:  # a large read is not batched, so that it does not delay other requests
            async with await self.large_read_limiter.acquire(query.conversation.user):
                (row,) = await fetch_recent_turns(self._database, [query])
        return decode_recent_turns(row)

    def _fill_turns_entry(self, conversation: ConversationRef, lease: bytes, query_result: RecentTurnsResult) -> None:
        encoded_turns = map(json_codec.encode_json, query_result.newest_first[:MAX_CACHED_TURNS])
        self._cache.fill_entry(
            build_conversation_key(conversation.user.id, conversation.id),
            lease,
            b"%d" % query_result.version,
            json_codec.encode_json(query_result.header),
            list(takewhile(lambda encoded_turn: len(encoded_turn) <= MAX_CACHED_TURN_BYTES, encoded_turns)),
        )
