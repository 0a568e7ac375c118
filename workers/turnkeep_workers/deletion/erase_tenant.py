"""Erases a deleted tenant by opening an erasure for each of its users, one page at a time."""

from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories import webhooks
from turnkeep_core.repositories.deletion import tenant_erasure


async def run_tenant_erasure_step(database: Database) -> bool:
    """Return whether the step made progress."""
    async with database.open_transaction() as session:
        erasure = await tenant_erasure.claim_tenant_erasure(session)
        if erasure is None:
            return False
        if await webhooks.erase_tenant_webhooks(session, erasure.tenant_id):
            return True
        if await tenant_erasure.erase_next_users(session, erasure):
            return True
        if await tenant_erasure.delete_next_keys(session, erasure):
            return True
        await tenant_erasure.finish_tenant_erasure(session, erasure)
        return False
