"""Ranks a user's current memories, for the search route and for recall."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from turnkeep.models import Memory
from turnkeep_core.application.memory_embedder import describe_memory
from turnkeep_core.application.profile_reader import has_snapshot_expired
from turnkeep_core.application.request_limiter import run_in_thread
from turnkeep_core.application.search import SearchService, parse_user_query
from turnkeep_core.application.search_cache import estimate_object_bytes
from turnkeep_core.application.search_offloading import MAX_INLINE_CHARACTERS, offload_if, rank_without_blocking
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.domain.memories import compute_memories
from turnkeep_core.repositories.memory_vectors import load_vectors
from turnkeep_core.repositories.recent_turns import MemoryVersions, fetch_versions
from turnkeep_core.repositories.statements import load_visible_statements
from turnkeep_core.search.documents import attach_vector, index_document
from turnkeep_core.search.query import Query, QueryEmbedding
from turnkeep_core.search.segments import Segment, estimate_memory_bytes

_EMBEDDING_TIMEOUT_SECONDS = 2
_OVERHEAD_CHARACTERS = 200  # the fixed cost of indexing a memory, as a length of text


class _CachedMemories(NamedTuple):
    """It is validated as the cached profile is."""

    version: tuple[int | None, bytes]  # the user's `profile_version`, and the fingerprint of the tenant's settings
    oldest_arrived_at: datetime
    valid_until: datetime
    memories: list[Memory]
    byte_count: int


class _IndexedMemory(NamedTuple):
    memory: Memory
    document: Segment
    lacks_vector: bool
    byte_count: int


class _CachedDocuments(NamedTuple):
    by_id: dict[str, _IndexedMemory]  # an item is valid for a memory that equals its own


async def search_memories(
    search: SearchService, user: UserRef, query_text: str, limit: int, *, agent: str | None = None
) -> list[Memory]:
    """Return up to `limit` current memories that match `query_text`, best first. Facts are included."""
    if not (memories := await load_memories(search, user, agent)):
        return []
    query = parse_user_query(user, query_text)
    embedding = await search.embed_query(user, query, is_recall=False)
    return (await rank_memories(search, user, agent, memories, query, embedding, is_recall=False))[:limit]


async def load_memories(
    search: SearchService, user: UserRef, agent: str | None, versions: MemoryVersions | None = None
) -> list[Memory]:
    """Return the current memories that `agent` sees, newest first. Pass `versions` if this request has read them."""
    if versions is None:
        no_conversation = ConversationRef(user, "", b"")
        (versions,) = await search.run_query(
            user, lambda database: fetch_versions(database, [no_conversation], for_prompt=False)
        )
    if versions.profile_version is None:
        return []
    cache_key, settings = (user.id, agent), user.tenant.settings
    cached = search.cache.get(_CachedMemories, cache_key)
    if (
        cached is None
        or cached.version != (versions.profile_version, settings.fingerprint)
        or has_snapshot_expired(versions, cached.oldest_arrived_at, cached.valid_until)
    ):
        snapshot = await search.run_query(user, lambda database: load_visible_statements(database, user.id, agent))

        def build_entry() -> _CachedMemories:
            memories = compute_memories(snapshot.statements, settings.profile_keys)
            validity = (snapshot.version, settings.fingerprint), snapshot.oldest_arrived_at, snapshot.valid_until
            return _CachedMemories(*validity, memories, estimate_object_bytes(memories))

        cached = await run_in_thread(build_entry)
    search.cache.put(cache_key, cached, cached.byte_count)
    return cached.memories


async def load_memories_before_turn(
    search: SearchService, user: UserRef, agent: str | None, conversation_id: bytes, before_seq: int
) -> list[Memory]:
    """Like `load_memories`, without what was derived from the conversation's turns from `before_seq` on."""
    exclude_from = conversation_id, before_seq
    snapshot = await search.run_query(
        user, lambda database: load_visible_statements(database, user.id, agent, exclude_from=exclude_from)
    )
    return await run_in_thread(compute_memories, snapshot.statements, user.tenant.settings.profile_keys)


async def rank_memories(
    search: SearchService,
    user: UserRef,
    agent: str | None,
    memories: Sequence[Memory],
    query: Query,
    embedding: QueryEmbedding | None,
    *,
    is_recall: bool,
) -> list[Memory]:
    """Recall applies the relevance filter, and does not wait for missing vectors."""
    cache_key = user.id, agent, embedding and embedding.model_id, is_recall
    (cached_items,) = search.cache.get(_CachedDocuments, cache_key) or _CachedDocuments({})
    items = await _index_memories(memories, cached_items)
    if embedding and (incomplete := [item.memory for item in items.values() if item.lacks_vector]):
        vectors = await _load_vectors(search, user, incomplete, embedding.model_id, should_wait=not is_recall)
        for memory in incomplete:
            if (vector := vectors.get(memory.id, b"")) is not None:
                document, byte_count = attach_vector(items[memory.id].document, vector), items[memory.id].byte_count
                items[memory.id] = _IndexedMemory(memory, document, False, byte_count + len(vector))
    search.cache.put(cache_key, _CachedDocuments(items), sum([item.byte_count for item in items.values()]))
    documents = [item.document for item in items.values()]
    indexes = await rank_without_blocking(documents, query, embedding, only_relevant=is_recall)
    return [memories[index] for index in indexes]


async def _index_memories(
    memories: Sequence[Memory], cached_items: dict[str, _IndexedMemory]
) -> dict[str, _IndexedMemory]:
    """Return an item for each of `memories`, in order."""
    uncached = [memory for memory in memories if (item := cached_items.get(memory.id)) is None or item.memory != memory]
    is_large = sum(len(memory.text) + _OVERHEAD_CHARACTERS for memory in uncached) > MAX_INLINE_CHARACTERS
    new_items = await offload_if(is_large, lambda: {memory.id: _index_memory(memory) for memory in uncached})
    return {memory.id: new_items.get(memory.id) or cached_items[memory.id] for memory in memories}


def _index_memory(memory: Memory) -> _IndexedMemory:
    document = index_document(memory.id, _build_keyword_text(memory), memory.stated_at.date())
    return _IndexedMemory(memory, document, True, estimate_memory_bytes([document]) + estimate_object_bytes(memory))


async def _load_vectors(
    search: SearchService, user: UserRef, memories: Sequence[Memory], model_id: str, *, should_wait: bool
) -> dict[str, bytes | None]:
    async def load_stored_vectors() -> dict[str, bytes | None]:
        return await search.run_query(user, lambda database: load_vectors(database, user.id, memories, model_id))

    vectors = await load_stored_vectors()
    unembedded_memories = [memory for memory in memories if vectors.get(memory.id, b"") is None]
    if unembedded_memories and search.memory_embedder:
        task = search.memory_embedder.start_embedding(user, unembedded_memories)
        if should_wait:
            await asyncio.wait([task], timeout=_EMBEDDING_TIMEOUT_SECONDS)
            return await load_stored_vectors()
    return vectors


def _build_keyword_text(memory: Memory) -> str:
    """A fact's value rarely has the words of a question about it, but the user's own statement does."""
    quotes = [source.quote for source in memory.sources[-1:] if source.quote and memory.key]
    return "\n".join([describe_memory(memory), *quotes])
