"""Erasures and receipts. An erasure returns 202 with a receipt, and reads that start later exclude the erased data."""

from typing import Annotated
from uuid import UUID

from fastapi import Path, Query
from pydantic import Field

from turnkeep import limits
from turnkeep.limits import MAX_SEQ
from turnkeep.models import Page, Receipt
from turnkeep_core.application import memories
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.repositories import erasures
from turnkeep_gateway.http.dependencies import (
    DEFAULT_PAGE_SIZE,
    AdminTenantDep,
    CallerDep,
    ConversationDep,
    CursorQuery,
    LimitQuery,
    ServicesDep,
    UserDep,
    require_admin,
    resolve_users,
)
from turnkeep_gateway.http.openapi import document_response
from turnkeep_gateway.http.pagination import CursorTime, build_page_response, decode_cursor
from turnkeep_gateway.http.responses import JsonResponse
from turnkeep_gateway.http.routing import CONVERSATION_PATH, USER_PATH, RequestBody, create_router

router = create_router("Deletion")

_RECEIPT_RESPONSE = document_response(Receipt, 202)


class EraseUsersRequest(RequestBody):
    users: list[str] = Field(min_length=1, max_length=limits.MAX_USERS_PER_REQUEST, examples=[["chen", "007"]])


@router.delete(USER_PATH, **_RECEIPT_RESPONSE)
async def erase_user(services: ServicesDep, user: UserDep) -> JsonResponse:
    """Erases all of the user's data, including core facts."""
    (receipt,) = await erasures.erase_users(services.database, [user])
    return JsonResponse(receipt, 202)


@router.delete(USER_PATH + "/agents/{agent}", **_RECEIPT_RESPONSE)
async def erase_agent(services: ServicesDep, user: UserDep, agent: str) -> JsonResponse:
    """Erases the user's conversations with `agent`, and the memories that belong to it. Shared memories stay."""
    return JsonResponse(await erasures.erase_agent(services.database, user, agent), 202)


@router.delete(CONVERSATION_PATH, **_RECEIPT_RESPONSE)
async def erase_conversation(services: ServicesDep, conversation: ConversationDep) -> JsonResponse:
    """Erases the conversation, its settings, and the memories that were extracted from it."""
    return JsonResponse(await erasures.erase_conversation(services.database, conversation), 202)


@router.delete(CONVERSATION_PATH + "/turns", **_RECEIPT_RESPONSE)
async def erase_turns(
    services: ServicesDep,
    conversation: ConversationDep,
    first_seq: Annotated[
        int, Query(alias="from", ge=1, le=MAX_SEQ, description="The `seq` of the first turn to erase.")
    ] = 1,
) -> JsonResponse:
    """Erases all turns and keeps the conversation's settings. With `from`, erases only that turn and later ones."""
    return JsonResponse(await erasures.erase_turns(services.database, conversation, first_seq), 202)


@router.delete(CONVERSATION_PATH + "/turns/{seq}", **_RECEIPT_RESPONSE)
async def erase_turn(
    services: ServicesDep, conversation: ConversationDep, seq: Annotated[int, Path(ge=1, le=MAX_SEQ)]
) -> JsonResponse:
    """Erases one turn, and the later rounds of its tool loop.

    The summary is rebuilt without them, and a memory that the turn superseded is current again.
    """
    return JsonResponse(await erasures.erase_turn(services.database, conversation, seq), 202)


@router.delete(USER_PATH + "/facts/{key}", **_RECEIPT_RESPONSE)
async def erase_fact(services: ServicesDep, user: UserDep, key: str) -> JsonResponse:
    """Erases the current and previous values of `key`. The key is set again only by a later statement."""
    return JsonResponse(await memories.erase_fact(services.database, user, key), 202)


@router.post("/erasures", **document_response(Page[Receipt], 202))
async def erase_users(services: ServicesDep, tenant: AdminTenantDep, body: EraseUsersRequest) -> JsonResponse:
    """Erases each of `users`, and returns their receipts in the same order. Requires an admin key."""
    return JsonResponse(Page(await erasures.erase_users(services.database, resolve_users(tenant, body.users))), 202)


@router.get("/erasures/{id}", **document_response(Receipt))
async def read_receipt(services: ServicesDep, caller: CallerDep, id: UUID) -> JsonResponse:
    """Returns the receipt of an erasure. Its `status` is `done` after all covered rows have been deleted."""
    return JsonResponse(await erasures.get_receipt(services.database, caller.tenant, id))


@router.get("/erasures", **document_response(Page[Receipt]))
async def list_receipts(
    services: ServicesDep,
    caller: CallerDep,
    user: str | None = None,
    cursor: CursorQuery = None,
    limit: LimitQuery = DEFAULT_PAGE_SIZE,
) -> JsonResponse:
    """Lists receipts, newest first. Requires an admin key if `user` is omitted."""
    tenant = require_admin(caller) if user is None else caller.tenant
    user_ref = None if user is None else UserRef.from_external_id(tenant, user)
    before = decode_cursor(cursor, tuple[CursorTime, UUID])
    receipts = await erasures.list_receipts(services.database, tenant, user_ref, before, limit + 1)
    return build_page_response(receipts, limit, lambda receipt: (receipt.requested_at, receipt.id))
