"""Tenants on a stack whose worker outlives the test."""

from contextlib import asynccontextmanager

from tests.support.waiting import wait_until
from turnkeep_core.repositories import erasures

# Returns whether no event remains. A leased event remains, because its job may be about to call the model.
_DELETE_EVENTS_SQL = """
WITH deleted AS (DELETE FROM turnkeep.outbox_events WHERE tenant_id = $1 AND lease IS NULL RETURNING 1)
SELECT (SELECT count(*) FROM deleted) = (SELECT count(*) FROM turnkeep.outbox_events WHERE tenant_id = $1)
"""


@asynccontextmanager
async def open_tenant_client(stack, provider):
    """Yield the client of a new tenant, and erase the tenant on exit.

    Its pending events would otherwise call `provider` during a later test, as late as `idle_seconds` afterwards.
    """
    async with await stack.create_tenant_client() as api:
        yield api
        provider.reset()
        await wait_until(lambda: stack.database.fetchval(_DELETE_EVENTS_SQL, api.tenant.id))
        await erasures.erase_tenant(stack.database, api.tenant)
