"""An erasure takes precedence over in-flight writes, and does not cover later writes."""

import asyncio

import pytest

from tests.support.api import CONVERSATION_PATH, USER_PATH, get_contents
from tests.support.stored_rows import lock_rows, open_lock_transaction
from tests.support.traces import find_stores_containing
from tests.support.waiting import wait_until
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.redis.cache import build_conversation_key, open_cache
from turnkeep_core.settings import Settings

pytestmark = pytest.mark.usefixtures("pattern_extractor")


@pytest.mark.parametrize("model_task", ["summary", "extraction"])
@pytest.mark.parametrize(
    "target_path", [USER_PATH, CONVERSATION_PATH, f"{CONVERSATION_PATH}/turns", f"{CONVERSATION_PATH}/turns/5"]
)
async def test_in_flight_model_result_is_discarded_after_erasure_and_id_reuse(
    api, stack, provider, marker, model_task, target_path
):
    gate = getattr(provider, model_task).hold_calls()
    for number in range(4):
        await api.append_exchange(f"question {number}")
    await api.append_exchange(f"Please remember {marker}.")
    assert marker in (await gate.wait_for_calls()).text

    receipt = await api.request_json("DELETE", target_path)
    await api.append_exchange("Please remember the milk.")
    await api.wait_for_receipt(receipt)  # the model call is still blocked
    gate.release()
    await api.flush_user()

    assert await find_stores_containing(stack, marker) == set()
    assert await api.list_facts() == [("notes", "the milk")]
    assert get_contents(await api.get_messages())[-2] == "Please remember the milk."


async def test_in_flight_extraction_does_not_restore_erased_fact(api, provider):
    gate = provider.extraction.hold_calls()
    await api.append_exchange("I live in Suzhou.")
    await gate.wait_for_calls()
    await api.erase_and_wait(f"{USER_PATH}/facts/city")
    gate.release()
    await api.flush_user()
    assert await api.list_facts(history=True) == []


async def test_clear_succeeds_while_the_cascade_deletes_its_conversation(api, stack):
    for number in range(5):
        await api.append_exchange(f"question {number}")
    await api.flush_user()
    database, user_id = stack.database, UserRef.from_external_id(api.tenant, "ann").id
    has_no_event_sql = "SELECT count(*) = 0 FROM turnkeep.outbox_events WHERE user_id = $1"
    await wait_until(lambda: database.fetchval(has_no_event_sql, user_id))
    has_waiter_sql = "SELECT count(*) > 0 FROM pg_stat_activity WHERE $1 = ANY (pg_blocking_pids(pid))"

    async with open_lock_transaction(database) as cascade:  # like the cascade, it does not lock the user
        await cascade.execute("DELETE FROM turnkeep.conversations WHERE user_id = $1", user_id)
        clear_task = asyncio.create_task(api.delete(f"{CONVERSATION_PATH}/turns"))
        await wait_until(lambda: clear_task.done() or database.fetchval(has_waiter_sql, cascade.get_server_pid()))
    assert (await clear_task).status_code in (202, 503)  # 503 if this process was slower than the lock timeout


async def test_in_flight_cache_writes_are_discarded_after_purge(api, stack, valkey, marker):
    await api.append_exchange(marker)
    conversation = ConversationRef.from_external_id(UserRef.from_external_id(api.tenant, "ann"), "chat")
    key = build_conversation_key(conversation.user.id, conversation.id)
    async with open_cache(Settings(redis_url=valkey.url)) as cache:
        lease = await cache.acquire_lease(key)
        await api.erase_and_wait(USER_PATH)
        await cache.acquire_lease(key)  # a second reader acquires a lease after the erasure
        cache.fill_entry(key, lease, b"1", b"header", [marker.encode()])
        cache.extend_entry(key, b"1", b"2", marker.encode())
        await cache.read_entry(key)
    assert await find_stores_containing(stack, marker) == set()


async def test_another_worker_finishes_erasure_after_worker_is_killed(new_stack, marker):
    stack = await new_stack()
    await stack.start_gateway()
    api = await stack.create_tenant_client()
    await api.append_exchange(marker)
    await stack.database.execute(
        """
        INSERT INTO turnkeep.turns
        SELECT user_id, conversation_id, generation, arrived_at, created_at, number, 0, false, NULL, NULL, messages
        FROM turnkeep.turns, generate_series(2, 12000) number;
        UPDATE turnkeep.conversations SET last_seq = 12000
        """
    )
    receipt = await api.request_json("DELETE", USER_PATH)
    assert await api.append_exchange("afterwards") == 1
    assert get_contents(await api.get_messages()) == ["afterwards", "Noted."]

    async def get_removed_turn_count():
        return (await api.request_json("GET", f"/v1/erasures/{receipt['id']}"))["removed"]["turns"]

    # The cascade skips the locked row, so the erasure cannot finish before the worker is killed.
    async with open_lock_transaction(stack.database) as connection:
        await lock_rows(connection, api.tenant, "turns", "seq = 12000")
        worker = stack.start_worker()
        await wait_until(get_removed_turn_count)
        worker.kill()
    stack.start_worker()

    assert (await api.wait_for_receipt(receipt))["removed"]["turns"] == 12000
    assert await find_stores_containing(stack, marker) == set()
    assert get_contents(await api.get_messages()) == ["afterwards", "Noted."]
