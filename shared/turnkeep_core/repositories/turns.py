"""Writing turns and decoding stored ones. A turn, its seq and its outbox event commit together."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone
from typing import Literal, NamedTuple

import msgspec

from turnkeep.models import Tier
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.messages import StoredMessage
from turnkeep_core.domain.new_turn import NewTurn
from turnkeep_core.domain.prompt.shares import compute_summary_threshold
from turnkeep_core.domain.prompt.window import estimate_window_tokens
from turnkeep_core.domain.turns import Turn, starts_exchange
from turnkeep_core.domain.write_rules import Revision
from turnkeep_core.postgres.database import Row, Session

TURN_COLUMNS = "seq, created_at, utc_offset, interrupted, messages"

APPEND_TURNS_SQL = "SELECT * FROM turnkeep.append_turns($1, $2, $3, $4)"
REVISE_TURN_SQL = "SELECT turnkeep.revise_turn($1, $2, $3, $4)"

decode_messages = msgspec.json.Decoder(list[StoredMessage]).decode


class NewTurnRow(NamedTuple):
    """The composite type `turnkeep.new_turn`. A test checks that the fields match."""

    tenant_id: int
    user_id: bytes
    user_external_id: str
    conversation_id: bytes
    conversation_external_id: str
    messages: bytes
    created_at: datetime
    utc_offset: int
    interrupted: bool
    external_id: str | None
    metadata: bytes | None
    tier: Tier | None
    counts_as_exchange: bool
    continues_tool_loop: bool
    is_urgent: bool
    is_imported: bool
    skips_models: bool
    seq: int | None
    previous_replies: bytes | None
    key_hash: bytes | None
    body_hash: bytes | None
    request_hash: bytes | None
    read_at: datetime | None
    attempted_at: datetime | None
    temporary_ttl_seconds: int
    standard_ttl_seconds: int | None
    summary_every: int
    idle_seconds: float
    token_count: int
    summary_threshold_tokens: int
    agent: str | None
    model_call: bytes | None
    trace_context: bytes | None


class AppendOutcome(NamedTuple):
    """A result row of `turnkeep.append_turns`, which documents the outcomes."""

    outcome: Literal["stored", "repeated", "key_conflict", "tier_conflict", "agent_conflict", "needs_review", "busy"]
    seq: int
    old_version: int | None
    new_version: int


async def append_turns(
    session: Session, turns: list[NewTurn], *, idle_seconds: float, wait_for_lock: bool, is_reviewed: bool = False
) -> list[AppendOutcome]:
    """Return one outcome for each turn, in the order of `turns`."""
    # Every batch locks its users in order of id, so two batches cannot deadlock. The sort is stable.
    lock_order = sorted(range(len(turns)), key=lambda index: turns[index].conversation.user.id)
    rows = await session.fetch(
        APPEND_TURNS_SQL,
        turns[0].conversation.user.id,
        [_build_row(turns[index], idle_seconds) for index in lock_order],
        wait_for_lock,
        is_reviewed,
    )
    rows_by_index = dict(zip(lock_order, rows, strict=True))
    return [AppendOutcome(*rows_by_index[index]) for index in range(len(turns))]


async def revise_turn(session: Session, turn: NewTurn, revision: Revision) -> None:
    """The caller holds the user's lock, and has checked that the turn `revision.seq` is live."""
    revised_turn = replace(turn, messages=revision.messages, previous_replies=revision.previous_replies)
    await session.execute(
        REVISE_TURN_SQL,
        _build_row(revised_turn, idle_seconds=0),
        revision.seq,
        revision.last_merged_seq,
        revision.has_new_user_message,
    )


def decode_turn(row: Row) -> Turn:
    """Build a turn from a row that has `TURN_COLUMNS`."""
    created_at = row["created_at"]
    if utc_offset := row["utc_offset"]:
        created_at = created_at.astimezone(timezone(timedelta(seconds=utc_offset)))
    return Turn(row["seq"], created_at, row["interrupted"], decode_messages(row["messages"]))


def _build_row(turn: NewTurn, idle_seconds: float) -> NewTurnRow:
    conversation, user = turn.conversation, turn.conversation.user
    settings = user.tenant.settings
    summary_threshold = compute_summary_threshold(settings.context_tokens)
    utc_offset = turn.created_at.utcoffset()
    key_hash, body_hash = turn.idempotency or (None, None)
    return NewTurnRow(
        tenant_id=user.tenant.id,
        user_id=user.id,
        user_external_id=user.external_id,
        conversation_id=conversation.id,
        conversation_external_id=conversation.external_id,
        messages=encode_json(turn.messages),
        created_at=turn.created_at,
        utc_offset=int(utc_offset.total_seconds()) if utc_offset else 0,
        interrupted=turn.interrupted,
        external_id=turn.external_id,
        metadata=turn.metadata,
        tier=turn.tier,
        counts_as_exchange=starts_exchange(turn.messages) and not turn.is_edit,
        continues_tool_loop=turn.continues_tool_loop,
        is_urgent=turn.is_urgent,
        is_imported=turn.is_imported,
        skips_models=turn.skips_models,
        seq=turn.seq,
        previous_replies=turn.previous_replies,
        key_hash=key_hash,
        body_hash=body_hash,
        request_hash=turn.request_hash,
        read_at=turn.read_set.logical_clock if turn.read_set else None,
        attempted_at=turn.read_set.started_at if turn.read_set else None,
        temporary_ttl_seconds=settings.temporary_ttl_seconds,
        standard_ttl_seconds=settings.standard_ttl_seconds,
        summary_every=settings.summary_every,
        idle_seconds=idle_seconds,
        token_count=estimate_window_tokens(turn.messages, tolerance=summary_threshold // settings.summary_every),
        summary_threshold_tokens=summary_threshold,
        agent=turn.agent,
        model_call=encode_json(turn.model_call) if turn.model_call else None,
        trace_context=turn.trace_context,
    )
