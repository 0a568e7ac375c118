"""Latency of the MCP tools, compared with the same calls to the REST API.

Both are sent with aiohttp, so the difference is the gateway's. The user has 50 memories and 200 turns.
"""

import time
from collections import defaultdict
from statistics import median
from typing import Any

import aiohttp

from bench.harness import open_deployment, open_servers, report_result
from bench.load import seed_conversations

_USER_PATH = "/v1/users/u0"
_MEMORIES_PATH = f"{_USER_PATH}/memories"
_MEMORY_COUNT = 50
_PROTOCOL_VERSION, _HANDSHAKE_VERSION = "2026-07-28", "2025-11-25"
_REST_ROUTES = {
    "add_memory": ("POST", _MEMORIES_PATH),
    "search_memories": ("POST", f"{_MEMORIES_PATH}/search"),
    "list_memories": ("GET", f"{_MEMORIES_PATH}?limit={_MEMORY_COUNT}"),
    "search_conversations": ("POST", f"{_USER_PATH}/search"),
    "update_memory": ("PATCH", _MEMORIES_PATH + "/{id}"),
    "delete_memory": ("DELETE", _MEMORIES_PATH + "/{id}"),
}
_INTERFACES = ("REST", _PROTOCOL_VERSION, _HANDSHAKE_VERSION)


async def run_benchmark(round_count: int = 100) -> None:
    async with open_servers() as servers, open_deployment(servers) as deployment:
        deployment.stack.start_worker()
        await seed_conversations(deployment.target, conversation_count=20, user_count=1)
        await deployment.api.flush_user(_USER_PATH)
        query = (await deployment.api.get_messages(f"{_USER_PATH}/conversations/c0"))[0]["content"][:40]
        latencies_ms: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

        async def time_call(interface: str, name: str, **arguments: str) -> Any:
            start_time = time.perf_counter()
            if interface == "REST":
                result = await _call_route(session, name, arguments)
            else:
                result = await _call_tool(session, interface, name, arguments)
            latencies_ms[name, interface].append(1000 * (time.perf_counter() - start_time))
            return result

        async with deployment.target.create_session() as session:
            for index in range(_MEMORY_COUNT):
                await _call_route(session, "add_memory", {"text": f"Keeps plant number {index} on the balcony"})
            rss_mb = deployment.target.rss_mb
            await time_call(_PROTOCOL_VERSION, "list_memories")
            first_call_ms = latencies_ms.pop(("list_memories", _PROTOCOL_VERSION))[0]
            added_mb = deployment.target.rss_mb - rss_mb
            report_result("First call, which loads the library", f"{first_call_ms:,.0f} ms, {added_mb:.0f} MB")

            for _ in range(round_count):
                for interface in _INTERFACES:
                    memory_id = (await time_call(interface, "add_memory", text="Has a dog named Biscuit"))["id"]
                    await time_call(interface, "search_memories", query="dog")
                    await time_call(interface, "list_memories")
                    await time_call(interface, "search_conversations", query=query)
                    await time_call(interface, "update_memory", id=memory_id, text="Has a cat named Biscuit")
                    await time_call(interface, "delete_memory", id=memory_id)

    for name in _REST_ROUTES:
        rest_ms, mcp_ms, handshake_ms = (median(latencies_ms[name, interface]) for interface in _INTERFACES)
        report_result(
            f"{name}, median", f"REST {rest_ms:.1f} ms, MCP {mcp_ms:.1f}, MCP {_HANDSHAKE_VERSION} {handshake_ms:.1f}"
        )


async def _call_route(session: aiohttp.ClientSession, name: str, arguments: dict[str, str]) -> Any:
    method, path = _REST_ROUTES[name]
    body = {field: value for field, value in arguments.items() if field != "id"}
    async with session.request(method, path.format_map(arguments), json=body or None) as response:
        return await response.json()


async def _call_tool(session: aiohttp.ClientSession, version: str, name: str, arguments: dict[str, str]) -> Any:
    headers = {
        "Accept": "application/json",
        "X-User-Id": "u0",
        "MCP-Protocol-Version": version,
        "Mcp-Method": "tools/call",
        "Mcp-Name": name,
    }
    params: dict[str, Any] = {"name": name, "arguments": arguments}
    if version == _PROTOCOL_VERSION:
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": version,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    async with session.post("/mcp", json=request, headers=headers) as response:
        return (await response.json())["result"]["structuredContent"]  # an error has none
