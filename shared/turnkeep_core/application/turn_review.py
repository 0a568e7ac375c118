"""Commits a turn that may replace another or race with an erasure, by applying `write_rules` under the user's lock."""

from dataclasses import replace
from typing import NamedTuple

from turnkeep_core.domain.new_turn import NewTurn
from turnkeep_core.domain.tool_rounds import has_unanswered_call
from turnkeep_core.domain.write_conflicts import IdempotencyKeyReusedError, TierConflictError, check_agent
from turnkeep_core.domain.write_rules import (
    AttemptRecord,
    TargetTurn,
    WritePlan,
    WriteState,
    plan_write,
    select_recorded_seq,
)
from turnkeep_core.postgres.database import Database, Session
from turnkeep_core.repositories import turn_attempts
from turnkeep_core.repositories.concurrent_erasures import list_concurrent_erasures
from turnkeep_core.repositories.turn_erasures import open_turn_erasure
from turnkeep_core.repositories.turns import append_turns, revise_turn


class WriteResult(NamedTuple):
    seq: int | None  # None if an interrupted regeneration left the stored reply in place
    is_repeated: bool = False  # an earlier request with the same idempotency key stored the turn


async def review_and_commit(database: Database, turn: NewTurn, idle_seconds: float) -> WriteResult:
    async with database.open_transaction() as session:
        await turn_attempts.lock_user(session, turn.conversation.user)
        attempt = (
            await turn_attempts.find_attempt(session, turn.conversation, turn.attempt_key) if turn.attempt_key else None
        )
        if turn.idempotency and attempt and not attempt.is_pending:
            if attempt.body_hash != turn.idempotency.body_hash:
                raise IdempotencyKeyReusedError
            return WriteResult(attempt.seq, is_repeated=True)

        plan = plan_write(turn, await _load_write_state(session, turn, attempt))
        seq = await _apply_plan(session, turn, plan, idle_seconds)
        await _record_attempt(session, turn, attempt, plan, seq)
    if plan.error:
        raise plan.error
    return WriteResult(seq)


async def _load_write_state(session: Session, turn: NewTurn, attempt: AttemptRecord | None) -> WriteState:
    conversation = turn.conversation
    read_at = turn.read_set.logical_clock if turn.read_set else None
    state = await turn_attempts.load_conversation_state(session, conversation, read_at)
    if state and state["tier"] == "standard" and turn.tier == "temporary":
        raise TierConflictError
    if state:
        check_agent(turn.agent, state["agent"])
    last_seen_seq = last_erasable_seq = state["last_seen_seq"] if state else 0
    if attempt and attempt.is_pending and (turn.is_retry or turn.idempotency):
        first_state = await turn_attempts.load_conversation_state(session, conversation, attempt.read_at)
        last_erasable_seq = first_state["last_seen_seq"] if first_state else 0
    was_revised = bool(state and state["was_revised"])
    erasures = []
    if read_at:
        erasures = await list_concurrent_erasures(session, conversation, read_at, turn.agent, turn.read_set)
    return WriteState(
        erasures=erasures,
        attempt=attempt,
        target=await _load_target(session, turn, attempt),
        last_seen_seq=last_seen_seq,
        last_erasable_seq=last_erasable_seq,
        was_revised=was_revised,
        is_tool_call_replaced=was_revised and await _is_tool_call_missing(session, turn),
    )


async def _is_tool_call_missing(session: Session, turn: NewTurn) -> bool:
    if turn.read_set is None or not turn.continues_tool_loop:
        return False
    read_turns = await turn_attempts.list_read_turns(session, turn.conversation, turn.read_set)
    return not has_unanswered_call(read_turns, turn.messages[0].tool_call_id)


async def _load_target(session: Session, turn: NewTurn, attempt: AttemptRecord | None) -> TargetTurn | None:
    conversation = turn.conversation
    if turn.external_id and (
        seq := await turn_attempts.find_seq_by_external_id(session, conversation, turn.external_id)
    ):
        return await turn_attempts.load_target_turn(session, conversation, seq, None)
    if turn.target_seq and turn.read_set:
        return await turn_attempts.load_target_turn(session, conversation, turn.target_seq, turn.read_set.logical_clock)
    if attempt and attempt.seq:
        return await turn_attempts.load_target_turn(session, conversation, attempt.seq, None)
    return None


async def _apply_plan(session: Session, turn: NewTurn, plan: WritePlan, idle_seconds: float) -> int | None:
    """Return the seq of the turn that was written, if any."""
    if plan.erased_seqs:
        await open_turn_erasure(session, turn.conversation, *plan.erased_seqs, "replaced")
    if plan.revision:
        await revise_turn(session, turn, plan.revision)
        return plan.revision.seq
    if plan.appended_turn:
        appended_turn = replace(plan.appended_turn, idempotency=None)  # `_record_attempt` stores the key
        (outcome,) = await append_turns(
            session, [appended_turn], idle_seconds=idle_seconds, wait_for_lock=True, is_reviewed=True
        )
        return outcome.seq
    return None


async def _record_attempt(
    session: Session, turn: NewTurn, attempt: AttemptRecord | None, plan: WritePlan, seq: int | None
) -> None:
    """Save or delete the `AttemptRecord` under `turn.attempt_key`, which other attempts of the request look up."""
    if (key := turn.attempt_key) is None:
        return
    if seq and not turn.interrupted and not plan.error:
        if turn.idempotency or turn.is_retry:
            await turn_attempts.save_attempt(session, turn.conversation, key, seq, pending_since=None)
        elif attempt:
            await turn_attempts.delete_attempt(session, turn.conversation, key)
    elif turn.request_hash and turn.read_set and (seq or attempt is None):
        is_later_attempt = attempt is not None and attempt.is_pending and (turn.idempotency or turn.is_retry)
        pending_since = attempt.read_at if attempt and is_later_attempt else turn.read_set.logical_clock
        seq = seq or select_recorded_seq(turn.target_seq, is_retry=turn.is_retry, has_turn_id=bool(turn.external_id))
        await turn_attempts.save_attempt(session, turn.conversation, key, seq, pending_since=pending_since)
