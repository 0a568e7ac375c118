"""Writes turns with group commit.

The shared batch never waits for a lock and excludes large turns, so that one request cannot delay the others in it.
A large turn, or a turn whose user is locked, is appended in a per-user batch instead. A turn that may replace
another, or that raced with an erasure, goes to `turn_review`.
"""

import asyncio
from weakref import WeakValueDictionary

from turnkeep.errors import Unavailable
from turnkeep_core.application.request_limiter import RequestLimiter
from turnkeep_core.application.turn_review import WriteResult, review_and_commit
from turnkeep_core.common import json_codec
from turnkeep_core.common.batching import Batcher
from turnkeep_core.common.errors import LockTimeoutError
from turnkeep_core.domain.new_turn import NewTurn
from turnkeep_core.domain.turns import Turn
from turnkeep_core.domain.write_conflicts import AgentConflictError, IdempotencyKeyReusedError, TierConflictError
from turnkeep_core.observability import tracing
from turnkeep_core.postgres.batching import create_query_batcher
from turnkeep_core.postgres.database import Database
from turnkeep_core.postgres.nodes import create_user_batcher
from turnkeep_core.redis.cache import MAX_CACHED_TURN_BYTES, Cache, build_conversation_key
from turnkeep_core.repositories.turn_attempts import get_agent
from turnkeep_core.repositories.turns import AppendOutcome, append_turns
from turnkeep_core.settings import Settings

_MAX_SHARED_BATCH_TURN_BYTES = 256 * 1024


class TurnWriter:
    def __init__(self, database: Database, cache: Cache, settings: Settings) -> None:
        self._database = database
        self._cache = cache
        self._idle_seconds = settings.idle_seconds
        self._shared_batcher = create_user_batcher(
            database, "append_turns", self._commit_shared_batch, lambda turn: turn.conversation.user.id
        )
        self._user_batchers: dict[bytes, Batcher[NewTurn, AppendOutcome]] = {}
        self._review_locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._user_batch_limiter = RequestLimiter(settings.database_connections // 2, "per-user writes")

    async def write_turn(self, turn: NewTurn) -> WriteResult:
        """Return once the write is committed. Raises a `Conflict` from `write_conflicts` if it was rejected."""
        turn.trace_context = tracing.encode_trace_context()
        if turn.agent is None and turn.read_set and turn.read_set.agent_id:  # a token has only the agent's hash
            turn.agent = await get_agent(self._database, turn.conversation)
        if turn.target_seq or turn.is_retry or turn.interrupted or turn.crosses_agents:
            return await self._review_turn(turn)
        user_id, conversation_id = turn.conversation.user.id, turn.conversation.id
        turn_bytes = sum([len(message.json) for message in turn.messages])
        needs_user_batch = turn_bytes > _MAX_SHARED_BATCH_TURN_BYTES or user_id in self._user_batchers
        try:
            result = None if needs_user_batch else await self._shared_batcher.submit(turn)
        except LockTimeoutError:
            result = None
        if result is None or result.outcome == "busy":
            result = await self._append_in_user_batch(turn)

        if result.outcome == "needs_review":
            return await self._review_turn(turn)
        if result.outcome == "key_conflict":
            raise IdempotencyKeyReusedError
        if result.outcome == "tier_conflict":
            raise TierConflictError
        if result.outcome == "agent_conflict":
            raise AgentConflictError
        if result.outcome == "stored" and result.old_version is not None and turn_bytes <= MAX_CACHED_TURN_BYTES:
            encoded_turn = json_codec.encode_json(Turn(result.seq, turn.created_at, turn.interrupted, turn.messages))
            key = build_conversation_key(user_id, conversation_id)
            self._cache.extend_entry(key, b"%d" % result.old_version, b"%d" % result.new_version, encoded_turn)
        return WriteResult(result.seq, is_repeated=result.outcome == "repeated")

    async def _review_turn(self, turn: NewTurn) -> WriteResult:
        # Reviews of one user need the same row lock, so they queue here and not while holding a connection.
        user_lock = self._review_locks.setdefault(turn.conversation.user.id, asyncio.Lock())
        async with user_lock, await self._user_batch_limiter.acquire(turn.conversation.user):
            return await review_and_commit(self._database, turn, self._idle_seconds)

    async def _append_in_user_batch(self, turn: NewTurn) -> AppendOutcome:
        user_id = turn.conversation.user.id
        if (batcher := self._user_batchers.get(user_id)) is None:
            batcher = self._user_batchers[user_id] = create_query_batcher("append_turns", self._commit_user_batch)
        try:
            return await batcher.submit(turn)
        finally:
            if batcher.is_idle and self._user_batchers.get(user_id) is batcher:
                del self._user_batchers[user_id]

    async def _commit_shared_batch(self, turns: list[NewTurn]) -> list[AppendOutcome]:
        return await append_turns(self._database, turns, idle_seconds=self._idle_seconds, wait_for_lock=False)

    async def _commit_user_batch(self, turns: list[NewTurn]) -> list[AppendOutcome]:
        try:
            async with await self._user_batch_limiter.acquire(turns[0].conversation.user):
                return await append_turns(self._database, turns, idle_seconds=self._idle_seconds, wait_for_lock=True)
        except LockTimeoutError as error:
            # Batcher splits and retries a batch on LockTimeoutError. That cannot help: these turns need the same lock.
            raise Unavailable(error.message, code=error.code) from error
