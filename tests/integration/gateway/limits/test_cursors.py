"""Pagination cursors, which are untrusted input and can contain any value."""

import base64
import json
from datetime import datetime, timedelta, timezone

import httpx2
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path
from tests.support.routes import list_routes
from tests.support.tenants import open_tenant_client
from tests.support.webhook_endpoint import build_refused_webhook

NIL_UUID = "00000000-0000-0000-0000-000000000000"
MIN_TIMESTAMP, MAX_TIMESTAMP = "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"

timezones = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))
scalars = (
    st.none()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.uuids().map(str)
    | st.datetimes(timezones=st.none() | timezones).map(datetime.isoformat)
)


def encode_cursor(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


def get_item_ids(page):
    return [item.get("seq") or item.get("id") or item["key"] for item in page["data"]]


@pytest.fixture(scope="module")
async def seeded_api(stack, shared_provider):
    async with open_tenant_client(stack, shared_provider) as api:
        await api.update_settings(summary_every=1000, profile_keys={})
        await api.request_json("POST", "/v1/webhooks", build_refused_webhook(api))
        for index in range(5):
            await api.append_exchange(f"Turn {index}.")
            await api.append_exchange("Hello.", path=build_path("ann", f"chat {index}"))
            await api.append_exchange("Hello.", path=build_path(f"用户 {index}", "chat"))
            await api.request_json("PUT", f"{USER_PATH}/facts/key-{index}", {"value": "yes"})
            await api.request_json("POST", "/v1/cleanups", {"idle_seconds": 3600, "dry_run": False})
        await api.request_json("POST", "/v1/erasures", {"users": list("abcde")})
        yield api


@pytest.fixture(scope="module")
async def paginated_paths(seeded_api):
    routes = [route for route in await list_routes(seeded_api) if route.has_parameter("cursor")]
    (webhook,) = await seeded_api.list_all("/v1/webhooks")
    paths = [route.template.format(user="ann", conversation="chat", id=webhook["id"]) for route in routes]
    assert f"{CONVERSATION_PATH}/turns" in paths
    return paths


@pytest.fixture(scope="module")
def client(seeded_api):
    with httpx2.Client(base_url=seeded_api.url, headers=seeded_api.headers, timeout=40, verify=False) as client:
        yield client


@settings(max_examples=40)
@given(cursor=st.text(max_size=12) | (scalars | st.lists(scalars, max_size=3)).map(encode_cursor))
@example(cursor=encode_cursor(MIN_TIMESTAMP))
@example(cursor=encode_cursor(MAX_TIMESTAMP))
@example(cursor=encode_cursor([MIN_TIMESTAMP, NIL_UUID]))
@example(cursor=encode_cursor([MAX_TIMESTAMP, NIL_UUID]))
@example(cursor=encode_cursor(2**63))
@example(cursor=encode_cursor("\0"))
@example(cursor=encode_cursor("\ud800"))
def test_arbitrary_cursor_returns_page_or_cursor_error(client, paginated_paths, cursor):
    for path in paginated_paths:
        response = client.get(path, params={"cursor": cursor})
        assert response.status_code == 200 or response.json()["error"]["param"] == "cursor", path


@settings(max_examples=8)
@given(page_sizes=st.lists(st.integers(1, 4), min_size=7, max_size=7))
def test_concatenated_pages_equal_full_list(client, paginated_paths, page_sizes):
    for path in paginated_paths:
        item_ids, cursor_params = [], {}
        for page_size in page_sizes:
            page = client.get(path, params={"limit": page_size} | cursor_params).json()
            item_ids += get_item_ids(page)
            if page["next"] is None:
                break
            cursor_params = {"cursor": page["next"]}
        assert item_ids == get_item_ids(client.get(path).json()), path
