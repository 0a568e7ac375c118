"""Arranges normalized turns into a message sequence that every provider accepts.

It starts with a user message, its roles alternate, and every tool call has a result. A tool round is a tool call with
its results. It is included or omitted atomically, even if it spans several turns.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from turnkeep_core.domain.messages import StoredMessage, encode_messages, remove_items
from turnkeep_core.domain.prompt.normalization import (
    NormalizationOptions,
    has_items,
    is_plain_text,
    normalize_messages,
)
from turnkeep_core.domain.turns import Turn

type MessageGroup = list[StoredMessage]  # a tool round, or any other single message
type SendableTurn = tuple[int, list[StoredMessage]]  # a turn's seq, and its messages that a provider accepts

# Turns are separated by a placeholder instead of being merged, so that a new turn never changes an earlier message.
USER_PLACEHOLDER, ASSISTANT_PLACEHOLDER = encode_messages(
    [{"role": "user", "content": "(no message)"}, {"role": "assistant", "content": "(no reply)"}]
)


class WindowBuilder:
    """Builds a window from its newest turn to its oldest, with a placeholder wherever a role is missing."""

    __slots__ = ("_next_role", "_opening_tokens", "_reversed_messages", "token_count")

    def __init__(self, next_role: str | None) -> None:
        """`next_role` is the role of the message after the window, if there is one."""
        self.token_count = 0
        self._next_role = next_role
        self._opening_tokens = 0  # the part of `token_count` for a placeholder before the oldest message
        self._reversed_messages: list[StoredMessage] = []

    def prepend_uncounted(self, messages: list[StoredMessage]) -> None:
        self._reversed_messages += reversed(messages)
        self._next_role = messages[0].role

    def prepend_turn(self, messages: list[StoredMessage], max_tokens: int) -> int:
        """Prepend `messages` and return 0, or return the amount by which `token_count` would exceed `max_tokens`."""
        reversed_messages, next_role = [], self._next_role
        token_count = self.token_count - self._opening_tokens
        for message in reversed(messages):
            role = message.role
            if (role == next_role or role == "tool") and (placeholder := _select_placeholder(message, next_role)):
                reversed_messages.append(placeholder)
                token_count += placeholder.token_count
            reversed_messages.append(message)
            token_count += message.token_count
            next_role = role
        opening_tokens = 0 if next_role == "user" else USER_PLACEHOLDER.token_count
        if (token_count := token_count + opening_tokens) > max_tokens:
            return token_count - max_tokens
        self._reversed_messages += reversed_messages
        self.token_count, self._opening_tokens, self._next_role = token_count, opening_tokens, next_role
        return 0

    def build_messages(self) -> list[StoredMessage]:
        messages = self._reversed_messages[::-1]
        return [USER_PLACEHOLDER, *messages] if messages and messages[0].role != "user" else messages


def select_last_messages(newest_first: Iterable[Turn], max_count: int) -> list[StoredMessage]:
    """Return at most `max_count` of the newest messages, oldest first, without leading tool results."""
    messages: list[StoredMessage] = []
    for turn in newest_first if max_count else ():
        messages += turn.messages[::-1]
        if len(messages) >= max_count:
            del messages[max_count:]
            break
    while messages and messages[-1].role in ("tool", "function"):
        messages.pop()
    return messages[::-1]


def iter_sendable_turns(
    newest_first: Iterable[Turn],
    options: NormalizationOptions,
    *,
    max_attachment_tokens: int,
    input_result_ids: Sequence[str],
    is_exchange_open: bool,
) -> Iterator[SendableTurn]:
    """Yield normalized turns, newest first. A tool round is assigned to the turn that completes it.

    Results without a call and calls without a result are omitted. `input_result_ids` are the ids of the tool calls
    whose results follow the newest turn. `is_exchange_open` means that the model has yet to answer the newest user
    message, so the attachments of that exchange are not limited.
    """
    unmatched_results: list[StoredMessage] = []
    # Messages by seq, newest first. It has several keys while a tool round spans turns.
    pending_messages: dict[int, list[StoredMessage]] = {}
    round_end_seq = 0
    for turn in newest_first:
        attachment_limit = None if is_exchange_open else max_attachment_tokens
        is_exchange_open = is_exchange_open and not turn.starts_exchange
        if not unmatched_results and is_plain_text(turn.messages):
            input_result_ids = ()
            yield turn.seq, turn.messages
            continue
        for message in reversed(normalize_messages(turn.messages, options, attachment_limit)):
            if message.role == "tool":
                round_end_seq = round_end_seq or turn.seq
                unmatched_results.append(message)
                continue
            if not message.tool_call_ids:
                pending_messages.setdefault(turn.seq, []).append(message)
            elif group := _build_tool_round(message, unmatched_results[::-1], input_result_ids):
                pending_messages.setdefault(round_end_seq or turn.seq, []).extend(reversed(group))
            unmatched_results, round_end_seq, input_result_ids = [], 0, ()
        for seq in [seq for seq in pending_messages if seq != round_end_seq]:
            yield seq, pending_messages.pop(seq)[::-1]
    for seq, messages in pending_messages.items():
        yield seq, messages[::-1]


def group_messages(messages: list[StoredMessage]) -> list[MessageGroup]:
    groups: list[MessageGroup] = []
    for message in messages:
        if message.role == "tool":
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups


def sum_tokens(messages: list[StoredMessage]) -> int:
    return sum([message.token_count for message in messages])


def estimate_window_tokens(messages: list[StoredMessage], *, tolerance: int) -> int:
    """Return what a turn costs in the window, with a placeholder, but without attachments and unsent reasoning.

    A turn of at most `tolerance` tokens is counted as stored, which avoids parsing it.
    """
    if sum_tokens(messages) > tolerance and not is_plain_text(messages):
        messages = normalize_messages(messages, NormalizationOptions(), 0)
    return sum_tokens(messages) + ASSISTANT_PLACEHOLDER.token_count


def _select_placeholder(message: StoredMessage, next_role: str | None) -> StoredMessage | None:
    match message.role, next_role:
        case "user" | "tool", "user":
            return ASSISTANT_PLACEHOLDER
        case "assistant", "assistant" if not has_items(message):  # the items of one response must stay adjacent
            return USER_PLACEHOLDER
    return None


def _build_tool_round(
    call_message: StoredMessage, results: list[StoredMessage], input_result_ids: Sequence[str]
) -> MessageGroup:
    """Pair the calls of `call_message` with their results, and remove the calls that have none."""
    call_ids = call_message.tool_call_ids
    results = [result for result in results if result.tool_call_id in call_ids]
    result_ids = [result.tool_call_id for result in results] + [id for id in input_result_ids if id in call_ids]
    if all(call_ids) and len(call_ids) == len(result_ids) == len(set(result_ids)):
        return [call_message, *results]

    # Some providers give parallel calls the same id, or an empty one. Those are paired by position and renamed.
    results_by_id: defaultdict[str | None, list[StoredMessage]] = defaultdict(list)
    for result in results:
        results_by_id[result.tool_call_id].append(result)
    message = remove_items(call_message.to_dict())
    calls, results = [], []
    for index, call in reversed(list(enumerate(message.pop("tool_calls")))):
        if call["id"] in input_result_ids:
            calls.append(call)
        elif matching_results := results_by_id[call["id"]]:
            result = matching_results.pop()
            if not call["id"] or call_ids.count(call["id"]) > 1:
                call = call | {"id": f"{call['id'] or 'call'}_{index}"}
                (result,) = encode_messages([remove_items(result.to_dict()) | {"tool_call_id": call["id"]}])
            calls.append(call)
            results.append(result)
    if calls:
        return [*encode_messages([message | {"tool_calls": calls[::-1]}]), *reversed(results)]
    return normalize_messages(encode_messages([message]), NormalizationOptions(reasoning="none"), 0)
