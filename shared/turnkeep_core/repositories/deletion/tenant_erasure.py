"""Erasing a deleted tenant, one page of users at a time."""

from typing import NamedTuple
from uuid import UUID

from turnkeep_core.postgres.database import Session, parse_row_count

_PAGE_SIZE = 100
_MAX_DELETED_KEYS = 5_000

CLAIM_TENANT_ERASURE_SQL = "SELECT * FROM turnkeep.claim_tenant_erasure()"

LIST_NEXT_USERS_SQL = f"""
SELECT id FROM turnkeep.users WHERE tenant_id = $1 AND external_id IS NOT NULL LIMIT {_PAGE_SIZE}
"""
ERASE_USERS_SQL = "SELECT turnkeep.erase_user($1, user_id, p_parent => $2) FROM unnest($3::bytea[]) user_id"

# Some keys outlive their user's row, so no user's erasure reaches them.
DELETE_NEXT_KEYS_SQL = f"""
DELETE FROM turnkeep.idempotency_keys k USING (
    SELECT user_id, conversation_id, key_hash FROM turnkeep.idempotency_keys
    WHERE user_id > int4send($1::int) AND user_id < int4send($1 + 1)
    ORDER BY user_id, conversation_id, key_hash LIMIT {_MAX_DELETED_KEYS}
) page
WHERE (k.user_id, k.conversation_id, k.key_hash) = (page.user_id, page.conversation_id, page.key_hash)
"""

MARK_VISITED_SQL = "UPDATE turnkeep.erasures SET visited_at = now() WHERE (user_id, id) = ($1, $2)"

FINISH_TENANT_ERASURE_SQL = """
UPDATE turnkeep.erasures SET finished_at = now(), remaining = 0
WHERE (user_id, id) = ($1, $2) AND NOT EXISTS (
    SELECT 1 FROM turnkeep.erasures WHERE tenant_id = $3 AND finished_at IS NULL AND id <> $2
)
"""


class TenantErasure(NamedTuple):
    sentinel_user_id: bytes
    id: UUID
    tenant_id: int


async def claim_tenant_erasure(session: Session) -> TenantErasure | None:
    row = await session.fetchrow(CLAIM_TENANT_ERASURE_SQL)
    return TenantErasure(row["user_id"], row["id"], row["tenant_id"]) if row else None


async def erase_next_users(session: Session, erasure: TenantErasure) -> int:
    """Open a child erasure for each user of the next page, and return their count."""
    user_ids = sorted(row["id"] for row in await session.fetch(LIST_NEXT_USERS_SQL, erasure.tenant_id))
    await session.execute(ERASE_USERS_SQL, erasure.tenant_id, erasure.id, user_ids)
    await session.execute(MARK_VISITED_SQL, erasure.sentinel_user_id, erasure.id)
    return len(user_ids)


async def delete_next_keys(session: Session, erasure: TenantErasure) -> bool:
    """Delete a page of the tenant's idempotency keys, and return whether there were any."""
    return parse_row_count(await session.execute(DELETE_NEXT_KEYS_SQL, erasure.tenant_id)) > 0


async def finish_tenant_erasure(session: Session, erasure: TenantErasure) -> None:
    """Has no effect while another erasure of the tenant is pending."""
    await session.execute(FINISH_TENANT_ERASURE_SQL, erasure.sentinel_user_id, erasure.id, erasure.tenant_id)
