"""Queries for a rebuild: paging through conversations, estimating model calls, and resetting watermarks."""

from collections.abc import AsyncIterator
from datetime import datetime
from typing import NamedTuple

from turnkeep_core.domain.jobs import JobName
from turnkeep_core.postgres.database import Session
from turnkeep_core.postgres.user_rows import build_rows_sql, fetch_with_rows
from turnkeep_core.settings import EXTRACTIVE

type UserIdRange = tuple[bytes, bytes]  # both bounds are inclusive
type ConversationCursor = tuple[bytes, bytes]  # the user id and the id of the last conversation of a page

# The fields of `ConversationSnapshot`.
_SNAPSHOT_COLUMNS = "user_id bytea, id bytea, generation timestamptz, tier text, last_seq int, summary_due_seq int"

LIST_CONVERSATIONS_SQL = """
SELECT user_id, id, generation, tier, last_seq, summary_due_seq FROM turnkeep.live_conversations
WHERE (user_id, id) > ($1, $2) AND user_id <= $3 ORDER BY user_id, id LIMIT $4
"""

# `length(messages)` is available from the value's header, so PostgreSQL does not read the messages.
ESTIMATE_CALLS_SQL = f"""
SELECT sum(turn_count)::bigint AS turn_count, sum(summary_calls)::bigint AS summary_calls,
    sum(extraction_calls * (tier = 'standard')::int)::bigint AS extraction_calls
FROM {build_rows_sql(_SNAPSHOT_COLUMNS, first_parameter=4)} c,
LATERAL (
    SELECT count(*) AS turn_count,
        ceil(greatest(
            count(*) FILTER (WHERE seq <= c.summary_due_seq) / $1::float8,
            sum(length(messages)) FILTER (WHERE seq <= c.summary_due_seq) / $2::float8
        )) AS summary_calls,
        ceil(greatest(count(*) / $1::float8, sum(length(messages)) / $3::float8)) AS extraction_calls
    FROM turnkeep.live_turns WHERE (user_id, conversation_id) = (c.user_id, c.id)
) estimate
"""

RESET_WATERMARKS_SQL = "SELECT turnkeep.reset_watermark($1, $2, $3, job, 1) FROM unnest($4::text[]) job"

# Watermarks are compared with the snapshot from before the reset. Otherwise an active conversation would never finish.
LIST_PENDING_CONVERSATIONS_SQL = f"""
SELECT greatest(e.due_at, e.locked_until) < now() - interval '15 seconds' AS is_unclaimed,
    (SELECT min(value ->> 'cause') FROM jsonb_each(e.failures)) AS failure_cause
FROM {build_rows_sql(_SNAPSHOT_COLUMNS, first_parameter=2)} snapshot
JOIN turnkeep.live_conversations c USING (user_id, id, generation)
JOIN turnkeep.outbox_events e ON (e.user_id, e.conversation_id) = (c.user_id, c.id)
WHERE ('summarise' = ANY ($1) AND c.summarized_seq < snapshot.summary_due_seq)
    OR ('extract' = ANY ($1) AND c.tier = 'standard' AND c.extracted_seq < snapshot.last_seq)
    OR ('index' = ANY ($1) AND c.indexed_seq < snapshot.last_seq)
    OR ('index' = ANY ($1) AND c.embedded_seq < snapshot.last_seq AND e.due_at <= now())
"""

FIND_MODEL_SQL_BY_JOB = {
    job: f"SELECT model FROM turnkeep.{view} WHERE user_id BETWEEN $1 AND $2 AND model NOT IN ($3, '') LIMIT 1"
    for job, view in [("summarise", "live_summaries"), ("extract", "live_statements")]
}

COUNT_DEAD_LETTERS_SQL = "SELECT count(*) FROM turnkeep.dead_letters WHERE user_id BETWEEN $1 AND $2 AND job = ANY ($3)"


class ConversationSnapshot(NamedTuple):
    user_id: bytes
    id: bytes
    generation: datetime
    tier: str
    last_seq: int
    summary_due_seq: int


class CallEstimate(NamedTuple):
    turn_count: int
    summary_calls: int
    extraction_calls: int


class PendingConversation(NamedTuple):
    is_unclaimed: bool | None  # its event is overdue, and no worker holds a lease on it
    failure_cause: str | None


async def iterate_conversation_pages(
    session: Session, user_id_range: UserIdRange, page_size: int, cursor: ConversationCursor | None
) -> AsyncIterator[list[ConversationSnapshot]]:
    min_user_id, max_user_id = user_id_range
    cursor = cursor or (min_user_id, b"")
    while rows := await session.fetch(LIST_CONVERSATIONS_SQL, *cursor, max_user_id, page_size):
        page = [ConversationSnapshot(**row) for row in rows]
        yield page
        cursor = (page[-1].user_id, page[-1].id)


async def estimate_calls(
    session: Session,
    conversations: list[ConversationSnapshot],
    *,
    max_turns_per_call: int,
    summary_bytes_per_call: int,
    extraction_bytes_per_call: int,
) -> CallEstimate:
    estimates = await fetch_with_rows(
        session,
        ESTIMATE_CALLS_SQL,
        max_turns_per_call,
        summary_bytes_per_call,
        extraction_bytes_per_call,
        rows=conversations,
    )
    return CallEstimate._make(map(sum, zip(*estimates, strict=True)))


async def reset_watermarks(
    session: Session, tenant_id: int, conversation: ConversationSnapshot, jobs: list[JobName]
) -> None:
    await session.execute(RESET_WATERMARKS_SQL, tenant_id, conversation.user_id, conversation.id, jobs)


async def list_pending_conversations(
    session: Session, conversations: list[ConversationSnapshot], jobs: list[JobName]
) -> list[PendingConversation]:
    """List the `conversations` in which one of `jobs` has not reached the end of the snapshot."""
    rows = await fetch_with_rows(session, LIST_PENDING_CONVERSATIONS_SQL, jobs, rows=conversations)
    return [PendingConversation(**row) for row in rows]


async def find_language_model(session: Session, user_id_range: UserIdRange, jobs: list[JobName]) -> str | None:
    """Return the name of any model other than `extractive` that produced a live result of `jobs`."""
    for job in jobs:
        if query := FIND_MODEL_SQL_BY_JOB.get(job):
            model_name: str | None = await session.fetchval(query, *user_id_range, EXTRACTIVE)
            if model_name:
                return model_name
    return None


async def count_dead_letters(session: Session, user_id_range: UserIdRange, jobs: list[JobName]) -> int:
    dead_letter_count: int = await session.fetchval(COUNT_DEAD_LETTERS_SQL, *user_id_range, jobs)
    return dead_letter_count
