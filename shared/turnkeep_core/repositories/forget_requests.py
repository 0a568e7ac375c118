"""Requests to forget that have been extracted. They also apply to earlier statements that are extracted after them.

Only a request's position is stored. Its text is read from its turn, so it is erased and expires with that turn.
"""

from datetime import datetime
from uuid import NAMESPACE_OID, uuid5

from turnkeep_core.domain.proposals import LinkCandidate
from turnkeep_core.domain.spans import Spans, get_span_text
from turnkeep_core.postgres.database import Session
from turnkeep_core.repositories.jobs import EXPEDITE_EVENTS_SQL
from turnkeep_core.repositories.multiranges import encode_multirange
from turnkeep_core.repositories.statements import StatementSource
from turnkeep_core.repositories.turns import TURN_COLUMNS, decode_turn

ADD_FORGET_SPANS_SQL = """
UPDATE turnkeep.conversations SET forget_spans = forget_spans + $4::text::int8multirange
WHERE (user_id, id, generation) = ($1, $2, $3)
"""

# The cutoff of an imported request is its own time, so that it does not cover turns that were written since.
GET_CUTOFF_SQL = """
SELECT least(created_at, arrived_at - interval '1 microsecond') FROM turnkeep.turns
WHERE (user_id, conversation_id, generation, seq) = ($1, $2, $3, $4)
"""
ADD_EARLIER_TURN_TOMBSTONES_SQL = "SELECT turnkeep.add_period_tombstones($1, '-infinity', $2, $3)"

LIST_FORGET_REQUESTS_SQL = f"""
SELECT t.*, c.id AS conversation_id, lower(span) AS span_start, upper(span) AS span_end
FROM turnkeep.conversations c, unnest(c.forget_spans) span, LATERAL (
    SELECT {TURN_COLUMNS}, least(created_at, arrived_at) AS stated_at FROM turnkeep.live_turns
    WHERE (user_id, conversation_id, generation) = ($1, c.id, c.generation)
        AND seq = (lower(span) / turnkeep.get_positions_per_turn())::int
    LIMIT 1
) t
WHERE c.user_id = $1 AND c.id <> $2 AND c.forget_spans <> '{{}}' AND c.written_at >= $3 AND t.stated_at >= $3
    AND (c.agent <> $4) IS NOT TRUE
ORDER BY t.stated_at
"""


async def add_forget_spans(session: Session, source: StatementSource, spans: Spans) -> None:
    """The caller holds the user's lock, and invalidates the profile."""
    if spans:
        await session.execute(ADD_FORGET_SPANS_SQL, *source, encode_multirange(spans))
        # Recall can show an earlier statement in another conversation until that is extracted and forgotten.
        await session.execute(EXPEDITE_EVENTS_SQL, source.user_id)


async def add_earlier_turn_tombstones(session: Session, source: StatementSource, seq: int, agent: str | None) -> None:
    """Add a tombstone for each of the user's turns that precedes the turn `seq`, except those of other agents.

    The caller holds the user's lock.
    """
    cutoff = await session.fetchval(GET_CUTOFF_SQL, *source, seq)
    await session.execute(ADD_EARLIER_TURN_TOMBSTONES_SQL, source.user_id, cutoff, agent)


async def list_forget_requests(
    session: Session, source: StatementSource, agent: str | None, since: datetime
) -> list[LinkCandidate]:
    """Return the requests that were stated from `since` on, in the user's conversations other than `source`.

    A request to an agent does not apply to the conversations of another `agent`.
    """
    rows = await session.fetch(LIST_FORGET_REQUESTS_SQL, source.user_id, source.conversation_id, since, agent)
    return [
        LinkCandidate(
            id=uuid5(NAMESPACE_OID, f"{row['conversation_id'].hex()}:{row['span_start']}"),
            text=text,
            key=None,
            stated_at=row["stated_at"],
            is_forget_request=True,
        )
        for row in rows
        if (text := get_span_text(decode_turn(row), range(row["span_start"], row["span_end"])))
    ]
