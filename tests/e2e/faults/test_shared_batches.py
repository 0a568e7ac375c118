"""Appends are batched into shared PostgreSQL round trips. One append must not fail or block the others."""

import asyncio

import pytest

from tests.support.api import CONVERSATION_PATH, build_path, build_user_message, get_contents
from tests.support.stored_rows import open_lock_transaction
from tests.support.waiting import wait_until
from turnkeep_core.domain.identifiers import UserRef

COUNT_LOCK_WAITS_SQL = "SELECT count(*) FROM pg_locks WHERE NOT granted"


def append_for_other_users(api, user_count=40):
    paths = [build_path(f"other-{index}", "chat") for index in range(user_count)]
    return asyncio.gather(*(api.append_exchange("Hello.", path=path) for path in paths))


def post_turn(api, text, headers=None, **fields):
    body = {"messages": [build_user_message(text)], **fields}
    return api.post(f"{CONVERSATION_PATH}/turns", json=body, headers=headers)


async def test_turn_rejected_by_postgres_does_not_fail_its_batch(environment, api):
    database = environment.stack.database
    await database.execute("ALTER TABLE turnkeep.turns ADD CONSTRAINT reject_id CHECK (external_id <> 'rejected')")
    try:
        earlier_seqs, rejected_response, later_seqs = await asyncio.gather(
            append_for_other_users(api), post_turn(api, "Hello.", id="rejected"), append_for_other_users(api)
        )
    finally:
        await database.execute("ALTER TABLE turnkeep.turns DROP CONSTRAINT reject_id")
    assert rejected_response.status_code == 500
    assert sorted(earlier_seqs + later_seqs) == [1] * 40 + [2] * 40
    assert await api.get_messages() == []


async def test_idempotency_key_repeated_within_a_batch_stores_one_turn(api):
    seqs, *responses = await asyncio.gather(
        append_for_other_users(api),
        *(post_turn(api, text, headers={"Idempotency-Key": "repeated"}) for text in ["one", "two"] * 10),
    )
    assert seqs == [1] * 40
    assert sorted(response.status_code for response in responses) == [201] * 10 + [409] * 10
    assert len(await api.list_turns()) == 1


@pytest.mark.parametrize(
    ("user_exists", "lock_sql"),
    [
        pytest.param(True, "SELECT turnkeep.lock_user($1, $2)", id="existing user"),
        pytest.param(False, "SELECT turnkeep.lock_user($1, $2)", id="uncommitted user"),
        pytest.param(
            True,
            "SELECT 1 FROM turnkeep.conversations WHERE (tenant_id, user_id) = ($1, $2) FOR UPDATE",
            id="conversation locked by the cascade",
        ),
    ],
)
async def test_append_waiting_for_a_lock_does_not_block_other_requests(environment, api, user_exists, lock_sql):
    database = environment.stack.database
    if user_exists:
        await api.append_exchange("Before.")

    async with open_lock_transaction(database) as session:
        await session.execute(lock_sql, api.tenant.id, UserRef.from_external_id(api.tenant, "ann").id)
        blocked_append = asyncio.create_task(post_turn(api, "Waiting."))
        await wait_until(lambda: database.fetchval(COUNT_LOCK_WAITS_SQL))
        assert await append_for_other_users(api, 8) == [1] * 8
        assert get_contents(await api.get_messages()) == (["Before.", "Noted."] if user_exists else [])
        was_still_blocked = not blocked_append.done()

    assert (await blocked_append).status_code == 201
    assert was_still_blocked
