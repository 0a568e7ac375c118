"""Removes the staged records that an erasure receipt covers, or marks them as restored.

A receipt holds no text, so a record within its scope is covered unless it is provably newer. The evidence is, in order
of preference: the time at which the record was stored, the time of its export, and its own time.
"""

from dataclasses import dataclass, field
from itertools import batched

from turnkeep.limits import MAX_SEQ
from turnkeep_cli.importer.staging import LOOKUP_PAGE_SIZE, RecordFilter, StagedRecord, StagingStore
from turnkeep_core.domain.export_format import ConversationLine, FactLine, StatementLine, SummaryLine
from turnkeep_core.domain.spans import convert_to_spans, has_overlap
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories.imports import erasure_fence, existing_data
from turnkeep_core.repositories.imports.erasure_fence import Coverage, ErasureProbe, format_seq_ranges
from turnkeep_core.repositories.imports.existing_data import RecordKeys
from turnkeep_core.repositories.imports.tombstones import ReceiptTombstone, load_receipt_tombstones


@dataclass
class ErasureFilter:
    database: Database
    staging: StagingStore
    skipped_turn_count: int = 0
    skipped_record_count: int = 0
    restored_record_count: int = 0
    restored_user_ids: set[bytes] = field(default_factory=set)  # of users who were erased entirely

    async def filter_records(self) -> None:
        # These times are read first, so an erasure that the check below misses is later, and the writer sees it.
        for user_ids in self.staging.iter_user_id_pages():
            self.staging.save_last_erasure_times(await erasure_fence.get_last_erasure_times(self.database, user_ids))
        for conversations in self.staging.iter_group_pages(RecordFilter.USERS_WITH_ERASURES):
            coverages = await self._find_coverages(conversations)
            restored_records = []
            for records in conversations:
                turns_by_seq: dict[int, StagedRecord] = {}  # the turns so far that remain staged
                for record in records:
                    if coverage := coverages.get(record.record_index):
                        if not self._is_overridden(coverage):
                            self._skip_record(record, coverage, turns_by_seq)
                            continue
                        self._restore_record(record, coverage)
                        restored_records.append(record)
                    if record.seq:
                        turns_by_seq[record.seq] = record
            await self._rematch_turns([record for record in restored_records if record.is_turn])

    def _is_overridden(self, coverage: Coverage) -> bool:
        return bool(self.staging.restore_before and coverage.requested_at < self.staging.restore_before)

    async def _find_coverages(self, conversations: list[list[StagedRecord]]) -> dict[int, Coverage]:
        """The result's keys are record indexes."""
        probes = {index: probe for records in conversations for index, probe in self._build_probes(records).items()}
        coverages: dict[int, Coverage] = {}
        for indexes in batched(probes, LOOKUP_PAGE_SIZE, strict=False):
            page = await erasure_fence.find_covering_erasures(self.database, [probes[index] for index in indexes])
            coverages |= {indexes[position]: coverage for position, coverage in page.items()}
        tombstones = await load_receipt_tombstones(self.database, {records[0].user_id for records in conversations})
        for records in conversations:
            conversation_tombstones = tombstones[records[0].user_id, records[0].conversation_id]
            for index, coverage in self._find_earlier_statements(records, conversation_tombstones).items():
                coverages.setdefault(index, coverage)
            for index, coverage in self._find_derived_records(records, coverages).items():
                coverages.setdefault(index, coverage)
        return coverages

    def _build_probes(self, records: list[StagedRecord]) -> dict[int, ErasureProbe]:
        turns = [record for record in records if record.is_turn]
        agent = self.staging.get_line(turns[0].record_index).agent if turns else None  # the first turn sets it
        tenant = self.staging.tenant
        probes = {index: probe.with_agent(tenant, agent) for index, probe in _build_turn_probes(turns).items()}
        # Summaries and settings have no time, but they were exported after the conversation's newest turn.
        newest_turn_time = max((turn.known_at for turn in turns if turn.known_at), default=None)
        for record in records:
            if not record.is_turn:
                line = self.staging.get_line(record.record_index)
                probe = ErasureProbe.from_line(line, self.staging.get_refs(line)[0], record.conversation_id)
                known_at = record.stored_at or record.known_at or newest_turn_time
                probes[record.record_index] = probe._replace(known_at=known_at)
        return probes

    def _find_earlier_statements(
        self, records: list[StagedRecord], tombstones: list[ReceiptTombstone]
    ) -> dict[int, Coverage]:
        """Find the statements that are deleted memories without their id, because the export predates that id.

        Several memories can share a quote, so a tombstone applies only if the file has none of its receipt's ids.
        """
        lines = {
            record: self.staging.get_line(record.record_index)
            for record in records
            if tombstones and not record.is_turn
        }
        statements = {record: line for record, line in lines.items() if isinstance(line, StatementLine)}
        statement_ids = {line.id for line in statements.values()}
        return {
            record.record_index: Coverage("facts", tombstone.requested_at, is_memory_deleted=True)
            for tombstone in sorted(tombstones, key=lambda tombstone: tombstone.requested_at)
            if tombstone.span and statement_ids.isdisjoint(tombstone.statement_ids)
            for record, line in statements.items()
            if line.seq
            and not (tombstone.has_key and isinstance(line, FactLine))  # a fact is matched by its key
            and tombstone.is_later_than(record.stored_at or record.known_at)
            and has_overlap([tombstone.span], convert_to_spans(line.quote_offsets, line.seq))
        }

    def _find_derived_records(self, records: list[StagedRecord], coverages: dict[int, Coverage]) -> dict[int, Coverage]:
        """Return the coverage that each of one conversation's other records inherits from its covered turns."""
        covered_turns = {
            record.seq: coverages[record.record_index]
            for record in records
            if record.seq and record.record_index in coverages
        }
        inherited_coverages: dict[int, Coverage] = {}
        for record in records:
            if record.is_turn or not covered_turns:
                continue
            match self.staging.get_line(record.record_index):
                case StatementLine(source_expired=False, source_ranges=ranges) | SummaryLine(sources=ranges):
                    source_seqs = [seq for first, last in ranges for seq in covered_turns if first <= seq <= last]
                case ConversationLine():
                    source_seqs = [seq for seq, coverage in covered_turns.items() if coverage.scope != "turns"]
                case _:
                    source_seqs = []
            if source_seqs:
                inherited_coverages[record.record_index] = covered_turns[source_seqs[0]]
        return inherited_coverages

    def _skip_record(self, record: StagedRecord, coverage: Coverage, turns_by_seq: dict[int, StagedRecord]) -> None:
        self.staging.delete_records([record.record_index])
        self.skipped_record_count += 1
        self.skipped_turn_count += record.is_turn
        line = None if record.is_turn else self.staging.get_line(record.record_index)
        if not (isinstance(line, StatementLine) and line.live_seq and (turn := turns_by_seq.get(line.live_seq))):
            return
        if coverage.is_memory_deleted:
            turn_line = self.staging.get_line(turn.record_index)
            turn_line.deleted_spans += line.quote_offsets
            self.staging.update_line(turn.record_index, turn_line)

    def _schedule_models(self, turn_index: int) -> None:
        line = self.staging.get_line(turn_index)
        line.processed = False
        self.staging.update_line(turn_index, line)
        self.staging.update_record(turn_index, needs_models=True)

    def _restore_record(self, record: StagedRecord, coverage: Coverage) -> None:
        self.staging.update_record(record.record_index, match_kind=None, restored_scope=coverage.scope)
        self.restored_record_count += 1
        if coverage.scope == "user":
            self.restored_user_ids.add(record.user_id)

    async def _rematch_turns(self, turns: list[StagedRecord]) -> None:
        """Match restored `turns` without their idempotency keys, which hid any conflict with the stored turns."""
        keys = [
            RecordKeys(
                record_index=turn.record_index,
                user_id=turn.user_id,
                conversation_id=turn.conversation_id,
                key_hash=b"",
                seq=turn.seq,
                external_id=turn.external_id,
                created_at=turn.created_at,
                unanswered_key_hash=None,
            )
            for turn in turns
        ]
        for match in await existing_data.match_records(self.database, keys):
            if match.kind == "conflict":
                self.staging.save_matches([match])
            else:  # The erased turn's seq cannot be reused, so its exported summaries must be derived again.
                self._schedule_models(match.record_index)


def _build_turn_probes(turns: list[StagedRecord]) -> dict[int, ErasureProbe]:
    """A turn whose seq is unknown may have been stored anywhere between its neighbors whose seqs are known."""
    seqs = [turn.stored_seq or turn.seq for turn in turns]
    previous_seqs, next_seqs = _fill_forward(seqs), _fill_forward(seqs[::-1])[::-1]
    probes = {}
    for turn, seq, previous_seq, next_seq in zip(turns, seqs, previous_seqs, next_seqs, strict=True):
        probe = ErasureProbe.from_turn(turn.user_id, turn.conversation_id, seq)
        if seq is None:
            first_seq, last_seq = (previous_seq or 0) + 1, next_seq - 1 if next_seq else MAX_SEQ
            # Neighbors that are adjacent or out of order leave no range, so any seq is possible.
            seq_range = (first_seq, last_seq) if first_seq <= last_seq else (1, MAX_SEQ)
            probe = probe._replace(seqs=format_seq_ranges([seq_range]), are_seqs_known=False)
        probes[turn.record_index] = probe._replace(known_at=turn.stored_at or turn.known_at)
    return probes


def _fill_forward(seqs: list[int | None]) -> list[int | None]:
    """Replace each None with the last seq before it, if there is one."""
    last_seq = None
    return [last_seq := seq or last_seq for seq in seqs]
