"""Upgrades a database: its schema, and the data that SQL alone cannot convert."""

from collections.abc import Iterator
from datetime import UTC, datetime

from turnkeep_core.domain.turn_fingerprints import compute_call_hash
from turnkeep_core.postgres import migrator
from turnkeep_core.postgres.database import Database, Row, Values
from turnkeep_core.repositories.paging import build_page_sql
from turnkeep_core.repositories.tool_calls import CALL_RECORD_BODY_HASH
from turnkeep_core.repositories.turns import decode_messages

_FIRST_MIGRATION_WITH_CALL_RECORDS = "009_standard_names"
_PAGE_SIZE = 1_000
_MAX_PAGE_BYTES = 8 * 1024 * 1024
_PAGE_TIMEOUT_SECONDS = 3600  # a concurrent `turnkeep migrate` may have locked the tables

# Both statements must be valid before and after every migration from 009 on.
LIST_TURNS_SQL = build_page_sql(
    """
    SELECT user_id, conversation_id, generation, seq, arrived_at, messages FROM turnkeep.turns
    WHERE (user_id, conversation_id, generation, seq) > ($1, $2, $3, $4)
    """,
    order_by="user_id, conversation_id, generation, seq",
    row_bytes="length(messages)",
    max_rows=_PAGE_SIZE,
    max_bytes=_MAX_PAGE_BYTES,
)

SAVE_CALL_RECORD_SQL = f"""
INSERT INTO turnkeep.idempotency_keys AS k (user_id, conversation_id, key_hash, body_hash, seq, arrived_at)
VALUES ($1, $2, $3, {CALL_RECORD_BODY_HASH}, $4, $5)
ON CONFLICT (user_id, conversation_id, key_hash) DO UPDATE SET (seq, arrived_at) = (excluded.seq, excluded.arrived_at)
WHERE (k.arrived_at, k.seq) < (excluded.arrived_at, excluded.seq)
"""


async def upgrade_database(database: Database) -> list[str]:
    """Return the names of the applied migrations.

    Data is converted first, so after an interruption the migrations are still pending and no service starts.
    """
    if (await migrator.list_pending_migrations(database))[:1] == [_FIRST_MIGRATION_WITH_CALL_RECORDS]:
        await _backfill_call_records(database)
    return await migrator.apply_migrations(database)


async def _backfill_call_records(database: Database) -> None:
    """Record the tool calls of all stored turns. Each page commits by itself, and no table is locked."""
    cursor: Values | None = b"", b"", datetime.now(UTC), 0  # the empty user id precedes every key
    while cursor:
        async with database.acquire_connection(_PAGE_TIMEOUT_SECONDS) as connection:
            rows = await connection.fetch(LIST_TURNS_SQL, *cursor)
            await connection.executemany(SAVE_CALL_RECORD_SQL, _iter_call_records(rows))
        cursor = tuple(rows[-1])[:4] if rows else None


def _iter_call_records(rows: list[Row]) -> Iterator[tuple[object, ...]]:
    for row in rows:
        for message in decode_messages(row["messages"]):
            for call_id in message.tool_call_ids:
                call_hash = compute_call_hash(row["conversation_id"], call_id)
                yield row["user_id"], row["conversation_id"], call_hash, row["seq"], row["arrived_at"]
