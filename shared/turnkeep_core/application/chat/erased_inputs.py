"""Keeps a request that has several inputs from storing again those of an erased turn."""

from dataclasses import replace

from turnkeep_core.application.chat.options import ChatOptions
from turnkeep_core.application.container import Services
from turnkeep_core.application.memory_reader import MemorySnapshot
from turnkeep_core.domain.erased_inputs import compute_checksum
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import ChatMessage
from turnkeep_core.domain.prompt.history_matching import RequestMessages
from turnkeep_core.domain.prompt.resent_inputs import count_inputs_before_turn, find_last_input_start
from turnkeep_core.domain.turns import Turn
from turnkeep_core.repositories import turn_attempts
from turnkeep_core.repositories.erased_inputs import list_erased_inputs


async def omit_erased_inputs(
    services: Services, conversation: ConversationRef, request: RequestMessages, options: ChatOptions
) -> RequestMessages:
    """Move the inputs up to the last erased one from `new` to `earlier`, whose messages are sent but not stored.

    Tool results among them are dropped, because their calls are erased. The last input is always new data.
    """
    messages = request.new
    if not find_last_input_start(messages) or (request.continues_tool_loop and not request.omits_replies):
        return request
    history_count, first_seq = await _count_possible_history(services, conversation, messages, options)
    if not history_count:
        return request
    erasures = await list_erased_inputs(services.database, conversation, first_seq)
    checksums = [compute_checksum(conversation.id, message) for message in messages[:history_count]] if erasures else []
    erased_count = max((erased_inputs.count_resent(checksums) for erased_inputs in erasures), default=0)
    questions = [message for message in messages[:erased_count] if message["role"] != "tool"]
    return replace(request, earlier=request.earlier + questions, new=messages[erased_count:])


async def _count_possible_history(
    services: Services, conversation: ConversationRef, messages: list[ChatMessage], options: ChatOptions
) -> tuple[int, int]:
    """Return how many leading `messages` may be those of earlier turns, and the lowest seq of such a turn."""
    if options.turn_external_id and (
        seq := await turn_attempts.find_seq_by_external_id(services.database, conversation, options.turn_external_id)
    ):
        turn = await turn_attempts.find_turn(services.database, conversation, seq, as_of=None)
        if turn and messages[-1]["role"] != "tool":  # every round of a tool loop may have the same turn id
            return count_inputs_before_turn(messages, turn), 1

    def read_newest_turn(snapshot: MemorySnapshot) -> tuple[Turn | None, list[tuple[int, int]]]:
        return next(snapshot.recent_turns.iter_turns(), None), snapshot.recent_turns.header.erased_seqs

    newest_turn, erased_seqs = await services.memory.read_snapshot(conversation, read_newest_turn)
    if newest_turn is None:
        return find_last_input_start(messages), 1
    if erased_seqs and erased_seqs[-1][0] > newest_turn.seq:
        return find_last_input_start(messages), newest_turn.seq + 1
    return count_inputs_before_turn(messages, newest_turn), 1
