"""Runs all deletion steps. They have their own queue, so model calls cannot starve them."""

import asyncio
import time
from dataclasses import dataclass, field

from turnkeep_core.postgres.database import Database
from turnkeep_core.redis.cache import Cache
from turnkeep_core.repositories.deletion.pending import has_pending_work
from turnkeep_core.settings import Settings
from turnkeep_workers.deletion.cascade import run_cascade_step
from turnkeep_workers.deletion.cleanup import run_cleanup_step
from turnkeep_workers.deletion.erase_agent import run_agent_erasure_step
from turnkeep_workers.deletion.erase_tenant import run_tenant_erasure_step
from turnkeep_workers.deletion.sweep import run_sweep_step
from turnkeep_workers.deletion.update_ttl import run_ttl_update_step

_TIME_SLICE_SECONDS = 5

# After a step without a receipt, sleep for the step's duration times this factor, to leave capacity for requests.
_THROTTLE_RATIO = 2
_MAX_THROTTLE_SECONDS = 1


@dataclass
class DeletionRunner:
    database: Database
    cache: Cache
    settings: Settings
    stop_requested: asyncio.Event
    _deletion_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    _sweep_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def needs_job(self) -> bool:
        """Whether work is pending and this process is not already deleting."""
        return not self._deletion_lock.locked() and await has_pending_work(self.database)

    async def run_deletion(self) -> None:
        """Does nothing if this process is already deleting. A job is enqueued again while work is pending."""
        if not self._deletion_lock.locked():
            await self._run_time_slice()

    async def run_sweep(self) -> None:
        if self._sweep_lock.locked():
            return
        async with self._sweep_lock:
            # Each page is deleted before the next is opened, which bounds the number of pending erasures.
            while not self.stop_requested.is_set() and await run_sweep_step(self.database):
                await self._run_time_slice()

    async def _run_time_slice(self) -> None:
        async with self._deletion_lock:
            deadline = time.monotonic() + _TIME_SLICE_SECONDS
            while time.monotonic() < deadline and not self.stop_requested.is_set() and await self._run_step():
                pass

    async def _run_step(self) -> bool:
        """Return whether there was any work."""
        started_at = time.monotonic()
        has_progressed = await run_ttl_update_step(self.database, self.settings)
        has_progressed |= await run_tenant_erasure_step(self.database)
        has_progressed |= await run_agent_erasure_step(self.database)
        has_progressed |= await run_cleanup_step(self.database)
        cascade_result = await run_cascade_step(self.database, self.cache)
        if not cascade_result.erasure_count and not has_progressed:
            return False
        if not cascade_result.has_receipt:
            await asyncio.sleep(min(_THROTTLE_RATIO * (time.monotonic() - started_at), _MAX_THROTTLE_SECONDS))
        return True
