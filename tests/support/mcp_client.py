"""The official MCP client, connected to a gateway."""

import json
from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support.waiting import TIMEOUT_SECONDS


class McpClient(Client):
    async def get_result(self, name, /, **arguments):
        """Return the result of a call that must succeed."""
        result = await self.call_tool(name, arguments)
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def get_error(self, name, /, **arguments):
        """Return the message of a call that must be a tool error."""
        result = await self.call_tool(name, arguments)
        assert result.is_error, result.content
        return result.content[0].text

    async def list_memory_texts(self):
        return sorted(memory["text"] for memory in (await self.get_result("list_memories"))["memories"])

    async def search_message_texts(self, query):
        return [message["text"] for message in (await self.get_result("search_conversations", query=query))["messages"]]


@asynccontextmanager
async def connect_mcp(api, user="ann", agent=None, *, mode="2026-07-28", headers=None):
    """`mode` is "legacy" for the `initialize` handshake of the protocol versions up to 2025-11-25, or "auto"."""
    binding_headers = {"X-User-Id": user} | ({"X-Agent-Id": agent} if agent else {})
    all_headers = {"Authorization": f"Bearer {api.key}", **binding_headers, **(headers or {})}
    async with (
        httpx2.AsyncClient(headers=all_headers, timeout=TIMEOUT_SECONDS, verify=False) as http_client,
        McpClient(streamable_http_client(f"{api.url}/mcp", http_client=http_client), mode=mode) as client,
    ):
        yield client


def build_rpc_request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def post_rpc(api, body, user="ann", headers=None):
    """Send `body`, which is bytes or a JSON value, as a client of an earlier protocol version does."""
    default_headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    content = body if isinstance(body, bytes) else json.dumps(body)
    return api.post("/mcp", content=content, headers=default_headers | {"X-User-Id": user} | (headers or {}))
