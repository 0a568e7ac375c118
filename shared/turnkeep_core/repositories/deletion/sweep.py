"""The sweep's tasks. Each processes one page in the caller's transaction, and returns whether it found any rows.

A task finds its rows through an index on their due time, so with nothing due its cost is independent of table size.
It skips locked users, so several workers can sweep concurrently and the sweep never queues for a user's lock.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from turnkeep_core.postgres.database import Session
from turnkeep_core.postgres.user_rows import build_rows_sql, execute_with_rows
from turnkeep_core.repositories.deletion.user_locks import lock_users
from turnkeep_core.repositories.planner import DISABLE_SEQSCAN_SQL, force_index_scans

_PAGE_SIZE = 100
_MAX_AGED_CONVERSATIONS = 1_000
_MAX_DELETED_KEYS = 1_000

_RETENTION_CUTOFF = "turnkeep.get_retention_cutoff(max_age, max_age_cutoff)"
_HAS_PENDING_ERASURE = "EXISTS (SELECT 1 FROM turnkeep.erasures WHERE user_id = u.id AND finished_at IS NULL)"

LIST_USERS_WITH_DUE_CONVERSATIONS_SQL = f"""
SELECT user_id FROM turnkeep.conversations WHERE sweep_at <= now() ORDER BY sweep_at LIMIT {_PAGE_SIZE}
"""

LIST_EXPIRED_CONVERSATIONS_SQL = f"""
SELECT tenant_id, user_id, id FROM turnkeep.conversations
WHERE user_id = ANY ($1) AND expires_at <= now() LIMIT {_PAGE_SIZE}
"""
ERASE_EXPIRED_CONVERSATION_SQL = "SELECT turnkeep.erase_conversation($1, $2, $3, 'expired')"

RESCHEDULE_CONVERSATIONS_SQL = """
UPDATE turnkeep.conversations SET sweep_at = expires_at
WHERE user_id = ANY ($1) AND sweep_at <= now() AND expires_at > now()
"""

LIST_USERS_WITH_AGED_TURNS_SQL = f"SELECT unnest(turnkeep.list_users_with_aged_rows(false, {_PAGE_SIZE}))"

LIST_AGED_CONVERSATIONS_SQL = f"""
SELECT c.tenant_id, c.user_id, c.id, {_RETENTION_CUTOFF}
FROM turnkeep.conversations c JOIN turnkeep.tenants ON tenants.id = c.tenant_id
WHERE c.user_id = ANY ($1) AND c.oldest_at <= {_RETENTION_CUTOFF} LIMIT {_MAX_AGED_CONVERSATIONS}
"""
ERASE_AGED_TURNS_SQL = "SELECT turnkeep.erase_aged_turns($1, $2, $3, $4)"

LIST_USERS_WITH_AGED_FACTS_SQL = f"SELECT unnest(turnkeep.list_users_with_aged_rows(true, {_PAGE_SIZE}))"
LIST_RETENTION_CUTOFFS_SQL = "SELECT tenant_id, id, retention_cutoff FROM turnkeep.live_users WHERE id = ANY ($1)"
ERASE_AGED_FACTS_SQL = "SELECT turnkeep.erase_old_statements($1, $2, 'aged', p_cutoff => $3)"

LIST_DUE_USERS_SQL = f"SELECT id FROM turnkeep.users WHERE sweep_at <= now() ORDER BY sweep_at LIMIT {_PAGE_SIZE}"

LIST_USERS_WITHOUT_ERASURES_SQL = f"""
SELECT tenant_id, id FROM turnkeep.users u WHERE id = ANY ($1) AND NOT {_HAS_PENDING_ERASURE}
"""
EXPIRE_FACTS_SQL = "SELECT turnkeep.expire_facts($1, $2)"

DELETE_EMPTY_USERS_SQL = f"""
DELETE FROM turnkeep.users u
WHERE id = ANY ($1) AND memory_disabled_at IS NULL AND NOT {_HAS_PENDING_ERASURE}
    AND NOT EXISTS (SELECT 1 FROM turnkeep.conversations WHERE user_id = u.id)
    AND NOT EXISTS (SELECT 1 FROM turnkeep.statements WHERE user_id = u.id)
    AND NOT EXISTS (SELECT 1 FROM turnkeep.core_facts WHERE user_id = u.id)
"""

# If sweep_at becomes null, the user is not checked again until an erasure or a change of profile sets it.
LIST_SWEEP_TIMES_SQL = f"""
SELECT u.id, CASE
    WHEN {_HAS_PENDING_ERASURE} THEN statement_timestamp() + interval '1 second'
    WHEN active_until + fact_extra > now() THEN active_until + fact_extra
END, CASE WHEN {_HAS_PENDING_ERASURE} THEN erased_agents END
FROM turnkeep.users u JOIN turnkeep.tenants ON tenants.id = u.tenant_id WHERE u.id = ANY ($1)
"""
RESCHEDULE_USER_SQL = "UPDATE turnkeep.users SET sweep_at = $2, erased_agents = $3 WHERE id = $1"

DELETE_OLD_PREVIEWS_SQL = """
DELETE FROM turnkeep.cleanups WHERE status = 'preview' AND finished_at < now() - interval '1 day'
"""

LIST_EXPIRED_KEYS_SQL = f"""
SELECT user_id, conversation_id, key_hash FROM turnkeep.idempotency_keys
WHERE expires_at <= now() LIMIT {_MAX_DELETED_KEYS}
"""

DELETE_EXPIRED_KEYS_SQL = f"""
DELETE FROM turnkeep.idempotency_keys k
USING {build_rows_sql("user_id bytea, conversation_id bytea, key_hash bytea")} expired, LATERAL (
    SELECT expires_at FROM turnkeep.idempotency_keys
    WHERE (user_id, conversation_id, key_hash) = (expired.user_id, expired.conversation_id, expired.key_hash)
    FOR UPDATE SKIP LOCKED
) locked
WHERE (k.user_id, k.conversation_id, k.key_hash) = (expired.user_id, expired.conversation_id, expired.key_hash)
    AND locked.expires_at <= now()
"""


class _Step(NamedTuple):
    query: str  # takes the ids of the locked candidates as $1, and checks its condition again
    call_sql: str | None = None  # runs once for each row of `query`, whose columns are its arguments


@dataclass(frozen=True)
class _UserSweepTask:
    candidates_sql: str  # selects the ids of users who may have rows due
    steps: tuple[_Step, ...]

    async def __call__(self, session: Session) -> bool:
        await session.execute(DISABLE_SEQSCAN_SQL)
        candidate_ids = [row[0] for row in await session.fetch(self.candidates_sql)]
        user_ids = await lock_users(session, candidate_ids, wait_for_lock=False)
        for query, call_sql in self.steps if user_ids else ():
            rows = await session.fetch(query, user_ids)
            if call_sql:
                await session.executemany(call_sql, rows)
        return bool(user_ids)


async def _delete_expired_records(session: Session) -> bool:
    await force_index_scans(session)
    await session.execute(DELETE_OLD_PREVIEWS_SQL)
    expired_keys = await session.fetch(LIST_EXPIRED_KEYS_SQL)
    return await execute_with_rows(session, DELETE_EXPIRED_KEYS_SQL, rows=expired_keys) > 0


SWEEP_TASKS: tuple[Callable[[Session], Awaitable[bool]], ...] = (
    _UserSweepTask(
        LIST_USERS_WITH_DUE_CONVERSATIONS_SQL,
        (_Step(LIST_EXPIRED_CONVERSATIONS_SQL, ERASE_EXPIRED_CONVERSATION_SQL), _Step(RESCHEDULE_CONVERSATIONS_SQL)),
    ),
    _UserSweepTask(LIST_USERS_WITH_AGED_TURNS_SQL, (_Step(LIST_AGED_CONVERSATIONS_SQL, ERASE_AGED_TURNS_SQL),)),
    _UserSweepTask(LIST_USERS_WITH_AGED_FACTS_SQL, (_Step(LIST_RETENTION_CUTOFFS_SQL, ERASE_AGED_FACTS_SQL),)),
    _UserSweepTask(
        LIST_DUE_USERS_SQL,
        (
            _Step(LIST_USERS_WITHOUT_ERASURES_SQL, EXPIRE_FACTS_SQL),
            _Step(DELETE_EMPTY_USERS_SQL),
            _Step(LIST_SWEEP_TIMES_SQL, RESCHEDULE_USER_SQL),
        ),
    ),
    _delete_expired_records,
)
