"""Searching a user's messages and memories."""

from fastapi import Request
from pydantic import Field

from turnkeep import limits
from turnkeep.errors import BadRequest
from turnkeep.models import Hit, Memory, Page
from turnkeep_core.application import memory_search
from turnkeep_core.domain.identifiers import ConversationRef, validate_agent
from turnkeep_gateway.http.dependencies import ServicesDep, UserDep
from turnkeep_gateway.http.disconnect import cancel_on_disconnect
from turnkeep_gateway.http.openapi import document_response
from turnkeep_gateway.http.responses import JsonResponse
from turnkeep_gateway.http.routing import USER_PATH, RequestBody, create_router

router = create_router("Search")

DEFAULT_RESULT_COUNT = 10


class MemorySearchRequest(RequestBody):
    query: str = Field(examples=["桂花"])
    limit: int = Field(DEFAULT_RESULT_COUNT, ge=1, le=limits.MAX_PAGE_SIZE)
    agent: str | None = Field(None, description="Also search what was learned with this agent.")


class SearchRequest(MemorySearchRequest):
    conversation: str | None = Field(
        None, description="Restricts the search to this conversation, which may be temporary."
    )


@router.post(USER_PATH + "/search", **document_response(Page[Hit]))
async def search(request: Request, services: ServicesDep, user: UserDep, body: SearchRequest) -> JsonResponse:
    """Return the messages that match `query`, highest score first. Scores are comparable only within one response."""
    validate_query(body.query)
    target = user if body.conversation is None else ConversationRef.from_external_id(user, body.conversation)
    async with cancel_on_disconnect(request.receive):
        hits = await services.search.search_messages(target, body.query, body.limit, agent=validate_agent(body.agent))
    return JsonResponse(Page(hits))


@router.post(USER_PATH + "/memories/search", **document_response(Page[Memory]))
async def search_memories(
    request: Request, services: ServicesDep, user: UserDep, body: MemorySearchRequest
) -> JsonResponse:
    """Return the current memories that match `query`, best first, including the profile's facts."""
    validate_query(body.query)
    async with cancel_on_disconnect(request.receive):
        memories = await memory_search.search_memories(
            services.search, user, body.query, body.limit, agent=validate_agent(body.agent)
        )
    return JsonResponse(Page(memories))


def validate_query(query: str) -> str:
    if not query.strip():
        raise BadRequest("query must contain at least one non-whitespace character.", param="query")
    return query
