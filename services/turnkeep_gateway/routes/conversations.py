"""Users and their conversations."""

from typing import Annotated, Any, Literal

import msgspec
from fastapi import Query
from pydantic import Field

from turnkeep.limits import MAX_ID_LENGTH, MAX_TITLE_LENGTH
from turnkeep.models import Conversation, Page, Tier, User
from turnkeep_core.domain.identifiers import validate_agent
from turnkeep_core.domain.tenant_settings import TtlSeconds
from turnkeep_core.repositories import conversations, statements
from turnkeep_gateway.http.dependencies import (
    DEFAULT_PAGE_SIZE,
    AdminTenantDep,
    ConversationDep,
    CursorQuery,
    LimitQuery,
    ServicesDep,
    UserDep,
)
from turnkeep_gateway.http.openapi import document_response
from turnkeep_gateway.http.pagination import CursorTime, build_page_response, decode_cursor, encode_cursor
from turnkeep_gateway.http.responses import JsonResponse
from turnkeep_gateway.http.routing import CONVERSATION_PATH, USER_PATH, RequestBody, create_router

router = create_router("Conversations")


Title = Annotated[str | None, Field(max_length=MAX_TITLE_LENGTH, examples=["Weekend plans"])]


class ConversationChangesRequest(RequestBody):
    title: Title = None
    ttl_seconds: TtlSeconds | None = Field(
        None, description="The new TTL, counted from now and from each later write. Null disables expiry."
    )
    metadata: dict[str, Any] | None = Field(
        None, description="Replaces the stored keys that it has. A null value removes its key, and null removes all."
    )


class ConversationSettingsRequest(RequestBody):
    title: Title = None
    agent: str | None = Field(
        None, description="Sets the agent of a new conversation. A 409 if it exists with another agent or with none."
    )
    tier: Tier | None = Field(
        None, description="A temporary conversation reads the user's profile, but no facts are extracted from it."
    )
    ttl_seconds: TtlSeconds | None = Field(
        None,
        description="Seconds from the last write until expiry, overriding the tier's TTL. Null disables expiry.",
        examples=[86400],
    )
    metadata: dict[str, Any] | None = Field(None, examples=[{"starred": True}])


class UserSettingsRequest(RequestBody):
    memory_enabled: bool = Field(
        description="While false, nothing is extracted and nothing crosses conversations. "
        "Turns that are written meanwhile stay excluded afterwards."
    )


@router.put(CONVERSATION_PATH, **document_response(Conversation))
async def configure_conversation(
    services: ServicesDep, conversation: ConversationDep, body: ConversationSettingsRequest
) -> JsonResponse:
    """Updates the fields in the body and restarts the TTL. Creates the conversation if it does not exist."""
    validate_agent(body.agent)
    async with services.database.open_transaction() as session:
        return JsonResponse(await conversations.configure_conversation(session, conversation, _extract_changes(body)))


@router.patch(CONVERSATION_PATH, **document_response(Conversation))
async def update_conversation(
    services: ServicesDep, conversation: ConversationDep, body: ConversationChangesRequest
) -> JsonResponse:
    """Merges the body into an existing conversation. A title or metadata does not restart the TTL."""
    async with services.database.open_transaction() as session:
        return JsonResponse(await conversations.update_conversation(session, conversation, _extract_changes(body)))


@router.get(CONVERSATION_PATH, **document_response(Conversation))
async def read_conversation(services: ServicesDep, conversation: ConversationDep) -> JsonResponse:
    """Returns the conversation's settings, timestamps and number of turns."""
    return JsonResponse(await conversations.get_conversation(services.database, conversation))


@router.get(USER_PATH + "/conversations", **document_response(Page[Conversation]))
async def list_conversations(
    services: ServicesDep,
    user: UserDep,
    order: Annotated[
        Literal["created", "recent"],
        Query(description="`created` lists the oldest first. `recent` lists the last written first."),
    ] = "created",
    tier: Annotated[Tier | None, Query(description="List only this tier.")] = None,
    agent: Annotated[str | None, Query(description="List only this agent's conversations.")] = None,
    cursor: CursorQuery = None,
    limit: LimitQuery = DEFAULT_PAGE_SIZE,
) -> JsonResponse:
    """Lists the user's conversations."""
    after = decode_cursor(cursor, CursorTime if order == "created" else tuple[CursorTime, CursorTime])
    items, next_key = await conversations.list_conversations(
        services.database, user, order, tier=tier, agent=validate_agent(agent), after=after, limit=limit
    )
    return JsonResponse(Page(items, encode_cursor(next_key) if next_key else None))


@router.get(USER_PATH, **document_response(User))
async def read_user(services: ServicesDep, user: UserDep) -> JsonResponse:
    """Returns the user's settings. A user who has stored nothing has the defaults."""
    return JsonResponse(User(user.external_id, await statements.is_memory_enabled(services.database, user)))


@router.patch(USER_PATH, **document_response(User))
async def configure_user(services: ServicesDep, user: UserDep, body: UserSettingsRequest) -> JsonResponse:
    """Enables or disables memory across the user's conversations."""
    await statements.set_memory_enabled(services.database, user, is_enabled=body.memory_enabled)
    return JsonResponse(User(user.external_id, body.memory_enabled))


@router.get("/users", **document_response(Page[User]))
async def list_users(
    services: ServicesDep,
    tenant: AdminTenantDep,
    query: Annotated[
        str,
        Query(max_length=MAX_ID_LENGTH, pattern=r"^[^\x00]*$", description="List only the ids that contain this text."),
    ] = "",
    cursor: CursorQuery = None,
    limit: LimitQuery = DEFAULT_PAGE_SIZE,
) -> JsonResponse:
    """Lists the users who have a conversation or a fact, ordered by id. Requires an admin key."""
    after = decode_cursor(cursor, Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]) or ""
    items = await conversations.list_users(services.database, tenant, query, after, limit + 1)
    return build_page_response(items, limit, lambda user: user.id)


def _extract_changes(body: RequestBody) -> dict[str, Any]:
    return {name: getattr(body, name) for name in body.model_fields_set}
