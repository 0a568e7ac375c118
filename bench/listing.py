"""Latency of a page of one user's 10,000 conversations, and of a search among 100,000 users."""

import asyncio
from functools import partial

from bench.bulk_data import insert_users
from bench.harness import measure_median_ms, open_deployment, open_servers, report_result
from tests.support.api import USER_PATH, ApiClient, build_path

_CONVERSATION_COUNT = 10_000
_USER_COUNT = 100_000
_CONCURRENT_APPENDS = 20
_REQUEST_COUNT = 200
_CONVERSATIONS_PATH = f"{USER_PATH}/conversations"
_QUESTION = "What should I pack for a week of hiking in the mountains? " * 4
_REPLY = "Take light boots, a hat, a rain jacket and two pairs of wool socks. " * 25


async def run_benchmark() -> None:
    async with open_servers() as servers, open_deployment(servers) as deployment:
        api = deployment.api
        await seed_conversations(api)

        recent_path = f"{_CONVERSATIONS_PATH}?order=recent"
        cursor = (await api.request_json("GET", f"{recent_path}&limit=1000"))["next"]
        for label, path in {
            "The 20 most recent": f"{recent_path}&limit=20",
            "The 100 most recent": recent_path,
            "100, after 1,000 more recent ones": f"{recent_path}&cursor={cursor}",
            "The 100 oldest": _CONVERSATIONS_PATH,
            "An agent that has 50": f"{recent_path}&agent=tutor",
            "A tier that has 50": f"{recent_path}&tier=temporary",
        }.items():
            await _report_latency(api, label, path)

        await insert_users(deployment.stack, _USER_COUNT)
        await _report_latency(api, "The 100 most recent, among many users", recent_path)
        await _report_latency(api, "Users, with a query that matches none", "/v1/users?query=nobody")


async def _report_latency(api: ApiClient, label: str, path: str) -> None:
    median_ms = await measure_median_ms(partial(api.request_json, "GET", path), _REQUEST_COUNT)
    report_result(f"{label}, median", f"{median_ms:.2f} ms")


async def seed_conversations(api: ApiClient) -> None:
    """One conversation in 200 has an agent, and another one in 200 is temporary."""

    async def append_exchanges(first_index: int) -> None:
        for index in range(first_index, _CONVERSATION_COUNT, _CONCURRENT_APPENDS):
            fields = {0: {"agent": "tutor"}, 1: {"tier": "temporary"}}.get(index % 200, {})
            await api.append_exchange(_QUESTION, _REPLY, path=build_path("ann", f"chat-{index}"), **fields)

    await asyncio.gather(*map(append_exchanges, range(_CONCURRENT_APPENDS)))
