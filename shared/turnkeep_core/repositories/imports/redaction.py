"""Removes from imported statements the text that they have copied from a turn or a memory that was erased since."""

from collections.abc import Sequence
from itertools import starmap

from msgspec.structs import replace

from turnkeep_core.domain.export_format import FactLine, MemoryLine
from turnkeep_core.domain.spans import convert_to_spans, has_overlap
from turnkeep_core.postgres.database import Session
from turnkeep_core.repositories.imports.erasure_fence import ErasureProbe, find_covering_erasures, format_seq_ranges
from turnkeep_core.repositories.imports.records import ImportRecord
from turnkeep_core.repositories.imports.tombstones import load_receipt_tombstones

type ImportedStatement = tuple[ImportRecord, FactLine | MemoryLine]


async def redact_statements(session: Session, statements: Sequence[ImportedStatement]) -> list[ImportedStatement]:
    """Change `statements` as each later erasure would have changed them. The caller holds the users' locks."""
    tombstones = await load_receipt_tombstones(session, {record.user.id for record, _ in statements})
    erased_context_indexes = await _find_erased_contexts(session, statements)
    results = []
    for index, (record, line) in enumerate(statements):
        deleted_spans = [
            tombstone.span
            for tombstone in tombstones[record.user.id, record.conversation_id]
            if tombstone.span and tombstone.is_later_than(record.known_at)
        ]
        result: FactLine | MemoryLine | None = line
        if line.seq and has_overlap(deleted_spans, convert_to_spans(line.quote_offsets, line.seq)):
            result = replace(line, quote=None, fallback_quote=None)
        if index in erased_context_indexes or has_overlap(deleted_spans, list(starmap(range, line.context_spans))):
            result = apply_fallback(result or line)
        if result:
            results.append((record, result))
    return results


async def _find_erased_contexts(session: Session, statements: Sequence[ImportedStatement]) -> set[int]:
    """Return the indexes of the `statements` whose `context_spans` include an erased turn."""
    probes = {
        index: ErasureProbe(
            record.user.id,
            "turns",
            record.conversation_id,
            seqs=format_seq_ranges(line.context_ranges),
            known_at=record.known_at,
        )
        for index, (record, line) in enumerate(statements)
        if line.context_spans
    }
    indexes = list(probes)
    return {indexes[position] for position in await find_covering_erasures(session, list(probes.values()))}


def apply_fallback(line: FactLine | MemoryLine) -> FactLine | MemoryLine | None:
    """The equivalent of `turnkeep.apply_fallbacks`."""
    if (value := (line.fallback_quote if line.live_seq else None) or line.fallback_value) is None:
        return None
    line = replace(line, value=value) if isinstance(line, FactLine) else replace(line, text=value)
    return replace(
        line, date=line.fallback_date, context_spans=[], fallback_value=None, fallback_quote=None, fallback_date=None
    )
