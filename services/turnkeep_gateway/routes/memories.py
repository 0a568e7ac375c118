"""Listing, adding, editing and deleting a user's memories."""

from datetime import datetime
from typing import Annotated
from uuid import UUID

from fastapi import Query
from pydantic import Field, StringConstraints

from turnkeep import limits
from turnkeep.errors import BadRequest
from turnkeep.models import Memory, MemoryKind, Page, Receipt
from turnkeep_core.application import memories
from turnkeep_core.domain.identifiers import validate_agent
from turnkeep_gateway.http.dependencies import DEFAULT_PAGE_SIZE, CursorQuery, LimitQuery, ServicesDep, UserDep
from turnkeep_gateway.http.openapi import document_response
from turnkeep_gateway.http.pagination import CursorTime, build_page, decode_cursor
from turnkeep_gateway.http.responses import JsonResponse
from turnkeep_gateway.http.routing import USER_PATH, RequestBody, create_router

router = create_router("Memories")

_MEMORIES_PATH = USER_PATH + "/memories"

MemoryText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=limits.MAX_MEMORY_LENGTH)]
SourcesQuery = Annotated[bool, Query(description="Also erase the turns that stated it, each with its own receipt.")]


class AddMemoryRequest(RequestBody):
    text: MemoryText = Field(examples=["Is allergic to peanuts"])
    kind: MemoryKind = "fact"
    agent: str | None = Field(None, description="Only this agent's conversations get the memory. By default, all do.")


class UpdateMemoryRequest(RequestBody):
    text: MemoryText | None = Field(
        None, description="The new text. An edit pins the memory, unless `pinned` is false."
    )
    pinned: bool | None = Field(
        None, description="A pinned memory never expires, and is never superseded or forgotten."
    )


@router.get(_MEMORIES_PATH, **document_response(Page[Memory]))
async def list_memories(
    services: ServicesDep,
    user: UserDep,
    history: Annotated[bool, Query(description="Include superseded memories.")] = False,
    kind: MemoryKind | None = None,
    agent: Annotated[str | None, Query(description="List only this agent's memories and the shared ones.")] = None,
    cursor: CursorQuery = None,
    limit: LimitQuery = DEFAULT_PAGE_SIZE,
) -> JsonResponse:
    """Lists the current memories, newest first. The profile's facts are memories with a `key`."""
    all_memories = await memories.list_memories(services.database, user, validate_agent(agent), history=history)
    return JsonResponse(build_memory_page(all_memories, kind, cursor, limit))


@router.post(_MEMORIES_PATH, **document_response(Memory, 201))
async def add_memory(services: ServicesDep, user: UserDep, body: AddMemoryRequest) -> JsonResponse:
    """Adds a pinned memory, which is kept until it is deleted."""
    memory = await memories.add_memory(services.database, user, body.text, body.kind, agent=validate_agent(body.agent))
    return JsonResponse(memory, 201)


@router.patch(_MEMORIES_PATH + "/{id}", **document_response(Memory))
async def update_memory(services: ServicesDep, user: UserDep, id: UUID, body: UpdateMemoryRequest) -> JsonResponse:
    """Edits, pins or unpins a memory."""
    if body.text is None and body.pinned is None:
        raise BadRequest("The body must have text, pinned or both.", param="body")
    return JsonResponse(await memories.update_memory(services.database, user, id, text=body.text, pinned=body.pinned))


@router.delete(_MEMORIES_PATH + "/{id}", **document_response(Receipt, 202))
async def erase_memory(services: ServicesDep, user: UserDep, id: UUID, sources: SourcesQuery = False) -> JsonResponse:
    """Erases a memory. The turns that stated it never restore it, and never reach another conversation."""
    return JsonResponse(await memories.erase_memory(services.database, user, id, erases_sources=sources), 202)


@router.delete(_MEMORIES_PATH, **document_response(Receipt, 202))
async def erase_memories(services: ServicesDep, user: UserDep, sources: SourcesQuery = False) -> JsonResponse:
    """Erases all memories, including core facts. The stored turns stay, but never reach another conversation."""
    return JsonResponse(await memories.erase_all_memories(services.database, user, erases_sources=sources), 202)


def build_memory_page(
    all_memories: list[Memory], kind: MemoryKind | None, cursor: str | None, limit: int
) -> Page[Memory]:
    before = decode_cursor(cursor, tuple[CursorTime, str])
    matches = [
        memory
        for memory in all_memories
        if kind in (None, memory.kind) and (before is None or _get_sort_key(memory) < before)
    ]
    return build_page(sorted(matches, key=_get_sort_key, reverse=True), limit, _get_sort_key)


def _get_sort_key(memory: Memory) -> tuple[datetime, str]:
    return memory.stated_at, memory.id
