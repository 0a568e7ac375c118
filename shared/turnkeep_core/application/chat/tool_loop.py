"""Links a request that has tool results to the stored turns that made the calls.

A client can take days to run a tool, and may resend the question and the calls with each round. Each stored call
therefore leaves a record, by which a later round detects that its turn has been erased or regenerated.
"""

from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from turnkeep_core.application.container import Services
from turnkeep_core.application.memory_reader import MemorySnapshot
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import ChatMessage, encode_messages, extract_text
from turnkeep_core.domain.prompt.history_matching import RequestMessages
from turnkeep_core.domain.prompt.recent_turns import InsufficientTurnsError
from turnkeep_core.domain.tool_rounds import has_unanswered_call, iter_loop_turns
from turnkeep_core.domain.turns import Turn, starts_exchange
from turnkeep_core.domain.write_conflicts import ErasedSinceReadError, TurnOvertakenError
from turnkeep_core.repositories import tool_calls


class ToolRound(NamedTuple):
    request: RequestMessages
    checked_at: datetime | None = None  # the user's logical clock when the records of the calls were read


async def resolve_tool_round(services: Services, conversation: ConversationRef, request: RequestMessages) -> ToolRound:
    """Raise a `Conflict` if an earlier round of the tool loop in `request` has been erased or regenerated.

    If the client made the calls itself, no earlier round is stored. The request then has the whole loop in `new`.
    """
    loop_start_index = _find_loop_start(request.earlier)
    loop_messages = request.earlier[loop_start_index:]
    call_ids = [call["id"] for message in loop_messages for call in message.get("tool_calls") or ()]
    result_ids = [message["tool_call_id"] for message in request.new if message["role"] == "tool"]
    try:
        checked_at = await _check_call_records(services, conversation, call_ids or result_ids)
    except ErasedSinceReadError:
        if not starts_exchange(encode_messages(request.new)):
            raise
        return ToolRound(_omit_results(request, call_ids))

    def read_stored_loop(snapshot: MemorySnapshot) -> tuple[list[Turn], bool]:
        iter_turns, call_id = snapshot.recent_turns.iter_turns, request.answered_call_id
        try:
            return list(iter_loop_turns(iter_turns(), call_id)), has_unanswered_call(iter_turns(), call_id)
        except InsufficientTurnsError:
            if checked_at:
                raise
            return [], False  # a call without a record is rarely stored, so older turns are not loaded for it

    loop_turns, is_unanswered = await services.memory.read_snapshot(conversation, read_stored_loop)
    # An erasure keeps the rounds from the first one that has a user message. The oldest of them then has no call.
    if loop_turns and not loop_turns[-1].starts_exchange and (call_id := loop_turns[-1].messages[0].tool_call_id):
        await _check_call_records(services, conversation, [call_id])

    has_question = bool(call_ids) and loop_messages[0]["role"] == "user"
    if not has_question or is_unanswered or (checked_at and _repeats_round(loop_messages[0], loop_turns)):
        return ToolRound(request, checked_at)
    return ToolRound(replace(request, earlier=request.earlier[:loop_start_index], new=loop_messages + request.new))


async def _check_call_records(
    services: Services, conversation: ConversationRef, call_ids: list[str]
) -> datetime | None:
    """Return the user's logical clock at the check, or None if none of `call_ids` has a record."""
    records = await tool_calls.list_call_records(services.database, conversation, call_ids)
    states = {record.state for record in records}
    if "replaced" in states:  # the regeneration has also removed the later rounds
        raise TurnOvertakenError
    if "erased" in states:
        raise ErasedSinceReadError
    return records[0].checked_at if records else None


def _omit_results(request: RequestMessages, call_ids: list[str]) -> RequestMessages:
    """Keep only the user's next question in `new`. A result is still sent if the request has its call in `call_ids`."""
    results = [message for message in request.new if message.get("tool_call_id") in call_ids]
    other_messages = [message for message in request.new if message["role"] != "tool"]
    return replace(request, earlier=request.earlier + results, new=other_messages)


def _repeats_round(question: ChatMessage, loop_turns: list[Turn]) -> bool:
    """Whether a request that has `question` and answers a call again belongs to `loop_turns`, which are newest first.

    Otherwise it reuses that call's id. Some clients resend a question without the documents that they added to it.
    """
    if loop_turns and not loop_turns[0].messages[-1].tool_call_ids:
        return False
    stored_texts = [
        extract_text(message.to_dict()) for turn in loop_turns for message in turn.messages if message.role == "user"
    ]
    return not stored_texts or any(extract_text(question).strip() in text for text in stored_texts)


def _find_loop_start(messages: list[ChatMessage]) -> int:
    """Return the index of the user message that started the last tool loop, or of the first message after a reply."""
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message["role"] == "assistant" and not message.get("tool_calls"):
            return index + 1
        if message["role"] == "user":
            return index
    return 0
