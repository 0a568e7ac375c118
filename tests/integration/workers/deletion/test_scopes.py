"""The data that each erasure scope deletes, and the data that it preserves."""

import json

import pytest

from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path, get_contents
from tests.support.stored_rows import reset_extraction
from tests.support.traces import find_stores_containing, list_tables
from tests.support.waiting import wait_until
from turnkeep_core.repositories import erasures
from turnkeep_core.repositories.deletion.cascade import CASCADE_RULES

pytestmark = pytest.mark.usefixtures("pattern_extractor")

BOB_CONVERSATION_PATH = build_path("bob", "chat")


async def seed_conversations(api, marker):
    """Store `marker` in turn 7 of 11, so that the second summary contains it and the first does not."""
    for number in range(1, 12):
        text = f"Please remember {marker}." if number == 7 else f"question {number}"
        await api.append_exchange(text, id=f"turn-{number}", key=f"key-{number}", metadata={"text": text})
        if number == 5:
            await api.flush_user()
    await api.append_exchange("Please remember my locker.", path=BOB_CONVERSATION_PATH)
    await api.flush_user()
    await api.flush_user(build_path("bob"))
    await api.get_context()


async def dump_read_responses(api, marker):
    search_response = await api.request_json("POST", f"{USER_PATH}/search", {"query": marker})
    return json.dumps(
        [
            await api.get_context(),
            await api.get_messages(),
            await api.list_turns(),
            await api.list_facts(history=True),
            search_response,
        ]
    )


@pytest.mark.parametrize(
    ("target", "remaining_turn_count"),
    [
        (f"{CONVERSATION_PATH}/turns/7", 10),
        (f"{CONVERSATION_PATH}/turns?from=7", 6),
        (f"{CONVERSATION_PATH}/turns", 0),
        (CONVERSATION_PATH, 0),
        (USER_PATH, 0),
        ("replace", 7),
    ],
)
async def test_erasure_deletes_its_scope_from_every_store_and_preserves_other_data(
    api, stack, marker, target, remaining_turn_count
):
    async def is_marker_stored():  # the cache is filled after the response
        return await find_stores_containing(stack, marker) >= {"turns", "summaries", "statements", "redis"}

    await seed_conversations(api, marker)
    await wait_until(is_marker_stored)

    if target == "replace":
        await api.append_exchange("something else", id="turn-7")
        (receipt,) = await api.list_all("/v1/erasures", user="ann")
    else:
        receipt = await api.request_json("DELETE", target)
    assert marker not in await dump_read_responses(api, marker)
    receipt = await api.wait_for_receipt(receipt)

    assert await find_stores_containing(stack, marker) == set()
    assert receipt["remaining"] == 0
    assert receipt["removed"]["facts"] == 1
    erased_turn_count = 11 - remaining_turn_count + (target == "replace")
    assert receipt["removed"]["turns"] == erased_turn_count
    assert receipt["removed"]["index_entries"] == erased_turn_count
    assert len(await api.list_turns()) == remaining_turn_count
    assert await api.list_facts(build_path("bob")) == [("notes", "my locker")]
    assert len(await api.get_messages(BOB_CONVERSATION_PATH)) == 2


async def test_user_erasure_deletes_external_ids_from_every_store(api, stack, marker):
    await api.append_exchange("Please remember this.", path=build_path(marker, marker))
    await api.request_json("PUT", f"{build_path(marker)}/facts/{marker}", {"value": marker})
    await api.flush_user(build_path(marker))
    await api.get_context(build_path(marker, marker))
    receipt = await api.erase_and_wait(build_path(marker))
    assert await find_stores_containing(stack, marker) == set()
    assert marker not in json.dumps(receipt)
    assert [erasure["id"] for erasure in await api.list_all("/v1/erasures", user=marker)] == [receipt["id"]]


async def test_tenant_erasure_deletes_its_data_from_every_store(api, stack, marker):
    deleted_api = await stack.create_tenant_client()
    await seed_conversations(deleted_api, marker)
    await api.append_exchange("hello")

    receipt = await erasures.erase_tenant(stack.database, deleted_api.tenant)
    assert marker not in (await deleted_api.get(f"{CONVERSATION_PATH}/messages")).text

    async def get_finished_receipt():
        current_receipt = await erasures.get_receipt(stack.database, None, receipt.id)
        return current_receipt.status == "done" and current_receipt

    assert (await wait_until(get_finished_receipt)).removed["turns"] == 12
    assert await find_stores_containing(stack, marker) == set()
    response = await deleted_api.post(
        f"{CONVERSATION_PATH}/turns", json={"messages": [{"role": "user", "content": "x"}]}
    )
    assert response.status_code == 401
    assert len(await api.list_turns()) == 1


async def test_summary_is_rebuilt_from_checkpoint_before_erased_turn(api, marker, provider):
    await seed_conversations(api, marker)
    await api.erase_and_wait(f"{CONVERSATION_PATH}/turns/7")
    await api.flush_user()
    summary = (await api.get_context())["summary"]
    assert summary["through"] == 10
    assert all(f"question {number}" in summary["text"] for number in (1, 6, 8, 10))
    assert len(provider.summary.calls) == 3


async def test_truncated_statement_is_replaced_in_every_read(api):
    for text in ("hello", "hi", "hey", "Please remember I have two cats.", "bye"):
        await api.append_exchange(text)
    await api.flush_user()
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns?from=4")
    assert await api.append_exchange("Please remember I have two dogs.") == 6
    await api.flush_user()
    assert "cats" not in await dump_read_responses(api, "cats")
    assert await api.list_facts() == [("notes", "I have two dogs")]


@pytest.mark.parametrize("direction", [1, -1])
async def test_erasing_statement_makes_previous_statement_current(api, direction):
    statements = [
        ("march", "I live in Suzhou.", "2026-03-01T00:00:00Z"),
        ("june", "I moved to Chengdu.", "2026-06-01T00:00:00Z"),
    ]
    for conversation, text, created_at in statements[::direction]:
        await api.append_exchange(text, path=build_path("ann", conversation), created_at=created_at)
        await api.flush_user()
    assert await api.list_facts() == [("city", "Chengdu")]
    assert await api.list_facts(history=True) == [("city", "Chengdu"), ("city", "Suzhou")]
    await api.get_context()

    await api.request_json("DELETE", f"{build_path('ann', 'june')}/turns/1")
    assert await api.list_facts(history=True) == [("city", "Suzhou")]
    assert "Suzhou" in (await api.get_context())["messages"][0]["content"]


async def test_erased_fact_is_restored_only_by_new_statement(api, stack):
    await api.append_exchange("I live in Suzhou.")
    await api.append_exchange("Please remember the milk.")
    await api.request_json("PUT", f"{USER_PATH}/facts/city", {"value": "Xi'an"})
    await api.flush_user()

    assert (await api.erase_and_wait(f"{USER_PATH}/facts/city"))["removed"]["facts"] == 2
    await reset_extraction(stack.database, api.tenant)
    await api.flush_user()
    assert await api.list_facts(history=True) == [("notes", "the milk")]

    await api.append_exchange("I live in Suzhou.")
    await api.flush_user()
    assert ("city", "Suzhou") in await api.list_facts()


async def test_clearing_turns_preserves_settings_and_seq_but_deleting_conversation_resets_them(api):
    await api.request_json("PUT", CONVERSATION_PATH, {"tier": "temporary", "metadata": {"title": "x"}})
    await api.append_exchange("one")
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns")
    assert await api.append_exchange("two") == 2
    assert get_contents(await api.get_messages())[0] == "two"
    assert (await api.request_json("GET", CONVERSATION_PATH))["metadata"] == {"title": "x"}

    await api.request_json("DELETE", CONVERSATION_PATH)
    assert await api.append_exchange("three") == 1
    assert (await api.request_json("GET", CONVERSATION_PATH))["tier"] == "standard"


async def test_bulk_erasure_reports_zero_counts_for_unknown_user(api):
    await api.append_exchange("hello", path=build_path("007", "chat"))
    receipts = (await api.request_json("POST", "/v1/erasures", {"users": ["7", "007"]}))["data"]
    assert [(await api.wait_for_receipt(receipt))["removed"]["turns"] for receipt in receipts] == [0, 1]


@pytest.mark.parametrize(
    "target",
    [
        f"{CONVERSATION_PATH}/turns?form=2",
        f"{CONVERSATION_PATH}/turns?from=",
        f"{CONVERSATION_PATH}/turns?from=0",
        f"{CONVERSATION_PATH}/turns?from=2&from=1",
        f"{CONVERSATION_PATH}/turns/",
        f"{USER_PATH}/conversations/",
        f"{USER_PATH}?conversation=chat",
        f"{USER_PATH}/facts/",
        "/v1/users/ann%2Fconversations%2Fchat",
    ],
)
async def test_delete_with_malformed_filter_deletes_nothing(api, target):
    await api.append_exchange("hello")
    assert (await api.delete(target)).is_client_error
    assert len(await api.list_turns()) == 1


async def test_every_table_with_user_data_is_covered_by_cascade(stack):
    tables_without_user_data = {"migrations", "tenants", "api_keys", "erasures", "cleanups"}
    tables_without_user_data |= {"activity", "activity_sample_state", "workers", "webhooks"}
    tables_cleared_at_delivery = {"webhook_deliveries"}
    tables_cleared_at_request = {"users"}
    cascade_tables = {rule.table for rule in CASCADE_RULES}
    foreign_key_tables = await stack.database.fetchval(
        """
        SELECT array_agg(relname) FROM pg_constraint JOIN pg_class ON pg_class.oid = conrelid
        WHERE confrelid = 'turnkeep.conversations'::regclass AND confdeltype = 'c'
        """
    )
    covered_tables = cascade_tables | set(foreign_key_tables) | tables_cleared_at_request | tables_without_user_data
    covered_tables |= tables_cleared_at_delivery
    assert set(await list_tables(stack.database)) - covered_tables == set()


async def test_truncation_counts_deleted_summaries_and_triggers_no_early_summary(api):
    for number in range(9):
        await api.append_exchange(f"question {number}")
        await api.flush_user()
    assert (await api.erase_and_wait(f"{CONVERSATION_PATH}/turns?from=2"))["removed"]["summaries"] == 1
    await api.append_exchange("again")
    await api.flush_user()
    assert (await api.get_context())["summary"]["through"] == 1
