"""The spans of imported turns: those in the file, and the tombstones that the tenant's receipts require."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from turnkeep_core.domain.export_format import TurnLine
from turnkeep_core.domain.spans import WHOLE_TURN_OFFSETS, Offsets, convert_to_offsets, convert_to_spans
from turnkeep_core.postgres.database import Session
from turnkeep_core.postgres.user_rows import build_rows_sql, fetch_with_rows
from turnkeep_core.repositories.forget_requests import ADD_FORGET_SPANS_SQL
from turnkeep_core.repositories.imports.records import ImportRecord
from turnkeep_core.repositories.multiranges import encode_multirange

# A receipt with null `tombstones` gives one row, whose `conversation_id` is null.
LIST_RECEIPT_TOMBSTONES_SQL = """
SELECT e.user_id, decode(t.conversation, 'hex') AS conversation_id, t.start, t."end", e.requested_at, e.cutoff,
    e.key_id IS NOT NULL AS has_key, e.statement_ids, EXISTS (
        SELECT 1 FROM turnkeep.conversations c
        WHERE (c.user_id, c.id, c.generation) = (e.user_id, decode(t.conversation, 'hex'), t.generation)
    ) AS is_generation_stored
FROM turnkeep.erasures e
LEFT JOIN jsonb_to_recordset(e.tombstones) AS t (conversation text, generation timestamptz, start int8, "end" int8)
    ON true
WHERE e.user_id = ANY ($1) AND e.scope = 'facts' AND e.is_receipt
    AND (e.tombstones IS NULL OR t.conversation IS NOT NULL)
"""

LIST_GENERATIONS_SQL = f"""
SELECT user_id, id, c.generation, new.spans
FROM {build_rows_sql("user_id bytea, id bytea, spans text")} new JOIN turnkeep.conversations c USING (user_id, id)
"""

# The parameters are the columns of `LIST_GENERATIONS_SQL`, like those of `ADD_FORGET_SPANS_SQL`.
ADD_TOMBSTONES_SQL = "SELECT turnkeep.add_tombstones($1, $2, $3, $4::text::int8multirange)"


class ReceiptTombstone(NamedTuple):
    """One tombstone of a receipt that has the scope "facts"."""

    span: range | None  # None for every turn of the user
    requested_at: datetime
    cutoff: datetime
    has_key: bool
    statement_ids: Collection[UUID]
    is_generation_stored: bool  # the conversation in which `span` was deleted has not been replaced

    def is_later_than(self, known_at: float | None) -> bool:
        """A `known_at` that is missing or in the future proves nothing."""
        return known_at is None or not self.cutoff.timestamp() < known_at <= time.time()


class TurnOffsets(NamedTuple):
    user_id: bytes
    conversation_id: bytes
    seq: int  # as stored, which can differ from the seq in the file
    offsets: Offsets


type TombstoneIndex = defaultdict[tuple[bytes, bytes | None], list[ReceiptTombstone]]


async def load_receipt_tombstones(session: Session, user_ids: Collection[bytes]) -> TombstoneIndex:
    """The result's keys are a user id and a conversation id, which is None for all of the user's conversations."""
    index: TombstoneIndex = defaultdict(list)
    for row in await session.fetch(LIST_RECEIPT_TOMBSTONES_SQL, user_ids):
        index[row["user_id"], row["conversation_id"]].append(
            ReceiptTombstone(
                span=range(row["start"], row["end"]) if row["conversation_id"] else None,
                requested_at=row["requested_at"],
                cutoff=row["cutoff"],
                has_key=row["has_key"],
                statement_ids=row["statement_ids"] or (),
                is_generation_stored=row["is_generation_stored"],
            )
        )
    return index


async def restore_turn_spans(session: Session, stored_turns: Sequence[tuple[ImportRecord, int]]) -> None:
    """`stored_turns` pairs each record with its stored seq. `session` is the transaction that appended them."""
    receipt_tombstones = await load_receipt_tombstones(session, {record.user.id for record, _ in stored_turns})
    deleted, forget_requests = [], []
    for record, seq in stored_turns:
        line = record.line
        assert isinstance(line, TurnLine)
        if offsets := line.deleted_spans + _list_erased_offsets(record, line.seq, receipt_tombstones):
            deleted.append(TurnOffsets(record.user.id, record.conversation_id, seq, offsets))
        if line.forget_spans:
            forget_requests.append(TurnOffsets(record.user.id, record.conversation_id, seq, line.forget_spans))
    await add_tombstones(session, deleted)
    await _execute_by_conversation(session, ADD_FORGET_SPANS_SQL, forget_requests)


async def add_tombstones(session: Session, turns: Iterable[TurnOffsets]) -> None:
    """The caller holds the users' locks."""
    await _execute_by_conversation(session, ADD_TOMBSTONES_SQL, turns)


def _list_erased_offsets(record: ImportRecord, file_seq: int | None, index: TombstoneIndex) -> Offsets:
    offsets: Offsets = []
    for tombstone in index[record.user.id, None] + index[record.user.id, record.conversation_id]:
        if tombstone.requested_at <= record.checked_through and not tombstone.is_later_than(record.known_at):
            continue
        if tombstone.span and file_seq:
            offsets += convert_to_offsets([tombstone.span], file_seq)
        elif not tombstone.is_generation_stored:  # without a seq, this may be the turn that had the tombstone
            return [WHOLE_TURN_OFFSETS]
    return offsets


async def _execute_by_conversation(session: Session, query: str, turns: Iterable[TurnOffsets]) -> None:
    spans_by_conversation: defaultdict[tuple[bytes, bytes], list[range]] = defaultdict(list)
    for user_id, conversation_id, seq, offsets in turns:
        spans_by_conversation[user_id, conversation_id] += convert_to_spans(offsets, seq)
    if rows := [(*ids, encode_multirange(spans)) for ids, spans in spans_by_conversation.items()]:
        await session.executemany(query, await fetch_with_rows(session, LIST_GENERATIONS_SQL, rows=rows))
