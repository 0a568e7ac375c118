"""Routes that append and read a conversation's turns."""

from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Header, Query
from pydantic import AwareDatetime, BaseModel, Field, ValidationError, field_validator

from turnkeep.limits import MAX_LAST_MESSAGES, MAX_SEQ
from turnkeep.models import AppendResult, MessageList, Page, Tier, Turn
from turnkeep_core.application.turn_submission import TurnSubmission, submit_turn
from turnkeep_core.common.timezones import TimezoneName
from turnkeep_core.domain.prompt.window import select_last_messages
from turnkeep_core.repositories import conversations
from turnkeep_gateway.http.dependencies import DEFAULT_PAGE_SIZE, ConversationDep, CursorQuery, LimitQuery, ServicesDep
from turnkeep_gateway.http.openapi import document_response
from turnkeep_gateway.http.pagination import decode_cursor, encode_cursor
from turnkeep_gateway.http.responses import JsonResponse, convert_validation_errors
from turnkeep_gateway.http.routing import CONVERSATION_PATH, RequestBody, create_router

router = create_router("Turns")

DEFAULT_MESSAGE_COUNT = 20
_EXAMPLE_MESSAGES = [
    {"role": "user", "content": "记住我住在杭州。"},
    {"role": "assistant", "content": "好的，记住了。"},
]


class AppendTurnRequest(RequestBody):
    messages: list[Any] = Field(description="OpenAI chat messages, stored unmodified.", examples=[_EXAMPLE_MESSAGES])
    id: str | None = Field(
        None,
        description="Your id for the turn. Reusing an id erases the later turns, and replaces only "
        " the reply if the user's messages are unchanged, or else the whole turn.",
        examples=[None],
    )
    created_at: AwareDatetime | None = Field(
        None, strict=False, description="The time of the messages. Defaults to the current time.", examples=[None]
    )
    tier: Tier | None = Field(
        None,
        description="Sets the tier of a new conversation. `temporary` is a 409 if it exists as `standard`.",
        examples=[None],
    )
    metadata: dict[str, Any] | None = Field(None, description="A JSON object to store with the turn.", examples=[None])
    agent: str | None = Field(
        None,
        description="Sets the agent of a new conversation. A 409 if it exists with another agent or with none.",
        examples=[None],
    )
    interrupted: bool = Field(
        False, description="The reply is incomplete. It never replaces a complete reply with the same `id`."
    )
    read_token: str | None = Field(
        None,
        description="The `read_token` of the context from which the reply was generated. If memory that the context "
        "could hold has been erased since, the response is 409 `erased_since_read` and nothing is stored.",
        examples=[None],
    )

    @field_validator("created_at")
    @classmethod
    def _validate_year(cls, created_at: datetime | None) -> datetime | None:
        if created_at and not 1000 <= created_at.year <= 9000:
            raise ValueError(f"the year must be between 1000 and 9000, but is {created_at.year}")
        return created_at


class _TimezoneHeader(BaseModel):
    timezone: TimezoneName = Field(alias="X-Timezone")


def _validate_timezone_header(value: str) -> str:
    try:
        return _TimezoneHeader.model_validate({"X-Timezone": value}).timezone
    except ValidationError as error:
        raise convert_validation_errors(error.errors()) from None


@router.post(CONVERSATION_PATH + "/turns", **document_response(AppendResult, 201, example={"seq": 1}))
async def append_turn(
    services: ServicesDep,
    conversation: ConversationDep,
    body: AppendTurnRequest,
    idempotency_key: Annotated[
        str | None, Header(description="Repeating a request with the same key returns the same `seq` and adds no turn.")
    ] = None,
    x_timezone: Annotated[
        str | None, Header(description="The IANA time zone of a turn without `created_at`. Defaults to the tenant's.")
    ] = None,
) -> JsonResponse:
    """Appends the messages as one turn. The turn is durable when the response is sent."""
    submission = TurnSubmission(
        body.messages, body.id, body.created_at, body.tier, body.metadata, body.agent, body.interrupted
    )
    timezone = None if x_timezone is None else _validate_timezone_header(x_timezone)
    key_bytes = None if idempotency_key is None else idempotency_key.encode("latin-1")
    return JsonResponse(
        AppendResult(await submit_turn(services, conversation, submission, key_bytes, body.read_token, timezone)),
        201,
    )


@router.get(CONVERSATION_PATH + "/messages", **document_response(MessageList, example={"messages": _EXAMPLE_MESSAGES}))
async def read_messages(
    services: ServicesDep,
    conversation: ConversationDep,
    last: Annotated[
        int, Query(ge=0, le=MAX_LAST_MESSAGES, description="The maximum number of messages to return.")
    ] = DEFAULT_MESSAGE_COUNT,
) -> JsonResponse:
    """Returns the newest messages, oldest first. The list never starts with a tool result."""
    messages = await services.memory.read_recent_turns(
        conversation,
        lambda recent_turns: select_last_messages(recent_turns.iter_turns(), last),
        expected_turns=(last + 1) // 2,  # most turns are a question and a reply
    )
    return JsonResponse(MessageList([message.json for message in messages]))


@router.get(CONVERSATION_PATH + "/turns", **document_response(Page[Turn]))
async def list_turns(
    services: ServicesDep,
    conversation: ConversationDep,
    first_seq: Annotated[int, Query(alias="from", ge=1, le=MAX_SEQ, description="The lowest `seq` to list.")] = 1,
    before: Annotated[int, Query(ge=1, le=MAX_SEQ + 1, description="List only the turns with a lower `seq`.")] = MAX_SEQ
    + 1,
    order: Annotated[Literal["asc", "desc"], Query(description="`desc` lists the newest turn first.")] = "asc",
    cursor: CursorQuery = None,
    limit: LimitQuery = DEFAULT_PAGE_SIZE,
) -> JsonResponse:
    """Lists the conversation's turns, in order of `seq`."""
    if cursor_seq := decode_cursor(cursor, Annotated[int, msgspec.Meta(ge=0, le=MAX_SEQ)]):
        first_seq, before = (cursor_seq + 1, before) if order == "asc" else (first_seq, cursor_seq)
    async with await services.memory.large_read_limiter.acquire(conversation.user):
        turns, has_next = await conversations.list_turns(
            services.database, conversation, range(first_seq, before), order, limit
        )
    return JsonResponse(Page(turns, encode_cursor(turns[-1].seq) if has_next else None))
