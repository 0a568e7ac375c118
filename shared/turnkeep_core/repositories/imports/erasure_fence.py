"""Finds the records of an import that an erasure receipt covers."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Self
from uuid import UUID

from turnkeep.limits import MAX_SEQ
from turnkeep_core.domain.export_format import (
    ConversationLine,
    CoreFactLine,
    FactLine,
    MemoryLine,
    SummaryLine,
    TurnLine,
    UserLine,
    UserSettingsLine,
)
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Session
from turnkeep_core.postgres.user_rows import build_rows_sql, execute_with_rows, fetch_with_rows
from turnkeep_core.repositories.deletion.agent_erasure import build_covers_conversation_sql
from turnkeep_core.repositories.imports.records import ImportRecord

EPOCH = datetime.fromtimestamp(0, UTC)  # earlier than every erasure

LIST_LAST_ERASURE_TIMES_SQL = """
SELECT user_id, max(requested_at) FROM turnkeep.erasures WHERE user_id = ANY ($1) AND is_receipt GROUP BY user_id
"""

# The fields of `ErasureProbe`.
_PROBE_COLUMNS = """
user_id bytea, kind text, conversation_id bytea, key_id bytea, seqs text, are_seqs_known bool, known_at float8,
checked_through timestamptz, statement_id uuid, agent_id bytea
"""

# An import file does not record the conversation generation, so the erasures' `since` is ignored.
FIND_COVERING_ERASURES_SQL = f"""
SELECT r.row_index, e.scope, e.requested_at, e.is_memory_deleted
FROM {build_rows_sql(_PROBE_COLUMNS)} r,
LATERAL (
    SELECT min(scope) AS scope, max(requested_at) AS requested_at, bool_or(scope = 'facts') AS is_memory_deleted
    FROM turnkeep.erasures e, LATERAL (
        SELECT lower(r.seqs::int4multirange * int4multirange(int4range(e.first_seq, NULL))) AS seq,
            to_timestamp(CASE WHEN r.known_at <= date_part('epoch', now()) THEN r.known_at ELSE 0 END) AS arrived_at,
            CASE WHEN e.is_truncation AND r.are_seqs_known THEN {MAX_SEQ} ELSE e.last_seq END AS last_erased_seq
    ) x
    WHERE e.user_id = r.user_id AND e.requested_at > r.checked_through AND e.is_receipt AND CASE
        WHEN e.scope = 'agent' THEN x.arrived_at <= e.cutoff AND (
            r.agent_id = e.agent_id
            OR (r.agent_id IS NULL AND r.kind <> 'statement'
                AND {build_covers_conversation_sql("r.user_id", "r.conversation_id")})
        )
        WHEN r.kind = 'core_fact' THEN turnkeep.is_core_fact_covered(
            r.key_id, x.arrived_at, e.key_id, e.statement_ids, e.cutoff, e.scope, e.reason
        )
        WHEN r.kind = 'statement' THEN turnkeep.is_statement_covered(
            r.conversation_id, x.seq, x.arrived_at, r.key_id, r.statement_id, e.scope,
            e.conversation_id, e.first_seq, x.last_erased_seq, '-infinity', e.cutoff, e.key_id, e.statement_ids
        )
        ELSE (e.scope IN ('user', 'conversation') OR (e.scope = 'turns' AND r.kind = 'turns'))
            AND turnkeep.is_turn_covered(
                r.conversation_id, x.seq, x.arrived_at,
                e.conversation_id, e.first_seq, x.last_erased_seq, '-infinity', e.cutoff
            )
    END
) e
WHERE e.scope IS NOT NULL
"""

DELETE_ERASED_KEYS_SQL = f"""
DELETE FROM turnkeep.idempotency_keys k
USING {build_rows_sql("user_id bytea, conversation_id bytea, key_hash bytea, erased_at timestamptz")} r
WHERE (k.user_id, k.conversation_id, k.key_hash) = (r.user_id, r.conversation_id, r.key_hash)
    AND k.arrived_at <= r.erased_at
"""


class ErasureProbe(NamedTuple):
    """The fields of a record that are matched against erasures."""

    user_id: bytes
    kind: Literal["turns", "settings", "statement", "core_fact"]  # a summary is covered if one of its turns is
    conversation_id: bytes
    key_id: bytes | None = None
    seqs: str = "{[1,1]}"  # an int4multirange literal
    are_seqs_known: bool = True  # false if `seqs` is only the range in which the turn may have been stored
    known_at: float | None = None  # a Unix time at which the record was not erased; one in the future is ignored
    checked_through: datetime = EPOCH  # only erasures that were requested later are considered
    statement_id: UUID | None = None
    agent_id: bytes | None = None

    def with_agent(self, tenant: Tenant, agent: str | None) -> Self:
        return self._replace(agent_id=tenant.compute_agent_id(self.user_id, agent)) if agent else self

    @classmethod
    def from_turn(cls, user_id: bytes, conversation_id: bytes, seq: int | None) -> Self:
        """A turn without a seq is appended after every stored turn."""
        return cls(user_id, "turns", conversation_id, seqs=format_seq_ranges([(seq or MAX_SEQ, seq or MAX_SEQ)]))

    @classmethod
    def from_line(cls, line: UserLine, user: UserRef, conversation_id: bytes) -> Self:
        match line:
            case TurnLine():
                return cls.from_turn(user.id, conversation_id, line.seq).with_agent(user.tenant, line.agent)
            case SummaryLine():
                return cls(user.id, "turns", conversation_id, seqs=format_seq_ranges(line.sources))
            case UserSettingsLine():
                return cls(user.id, "settings", conversation_id)
            case ConversationLine():
                return cls(user.id, "settings", conversation_id).with_agent(user.tenant, line.agent)
            case FactLine() | MemoryLine():
                key_id = user.tenant.compute_key_id(user.id, line.key) if isinstance(line, FactLine) else None
                seqs = format_seq_ranges(line.source_ranges)
                probe = cls(user.id, "statement", conversation_id, key_id, seqs, statement_id=line.id)
                return probe.with_agent(user.tenant, line.agent)
            case CoreFactLine():
                return cls(user.id, "core_fact", conversation_id, user.tenant.compute_key_id(user.id, line.key))


class Coverage(NamedTuple):
    """The erasures that cover one record."""

    scope: Literal["user", "conversation", "turns", "facts", "agent"]  # the first of these among the erasures
    requested_at: datetime  # of the latest erasure
    is_memory_deleted: bool  # one of the erasures has the scope "facts"


def format_seq_ranges(ranges: Sequence[tuple[int, int]]) -> str:
    """Return the int4multirange literal of the inclusive `ranges`."""
    return "{" + ",".join(f"[{first_seq},{last_seq}]" for first_seq, last_seq in ranges) + "}"


async def get_last_erasure_times(session: Session, user_ids: list[bytes]) -> dict[bytes, datetime]:
    """Return each user's logical clock at the newest receipt. Users without a receipt are omitted."""
    return {row["user_id"]: row["max"] for row in await session.fetch(LIST_LAST_ERASURE_TIMES_SQL, user_ids)}


async def find_covering_erasures(session: Session, probes: Sequence[ErasureProbe]) -> dict[int, Coverage]:
    """The result's keys are the indexes of the covered `probes`."""
    rows = await fetch_with_rows(session, FIND_COVERING_ERASURES_SQL, rows=probes)
    return {row["row_index"]: Coverage(row["scope"], row["requested_at"], row["is_memory_deleted"]) for row in rows}


async def delete_erased_keys(session: Session, records: Sequence[ImportRecord]) -> None:
    """Delete the idempotency keys that outlived the erasure of `records`, so that they can be stored again."""
    rows = [(record.user.id, record.conversation_id, record.key_hash, record.checked_through) for record in records]
    await execute_with_rows(session, DELETE_ERASED_KEYS_SQL, rows=rows)
