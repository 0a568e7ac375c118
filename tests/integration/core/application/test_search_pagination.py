import pytest

from tests.support.api import build_path, build_user_message
from turnkeep_core.application.index_reader import IndexReader
from turnkeep_core.application.search import SearchService
from turnkeep_core.application.search_cache import SearchCache
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.repositories import search_index
from turnkeep_core.search import segments


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_PAGE_ENTRIES", 4), ("MAX_PAGE_BYTES", 100)])
async def test_search_scans_every_index_page(api, stack, monkeypatch, limit_name, limit):
    for number in range(18):
        await api.append_turn(build_user_message(f"note item{number}"), path=build_path("ann", str(number % 3)))
    await api.flush_user()
    await api.append_turn(build_user_message("note item18"))
    monkeypatch.setattr(segments, limit_name, limit)
    user, cache = UserRef.from_external_id(api.tenant, "ann"), SearchCache(1_000_000)
    service = SearchService(stack.database, None, cache)

    first_page = await IndexReader(cache, search_index.SearchScope(user.id), None).read_page(stack.database)
    assert not first_page.is_last
    assert segments.count_entries(first_page.segments) <= 5
    for number in range(19):
        hits = await service.search_messages(user, f"note item{number}", 50)
        assert hits[0].content == f"note item{number}"
        assert len(hits) == 19
        assert len({hit.content for hit in hits}) == 19
