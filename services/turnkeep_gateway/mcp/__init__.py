"""The Model Context Protocol endpoint, which serves one user's memory as tools.

`RequestMiddleware` has authenticated and admitted the request, and has read its body, as it does for the REST API.
"""

import asyncio
from typing import TYPE_CHECKING

from fastapi import APIRouter, Request, Response

from turnkeep.errors import BadRequest
from turnkeep_core.application.assistant_memory import AssistantMemory
from turnkeep_core.domain.identifiers import UserRef, validate_agent
from turnkeep_core.domain.tenant import Tenant
from turnkeep_gateway.http.admission import MCP_PATH
from turnkeep_gateway.http.disconnect import cancel_on_disconnect
from turnkeep_gateway.http.routing import parse_body
from turnkeep_gateway.proxy.headers import ProxyHeaders

if TYPE_CHECKING:
    from turnkeep_gateway.mcp.server import McpServer

router = APIRouter()

_BINDING_HEADERS = (b"x-user-id", b"x-agent-id")

_server_task: asyncio.Task[McpServer] | None = None


@router.api_route(MCP_PATH, methods=["POST", "GET", "DELETE"], include_in_schema=False)
async def serve_mcp(request: Request) -> Response:
    global _server_task
    memory = _bind_memory(request)
    parse_body(request.scope)  # enforces the JSON limits, which the MCP library does not have
    _server_task = _server_task or asyncio.create_task(asyncio.to_thread(_create_server))
    server = await asyncio.shield(_server_task)
    async with cancel_on_disconnect(request.receive):
        return await server.handle_request(request.scope, memory)


def _bind_memory(request: Request) -> AssistantMemory:
    tenant: Tenant = request.scope["caller"].tenant
    raw_headers = request.scope["headers"]
    headers = ProxyHeaders.from_raw_headers(header for header in raw_headers if header[0] in _BINDING_HEADERS)
    headers.fill_missing_ids(tenant.settings, raw_headers, body={})
    if not headers.user_external_id:
        raise BadRequest(
            "The required header X-User-Id is missing or empty. Add it to the headers in the MCP client's settings.",
            param="X-User-Id",
        )
    user = UserRef.from_external_id(tenant, headers.user_external_id, "X-User-Id")
    return AssistantMemory(request.state.services, user, validate_agent(headers.agent, "X-Agent-Id"))


def _create_server() -> McpServer:
    """Runs in a thread at the first request. Importing the MCP library would slow and enlarge every gateway."""
    from turnkeep_gateway.mcp.server import McpServer

    return McpServer()
