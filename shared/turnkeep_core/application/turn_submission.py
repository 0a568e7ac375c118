"""Validates a turn that a caller submits, and appends it."""

import asyncio
from datetime import datetime
from typing import Any

import msgspec

from turnkeep.models import Tier
from turnkeep_core.application.container import Services
from turnkeep_core.common import json_codec
from turnkeep_core.domain.identifiers import ConversationRef, validate_agent, validate_identifier
from turnkeep_core.domain.new_turn import Idempotency, NewTurn, encode_metadata
from turnkeep_core.domain.read_set import decode_read_token
from turnkeep_core.repositories.tool_calls import save_tool_calls

# Larger turns are tokenized in a thread, so that they do not block the event loop.
_MAX_INLINE_CHARACTERS = 200_000

_encode_canonical_json = msgspec.json.Encoder(order="sorted").encode


class TurnSubmission(msgspec.Struct, omit_defaults=True):
    """Stored idempotency hashes cover this struct's JSON, so a new field needs a default, which is omitted."""

    messages: list[Any]
    id: str | None
    created_at: datetime | None
    tier: Tier | None
    metadata: dict[str, Any] | None
    agent: str | None = None
    interrupted: bool = False


async def submit_turn(
    services: Services,
    conversation: ConversationRef,
    submission: TurnSubmission,
    idempotency_key: bytes | None,
    read_token: str | None,
    timezone: str | None,
) -> int:
    """Write `submission` as one turn, and return its seq once it is committed. 0 means a discarded interrupted turn."""
    if _estimate_characters(submission.messages) > _MAX_INLINE_CHARACTERS:
        turn = await asyncio.to_thread(build_turn, conversation, submission, idempotency_key)
    else:
        turn = build_turn(conversation, submission, idempotency_key)
    turn.created_at = submission.created_at or conversation.user.tenant.settings.get_local_time(timezone)
    if read_token is not None:
        turn.read_set = decode_read_token(read_token, conversation)
        turn.target_seq = turn.read_set.target_seq
    seq, _ = await services.writer.write_turn(turn)
    if seq:
        await save_tool_calls(services.database, conversation, turn.messages, seq)
    return seq or 0


def build_turn(conversation: ConversationRef, submission: TurnSubmission, idempotency_key: bytes | None) -> NewTurn:
    turn = NewTurn.from_messages(
        conversation,
        submission.messages,
        tier=submission.tier,
        metadata=encode_metadata(submission.metadata),
        interrupted=submission.interrupted,
    )
    if submission.id is not None:
        turn.external_id = validate_identifier(submission.id, "id")
    turn.agent = validate_agent(submission.agent)
    if idempotency_key is not None:
        turn.idempotency = Idempotency.from_request(conversation, idempotency_key, _encode_canonical_json(submission))
    return turn


def _estimate_characters(messages: list[Any]) -> int:
    """Estimate the size of unvalidated `messages`. Only those with more than a role and a text are JSON-encoded."""
    character_count = 0
    for message in messages:
        content = message.get("content") if isinstance(message, dict) else None
        if not isinstance(content, str) or len(message) > 2:
            content = json_codec.encode_json(message)
        character_count += len(content)
    return character_count
