"""Creating, running and cancelling clean-ups through the API."""

import asyncio

import pytest

from tests.support.api import build_path
from tests.support.stored_rows import lock_rows, open_lock_transaction
from tests.support.time_travel import advance_time
from tests.support.traces import find_stores_containing
from tests.support.waiting import wait_until

WEEK_SECONDS = 7 * 86400


async def create_cleanup(api, **filters):
    return await api.request_json("POST", "/v1/cleanups", {"idle_seconds": WEEK_SECONDS, **filters})


async def wait_for_cleanup(api, cleanup):
    async def get_finished_cleanup():
        current_cleanup = await api.request_json("GET", f"/v1/cleanups/{cleanup['id']}")
        return current_cleanup["status"] == "done" and current_cleanup

    return await wait_until(get_finished_cleanup)


async def list_user_ids(api):
    return [user["id"] for user in await api.list_all("/v1/users")]


async def test_cleanup_defaults_to_dry_run_and_deletes_only_conversations_matching_every_filter(api, stack, marker):
    await api.append_exchange(marker, path=build_path("idle", "chat"))
    await api.append_exchange("hello", path=build_path("unlisted", "chat"))
    await api.request_json("PUT", build_path("temporary", "chat"), {"tier": "temporary", "ttl_seconds": None})
    await advance_time(stack.database, api.tenant, days=8)
    await api.append_exchange("hello", path=build_path("active", "chat"))
    filters = {"tier": "standard", "users": ["idle", "temporary", "active"]}

    assert (await create_cleanup(api))["matched"] == 3
    assert (await create_cleanup(api, **filters))["matched"] == 1
    response = await api.post("/v1/cleanups", json={"idle_seconds": WEEK_SECONDS, "max_matched": 2, "dry_run": False})
    assert response.status_code == 409
    assert len(await list_user_ids(api)) == 4

    assert (await wait_for_cleanup(api, await create_cleanup(api, dry_run=False, **filters)))["done"] == 1
    assert await list_user_ids(api) == ["active", "temporary", "unlisted"]
    assert await find_stores_containing(stack, marker) == set()


@pytest.mark.parametrize(
    "invalid_filter",
    [{"users": []}, {"users": None}, {"users": [""]}, {"user": ["ann"]}, {"tier": ""}, {"idle_seconds": None}],
)
async def test_empty_or_unknown_filter_is_rejected(api, invalid_filter):
    response = await api.post("/v1/cleanups", json={"idle_seconds": 0, "dry_run": False} | invalid_filter)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith(next(iter(invalid_filter)))


async def test_cleanup_can_be_cancelled_rechecks_matches_and_resumes_after_crash(new_stack):
    stack = await new_stack()
    await stack.start_gateway()
    api, other_api = await stack.create_tenant_client(), await stack.create_tenant_client()
    await asyncio.gather(
        *(api.append_exchange("hello", path=build_path(f"user{number}", "chat")) for number in range(120))
    )
    await other_api.append_exchange("hello")
    for client in (api, other_api):
        await advance_time(stack.database, client.tenant, days=8)

    cancelled_cleanup = await create_cleanup(other_api, dry_run=False)
    assert (await other_api.request_json("DELETE", f"/v1/cleanups/{cancelled_cleanup['id']}"))["status"] == "cancelled"
    cleanup = await create_cleanup(api, dry_run=False)
    await api.append_exchange("back again", path=build_path("user7", "chat"))

    async def get_done_count():
        return (await api.request_json("GET", f"/v1/cleanups/{cleanup['id']}"))["done"]

    # The locked turns prevent the first page from finishing before the worker is killed.
    async with open_lock_transaction(stack.database) as connection:
        await lock_rows(connection, api.tenant, "turns")
        worker = stack.start_worker()
        assert await wait_until(get_done_count) < 119
        worker.kill()
    stack.start_worker()
    stack.start_worker()

    cleanup = await wait_for_cleanup(api, cleanup)
    assert cleanup["matched"] == 120
    assert cleanup["done"] == 119
    assert await list_user_ids(api) == ["user7"]
    assert await list_user_ids(other_api) == ["ann"]


async def test_idle_seconds_accepts_exponent_notation(api):
    assert (await api.post("/v1/cleanups", content=b'{"idle_seconds": 1.0E7}')).json()["matched"] == 0
