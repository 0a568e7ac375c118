"""Storage of statements and core facts, from which memories and the profile are computed."""

from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple
from uuid import UUID

from turnkeep import limits
from turnkeep.errors import BadRequest
from turnkeep.models import Fact, MemoryKind
from turnkeep_core.domain.identifiers import UserRef, validate_identifier
from turnkeep_core.domain.memory_update import NewStatement
from turnkeep_core.domain.spans import Spans
from turnkeep_core.domain.statements import Statement
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.domain.webhooks import MemoryChangeCause
from turnkeep_core.postgres.database import Database, Row, Session
from turnkeep_core.repositories.multiranges import decode_multirange, encode_multirange

MAX_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC)

LOAD_STATEMENTS_SQL = "SELECT * FROM turnkeep.get_statements($1, $2, $3, $4, $5, $6)"
GET_PROFILE_VERSION_SQL = "SELECT profile_version FROM turnkeep.users WHERE id = $1"

LIST_ERASED_FACT_INDEXES_SQL = """
SELECT new.ordinal - 1 AS index
FROM unnest($4::int[], $5::bytea[]) WITH ORDINALITY AS new (seq, key_id, ordinal)
JOIN turnkeep.turns t ON (t.user_id, t.conversation_id, t.generation, t.seq) = ($1, $2, $3, new.seq)
WHERE EXISTS (
    SELECT 1 FROM turnkeep.erasures e
    WHERE e.user_id = $1 AND e.key_id = new.key_id AND e.cutoff >= least(t.created_at, t.arrived_at)
)
"""

# PostgreSQL has no jagged arrays, so each list of ids is passed as an array literal.
# Without MATERIALIZED, the generated `id` would keep Citus from routing the query to one node.
INSERT_STATEMENTS_SQL = """
WITH new_rows AS MATERIALIZED (
    SELECT c.user_id, c.tenant_id, c.id, c.external_id, c.generation, t.seq, t.arrived_at,
        least(t.created_at, t.arrived_at), $3::text, s.public_id,
        s.key, s.key_id, s.value, s.retracts, s.quote, s.kind, s.event_date,
        s.quote_spans::int8multirange, s.duplicate_ids::uuid[], s.conflict_ids::uuid[],
        s.context_spans::int8multirange, s.fallback_value, s.fallback_quote, s.fallback_date, c.agent
    FROM unnest(
        $4::int[], $5::uuid[], $6::text[], $7::bytea[], $8::bytea[], $9::bool[], $10::bytea[], $11::text[], $12::text[],
        $13::text[], $14::text[], $15::text[], $16::text[], $17::bytea[], $18::bytea[], $19::text[]
    ) WITH ORDINALITY AS s (
        seq, public_id, key, key_id, value, retracts, quote, kind, event_date,
        quote_spans, duplicate_ids, conflict_ids, context_spans, fallback_value, fallback_quote, fallback_date,
        ordinal
    )
    JOIN turnkeep.conversations c ON (c.user_id, c.id) = ($1, $2)
    JOIN turnkeep.turns t
        ON (t.user_id, t.conversation_id, t.generation, t.seq) = (c.user_id, c.id, c.generation, s.seq)
    ORDER BY s.ordinal
)
INSERT INTO turnkeep.statements (
    user_id, tenant_id, conversation_id, conversation, generation, seq, arrived_at, stated_at, model, public_id,
    key, key_id, value, retracts, quote, kind, event_date, quote_spans, duplicate_ids, conflict_ids,
    context_spans, fallback_value, fallback_quote, fallback_date, agent
) SELECT * FROM new_rows
"""

INSERT_PINNED_MEMORY_SQL = """
INSERT INTO turnkeep.statements (
    user_id, tenant_id, arrived_at, stated_at, value, kind, agent, retracts, model, is_pinned
)
VALUES ($1, $5, turnkeep.get_logical_clock($1), turnkeep.get_logical_clock($1), $2, $3, $4, false, '', true)
RETURNING public_id
"""

DELETE_STATEMENTS_SQL = "DELETE FROM turnkeep.statements WHERE user_id = $1 AND public_id = ANY ($2::uuid[])"
UPDATE_STATEMENTS_SQL = """
SELECT turnkeep.update_statements($1, $2, $3, $4), turnkeep.publish_memory_change($1, 'edit')
"""
ADD_TOMBSTONES_SQL = """
SELECT turnkeep.add_tombstones($1, $2, $3, spans), turnkeep.redact_spans($1, $2, $3, spans)
FROM CAST($4::text AS int8multirange) spans
"""
INVALIDATE_PROFILE_SQL = "SELECT turnkeep.invalidate_profile($1)"
INVALIDATE_PROFILES_SQL = "SELECT turnkeep.invalidate_profile(user_id) FROM unnest($1::bytea[]) user_id"
INVALIDATE_AND_PUBLISH_SQL = "SELECT turnkeep.invalidate_profile($1), turnkeep.publish_memory_change($1, $2)"
SET_MEMORY_ENABLED_SQL = "SELECT turnkeep.set_memory_enabled($1, $2, $3, $4)"
IS_MEMORY_DISABLED_SQL = "SELECT memory_disabled_at IS NOT NULL FROM turnkeep.users WHERE id = $1"
SET_USER_EXTERNAL_ID_SQL = "SELECT turnkeep.set_user_external_id($1, $2, $3)"

COUNT_OTHER_CORE_FACTS_SQL = "SELECT count(*) FROM turnkeep.live_core_facts WHERE user_id = $1 AND key_id <> $2"

UPSERT_CORE_FACT_SQL = """
INSERT INTO turnkeep.core_facts (user_id, key_id, key, value, arrived_at, stated_at)
VALUES ($1, $2, $3, $4, turnkeep.get_logical_clock($1), turnkeep.get_logical_clock($1))
ON CONFLICT (user_id, key_id) DO UPDATE
SET (value, arrived_at, stated_at) = (excluded.value, excluded.arrived_at, excluded.stated_at)
RETURNING public_id, stated_at
"""


class StatementSnapshot(NamedTuple):
    """One user's statements and core facts, in arrival order."""

    version: int | None  # the user's profile_version, or None if the user is not live
    statements: list[Statement]
    is_memory_enabled: bool
    oldest_arrived_at: datetime  # the snapshot is stale once the retention cutoff reaches this time
    valid_until: datetime  # the earliest time at which a TTL changes a statement


class StatementSource(NamedTuple):
    """The conversation from which statements are extracted."""

    user_id: bytes
    conversation_id: bytes
    generation: datetime


async def load_statements(session: Session, user_id: bytes) -> StatementSnapshot:
    """Return the statements of every agent. They must not go into a prompt."""
    return _decode_snapshot(await session.fetch(LOAD_STATEMENTS_SQL, user_id, True, None, None, None, MAX_TIMESTAMP))


async def load_visible_statements(
    session: Session, user_id: bytes, agent: str | None, *, exclude_from: tuple[bytes, int] | None = None
) -> StatementSnapshot:
    """Return the shared statements and those of `agent`.

    `exclude_from=(conversation_id, first_seq)` omits what was derived from that conversation's turns from there.
    """
    exclusion = exclude_from or (None, None)
    return _decode_snapshot(await session.fetch(LOAD_STATEMENTS_SQL, user_id, False, agent, *exclusion, MAX_TIMESTAMP))


async def is_snapshot_current(session: Session, user_id: bytes, snapshot: StatementSnapshot) -> bool:
    return bool(await session.fetchval(GET_PROFILE_VERSION_SQL, user_id) == snapshot.version)


async def find_erased_facts(
    session: Session, tenant: Tenant, source: StatementSource, statements: Iterable[Statement]
) -> set[UUID]:
    """Return the ids of the unstored `statements` whose key has been erased since their turn."""
    facts = [statement for statement in statements if statement.key]
    if not facts:
        return set()
    key_ids = [_compute_key_id(tenant, source, fact) for fact in facts]
    rows = await session.fetch(LIST_ERASED_FACT_INDEXES_SQL, *source, [fact.seq for fact in facts], key_ids)
    return {facts[row["index"]].id for row in rows}


async def insert_statements(
    session: Session, tenant: Tenant, source: StatementSource, new_statements: Sequence[NewStatement], model_name: str
) -> None:
    """The caller holds the user's lock, and invalidates the profile."""
    rows = [
        (
            statement.seq,
            statement.id,
            statement.key,
            _compute_key_id(tenant, source, statement),
            encode_text(statement.value),
            statement.retracts,
            encode_text(statement.quote),
            statement.kind,
            statement.event_date,
            encode_multirange(statement.quote_spans),
            encode_ids(statement.duplicate_ids),
            encode_ids(statement.conflict_ids),
            encode_multirange(provenance.context_spans),
            encode_text(provenance.fallback_value),
            encode_text(provenance.fallback_quote),
            provenance.fallback_date,
        )
        for statement, provenance in new_statements
    ]
    if rows:
        columns = zip(*rows, strict=True)
        await session.execute(INSERT_STATEMENTS_SQL, source.user_id, source.conversation_id, model_name, *columns)


async def insert_pinned_memory(session: Session, user: UserRef, text: str, kind: MemoryKind, agent: str | None) -> UUID:
    """Return the new statement's id. `session` must be a transaction."""
    await session.execute(SET_USER_EXTERNAL_ID_SQL, user.tenant.id, user.id, user.external_id)
    statement_id: UUID = await session.fetchval(
        INSERT_PINNED_MEMORY_SQL, user.id, text.encode(), kind, agent, user.tenant.id
    )
    await invalidate_profile(session, user.id, cause="edit")
    return statement_id


async def update_statements(
    session: Session, user_id: bytes, statement_ids: Collection[UUID], *, is_pinned: bool, text: str | None
) -> None:
    """Set `is_pinned`, and `text` unless it is None. The caller holds the user's lock."""
    await session.execute(UPDATE_STATEMENTS_SQL, user_id, statement_ids, is_pinned, encode_text(text))


async def delete_statements(session: Session, user_id: bytes, statement_ids: Collection[UUID]) -> None:
    """Delete replaced or obsolete statements without a receipt. The caller invalidates the profile."""
    if statement_ids:
        await session.execute(DELETE_STATEMENTS_SQL, user_id, statement_ids)


async def add_tombstones(session: Session, source: StatementSource, spans: Spans) -> None:
    """Also remove the text at `spans` from the stored statements. The caller invalidates the profile."""
    if spans:
        await session.execute(ADD_TOMBSTONES_SQL, *source, encode_multirange(spans))


async def invalidate_profile(session: Session, user_id: bytes, *, cause: MemoryChangeCause | None = None) -> None:
    """With `cause`, also publish the event `memory.changed`. The caller holds the user's lock."""
    if cause:
        await session.execute(INVALIDATE_AND_PUBLISH_SQL, user_id, cause)
    else:
        await session.execute(INVALIDATE_PROFILE_SQL, user_id)


async def is_memory_enabled(session: Session, user: UserRef) -> bool:
    return not await session.fetchval(IS_MEMORY_DISABLED_SQL, user.id)


async def set_memory_enabled(session: Session, user: UserRef, *, is_enabled: bool) -> None:
    await session.execute(SET_MEMORY_ENABLED_SQL, user.tenant.id, user.id, user.external_id, is_enabled)


async def set_core_fact(database: Database, user: UserRef, key: str, value: str) -> Fact:
    """Insert or replace a core fact."""
    key_id = user.tenant.compute_key_id(user.id, validate_identifier(key, "key"))
    async with database.open_transaction() as session:
        await session.execute(SET_USER_EXTERNAL_ID_SQL, user.tenant.id, user.id, user.external_id)
        if await session.fetchval(COUNT_OTHER_CORE_FACTS_SQL, user.id, key_id) >= limits.MAX_CORE_FACTS:
            raise BadRequest(
                f"Cannot add a new key: the user has reached the limit of {limits.MAX_CORE_FACTS} core facts. "
                "Delete a core fact first.",
                param="key",
            )
        [row] = await session.fetch(UPSERT_CORE_FACT_SQL, user.id, key_id, key, value.encode())
        await invalidate_profile(session, user.id, cause="edit")
    return Fact(key, value, core=True, stated_at=row["stated_at"], current=True, sources=[], id=str(row["public_id"]))


def _compute_key_id(tenant: Tenant, source: StatementSource, statement: Statement) -> bytes | None:
    return None if statement.key is None else tenant.compute_key_id(source.user_id, statement.key)


def _decode_snapshot(rows: list[Row]) -> StatementSnapshot:
    statement_rows = [row for row in rows if row["public_id"] is not None]
    return StatementSnapshot(
        version=rows[0]["profile_version"] if rows else None,
        statements=[_decode_statement(row) for row in statement_rows],
        is_memory_enabled=not rows or rows[0]["is_memory_enabled"],
        oldest_arrived_at=min((row["ages_from"] for row in statement_rows), default=MAX_TIMESTAMP),
        valid_until=min((row["valid_until"] for row in statement_rows), default=MAX_TIMESTAMP),
    )


def _decode_statement(row: Row) -> Statement:
    return Statement(
        id=row["public_id"],
        key=row["key"],
        value=decode_text(row["value"]),
        retracts=row["retracts"],
        core=row["core"],
        stated_at=row["stated_at"],
        conversation=row["conversation"],
        seq=row["seq"],
        quote=decode_text(row["quote"]),
        kind=row["kind"],
        event_date=row["event_date"],
        is_pinned=row["is_pinned"],
        conversation_id=row["conversation_id"],
        quote_spans=decode_multirange(row["quote_spans"] or ()),
        duplicate_ids=tuple(row["duplicate_ids"]),
        conflict_ids=tuple(row["conflict_ids"]),
        agent=row["agent"],
    )


def encode_ids(statement_ids: Iterable[UUID]) -> str:
    return "{" + ",".join(map(str, statement_ids)) + "}"


def encode_text(text: str | None) -> bytes | None:
    return None if text is None else text.encode()


def decode_text(data: bytes | None) -> str | None:
    return None if data is None else data.decode()
