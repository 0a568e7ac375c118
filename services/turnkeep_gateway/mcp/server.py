"""Connects the tools to the official MCP library. No state outlives a request, so any process can serve any call.

An error that the model can correct, such as an invalid argument, is the tool's result. Any other is raised from
`handle_request`, so that it has the same HTTP status, log entry and metrics as in the REST API.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from pydantic import BaseModel, ValidationError
from starlette.responses import Response
from starlette.types import Message, Scope

from turnkeep import limits
from turnkeep.errors import BadRequest, Conflict, NotFound
from turnkeep_core.application.assistant_memory import AssistantMemory
from turnkeep_core.observability import tracing
from turnkeep_gateway.http.responses import convert_validation_errors
from turnkeep_gateway.mcp.schemas import describe_tool
from turnkeep_gateway.mcp.tools import INSTRUCTIONS, TOOLS, Tool


@dataclass
class _Exchange:
    """One HTTP request, whose body is already in memory, and the library's response to it."""

    request_body: bytes | None  # None once the library has read it
    memory: AssistantMemory
    response: Response
    error: Exception | None = None

    async def receive(self) -> Message:
        if (body := self.request_body) is None:  # the library waits for a disconnect, which cancels the whole request
            return await asyncio.Future[Message]()
        self.request_body = None
        return {"type": "http.request", "body": body, "more_body": False}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.response.status_code, self.response.raw_headers = message["status"], message["headers"]
        else:
            self.response.body = bytes(self.response.body) + message.get("body", b"")


class McpServer:
    def __init__(self) -> None:
        self._descriptions = {name: describe_tool(name, tool) for name, tool in TOOLS.items()}
        self._server = Server(
            "turnkeep",
            version=version("turnkeep"),
            title="Turnkeep",
            instructions=INSTRUCTIONS,
            on_list_tools=self._list_tools,
            on_call_tool=_call_tool,
            get_tool_input_schema=lambda _name: None,  # no argument is mirrored in an `Mcp-Param-` header
        )
        self._server.middleware.clear()  # the library's spans can contain the caller's text

    async def handle_request(self, scope: Scope, memory: AssistantMemory) -> Response:
        exchange = _Exchange(scope["body"], memory, Response())
        # The Host and Origin checks stay off. They protect servers without authentication from DNS rebinding, whereas
        # a web page does not have the API key.
        manager = StreamableHTTPSessionManager(
            self._server, stateless=True, json_response=True, max_request_body_size=limits.MAX_BODY_BYTES
        )
        async with manager.run():
            await manager.handle_request({**scope, "exchange": exchange}, exchange.receive, exchange.send)
        if exchange.error:
            raise exchange.error
        return exchange.response

    async def _list_tools(self, _context: object, _params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(self._descriptions.values()))


async def _call_tool(context: ServerRequestContext[Any], params: types.CallToolRequestParams) -> types.CallToolResult:
    if (tool := TOOLS.get(params.name)) is None:
        raise MCPError(types.INVALID_PARAMS, f"Unknown tool. The tools are: {', '.join(TOOLS)}.")
    assert context.request
    exchange: _Exchange = context.request.scope["exchange"]
    attributes = {"mcp.method.name": context.method, "gen_ai.tool.name": params.name}
    carrier = {name: value for name, value in (context.meta or {}).items() if isinstance(value, str)}
    try:
        with tracing.start_server_span(f"{context.method} {params.name}", attributes, carrier):
            result = await _run_tool(tool, exchange.memory, params.arguments or {})
    except (BadRequest, NotFound, Conflict) as error:
        return types.CallToolResult(content=[types.TextContent(text=error.message)], is_error=True)
    except Exception as error:  # noqa: BLE001 - `handle_request` raises it
        exchange.error = error
        return types.CallToolResult(content=[], is_error=True)
    # As a JSON string, stored text cannot end its field or imitate another result.
    return types.CallToolResult(
        content=[types.TextContent(text=result.model_dump_json(exclude_none=True))],
        structured_content=result.model_dump(exclude_none=True),
    )


async def _run_tool(tool: Tool, memory: AssistantMemory, raw_arguments: Mapping[str, Any]) -> BaseModel:
    if tool.effect != "erase":  # as in the REST API, an erasure never waits for other traffic
        await memory.services.rate_limiter.count_request(memory.user.tenant, memory.user)
    try:
        arguments = tool.arguments_type.model_validate(raw_arguments)
    except ValidationError as error:
        raise convert_validation_errors(error.errors()) from None
    return await tool.run(memory, arguments)
