"""A search with a warm cache returns what one without a cache does, after any sequence of changes.

No worker runs. The test commits the index jobs itself, so that they interleave with everything else.
"""

import os
import random
from contextlib import closing

import numpy as np
import pytest

from tests.support.api import USER_PATH, build_path
from tests.support.stack import create_database, open_stack
from turnkeep_core.application.index_reader import IndexReader
from turnkeep_core.application.memory_search import search_memories
from turnkeep_core.application.search import SearchService
from turnkeep_core.application.search_cache import SearchCache
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.repositories import search_index
from turnkeep_core.repositories.job_results import FunctionCall, WatermarkUpdate, advance_watermark_and_store
from turnkeep_core.repositories.search_index import SearchScope
from turnkeep_core.repositories.turns import decode_turn
from turnkeep_core.search import segments
from turnkeep_core.search.index_format import extract_searchable_messages, pack_keywords, pack_vectors

SEEDS = range(*map(int, os.environ.get("SEARCH_CACHE_SEEDS", "0:2").split(":")))
STEP_COUNT = 30
MODEL_ID = "model"
AGENTS_BY_CONVERSATION = {"long": None, "short": None, "agent": "tutor"}
RESTORED_TABLES = ("users", "conversations", "turns", "index_entries", "statements", "erasures")


@pytest.fixture(scope="module")
async def stack(tmp_path_factory, postgres, valkey):
    async with open_stack(tmp_path_factory.mktemp("search"), await create_database(postgres.url), valkey.url) as stack:
        await stack.start_gateway()
        yield stack


@pytest.fixture
async def history(stack):
    history = History(stack.database, await stack.create_tenant_client())
    with closing(history.cache):
        yield history


class History:
    """One user's data, the operations that change it, and a cache that sees it at each comparison."""

    def __init__(self, database, api):
        self.database, self.api, self.rng = database, api, random.Random(0)
        self.user = UserRef.from_external_id(api.tenant, "ann")
        self.cache = SearchCache(100_000_000)
        self._last_turn_ids, self._backup = {}, {}

    async def append_turn(self, conversation):
        self._last_turn_ids[conversation] = str(self.rng.random())
        await self.regenerate_reply(conversation)

    async def regenerate_reply(self, conversation):
        turn_id = self._last_turn_ids.get(conversation, "first")
        fields = {"id": turn_id, "agent": AGENTS_BY_CONVERSATION[conversation]}
        await self.api.append_exchange(
            f"note {turn_id}", self._generate_text(), path=build_path("ann", conversation), **fields
        )

    async def index_turns(self, conversation):
        await self._run_job(conversation, "index", "indexed_seq")

    async def embed_turns(self, conversation):
        await self._run_job(conversation, "embed", "embedded_seq")

    async def erase_turn(self, conversation):
        if seqs := await self._list_seqs(conversation):
            await self.api.request_json("DELETE", f"{build_path('ann', conversation)}/turns/{self.rng.choice(seqs)}")

    async def erase_scope(self, conversation):
        path = self.rng.choice([build_path("ann", conversation), f"{USER_PATH}/agents/tutor", USER_PATH])
        await self.api.request_json("DELETE", path)

    async def expire_conversation(self, conversation):
        await self._update_conversation(conversation, "expires_at = now()")

    async def pass_retention_cutoff(self, conversation):
        """No other row changes, as when a turn reaches the maximum age."""
        await self.database.execute(
            """
            UPDATE turnkeep.tenants SET max_age_cutoff = greatest(max_age_cutoff, (
                SELECT min(arrived_at) FROM turnkeep.live_turns WHERE user_id = $2 AND conversation_id = $3
            )) WHERE id = $1
            """,
            self.api.tenant.id,
            *self._get_key(conversation),
        )

    async def make_turn_private(self, conversation):
        if seqs := await self._list_seqs(conversation):
            seq = self.rng.choice(seqs)
            await self._update_conversation(conversation, f"private_seqs = private_seqs + '{{[{seq},{seq}]}}'")

    async def rebuild_index(self, conversation):
        await self.database.execute(
            "SELECT turnkeep.reset_watermark($1, $2, $3, 'index', 1)", self.api.tenant.id, *self._get_key(conversation)
        )

    async def change_memory(self, conversation):
        memories = await self.api.list_memories()
        if memories and self.rng.random() < 0.6:
            method, body = self.rng.choice([("DELETE", None), ("PATCH", {"text": self._generate_text()})])
            await self.api.request_json(method, f"{USER_PATH}/memories/{self.rng.choice(memories)['id']}", body)
        else:
            body = {"text": self._generate_text(), "agent": AGENTS_BY_CONVERSATION[conversation]}
            await self.api.request_json("POST", f"{USER_PATH}/memories", body)

    async def create_backup(self, _conversation=None):
        for table in RESTORED_TABLES:
            sql = f"SELECT coalesce(json_agg(t), '[]') FROM turnkeep.{table} t WHERE {build_user_condition(table)}"
            self._backup[table] = await self.database.fetchval(sql, self.user.id)

    async def restore_backup(self, _conversation=None):
        for table, rows in self._backup.items():
            await self.database.execute(
                f"DELETE FROM turnkeep.{table} WHERE {build_user_condition(table)}", self.user.id
            )
            columns = await self.database.fetchval(
                """
                SELECT string_agg(column_name, ', ') FROM information_schema.columns
                WHERE table_schema = 'turnkeep' AND table_name = $1 AND is_generated = 'NEVER'
                """,
                table,
            )
            await self.database.execute(
                f"INSERT INTO turnkeep.{table} ({columns}) OVERRIDING SYSTEM VALUE "
                f"SELECT {columns} FROM json_populate_recordset(NULL::turnkeep.{table}, $1)",
                rows,
            )

    async def skip_to_seq(self, conversation, last_seq):
        """Leave a gap, as an import does."""
        gap = f"int4multirange(int4range(last_seq + 1, {last_seq} + 1))"
        await self._update_conversation(conversation, f"erased_seqs = erased_seqs + {gap}, last_seq = {last_seq}")

    async def read_pages(self, cache, scope):
        reader, pages = IndexReader(cache, scope, MODEL_ID), []
        while not pages or not pages[-1].is_last:
            pages.append(await reader.read_page(self.database))
        return pages

    async def assert_cache_is_transparent(self):
        long_id, short_id = map(self.user.compute_conversation_id, ("long", "short"))
        last_seqs = (await self._list_seqs("long"))[-2:]
        scopes = [
            SearchScope(self.user.id, long_id, before_seq=min(last_seqs, default=None)),
            SearchScope(self.user.id, agent="tutor"),
            self.rng.choice(
                [SearchScope(self.user.id, short_id), SearchScope(self.user.id, long_id, current_only=True)]
            ),
        ]
        for scope in scopes:
            assert await self.read_pages(self.cache, scope) == await self.read_pages(SearchCache(0), scope)

        cached, uncached = (SearchService(self.database, None, cache) for cache in (self.cache, SearchCache(0)))
        query, agent = self._generate_text(), self.rng.choice([None, "tutor"])
        expected_hits = await uncached.search_messages(self.user, query, 1_000, agent="tutor")
        assert await cached.search_messages(self.user, query, 1_000, agent="tutor") == expected_hits
        expected_memories = await search_memories(uncached, self.user, query, 1_000, agent=agent)
        assert await search_memories(cached, self.user, query, 1_000, agent=agent) == expected_memories

    def _generate_text(self):
        return " ".join(["note", *(f"word{self.rng.randrange(30)}" for _ in range(4))])

    def _get_key(self, conversation):
        return self.user.id, self.user.compute_conversation_id(conversation)

    async def _list_seqs(self, conversation):
        sql = "SELECT seq FROM turnkeep.live_turns WHERE user_id = $1 AND conversation_id = $2 ORDER BY seq"
        return [row["seq"] for row in await self.database.fetch(sql, *self._get_key(conversation))]

    async def _update_conversation(self, conversation, assignments):
        sql = f"UPDATE turnkeep.conversations SET {assignments} WHERE user_id = $1 AND id = $2"
        await self.database.execute(sql, *self._get_key(conversation))

    async def _run_job(self, conversation, job_name, watermark):
        key = self._get_key(conversation)
        rows = await self.database.fetch(
            f"""
            SELECT t.*, c.input_version, c.{watermark} AS watermark
            FROM turnkeep.conversations c
            JOIN turnkeep.live_turns t ON (t.user_id, t.conversation_id) = (c.user_id, c.id)
            WHERE c.user_id = $1 AND c.id = $2 AND t.seq > c.{watermark} ORDER BY t.seq LIMIT 6
            """,
            *key,
        )
        if not rows:
            return
        turns, seqs = list(map(decode_turn, rows)), [row["seq"] for row in rows]
        if job_name == "index":
            keywords = [pack_keywords(extract_searchable_messages(turn), turn.created_at.date()) for turn in turns]
            call = FunctionCall("store_keywords", (seqs, *zip(*keywords, strict=True)))
        else:
            vectors = [
                pack_vectors([np.array([1, len(turn.messages[1].json) / 100], np.float32)] * 2) for turn in turns
            ]
            call = FunctionCall("store_vectors", (MODEL_ID, seqs, vectors))
        update = WatermarkUpdate(*key, rows[0]["input_version"], job_name, rows[0]["watermark"], seqs[-1])
        assert await advance_watermark_and_store(self.database, update, rows[0]["generation"], call)


def build_user_condition(table):
    return "id = $1" if table == "users" else "user_id = $1"


OPERATION_WEIGHTS = {
    History.append_turn: 24,
    History.index_turns: 14,
    History.embed_turns: 10,
    History.regenerate_reply: 5,
    History.change_memory: 5,
    History.erase_turn: 3,
    History.make_turn_private: 3,
    History.pass_retention_cutoff: 2,
    History.rebuild_index: 2,
    History.create_backup: 2,
    History.restore_backup: 2,
    History.erase_scope: 1,
    History.expire_conversation: 1,
}


@pytest.mark.parametrize("seed", SEEDS)
async def test_cached_search_equals_uncached_search(history, monkeypatch, seed):
    if seed % 2:  # several pages, each of several batches, with truncated segments
        monkeypatch.setattr(segments, "MAX_PAGE_ENTRIES", 7)
        monkeypatch.setattr(search_index, "MAX_BATCH_SEGMENTS", 2)
        monkeypatch.setattr(search_index, "MAX_BATCH_BYTES", 400)
    rng = history.rng = random.Random(seed)
    await history.append_turn("long")
    await history.skip_to_seq("long", 60)  # the next turns cross the end of the first segment
    for _ in range(STEP_COUNT):
        for operation in rng.choices(list(OPERATION_WEIGHTS), list(OPERATION_WEIGHTS.values()), k=rng.randint(1, 3)):
            await operation(history, rng.choice(["long", *AGENTS_BY_CONVERSATION]))
        await history.assert_cache_is_transparent()


@pytest.mark.parametrize("first_seq", [2, 62], ids=["newest segment", "earlier segment"])
@pytest.mark.parametrize("is_indexed", [True, False])
async def test_seqs_that_are_reused_after_a_restore_are_reloaded(history, first_seq, is_indexed):
    await history.append_turn("long")
    await history.skip_to_seq("long", first_seq - 1)
    await history.create_backup()
    for _ in range(2):
        await history.restore_backup()
        for _ in range(4):
            await history.append_turn("long")
        if is_indexed:
            await history.index_turns("long")
        await history.assert_cache_is_transparent()


async def test_append_reloads_only_the_newest_segment(history):
    for last_seq in (100, 2_000_000_000):
        await history.append_turn("long")
        await history.skip_to_seq("long", last_seq)
    await history.append_turn("long")
    await history.index_turns("long")
    (old_page,) = await history.read_pages(history.cache, SearchScope(history.user.id))
    await history.append_turn("long")
    (new_page,) = await history.read_pages(history.cache, SearchScope(history.user.id))
    assert [new is old for new, old in zip(new_page.segments, old_page.segments, strict=True)] == [True, True, False]


async def test_search_drops_erased_terms_from_the_cache(history):
    await history.append_turn("long")
    await history.index_turns("long")
    scope = SearchScope(history.user.id)
    await history.read_pages(history.cache, scope)
    await history.api.request_json("DELETE", USER_PATH)
    await history.read_pages(history.cache, scope)

    with closing(SearchCache(1_000_000)) as new_cache:
        await history.read_pages(new_cache, scope)
        assert history.cache.byte_count == new_cache.byte_count


async def test_index_larger_than_the_cache_is_searched_within_its_limit(history, monkeypatch):
    monkeypatch.setattr(segments, "MAX_PAGE_ENTRIES", 1)
    for _ in range(6):
        await history.append_turn("long")
    await history.index_turns("long")
    with closing(SearchCache(8_000)) as cache:
        hits = await SearchService(history.database, None, cache).search_messages(history.user, "note", 100)
        assert len(hits) == 12
        assert 0 < cache.byte_count <= cache.max_search_bytes


async def test_cached_memory_is_hidden_when_it_reaches_the_maximum_age(history):
    await history.append_turn("long")
    await history.api.request_json("POST", f"{USER_PATH}/memories", {"text": "note"})
    await history.database.execute(
        "UPDATE turnkeep.statements SET is_pinned = false WHERE user_id = $1", history.user.id
    )
    service = SearchService(history.database, None, history.cache)
    assert await search_memories(service, history.user, "note", 10)
    await history.database.execute(
        "UPDATE turnkeep.tenants SET max_age_cutoff = now() WHERE id = $1", history.api.tenant.id
    )
    assert not await search_memories(service, history.user, "note", 10)
