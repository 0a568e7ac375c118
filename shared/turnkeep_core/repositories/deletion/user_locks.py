"""Locking a page of users. Citus cannot lock rows in a query that spans shards, so they are listed first."""

from turnkeep_core.postgres.database import Session

LOCK_USERS_SQL = "SELECT turnkeep.lock_existing_users($1, $2)"


async def lock_users(session: Session, user_ids: list[bytes], *, wait_for_lock: bool) -> list[bytes]:
    """Return the ids of the users that were locked, sorted and without duplicates."""
    locked_ids: list[bytes] = await session.fetchval(LOCK_USERS_SQL, user_ids, wait_for_lock) if user_ids else []
    return locked_ids
