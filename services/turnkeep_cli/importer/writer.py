"""Writes the staged records in short transactions.

Records commit together with their idempotency keys, so an import that crashes needs no cleanup before it is rerun.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from turnkeep_cli.importer.staging import StagingStore
from turnkeep_cli.progress import ProgressCallback
from turnkeep_core.common.errors import LockTimeoutError
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.export_format import TurnLine, UserSettingsLine
from turnkeep_core.domain.messages import encode_messages
from turnkeep_core.domain.new_turn import Idempotency, ModelCall, NewTurn, encode_metadata
from turnkeep_core.domain.read_set import ReadSet
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories.imports.bulk_append import ImportedTurn, append_imported_turns
from turnkeep_core.repositories.imports.erasure_fence import delete_erased_keys
from turnkeep_core.repositories.imports.records import ImportRecord
from turnkeep_core.repositories.imports.restore import restore_records
from turnkeep_core.repositories.imports.stored_spans import NewSpans, add_new_spans

# One task for each partition, so that tokenizing one batch overlaps with PostgreSQL writing another.
_PARTITION_COUNT = 4
_MAX_LOCK_RETRIES = 4


@dataclass
class ImportWriter:
    database: Database
    idle_seconds: float
    skips_models: bool
    advance_progress: ProgressCallback
    added_turn_count: int = 0
    added_memory_count: int = 0
    deleted_memory_count: int = 0
    repeated_turn_count: int = 0
    erased_turn_count: int = 0
    erased_record_count: int = 0

    async def write_records(self, staging: StagingStore, new_spans: Iterable[NewSpans]) -> None:
        for spans in new_spans:
            self.deleted_memory_count += await _retry_on_lock_timeout(partial(add_new_spans, self.database, spans))
        tasks = [
            asyncio.create_task(self._write_batches(staging.iter_batches(partition_index, _PARTITION_COUNT)))
            for partition_index in range(_PARTITION_COUNT)
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _write_batches(self, batches: Iterable[list[ImportRecord]]) -> None:
        for batch in batches:
            if restored_records := [record for record in batch if record.is_restored]:
                await _retry_on_lock_timeout(partial(delete_erased_keys, self.database, restored_records))
            # A user's settings are written first, so that no job reads the turns of a user who has disabled memory.
            await self._restore_records([record for record in batch if isinstance(record.line, UserSettingsLine)])
            if turns := self._build_turns(batch):
                counts = await _retry_on_lock_timeout(
                    partial(append_imported_turns, self.database, turns, self.idle_seconds)
                )
                self.added_turn_count += counts.added_count
                self.repeated_turn_count += counts.duplicate_count
                self.erased_turn_count += counts.erased_count
                self.erased_record_count += counts.erased_count
            await self._restore_records(
                [record for record in batch if not isinstance(record.line, UserSettingsLine | TurnLine)]
            )
            self.advance_progress(len(batch))

    async def _restore_records(self, records: list[ImportRecord]) -> None:
        if records:
            counts = await _retry_on_lock_timeout(
                partial(restore_records, self.database, records, skips_models=self.skips_models)
            )
            self.added_memory_count += counts.added_count
            self.erased_record_count += counts.erased_count

    def _build_turns(self, batch: list[ImportRecord]) -> list[ImportedTurn]:
        now = datetime.now(UTC)
        return [
            ImportedTurn(record, self._build_turn(record, record.line, now))
            for record in batch
            if isinstance(record.line, TurnLine)
        ]

    def _build_turn(self, record: ImportRecord, line: TurnLine, now: datetime) -> NewTurn:
        assert record.conversation  # staging sets this and `created_at` for every turn
        assert line.created_at
        return NewTurn(
            record.conversation,
            encode_messages(line.messages),
            is_imported=True,
            is_urgent=False,  # no request waits for these memories, and extraction in larger batches costs less
            created_at=line.created_at,
            external_id=line.id,
            tier=line.tier,
            agent=line.agent,
            model_call=ModelCall(line.model, line.usage) if line.model or line.usage else None,
            metadata=encode_metadata(line.metadata),
            interrupted=line.interrupted,
            idempotency=Idempotency(record.key_hash, body_hash=record.key_hash),
            read_set=ReadSet(record.conversation_id, logical_clock=record.checked_through, started_at=now),
            seq=line.seq,
            skips_models=self.skips_models or line.processed,
            previous_replies=encode_json(line.previous_replies) if line.previous_replies else None,
        )


async def _retry_on_lock_timeout[T](write_batch: Callable[[], Awaitable[T]]) -> T:
    for _ in range(_MAX_LOCK_RETRIES):
        try:
            return await write_batch()
        except LockTimeoutError:
            continue
    return await write_batch()
