"""Compares the tombstones of the turns that both the file and the tenant have.

A tombstone that only the file has is added to the tenant. One that only the tenant has removes the file's statements
of that text, because the file predates their deletion.
"""

from dataclasses import dataclass, field
from itertools import starmap

from turnkeep_cli.importer.staging import RecordFilter, StagedRecord, StagingStore
from turnkeep_core.domain.export_format import FactLine, MemoryLine, TurnLine
from turnkeep_core.domain.spans import Offsets, convert_to_offsets, convert_to_spans, has_overlap
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories.imports.redaction import apply_fallback
from turnkeep_core.repositories.imports.stored_spans import NewSpans, StoredSpans, load_stored_spans


@dataclass
class TombstoneMerge:
    database: Database
    staging: StagingStore
    new_spans: list[NewSpans] = field(default_factory=list)
    skipped_record_count: int = 0

    async def compare_records(self) -> None:
        indexes_with_spans = self.staging.find_stored_turns_with_spans()
        for conversations in self.staging.iter_group_pages(RecordFilter.CONVERSATIONS_WITH_STORED_TURNS):
            ids = [(records[0].user_id, records[0].conversation_id) for records in conversations]
            stored_spans = await load_stored_spans(self.database, ids)
            for records in conversations:
                lines_by_index: dict[int, TurnLine] = {
                    record.record_index: self.staging.get_line(record.record_index)
                    for record in records
                    if record.record_index in indexes_with_spans
                }
                stored = stored_spans.get(records[0].conversation_id)
                if stored and (lines_by_index or stored.deleted_spans):
                    self._compare_conversation(records, lines_by_index, stored)

    def _compare_conversation(
        self, records: list[StagedRecord], lines_by_index: dict[int, TurnLine], stored: StoredSpans
    ) -> None:
        new_deleted_spans: list[range] = []  # these two lists use the stored seqs
        new_forget_spans: list[range] = []
        missing_spans: list[range] = []  # the stored tombstones that the file lacks, at the file's seqs
        for turn in records:
            if not (turn.is_turn and turn.match_kind == "duplicate" and (seq := turn.stored_seq)):
                continue
            if (turn.stored_at or 0) < stored.generation.timestamp():
                continue  # another turn may now have its seq
            stored_offsets = convert_to_offsets(stored.deleted_spans, seq)
            line = lines_by_index.get(turn.record_index)
            if line:
                new_deleted_spans += convert_to_spans(_subtract_offsets(line.deleted_spans, stored_offsets), seq)
                new_forget_spans += convert_to_spans(line.forget_spans, seq)
            if turn.seq:
                missing_offsets = _subtract_offsets(stored_offsets, line.deleted_spans if line else [])
                missing_spans += convert_to_spans(missing_offsets, turn.seq)

        statements = {
            record: statement
            for record in records
            if not record.is_turn
            and isinstance(statement := self.staging.get_line(record.record_index), FactLine | MemoryLine)
        }
        if new_deleted_spans or new_forget_spans:
            _, conversation = self.staging.get_refs(next(iter(lines_by_index.values())))
            assert conversation
            values_by_id = {
                statement.id: statement.value if isinstance(statement, FactLine) else statement.text
                for statement in statements.values()
            }
            self.new_spans.append(
                NewSpans(conversation, stored.generation, new_deleted_spans, new_forget_spans, values_by_id)
            )
        for record, statement in statements.items():
            if record.match_kind != "duplicate" and not self.staging.restore_before:
                self._remove_deleted_text(record, statement, missing_spans)

    def _remove_deleted_text(self, record: StagedRecord, line: FactLine | MemoryLine, spans: list[range]) -> None:
        if not line.live_seq:
            return
        if has_overlap(spans, convert_to_spans(line.quote_offsets, line.live_seq)):
            redacted_line = None
        elif has_overlap(spans, list(starmap(range, line.context_spans))):
            redacted_line = apply_fallback(line)
        else:
            return
        if redacted_line:
            self.staging.update_line(record.record_index, redacted_line)
        else:
            self.staging.delete_records([record.record_index])
            self.skipped_record_count += 1


def _subtract_offsets(offsets: Offsets, removed_offsets: Offsets) -> Offsets:
    for removed_start, removed_end in removed_offsets:
        offsets = [
            (part_start, part_end)
            for start, end in offsets
            for part_start, part_end in ((start, min(end, removed_start)), (max(start, removed_end), end))
            if part_start < part_end
        ]
    return offsets
