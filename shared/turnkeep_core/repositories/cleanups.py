"""Cleanups, which expire idle conversations before their TTL. This module records them, and a worker executes them."""

from datetime import datetime, timedelta
from uuid import UUID

from turnkeep.errors import Conflict, NotFound
from turnkeep.models import Cleanup, Tier
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Session

_COUNT_PAGE_SIZE = 50_000
_CLEANUP_COLUMNS = ", ".join(Cleanup.__struct_fields__)

MATCH_PAGE_SQL = """
SELECT c.user_id, c.id, (
    c.written_at <= $5 AND c.tier = coalesce($6, c.tier) AND turnkeep.is_conversation_live(
        c.generation, c.expires_at,
        (SELECT turnkeep.get_erased_at(erased_at, erased_agents, c.agent) FROM turnkeep.users WHERE id = c.user_id),
        now()
    )
) AS matches
FROM turnkeep.conversations c
WHERE (c.user_id, c.id) > ($1, $2) AND c.user_id < $3 AND {user_filter}
ORDER BY c.user_id, c.id LIMIT $7
"""

COUNT_MATCHES_SQL = """
WITH page AS ({match_page_sql})
SELECT (SELECT count(*) FROM page WHERE matches) AS match_count,
    (SELECT ARRAY[user_id, id] FROM page ORDER BY user_id DESC, id DESC LIMIT 1) AS next_cursor
"""

COMPUTE_IDLE_SINCE_SQL = "SELECT now() - $1::interval"

CREATE_CLEANUP_SQL = f"""
INSERT INTO turnkeep.cleanups (tenant_id, status, idle_since, tier, users, matched, cursor, finished_at)
VALUES ($1, $2, $3, $4, $5, $6, $7, CASE $2 WHEN 'preview' THEN now() END) RETURNING {_CLEANUP_COLUMNS}
"""

GET_CLEANUP_SQL = f"SELECT {_CLEANUP_COLUMNS} FROM turnkeep.cleanups WHERE (tenant_id, id) = ($1, $2)"

FINISH_CLEANUP_SQL = "SELECT turnkeep.finish_cleanup($1, $2, $3)"

LIST_CLEANUPS_SQL = f"""
SELECT {_CLEANUP_COLUMNS} FROM turnkeep.cleanups
WHERE tenant_id = $1 AND status <> 'preview' AND requested_at < coalesce($2::timestamptz, 'infinity')
ORDER BY requested_at DESC LIMIT $3
"""


def build_match_page_sql(user_ids: list[bytes] | None) -> str:
    """Build the query for a page of conversations, each with a `matches` column.

    The preview and the worker share this query, so they select the same conversations. Its parameters are the cursor
    ($1 user id, $2 conversation id), the exclusive upper bound of the tenant's user ids ($3), `user_ids` ($4),
    `idle_since` ($5), the tier ($6) and the page size ($7).
    """
    return MATCH_PAGE_SQL.format(user_filter="$4::bytea[] IS NULL" if user_ids is None else "c.user_id = ANY ($4)")


async def create_cleanup(
    session: Session,
    tenant: Tenant,
    *,
    min_idle_time: timedelta,
    tier: Tier | None,
    user_ids: list[bytes] | None,
    max_matched: int | None,
    dry_run: bool,
) -> Cleanup:
    # With `idle_since` fixed, the set of matches can only shrink, so the cleanup cannot exceed `max_matched` later.
    idle_since = await session.fetchval(COMPUTE_IDLE_SINCE_SQL, min_idle_time)
    match_count = await _count_matches(session, tenant, idle_since, tier, user_ids)
    if max_matched is not None and match_count > max_matched and not dry_run:
        raise Conflict(
            f"{match_count:,} conversations match, which exceeds max_matched ({max_matched:,}). Nothing was deleted.",
            param="max_matched",
            code="max_matched_exceeded",
        )
    status, stored_user_ids = ("preview", None) if dry_run else ("running", user_ids)
    cursor = [tenant.user_id_prefix, b""]
    row = await session.fetchrow(
        CREATE_CLEANUP_SQL, tenant.id, status, idle_since, tier, stored_user_ids, match_count, cursor
    )
    assert row
    return Cleanup(**row)


async def get_cleanup(session: Session, tenant: Tenant, cleanup_id: UUID) -> Cleanup:
    row = await session.fetchrow(GET_CLEANUP_SQL, tenant.id, cleanup_id)
    if row is None:
        raise NotFound(f"No cleanup has the id {cleanup_id}.", param="id")
    return Cleanup(**row)


async def cancel_cleanup(session: Session, tenant: Tenant, cleanup_id: UUID) -> Cleanup:
    """After this returns, the cleanup expires no more conversations. Those already expired are not restored."""
    await session.execute(FINISH_CLEANUP_SQL, tenant.id, cleanup_id, "cancelled")
    return await get_cleanup(session, tenant, cleanup_id)


async def list_cleanups(session: Session, tenant: Tenant, before: datetime | None, limit: int) -> list[Cleanup]:
    """Return the cleanups requested before `before`, newest first. Previews are excluded."""
    return [Cleanup(**row) for row in await session.fetch(LIST_CLEANUPS_SQL, tenant.id, before, limit)]


async def _count_matches(
    session: Session, tenant: Tenant, idle_since: datetime, tier: Tier | None, user_ids: list[bytes] | None
) -> int:
    """Run one query for each page, because a long-lived snapshot would block the vacuuming of every table."""
    query = COUNT_MATCHES_SQL.format(match_page_sql=build_match_page_sql(user_ids))
    lower_bound, upper_bound = tenant.user_id_bounds
    cursor, match_count = [lower_bound, b""], 0
    while cursor:
        row = await session.fetchrow(query, *cursor, upper_bound, user_ids, idle_since, tier, _COUNT_PAGE_SIZE)
        assert row
        match_count += row["match_count"]
        cursor = row["next_cursor"]
    return match_count
