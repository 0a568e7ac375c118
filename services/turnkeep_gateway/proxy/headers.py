"""The request headers that configure a proxied chat request."""

from collections.abc import Iterable
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

from pydantic import BaseModel, Field, ValidationError

from turnkeep.errors import BadRequest
from turnkeep.models import Tier
from turnkeep_core.application.chat.options import ChatOptions
from turnkeep_core.application.memory_reader import MemoryScope
from turnkeep_core.common.timezones import TimezoneName
from turnkeep_core.domain.id_sources import read_id
from turnkeep_core.domain.identifiers import ConversationRef, UserRef, validate_agent
from turnkeep_core.domain.prompt.history_matching import HistoryMode
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.domain.tenant_settings import TenantSettings
from turnkeep_gateway.http.responses import convert_validation_errors


class ProxyHeaders(BaseModel):
    user_external_id: str = Field(
        "",
        alias="X-User-Id",
        description="The user id, percent-encoded as UTF-8. Required unless `X-Memory` is `off`.",
        examples=["chen"],
    )
    conversation_external_id: str = Field(
        "",
        alias="X-Conversation-Id",
        description="The conversation id, percent-encoded as UTF-8. Required unless `X-Memory` is `off`.",
        examples=["first"],
    )
    agent: str | None = Field(
        None,
        alias="X-Agent-Id",
        description="The agent of a new conversation, percent-encoded as UTF-8. Returns 409 if the conversation exists "
        "with another agent or with none.",
    )
    memory_mode: Literal["on", "read", "off"] = Field(
        "on",
        alias="X-Memory",
        description="`on` adds memory to the prompt and stores the turn. `read` only adds memory. `off` does neither.",
    )
    history_mode: HistoryMode = Field(
        "auto",
        alias="X-History",
        description="Whether to add the window of recent messages. `auto` adds those that the request did not resend, "
        "`client` never adds the window, and `server` always adds it.",
    )
    turn_external_id: str | None = Field(
        None,
        alias="X-Turn-Id",
        description="Your id for the turn, percent-encoded. Reusing an id erases the later turns, and replaces "
        "only the reply if the user's message is unchanged, or else the whole turn.",
    )
    idempotency_key: str | None = Field(
        None,
        alias="Idempotency-Key",
        description="Repeating a key with the same body returns the stored reply without calling the model. "
        "Repeating it with a different body returns 409.",
    )
    recall: Literal["on", "off"] | None = Field(
        None,
        alias="X-Recall",
        description="Whether to add older messages that are relevant to the user's message. "
        "Defaults to the tenant's `recall` setting.",
    )
    scope: MemoryScope = Field(
        "user",
        alias="X-Memory-Scope",
        description="`conversation` excludes memory from the user's other conversations.",
    )
    tier: Tier | None = Field(
        None,
        alias="X-Memory-Tier",
        description="The tier of a new conversation. `temporary` returns 409 if the conversation exists as `standard`.",
    )
    timezone: TimezoneName | None = Field(
        None, alias="X-Timezone", description="The user's IANA time zone. Defaults to the tenant's `timezone` setting."
    )
    retry_count: int = Field(
        0,
        alias="X-Stainless-Retry-Count",
        description="Set by the OpenAI SDKs. A value above 0 marks a retry, which continues an interrupted turn.",
    )

    @classmethod
    def from_raw_headers(cls, raw_headers: Iterable[tuple[bytes, bytes]]) -> ProxyHeaders:
        values: dict[str, str] = {}
        for raw_name, raw_value in raw_headers:
            if name := _HEADER_NAMES.get(raw_name):
                value = _decode_id_header(name, raw_value) if name.endswith("-Id") else raw_value.decode("latin-1")
                if values.setdefault(name, value) != value:
                    raise BadRequest(f"The header {name} was sent more than once, with different values.", param=name)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise convert_validation_errors(error.errors()) from None

    @classmethod
    def build_openapi_parameters(cls) -> list[dict[str, Any]]:
        schemas = cls.model_json_schema()["properties"]
        return [{"name": name, "in": "header", "schema": schema} for name, schema in schemas.items()]

    def fill_missing_ids(
        self, settings: TenantSettings, raw_headers: Iterable[tuple[bytes, bytes]], body: dict[str, Any]
    ) -> None:
        """Read each id that is still missing from the tenant's id source, if it has one."""
        if settings.user_id_source and not self.user_external_id:
            self.user_external_id = read_id(settings.user_id_source, raw_headers, body)
        if settings.conversation_id_source and not self.conversation_external_id:
            self.conversation_external_id = read_id(settings.conversation_id_source, raw_headers, body)

    def build_conversation_ref(self, tenant: Tenant) -> ConversationRef:
        if not self.user_external_id:
            raise _build_missing_id_error("X-User-Id", tenant.settings.user_id_source)
        if not self.conversation_external_id:
            raise _build_missing_id_error("X-Conversation-Id", tenant.settings.conversation_id_source)
        user = UserRef.from_external_id(tenant, self.user_external_id, "X-User-Id")
        return ConversationRef.from_external_id(user, self.conversation_external_id, "X-Conversation-Id")

    def build_chat_options(self, *, has_tools: bool) -> ChatOptions:
        # A read-only request, such as title generation, may inherit the key of the main chat request.
        # It stores nothing, so its key is ignored.
        key = self.idempotency_key if self.memory_mode == "on" else None
        return ChatOptions(
            stores_turn=self.memory_mode == "on",
            has_tools=has_tools,
            history_mode=self.history_mode,
            scope=self.scope,
            recall=None if self.recall is None else self.recall == "on",
            tier=self.tier,
            agent=validate_agent(self.agent, "X-Agent-Id"),
            turn_external_id=self.turn_external_id,
            idempotency_key=None if key is None else key.encode("latin-1"),
            timezone=self.timezone,
            retry_count=self.retry_count,
        )


# Maps the lowercase header names of ASGI to the field aliases.
_HEADER_NAMES = {
    field.alias.lower().encode(): field.alias for field in ProxyHeaders.model_fields.values() if field.alias
}


def _build_missing_id_error(header_name: str, source: str | None) -> BadRequest:
    remedy = (
        f"The request has no value at the tenant's id source `{source}` either."
        if source
        else 'With the OpenAI SDK, pass extra_headers={"X-User-Id": ..., "X-Conversation-Id": ...}.'
    )
    return BadRequest(
        f"The required header {header_name} is missing or empty. {remedy} "
        "For a request without memory, send `X-Memory: off`.",
        param=header_name,
    )


def _decode_id_header(name: str, raw_value: bytes) -> str:
    try:
        return unquote_to_bytes(raw_value).decode()
    except UnicodeDecodeError:
        raise BadRequest(f"The header {name} must be percent-encoded UTF-8.", param=name) from None
