"""The OpenAI-compatible routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Request, Response

from turnkeep.errors import BadRequest
from turnkeep_core.application.container import Services
from turnkeep_gateway.http.routing import create_router
from turnkeep_gateway.proxy import open_upstream
from turnkeep_gateway.proxy.chat_reader import ChatReplyReader
from turnkeep_gateway.proxy.chat_request import ChatRequest
from turnkeep_gateway.proxy.forwarding import forward_request, get_upstream
from turnkeep_gateway.proxy.headers import ProxyHeaders
from turnkeep_gateway.proxy.provider_call import ProviderCall
from turnkeep_gateway.proxy.response import ProxyResponse
from turnkeep_gateway.proxy.responses_request import ResponsesRequest

router = create_router("Chat")

_COMMON_PROPERTIES = {
    "model": {"type": "string", "description": "Defaults to the server's `TURNKEEP_MODEL` setting."},
    "stream": {"type": "boolean"},
}
_CHAT_REQUEST_BODY = {
    "schema": {
        "type": "object",
        "required": ["messages"],
        "properties": {"messages": {"type": "array", "minItems": 1, "items": {"type": "object"}}} | _COMMON_PROPERTIES,
    },
    "example": {"messages": [{"role": "user", "content": "我姓陈，以后叫我老陈就行。"}]},
}
_RESPONSES_REQUEST_BODY = {
    "schema": {
        "type": "object",
        "properties": {
            "input": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "object"}}]},
            "instructions": {"type": "string"},
            "previous_response_id": {"type": "string", "description": "The id of a response in this conversation."},
            "conversation": {"type": "string", "description": "Can stand for `X-Conversation-Id`."},
            **_COMMON_PROPERTIES,
        },
    },
    "example": {"input": "我姓陈，以后叫我老陈就行。"},
}
_METHODS = ["GET", "POST", "DELETE"]


@asynccontextmanager
async def open_proxy_state(services: Services) -> AsyncIterator[dict[str, object]]:
    async with open_upstream(services.settings) as upstream:
        yield {"upstream": upstream, "rejection_counts": {}}


def _document_proxy_route(request_body: object) -> dict[str, Any]:
    return {
        "responses": {200: {"description": "The provider's response", "content": {"text/event-stream": {}}}},
        "openapi_extra": {
            "parameters": ProxyHeaders.build_openapi_parameters(),
            "requestBody": {"required": True, "content": {"application/json": request_body}},
        },
    }


@router.post("/chat/completions", **_document_proxy_route(_CHAT_REQUEST_BODY))
async def complete_chat(request: Request) -> Response:
    """Create an OpenAI-compatible chat completion.

    Adds the user's memory to `messages`, forwards the request to the model provider and returns its response.
    The turn is stored before the response ends.
    """
    return await forward_request(request.scope, ChatRequest)


@router.post("/responses", **_document_proxy_route(_RESPONSES_REQUEST_BODY))
async def create_response(request: Request) -> Response:
    """Create a response with the OpenAI Responses API.

    Adds the user's memory to `input`, forwards the request to the provider's Responses endpoint and returns its
    response. Turnkeep resolves `previous_response_id`, `conversation` and `item_reference`. The turn is stored before
    the response ends.
    """
    return await forward_request(request.scope, ResponsesRequest)


@router.get("/models")
async def list_models(request: Request) -> Response:
    """List the models that the provider offers."""
    return ProxyResponse(ProviderCall(get_upstream(request.scope), "/models", ChatReplyReader()))


@router.get("/responses", include_in_schema=False)
@router.api_route("/responses/{path:path}", methods=_METHODS, include_in_schema=False)
@router.post("/conversations", include_in_schema=False)
@router.api_route("/conversations/{path:path}", methods=_METHODS, include_in_schema=False)
async def refuse_responses() -> Response:
    raise BadRequest(
        "Of the Responses API, Turnkeep serves only POST /v1/responses over HTTP: not WebSocket, and not the routes "
        "that manage stored responses and conversations. Choose any id for `conversation`, and read or delete its "
        "turns under /v1/users/{user}/conversations.",
        code="unsupported_route",
    )
