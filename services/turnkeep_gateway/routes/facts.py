"""Routes for reading a user's profile and setting core facts."""

from typing import Annotated

import msgspec
from fastapi import Query
from pydantic import Field

from turnkeep import limits
from turnkeep.models import Fact, Page
from turnkeep_core.domain.identifiers import validate_agent
from turnkeep_core.domain.profile import compute_facts
from turnkeep_core.repositories import statements
from turnkeep_gateway.http.dependencies import CursorQuery, LimitQuery, ServicesDep, UserDep
from turnkeep_gateway.http.openapi import document_response
from turnkeep_gateway.http.pagination import decode_cursor, encode_cursor
from turnkeep_gateway.http.responses import JsonResponse
from turnkeep_gateway.http.routing import USER_PATH, RequestBody, create_router

router = create_router("Facts")


class CoreFactRequest(RequestBody):
    value: str = Field(min_length=1, max_length=limits.MAX_FACT_VALUE_LENGTH, examples=["premium"])


@router.get(USER_PATH + "/facts", **document_response(Page[Fact]))
async def list_facts(
    services: ServicesDep,
    user: UserDep,
    history: Annotated[bool, Query(description="Include superseded and retracted values.")] = False,
    agent: Annotated[str | None, Query(description="Include what was learned with this agent.")] = None,
    cursor: CursorQuery = None,
    limit: LimitQuery = limits.MAX_PAGE_SIZE,
) -> JsonResponse:
    """Lists the core facts, then the facts extracted from the user's messages, with their source quotes."""
    start = decode_cursor(cursor, Annotated[int, msgspec.Meta(ge=0)]) or 0
    snapshot = await statements.load_visible_statements(services.database, user.id, validate_agent(agent))
    profile = compute_facts(snapshot.statements, user.tenant.settings.profile_keys, history=history)
    end = start + limit
    return JsonResponse(Page(profile[start:end], encode_cursor(end) if end < len(profile) else None))


@router.put(USER_PATH + "/facts/{key}", **document_response(Fact))
async def set_core_fact(services: ServicesDep, user: UserDep, key: str, body: CoreFactRequest) -> JsonResponse:
    """Sets a core fact, which never expires and is never overwritten by extraction."""
    return JsonResponse(await statements.set_core_fact(services.database, user, key, body.value))
