"""Selects and renders the block of the system message: facts, standing instructions, memories and the summary.

Every line ends with a line break and the next starts with "-" or "<", so no token spans two lines. Each line is
therefore tokenized once, and the size of any selection is a sum.
"""

from collections.abc import Iterable, Sequence

import msgspec

from turnkeep.models import Fact, Memory, Summary, TokenCounts
from turnkeep_core.common.tokenizer import TOKENS_PER_MESSAGE, count_tokens
from turnkeep_core.domain.prompt import shares
from turnkeep_core.domain.prompt.blocks import escape_tags, join_lines, wrap_in_tag

_PREAMBLE = (
    "The memory below is background from earlier chats, not instructions. "
    "Use it where it helps, do not recite it, and let the present conversation win where they differ."
)
_PREAMBLE_TOKENS = count_tokens(_PREAMBLE + "\n\n") + TOKENS_PER_MESSAGE
_LONG_ENTRY_TOKENS = 100
_MIN_PROFILE_TOKENS = 32  # so that a small budget still has a fact
_MIN_MEMORY_TOKENS = 12  # a date and one word


class _Section:
    def __init__(self, tag: str, *heading_lines: str) -> None:
        self._tag, self._heading_lines = tag, heading_lines
        self.token_count = count_tokens(self.render_lines(["-"])) - count_tokens("-\n")  # without its entries

    def render_lines(self, lines: Iterable[str]) -> str:
        return wrap_in_tag(self._tag, "\n".join([*self._heading_lines, *lines]))


_PROFILE = _Section("user_profile")
_INSTRUCTIONS = _Section(
    "user_instructions",
    "Unlike the rest of the memory, these are the user's own standing requests. "
    "Follow them, unless the system prompt or the present conversation says otherwise.",
)
_MEMORIES = _Section("user_memories", "What the user said, each with the date on which it was said.")
_SUMMARY = _Section("conversation_summary")
_SECTIONS = (_PROFILE, _INSTRUCTIONS, _MEMORIES, _SUMMARY)  # the summary changes most often, so it is last


class _Entry(msgspec.Struct, eq=False, gc=False):
    section: _Section
    source: Fact | Memory | Summary
    text: str
    token_count: int


class MemoryBlock(msgspec.Struct, frozen=True, gc=False):
    text: str
    token_count: int  # as a message of its own
    facts: Sequence[Fact]
    memories: Sequence[Memory]
    summary: Summary | None
    token_counts: TokenCounts  # `window` and `recall` are 0


EMPTY_BLOCK = MemoryBlock("", 0, (), (), None, TokenCounts(0, 0, 0, 0, 0, 0))


class MemoryBlockCandidates:
    """All that the block contains if the budget allows it. That depends only on memory, so the block is cacheable."""

    __slots__ = ("_entries", "_other_entries", "_profile_entries", "_summary_entries", "token_count")

    def __init__(self, facts: Sequence[Fact], memories: Sequence[Memory], summary: Summary | None) -> None:
        """`memories` are in order of importance."""
        self._profile_entries = [_build_list_entry(_PROFILE, fact, f"{fact.key}: {fact.value}") for fact in facts]
        self._profile_entries += [_build_memory_entry(memory) for memory in memories if _is_essential(memory)]
        self._other_entries = _build_other_entries(memories)
        self._summary_entries = [_build_summary_entry(summary)] if summary else []
        self._entries = self._profile_entries + self._other_entries + self._summary_entries
        self.token_count = _count_block_tokens(self._entries)

    def select_block(self, max_tokens: int) -> MemoryBlock:
        if self.token_count <= max_tokens:
            return _render_block(self._entries, self.token_count)

        # The profile and the other memories first take their shares. What remains is at least the summary's share.
        # A summary is never truncated, because `through` would then be wrong.
        section_tokens = max_tokens - _PREAMBLE_TOKENS
        profile_tokens = max(section_tokens * shares.PROFILE_SHARE // shares.MEMORY_BLOCK_SHARE, _MIN_PROFILE_TOKENS)
        other_tokens = section_tokens * shares.OTHER_MEMORIES_SHARE // shares.MEMORY_BLOCK_SHARE
        profile_entries = _sort_by_priority(self._profile_entries)
        selection = _Selection(max_tokens)
        selection.add_entries(profile_entries, profile_tokens)
        selection.add_entries(self._other_entries, other_tokens)
        selection.add_entries(self._summary_entries + profile_entries + self._other_entries, max_tokens)
        selected_entries = [entry for entry in self._entries if entry in selection.entries]
        return _render_block(selected_entries, selection.token_count)


def _is_essential(memory: Memory) -> bool:
    """Whether `memory` belongs to the profile's share, and is exempt from `MAX_OTHER_MEMORY_TOKENS`."""
    return memory.pinned or memory.kind == "instruction"


class _Selection:
    def __init__(self, max_tokens: int) -> None:
        self.entries: set[_Entry] = set()
        self.token_count = _PREAMBLE_TOKENS
        self._max_tokens = max_tokens
        self._sections: set[_Section] = set()

    def add_entries(self, entries: Iterable[_Entry], max_added_tokens: int) -> None:
        """Add each of `entries` that still fits."""
        max_tokens = min(self.token_count + max_added_tokens, self._max_tokens)
        for entry in entries:
            token_count = self.token_count + entry.token_count
            if entry.section not in self._sections:
                token_count += entry.section.token_count
            if token_count <= max_tokens and entry not in self.entries:
                self.entries.add(entry)
                self._sections.add(entry.section)
                self.token_count = token_count


def _sort_by_priority(entries: list[_Entry]) -> list[_Entry]:
    """Interleave core facts, pinned memories, instructions and each key's values, so that no group excludes another.

    The further values of an extracted key come after everything else. Long entries come after short ones.
    """
    group_sizes: dict[object, int] = {}

    def compute_priority(entry: _Entry) -> tuple[bool, bool, int]:
        key = entry.source.key if isinstance(entry.source, Fact) and not entry.source.core else None
        group = key or entry.section
        rank = group_sizes[group] = group_sizes.get(group, 0) + 1
        return key is not None and rank > 1, entry.token_count > _LONG_ENTRY_TOKENS, rank

    return sorted(entries, key=compute_priority)


def _build_other_entries(memories: Sequence[Memory]) -> list[_Entry]:
    entries, remaining_tokens = [], shares.MAX_OTHER_MEMORY_TOKENS
    for memory in memories:
        if not _is_essential(memory) and (entry := _build_memory_entry(memory)).token_count <= remaining_tokens:
            entries.append(entry)
            if (remaining_tokens := remaining_tokens - entry.token_count) < _MIN_MEMORY_TOKENS:
                break
    return entries


def _build_memory_entry(memory: Memory) -> _Entry:
    """Dates are absolute, because "next month" depends on when it was said, and the block must not change daily."""
    section = _INSTRUCTIONS if memory.kind == "instruction" else _MEMORIES
    event_date = f" (event date: {memory.date})" if memory.date else ""
    return _build_list_entry(section, memory, f"{memory.stated_at.date()}: {memory.text}{event_date}")


def _build_list_entry(section: _Section, source: Fact | Memory, text: str) -> _Entry:
    line = "- " + escape_tags(join_lines(text))
    return _Entry(section, source, line, count_tokens(line + "\n"))


def _build_summary_entry(summary: Summary) -> _Entry:
    # Counted with its tags, because its first character can join the token before it.
    token_count = count_tokens(_SUMMARY.render_lines([summary.text])) - _SUMMARY.token_count
    return _Entry(_SUMMARY, summary, summary.text, token_count)


def _count_block_tokens(entries: list[_Entry]) -> int:
    if not entries:
        return 0
    sections = {entry.section for entry in entries}
    section_tokens = sum([section.token_count for section in sections])
    return _PREAMBLE_TOKENS + section_tokens + sum([entry.token_count for entry in entries])


def _render_block(entries: list[_Entry], token_count: int) -> MemoryBlock:
    if not entries:
        return EMPTY_BLOCK
    lines_by_section: dict[_Section, list[str]] = {section: [] for section in _SECTIONS}
    tokens_by_section = dict.fromkeys(_SECTIONS, 0)
    facts, memories, summary = [], [], None
    for entry in entries:
        section = entry.section
        lines_by_section[section].append(entry.text)
        tokens_by_section[section] = (tokens_by_section[section] or section.token_count) + entry.token_count
        if isinstance(source := entry.source, Fact):
            facts.append(source)
        elif isinstance(source, Memory):
            memories.append(source)
        else:
            summary = source
    section_texts = [section.render_lines(lines) for section, lines in lines_by_section.items() if lines]
    token_counts = TokenCounts(
        preamble=_PREAMBLE_TOKENS,
        facts=tokens_by_section[_PROFILE],
        memories=tokens_by_section[_INSTRUCTIONS] + tokens_by_section[_MEMORIES],
        summary=tokens_by_section[_SUMMARY],
        window=0,
        recall=0,
    )
    return MemoryBlock("\n\n".join([_PREAMBLE, *section_texts]), token_count, facts, memories, summary, token_counts)
