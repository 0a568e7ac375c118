"""A search that is blocked or fails never fails a prompt, and never exhausts the connection pool."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from datetime import datetime, timedelta

import asyncpg
import pytest

from tests.support.api import USER_PATH, build_path, build_user_message, get_contents
from tests.support.stack import create_database, open_stack
from tests.support.timeouts import EXTENDED_TIMEOUTS, REAL_TIMEOUTS
from tests.support.waiting import wait_until

STATEMENT, QUESTION = "My dog Biscuit is afraid of thunder", "Why is my dog afraid?"
NEW_CONVERSATION_PATH = build_path("ann", "new")
COUNT_BLOCKED_BACKENDS_SQL = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)


@pytest.fixture(scope="module")
async def stack(tmp_path_factory, postgres, valkey, shared_provider):
    directory, database_url = tmp_path_factory.mktemp("search"), await create_database(postgres.url)
    async with open_stack(
        directory,
        database_url,
        valkey.url,
        shared_provider.environment,
        timeouts=EXTENDED_TIMEOUTS,
        database_connections=4,
        log_level="debug",
    ) as stack:
        await stack.start_gateway()
        yield stack


@pytest.fixture
async def api(stack, provider):
    api = await stack.create_tenant_client()
    await api.append_exchange(STATEMENT)
    return api


@pytest.fixture(scope="module")
async def timeout_gateway(stack):
    return await stack.start_gateway(timeouts=REAL_TIMEOUTS)


@pytest.fixture
async def timeout_api(stack, api, timeout_gateway):
    """A client with the tenant of `api`, for a gateway whose recall has its real timeout."""
    return await stack.create_client(api.key, api.tenant, timeout_gateway.url)


@asynccontextmanager
async def lock_index(stack):
    connection = await asyncpg.connect(stack.environment["TURNKEEP_DATABASE_URL"])
    try:
        await connection.execute("BEGIN; LOCK TABLE turnkeep.index_entries")
        yield
    finally:
        await connection.close()


def post_chat(api, user="ann"):
    headers = {"X-User-Id": user, "X-Conversation-Id": "new", "X-Memory": "read"}
    return api.request_json(
        "POST", "/v1/chat/completions", {"messages": [build_user_message(QUESTION)]}, headers=headers
    )


async def test_proxy_reports_omitted_recall_in_a_header(stack, timeout_api):
    headers = {"X-User-Id": "ann", "X-Conversation-Id": "new", "X-Memory": "read"}
    async with lock_index(stack):
        response = await timeout_api.post(
            "/v1/chat/completions", json={"messages": [build_user_message(QUESTION)]}, headers=headers
        )
    assert response.headers["x-turnkeep-recall"] == "omitted"


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (NEW_CONVERSATION_PATH, "Hi there, nice to meet you"),
        (build_path("ann", "chat"), QUESTION),
        (build_path("bob", "new"), QUESTION),
    ],
    ids=["greeting", "all turns in the window", "new user"],
)
async def test_index_is_not_read_if_nothing_can_be_recalled(stack, api, path, text):
    async with lock_index(stack):
        assert not (await api.get_context(path, input=text))["recall_omitted"]


async def test_recall_is_omitted_while_the_index_is_locked(stack, api, timeout_api, provider):
    for index in range(20):
        await api.append_exchange(STATEMENT, path=build_path(str(index), "chat"))
    async with lock_index(stack):
        context, *_ = await asyncio.gather(
            timeout_api.get_context(NEW_CONVERSATION_PATH, input=QUESTION),
            *(post_chat(timeout_api, str(index)) for index in range(20)),
        )
        assert await timeout_api.append_exchange("Writes continue.") == 2
        await wait_for_blocked_backends(stack, 0)
    assert context["recall_omitted"]
    assert context["messages"] == [build_user_message(QUESTION)]
    assert 'turnkeep_omitted_recalls_total{cause="timeout"} 0.0' not in (await timeout_api.get("/metrics")).text

    await post_chat(api)
    assert STATEMENT in provider.chat.calls[-1].text
    assert not (await api.get_context(NEW_CONVERSATION_PATH, input=QUESTION))["recall_omitted"]


async def test_recall_is_omitted_if_the_search_fails(stack, api, provider):
    await stack.database.execute("ALTER TABLE turnkeep.index_entries RENAME TO missing_entries")
    try:
        await post_chat(api)
        context = await api.get_context(NEW_CONVERSATION_PATH, input=QUESTION)
    finally:
        await stack.database.execute("ALTER TABLE turnkeep.missing_entries RENAME TO index_entries")
    assert provider.chat.calls[-1].messages == [build_user_message(QUESTION)]
    assert context["recall_omitted"]
    assert 'turnkeep_omitted_recalls_total{cause="error"} 2' in (await api.get("/metrics")).text


async def test_recall_does_not_wait_behind_another_tenants_searches(stack, api):
    busy_api, search_count = await stack.create_tenant_client(), 90
    for index in range(30):
        await busy_api.append_exchange(f"note {index} " * 300, path=build_path(str(index % 3), "chat"))

    async with lock_index(stack):
        search_tasks = [
            asyncio.create_task(busy_api.post(f"{build_path(str(index % 3))}/search", json={"query": "note"}))
            for index in range(search_count)
        ]
        await wait_for_blocked_backends(stack, 2)
        assert await api.append_exchange("Writes continue.") == 2
        assert await stack.database.fetchval(COUNT_BLOCKED_BACKENDS_SQL) <= 2
    response = await api.post(f"{NEW_CONVERSATION_PATH}/context", json={"input": QUESTION})
    assert get_contents(response.json()["recalled"]) == [STATEMENT]
    assert {response.status_code for response in await asyncio.gather(*search_tasks)} <= {200, 503}
    assert await count_requests_finished_during(stack, response) < search_count // 2


async def count_requests_finished_during(stack, response):
    """Read the gateway's log, because this process may receive a response long after it was sent."""

    def load_entries_by_request_id():
        entries = map(json.loads, stack.log.read_text().rpartition("\n")[0].splitlines())
        return {entry["request_id"]: entry for entry in entries if entry["event"] == "request"}

    request_id = response.headers["X-Turnkeep-Request-Id"]
    request_entry = await wait_until(lambda: load_entries_by_request_id().get(request_id))
    end_time = datetime.fromisoformat(request_entry["timestamp"])
    start_time = end_time - timedelta(seconds=request_entry["seconds"])
    end_times = [datetime.fromisoformat(entry["timestamp"]) for entry in load_entries_by_request_id().values()]
    return sum(start_time < other_end_time < end_time for other_end_time in end_times)


async def wait_for_blocked_backends(stack, expected_count):
    async def has_expected_count():
        return await stack.database.fetchval(COUNT_BLOCKED_BACKENDS_SQL) == expected_count

    await wait_until(has_expected_count)


async def count_finished_searches(api, status):
    pattern = rf'turnkeep_request_seconds_count\{{route="search",status="{status}"\}} (.+)'
    return sum(map(float, re.findall(pattern, (await api.get("/metrics")).text)))


async def test_searches_of_disconnected_callers_are_cancelled(stack, api):
    async def has_cancelled_searches():
        return await count_finished_searches(api, 499) >= 2

    async with lock_index(stack):
        tasks = [asyncio.create_task(api.post(f"{USER_PATH}/search", json={"query": "dog"})) for _ in range(10)]
        await wait_for_blocked_backends(stack, 2)
        for task in tasks:
            task.cancel()
        await wait_until(has_cancelled_searches)
        await wait_for_blocked_backends(stack, 0)
