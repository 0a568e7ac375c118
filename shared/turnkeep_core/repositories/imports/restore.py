"""Restores an export's settings, summaries and memories, without overwriting what the tenant has set."""

from turnkeep.limits import MAX_SEQ
from turnkeep_core.domain.export_format import FactLine, MemoryLine, UserSettingsLine
from turnkeep_core.postgres.database import Database, Session
from turnkeep_core.repositories.imports.conversations import restore_conversations
from turnkeep_core.repositories.imports.erasure_fence import ErasureProbe, find_covering_erasures
from turnkeep_core.repositories.imports.memories import restore_memories
from turnkeep_core.repositories.imports.records import BATCH_TIMEOUT_SECONDS, LOCK_USERS_SQL, BatchCounts, ImportRecord
from turnkeep_core.repositories.imports.tombstones import TurnOffsets, add_tombstones
from turnkeep_core.repositories.planner import DISABLE_SEQSCAN_SQL
from turnkeep_core.repositories.statements import set_memory_enabled

FORCE_GENERIC_PLANS_SQL = "SET LOCAL plan_cache_mode = force_generic_plan"

INSERT_IDEMPOTENCY_KEYS_SQL = f"""
INSERT INTO turnkeep.idempotency_keys (user_id, conversation_id, key_hash, body_hash, seq, arrived_at)
SELECT new.user_id, new.conversation_id, new.key_hash, new.key_hash, {MAX_SEQ}, clock_timestamp()
FROM unnest($1::bytea[], $2::bytea[], $3::bytea[]) AS new (user_id, conversation_id, key_hash) ON CONFLICT DO NOTHING
"""


async def restore_records(database: Database, records: list[ImportRecord], *, skips_models: bool) -> BatchCounts:
    """Store `records`, which are not turns, and their idempotency keys. Skip those that a new erasure covers."""
    tenant = records[0].user.tenant
    probes = [
        ErasureProbe.from_line(record.line, record.user, record.conversation_id)._replace(
            checked_through=record.checked_through
        )
        for record in records
    ]
    async with database.open_transaction(BATCH_TIMEOUT_SECONDS) as session:
        await session.execute(DISABLE_SEQSCAN_SQL)
        if not session.is_distributed:  # Citus needs the parameters' values to choose a shard
            await session.execute(FORCE_GENERIC_PLANS_SQL)
        await session.execute(LOCK_USERS_SQL, tenant.id, sorted({record.user.id for record in records}))
        covered_indexes = await find_covering_erasures(session, probes)
        await _add_skipped_tombstones(
            session, [records[index] for index, coverage in covered_indexes.items() if coverage.is_memory_deleted]
        )
        records = [record for index, record in enumerate(records) if index not in covered_indexes]

        await _restore_user_settings(session, records)
        await restore_conversations(session, tenant, records, skips_models=skips_models)
        memory_count = await restore_memories(session, tenant, records)
        key_rows = [(record.user.id, record.conversation_id, record.key_hash) for record in records]
        if key_rows:
            await session.execute(INSERT_IDEMPOTENCY_KEYS_SQL, *zip(*key_rows, strict=True))
    return BatchCounts(added_count=memory_count, erased_count=len(covered_indexes))


async def _add_skipped_tombstones(session: Session, records: list[ImportRecord]) -> None:
    """Stop the deleted memories in `records` from being extracted again from their turns."""
    await add_tombstones(
        session,
        (
            TurnOffsets(record.user.id, record.conversation_id, line.live_seq, line.quote_offsets)
            for record in records
            if isinstance(line := record.line, FactLine | MemoryLine) and line.live_seq
        ),
    )


async def _restore_user_settings(session: Session, records: list[ImportRecord]) -> None:
    """A file can disable memory, but cannot enable it for a user who has disabled it."""
    for record in records:
        if isinstance(record.line, UserSettingsLine) and not record.line.memory_enabled:
            await set_memory_enabled(session, record.user, is_enabled=False)
