"""Queries that compare the records of an import with the data that the tenant already has."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from turnkeep.limits import MAX_SEQ
from turnkeep.models import Tier
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Database, Row, Session
from turnkeep_core.postgres.user_rows import build_rows_sql, fetch_with_rows
from turnkeep_core.repositories.planner import DISABLE_SEQSCAN_SQL

_LOOKUP_TIMEOUT_SECONDS = 30

_CONVERSATION_KEYS = build_rows_sql("user_id bytea, id bytea")
# The fields of `RecordKeys`.
_RECORD_KEY_COLUMNS = """
user_id bytea, record_index int, conversation_id bytea, key_hash bytea, seq int, external_id text, created_at float8,
unanswered_key_hash bytea
"""

MATCH_RECORDS_SQL = f"""
SELECT r.record_index, stored.kind, stored.seq, date_part('epoch', stored.arrived_at)
FROM {build_rows_sql(_RECORD_KEY_COLUMNS)} r,
LATERAL (
    SELECT 'duplicate' AS kind, seq, arrived_at FROM turnkeep.idempotency_keys
    WHERE (user_id, conversation_id, key_hash) = (r.user_id, r.conversation_id, r.key_hash)
    UNION ALL
    SELECT by_position.* FROM turnkeep.live_conversations c, LATERAL (
        SELECT
            CASE WHEN t.seq IS NULL OR t.created_at = to_timestamp(r.created_at) THEN 'duplicate' ELSE 'conflict' END,
            r.seq, CASE WHEN t.created_at = to_timestamp(r.created_at) THEN t.arrived_at END
        FROM (SELECT 1 WHERE r.seq <= c.last_seq) used_seq LEFT JOIN turnkeep.turns t
            ON (t.user_id, t.conversation_id, t.generation, t.seq) = (r.user_id, c.id, c.generation, r.seq)
        UNION ALL
        SELECT 'conflict', NULL, NULL FROM turnkeep.turns
        WHERE (user_id, conversation_id, external_id) = (r.user_id, c.id, r.external_id COLLATE "C")
            AND generation = c.generation AND NOT c.erased_seqs @> seq
        UNION ALL
        SELECT 'partial', seq, arrived_at FROM turnkeep.idempotency_keys
        WHERE (user_id, conversation_id, key_hash) = (r.user_id, c.id, r.unanswered_key_hash) AND seq = c.last_seq
        LIMIT 1
    ) by_position
    WHERE num_nonnulls(r.seq, r.external_id, r.unanswered_key_hash) > 0
        AND (c.user_id, c.id) = (r.user_id, r.conversation_id)
    LIMIT 1
) stored
"""

LIST_CONVERSATIONS_SQL = f"""
SELECT r.id, c.tier, t.seq, date_part('epoch', least(t.created_at, t.arrived_at)), c.last_seq, c.agent
FROM {_CONVERSATION_KEYS} r
CROSS JOIN LATERAL (SELECT * FROM turnkeep.live_conversations WHERE (user_id, id) = (r.user_id, r.id) LIMIT 1) c
LEFT JOIN LATERAL (
    SELECT seq, created_at, arrived_at FROM turnkeep.turns
    WHERE (user_id, conversation_id, generation) = (r.user_id, c.id, c.generation)
        AND turnkeep.is_turn_live(seq, arrived_at, c.erased_seqs, c.retention_cutoff)
    ORDER BY seq DESC LIMIT 1
) t ON true
"""

# Only an import's keys have `key_hash = body_hash`.
LIST_IMPORTED_TURNS_SQL = f"""
SELECT r.id, k.key_hash, k.seq, k.created_at
FROM {_CONVERSATION_KEYS} r,
LATERAL (SELECT * FROM turnkeep.live_conversations WHERE (user_id, id) = (r.user_id, r.id) LIMIT 1) c,
LATERAL (
    SELECT key_hash, seq, arrived_at, (
        SELECT date_part('epoch', created_at) FROM turnkeep.turns t
        WHERE (t.user_id, t.conversation_id, t.generation, t.seq) = (r.user_id, c.id, c.generation, k.seq)
            AND k.arrived_at >= c.generation
    ) AS created_at
    FROM turnkeep.idempotency_keys k
    WHERE (user_id, conversation_id) = (r.user_id, c.id) AND key_hash = body_hash AND seq < {MAX_SEQ}
    OFFSET 0  -- keeps the index lookup by conversation
) k
ORDER BY k.arrived_at, k.seq
"""

LIST_CORE_FACT_KEYS_SQL = """
SELECT user_id, array_agg(key) AS keys FROM turnkeep.live_core_facts WHERE user_id = ANY ($1) GROUP BY user_id
"""

COUNT_PINNED_STATEMENTS_SQL = """
SELECT user_id, count(*) FROM turnkeep.statements WHERE user_id = ANY ($1) AND is_pinned GROUP BY user_id
"""

HAS_USERS_SQL = "SELECT true FROM turnkeep.users WHERE tenant_id = $1 AND external_id IS NOT NULL LIMIT 1"

GET_FIRST_KEY_USER_SQL = "SELECT user_id FROM turnkeep.idempotency_keys WHERE user_id > $1 ORDER BY user_id LIMIT 1"

LIST_OVERRIDDEN_SETTINGS_SQL = "SELECT jsonb_object_keys(settings) AS name FROM turnkeep.tenants WHERE id = $1"


type MatchKind = Literal["duplicate", "conflict", "partial"]


class RecordKeys(NamedTuple):
    """The values by which a record can match stored data."""

    user_id: bytes
    record_index: int
    conversation_id: bytes
    key_hash: bytes
    seq: int | None
    external_id: str | None
    created_at: float | None  # Unix time
    unanswered_key_hash: bytes | None  # the turn's `key_hash` if it were imported without its replies


class RecordMatch(NamedTuple):
    """A record that matches stored data. `kind` is one of:

    duplicate  the record was imported earlier or exported from this tenant, and may since have been removed
    conflict   another turn has the record's `seq` or `external_id`
    partial    the turn was imported before its replies existed, and is still the conversation's newest
    """

    record_index: int
    kind: MatchKind
    stored_seq: int | None
    stored_at: float | None  # the Unix time at which the record arrived, if that is still known


class StoredConversation(NamedTuple):
    tier: Tier
    last_turn_seq: int | None  # None if it has no live turn
    last_turn_time: float | None  # Unix time
    last_seq: int  # the highest seq that has been used
    agent: str | None


class ImportedTurn(NamedTuple):
    key_hash: bytes
    seq: int
    created_at: float | None  # Unix time; None if the turn has been deleted


async def match_records(database: Database, records: Sequence[RecordKeys]) -> list[RecordMatch]:
    return [RecordMatch(*row) for row in await _fetch_by_index(database, MATCH_RECORDS_SQL, records)]


async def get_conversations(database: Database, ids: Sequence[tuple[bytes, bytes]]) -> dict[bytes, StoredConversation]:
    """`ids` are pairs of a user id and a conversation id. Conversations that are not live are omitted."""
    rows = await _fetch_by_index(database, LIST_CONVERSATIONS_SQL, ids)
    return {conversation_id: StoredConversation(*fields) for conversation_id, *fields in rows}


async def list_imported_turns(
    database: Database, ids: Sequence[tuple[bytes, bytes]]
) -> dict[bytes, list[ImportedTurn]]:
    """Return the turns that imports added to each conversation, oldest first. See `get_conversations` for `ids`."""
    turns_by_conversation_id: dict[bytes, list[ImportedTurn]] = {}
    for conversation_id, *fields in await _fetch_by_index(database, LIST_IMPORTED_TURNS_SQL, ids):
        turns_by_conversation_id.setdefault(conversation_id, []).append(ImportedTurn(*fields))
    return turns_by_conversation_id


async def list_core_fact_keys(session: Session, user_ids: list[bytes]) -> dict[bytes, set[str]]:
    return {row["user_id"]: set(row["keys"]) for row in await session.fetch(LIST_CORE_FACT_KEYS_SQL, user_ids)}


async def count_pinned_statements(session: Session, user_ids: list[bytes]) -> dict[bytes, int]:
    return {row["user_id"]: row["count"] for row in await session.fetch(COUNT_PINNED_STATEMENTS_SQL, user_ids)}


async def has_users(session: Session, tenant: Tenant) -> bool:
    return bool(await session.fetchval(HAS_USERS_SQL, tenant.id))


async def has_idempotency_keys(session: Session, tenant: Tenant) -> bool:
    user_id: bytes = await session.fetchval(GET_FIRST_KEY_USER_SQL, tenant.user_id_prefix) or b""
    return user_id.startswith(tenant.user_id_prefix)


async def list_overridden_settings(session: Session, tenant: Tenant) -> set[str]:
    """Return the names of the settings that `tenant` has set explicitly."""
    return {row["name"] for row in await session.fetch(LIST_OVERRIDDEN_SETTINGS_SQL, tenant.id)}


async def _fetch_by_index(database: Database, query: str, rows: Sequence[tuple[object, ...]]) -> list[Row]:
    """Run `query` for `rows`. Stale statistics must not make it scan a table."""
    if not rows:
        return []
    async with database.open_transaction(_LOOKUP_TIMEOUT_SECONDS) as session:
        await session.execute(DISABLE_SEQSCAN_SQL)
        return await fetch_with_rows(session, query, rows=rows)
