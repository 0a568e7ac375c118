"""Keeps the `ErasedInputs` of each erasure and conversation in `idempotency_keys`, until the tenant is deleted.

The cascade saves them before it deletes the turns. Until then, they are computed from the hidden turns.
"""

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple
from uuid import UUID

import msgspec

from turnkeep_core.domain.erased_inputs import MAX_LAST_INPUTS, ErasedInputs
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import StoredMessage
from turnkeep_core.postgres.database import Row, Session
from turnkeep_core.postgres.user_rows import build_rows_sql, fetch_with_rows
from turnkeep_core.repositories.deletion.agent_erasure import build_covers_conversation_sql
from turnkeep_core.repositories.deletion.cascade import CLAIMED_ERASURES, TURN_IN_RANGE, ClaimedErasure
from turnkeep_core.repositories.paging import build_page_sql
from turnkeep_core.repositories.turns import decode_messages

_MAX_BYTES = 16 * 1024 * 1024  # of the turns that are read at once, unless a single sample is larger
_KEY_PREFIX = "'erased inputs'::bytea"  # the erasure's id follows it

# A receipt, or a part of one. Expiry and cleanups fence nothing, and a deleted tenant gets no more requests.
_ERASES_INPUTS = """e.scope IN ('user', 'conversation', 'turns')
    AND (e.is_receipt OR (e.parent IS NOT NULL AND e.reason <> 'cleanup' AND e.scope <> 'user'))"""


def _build_sample_sql(user_id: str, conversation_id: str) -> str:
    """Return the first and last turns that the erasure `e` covers. The arguments are SQL expressions."""
    covered_turns = f"""SELECT generation, seq, length(messages) AS byte_count FROM turnkeep.turns r
        WHERE (r.user_id, r.conversation_id) = ({user_id}, {conversation_id}) AND {TURN_IN_RANGE}"""
    last_turns = build_page_sql(
        covered_turns,
        order_by="generation DESC, seq DESC",
        row_bytes="byte_count",
        max_rows=MAX_LAST_INPUTS,
        max_bytes=_MAX_BYTES,
    )
    return f"""LATERAL (
        SELECT generation, seq, byte_count, true AS is_first
        FROM ({covered_turns} ORDER BY generation, seq LIMIT 1) first_turn
        UNION ALL SELECT generation, seq, byte_count, false FROM ({last_turns}) last_turns
    ) sample"""


# `next_turns` are the turns that the cascade deletes next.
LIST_UNSAVED_SAMPLES_SQL = f"""
SELECT e.user_id, c.conversation_id, e.id AS erasure_id, sample.* FROM {CLAIMED_ERASURES}, LATERAL (
    SELECT DISTINCT conversation_id FROM (
        SELECT conversation_id FROM turnkeep.turns r
        WHERE r.user_id = claim.user_id AND {_ERASES_INPUTS} AND {TURN_IN_RANGE} LIMIT $1
    ) next_turns
) c, {_build_sample_sql("claim.user_id", "c.conversation_id")}
WHERE NOT EXISTS (
    SELECT 1 FROM turnkeep.idempotency_keys
    WHERE (user_id, conversation_id, key_hash) = (claim.user_id, c.conversation_id, {_KEY_PREFIX} || uuid_send(e.id))
)
"""

LIST_PENDING_SAMPLES_SQL = f"""
SELECT e.user_id, $2::bytea AS conversation_id, e.id AS erasure_id, sample.*
FROM turnkeep.erasures e, {_build_sample_sql("$1", "$2")}
WHERE e.user_id = $1 AND e.finished_at IS NULL AND e.last_seq >= $3
    AND (({_ERASES_INPUTS}) OR (e.scope = 'agent' AND {build_covers_conversation_sql("$1", "$2")}))
"""

LIST_MESSAGES_SQL = f"""
SELECT r.row_index, t.messages
FROM {build_rows_sql("user_id bytea, conversation_id bytea, generation timestamptz, seq int")} r, LATERAL (
    SELECT messages FROM turnkeep.turns
    WHERE (user_id, conversation_id, generation, seq) = (r.user_id, r.conversation_id, r.generation, r.seq) LIMIT 1
) t
"""

SAVE_ERASED_INPUTS_SQL = f"""
INSERT INTO turnkeep.idempotency_keys (user_id, conversation_id, key_hash, body_hash, seq, arrived_at, expires_at)
SELECT user_id, conversation_id, {_KEY_PREFIX} || uuid_send(erasure_id), document, seq, now(), 'infinity'
FROM unnest($1::bytea[], $2::bytea[], $3::uuid[], $4::bytea[], $5::int[])
    AS erased (user_id, conversation_id, erasure_id, document, seq)
ON CONFLICT DO NOTHING
"""

LIST_SAVED_INPUTS_SQL = f"""
SELECT body_hash FROM turnkeep.idempotency_keys
WHERE (user_id, conversation_id) = ($1, $2) AND seq >= $3
    AND key_hash BETWEEN {_KEY_PREFIX} AND {_KEY_PREFIX} || '\\x{"ff" * 16}'::bytea
"""


class _Sample(NamedTuple):
    user_id: bytes
    conversation_id: bytes
    erasure_id: UUID
    turn_rows: list[Row]  # oldest first

    @property
    def byte_count(self) -> int:
        return sum([row["byte_count"] for row in self.turn_rows])


async def save_erased_inputs(session: Session, erasures: list[ClaimedErasure], max_rows: int) -> list[ClaimedErasure]:
    """Return the erasures whose next `max_rows` turns may now be deleted. The others need another call."""
    rows = await fetch_with_rows(
        session, LIST_UNSAVED_SAMPLES_SQL, max_rows, rows=[erasure.key for erasure in erasures]
    )
    samples, deferred_samples = _split_page(_group_samples(rows))
    if samples:
        values = [
            (*sample[:3], msgspec.msgpack.encode(inputs), sample.turn_rows[-1]["seq"])
            for sample, inputs in zip(samples, await _load_inputs(session, samples), strict=True)
        ]
        await session.execute(SAVE_ERASED_INPUTS_SQL, *zip(*values, strict=True))
    deferred_ids = {sample.erasure_id for sample in deferred_samples}
    return [erasure for erasure in erasures if erasure.id not in deferred_ids]


async def list_erased_inputs(session: Session, conversation: ConversationRef, first_seq: int) -> list[ErasedInputs]:
    """Return an item for each erasure, of any age, that covered a turn of `conversation` with `seq >= first_seq`."""
    arguments = conversation.user.id, conversation.id, first_seq
    erased_inputs = []
    remaining_samples = _group_samples(await session.fetch(LIST_PENDING_SAMPLES_SQL, *arguments))
    while remaining_samples:
        samples, remaining_samples = _split_page(remaining_samples)
        erased_inputs += await _load_inputs(session, samples)
    # The saved rows are read last, so they include any turns that the cascade has deleted meanwhile.
    rows = await session.fetch(LIST_SAVED_INPUTS_SQL, *arguments)
    return erased_inputs + [msgspec.msgpack.decode(row["body_hash"], type=ErasedInputs) for row in rows]


def _group_samples(rows: list[Row]) -> list[_Sample]:
    """The result is ordered by size, so a large erasure does not delay a small one."""
    rows_by_key = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row["generation"], row["seq"])):
        rows_by_key[row["user_id"], row["conversation_id"], row["erasure_id"]].append(row)
    samples = (_Sample(*key, turn_rows) for key, turn_rows in rows_by_key.items())
    return sorted(samples, key=lambda sample: sample.byte_count)


def _split_page(samples: list[_Sample]) -> tuple[list[_Sample], list[_Sample]]:
    page_size = max(1, sum(total <= _MAX_BYTES for total in accumulate(sample.byte_count for sample in samples)))
    return samples[:page_size], samples[page_size:]


async def _load_inputs(session: Session, samples: list[_Sample]) -> list[ErasedInputs]:
    turn_rows = [(sample, row) for sample in samples for row in sample.turn_rows]
    keys = [(sample.user_id, sample.conversation_id, row["generation"], row["seq"]) for sample, row in turn_rows]
    message_rows = await fetch_with_rows(session, LIST_MESSAGES_SQL, rows=keys)
    documents = {row["row_index"]: row["messages"] for row in message_rows}
    messages: defaultdict[tuple[object, ...], list[StoredMessage]] = defaultdict(list)
    for index, (sample, row) in enumerate(turn_rows):
        messages[*sample[:3], row["is_first"]] += decode_messages(documents.get(index, b"[]"))
    return [
        ErasedInputs.from_messages(sample.conversation_id, messages[*sample[:3], True], messages[*sample[:3], False])
        for sample in samples
    ]
