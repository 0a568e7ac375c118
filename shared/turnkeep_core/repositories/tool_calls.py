"""Records which turn made each tool call. A record is a salted hash in `idempotency_keys`, and outlives its turn."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal, NamedTuple

from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import StoredMessage
from turnkeep_core.domain.turn_fingerprints import compute_call_hash
from turnkeep_core.postgres.database import Row, Session
from turnkeep_core.repositories.turns import decode_messages

CALL_RECORD_BODY_HASH = "'tool call'::bytea"  # distinguishes these records from the table's other rows

# Some providers reuse call ids, so the newest call overwrites the record.
SAVE_TOOL_CALLS_SQL = f"""
INSERT INTO turnkeep.idempotency_keys (user_id, conversation_id, key_hash, body_hash, seq, arrived_at)
SELECT id, $2, unnest($3::bytea[]), {CALL_RECORD_BODY_HASH}, $4, logical_clock FROM turnkeep.users WHERE id = $1
ON CONFLICT (user_id, conversation_id, key_hash) DO UPDATE
SET (seq, arrived_at, expires_at) = (excluded.seq, excluded.arrived_at, NULL)
"""

LIST_CALL_RECORDS_SQL = """
SELECT k.key_hash, (SELECT logical_clock FROM turnkeep.users WHERE id = $1) AS checked_at, (
    SELECT messages FROM turnkeep.live_turns t
    WHERE t.user_id = $1 AND (t.conversation_id, t.seq) = (k.conversation_id, k.seq)
        AND t.generation <= k.arrived_at
) AS messages
FROM turnkeep.idempotency_keys k WHERE k.user_id = $1 AND k.conversation_id = $2 AND k.key_hash = ANY ($3::bytea[])
"""


class CallRecord(NamedTuple):
    state: Literal["stored", "replaced", "erased"]  # "replaced" if a regeneration removed the call from its turn
    checked_at: datetime  # the user's logical clock when `state` was read


async def save_tool_calls(
    session: Session, conversation: ConversationRef, messages: Iterable[StoredMessage], seq: int
) -> None:
    """Record that the turn `seq` has the calls in `messages`. If they have none, no statement is sent."""
    if call_ids := {call_id for message in messages for call_id in message.tool_call_ids}:
        call_hashes = sorted(compute_call_hash(conversation.id, call_id) for call_id in call_ids)
        await session.execute(SAVE_TOOL_CALLS_SQL, conversation.user.id, conversation.id, call_hashes, seq)


async def list_call_records(session: Session, conversation: ConversationRef, call_ids: list[str]) -> list[CallRecord]:
    """Return a record for each of `call_ids` that has one."""
    call_ids_by_hash = {compute_call_hash(conversation.id, call_id): call_id for call_id in call_ids}
    rows = await session.fetch(LIST_CALL_RECORDS_SQL, conversation.user.id, conversation.id, list(call_ids_by_hash))
    return [_decode_call_record(row, call_ids_by_hash[row["key_hash"]]) for row in rows]


def _decode_call_record(row: Row, call_id: str) -> CallRecord:
    if row["messages"] is None:
        return CallRecord("erased", row["checked_at"])
    is_stored = any(call_id in message.tool_call_ids for message in decode_messages(row["messages"]))
    return CallRecord("stored" if is_stored else "replaced", row["checked_at"])
