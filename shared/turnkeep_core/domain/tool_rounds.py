"""Matches the rounds of a tool loop to their calls. Turns of other requests can be stored between the two."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee

from msgspec.structs import replace

from turnkeep_core.domain.messages import INSTRUCTION_ROLES, StoredMessage, encode_messages
from turnkeep_core.domain.spans import DELETION_MARKER
from turnkeep_core.domain.turns import Turn, iter_user_message_indexes

_RESULT_ROLES = ("tool", "function")
# A result's call is searched for in this many earlier turns.
_MAX_CALL_DISTANCE = 250


class ToolLoop:
    """Finds the turns that continue the tool loop of `first_turn`, and are therefore erased with it.

    This is stricter than `select_tool_rounds`: a turn with a user message is never a round, and neither is a plain
    reply that follows no tool result.
    """

    def __init__(self, first_turn: Turn) -> None:
        self._first_turn = self._last_turn = first_turn
        self._is_adjacent = True  # no other turn has followed `_last_turn`
        self.unanswered_call_ids = _update_unanswered_calls(set(), first_turn.messages)

    def add_turn(self, turn: Turn) -> bool:
        """Return whether `turn` is a round. Pass the live turns after `first_turn` in order."""
        is_round = self._is_round(turn)
        if is_round:
            self._last_turn = turn
            self.unanswered_call_ids = _update_unanswered_calls(self.unanswered_call_ids, turn.messages)
        else:  # some providers reuse call ids
            self.unanswered_call_ids -= _collect_call_ids(turn.messages) | set(_list_result_ids(turn))
        self._is_adjacent = is_round
        return is_round

    def remove_loop_messages(self, turn: Turn) -> list[StoredMessage]:
        """Return the messages to keep of a turn that has a user message, or else all. Call this before `add_turn`.

        If the user message may be a framework's reminder, an empty result stays before it. The message therefore
        remains a part of the loop: it gives no memories, and the loop's next round is rejected.
        """
        user_index = next((index for index, message in enumerate(turn.messages) if message.role == "user"), None)
        if user_index is None:
            return turn.messages
        messages, call_ids = turn.messages[:user_index], self.unanswered_call_ids
        leading_round = [message for message in messages if message.role not in INSTRUCTION_ROLES]
        if leading_round and self._is_round(replace(turn, messages=leading_round)):
            results = [message for message in leading_round if message.role in _RESULT_ROLES]
            is_own_message = user_index in iter_user_message_indexes(turn.messages)
            messages = [] if is_own_message else list(map(_clear_result, results[:1]))
            call_ids = _update_unanswered_calls(call_ids, leading_round)
        else:
            call_ids = call_ids - _collect_call_ids(messages)
        for message in turn.messages[user_index:]:
            call_ids = call_ids - set(message.tool_call_ids)  # some providers reuse call ids
            if message.tool_call_id not in call_ids:
                messages.append(message)
        return messages

    def _is_round(self, turn: Turn) -> bool:
        if any(message.role == "user" for message in turn.messages) or _is_copy(turn, self._first_turn):
            return False
        if call_id := turn.messages[0].tool_call_id:
            return call_id in self.unanswered_call_ids
        last_message = self._last_turn.messages[-1]
        return self._is_adjacent and (
            last_message.role in _RESULT_ROLES
            or turn.messages[0].role in _RESULT_ROLES  # a deprecated `function` result has no call id
            or (last_message.role == "user" and bool(_collect_call_ids(turn.messages)))
        )


def select_tool_rounds(turn: Turn, later_turns: Iterable[Turn]) -> list[Turn]:
    """Return the leading `later_turns` that continue the reply of `turn`, and do not answer another turn's call."""
    call_ids, tool_rounds = _collect_call_ids(turn.messages), []
    for later_turn in later_turns:
        call_id = later_turn.messages[0].tool_call_id
        if later_turn.starts_exchange or (call_id and call_id not in call_ids):
            break
        call_ids |= _collect_call_ids(later_turn.messages)
        tool_rounds.append(later_turn)
    return tool_rounds


def find_detached_round_seq(call_turn: Turn, later_turns: Iterable[Turn]) -> int | None:
    """Return the seq of the first of `later_turns` that answers a call at the end of `call_turn`, if any."""
    call_ids = set(call_turn.messages[-1].tool_call_ids)
    for turn in later_turns:
        if turn.messages[0].tool_call_id in call_ids:
            return turn.seq
        call_ids -= _collect_call_ids(turn.messages)  # some providers reuse call ids
    return None


def has_unanswered_call(turns: Iterable[Turn], call_id: str | None) -> bool:
    """Whether `turns`, newest first, hold the call `call_id` and no result for it. Some providers reuse call ids."""
    for message in (message for turn in islice(turns, _MAX_CALL_DISTANCE) for message in reversed(turn.messages)):
        if call_id in message.tool_call_ids:
            return True
        if call_id == message.tool_call_id:
            break
    return False


def iter_loop_turns(newest_first: Iterable[Turn], call_id: str | None) -> Iterator[Turn]:
    """Yield the turn that has the call `call_id`, then the turn whose call that one answers, back to the question."""
    turns = iter(newest_first)
    while call_id and (read_turns := _read_through_call(turns, call_id)):
        yield (turn := read_turns[-1])
        call_id = None if turn.starts_exchange else turn.messages[0].tool_call_id


def iter_joined_turns(newest_first: Iterable[Turn], call_id: str | None = None) -> Iterator[Turn]:
    """Yield the turns newest first, but as if those of other requests had been stored before a loop that they split.

    `call_id` is the call whose result follows the newest turn.
    """
    turns = iter(newest_first)
    deferred_turns: list[Turn] = []
    is_in_loop = False
    while True:
        if call_id:
            turns, lookahead = tee(turns)
            interleaved_count = _count_interleaved_turns(lookahead, call_id)
            deferred_turns += islice(turns, interleaved_count or 0)
            is_in_loop = interleaved_count is not None
        turn = next(turns, None) if is_in_loop or not deferred_turns else None
        if turn:
            yield turn
            call_id, is_in_loop = turn.messages[0].tool_call_id, not turn.starts_exchange
        elif deferred_turns:
            turns, deferred_turns, call_id = chain(deferred_turns, turns), [], None
        else:
            return


def _count_interleaved_turns(newest_first: Iterator[Turn], call_id: str) -> int | None:
    """Count the turns before the one with the call `call_id`, or with a parallel call's result. None if it has none."""
    if not (turns := _read_through_call(newest_first, call_id)):
        return None
    call_ids = _collect_call_ids(turns[-1].messages)
    result_indexes = (index for index, turn in enumerate(turns) if turn.messages[0].tool_call_id in call_ids)
    return next(result_indexes, len(turns) - 1)


def _read_through_call(newest_first: Iterator[Turn], call_id: str) -> list[Turn]:
    """Return the turns up to and including the one that has the call `call_id`, or an empty list if none has it."""
    turns = []
    for turn in islice(newest_first, _MAX_CALL_DISTANCE):
        turns.append(turn)
        if call_id in _collect_call_ids(turn.messages):
            return turns
    return []


def _collect_call_ids(messages: list[StoredMessage]) -> set[str]:
    return {call_id for message in messages for call_id in message.tool_call_ids}


def _list_result_ids(turn: Turn) -> list[str]:
    return [message.tool_call_id for message in turn.messages if message.tool_call_id]


def _update_unanswered_calls(call_ids: set[str], messages: list[StoredMessage]) -> set[str]:
    for message in messages:
        call_ids = (call_ids - {message.tool_call_id}) | set(message.tool_call_ids)
    return call_ids


def _clear_result(result: StoredMessage) -> StoredMessage:
    identifier = "tool_call_id" if result.role == "tool" else "name"
    message = {"role": result.role, identifier: result.to_dict().get(identifier), "content": DELETION_MARKER}
    return encode_messages([message])[0]


def _is_copy(turn: Turn, original: Turn) -> bool:
    """The Agents SDK session pops an item by appending a shorter copy of a turn, and then erasing the original."""

    def describe_start(candidate: Turn) -> tuple[object, ...]:
        first_message = candidate.messages[0]
        call_ids = (call_id for message in candidate.messages for call_id in message.tool_call_ids)
        return candidate.created_at, first_message.role, first_message.tool_call_id or next(call_ids, None)

    return describe_start(turn) == describe_start(original)
