"""Selects the newest turns that fit a token limit."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, tee

import msgspec

from turnkeep_core.domain.messages import INSTRUCTION_ROLES, ChatMessage, StoredMessage
from turnkeep_core.domain.prompt import shares
from turnkeep_core.domain.prompt.normalization import NormalizationOptions, remove_attachments
from turnkeep_core.domain.prompt.recent_turns import RecentTurns
from turnkeep_core.domain.prompt.truncation import truncate_turn
from turnkeep_core.domain.prompt.window import (
    MessageGroup,
    SendableTurn,
    WindowBuilder,
    group_messages,
    iter_sendable_turns,
    sum_tokens,
)
from turnkeep_core.domain.tool_rounds import iter_joined_turns
from turnkeep_core.domain.turns import Turn

_MAX_TOOL_LOOP_TURNS = 50
# The window extends by at most this many messages beyond the overlap, to reach the start of an exchange.
MAX_OVERLAP_EXTENSION = 100


class Window(msgspec.Struct, frozen=True, gc=False):
    messages: list[StoredMessage]
    token_count: int
    start_seq: int  # of its oldest turn
    is_complete: bool  # whether it reaches the summary's overlap, or the start of the conversation
    is_newest_turn_truncated: bool


class WindowCandidates:
    """The turns that the window contains if the budget allows it. Each is normalized on demand, and only once."""

    __slots__ = ("_answered_call", "_newest_turn", "_next_role", "_older_turns", "_older_turns_share", "_start_seq")

    def __init__(
        self,
        recent_turns: RecentTurns,
        turns: Iterable[Turn] | None,
        input_messages: Sequence[ChatMessage],
        options: NormalizationOptions,
        *,
        budget: int,
        overlap: int,
    ) -> None:
        result_ids = _list_leading_result_ids(input_messages)
        stored_turns = recent_turns.iter_turns()
        last_turn = next(stored_turns, None)
        if turns is None:
            turns = iter_joined_turns(chain([last_turn], stored_turns), *result_ids[:1]) if last_turn else ()
        self._start_seq = last_turn.seq + 1 if last_turn else recent_turns.header.first_seq
        self._next_role = _find_first_role(input_messages)
        self._older_turns_share = shares.compute_share(budget, shares.OLDER_TURNS_SHARE)
        # The input's tool results are invalid without their call, so the call is exempt from the budget.
        self._answered_call: MessageGroup = []

        is_unanswered = self._next_role is None and last_turn is not None and last_turn.messages[-1].role != "assistant"
        candidates = iter_sendable_turns(
            turns,
            options,
            max_attachment_tokens=budget // 2,
            input_result_ids=result_ids,
            is_exchange_open=is_unanswered or bool(result_ids),
        )
        if result_ids and (candidate := next(candidates, None)):
            seq, messages = candidate
            last_group = group_messages(messages)[-1]
            if not set(last_group[0].tool_call_ids).isdisjoint(result_ids):
                self._answered_call, self._start_seq, messages = last_group, seq, messages[: -len(last_group)]
            candidates = chain([(seq, messages)], candidates) if messages else candidates
        if summary := recent_turns.header.summary:
            candidates = _limit_summary_overlap(candidates, summary.through, overlap, self._next_role)
        self._newest_turn = _merge_tool_loop(candidates) if result_ids else next(candidates, None)
        self._older_turns = candidates

    def select_window(self, max_tokens: int) -> Window:
        builder = WindowBuilder(self._next_role)
        if self._answered_call:
            builder.prepend_uncounted(self._answered_call)
        start_seq, is_complete, is_truncated = self._start_seq, True, False
        if self._newest_turn:
            seq, messages = self._newest_turn
            max_newest_tokens = max_tokens - self._older_turns_share
            if builder.prepend_turn(messages, max_newest_tokens):
                max_newest_tokens = max_tokens - self._measure_older_turns(messages[0].role)
                if is_truncated := bool(builder.prepend_turn(messages, max_newest_tokens)):
                    is_complete = _prepend_truncated(builder, remove_attachments(messages), max_newest_tokens)
            if is_complete:
                start_seq, is_complete = self._prepend_older_turns(builder, seq, max_tokens)
        return Window(builder.build_messages(), builder.token_count, start_seq, is_complete, is_truncated)

    def _measure_older_turns(self, next_role: str) -> int:
        """Return the number of tokens that the older turns use of their share."""
        builder, max_tokens = WindowBuilder(next_role), self._older_turns_share
        for _, messages in self._iter_older_turns():
            if builder.prepend_turn(messages, max_tokens) and builder.prepend_turn(
                remove_attachments(messages), max_tokens
            ):
                break
        return builder.token_count

    def _prepend_older_turns(self, builder: WindowBuilder, start_seq: int, max_tokens: int) -> tuple[int, bool]:
        """Return the window's new `start_seq`, and whether all turns fit."""
        for seq, messages in self._iter_older_turns():
            if builder.prepend_turn(messages, max_tokens) and builder.prepend_turn(
                messages := remove_attachments(messages), max_tokens
            ):
                # A turn larger than the entire window, such as a pasted document, is truncated instead of omitted.
                # Otherwise it would be missing from the prompt as soon as another turn follows it.
                should_truncate = sum_tokens(messages) > max_tokens > 2 * builder.token_count
                is_included = should_truncate and _prepend_truncated(builder, messages, max_tokens)
                return seq if is_included else start_seq, False
            start_seq = seq
        return start_seq, True

    def _iter_older_turns(self) -> Iterator[SendableTurn]:
        self._older_turns, older_turns = tee(self._older_turns)
        return older_turns


def _find_first_role(messages: Sequence[ChatMessage]) -> str | None:
    for message in messages:
        if (role := message["role"]) not in INSTRUCTION_ROLES:
            return str(role)
    return None


def _prepend_truncated(window: WindowBuilder, messages: list[StoredMessage], max_tokens: int) -> bool:
    """Return False if no part of `messages` fits."""
    turn_budget = max_tokens - window.token_count
    while turn_budget > 0 and (truncated_messages := truncate_turn(messages, turn_budget)):
        # The cost of the placeholders depends on which messages remain.
        if not (excess_tokens := window.prepend_turn(truncated_messages, max_tokens)):
            return True
        turn_budget = sum_tokens(truncated_messages) - excess_tokens
    return False


def _list_leading_result_ids(messages: Sequence[ChatMessage]) -> list[str]:
    call_ids = []
    for message in messages:
        if message["role"] != "tool":
            break
        call_ids.append(message["tool_call_id"])
    return call_ids


def _merge_tool_loop(newest_first: Iterator[SendableTurn]) -> SendableTurn | None:
    """Merge the turns of an unfinished tool loop, so that a large tool result cannot evict the user's request."""
    merged_turn = None
    for seq, messages in islice(newest_first, _MAX_TOOL_LOOP_TURNS):
        merged_turn = seq, messages + (merged_turn[1] if merged_turn else [])
        if any(message.role == "user" for message in messages):
            break
    return merged_turn


def _limit_summary_overlap(
    newest_first: Iterator[SendableTurn], summarized_seq: int, overlap: int, next_role: str | None
) -> Iterator[SendableTurn]:
    """Stop at the first user message that is at least `overlap` messages into the turns up to `summarized_seq`."""
    for seq, messages in newest_first:
        if seq <= summarized_seq:
            if overlap <= (0 if next_role in ("user", None) else -MAX_OVERLAP_EXTENSION):
                return
            start_index = max(len(messages) - max(overlap, 1), 0)
            while start_index and messages[start_index].role != "user":
                start_index -= 1
            overlap -= len(messages)
            messages = messages[start_index:]
        next_role = messages[0].role
        yield seq, messages
