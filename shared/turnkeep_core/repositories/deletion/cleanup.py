"""Running a clean-up, one page of conversations at a time."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from turnkeep.models import Tier
from turnkeep_core.domain.tenant import compute_user_id_bounds
from turnkeep_core.postgres.database import Row, Session
from turnkeep_core.repositories.cleanups import FINISH_CLEANUP_SQL, build_match_page_sql
from turnkeep_core.repositories.deletion.user_locks import lock_users

_PAGE_SIZE = 50

CLAIM_CLEANUP_SQL = "SELECT id, tenant_id, cursor, users, idle_since, tier FROM turnkeep.claim_cleanup()"
ERASE_CONVERSATION_SQL = "SELECT turnkeep.erase_conversation($1, $2, $3, 'cleanup', $4)"
SAVE_CURSOR_SQL = "UPDATE turnkeep.cleanups SET done = done + $2, cursor = $3 WHERE id = $1"


class _PageArguments(NamedTuple):
    """The parameters $1 to $7 of `build_match_page_sql`."""

    cursor_user_id: bytes
    cursor_conversation_id: bytes
    end_user_id: bytes
    user_ids: list[bytes] | None
    idle_since: datetime
    tier: Tier | None
    page_size: int


@dataclass(frozen=True)
class ClaimedCleanup:
    id: UUID
    tenant_id: int
    page_sql: str
    page_arguments: _PageArguments


async def claim_cleanup(session: Session) -> ClaimedCleanup | None:
    row = await session.fetchrow(CLAIM_CLEANUP_SQL)
    if row is None:
        return None
    page_arguments = _PageArguments(
        cursor_user_id=row["cursor"][0],
        cursor_conversation_id=row["cursor"][1],
        end_user_id=compute_user_id_bounds(row["tenant_id"])[1],
        user_ids=row["users"],
        idle_since=row["idle_since"],
        tier=row["tier"],
        page_size=_PAGE_SIZE,
    )
    return ClaimedCleanup(row["id"], row["tenant_id"], build_match_page_sql(row["users"]), page_arguments)


async def load_next_page(session: Session, cleanup: ClaimedCleanup) -> list[Row]:
    return await session.fetch(cleanup.page_sql, *cleanup.page_arguments)


async def erase_page(session: Session, cleanup: ClaimedCleanup, page: list[Row]) -> None:
    """Open an erasure for each matching conversation of `page`, and move the cursor to the end of `page`."""
    last_key = page[-1]["user_id"], page[-1]["id"]
    matches = []
    if user_ids := await lock_users(session, [row["user_id"] for row in page if row["matches"]], wait_for_lock=True):
        # The page is read again under the users' locks, so a conversation with a concurrent write is not erased.
        matches = [
            (cleanup.tenant_id, user_id, conversation_id, cleanup.id)
            for user_id, conversation_id, is_match in await load_next_page(session, cleanup)
            if is_match and user_id in user_ids and (user_id, conversation_id) <= last_key
        ]
        await session.executemany(ERASE_CONVERSATION_SQL, matches)
    await session.execute(SAVE_CURSOR_SQL, cleanup.id, len(matches), last_key)


async def finish_cleanup(session: Session, cleanup: ClaimedCleanup) -> None:
    await session.execute(FINISH_CLEANUP_SQL, cleanup.tenant_id, cleanup.id, "done")
