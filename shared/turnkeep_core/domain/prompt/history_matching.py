"""Aligns a request's messages with the stored turns, to find the new messages and the turns that the request omits.

Clients resend all, some or none of the history, and rarely verbatim: they drop tool rounds and reasoning, change
whitespace, and prepend few-shot examples. Messages are therefore compared by fingerprint, one exchange at a time,
from newest to oldest.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice, takewhile
from typing import Literal, NamedTuple

from msgspec.structs import replace

from turnkeep_core.domain.messages import (
    INSTRUCTION_ROLES,
    RESPONSE_ID_FIELD,
    ChatMessage,
    extract_attachments,
    extract_text,
)
from turnkeep_core.domain.prompt.normalization import NormalizationOptions
from turnkeep_core.domain.prompt.provider_fields import restore_required_fields
from turnkeep_core.domain.read_set import ReadSet
from turnkeep_core.domain.reasoning import strip_reasoning
from turnkeep_core.domain.response_items import restore_reasoning_items
from turnkeep_core.domain.turns import Turn

HistoryMode = Literal["auto", "client", "server"]

# A shorter reply, such as "Yes." or a classification label, can equal another reply by coincidence.
_MIN_DISTINCTIVE_CHARACTERS = 40


@dataclass(frozen=True, slots=True)
class RequestMessages:
    """A request's messages, partitioned into three consecutive lists."""

    instructions: list[ChatMessage]
    earlier: list[ChatMessage]  # resent history or few-shot examples
    new: list[ChatMessage]

    # For the Responses API.
    is_item_format: bool = False  # the messages carry their items, and the prompt is converted back to items
    history_holder: Literal["turnkeep", "provider"] | None = None  # who has the history that the request refers to
    omits_replies: bool = False  # `new` may start with resent questions and tool results
    previous_seq: int | None = None  # the turn of `previous_response_id`
    read_set: ReadSet | None = None  # of the read that resolved the request's item references

    @classmethod
    def from_messages(cls, messages: list[ChatMessage]) -> RequestMessages:
        start = len(list(takewhile(_is_instruction, messages)))
        # Trailing assistant messages are a prefill, not earlier replies.
        prefill_count = len(list(takewhile(lambda message: message["role"] == "assistant", reversed(messages))))
        reply_indexes = (
            index for index in reversed(range(len(messages) - prefill_count)) if messages[index]["role"] == "assistant"
        )
        end = next(reply_indexes, start - 1) + 1
        return cls(messages[:start], messages[start:end], messages[end:])

    @property
    def continues_tool_loop(self) -> bool:
        return bool(self.new) and self.new[0]["role"] in ("tool", "function")

    @property
    def answered_call_id(self) -> str | None:
        return self.new[0].get("tool_call_id") if self.continues_tool_loop else None

    def resolve_history_mode(self, requested_mode: HistoryMode) -> HistoryMode:
        if self.history_holder == "provider":
            return "client"
        return "auto" if self.history_holder and requested_mode == "client" else requested_mode


@dataclass(frozen=True, slots=True)
class HistoryMatch:
    """The prompt consists of these fields in order, followed by the new messages."""

    examples: list[ChatMessage]
    missing_turns: list[Turn]  # the last turn is truncated if the resent history starts inside it
    resent_messages: list[ChatMessage]


def match_history(request: RequestMessages, turns: list[Turn], mode: HistoryMode = "auto") -> HistoryMatch:
    earlier = request.earlier
    if mode == "client":
        return HistoryMatch(examples=[], missing_turns=[], resent_messages=earlier)
    if not earlier:
        return HistoryMatch(examples=[], missing_turns=turns, resent_messages=[])
    request_exchanges = _iter_exchanges_reversed(earlier)
    if mode == "server":
        # Even a client that keeps no history resends the current tool loop.
        request_exchanges = islice(request_exchanges, 1 if request.continues_tool_loop else 0)
    stored_exchanges = list(_iter_exchanges_reversed(_flatten_turns(turns)))[::-1]
    if (history_start := _find_history_start(request_exchanges, stored_exchanges)) is not None:
        split_index, turns = history_start.request_index, _truncate_turns(turns, history_start.stored_index)
    elif request.continues_tool_loop:
        # The window must not be inserted between a tool call and its results.
        split_index = next(_iter_exchanges_reversed(earlier)).start_index
    else:
        split_index = len(earlier)
    return HistoryMatch(examples=earlier[:split_index], missing_turns=turns, resent_messages=earlier[split_index:])


def find_regenerated_seq(request: RequestMessages, turns: list[Turn], mode: HistoryMode = "auto") -> int | None:
    """Return the seq of the turn that `request` regenerates, or continues, if any."""
    if not turns or not request.new:
        return None
    newest_turn = turns[-1]
    is_incomplete = newest_turn.interrupted or request.new[-1]["role"] == "assistant"
    if is_incomplete and is_same_input(_flatten_turns([newest_turn]), request.new[: len(newest_turn.messages)]):
        return newest_turn.seq  # The request continues this turn and contains all of its messages.
    if request.previous_seq is None and (not request.earlier or mode == "server"):
        return None

    # A reply that spans several tool rounds is regenerated from the user message.
    exchange_start_turn = next((turn for turn in reversed(turns) if turn.starts_exchange), newest_turn)
    candidate = newest_turn if request.continues_tool_loop else exchange_start_turn
    if not is_same_input(extract_input_messages(candidate), request.new):
        return None
    if request.previous_seq is not None:
        return candidate.seq if candidate.seq > request.previous_seq else None
    stored_messages = _flatten_turns(turns)
    candidate_index = sum(len(turn.messages) for turn in turns if turn.seq < candidate.seq)
    regeneration_score = _count_common_suffix(request.earlier, stored_messages[:candidate_index])
    new_turn_score = _count_common_suffix(request.earlier, stored_messages)
    return candidate.seq if regeneration_score > new_turn_score else None


def is_finished_response(turn: Turn) -> bool:
    """Whether `turn` ends with a response that a client's next `previous_response_id` is expected to name.

    A client has no id for a turn from another API, and does not continue from an interrupted or abandoned run.
    """
    last_message = turn.messages[-1]
    return not (turn.interrupted or last_message.tool_call_ids) and RESPONSE_ID_FIELD in last_message.to_dict()


def is_same_input(stored_messages: Sequence[ChatMessage], request_messages: Sequence[ChatMessage]) -> bool:
    request_description = describe_input(filterfalse(_is_instruction, request_messages))
    stored_description = describe_input(filterfalse(_is_instruction, stored_messages))
    return bool(request_description) and stored_description == request_description


def restore_provider_fields(
    resent_messages: list[ChatMessage], turns: list[Turn], options: NormalizationOptions
) -> list[ChatMessage]:
    """Copy the provider fields that `options` select from the replies in `turns` to the matching `resent_messages`.

    Frameworks drop these fields, and some providers reject a request without them.
    """
    stored_messages = _flatten_turns(turns)
    indexes_by_key = defaultdict(list)
    for index, message in enumerate(stored_messages):
        if message["role"] == "assistant":
            indexes_by_key[_compute_reply_key(message)].append(index)
    restored_messages = []
    for message in reversed(resent_messages):
        if message["role"] == "assistant" and (indexes := indexes_by_key.get(_compute_reply_key(message))):
            index = indexes.pop()
            stored_reply, follows_result = (
                stored_messages[index],
                index > 0 and stored_messages[index - 1]["role"] == "tool",
            )
            if options.keeps_items:
                message = restore_reasoning_items(message, stored_reply)
            else:
                message = restore_required_fields(
                    message, stored_reply, options.reasoning, follows_result=follows_result
                )
        restored_messages.append(message)
    return restored_messages[::-1]


class _MessageFingerprint(NamedTuple):
    """The properties of a message that a round trip through a framework preserves."""

    role: str
    text: str
    tool_call_ids: tuple[str, ...]

    @property
    def is_distinctive(self) -> bool:
        return len(self.text) >= _MIN_DISTINCTIVE_CHARACTERS


class _Exchange(NamedTuple):
    """A user message and the messages after it, up to the next user message."""

    start_index: int
    fingerprints: list[_MessageFingerprint]

    @property
    def user_message(self) -> _MessageFingerprint | None:
        """None if the resent history or the window starts in the middle of the exchange."""
        return self.fingerprints[0] if self.fingerprints[0].role == "user" else None

    def is_fuzzy_match(self, stored_exchange: _Exchange) -> bool:
        # Some clients edit replies before resending them. Others add retrieved documents to a user message, and
        # resend it without them.
        reply = self.fingerprints[-1]
        has_same_reply = reply in stored_exchange.fingerprints
        user_message, stored_user_message = self.user_message, stored_exchange.user_message
        if user_message is None or stored_user_message is None:
            return has_same_reply
        is_substring = bool(user_message.text) and user_message.text in stored_user_message.text
        return user_message == stored_user_message or (has_same_reply and (is_substring or reply.is_distinctive))


class _HistoryStart(NamedTuple):
    """The index of the first resent message, in `RequestMessages.earlier` and in the stored messages."""

    request_index: int
    stored_index: int


def _find_history_start(
    request_exchanges: Iterator[_Exchange], stored_exchanges: list[_Exchange]
) -> _HistoryStart | None:
    """`request_exchanges` is ordered newest first, and `stored_exchanges` oldest first."""
    exchange_indexes: defaultdict[tuple[_MessageFingerprint, _MessageFingerprint], list[int]] = defaultdict(list)
    for index, exchange in enumerate(stored_exchanges):
        exchange_indexes[exchange.fingerprints[0], exchange.fingerprints[-1]].append(index)

    oldest_match: _Exchange | None = None
    cursor = len(stored_exchanges)  # Every stored exchange from this index on has been matched or skipped.
    is_aligned = True
    for exchange in request_exchanges:
        if cursor == 0:
            break
        candidate_indexes = exchange_indexes[exchange.fingerprints[0], exchange.fingerprints[-1]]
        while candidate_indexes and candidate_indexes[-1] >= cursor:
            candidate_indexes.pop()
        # The first match must include the newest request exchange or the newest stored exchange. Any other is
        # a few-shot example that equals a stored exchange by coincidence.
        if candidate_indexes and (oldest_match or is_aligned or candidate_indexes[-1] == len(stored_exchanges) - 1):
            oldest_match, cursor, is_aligned = exchange, candidate_indexes[-1], True
        elif is_aligned and exchange.is_fuzzy_match(stored_exchanges[cursor - 1]):
            oldest_match, cursor = exchange, cursor - 1
        else:
            is_aligned = False
    if oldest_match is None:
        return None
    start_index, fingerprints = stored_exchanges[cursor]
    first_fingerprint = oldest_match.fingerprints[0]
    offset = fingerprints.index(first_fingerprint) if first_fingerprint in fingerprints else 0
    return _HistoryStart(request_index=oldest_match.start_index, stored_index=start_index + offset)


def _count_common_suffix(request_messages: list[ChatMessage], stored_messages: list[ChatMessage]) -> int:
    """Return the number of trailing messages with equal fingerprints, or 0 if the last exchanges do not match."""
    if not request_messages or not stored_messages:
        return 0
    last_exchange = next(_iter_exchanges_reversed(request_messages))
    if not last_exchange.is_fuzzy_match(next(_iter_exchanges_reversed(stored_messages))):
        return 0
    pairs = zip(reversed(request_messages), reversed(stored_messages), strict=False)
    return len(list(takewhile(lambda pair: _compute_fingerprint(pair[0]) == _compute_fingerprint(pair[1]), pairs)))


def _iter_exchanges_reversed(messages: list[ChatMessage]) -> Iterator[_Exchange]:
    """Yield exchanges lazily, newest first, so that resent messages older than the window are not fingerprinted."""
    end = len(messages)
    for start in reversed(range(end)):
        if start == 0 or messages[start]["role"] == "user":
            yield _Exchange(start, _compute_fingerprints(messages[start:end]))
            end = start


def describe_input(messages: Iterable[ChatMessage]) -> list[object]:
    """The same text from another speaker, or with another attachment, is a different input."""
    return [
        (_compute_fingerprint(message), message["role"] == "user" and message.get("name"), extract_attachments(message))
        for message in messages
    ]


def _compute_fingerprints(messages: Iterable[ChatMessage]) -> list[_MessageFingerprint]:
    return list(map(_compute_fingerprint, messages))


def _compute_fingerprint(message: ChatMessage) -> _MessageFingerprint:
    role, text = message["role"], extract_text(message)
    call_ids = [message["tool_call_id"]] if role == "tool" else [call["id"] for call in message.get("tool_calls") or ()]
    words = (strip_reasoning(text) if role == "assistant" else text).split()
    return _MessageFingerprint(role, " ".join(words), tuple(call_ids))


def _compute_reply_key(reply: ChatMessage) -> tuple[str, ...] | str:
    """Tool call ids alone identify a reply, because some frameworks drop the text that accompanies a call."""
    fingerprint = _compute_fingerprint(reply)
    return fingerprint.tool_call_ids or fingerprint.text


def _is_instruction(message: ChatMessage) -> bool:
    return message["role"] in INSTRUCTION_ROLES


def _flatten_turns(turns: list[Turn]) -> list[ChatMessage]:
    return [message.to_dict() for turn in turns for message in turn.messages]


def extract_input_messages(turn: Turn) -> list[ChatMessage]:
    messages_before_reply = takewhile(lambda message: message.role != "assistant", turn.messages)
    return [message.to_dict() for message in messages_before_reply if message.role not in INSTRUCTION_ROLES]


def _truncate_turns(turns: list[Turn], message_count: int) -> list[Turn]:
    """Return `turns` truncated to the first `message_count` messages."""
    truncated_turns = []
    for turn in turns:
        if message_count <= 0:
            break
        is_complete = message_count >= len(turn.messages)
        truncated_turns.append(turn if is_complete else replace(turn, messages=turn.messages[:message_count]))
        message_count -= len(turn.messages)
    return truncated_turns
