from collections import Counter
from datetime import timedelta

import pytest

from tests.support.api import build_path
from turnkeep_core.repositories import events, rebuild

LEASE_DURATION = timedelta(hours=1)
URGENT_TEXT = "I live in Lima."


@pytest.fixture
async def stack(new_stack):
    stack = await new_stack()
    await stack.start_gateway()
    return stack


async def test_sample_is_divided_between_tenants_and_users_and_omits_idle_events(stack):
    api, other_api = await stack.create_tenant_client(), await stack.create_tenant_client()
    for index in range(20):
        await api.append_exchange(URGENT_TEXT, path=build_path("ann", f"chat-{index}"))
    await api.append_exchange(URGENT_TEXT, path=build_path("bob", "chat"))
    await api.append_exchange("Hello.", path=build_path("idle", "chat"))
    await other_api.append_exchange(URGENT_TEXT)

    sample = await events.poll_ready_events(stack.database, 8)
    assert sorted(Counter(event.workload for event in sample).values()) == [1, 1, 2]


async def test_rebuild_is_bulk_until_a_live_append_and_a_leased_event_is_claimed_once(stack):
    database, api = stack.database, await stack.create_tenant_client()
    await api.append_exchange("Hello.")
    await database.execute("DELETE FROM turnkeep.outbox_events")
    [conversation] = await anext(rebuild.iterate_conversation_pages(database, api.tenant.user_id_bounds, 10, None))
    await rebuild.reset_watermarks(database, api.tenant.id, conversation, ["extract"])
    [event] = await events.poll_ready_events(database, 8)
    assert event.workload.is_bulk

    [leased_event] = await events.claim_events(database, [event], lease=1, duration=LEASE_DURATION)
    await api.append_exchange(URGENT_TEXT)
    assert not (await events.load_event_state(database, stack.settings, leased_event)).is_bulk
    assert await events.poll_ready_events(database, 8) == []
    assert await events.claim_events(database, [event], lease=2, duration=LEASE_DURATION) == []

    await events.renew_leases(database, [leased_event], timedelta(0))
    await rebuild.reset_watermarks(database, api.tenant.id, conversation, ["extract"])
    [event] = await events.poll_ready_events(database, 8)
    assert not event.workload.is_bulk
