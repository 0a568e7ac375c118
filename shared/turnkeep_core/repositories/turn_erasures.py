"""Erases turns, and keeps their fingerprints in `idempotency_keys`, under the erasure's id, for `MAX_RETRY_DELAY`."""

from datetime import datetime
from typing import Literal

import msgspec

from turnkeep.limits import MAX_SEQ
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.tool_rounds import ToolLoop
from turnkeep_core.domain.turn_fingerprints import MAX_RETRY_DELAY, compute_id_fingerprint, compute_input_fingerprints
from turnkeep_core.domain.turns import Turn
from turnkeep_core.postgres.database import Row, Session
from turnkeep_core.repositories.turn_attempts import LIST_LATER_TURNS_SQL, find_turn, lock_user
from turnkeep_core.repositories.turns import TURN_COLUMNS, decode_turn

# A larger erasure keeps no fingerprints, so that its cost is bounded. It then matches every request in flight.
_MAX_TURNS = 1_000
_MAX_BYTES = 1024 * 1024
_MAX_TURNS_BETWEEN_ROUNDS = 1_000

_COVERED_TURNS = """turnkeep.live_turns
    WHERE (user_id, conversation_id) = ($1, $2) AND seq BETWEEN $3 AND $4
        AND generation = (SELECT generation FROM turnkeep.conversations WHERE (user_id, id) = ($1, $2))"""

IS_WITHIN_LIMITS_SQL = f"""
SELECT count(*) <= {_MAX_TURNS} AND coalesce(sum(byte_count), 0) <= {_MAX_BYTES}
FROM (SELECT length(messages) AS byte_count FROM {_COVERED_TURNS} LIMIT {_MAX_TURNS + 1}) covered
"""

LIST_COVERED_TURNS_SQL = f"SELECT {TURN_COLUMNS}, external_id FROM {_COVERED_TURNS}"

ERASE_TURNS_SQL = "SELECT * FROM turnkeep.erase_turns($1, $2, $3, $4, $5, $6, p_requested_by => $7)"

REDACT_MESSAGES_SQL = "SELECT turnkeep.redact_messages($1, $2, $3, $4, $5, $6)"

SET_EXTERNAL_IDS_SQL = """
UPDATE turnkeep.erasures SET user_external_id = $3, conversation_external_id = $4 WHERE user_id = $1 AND id = $2
"""

SAVE_FINGERPRINTS_SQL = """
INSERT INTO turnkeep.idempotency_keys (user_id, conversation_id, key_hash, body_hash, seq, arrived_at, expires_at)
VALUES ($1, $2, uuid_send($3), $4, 0, now(), now() + $5)
"""


async def open_turn_erasure(
    session: Session,
    conversation: ConversationRef,
    first_seq: int,
    last_seq: int | None,
    reason: Literal["requested", "replaced"],
) -> Row:
    """Return the row of the new erasure. `session` is a transaction. `last_seq=None` erases through the newest turn."""
    user = conversation.user
    await lock_user(session, user)
    fingerprints = await _compute_fingerprints(session, conversation, first_seq, last_seq or MAX_SEQ)
    erasure = await session.fetchrow(
        ERASE_TURNS_SQL, user.tenant.id, user.id, conversation.id, first_seq, last_seq, reason, user.tenant.api_key_id
    )
    assert erasure
    await set_external_ids(session, erasure, user.external_id, conversation.external_id)
    if fingerprints is not None:
        document = msgspec.msgpack.encode(fingerprints)
        await session.execute(SAVE_FINGERPRINTS_SQL, user.id, conversation.id, erasure["id"], document, MAX_RETRY_DELAY)
    return erasure


async def open_tool_loop_erasures(session: Session, conversation: ConversationRef, seq: int) -> list[Row]:
    """Erase the turn `seq` and its later tool rounds. `session` is a transaction.

    The first erasure covers `seq`. There are more only if turns of other requests are stored between the rounds.
    """
    ranges, shared_turns = await _trace_tool_loop(session, conversation, seq)
    erasures = [await open_turn_erasure(session, conversation, *seq_range, "requested") for seq_range in ranges]
    await _redact_turns(session, conversation, shared_turns, cutoff=None)
    return erasures


async def replay_tool_loop_redaction(
    session: Session, conversation: ConversationRef, seq: int, cutoff: datetime
) -> None:
    """A receipt lists only whole turns, so call this before replaying the one that starts at `seq`."""
    _, shared_turns = await _trace_tool_loop(session, conversation, seq)
    await _redact_turns(session, conversation, shared_turns, cutoff)


async def set_external_ids(session: Session, erasure: Row, user: str, conversation: str | None = None) -> None:
    """Record the request's ids for `erasure.completed`. `open_erasure` can copy only the ids of stored rows."""
    if (erasure["user_external_id"], erasure["conversation_external_id"]) != (user, conversation):
        await session.execute(SET_EXTERNAL_IDS_SQL, erasure["user_id"], erasure["id"], user, conversation)


async def _trace_tool_loop(
    session: Session, conversation: ConversationRef, seq: int
) -> tuple[list[tuple[int, int]], list[Turn]]:
    """Lock the user, and find the loop that starts at the turn `seq`.

    Return the seq ranges of its turns, and what remains of each turn that it shares with a user message.
    """
    await lock_user(session, conversation.user)
    ranges = [(seq, seq)]
    shared_turns: list[Turn] = []
    if (first_turn := await find_turn(session, conversation, seq, as_of=None)) is None:
        return ranges, shared_turns
    tool_loop, last_read_seq, has_more_rounds = ToolLoop(first_turn), seq, True
    while has_more_rounds:
        has_more_rounds = False
        max_turns = _MAX_TURNS_BETWEEN_ROUNDS if tool_loop.unanswered_call_ids else 1
        rows = await session.fetch(
            LIST_LATER_TURNS_SQL, conversation.user.id, conversation.id, last_read_seq, max_turns
        )
        for turn in map(decode_turn, rows):
            if (messages := tool_loop.remove_loop_messages(turn)) != turn.messages:
                shared_turns.append(msgspec.structs.replace(turn, messages=messages))
            if tool_loop.add_turn(turn):
                has_more_rounds = True
                first_seq = ranges.pop()[0] if ranges[-1][1] == last_read_seq else turn.seq
                ranges.append((first_seq, turn.seq))
            last_read_seq = turn.seq
    return ranges, shared_turns


async def _redact_turns(
    session: Session, conversation: ConversationRef, turns: list[Turn], cutoff: datetime | None
) -> None:
    user = conversation.user
    for turn in turns:
        messages = encode_json(turn.messages)
        await session.execute(REDACT_MESSAGES_SQL, user.tenant.id, user.id, conversation.id, turn.seq, messages, cutoff)


async def _compute_fingerprints(
    session: Session, conversation: ConversationRef, first_seq: int, last_seq: int
) -> set[bytes] | None:
    arguments = conversation.user.id, conversation.id, first_seq, last_seq
    if not await session.fetchval(IS_WITHIN_LIMITS_SQL, *arguments):
        return None
    rows = await session.fetch(LIST_COVERED_TURNS_SQL, *arguments)
    messages = (message.to_dict() for row in rows for message in decode_turn(row).messages)
    id_fingerprints = {compute_id_fingerprint(conversation, row["external_id"]) for row in rows if row["external_id"]}
    return id_fingerprints | compute_input_fingerprints(conversation, messages)
