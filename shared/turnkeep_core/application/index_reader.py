"""Reads a user's index page by page, through the search cache.

PostgreSQL lists the key of every segment in scope, and sends only the segments that the cache lacks. A key changes
whenever its contents do, so a page is the same with any cache and with none.
"""

from itertools import islice
from typing import NamedTuple

from turnkeep_core.application.search_cache import ENTRY_OVERHEAD_BYTES, SearchCache
from turnkeep_core.application.search_offloading import MAX_INLINE_CHARACTERS, offload_if
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories.search_index import FIRST_CURSOR, SearchScope, UnindexedTurn, read_index_batch
from turnkeep_core.search.index_format import MAX_INDEXED_CHARACTERS, extract_searchable_messages, pack_keywords
from turnkeep_core.search.segments import (
    EntryKey,
    Segment,
    estimate_memory_bytes,
    get_last_key,
    truncate_to_page,
)

_MAX_UNINDEXED_CHARACTERS = 3 * MAX_INDEXED_CHARACTERS  # an exchange of the longest messages, and other turns


class Page(NamedTuple):
    segments: list[Segment]
    unindexed_entries: list[Segment]  # without vectors; only the first page has any
    is_last: bool


class _UnindexedEntry(NamedTuple):
    segment: Segment
    character_count: int


class _CachedPage(NamedTuple):
    segments: dict[int, Segment]
    unindexed_entries: dict[int, _UnindexedEntry]


class IndexReader:
    """Holds the position of one search."""

    def __init__(self, cache: SearchCache, scope: SearchScope, model_id: str | None) -> None:
        self._cache, self._scope, self._model_id = cache, scope, model_id
        self._cursor, self._page_number = FIRST_CURSOR, 0
        self._remaining_cache_bytes = cache.max_search_bytes

    async def read_page(self, database: Database) -> Page:
        scope = self._scope
        # Scopes with the same cache key have most of their segments in common.
        cache_key = (
            scope.user_id,
            scope.agent,
            scope.current_only and scope.current_conversation_id,
            self._model_id,
            self._page_number,
        )
        cached_segments, cached_entries = self._cache.get(_CachedPage, cache_key) or _CachedPage({}, {})
        segments: dict[int, Segment] = {}
        entries: dict[int, _UnindexedEntry] = {}
        cursor: EntryKey | None = self._cursor
        full_page = None
        while cursor and not full_page:
            batch = await read_index_batch(database, scope, self._model_id, cursor, cached_segments, cached_entries)
            entries |= await _index_turns(batch.unindexed_turns, cached_entries)
            segments |= batch.segments
            cursor, full_page = batch.next_cursor, truncate_to_page(list(segments.values()))

        if full_page:
            segments = dict(islice(segments.items(), len(full_page)))
            self._cursor, self._page_number = get_last_key(full_page[-1]), self._page_number + 1
        unindexed_entries = [entry.segment for entry in entries.values()]
        byte_count = estimate_memory_bytes([*segments.values(), *unindexed_entries])
        self._remaining_cache_bytes -= byte_count + ENTRY_OVERHEAD_BYTES
        if self._remaining_cache_bytes >= 0:
            self._cache.put(cache_key, _CachedPage(segments, entries), byte_count)
        return Page(full_page or list(segments.values()), unindexed_entries, is_last=not full_page)


async def _index_turns(
    turns: dict[int, UnindexedTurn | None], cached_entries: dict[int, _UnindexedEntry]
) -> dict[int, _UnindexedEntry]:
    """Return the entries of the `turns` that fit in `_MAX_UNINDEXED_CHARACTERS`."""

    def build_entries() -> dict[int, _UnindexedEntry]:
        entries, remaining_characters = {}, _MAX_UNINDEXED_CHARACTERS
        for key, turn in turns.items():
            entry = _build_entry(turn, remaining_characters) if turn else cached_entries[key]
            if entry and entry.character_count <= remaining_characters:
                entries[key] = entry
                remaining_characters -= entry.character_count
        return entries

    json_bytes = sum(len(message.json) for turn in turns.values() if turn for message in turn.turn.messages)
    return await offload_if(json_bytes > MAX_INLINE_CHARACTERS, build_entries)


def _build_entry(unindexed_turn: UnindexedTurn, max_characters: int) -> _UnindexedEntry | None:
    conversation_id, turn = unindexed_turn
    messages = extract_searchable_messages(turn)
    character_count = sum(len(message.text) for message in messages)
    if not messages or character_count > max_characters:
        return None
    keywords = pack_keywords(messages, turn.created_at.date())
    return _UnindexedEntry(Segment.from_entry((conversation_id, turn.seq), keywords), character_count)
