"""Searches for a user who has no stored data."""

import pytest

from tests.support.api import USER_PATH


@pytest.mark.parametrize("path", ["search", "memories/search"])
async def test_repeated_search_is_empty(api, path):
    for _ in range(2):  # the second can use a cache entry
        assert (await api.request_json("POST", f"{USER_PATH}/{path}", {"query": "dog"}))["data"] == []
