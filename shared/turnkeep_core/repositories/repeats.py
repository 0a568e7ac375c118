"""Selects the turns that may repeat a memory which is being deleted, and stores the tombstones of the repeats."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from turnkeep.models import Tombstone
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.spans import Spans
from turnkeep_core.domain.turns import Turn
from turnkeep_core.postgres.database import Session
from turnkeep_core.repositories.multiranges import decode_multirange
from turnkeep_core.repositories.paging import build_page_sql
from turnkeep_core.repositories.statements import StatementSource, add_tombstones
from turnkeep_core.repositories.turns import TURN_COLUMNS, decode_turn
from turnkeep_core.search.index_format import TERM_DTYPE
from turnkeep_core.search.terms import hash_terms

_MAX_TURNS = 500
_MAX_BYTES = 8 * 1024 * 1024

# Each subquery reads one range of a primary key. A join of turns and index entries can get a quadratic plan.
LIST_REPEAT_CANDIDATES_SQL = build_page_sql(
    f"""
    SELECT best.id, best.generation, best.agent, best.deleted_spans, t.* FROM (
        SELECT c.id, c.generation, c.agent, c.deleted_spans, k.seq FROM turnkeep.live_conversations c, LATERAL (
            SELECT seq, arrived_at, max(match_count) AS match_count FROM (
                SELECT seq, arrived_at, false AS is_pending,
                    (SELECT count(*) FROM unnest($4::bytea[]) term WHERE position(term IN terms) > 0) AS match_count
                FROM turnkeep.index_entries WHERE (user_id, conversation_id, generation) = ($1, c.id, c.generation)
                UNION ALL
                SELECT seq, arrived_at, true, 0 FROM turnkeep.turns
                WHERE (user_id, conversation_id, generation) = ($1, c.id, c.generation)
                    AND seq > least(c.extracted_seq, c.indexed_seq)
                OFFSET 0
            ) entries
            WHERE is_pending OR match_count >= $5 GROUP BY seq, arrived_at
        ) k
        WHERE c.user_id = $1 AND (c.agent <> $2) IS NOT TRUE
            AND turnkeep.is_turn_live(k.seq, k.arrived_at, c.erased_seqs, c.retention_cutoff)
        ORDER BY k.match_count DESC, k.arrived_at DESC LIMIT {_MAX_TURNS}
    ) best, LATERAL (
        SELECT {TURN_COLUMNS} FROM turnkeep.turns
        WHERE (user_id, conversation_id, generation, seq) = ($1, best.id, best.generation, best.seq)
            AND least(created_at, arrived_at) < coalesce($3::timestamptz, 'infinity')
        LIMIT 1
    ) t
    """,
    order_by=None,
    row_bytes="length(messages)",
    max_rows="ALL",
    max_bytes=_MAX_BYTES,
)

EXTEND_RECEIPT_SQL = "UPDATE turnkeep.erasures SET tombstones = tombstones || $3::jsonb WHERE (user_id, id) = ($1, $2)"


class RepeatCandidate(NamedTuple):
    source: StatementSource
    agent: str | None
    deleted_spans: Spans
    turn: Turn


async def list_repeat_candidates(
    session: Session,
    user_id: bytes,
    terms: Iterable[str],
    min_match_count: int,
    *,
    agent: str | None,
    before: datetime | None,
) -> list[RepeatCandidate]:
    """Return the turns that await a job, and those whose index entry has at least `min_match_count` of `terms`.

    `agent` excludes the conversations of other agents, and `before` the turns that were stated from that time on.
    """
    packed_terms = [term_hash.to_bytes(TERM_DTYPE.itemsize, "little") for term_hash in hash_terms(terms)]
    rows = await session.fetch(LIST_REPEAT_CANDIDATES_SQL, user_id, agent, before, packed_terms, min_match_count)
    return [
        RepeatCandidate(
            StatementSource(user_id, row["id"], row["generation"]),
            row["agent"],
            decode_multirange(row["deleted_spans"]),
            decode_turn(row),
        )
        for row in rows
    ]


async def add_repeat_tombstones(
    session: Session, spans_by_source: Mapping[StatementSource, Spans], receipt_id: UUID | None
) -> None:
    """The receipt `receipt_id` lists them too, for a replay. The caller holds the user's lock."""
    for source, spans in spans_by_source.items():
        await add_tombstones(session, source, spans)
        if receipt_id:
            conversation, generation = source.conversation_id.hex(), source.generation.isoformat()
            tombstones = [
                Tombstone(conversation=conversation, generation=generation, start=span.start, end=span.stop)
                for span in spans
            ]
            await session.execute(EXTEND_RECEIPT_SQL, source.user_id, receipt_id, encode_json(tombstones).decode())
