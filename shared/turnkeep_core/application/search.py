"""Message search, and the steps that it shares with recall."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial
from weakref import WeakValueDictionary

from turnkeep.models import Hit
from turnkeep_core.application.index_reader import IndexReader
from turnkeep_core.application.memory_embedder import MemoryEmbedder
from turnkeep_core.application.query_embedder import QueryEmbedder
from turnkeep_core.application.request_limiter import RequestLimiter
from turnkeep_core.application.search_cache import SearchCache
from turnkeep_core.application.search_offloading import MAX_INLINE_SCAN_COST, MAX_INLINE_TOKENS, offload_if
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.llm.embeddings.base import Embedder
from turnkeep_core.llm.embeddings.factory import open_embedder
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories import search_index
from turnkeep_core.repositories.search_index import FoundTurn, SearchScope
from turnkeep_core.search.index_format import SearchableMessage, extract_searchable_messages
from turnkeep_core.search.query import Query, QueryEmbedding, parse_query, resolve_speakers
from turnkeep_core.search.scan import IndexScan
from turnkeep_core.search.segments import EntryKey
from turnkeep_core.settings import Settings

# Each slot permits one index page in memory, and a connection or a thread. A search acquires a slot per page, so
# a long history delays other users by one page at most.
_MAX_CONCURRENT_PAGES = 2

_SEARCH_EMBEDDING_TIMEOUT_SECONDS = 2
_RECALL_EMBEDDING_TIMEOUT_SECONDS = 1  # leaves time for a keyword search before recall times out


class SearchService:
    def __init__(self, database: Database, embedder: Embedder | None, cache: SearchCache) -> None:
        self._database, self.cache = database, cache
        self.memory_embedder = MemoryEmbedder(database, embedder) if embedder else None
        self._search_embedder = self._recall_embedder = None
        if embedder:
            self._search_embedder = QueryEmbedder(
                embedder, timeout_seconds=_SEARCH_EMBEDDING_TIMEOUT_SECONDS, with_baseline=False
            )
            self._recall_embedder = QueryEmbedder(
                embedder, timeout_seconds=_RECALL_EMBEDDING_TIMEOUT_SECONDS, with_baseline=True
            )
        self._page_limiter = RequestLimiter(_MAX_CONCURRENT_PAGES, "searches")
        self._user_limiters: WeakValueDictionary[bytes, RequestLimiter] = WeakValueDictionary()

    async def search_messages(
        self, target: UserRef | ConversationRef, query_text: str, limit: int, *, agent: str | None = None
    ) -> list[Hit]:
        """Return up to `limit` messages of `target` that match `query_text`, in descending order of score."""
        if isinstance(target, UserRef):
            user, scope = target, SearchScope(target.id, agent=agent)
        else:
            user, scope = target.user, SearchScope(target.user.id, target.id, current_only=True, agent=agent)
        matches = (await self.find_matches(user, scope, parse_user_query(user, query_text), limit)).top_matches

        def build_hits(found: FoundTurn) -> list[Hit]:
            match = matches[found.key_index]
            messages = extract_searchable_messages(found.turn, only_index=match.message_index)
            return [build_hit(found, message, match.score) for message in messages]

        return await self.read_turns(user, scope, [match.key for match in matches], build_hits)

    async def find_matches(self, user: UserRef, scope: SearchScope, query: Query, limit: int) -> IndexScan:
        """Return the finished scan of an explicit search, which has no relevance filter."""
        scan = IndexScan(query, await self.embed_query(user, query, is_recall=False), limit, only_relevant=False)
        await self.scan_index(user, scope, scan)
        return scan

    async def embed_query(self, user: UserRef, query: Query, *, is_recall: bool) -> QueryEmbedding | None:
        """Return None if no embedder is available for `query`."""
        embedder = self._recall_embedder if is_recall else self._search_embedder
        if embedder is None:
            return None
        speakers = await self.run_query(user, lambda database: search_index.sample_speakers(database, user.id))
        return await embedder.embed_query(user, resolve_speakers(query, speakers).text)

    async def scan_index(self, user: UserRef, scope: SearchScope, scan: IndexScan) -> None:
        """Pass each page of the index to `scan`."""
        reader = IndexReader(self.cache, scope, scan.model_id)

        async def scan_page(database: Database) -> bool:
            page = await reader.read_page(database)
            scan.add_candidates(page.unindexed_entries)
            is_large = scan.estimate_cost(page.segments) > MAX_INLINE_SCAN_COST
            await offload_if(is_large, partial(scan.rank_page, page.segments, is_last=page.is_last))
            return page.is_last

        # Without a limit per user, a burst of searches would advance page by page together, and all would time out.
        user_limiter = self._user_limiters.setdefault(
            user.id, RequestLimiter(_MAX_CONCURRENT_PAGES, "one user's searches")
        )
        async with await user_limiter.acquire(user):
            while not await self.run_query(user, scan_page):
                pass

    async def read_turns[T](
        self, user: UserRef, scope: SearchScope, keys: Sequence[EntryKey], reader: Callable[[FoundTurn], list[T]]
    ) -> list[T]:
        """Concatenate the results of `reader` for each turn of `keys` that is still visible."""

        def read_page(turns: list[FoundTurn], offset: int) -> list[T]:
            return [result for found in turns for result in reader(found._replace(key_index=offset + found.key_index))]

        async def read_pages(database: Database) -> list[T]:
            results: list[T] = []
            offset = 0
            while keys[offset:] and (turns := await search_index.list_turns(database, scope, keys[offset:])):
                is_large = sum([found.turn.token_count for found in turns]) > MAX_INLINE_TOKENS
                results += await offload_if(is_large, partial(read_page, turns, offset))
                offset += turns[-1].key_index + 1
            return results

        return await self.run_query(user, read_pages) if keys else []

    async def run_query[T](self, user: UserRef, query: Callable[[Database], Awaitable[T]]) -> T:
        """Run `query` in one of the slots that all searches share."""
        return await self._page_limiter.run_in_slot(user, lambda: query(self._database))

    async def aclose(self) -> None:
        if self.memory_embedder:
            await self.memory_embedder.aclose()


@asynccontextmanager
async def open_search(settings: Settings, database: Database) -> AsyncIterator[SearchService]:
    with closing(SearchCache(settings.search_cache_mb * 1024 * 1024)) as cache:
        if embedder := open_embedder(settings):
            async with aclosing(embedder), aclosing(SearchService(database, embedder, cache)) as service:
                yield service
        else:
            yield SearchService(database, None, cache)


def parse_user_query(user: UserRef, text: str) -> Query:
    return parse_query(text, user.tenant.settings.get_local_time().date())


def build_hit(found: FoundTurn, message: SearchableMessage, score: float) -> Hit:
    return Hit(
        conversation=found.conversation_external_id,
        seq=found.turn.seq,
        index=message.message_index,
        role=message.role,
        content=message.text,
        created_at=found.turn.created_at,
        score=score,
    )
