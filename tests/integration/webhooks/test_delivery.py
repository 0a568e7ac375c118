"""Retries, failure states, retention and management, through the API, the client and the CLI."""

import json
from datetime import datetime, timedelta
from uuid import UUID

import pytest

from tests.support.api import USER_PATH, build_path
from tests.support.traces import find_stores_containing
from tests.support.waiting import wait_until
from tests.support.webhook_endpoint import ALL_EVENTS, WebhookEndpoint
from turnkeep import AsyncClient, limits
from turnkeep_core.domain.webhooks import MAX_ATTEMPTS
from turnkeep_core.repositories import erasures
from turnkeep_workers.webhooks.dispatcher import MAX_REQUESTS_PER_WEBHOOK

UPDATE_DELIVERY_SQL = "UPDATE turnkeep.webhook_deliveries SET {assignment} WHERE id = $1"
COUNT_ROWS_SQL = """
SELECT (SELECT count(*) FROM turnkeep.webhooks WHERE id = $1)
    + (SELECT count(*) FROM turnkeep.webhook_deliveries WHERE webhook_id = $1)
"""


async def add_memory(api):
    await api.request_json("POST", f"{USER_PATH}/memories", {"text": "Has a cat"})


async def update_delivery(stack, delivery, assignment):
    await stack.database.execute(UPDATE_DELIVERY_SQL.format(assignment=assignment), UUID(delivery["id"]))


async def wait_for_error(endpoint):
    async def find_delivery():
        return next((delivery for delivery in await endpoint.list_deliveries() if delivery["error"]), None)

    return await wait_until(find_delivery)


async def exhaust_attempts(stack, endpoint):
    """Make the next attempt of the only delivery its last, and return the failed delivery."""
    delivery = await wait_for_error(endpoint)
    await update_delivery(stack, delivery, f"attempt_count = {MAX_ATTEMPTS - 1}, due_at = now()")
    (failed_delivery,) = await endpoint.wait_for_deliveries("failed")
    return failed_delivery


async def test_a_failed_attempt_is_repeated_with_the_same_id_and_body(api, endpoint):
    endpoint.status = 500
    await endpoint.create_webhook(api)
    await add_memory(api)
    await wait_until(lambda: endpoint.requests)
    endpoint.status = 200

    (delivery,) = await endpoint.wait_for_deliveries("delivered")
    first_event, *later_events = endpoint.list_events()
    assert later_events[-1] == first_event
    assert {request.headers["webhook-id"] for request in endpoint.requests} == {delivery["id"]}
    assert delivery["error"] is None


async def test_the_user_id_is_deleted_at_delivery(stack, api, endpoint):
    user = "user-quince-5512"
    await api.append_exchange("Hello.", path=build_path(user, "chat"))
    await endpoint.create_webhook(api)
    endpoint.is_responding.clear()
    await api.erase_and_wait(build_path(user))
    assert await find_stores_containing(stack, user) == {"webhook_deliveries"}
    endpoint.is_responding.set()
    await endpoint.wait_for_deliveries("delivered")
    assert await find_stores_containing(stack, user) == set()


async def test_a_failed_delivery_can_be_retried_until_it_expires(stack, api, endpoint):
    user = "user-medlar-8140"
    endpoint.status = 503
    await endpoint.create_webhook(api)
    await api.erase_and_wait(build_path(user))
    delivery = await exhaust_attempts(stack, endpoint)
    assert delivery["response_status"] == 503
    assert delivery["data"]["user"] == user
    retention = datetime.fromisoformat(delivery["expires_at"]) - datetime.fromisoformat(delivery["attempted_at"])
    assert round(retention / timedelta(days=1)) == 7

    retry_path = f"{endpoint.webhook_path}/deliveries/{delivery['id']}/retry"
    assert await api.request_json("POST", retry_path) == {"retried": 1}
    (retried_delivery,) = await endpoint.wait_for_deliveries("failed")
    assert retried_delivery["attempt_count"] == delivery["attempt_count"] + 1
    assert retried_delivery["expires_at"] == delivery["expires_at"]

    async def is_deleted():
        return not await endpoint.list_deliveries()

    await update_delivery(stack, delivery, "expires_at = now()")
    await wait_until(is_deleted)
    assert await find_stores_containing(stack, user) == set()
    assert (await api.post(retry_path)).status_code == 404


async def test_410_disables_the_webhook_until_a_retry(api, endpoint):
    endpoint.status = 500
    await endpoint.create_webhook(api)
    await add_memory(api)
    await wait_for_error(endpoint)
    endpoint.status = 410
    await add_memory(api)

    async def get_drained_webhook():
        webhook = await api.request_json("GET", endpoint.webhook_path)
        return webhook["pending_count"] == 0 and webhook

    assert (await wait_until(get_drained_webhook))["disabled_at"]
    failed_deliveries = await endpoint.list_deliveries(status="failed")
    await add_memory(api)
    assert len(await endpoint.list_deliveries()) == len(failed_deliveries)

    endpoint.status = 200
    result = await api.request_json("POST", f"{endpoint.webhook_path}/deliveries/retry")
    assert result == {"retried": len(failed_deliveries)}
    await add_memory(api)
    await wait_until(get_drained_webhook)
    assert len(await endpoint.list_deliveries(status="delivered")) == len(failed_deliveries) + 1


async def test_a_delivered_event_cannot_be_retried(api, endpoint):
    await endpoint.create_webhook(api)
    await add_memory(api)
    (delivery,) = await endpoint.wait_for_deliveries("delivered")
    response = await api.post(f"{endpoint.webhook_path}/deliveries/{delivery['id']}/retry")
    assert response.json()["error"]["code"] == "already_delivered"


async def test_an_unresponsive_endpoint_delays_no_other_work(api, endpoint):
    users = [f"user-{number}" for number in range(3 * MAX_REQUESTS_PER_WEBHOOK)]
    async with WebhookEndpoint() as slow_endpoint:
        slow_endpoint.is_responding.clear()
        await slow_endpoint.create_webhook(api)
        await api.request_json("POST", "/v1/erasures", {"users": users})
        await wait_until(lambda: len(slow_endpoint.requests) >= MAX_REQUESTS_PER_WEBHOOK)

        await endpoint.create_webhook(api, ["memory.changed"])
        await add_memory(api)
        await endpoint.wait_for_deliveries("delivered")
        # A shared queue would have had to attempt every earlier event first.
        assert len(slow_endpoint.requests) < len(users)


async def test_a_host_that_is_not_allowed_is_refused_visibly(api, endpoint):
    endpoint.url = f"http://localhost:{endpoint.port}/events"
    await endpoint.create_webhook(api)
    await add_memory(api)
    assert "TURNKEEP_WEBHOOK_ALLOWED_HOSTS" in (await wait_for_error(endpoint))["error"]
    assert endpoint.requests == []


async def test_the_secret_and_the_url_are_not_logged_and_the_secret_is_not_listed(stack, api, endpoint):
    endpoint.url, endpoint.status = f"{endpoint.url}?token=sloe-2291", 500
    await endpoint.create_webhook(api)
    await add_memory(api)
    await wait_for_error(endpoint)
    assert await find_stores_containing(stack, endpoint.secret) == {"webhooks"}
    assert await find_stores_containing(stack, "sloe-2291") == {"webhooks"}
    for path in ("/v1/webhooks", endpoint.webhook_path, f"{endpoint.webhook_path}/deliveries"):
        assert endpoint.secret not in (await api.get(path)).text


async def test_deleting_a_webhook_deletes_its_deliveries(stack, api, endpoint):
    endpoint.status = 500
    webhook = await endpoint.create_webhook(api)
    await add_memory(api)
    await exhaust_attempts(stack, endpoint)
    await add_memory(api)
    await api.request_json("DELETE", endpoint.webhook_path)
    assert await stack.database.fetchval(COUNT_ROWS_SQL, UUID(webhook["id"])) == 0


async def test_erasing_a_tenant_deletes_its_webhooks_and_deliveries(stack, endpoint):
    api = await stack.create_tenant_client()
    endpoint.status = 500
    webhook = await endpoint.create_webhook(api)
    await add_memory(api)
    await api.request_json("POST", "/v1/cleanups", {"idle_seconds": 0, "dry_run": False})
    await wait_until(lambda: "cleanup.completed" in [event["type"] for event in endpoint.list_events()])
    receipt = await erasures.erase_tenant(stack.database, api.tenant)

    async def is_finished():
        return (await erasures.get_receipt(stack.database, None, receipt.id)).status == "done"

    await wait_until(is_finished)
    assert await stack.database.fetchval(COUNT_ROWS_SQL, UUID(webhook["id"])) == 0


@pytest.mark.parametrize(
    ("fields", "expected_param"),
    [
        ({"url": "localhost/events"}, "url"),
        ({"url": "ftp://localhost/events"}, "url"),
        ({"url": "http://"}, "url"),
        ({"url": "http://localhost:70000/"}, "url"),
        ({"url": "http://ann:password@localhost/"}, "url"),
        ({"url": "http://localhost/\0"}, "url"),
        ({"url": "http://localhost/".ljust(limits.MAX_WEBHOOK_URL_LENGTH + 1, "a")}, "url"),
        ({"events": []}, "events"),
        ({"events": ["memory.deleted"]}, "events[0]"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_an_invalid_webhook_is_rejected(api, endpoint, fields, expected_param):
    response = await api.post("/v1/webhooks", json={"url": endpoint.url, "events": ALL_EVENTS} | fields)
    assert response.json()["error"]["param"] == expected_param


async def test_the_number_of_webhooks_is_limited(api, endpoint):
    for _ in range(limits.MAX_WEBHOOKS):
        await endpoint.create_webhook(api)
    response = await api.post("/v1/webhooks", json={"url": endpoint.url, "events": ALL_EVENTS})
    assert f"limit of {limits.MAX_WEBHOOKS} webhooks" in response.json()["error"]["message"]


async def test_metrics_count_failed_deliveries(api, endpoint):
    endpoint.status = 410
    await endpoint.create_webhook(api)
    await add_memory(api)

    async def has_failed_deliveries():
        return "\nturnkeep_webhook_failed_deliveries 1.0\n" in (await api.get("/metrics")).text

    await wait_until(has_failed_deliveries)


async def test_the_client_manages_webhooks(api, endpoint):
    endpoint.status = 410
    async with AsyncClient(api.url, api.key) as client:
        webhook = await client.create_webhook(endpoint.url, ["memory.changed"])
        await client.add_memory("ann", "Has a cat")

        async def list_failed_deliveries():
            return [delivery async for delivery in client.deliveries(webhook.id, status="failed")]

        (delivery,) = await wait_until(list_failed_deliveries)
        assert (await client.webhook(webhook.id)).failed_count == 1
        assert await client.retry_deliveries(webhook.id, delivery.id) == 1
        await client.delete_webhook(webhook.id)
        assert [webhook async for webhook in client.webhooks()] == []


async def test_the_cli_lists_and_retries_deliveries(stack, api, endpoint):
    endpoint.status = 410
    webhook = await endpoint.create_webhook(api)
    await add_memory(api)
    (delivery,) = await endpoint.wait_for_deliveries("failed")
    assert "disabled" in (await stack.run_command("webhook", "list", api=api)).stdout
    result = await stack.run_command("webhook", "deliveries", webhook["id"], "--status", "failed", "--json", api=api)
    assert json.loads(result.stdout) == [delivery]

    endpoint.status = 200
    assert (await stack.run_command("webhook", "retry", webhook["id"], api=api)).stdout == "Retrying 1 event.\n"
    await endpoint.wait_for_deliveries("delivered")
