"""Planner settings for statements that read or change a small batch of rows in a large table."""

from turnkeep_core.postgres.database import Session

DISABLE_SEQSCAN_SQL = "SET LOCAL enable_seqscan = off"

FORCE_INDEX_SCANS_SQL = """
SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off
"""


async def force_index_scans(session: Session) -> None:
    """Look rows up by index for the rest of the transaction, even if stale statistics show a small table."""
    await session.execute(FORCE_INDEX_SCANS_SQL)
