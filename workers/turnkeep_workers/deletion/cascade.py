"""Deletes the rows that pending erasures cover, for every scope and reason.

A step is one transaction: delete a bounded number of rows, purge the cache, count the remaining rows, and finish the
erasures that have none. A failed step is rolled back, and any worker can run the next. No step calls a model or waits
for a lock on the rows that it deletes.
"""

from dataclasses import dataclass
from datetime import timedelta

from turnkeep_core.postgres.database import Database
from turnkeep_core.redis.cache import MAX_ENTRY_LIFETIME_SECONDS, Cache, build_conversation_key, build_profile_key
from turnkeep_core.repositories.deletion.cascade import (
    ClaimedErasure,
    claim_erasures,
    delete_covered_rows,
    save_progress,
)
from turnkeep_core.repositories.erased_inputs import save_erased_inputs
from turnkeep_core.repositories.planner import force_index_scans

_MAX_ERASURES_PER_STEP = 100
_MAX_ROWS_PER_STEP = 5_000  # in each table
_CACHE_LIFETIME = timedelta(seconds=MAX_ENTRY_LIFETIME_SECONDS)


@dataclass(frozen=True)
class CascadeStepResult:
    erasure_count: int
    has_receipt: bool  # whether any of the erasures is a receipt, which a caller may be polling


async def run_cascade_step(database: Database, cache: Cache) -> CascadeStepResult:
    async with database.open_transaction(timeout=30) as session:
        await force_index_scans(session)
        erasures = await claim_erasures(session, max_erasures=_MAX_ERASURES_PER_STEP, cache_lifetime=_CACHE_LIFETIME)
        if erasures:
            # The row limit is divided evenly, so a large erasure does not delay a small one.
            max_rows = _MAX_ROWS_PER_STEP // len(erasures)
            ready_erasures = await save_erased_inputs(session, erasures, max_rows)
            await delete_covered_rows(session, ready_erasures, max_rows)
            # Purge before the commit, because afterwards no row lists the user's conversations for a retry.
            await cache.purge_keys(_collect_cache_keys(erasures))
            await save_progress(session, erasures)
        return CascadeStepResult(len(erasures), any(erasure.is_receipt for erasure in erasures))


def _collect_cache_keys(erasures: list[ClaimedErasure]) -> set[bytes]:
    keys = set()
    for erasure in erasures:
        if erasure.may_be_cached:
            keys.add(build_profile_key(erasure.user_id))
            for conversation_id in erasure.conversation_ids:
                keys.add(build_conversation_key(erasure.user_id, conversation_id))
    return keys
