"""A request for one user reaches one node, without a two-phase commit."""

import asyncio

from tests.e2e.deployment.traffic import SimulatedUser
from tests.support import citus
from tests.support.api import build_user_message
from tests.support.provider import CHAT_MODEL
from tests.support.routes import list_routes

# Citus records each prepared transaction in pg_dist_transaction, until its recovery task deletes the row.
READ_COUNTERS_SQL = """
SELECT query_execution_multi_shard AS multi_shard_query_count,
    (SELECT array_agg(gid ORDER BY gid) FROM pg_dist_transaction) AS prepared_transactions
FROM citus_stat_counters WHERE name = current_database()
"""

CONVERSATION = "/v1/users/{user}/conversations/{conversation}"
TURN = {"messages": [build_user_message("I live in Lima.")]}

# In the order in which they are sent.
BODIES_BY_ROUTE = {
    f"PUT {CONVERSATION}": {"ttl_seconds": 5000},
    f"POST {CONVERSATION}/turns": TURN,
    f"PATCH {CONVERSATION}": {"title": "Other", "ttl_seconds": 6000},
    f"POST {CONVERSATION}/context": {"input": "Where is Lima?", "recall": True},
    "PUT /v1/users/{user}/facts/{key}": {"value": "other"},
    "POST /v1/users/{user}/memories": {"text": "Has a cat"},
    "PATCH /v1/users/{user}/memories/{id}": {"text": "Has a dog"},
    "POST /v1/users/{user}/search": {"query": "Lima"},
    "POST /v1/users/{user}/memories/search": {"query": "dog"},
    "PATCH /v1/users/{user}": {"memory_enabled": True},
}
EXEMPT_ROUTES = {
    "GET /v1/users/{user}/diagnosis",  # it compares the user with the tenant's other users
    "POST /v1/users/{user}/flush",  # it waits for a worker
}


async def read_counters(server_urls):
    """Return the counters of each server. A function that runs on a node increments those of that node."""
    counters = []
    for url in server_urls:
        async with citus.connect(url) as connection:
            counters.append(dict(await connection.fetchrow(READ_COUNTERS_SQL)))
    return counters


async def start_counted_gateway(stack, lock_connection):
    """Return a client and the servers' URLs. The gateway runs no query in the background that spans nodes."""
    server_urls = await citus.list_server_urls(stack.environment["TURNKEEP_DATABASE_URL"])
    await citus.execute_on_servers(
        server_urls, f"ALTER DATABASE {server_urls[0].name} SET citus.enable_stat_counters = on"
    )
    await lock_connection.execute("BEGIN; SELECT 1 FROM turnkeep.activity_sample_state FOR UPDATE")
    await stack.start_gateway()
    api = await stack.create_tenant_client()
    await stack.database.execute("SELECT recover_prepared_transactions()")  # deletes the rows of the tenant's creation
    return api, server_urls


async def test_each_route_of_one_user_queries_one_shard_without_a_two_phase_commit(new_stack):
    stack = await new_stack(scripted=True)
    async with citus.connect(stack.environment["TURNKEEP_DATABASE_URL"]) as lock_connection:
        api, server_urls = await start_counted_gateway(stack, lock_connection)
        user_routes = {repr(route) for route in await list_routes(api) if "{user}" in route.template} - EXEMPT_ROUTES
        reads = sorted(route for route in user_routes if route.startswith("GET"))
        deletions = sorted((route for route in user_routes if route.startswith("DELETE")), key=len, reverse=True)
        assert {*BODIES_BY_ROUTE, *reads, *deletions} == user_routes

        counters, memory_id = await read_counters(server_urls), None
        for route in (*BODIES_BY_ROUTE, *reads, *deletions):
            method, template = route.split()
            path = template.format(user="ann", conversation="chat", seq=1, key="notes", agent="tutor", id=memory_id)
            response = await api.request(method, path, json=BODIES_BY_ROUTE.get(route))
            assert response.is_success, f"{route}: {response.text}"
            if route == "POST /v1/users/{user}/memories":
                memory_id = response.json()["id"]
            assert await read_counters(server_urls) == counters, route

        headers = {"X-User-Id": "ann", "X-Conversation-Id": "chat", "X-Turn-Id": "first"}
        for _ in range(2):  # the second request regenerates the reply
            await api.request_json("POST", "/v1/chat/completions", TURN | {"model": CHAT_MODEL}, headers=headers)
        assert await read_counters(server_urls) == counters

        await api.request_json("GET", "/v1/users")
        assert await read_counters(server_urls) != counters  # the counters do detect a query that spans shards


async def test_concurrent_requests_of_many_users_need_no_two_phase_commit(new_stack):
    stack = await new_stack()
    async with citus.connect(stack.environment["TURNKEEP_DATABASE_URL"]) as lock_connection:
        api, server_urls = await start_counted_gateway(stack, lock_connection)
        counters = await read_counters(server_urls)
        await asyncio.gather(*(SimulatedUser(api).append_and_verify_turns(3) for _ in range(24)))
        assert await read_counters(server_urls) == counters
