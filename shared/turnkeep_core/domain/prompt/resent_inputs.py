"""Recognizes the inputs that a request resends without their replies, and that therefore look like new messages.

The AI SDK resends its whole history in that way with `conversation`. Any client can resend an unanswered question.
"""

from dataclasses import replace

from turnkeep_core.domain.messages import ChatMessage
from turnkeep_core.domain.prompt.history_matching import (
    RequestMessages,
    describe_input,
    extract_input_messages,
    is_same_input,
)
from turnkeep_core.domain.prompt.recent_turns import RecentTurns
from turnkeep_core.domain.tool_rounds import iter_joined_turns
from turnkeep_core.domain.turns import Turn

_INPUT_ROLES = ("user", "tool")


def remove_resent_inputs(request: RequestMessages, recent_turns: RecentTurns) -> RequestMessages:
    """Remove from `request.new` the questions and tool results up to the newest stored one."""
    request, messages = replace(request, omits_replies=True), request.new
    turns = _select_turns(recent_turns, messages[-1].get("tool_call_id"))
    resent_count = _count_resent_inputs(messages, turns)
    if not resent_count and (index := _find_regenerable_index(turns, messages)) is not None:
        # A history that ends before the newest exchange regenerates or edits that exchange.
        resent_count = _count_resent_inputs(messages, turns[:index])
        is_newest = all(turn.seq < turns[index].seq for turn in turns[:index])
        if resent_count and is_newest and is_same_input(extract_input_messages(turns[index]), messages[resent_count:]):
            return replace(request, new=messages[resent_count:], previous_seq=turns[index].seq - 1)
    return replace(request, new=messages[resent_count:])


def find_last_input_start(messages: list[ChatMessage]) -> int:
    """Return the index of the trailing tool results, or else of the last user message."""
    if messages and messages[-1]["role"] == "tool":
        return max((index + 1 for index, message in enumerate(messages) if message["role"] != "tool"), default=0)
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)


def count_inputs_before_turn(messages: list[ChatMessage], turn: Turn) -> int:
    """Return the index at which `messages` first repeat the input of `turn`, or 0 if they do not."""
    descriptions, stored_descriptions = describe_input(messages), describe_input(extract_input_messages(turn))
    input_count = len(stored_descriptions)
    return next(
        (index for index in range(len(messages)) if descriptions[index : index + input_count] == stored_descriptions), 0
    )


def _select_turns(recent_turns: RecentTurns, call_id: str | None) -> list[Turn]:
    """Return, oldest first, the newest exchange and the turns before it, back to the first that has an input."""
    turns, has_exchange = [], False
    for turn in iter_joined_turns(recent_turns.iter_turns(), call_id):
        turns.append(turn)
        if has_exchange and _list_inputs([turn]):
            break
        has_exchange = has_exchange or turn.starts_exchange
    return turns[::-1]


def _count_resent_inputs(messages: list[ChatMessage], turns: list[Turn]) -> int:
    """Return the length of the longest proper prefix of `messages` that ends with the last input of `turns`.

    Earlier inputs are not compared, because the client may have erased ones, and lacks those of a sub-agent.
    """
    last_input, descriptions = describe_input(_list_inputs(turns)[-1:]), describe_input(messages[:-1])
    return max((index + 1 for index, description in enumerate(descriptions) if [description] == last_input), default=0)


def _find_regenerable_index(turns: list[Turn], messages: list[ChatMessage]) -> int | None:
    """A tool result repeats the newest turn, and a question the newest turn that starts an exchange."""
    is_tool_round = messages[-1]["role"] == "tool"
    return next((index for index in reversed(range(len(turns))) if is_tool_round or turns[index].starts_exchange), None)


def _list_inputs(turns: list[Turn]) -> list[ChatMessage]:
    return [message.to_dict() for turn in turns for message in turn.messages if message.role in _INPUT_ROLES]
