"""Validates records before they are staged, so that none is rejected after part of the file has been written."""

from typing import Any

from turnkeep import limits
from turnkeep.errors import BadRequest
from turnkeep_core.domain.export_format import (
    ConversationLine,
    CoreFactLine,
    FactLine,
    MemoryLine,
    StatementLine,
    SummaryLine,
    TurnLine,
    UserLine,
)
from turnkeep_core.domain.identifiers import validate_agent, validate_identifier
from turnkeep_core.domain.messages import validate_messages
from turnkeep_core.domain.new_turn import encode_metadata
from turnkeep_core.domain.spans import Offsets


def validate_line(line: UserLine) -> None:
    if isinstance(line, TurnLine | ConversationLine | StatementLine):
        validate_agent(line.agent)
    match line:
        case TurnLine():
            _validate_message_list(line.messages, "messages")
            for index, reply in enumerate(line.previous_replies):
                _validate_message_list(reply, f"previous_replies[{index}]")
            encode_metadata(line.metadata)
            _validate_offsets(line.deleted_spans, "deleted_spans")
            _validate_offsets(line.forget_spans, "forget_spans")
            if line.id is not None:
                validate_identifier(line.id, "id")
        case ConversationLine():
            encode_metadata(line.metadata)
            if (progress := line.progress) and max(progress.summarised, progress.summary_due) > progress.last_seq:
                raise BadRequest(
                    f"progress.summarised ({progress.summarised}) and progress.summary_due ({progress.summary_due}) "
                    f"must not exceed progress.last_seq ({progress.last_seq})."
                )
        case SummaryLine():
            for first_seq, last_seq in line.sources:
                if not first_seq <= last_seq <= line.through:
                    raise BadRequest(
                        f"sources: range [{first_seq}, {last_seq}] must be ascending and must not exceed "
                        f"through ({line.through})."
                    )
        case FactLine():
            validate_identifier(line.key, "key")
            if line.conversation is None:
                raise BadRequest("conversation and seq are required. A fact without a source has the type core_fact.")
            _validate_source(line)
        case MemoryLine():
            if line.text.isspace():
                raise BadRequest("text must not be blank.")
            if line.conversation is None and len(line.text) > limits.MAX_MEMORY_LENGTH:
                raise BadRequest(
                    f"text must have at most {limits.MAX_MEMORY_LENGTH} characters, not {len(line.text):,}."
                )
            _validate_source(line)
        case CoreFactLine():
            validate_identifier(line.key, "key")


def _validate_source(line: StatementLine) -> None:
    if (line.conversation is None) != (line.seq is None):
        raise BadRequest("conversation and seq must both be present, or both be omitted.")
    if line.seq is None and (line.quote or line.quote_spans or line.context_spans or line.source_expired):
        raise BadRequest("quote, quote_spans, context_spans and source_expired require conversation and seq.")
    _validate_offsets(line.quote_spans, "quote_spans")
    _validate_offsets(line.context_spans, "context_spans")


def _validate_offsets(offsets: Offsets, param: str) -> None:
    for start, end in offsets:
        if start >= end:
            raise BadRequest(f"{param}: the start of [{start}, {end}] must be less than its end.")


def _validate_message_list(messages: list[Any], param: str) -> None:
    if not 1 <= len(messages) <= limits.MAX_MESSAGES_PER_TURN:
        raise BadRequest(f"{param} must contain 1 to {limits.MAX_MESSAGES_PER_TURN:,} messages, not {len(messages):,}.")
    validate_messages(messages, param)
