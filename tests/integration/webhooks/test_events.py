"""The changes that publish each event, and those that do not."""

from unittest.mock import ANY

import pytest

from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path
from tests.support.provider import build_facts_reply, build_links_reply, build_memories_reply
from tests.support.stored_rows import open_lock_transaction
from tests.support.time_travel import advance_time
from tests.support.waiting import wait_until

EMPTY_ERASURE = {"conversation": None, "agent": None, "cleanup": None}


async def state_city(api, provider, city="Oslo", **options):
    provider.extraction.responder = lambda call: build_facts_reply(("city", city, f"I live in {city}"))
    await api.append_exchange(f"I live in {city}.", **options)
    await api.flush_user()


async def collect_causes(endpoint):
    return [(data["user"], data["cause"]) for data in await endpoint.collect_data("memory.changed")]


async def test_each_extraction_that_changes_a_memory_publishes_one_event_without_text(api, provider, endpoint):
    await endpoint.create_webhook(api)
    await state_city(api, provider, "Oslo")
    await state_city(api, provider, "Bergen", path=build_path("ann", "other"))
    assert await endpoint.collect_data("memory.changed") == [{"user": "ann", "cause": "extraction"}] * 2


async def test_a_request_to_forget_publishes_its_erasure(api, provider, endpoint):
    request = "Forget that I live in Oslo."
    await state_city(api, provider)
    await endpoint.create_webhook(api)
    provider.extraction.responder = lambda call: build_memories_reply((request, request, "forget"))
    provider.links.responder = lambda call: build_links_reply(call, (request, "city: Oslo", "forgets"))
    await api.append_exchange(request)
    await api.flush_user()
    assert ("ann", "erasure") in await collect_causes(endpoint)
    (data,) = await wait_until(lambda: endpoint.collect_data("erasure.completed"))
    assert data["user"] == "ann"


async def test_changes_that_affect_no_memory_publish_no_memory_event(api, provider, endpoint):
    await state_city(api, provider)
    await endpoint.create_webhook(api)
    provider.extraction.responder = lambda call: build_facts_reply()
    other_path = build_path("ann", "other")
    for path in (CONVERSATION_PATH, other_path):
        await api.append_exchange("How far away is the moon?", path=path)
    await api.flush_user()
    await api.request_json("PUT", CONVERSATION_PATH, {"ttl_seconds": 9_000})
    await api.erase_and_wait(other_path)
    await api.erase_and_wait(f"{CONVERSATION_PATH}/turns/2")
    assert await collect_causes(endpoint) == []


@pytest.mark.parametrize(
    ("method", "path", "body", "expected_cause"),
    [
        ("POST", f"{USER_PATH}/memories", {"text": "Has a cat"}, "edit"),
        ("PATCH", f"{USER_PATH}/memories/{{id}}", {"text": "Bergen"}, "edit"),
        ("PATCH", f"{USER_PATH}/memories/{{id}}", {"pinned": True}, "edit"),
        ("PUT", f"{USER_PATH}/facts/plan", {"value": "premium"}, "edit"),
        ("PUT", CONVERSATION_PATH, {"tier": "temporary"}, "edit"),
        ("DELETE", f"{USER_PATH}/memories/{{id}}", None, "erasure"),
        ("DELETE", f"{USER_PATH}/memories", None, "erasure"),
        ("DELETE", f"{USER_PATH}/facts/city", None, "erasure"),
        ("DELETE", f"{CONVERSATION_PATH}/turns/1", None, "erasure"),
        ("DELETE", CONVERSATION_PATH, None, "erasure"),
        ("DELETE", f"{USER_PATH}/agents/tutor", None, "erasure"),
        ("DELETE", USER_PATH, None, "erasure"),
    ],
)
async def test_a_request_commits_its_memory_event(api, provider, endpoint, method, path, body, expected_cause):
    await state_city(api, provider, agent="tutor")
    (memory,) = await api.list_memories()
    await endpoint.create_webhook(api, ["memory.changed"])
    await api.request_json(method, path.format(id=memory["id"]), body)
    assert await collect_causes(endpoint) == [("ann", expected_cause)]


async def test_an_mcp_tool_publishes_its_edit(api, endpoint):
    await endpoint.create_webhook(api)
    parameters = {"name": "add_memory", "arguments": {"text": "Has a cat"}}
    response = await api.post(
        "/mcp",
        json={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": parameters},
        headers={"X-User-Id": "ann", "Accept": "application/json, text/event-stream"},
    )
    assert response.is_success, response.text
    assert await collect_causes(endpoint) == [("ann", "edit")]


async def test_a_rejected_change_publishes_nothing(api, endpoint):
    await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": "premium"})
    (fact,) = await api.list_memories()
    await endpoint.create_webhook(api)
    assert (await api.patch(f"{USER_PATH}/memories/{fact['id']}", json={"text": "free"})).status_code == 400
    assert await endpoint.list_deliveries() == []


async def test_erasing_a_core_fact_publishes_a_memory_event(api, endpoint):
    await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": "premium"})
    await endpoint.create_webhook(api)
    await api.request_json("DELETE", f"{USER_PATH}/facts/plan")
    assert await collect_causes(endpoint) == [("ann", "erasure")]


@pytest.mark.parametrize("settings", [{"standard_ttl_seconds": 3_600}, {"max_age_seconds": 86_400}], ids=str)
async def test_expiry_publishes_only_memory_events(stack, api, provider, endpoint, settings):
    await api.update_settings(**settings)
    await state_city(api, provider)
    await endpoint.create_webhook(api)
    await advance_time(stack.database, api.tenant, days=400)
    count_sql = "SELECT count(*) = 0 FROM turnkeep.statements WHERE tenant_id = $1"
    await wait_until(lambda: stack.database.fetchval(count_sql, api.tenant.id))
    assert set(await collect_causes(endpoint)) == {("ann", "expiry")}
    assert await endpoint.collect_data("erasure.completed") == []


async def test_an_import_publishes_its_memories(stack, api, provider, endpoint, tmp_path):
    await state_city(api, provider)
    export_path = tmp_path / "ann.jsonl"
    export_path.write_bytes((await api.get(f"{USER_PATH}/export")).content)
    target_api = await stack.create_tenant_client()
    await endpoint.create_webhook(target_api)
    result = await stack.run_command("import", str(export_path), api=target_api)
    assert result.exit_code == 0, result.stderr
    assert await collect_causes(endpoint) == [("ann", "import")]


async def test_an_import_of_tombstones_publishes_a_memory_event(stack, api, provider, endpoint, tmp_path):
    """A tombstone removes its text from the memories that have copied it."""
    export_path, target_api = tmp_path / "ann.jsonl", await stack.create_tenant_client()

    async def copy_user():
        export_path.write_bytes((await api.get(f"{USER_PATH}/export")).content)
        result = await stack.run_command("import", str(export_path), api=target_api)
        assert result.exit_code == 0, result.stderr

    await api.append_exchange("Hello.")
    await copy_user()
    await api.erase_and_wait(f"{USER_PATH}/memories")
    await endpoint.create_webhook(target_api)
    await copy_user()
    assert await collect_causes(endpoint) == [("ann", "import")]


@pytest.mark.parametrize("is_user_stored", [True, False], ids=["stored user", "unknown user"])
@pytest.mark.parametrize(
    ("path", "expected_fields"),
    [
        (USER_PATH, {"scope": "user"}),
        (f"{USER_PATH}/agents/tutor", {"scope": "agent", "agent": "tutor"}),
        (CONVERSATION_PATH, {"scope": "conversation", "conversation": "chat"}),
        (f"{CONVERSATION_PATH}/turns/1", {"scope": "turns", "conversation": "chat"}),
        (f"{USER_PATH}/facts/city", {"scope": "facts"}),
        (f"{USER_PATH}/memories", {"scope": "facts"}),
    ],
)
async def test_a_completed_erasure_names_the_callers_ids(api, endpoint, path, expected_fields, is_user_stored):
    if is_user_stored:
        await api.append_exchange("Hello.", agent="tutor")
    await endpoint.create_webhook(api)
    receipt = await api.erase_and_wait(path)
    expected_data = EMPTY_ERASURE | {"id": receipt["id"], "reason": "requested", "user": "ann"} | expected_fields
    assert await endpoint.collect_data("erasure.completed") == [expected_data]


async def test_a_bulk_erasure_names_every_user(api, endpoint):
    users = ["ann", "陈", 'quote " and \\']
    await api.append_exchange("Hello.")
    await endpoint.create_webhook(api)
    for receipt in (await api.request_json("POST", "/v1/erasures", {"users": users}))["data"]:
        await api.wait_for_receipt(receipt)
    assert sorted(data["user"] for data in await endpoint.collect_data("erasure.completed")) == sorted(users)


async def test_a_webhook_created_during_an_erasure_gets_its_user_id(stack, api, endpoint):
    await api.append_exchange("Hello.")
    async with open_lock_transaction(stack.database) as connection:
        lower_bound, upper_bound = api.tenant.user_id_bounds
        user_id = await connection.fetchval(
            "SELECT id FROM turnkeep.users WHERE id > $1 AND id < $2", lower_bound, upper_bound
        )
        await connection.execute("SELECT 1 FROM turnkeep.turns WHERE user_id = $1 FOR UPDATE", user_id)
        receipt = await api.request_json("DELETE", USER_PATH)
        await endpoint.create_webhook(api)
    await api.wait_for_receipt(receipt)
    assert [data["user"] for data in await endpoint.collect_data("erasure.completed")] == ["ann"]


async def test_a_cleanup_reports_each_conversation_and_its_end(api, endpoint):
    await api.append_exchange("Hello.")
    await endpoint.create_webhook(api)
    await api.request_json("POST", "/v1/cleanups", {"idle_seconds": 0})
    cleanup = await api.request_json("POST", "/v1/cleanups", {"idle_seconds": 0, "dry_run": False})
    cleanup_events = await wait_until(lambda: endpoint.collect_data("cleanup.completed"))
    assert cleanup_events == [{"id": cleanup["id"], "status": "done", "matched": 1, "done": 1}]
    expected_fields = {"scope": "conversation", "reason": "cleanup", "user": "ann", "conversation": "chat"}
    assert await endpoint.collect_data("erasure.completed") == [
        EMPTY_ERASURE | expected_fields | {"id": ANY, "cleanup": cleanup["id"]}
    ]


async def test_a_webhook_gets_only_the_subscribed_events_of_its_tenant(stack, api, endpoint):
    await endpoint.create_webhook(api, ["erasure.completed"])
    await api.request_json("POST", f"{USER_PATH}/memories", {"text": "Has a cat"})
    await (await stack.create_tenant_client()).erase_and_wait(USER_PATH)
    assert await endpoint.list_deliveries() == []
