"""The paginated reads of an export. Each page is a separate query, with keyset pagination."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from itertools import accumulate
from operator import itemgetter

from turnkeep.limits import MAX_BODY_BYTES
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Row, Session
from turnkeep_core.postgres.user_rows import build_rows_sql, fetch_with_rows
from turnkeep_core.repositories.clock import get_database_time
from turnkeep_core.repositories.paging import build_page_sql
from turnkeep_core.repositories.turns import TURN_COLUMNS, decode_turn

MAX_USERS_PER_PAGE = 100
MAX_CONVERSATIONS_PER_PAGE = 200
MAX_ROWS_PER_PAGE = 1_000
MAX_PAGE_BYTES = 2 * 1024 * 1024

_WRITE_POLL_INTERVAL_SECONDS = 0.02
_MAX_WRITE_POLLS = 100

# $2 is true on a Citus coordinator, where a write has no transaction id.
GET_OLDEST_WRITE_TIME_SQL = """
SELECT least(min(xact_start), $1) FROM pg_stat_activity
WHERE datname = current_database() AND application_name = 'turnkeep' AND (backend_xid IS NOT NULL OR $2)
    AND pid <> pg_backend_pid()
"""

LIST_USERS_SQL = f"""
SELECT id, external_id FROM turnkeep.users WHERE id > $1 AND id < $2 AND external_id IS NOT NULL
ORDER BY id LIMIT {MAX_USERS_PER_PAGE}
"""

LIST_USERS_WITHOUT_MEMORY_SQL = """
SELECT id FROM turnkeep.users WHERE id = ANY ($1) AND memory_disabled_at IS NOT NULL AND external_id IS NOT NULL
"""

# $4 repeats the id if $1 has only one, so that Citus queries only the node of that user.
_HAS_LISTED_USER = "user_id = ANY ($1) AND ($4::bytea IS NULL OR user_id = $4)"

LIST_CONVERSATIONS_SQL = f"""
SELECT user_id, id, generation, external_id, tier, has_own_ttl, own_ttl_seconds, metadata, title, agent,
    last_seq, summarized_seq, summary_due_seq, exchange_count, deleted_spans, forget_spans, revised_at,
    memory_disabled_at, CASE tier WHEN 'standard' THEN extracted_seq ELSE summarized_seq END AS processed_seq
FROM turnkeep.live_conversations
WHERE {_HAS_LISTED_USER} AND user_id >= $2 AND (user_id, generation) > ($2, $3)
ORDER BY user_id, generation LIMIT {MAX_CONVERSATIONS_PER_PAGE}
"""

LIST_TURNS_SQL = build_page_sql(
    f"""
    SELECT t.*, c.row_index
    FROM {build_rows_sql("user_id bytea, id bytea, generation timestamptz, last_seq int, after_seq int")} c,
    LATERAL (
        SELECT {TURN_COLUMNS}, arrived_at, external_id, metadata, previous_replies, model_call
        FROM turnkeep.live_turns
        WHERE (user_id, conversation_id, generation) = (c.user_id, c.id, c.generation)
            AND seq > c.after_seq AND seq <= c.last_seq
        ORDER BY seq LIMIT {MAX_ROWS_PER_PAGE}
    ) t
    """,
    order_by="row_index, seq",
    row_bytes="length(messages) + coalesce(length(previous_replies), 0)",
    max_rows=MAX_ROWS_PER_PAGE,
    max_bytes=MAX_PAGE_BYTES,
)

GET_REVISION_TIME_SQL = "SELECT revised_at FROM turnkeep.conversations WHERE (user_id, id) = ($1, $2)"

LIST_SUMMARIES_SQL = f"""
SELECT c.user_id, c.external_id AS conversation, s.text, s.through, s.sources, s.model
FROM {build_rows_sql("user_id bytea, id bytea, generation timestamptz, external_id text, last_seq int")} c,
LATERAL (
    SELECT * FROM turnkeep.live_summaries
    WHERE (user_id, conversation_id, generation) = (c.user_id, c.id, c.generation) AND through <= c.last_seq
    ORDER BY through
) s
"""

LIST_STATEMENTS_SQL = f"""
SELECT * FROM turnkeep.live_statements WHERE {_HAS_LISTED_USER} AND (user_id, id) > ($2, $3)
ORDER BY user_id, id LIMIT {MAX_ROWS_PER_PAGE}
"""

LIST_CORE_FACTS_SQL = f"""
SELECT * FROM turnkeep.live_core_facts WHERE {_HAS_LISTED_USER} AND (user_id, key) > ($2, $3)
ORDER BY user_id, key LIMIT {MAX_ROWS_PER_PAGE}
"""

TENANT_EXISTS_SQL = "SELECT name IS NOT NULL FROM turnkeep.tenants WHERE id = $1"


async def get_export_time(session: Session) -> datetime:
    """Return a time such that every earlier erasure is visible to the queries that follow.

    An erasure is dated before it commits, so this waits for the writes in progress. If one does not finish, the result
    is the time at which it started.
    """
    export_time = await get_database_time(session)
    for _ in range(_MAX_WRITE_POLLS):
        oldest_write_time: datetime = await session.fetchval(
            GET_OLDEST_WRITE_TIME_SQL, export_time, session.is_distributed
        )
        if oldest_write_time == export_time:
            break
        await asyncio.sleep(_WRITE_POLL_INTERVAL_SECONDS)
    return oldest_write_time


async def iter_user_pages(session: Session, tenant: Tenant) -> AsyncIterator[dict[bytes, str]]:
    """Each page maps users' internal ids to their external ids."""
    after_id, end_id = tenant.user_id_bounds
    while rows := await session.fetch(LIST_USERS_SQL, after_id, end_id):
        yield {row["id"]: row["external_id"] for row in rows}
        after_id = rows[-1]["id"]


async def list_users_without_memory(session: Session, user_ids: list[bytes]) -> list[bytes]:
    """Return those of `user_ids` who have disabled memory."""
    return [row["id"] for row in await session.fetch(LIST_USERS_WITHOUT_MEMORY_SQL, user_ids)]


def iter_conversation_pages(session: Session, user_ids: list[bytes]) -> AsyncIterator[list[Row]]:
    return _iter_pages(session, LIST_CONVERSATIONS_SQL, user_ids, "generation", datetime.fromtimestamp(0, UTC))


def iter_statement_pages(session: Session, user_ids: list[bytes]) -> AsyncIterator[list[Row]]:
    return _iter_pages(session, LIST_STATEMENTS_SQL, user_ids, "id", 0)


def iter_core_fact_pages(session: Session, user_ids: list[bytes]) -> AsyncIterator[list[Row]]:
    return _iter_pages(session, LIST_CORE_FACTS_SQL, user_ids, "key", "")


async def iter_turn_pages(session: Session, conversations: list[Row]) -> AsyncIterator[list[tuple[Row, Row]]]:
    """Yield pages of (conversation, turn) pairs. `conversations` is a page of `iter_conversation_pages`.

    A regeneration moves tool rounds into the first turn of their exchange. If it ran between two pages, neither would
    have those rounds. A page's last exchange is therefore deferred, and is read again after a regeneration.
    """
    revision_times = {conversation["id"]: conversation["revised_at"] for conversation in conversations}
    after_seq = 0  # the last seq that was read from `conversations[0]`
    deferred_turns: list[tuple[Row, Row]] = []
    while conversations:
        batch = conversations[: _count_conversations_for_page(conversations, after_seq)]
        if session.is_distributed:  # the query runs once for each user, and its limits must cover the whole page
            batch = [conversation for conversation in batch if conversation["user_id"] == batch[0]["user_id"]]
        seq_ranges = [
            (row["user_id"], row["id"], row["generation"], row["last_seq"], 0 if index else after_seq)
            for index, row in enumerate(batch)
        ]
        rows = await fetch_with_rows(session, LIST_TURNS_SQL, rows=seq_ranges)
        if deferred_turns:
            conversation, first_row = deferred_turns[0]
            revised_at = await session.fetchval(GET_REVISION_TIME_SQL, conversation["user_id"], conversation["id"])
            if revised_at != revision_times[conversation["id"]]:
                revision_times[conversation["id"]], after_seq, deferred_turns = revised_at, first_row["seq"] - 1, []
                continue
        turns = deferred_turns + [(batch[row["row_index"]], row) for row in rows]
        finished_count, after_seq = (rows[-1]["row_index"], rows[-1]["seq"]) if rows else (len(batch), 0)
        if rows and after_seq == batch[finished_count]["last_seq"]:
            finished_count, after_seq = finished_count + 1, 0
        conversations = conversations[finished_count:]
        split_index = _find_last_exchange(turns) if after_seq else len(turns)
        deferred_turns = turns[split_index:]
        yield turns[:split_index]


async def list_summaries(session: Session, conversations: list[Row]) -> list[Row]:
    get_columns = itemgetter("user_id", "id", "generation", "external_id", "last_seq")
    return await fetch_with_rows(session, LIST_SUMMARIES_SQL, rows=map(get_columns, conversations))


async def is_tenant_deleted(session: Session, tenant: Tenant) -> bool:
    return not await session.fetchval(TENANT_EXISTS_SQL, tenant.id)


async def _iter_pages(
    session: Session, query: str, user_ids: list[bytes], sort_column: str, initial_value: object
) -> AsyncIterator[list[Row]]:
    """Paginate on (user_id, `sort_column`). `initial_value` must sort before every value of `sort_column`."""
    cursor = (b"", initial_value)
    while rows := await session.fetch(query, user_ids, *cursor, user_ids[0] if len(user_ids) == 1 else None):
        yield rows
        cursor = (rows[-1]["user_id"], rows[-1][sort_column])


def _find_last_exchange(turns: list[tuple[Row, Row]]) -> int:
    """Return the index at which the last exchange starts, or `len(turns)` if no regeneration could merge that much."""
    byte_count, last_conversation = 0, turns[-1][0]
    for index in reversed(range(len(turns))):
        conversation, row = turns[index]
        if conversation is not last_conversation or byte_count > MAX_BODY_BYTES:
            break
        if decode_turn(row).starts_exchange:
            return index
        byte_count += len(row["messages"])
    return len(turns)


def _count_conversations_for_page(conversations: list[Row], after_seq: int) -> int:
    """Estimate from `last_seq` how many of the leading `conversations` fill one page of turns."""
    cumulative_turn_counts = list(accumulate(row["last_seq"] for row in conversations))
    return bisect_left(cumulative_turn_counts, MAX_ROWS_PER_PAGE + after_seq) + 1
