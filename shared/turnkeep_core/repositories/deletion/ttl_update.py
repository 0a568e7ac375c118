"""Applying a tenant's changed TTLs to its stored conversations, one page of users at a time."""

from typing import NamedTuple

from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Session
from turnkeep_core.repositories.deletion.user_locks import lock_users
from turnkeep_core.repositories.statements import INVALIDATE_PROFILES_SQL
from turnkeep_core.repositories.tenants import TENANT_COLUMNS, decode_tenant
from turnkeep_core.settings import Settings

_PAGE_SIZE = 100

# On Citus the claim locks all of `tenants`, so it is preceded by this check.
HAS_TTL_UPDATE_SQL = "SELECT true FROM turnkeep.tenants WHERE ttl_update_cursor IS NOT NULL LIMIT 1"

CLAIM_TTL_UPDATE_SQL = f"""
SELECT ttl_update_cursor, {TENANT_COLUMNS} FROM turnkeep.tenants
WHERE ttl_update_cursor IS NOT NULL LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
"""

LIST_NEXT_USERS_SQL = f"SELECT id FROM turnkeep.users WHERE id > $1 AND id < $2 ORDER BY id LIMIT {_PAGE_SIZE}"

# now() would be the time before the wait for the users' locks, during which a conversation can expire.
UPDATE_EXPIRY_SQL = """
UPDATE turnkeep.conversations SET
    expires_at = turnkeep.compute_expiry(written_at, tier, has_own_ttl, own_ttl_seconds, $2, $3),
    sweep_at = least(sweep_at, turnkeep.compute_expiry(written_at, tier, has_own_ttl, own_ttl_seconds, $2, $3))
WHERE user_id = ANY ($1) AND expires_at > statement_timestamp() AND NOT has_own_ttl
"""

SAVE_CURSOR_SQL = "UPDATE turnkeep.tenants SET ttl_update_cursor = $2 WHERE id = $1"


class TtlUpdate(NamedTuple):
    tenant: Tenant
    cursor: bytes  # the last user id that has been updated


async def claim_ttl_update(session: Session, settings: Settings) -> TtlUpdate | None:
    row = await session.fetchrow(CLAIM_TTL_UPDATE_SQL) if await session.fetchval(HAS_TTL_UPDATE_SQL) else None
    return TtlUpdate(decode_tenant(row, settings), row["ttl_update_cursor"]) if row else None


async def lock_next_users(session: Session, update: TtlUpdate) -> list[bytes]:
    rows = await session.fetch(LIST_NEXT_USERS_SQL, update.cursor, update.tenant.user_id_bounds[1])
    user_ids = [row["id"] for row in rows]
    await lock_users(session, user_ids, wait_for_lock=True)
    return user_ids


async def apply_ttls(session: Session, tenant: Tenant, user_ids: list[bytes]) -> None:
    """Recompute the expiry of the users' unexpired conversations. The caller holds the users' locks."""
    await session.execute(INVALIDATE_PROFILES_SQL, user_ids)
    await session.execute(
        UPDATE_EXPIRY_SQL, user_ids, tenant.settings.temporary_ttl_seconds, tenant.settings.standard_ttl_seconds
    )


async def save_cursor(session: Session, tenant: Tenant, cursor: bytes | None) -> None:
    """A `cursor` of None finishes the update."""
    await session.execute(SAVE_CURSOR_SQL, tenant.id, cursor)
