"""Divides a LangChain agent's messages into three consecutive parts.

1. Messages of previous runs, which a checkpointer or a parent graph has kept. They may have been erased, or belong to
   another user, so the window replaces them.
2. Prior messages: few-shot examples or history that the caller sent with this run. They are sent, but not stored.
3. The turn, which is sent and stored.
"""

from collections.abc import Container, Iterable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, AnyMessage, BaseMessage

# A `response_metadata` key of each reply. Unlike the agent's private state, it is kept in a parent graph's state.
_REPLY_MARKER = "turnkeep"
_EXAMPLE_NAMES = ("example_user", "example_assistant")


class RunBoundaries(NamedTuple):
    """The ids of three messages: the last of the previous runs, the last before the turn, and the last input."""

    previous_run_end_id: str | None
    before_turn_id: str | None
    input_id: str | None


def mark_replies(messages: Iterable[BaseMessage], marker: object = True) -> None:
    for message in messages:
        if isinstance(message, AIMessage):
            message.response_metadata[_REPLY_MARKER] = marker


def get_marker(message: AnyMessage) -> Any:
    return message.response_metadata.get(_REPLY_MARKER)


def list_input_messages(turn: Sequence[AnyMessage]) -> list[AnyMessage]:
    return list(takewhile(lambda message: message.type == "human", turn))


def list_last_questions(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Return the last run of consecutive user messages, newest first."""
    messages = _remove_system_messages(messages)
    return list_input_messages(messages[: _find_last_index(messages, "human") + 1][::-1])


def list_results_before_questions(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """If `messages` end with tool results and then user messages, return those results."""
    messages = _remove_system_messages(messages)
    questions = list_input_messages(messages[::-1])
    preceding_messages = messages[: -len(questions)] if questions else []
    return list(takewhile(lambda message: message.type == "tool", preceding_messages[::-1]))[::-1]


def find_run_boundaries(
    messages: Sequence[AnyMessage],
    *,
    previous_run_end_id: str | None,
    failed_input_id: str | None,
    has_previous_runs: bool,
    has_parent_state: bool,
    earlier_message_ids: Container[str | None] | None,
) -> RunBoundaries | None:
    """Return None if `messages` have no input after that of a failed run, which this run therefore continues."""
    messages = _remove_system_messages(messages)
    ids = [message.id for message in messages]
    responses_end = _find_last_index(messages, "ai", "tool") + 1

    if failed_input_id in ids:
        previous_run_end_index = turn_start = max(ids.index(failed_input_id) + 1, responses_end)
        if previous_run_end_index == len(messages):
            return None
    elif has_parent_state or (has_previous_runs and previous_run_end_id not in ids):
        previous_run_end_index = turn_start = _find_turn_start(messages, earlier_message_ids)
        if any(map(_is_marked_reply, messages[turn_start:])):
            previous_run_end_index = turn_start = responses_end
    else:
        previous_run_end_index = ids.index(previous_run_end_id) + 1 if has_previous_runs else 0
        turn_start = max(previous_run_end_index, responses_end)
        while (
            has_previous_runs
            and previous_run_end_index < turn_start
            and messages[previous_run_end_index].type != "human"
        ):
            previous_run_end_index += 1  # a later hook appended this message to the previous run

    preceding_ids = [None, *ids]
    return RunBoundaries(preceding_ids[previous_run_end_index], preceding_ids[turn_start], preceding_ids[-1])


def split_messages(
    messages: Sequence[AnyMessage], previous_run_end_id: str | None, before_turn_id: str | None
) -> tuple[list[AnyMessage], list[AnyMessage]]:
    """Return the prior messages and the turn. Another middleware may have removed a boundary message."""
    messages = _remove_system_messages(messages)
    if before_turn_id is None:
        return [], messages
    ids = [message.id for message in messages]
    turn_start = ids.index(before_turn_id) + 1 if before_turn_id in ids else max(_find_last_index(messages, "human"), 0)
    if previous_run_end_id is None:
        return messages[:turn_start], messages[turn_start:]

    previous_run_end_index = ids.index(previous_run_end_id) + 1 if previous_run_end_id in ids else turn_start
    prior_messages = messages[previous_run_end_index:turn_start] or _list_examples(messages[:previous_run_end_index])
    return prior_messages, messages[turn_start:]


def split_graph_messages(
    messages: Sequence[AnyMessage], earlier_message_ids: Container[str | None] | None, *, is_checkpointed: bool
) -> tuple[list[AnyMessage], list[AnyMessage]]:
    """Return the prior messages and the turn of a graph that records no `RunBoundaries`."""
    messages = _remove_system_messages(messages)
    if earlier_message_ids is not None and not any(message.id in earlier_message_ids for message in messages):
        earlier_message_ids = None  # the node has created all messages, for example from a template
    turn_start = _find_turn_start(messages, earlier_message_ids)
    return _list_examples(messages[:turn_start]) if is_checkpointed else messages[:turn_start], messages[turn_start:]


def repeats_last_exchange(messages: Sequence[AnyMessage], turn: Sequence[AnyMessage], window: list[AnyMessage]) -> bool:
    """Whether `messages`, which end with `turn`, repeat `window` up to and including its last question.

    If they could also be the whole of `window` and a new question, as when "go on" is sent twice, the result is False.
    """
    question_index = _find_last_index(window, "human")
    questions = list_input_messages(turn)
    if question_index < 0 or _build_keys(questions) != _build_keys(window[question_index : question_index + 1]):
        return False
    history = _build_keys(_remove_system_messages(messages)[: -len(turn)])
    return _has_common_suffix(history, _build_keys(window[:question_index])) and not _has_common_suffix(
        history, _build_keys(window)
    )


def merge_history(prior_messages: list[AnyMessage], window: list[AnyMessage]) -> list[AnyMessage]:
    """Combine `prior_messages` and `window` without duplicates.

    `prior_messages` is resent history if its suffix matches the end of `window`, or of a prefix of `window` when a
    reply is regenerated. Otherwise it is a list of few-shot examples. Messages of earlier runs are sent only if
    `window` confirms that they are still stored.
    """
    unstored_messages = prior_messages[: _find_first_marked_exchange(prior_messages)]
    sent_keys, stored_keys = (
        [(message.type, message.text.split()) for message in messages] for messages in (prior_messages, window)
    )
    for end in range(len(stored_keys), 0, -1):
        overlap = min(len(sent_keys), end)
        start = len(sent_keys) - overlap
        if sent_keys[start:] == stored_keys[end - overlap : end]:
            return unstored_messages[:start] + window[: end - overlap] + prior_messages[start:]
    return unstored_messages + window


def _find_turn_start(messages: Sequence[AnyMessage], earlier_message_ids: Container[str | None] | None) -> int:
    """Return the index of the first user message that arrived together with the last one.

    If none of `messages` has one of `earlier_message_ids`, the caller may have changed the ids, so only the last user
    message is certain to be new.
    """
    question_index = max(_find_last_index(messages, "human"), 0)
    preceding_messages = messages[:question_index]
    start = _find_last_index(preceding_messages, "ai", "tool") + 1
    if earlier_message_ids is None:
        return start
    earlier_ends = (index + 1 for index, message in enumerate(preceding_messages) if message.id in earlier_message_ids)
    return max(start, max(earlier_ends, default=question_index))


def _list_examples(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Remove duplicates, because every run may have added the same examples to the checkpoint."""
    examples = {(message.name, message.text): message for message in messages if message.name in _EXAMPLE_NAMES}
    return list(examples.values())


def _build_keys(messages: Sequence[AnyMessage]) -> list[object]:
    """Omit tool rounds and whitespace, which callers do not resend exactly."""
    return [
        (message.type, message.text.split())
        for message in messages
        if message.type == "human" or (isinstance(message, AIMessage) and not message.tool_calls)
    ]


def _has_common_suffix(left: list[object], right: list[object]) -> bool:
    """Whether the shorter list is a non-empty suffix of the longer one."""
    overlap = min(len(left), len(right))
    return overlap > 0 and left[-overlap:] == right[-overlap:]


def _find_first_marked_exchange(messages: Sequence[AnyMessage]) -> int:
    """Return the index of the first user message that a marked reply answers, or `len(messages)`."""
    index = next((index for index, message in enumerate(messages) if _is_marked_reply(message)), None)
    if index is None:
        return len(messages)
    return _find_last_index(messages[:index], "ai", "tool") + 1


def _find_last_index(messages: Sequence[AnyMessage], *types: str) -> int:
    return max((index for index, message in enumerate(messages) if message.type in types), default=-1)


def _remove_system_messages(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    return [message for message in messages if message.type != "system"]


def _is_marked_reply(message: AnyMessage) -> bool:
    return _REPLY_MARKER in message.response_metadata
