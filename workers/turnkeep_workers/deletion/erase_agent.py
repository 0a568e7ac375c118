"""Erases an agent's conversations by opening an erasure for each, one page at a time."""

from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories.deletion.agent_erasure import erase_next_conversations
from turnkeep_core.repositories.planner import force_index_scans


async def run_agent_erasure_step(database: Database) -> bool:
    """Return whether any conversation's erasure was opened."""
    async with database.open_transaction() as session:
        await force_index_scans(session)
        return await erase_next_conversations(session)
