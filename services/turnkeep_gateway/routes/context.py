"""Routes that read a conversation's context and summary."""

from typing import Any, Literal

import msgspec
from pydantic import Field

from turnkeep.limits import MAX_TTL_SECONDS
from turnkeep.models import Context, Summary
from turnkeep_core.application.context import build_context
from turnkeep_core.application.memory_reader import MemoryScope
from turnkeep_core.domain.identifiers import validate_agent, validate_identifier
from turnkeep_core.domain.prompt.normalization import NormalizationOptions
from turnkeep_core.domain.prompt.provider_fields import ReasoningScope
from turnkeep_core.settings import ContextTokens
from turnkeep_gateway.http.dependencies import ConversationDep, ServicesDep
from turnkeep_gateway.http.openapi import document_response
from turnkeep_gateway.http.responses import JsonResponse
from turnkeep_gateway.http.routing import CONVERSATION_PATH, RequestBody, create_router

router = create_router("Turns")


class ContextRequest(RequestBody):
    input: Any = Field(
        None,
        description="The user's new text, or the messages of a turn in progress.",
        examples=["你还记得我住在哪里吗？"],
        json_schema_extra={"type": ["string", "array", "null"]},
    )
    system: str | None = Field(
        None,
        description="Your system prompt. The profile and the summary are appended to it.",
        examples=["You are a helpful assistant."],
    )
    agent: str | None = Field(
        None, description="Adds this agent's memory to the shared memory. Defaults to the conversation's agent."
    )
    max_tokens: ContextTokens | None = Field(
        None, description="The token budget for memory. Defaults to the `context_tokens` setting.", examples=[4000]
    )
    recall: bool | None = Field(
        None,
        strict=False,
        description="Whether to add older memory that is relevant to `input`. Defaults to the `recall` setting.",
    )
    scope: MemoryScope = Field("user", description="`conversation` excludes all memory from outside this conversation.")
    reasoning: ReasoningScope = Field(
        "tool_rounds",
        description="Which stored replies keep their reasoning and its signatures. Use `all` for DeepSeek with tools, "
        "and `none` for a provider that rejects these fields.",
    )
    format: Literal["chat", "items"] = Field(
        "chat",
        description="`items` keeps the `turnkeep_items` field of each stored message that is sent unchanged. "
        "`chat` removes it.",
    )
    turn_id: str | None = Field(
        None,
        description="The id of a turn to regenerate or edit. If it is stored, the context has nothing from it or from "
        "later turns.",
        examples=[None],
    )
    input_age_seconds: float | None = Field(
        None,
        ge=0,
        le=MAX_TTL_SECONDS,
        description="How long ago you received `input`, if you resume or replay a request. The response is 409 "
        "`erased_since_read` if an erasure since then covers `input`.",
        examples=[None],
    )


class SummaryResponse(msgspec.Struct):
    summary: Summary | None


@router.post(CONVERSATION_PATH + "/context", **document_response(Context))
async def read_context(services: ServicesDep, conversation: ConversationDep, body: ContextRequest) -> JsonResponse:
    """Returns the messages for the next model call: the profile and the summary, the window, then `input`.

    They can be sent to any provider unchanged.
    """
    context = await build_context(
        services,
        conversation,
        agent=validate_agent(body.agent),
        raw_input=body.input,
        system_text=body.system,
        max_tokens=body.max_tokens,
        recall=body.recall,
        scope=body.scope,
        options=NormalizationOptions(reasoning=body.reasoning, keeps_items=body.format == "items"),
        turn_external_id=None if body.turn_id is None else validate_identifier(body.turn_id, "turn_id"),
        input_age_seconds=body.input_age_seconds,
    )
    return JsonResponse(context)


@router.get(CONVERSATION_PATH + "/summary", **document_response(SummaryResponse))
async def read_summary(services: ServicesDep, conversation: ConversationDep) -> JsonResponse:
    """Returns the latest summary, even if it does not fit in the token budget of a context."""
    summary = await services.memory.read_recent_turns(
        conversation, lambda recent_turns: recent_turns.header.summary, expected_turns=1
    )
    return JsonResponse(SummaryResponse(summary))
