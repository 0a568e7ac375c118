"""The check that each worker polls before it enqueues a deletion job."""

from turnkeep_core.postgres.database import Session

HAS_PENDING_ERASURE_SQL = "SELECT true FROM turnkeep.erasures WHERE finished_at IS NULL LIMIT 1"

HAS_PENDING_TENANT_WORK_SQL = """
SELECT EXISTS (SELECT 1 FROM turnkeep.cleanups WHERE status = 'running')
    OR EXISTS (SELECT 1 FROM turnkeep.tenants WHERE ttl_update_cursor IS NOT NULL)
"""


async def has_pending_work(session: Session) -> bool:
    return bool(await session.fetchval(HAS_PENDING_ERASURE_SQL) or await session.fetchval(HAS_PENDING_TENANT_WORK_SQL))
