"""The attempts of a request, and the state that `domain.write_rules` needs in order to commit one."""

from datetime import datetime, timedelta

from turnkeep import limits
from turnkeep.models import Tier
from turnkeep_core.common.json_codec import decode_json, encode_json
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.domain.new_turn import Idempotency
from turnkeep_core.domain.read_set import ReadSet
from turnkeep_core.domain.tool_rounds import find_detached_round_seq, select_tool_rounds
from turnkeep_core.domain.turns import Turn
from turnkeep_core.domain.write_rules import AttemptRecord, TargetTurn
from turnkeep_core.postgres.database import Row, Session
from turnkeep_core.repositories.paging import build_page_sql
from turnkeep_core.repositories.turns import TURN_COLUMNS, decode_turn

# A request hash derives only from the turn id and the body, so its row is kept only while an SDK may retry.
_REQUEST_HASH_RETENTION = timedelta(hours=1)
_MAX_TOOL_ROUNDS = 1_000
_MAX_TURNS_SINCE_TOOL_CALL = 20

LOCK_USER_SQL = "SELECT turnkeep.lock_user($1, $2)"

FIND_SEQ_BY_EXTERNAL_ID_SQL = """
SELECT seq FROM turnkeep.live_turns WHERE (user_id, conversation_id, external_id) = ($1, $2, $3)
"""

FIND_TURN_SQL = f"""
SELECT {TURN_COLUMNS}, external_id, coalesce(attempted_at, arrived_at) AS attempted_at, previous_replies
FROM turnkeep.live_turns WHERE (user_id, conversation_id, seq) = ($1, $2, $3) AND generation <= coalesce($4, generation)
"""

LIST_LATER_TURNS_SQL = build_page_sql(
    f"""
    SELECT {TURN_COLUMNS}, previous_replies FROM turnkeep.live_turns
    WHERE (user_id, conversation_id) = ($1, $2) AND seq > $3
        AND generation = (SELECT generation FROM turnkeep.conversations WHERE (user_id, id) = ($1, $2))
    """,
    order_by="seq",
    row_bytes="length(messages) + coalesce(length(previous_replies), 0)",
    max_rows="$4",
    max_bytes=limits.MAX_BODY_BYTES,
)

LIST_READ_TURNS_SQL = build_page_sql(
    f"""
    SELECT {TURN_COLUMNS} FROM turnkeep.live_turns
    WHERE (user_id, conversation_id) = ($1, $2) AND seq <= $3 AND coalesce(attempted_at, arrived_at) <= $4
        AND generation = (SELECT generation FROM turnkeep.conversations WHERE (user_id, id) = ($1, $2))
    """,
    order_by="seq DESC",
    row_bytes="length(messages)",
    max_rows=_MAX_TURNS_SINCE_TOOL_CALL,
    max_bytes=limits.MAX_BODY_BYTES,
)

GET_CONVERSATION_STATE_SQL = """
SELECT tier, agent, coalesce(revised_at > $3, false) AS was_revised, coalesce((
    SELECT seq FROM turnkeep.turns
    WHERE (user_id, conversation_id, generation) = ($1, $2, c.generation) AND arrived_at <= coalesce($3, arrived_at)
        AND turnkeep.is_turn_live(seq, arrived_at, c.erased_seqs, c.retention_cutoff)
    ORDER BY seq DESC LIMIT 1
), 0) AS last_seen_seq
FROM turnkeep.live_conversations c WHERE (user_id, id) = ($1, $2)
"""

GET_TIER_SQL = "SELECT tier FROM turnkeep.live_conversations WHERE (user_id, id) = ($1, $2)"

GET_AGENT_SQL = "SELECT agent FROM turnkeep.live_conversations WHERE (user_id, id) = ($1, $2)"

FIND_ATTEMPT_SQL = """
SELECT body_hash, seq, is_pending, arrived_at AS read_at FROM turnkeep.idempotency_keys
WHERE (user_id, conversation_id, key_hash) = ($1, $2, $3)
"""

_UPSERT_ATTEMPT = """
INSERT INTO turnkeep.idempotency_keys AS k (
    user_id, conversation_id, key_hash, body_hash, seq, is_pending, arrived_at, expires_at
) VALUES (
    $1, $2, $3, $4, $5, $6, coalesce($7, turnkeep.get_logical_clock($1)),
    now() + coalesce($8, CASE WHEN $6 THEN turnkeep.get_idempotency_key_retention() END)
)
ON CONFLICT (user_id, conversation_id, key_hash) DO UPDATE
SET (body_hash, seq, is_pending, arrived_at, expires_at)
    = (excluded.body_hash, excluded.seq, excluded.is_pending, excluded.arrived_at, excluded.expires_at)
"""

# An idempotency key's row is overwritten only while `is_pending`. A request hash's row (empty `body_hash`) always is.
SAVE_ATTEMPT_SQL = f"{_UPSERT_ATTEMPT} WHERE k.is_pending OR k.body_hash = ''"

# This runs without the user's lock, so it must not overwrite the seq or the time that a concurrent attempt has saved.
SAVE_FIRST_ATTEMPT_SQL = f"{_UPSERT_ATTEMPT} WHERE k.is_pending AND k.body_hash <> excluded.body_hash RETURNING true"

DELETE_ATTEMPT_SQL = "DELETE FROM turnkeep.idempotency_keys WHERE (user_id, conversation_id, key_hash) = ($1, $2, $3)"


async def lock_user(session: Session, user: UserRef) -> None:
    await session.execute(LOCK_USER_SQL, user.tenant.id, user.id)


async def find_seq_by_external_id(session: Session, conversation: ConversationRef, external_id: str) -> int | None:
    seq: int | None = await session.fetchval(
        FIND_SEQ_BY_EXTERNAL_ID_SQL, conversation.user.id, conversation.id, external_id
    )
    return seq


async def find_turn(session: Session, conversation: ConversationRef, seq: int, as_of: datetime | None) -> Turn | None:
    """Return the live turn `seq`, unless it belongs to a generation that was created after `as_of`."""
    row = await session.fetchrow(FIND_TURN_SQL, conversation.user.id, conversation.id, seq, as_of)
    return decode_turn(row) if row else None


async def load_target_turn(
    session: Session, conversation: ConversationRef, seq: int, as_of: datetime | None
) -> TargetTurn | None:
    row = await session.fetchrow(FIND_TURN_SQL, conversation.user.id, conversation.id, seq, as_of)
    if row is None:
        return None
    turn = decode_turn(row)
    # Most turns have no tool rounds. Unless `turn` ends with a call, read a full page only if the next turn is a round.
    for max_turns in (1, _MAX_TOOL_ROUNDS):
        later_rows = await session.fetch(LIST_LATER_TURNS_SQL, conversation.user.id, conversation.id, seq, max_turns)
        later_turns = list(map(decode_turn, later_rows))
        tool_rounds = select_tool_rounds(turn, later_turns)
        if not (tool_rounds or turn.messages[-1].tool_call_ids):
            break
    return TargetTurn(
        turn=turn,
        external_id=row["external_id"],
        attempted_at=row["attempted_at"],
        previous_replies=_merge_previous_replies([row, *later_rows[: len(tool_rounds)]]),
        tool_rounds=tool_rounds,
        detached_round_seq=find_detached_round_seq([turn, *tool_rounds][-1], later_turns[len(tool_rounds) :]),
    )


async def list_read_turns(session: Session, conversation: ConversationRef, read_set: ReadSet) -> list[Turn]:
    """Return the last turns of `read_set`, newest first, except those that a later request has regenerated."""
    rows = await session.fetch(
        LIST_READ_TURNS_SQL, conversation.user.id, conversation.id, read_set.last_seq, read_set.started_at
    )
    return list(map(decode_turn, rows))


async def load_conversation_state(
    session: Session, conversation: ConversationRef, read_at: datetime | None
) -> Row | None:
    """Return `tier`, `agent`, `was_revised` and `last_seen_seq`, or None if the conversation is not live."""
    return await session.fetchrow(GET_CONVERSATION_STATE_SQL, conversation.user.id, conversation.id, read_at)


async def get_tier(session: Session, conversation: ConversationRef) -> Tier | None:
    tier: Tier | None = await session.fetchval(GET_TIER_SQL, conversation.user.id, conversation.id)
    return tier


async def get_agent(session: Session, conversation: ConversationRef) -> str | None:
    agent: str | None = await session.fetchval(GET_AGENT_SQL, conversation.user.id, conversation.id)
    return agent


async def find_any_attempt(session: Session, conversation: ConversationRef, key: Idempotency) -> AttemptRecord | None:
    row = await session.fetchrow(FIND_ATTEMPT_SQL, conversation.user.id, conversation.id, key.key_hash)
    return AttemptRecord(**row) if row else None


async def find_attempt(session: Session, conversation: ConversationRef, key: Idempotency) -> AttemptRecord | None:
    """Return the record of `key`.

    Ignore a pending one with another `body_hash`: only a complete reply reserves a key.
    """
    attempt = await find_any_attempt(session, conversation, key)
    return None if attempt and attempt.is_pending and attempt.body_hash != key.body_hash else attempt


async def save_attempt(
    session: Session, conversation: ConversationRef, key: Idempotency, seq: int, *, pending_since: datetime | None
) -> None:
    """Save the record of `key`: complete at turn `seq` if `pending_since` is None, and otherwise pending."""
    await session.execute(
        SAVE_ATTEMPT_SQL,
        conversation.user.id,
        conversation.id,
        key.key_hash,
        key.body_hash,
        seq,
        pending_since is not None,
        pending_since,
        _REQUEST_HASH_RETENTION if key.is_request_hash else None,
    )


async def save_first_attempt(
    session: Session, conversation: ConversationRef, key: Idempotency, seq: int, *, read_at: datetime
) -> bool:
    """Save a pending record of an idempotency key. Return False, and change nothing, if the request already has one."""
    arguments = conversation.user.id, conversation.id, key.key_hash, key.body_hash, seq, True, read_at, None
    return bool(await session.fetchval(SAVE_FIRST_ATTEMPT_SQL, *arguments))


async def delete_attempt(session: Session, conversation: ConversationRef, key: Idempotency) -> None:
    await session.execute(DELETE_ATTEMPT_SQL, conversation.user.id, conversation.id, key.key_hash)


def _merge_previous_replies(rows: list[Row]) -> bytes | None:
    replies = [reply for row in rows if row["previous_replies"] for reply in decode_json(row["previous_replies"])]
    return encode_json(replies) if replies else None
