"""Selects the memory that fits a token budget, and inserts it into a prompt.

Each part has a share of the budget. What a part leaves unused goes first to the memory block, which therefore rarely
depends on the window's size, then to the newest turn, the older turns, and recall.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from turnkeep.models import Fact, Hit, Memory, RecalledSummary, Summary, TokenCounts
from turnkeep_core.domain.messages import ITEMS_FIELD, ChatMessage, StoredMessage
from turnkeep_core.domain.prompt import shares
from turnkeep_core.domain.prompt.memory_block import EMPTY_BLOCK, MemoryBlockCandidates
from turnkeep_core.domain.prompt.normalization import NormalizationOptions
from turnkeep_core.domain.prompt.recent_turns import RecentTurns
from turnkeep_core.domain.prompt.window_selection import WindowCandidates
from turnkeep_core.domain.turns import Turn
from turnkeep_core.domain.user_memory import UserMemory

_DEFAULT_OPTIONS = NormalizationOptions()


@dataclass(slots=True)
class PromptContext:
    budget: int
    tokens: int = 0
    token_counts: TokenCounts = EMPTY_BLOCK.token_counts  # the parts of `tokens`
    max_tokens_with_recall: int = 0  # the limit of `tokens`, which is at most `budget`
    memory_block: str = ""  # `facts`, `memories` and `summary`, rendered for the system message
    facts: list[Fact] = field(default_factory=list)
    memories: list[Memory] = field(default_factory=list)
    summary: Summary | None = None
    window: list[StoredMessage] = field(default_factory=list)
    window_start_seq: int = 1  # the seq of the oldest turn in `window`
    omitted_turns: int = 0  # in neither `summary` nor `window`
    skipped_turns: int = 0  # the part of `omitted_turns` that the summary job skipped, which no budget would include
    is_newest_turn_truncated: bool = False
    recall_block: str = ""  # the three lists below, rendered for the last user message
    recalled: list[Hit] = field(default_factory=list)
    recalled_memories: list[Memory] = field(default_factory=list)
    recalled_summaries: list[RecalledSummary] = field(default_factory=list)
    is_recall_omitted: bool = False

    @property
    def remaining_tokens(self) -> int:
        """The number of tokens that recall may still add."""
        return self.max_tokens_with_recall - self.tokens


def select_context(
    recent_turns: RecentTurns,
    user_memory: UserMemory,
    *,
    budget: int,
    overlap: int,
    recall_tokens: int = 0,
    input_messages: Sequence[ChatMessage] = (),
    turns: Iterable[Turn] | None = None,
    options: NormalizationOptions = _DEFAULT_OPTIONS,
) -> PromptContext:
    """Select the memory block and the window that fit in `budget` tokens, and reserve recall's share.

    `overlap` is the number of summarized messages to keep in the window. `recall_tokens` is 0 if recall is off.
    `input_messages` are the input messages after the window. If `turns` is given (newest first), the window is selected
    from it instead of from `recent_turns`.
    """
    if recall_tokens and find_last_user_index(input_messages) is None:
        recall_tokens = 0  # there is no query
    available_tokens = budget - shares.compute_recall_reserve(budget, recall_tokens)
    summary = recent_turns.header.summary
    window_candidates = WindowCandidates(recent_turns, turns, input_messages, options, budget=budget, overlap=overlap)
    block = EMPTY_BLOCK
    if user_memory.facts or user_memory.memories or summary:
        block_candidates = MemoryBlockCandidates(user_memory.facts, user_memory.memories, summary)
        reserved_window_tokens = shares.compute_share(budget, shares.WINDOW_SHARE)
        if block_candidates.token_count > available_tokens - reserved_window_tokens:
            reserved_window_tokens = window_candidates.select_window(reserved_window_tokens).token_count
        block = block_candidates.select_block(available_tokens - reserved_window_tokens)
    window = window_candidates.select_window(available_tokens - block.token_count)

    token_count = block.token_count + window.token_count
    context = PromptContext(
        budget=budget,
        tokens=token_count,
        token_counts=replace(block.token_counts, window=window.token_count),
        max_tokens_with_recall=min(token_count + recall_tokens, budget),
        memory_block=block.text,
        facts=list(block.facts),
        memories=list(block.memories),
        summary=block.summary,
        window=window.messages,
        window_start_seq=window.start_seq,
        is_newest_turn_truncated=window.is_newest_turn_truncated,
    )
    if block.summary:
        context.omitted_turns = context.skipped_turns = recent_turns.count_skipped_turns(window.start_seq)
    if not window.is_complete or summary is not block.summary:
        summarized_seq = block.summary.through if block.summary else 0
        context.omitted_turns += recent_turns.count_turns_between(summarized_seq, window.start_seq)
    return context


def build_system_message(system_message: ChatMessage | None, context: PromptContext) -> list[ChatMessage]:
    """Return a list of at most one message: `system_message` with the memory block appended."""
    if not context.memory_block:
        return [system_message] if system_message else []
    if system_message is None:
        return [{"role": "system", "content": context.memory_block}]
    return [extend_content(system_message, suffix="\n\n" + context.memory_block)]


def find_last_user_index(messages: Sequence[ChatMessage]) -> int | None:
    return next((index for index in reversed(range(len(messages))) if messages[index]["role"] == "user"), None)


def extend_content(message: ChatMessage, *, prefix: str = "", suffix: str = "") -> ChatMessage:
    """Extend a user or system message, and the Responses API item from which it was converted."""

    def extend_text(source: ChatMessage, text_type: str) -> ChatMessage:
        content = source["content"]
        if isinstance(content, str):
            return source | {"content": prefix + content + suffix}
        prefix_parts, suffix_parts = ([{"type": text_type, "text": text}] if text else [] for text in (prefix, suffix))
        return source | {"content": [*prefix_parts, *content, *suffix_parts]}

    extended_message = extend_text(message, "text")
    match message.get(ITEMS_FIELD):
        case [{"content": str() | list()} as item]:
            extended_message[ITEMS_FIELD] = [extend_text(item, "input_text")]
    return extended_message
