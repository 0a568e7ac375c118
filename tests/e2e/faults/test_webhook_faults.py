"""No webhook event is lost when the worker, PostgreSQL and Redis are killed during deliveries."""

from contextlib import suppress

from tests.support.api import build_path
from tests.support.stack import find_free_port, open_stack
from tests.support.waiting import wait_until
from tests.support.webhook_endpoint import WebhookEndpoint
from turnkeep.errors import Unavailable
from turnkeep_cli.embedded import Postgres, Valkey
from turnkeep_workers.webhooks.dispatcher import MAX_REQUESTS_PER_WEBHOOK

USERS = [f"user-{number}" for number in range(20)]
END_LEASES_SQL = "UPDATE turnkeep.webhook_deliveries SET due_at = now() WHERE status = 'pending'"


async def test_every_acknowledged_change_is_delivered_after_a_crash(tmp_path):
    with (
        Postgres(tmp_path / "postgres", find_free_port()) as postgres,
        Valkey(tmp_path / "redis", find_free_port()) as redis,
    ):
        async with (
            open_stack(tmp_path, postgres.url, redis.url, webhook_allowed_hosts="127.0.0.1") as stack,
            WebhookEndpoint() as endpoint,
        ):
            worker = stack.start_worker()
            await stack.start_gateway()
            api = await stack.create_tenant_client()
            await endpoint.create_webhook(api)
            endpoint.is_responding.clear()
            for user in USERS:
                await api.request_json("POST", f"{build_path(user)}/memories", {"text": "Has a cat"})
            await wait_until(lambda: len(endpoint.requests) >= MAX_REQUESTS_PER_WEBHOOK)
            await api.request_json("POST", "/v1/erasures", {"users": USERS})

            for process in (worker, postgres, redis):
                process.kill()
            endpoint.requests.clear()  # none of them was acknowledged, so each must be sent again
            endpoint.is_responding.set()
            postgres.start()
            redis.start()

            async def end_leases():
                with suppress(Unavailable):
                    return await stack.database.execute(END_LEASES_SQL)

            await wait_until(end_leases)
            stack.start_worker()

            def list_received_changes():
                return {(event["data"]["user"], event["data"].get("cause")) for event in endpoint.list_events()}

            expected_changes = {(user, cause) for user in USERS for cause in ("edit", "erasure", None)}
            await wait_until(lambda: list_received_changes() == expected_changes)
