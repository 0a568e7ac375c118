"""Opens erasures for expired data. Reads already hide that data, so the sweep only reclaims storage."""

from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories import webhook_deliveries
from turnkeep_core.repositories.deletion.sweep import SWEEP_TASKS


async def run_sweep_step(database: Database) -> bool:
    """Process one page of each task, in a transaction of its own. Return whether any task found rows."""
    has_found_rows = await webhook_deliveries.delete_expired_page(database)
    for run_task in SWEEP_TASKS:
        async with database.open_transaction(timeout=30) as session:
            has_found_rows |= await run_task(session)
    return has_found_rows
