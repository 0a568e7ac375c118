"""Restores the settings, watermarks and summaries of exported conversations."""

from typing import NamedTuple

import msgspec

from turnkeep.limits import MAX_SEQ
from turnkeep.models import Tier
from turnkeep_core.domain.export_format import ConversationLine, SummaryLine
from turnkeep_core.domain.new_turn import encode_metadata
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Session
from turnkeep_core.postgres.user_rows import build_rows_sql, fetch_with_rows
from turnkeep_core.repositories.imports.erasure_fence import format_seq_ranges
from turnkeep_core.repositories.imports.records import ImportRecord
from turnkeep_core.repositories.statements import encode_text

GENERATE_VERSION_SQL = "SELECT turnkeep.generate_version()"

# The fields of the row types below.
_CONVERSATION_COLUMNS = """
user_id bytea, id bytea, user_external_id text, external_id text, tier text, sets_ttl bool, ttl_seconds bigint,
metadata bytea, agent text, title bytea
"""
_WATERMARK_COLUMNS = (
    "user_id bytea, id bytea, last_seq int, summarized_seq int, summary_due_seq int, exchange_count int"
)
_SUMMARY_COLUMNS = "user_id bytea, conversation_id bytea, through int, sources text, text bytea, model text"

CONFIGURE_CONVERSATION_SQL = """
SELECT turnkeep.configure_conversation($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, true)
"""

# The arguments of `CONFIGURE_CONVERSATION_SQL`, for each conversation that would change.
LIST_CONVERSATION_CHANGES_SQL = f"""
SELECT $1::int, new.user_id, new.user_external_id, new.id, new.external_id, coalesce(c.tier::text, new.tier),
    new.sets_ttl AND c.has_own_ttl IS NOT TRUE, new.ttl_seconds, c.metadata IS NULL, new.metadata, $2::bigint,
    $3::bigint, new.agent, c.title IS NULL, new.title
FROM {build_rows_sql(_CONVERSATION_COLUMNS, first_parameter=4)} new
LEFT JOIN LATERAL (
    SELECT * FROM turnkeep.live_conversations WHERE (user_id, id) = (new.user_id, new.id) LIMIT 1
) c ON true
WHERE c.id IS NULL OR (new.sets_ttl AND NOT c.has_own_ttl) OR (new.metadata IS NOT NULL AND c.metadata IS NULL)
    OR (new.title IS NOT NULL AND c.title IS NULL)
"""

# Appending turns with `skips_models` advances `summarized_seq` to the newest turn. This resets it to the end of the
# exported summary. The new `input_version` invalidates a running summary job, whose input lacks the earlier turns.
# A conversation with turns but no imported turn is skipped. Only an import's keys have `key_hash = body_hash`.
RESTORE_WATERMARKS_SQL = f"""
UPDATE turnkeep.conversations c SET
    version = $1, input_version = $1, summarized_seq = new.summarized_seq, exchange_count = new.exchange_count,
    summary_due_seq = CASE WHEN c.last_seq > new.last_seq THEN c.summary_due_seq ELSE new.summary_due_seq END,
    erased_seqs = erased_seqs + int4multirange(int4range(c.last_seq + 1, greatest(c.last_seq, new.last_seq) + 1)),
    last_seq = greatest(c.last_seq, new.last_seq)
FROM {build_rows_sql(_WATERMARK_COLUMNS, first_parameter=2)} new
WHERE (c.user_id, c.id) = (new.user_id, new.id) AND (c.last_seq = 0 OR (
    SELECT true FROM turnkeep.idempotency_keys
    WHERE (user_id, conversation_id) = (new.user_id, c.id) AND key_hash = body_hash AND seq < {MAX_SEQ} LIMIT 1
))
RETURNING c.tenant_id, c.user_id, c.id, c.summarized_seq < c.summary_due_seq AS is_summary_due
"""
ENQUEUE_EVENT_SQL = "SELECT turnkeep.enqueue_event($1, $2, $3, now())"

# A summary is inserted only if all of its source turns are live.
INSERT_SUMMARIES_SQL = f"""
INSERT INTO turnkeep.summaries (user_id, conversation_id, generation, through, sources, arrived_at, text, model)
SELECT new.user_id, new.conversation_id, oldest_turn.generation, new.through, source_seqs, oldest_turn.arrived_at,
    new.text, new.model
FROM {build_rows_sql(_SUMMARY_COLUMNS)} new, CAST(new.sources AS int4multirange) source_seqs,
LATERAL (
    SELECT t.generation, t.arrived_at FROM turnkeep.live_conversations c JOIN turnkeep.turns t
        ON (t.user_id, t.conversation_id, t.generation, t.seq) = (c.user_id, c.id, c.generation, lower(source_seqs))
    WHERE (c.user_id, c.id) = (new.user_id, new.conversation_id) AND new.through <= c.last_seq
        AND turnkeep.is_summary_live(source_seqs, t.arrived_at, c.erased_seqs, c.retention_cutoff)
    LIMIT 1
) oldest_turn
ON CONFLICT DO NOTHING RETURNING user_id, conversation_id
"""
SET_VERSION_SQL = "UPDATE turnkeep.conversations SET version = $3 WHERE (user_id, id) = ($1, $2)"

# If the exported summary was skipped because of an erasure, the remaining turns are summarized again.
RESET_SUMMARY_WATERMARK_SQL = "SELECT turnkeep.reset_watermark($1, $2, $3, 'summarise', $4)"
LIST_SKIPPED_SUMMARIES_SQL = f"""
SELECT new.user_id, new.id, new.summarized_seq + 1
FROM {build_rows_sql("user_id bytea, id bytea, summarized_seq int")} new
WHERE (
    SELECT true FROM turnkeep.erasures
    WHERE (user_id, conversation_id) = (new.user_id, new.id) AND scope = 'turns' AND is_receipt LIMIT 1
) AND (
    SELECT true FROM turnkeep.live_summaries
    WHERE (user_id, conversation_id) = (new.user_id, new.id) AND through >= new.summarized_seq LIMIT 1
) IS NULL
"""


# The fields of each row type are in the order of its `_COLUMNS` constant.
class _ConversationRow(NamedTuple):
    user_id: bytes
    id: bytes
    user_external_id: str
    external_id: str
    tier: Tier
    sets_ttl: bool
    ttl_seconds: int | None
    metadata: bytes | None
    agent: str | None
    title: bytes | None


class _WatermarkRow(NamedTuple):
    user_id: bytes
    id: bytes
    last_seq: int
    summarized_seq: int
    summary_due_seq: int
    exchange_count: int


class _SummaryRow(NamedTuple):
    user_id: bytes
    conversation_id: bytes
    through: int
    sources: str  # an int4multirange literal
    text: bytes
    model: str


async def restore_conversations(
    session: Session, tenant: Tenant, records: list[ImportRecord], *, skips_models: bool
) -> None:
    """The caller holds the users' locks."""
    version = await session.fetchval(GENERATE_VERSION_SQL)
    await _restore_settings(session, tenant, records)
    await _restore_watermarks(session, records, version, skips_models=skips_models)
    await _restore_summaries(session, records, version)
    if not skips_models:
        await _schedule_skipped_summaries(session, tenant, records)


async def _restore_settings(session: Session, tenant: Tenant, records: list[ImportRecord]) -> None:
    rows = [
        _ConversationRow(
            user_id=record.user.id,
            id=record.conversation_id,
            user_external_id=line.user,
            external_id=line.conversation,
            tier=line.tier,
            sets_ttl=line.ttl_seconds is not msgspec.UNSET,
            ttl_seconds=None if line.ttl_seconds is msgspec.UNSET else line.ttl_seconds,
            metadata=encode_metadata(line.metadata),
            agent=line.agent,
            title=encode_text(line.title),
        )
        for record in records
        if isinstance(line := record.line, ConversationLine)
    ]
    changes = await fetch_with_rows(
        session,
        LIST_CONVERSATION_CHANGES_SQL,
        tenant.id,
        tenant.settings.temporary_ttl_seconds,
        tenant.settings.standard_ttl_seconds,
        rows=rows,
    )
    await session.executemany(CONFIGURE_CONVERSATION_SQL, changes)


async def _restore_watermarks(
    session: Session, records: list[ImportRecord], version: int, *, skips_models: bool
) -> None:
    rows = [
        _WatermarkRow(
            user_id=record.user.id,
            id=record.conversation_id,
            last_seq=progress.last_seq,
            summarized_seq=progress.summarised,
            summary_due_seq=min(progress.summary_due, progress.summarised) if skips_models else progress.summary_due,
            exchange_count=progress.exchanges,
        )
        for record in records
        if isinstance(record.line, ConversationLine) and (progress := record.line.progress)
    ]
    restored = await fetch_with_rows(session, RESTORE_WATERMARKS_SQL, version, rows=rows)
    await session.executemany(ENQUEUE_EVENT_SQL, [row[:-1] for row in restored if row["is_summary_due"]])


async def _restore_summaries(session: Session, records: list[ImportRecord], version: int) -> None:
    rows = [
        _SummaryRow(
            user_id=record.user.id,
            conversation_id=record.conversation_id,
            through=line.through,
            sources=format_seq_ranges(line.sources),
            text=line.text.encode(),
            model=line.made_by,
        )
        for record in records
        if isinstance(line := record.line, SummaryLine)
    ]
    changed_keys = {tuple(row) for row in await fetch_with_rows(session, INSERT_SUMMARIES_SQL, rows=rows)}
    await session.executemany(SET_VERSION_SQL, [(*key, version) for key in changed_keys])


async def _schedule_skipped_summaries(session: Session, tenant: Tenant, records: list[ImportRecord]) -> None:
    rows = [
        (record.user.id, record.conversation_id, progress.summarised)
        for record in records
        if isinstance(record.line, ConversationLine) and (progress := record.line.progress) and progress.summarised
    ]
    skipped = await fetch_with_rows(session, LIST_SKIPPED_SUMMARIES_SQL, rows=rows)
    await session.executemany(RESET_SUMMARY_WATERMARK_SQL, [(tenant.id, *row) for row in skipped])
