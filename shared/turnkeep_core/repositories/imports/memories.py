"""Restores exported statements and core facts."""

from datetime import datetime
from itertools import starmap
from typing import NamedTuple
from uuid import UUID, uuid4

from turnkeep.errors import Conflict
from turnkeep.limits import MAX_CORE_FACTS
from turnkeep.models import MemoryKind
from turnkeep_core.domain.export_format import CoreFactLine, FactLine, MemoryLine
from turnkeep_core.domain.spans import convert_to_spans
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.domain.tenant_settings import SECONDS_PER_DAY
from turnkeep_core.postgres.database import Session
from turnkeep_core.postgres.user_rows import build_rows_sql, execute_with_rows
from turnkeep_core.repositories.imports.records import LOCK_USERS_SQL, ImportRecord
from turnkeep_core.repositories.imports.redaction import redact_statements
from turnkeep_core.repositories.multiranges import encode_multirange
from turnkeep_core.repositories.statements import INVALIDATE_PROFILES_SQL, encode_ids, encode_text

# How long facts without a conversation are retained if the tenant's `standard_ttl_seconds` is null.
_FALLBACK_FACT_TTL_SECONDS = 30 * SECONDS_PER_DAY

# The fields of the row types below.
_STATEMENT_COLUMNS = """
user_id bytea, conversation_id bytea, conversation_external_id text, seq int, stated_at timestamptz, key text,
key_id bytea, value bytea, retracts bool, quote bytea, model text, source_expired bool, is_restored bool,
public_id uuid, kind text, event_date text, is_pinned bool, context_spans text, quote_spans text, duplicate_ids text,
conflict_ids text, fallback_value bytea, fallback_quote bytea, fallback_date text, agent text
"""
_CORE_FACT_COLUMNS = "user_id bytea, key_id bytea, key text, value bytea, stated_at timestamptz, public_id uuid"

PREPARE_USERS_SQL = """
SELECT turnkeep.expire_facts($1, new.id), turnkeep.set_user_external_id($1, new.id, new.external_id)
FROM unnest($2::bytea[], $3::text[]) AS new (id, external_id)
"""

# Facts expire with the user's last standard conversation. A user who has none is treated as having written one now.
EXTEND_FACT_RETENTION_SQL = """
UPDATE turnkeep.users u SET active_until = now() + make_interval(secs => $2)
WHERE id = ANY ($1) AND (SELECT facts_expire_at IS NULL FROM turnkeep.live_users WHERE id = u.id)
"""

PUBLISH_MEMORY_CHANGES_SQL = "SELECT turnkeep.publish_memory_change(id, 'import') FROM unnest($1::bytea[]) id"

# A statement gets its source turn's `generation` and `arrived_at`, so erasing the turn erases it and extracting from
# the turn again replaces it. With `source_expired`, it gets a generation just before the conversation's current one.
# With `is_restored`, it arrives now, so that the erasure that removed it does not cover it. So does a
# statement without a source. A statement that names no agent gets its conversation's.
# Without MATERIALIZED, the generated `id` would keep Citus from routing the query to one node.
INSERT_STATEMENTS_SQL = f"""
WITH new_rows AS MATERIALIZED (
    SELECT new.user_id, $1::int, new.conversation_id, new.conversation_external_id, source.generation, new.seq,
        arrival.arrived_at, least(new.stated_at, now()), new.key, new.key_id, new.value, new.retracts, new.quote,
        new.model, new.public_id, new.kind, new.event_date, new.is_pinned, new.context_spans::int8multirange,
        new.quote_spans::int8multirange, new.duplicate_ids::uuid[], new.conflict_ids::uuid[],
        new.fallback_value, new.fallback_quote, new.fallback_date, coalesce(new.agent, (
            SELECT agent FROM turnkeep.conversations
            WHERE (user_id, id, generation) = (new.user_id, new.conversation_id, source.generation)
        ))
    FROM {build_rows_sql(_STATEMENT_COLUMNS, first_parameter=2)} new,
    LATERAL (
        SELECT generation, arrived_at FROM turnkeep.live_turns
        WHERE NOT new.source_expired AND (user_id, conversation_id, seq) = (new.user_id, new.conversation_id, new.seq)
        UNION ALL
        SELECT previous_generation, previous_generation FROM turnkeep.users, least(logical_clock, (
            SELECT generation - interval '1 microsecond' FROM turnkeep.live_conversations
            WHERE (user_id, id) = (new.user_id, new.conversation_id)
        )) previous_generation
        WHERE new.source_expired AND users.id = new.user_id
        UNION ALL
        SELECT NULL, NULL WHERE new.seq IS NULL
        LIMIT 1
    ) source,
    LATERAL (
        SELECT CASE WHEN new.is_restored OR new.seq IS NULL THEN logical_clock ELSE source.arrived_at END AS arrived_at
        FROM turnkeep.users WHERE id = new.user_id
    ) arrival
    WHERE (
        SELECT true FROM turnkeep.erasures e
        WHERE e.user_id = new.user_id AND e.scope = 'facts' AND e.is_receipt AND turnkeep.is_statement_covered(
            new.conversation_id, new.seq, arrival.arrived_at, new.key_id, new.public_id, e.scope,
            e.conversation_id, e.first_seq, e.last_seq, e.since, e.cutoff, e.key_id, e.statement_ids
        )
        UNION ALL
        SELECT true FROM turnkeep.live_statements
        WHERE user_id = new.user_id AND (public_id = new.public_id OR (
            (conversation_id, seq, retracts) = (new.conversation_id, new.seq, new.retracts)
            AND (key, value) IS NOT DISTINCT FROM (new.key, new.value)
            AND (generation = source.generation OR stated_at = new.stated_at)
        ))
        LIMIT 1
    ) IS NULL
    ORDER BY new.row_index
)
INSERT INTO turnkeep.statements (
    user_id, tenant_id, conversation_id, conversation, generation, seq, arrived_at, stated_at,
    key, key_id, value, retracts, quote, model, public_id, kind, event_date, is_pinned,
    context_spans, quote_spans, duplicate_ids, conflict_ids, fallback_value, fallback_quote, fallback_date, agent
) SELECT * FROM new_rows
"""

SET_USER_EXTERNAL_IDS_SQL = """
SELECT turnkeep.set_user_external_id($1, new.id, new.external_id), turnkeep.invalidate_profile(new.id)
FROM unnest($2::bytea[], $3::text[]) AS new (id, external_id)
"""

# The conflicting row, if any, is erased but not yet deleted.
INSERT_CORE_FACTS_SQL = f"""
INSERT INTO turnkeep.core_facts (user_id, key_id, key, value, arrived_at, stated_at, public_id)
SELECT DISTINCT ON (new.user_id, new.key_id)
    new.user_id, new.key_id, new.key, new.value, u.logical_clock, least(new.stated_at, u.logical_clock), new.public_id
FROM {build_rows_sql(_CORE_FACT_COLUMNS)} new
JOIN turnkeep.users u ON u.id = new.user_id
WHERE (SELECT true FROM turnkeep.live_core_facts WHERE (user_id, key_id) = (new.user_id, new.key_id)) IS NULL
ORDER BY new.user_id, new.key_id, new.row_index
ON CONFLICT (user_id, key_id) DO UPDATE
SET (value, arrived_at, stated_at, public_id)
    = (excluded.value, excluded.arrived_at, excluded.stated_at, excluded.public_id)
"""

FIND_USER_OVER_CORE_FACT_LIMIT_SQL = f"""
SELECT user_id FROM turnkeep.live_core_facts WHERE user_id = ANY ($1)
GROUP BY user_id HAVING count(*) > {MAX_CORE_FACTS} LIMIT 1
"""


# The fields of each row type are in the order of its `_COLUMNS` constant.
class _StatementRow(NamedTuple):
    user_id: bytes
    conversation_id: bytes | None
    conversation_external_id: str | None
    seq: int | None
    stated_at: datetime
    key: str | None
    key_id: bytes | None
    value: bytes | None
    retracts: bool
    quote: bytes | None
    model: str
    source_expired: bool
    is_restored: bool
    public_id: UUID
    kind: MemoryKind
    event_date: str | None
    is_pinned: bool
    context_spans: str  # this field and the next three are literals
    quote_spans: str | None
    duplicate_ids: str
    conflict_ids: str
    fallback_value: bytes | None
    fallback_quote: bytes | None
    fallback_date: str | None
    agent: str | None


class _CoreFactRow(NamedTuple):
    user_id: bytes
    key_id: bytes
    key: str
    value: bytes
    stated_at: datetime | None
    public_id: UUID


async def restore_memories(session: Session, tenant: Tenant, records: list[ImportRecord]) -> int:
    """Return the number of added rows. The caller holds the users' locks."""
    return await _restore_statements(session, tenant, records) + await _restore_core_facts(session, tenant, records)


async def _restore_statements(session: Session, tenant: Tenant, records: list[ImportRecord]) -> int:
    statements = [(record, line) for record in records if isinstance(line := record.line, FactLine | MemoryLine)]
    if not statements:
        return 0
    user_ids = sorted({record.user.id for record, _ in statements})
    # The users who have a statement without a live source turn. They may have no conversation.
    if external_ids := {record.user.id: line.user for record, line in statements if not line.live_seq}:
        await session.execute(PREPARE_USERS_SQL, tenant.id, list(external_ids), list(external_ids.values()))
        # Advance the logical clocks, so that the erasures opened by `expire_facts` do not cover the new statements.
        await session.execute(LOCK_USERS_SQL, tenant.id, user_ids)
        ttl_seconds = tenant.settings.standard_ttl_seconds or _FALLBACK_FACT_TTL_SECONDS
        expiring_user_ids = {record.user.id for record, line in statements if not (line.live_seq or line.pinned)}
        await session.execute(EXTEND_FACT_RETENTION_SQL, expiring_user_ids, ttl_seconds)
    await session.execute(INVALIDATE_PROFILES_SQL, user_ids)
    rows_by_id: dict[tuple[bytes, UUID], _StatementRow] = {}  # concatenated exports repeat ids
    for record, line in await redact_statements(session, statements):
        row = _build_statement_row(record, line)
        rows_by_id.setdefault((row.user_id, row.public_id), row)
    added_count = await execute_with_rows(session, INSERT_STATEMENTS_SQL, tenant.id, rows=list(rows_by_id.values()))
    if added_count:
        await session.execute(PUBLISH_MEMORY_CHANGES_SQL, user_ids)
    return added_count


def _build_statement_row(record: ImportRecord, line: FactLine | MemoryLine) -> _StatementRow:
    key, value, retracts = (
        (line.key, line.value, line.retracts) if isinstance(line, FactLine) else (None, line.text, False)
    )
    has_quote = line.live_seq and line.quote is not None
    return _StatementRow(
        user_id=record.user.id,
        conversation_id=record.conversation_id or None,
        conversation_external_id=line.conversation,
        seq=line.seq,
        stated_at=line.stated_at,
        key=key,
        key_id=None if key is None else record.user.tenant.compute_key_id(record.user.id, key),
        value=encode_text(value),
        retracts=retracts,
        quote=encode_text(line.quote) if has_quote else None,
        model=line.made_by,
        source_expired=line.source_expired,
        is_restored=record.is_restored,
        public_id=line.id or uuid4(),
        kind=line.kind,
        event_date=line.date,
        is_pinned=line.pinned,
        context_spans=encode_multirange(starmap(range, line.context_spans)),
        quote_spans=encode_multirange(convert_to_spans(line.quote_offsets, line.seq)) if line.seq else None,
        duplicate_ids=encode_ids(line.duplicate_ids),
        conflict_ids=encode_ids(line.conflict_ids),
        fallback_value=encode_text(line.fallback_value),
        fallback_quote=encode_text(line.fallback_quote) if has_quote else None,
        fallback_date=line.fallback_date,
        agent=line.agent,
    )


async def _restore_core_facts(session: Session, tenant: Tenant, records: list[ImportRecord]) -> int:
    core_facts = [(record.user.id, line) for record in records if isinstance(line := record.line, CoreFactLine)]
    if not core_facts:
        return 0
    external_ids = {user_id: line.user for user_id, line in core_facts}
    await session.execute(SET_USER_EXTERNAL_IDS_SQL, tenant.id, list(external_ids), list(external_ids.values()))
    rows = [
        _CoreFactRow(
            user_id,
            tenant.compute_key_id(user_id, line.key),
            line.key,
            line.value.encode(),
            line.stated_at,
            line.id or uuid4(),
        )
        for user_id, line in core_facts
    ]
    added_count = await execute_with_rows(session, INSERT_CORE_FACTS_SQL, rows=rows)
    if user_id := await session.fetchval(FIND_USER_OVER_CORE_FACT_LIMIT_SQL, list(external_ids)):
        raise Conflict(
            f"User {external_ids[user_id]!r} gained core facts during the import, and would exceed the limit of "
            f"{MAX_CORE_FACTS}."
        )
    if added_count:
        await session.execute(PUBLISH_MEMORY_CHANGES_SQL, list(external_ids))
    return added_count
