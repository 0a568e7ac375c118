"""A tenant's effective settings: the deployment's defaults, merged with the tenant's overrides."""

import re
from datetime import datetime
from functools import cached_property
from hashlib import blake2b
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from turnkeep import limits
from turnkeep_core.common.timezones import TimezoneName
from turnkeep_core.settings import ContextTokens, SummaryEvery, WindowOverlap

SECONDS_PER_DAY = 24 * 3600

TtlSeconds = Annotated[int, Field(ge=1, le=limits.MAX_TTL_SECONDS)]
ProfileKeyName = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=limits.MAX_FACT_KEY_LENGTH)]

_ID_SOURCE_PATTERN = re.compile(r"header:[A-Za-z0-9_-]+|body:[\w-]+(\.[\w-]+)*")


def _validate_id_source(source: str) -> str:
    if not _ID_SOURCE_PATTERN.fullmatch(source):
        raise ValueError("must be `header:NAME` or `body:FIELD`, such as `body:user` or `body:metadata.chat_id`")
    if source.lower() == "header:authorization":
        raise ValueError("must not be the Authorization header, because the API key would be stored as an id")
    return source


IdSource = Annotated[str, Field(max_length=200), AfterValidator(_validate_id_source)]


class ProfileKey(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    description: str = Field(
        min_length=1,
        max_length=300,
        pattern=r"^[^\x00]*$",
        description="Tells the memory model which values belong under this key.",
    )
    many: bool = Field(default=False, description="Whether the key holds several values at once.")


DEFAULT_PROFILE_KEYS = {
    "name": ProfileKey(description="what the user is called, or wants to be called"),
    "city": ProfileKey(description="where the user lives now"),
    "occupation": ProfileKey(description="the user's job or studies"),
    "language": ProfileKey(description="the language the user asks to be answered in"),
    "likes": ProfileKey(description="lasting likes", many=True),
    "dislikes": ProfileKey(description="lasting dislikes", many=True),
    "notes": ProfileKey(description="anything else that the user asks to have remembered", many=True),
}


class TenantSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    summary_every: SummaryEvery = Field(description="The number of turns between summaries, and between extractions.")
    window_overlap: WindowOverlap = Field(description="The number of summarised messages that stay in the window.")
    context_tokens: ContextTokens = Field(description="The default token budget for memory in a prompt.")
    recall: bool = Field(
        strict=False, description="Whether prompts include recalled messages, memories and summaries by default."
    )
    recall_tokens: ContextTokens = Field(description="The maximum number of tokens that recall adds.")
    timezone: TimezoneName = Field(description="The IANA time zone of turns that have no UTC offset of their own.")
    profile_keys: dict[ProfileKeyName, ProfileKey] = Field(
        default=DEFAULT_PROFILE_KEYS,
        max_length=limits.MAX_PROFILE_KEYS,
        description="The keys under which facts are extracted.",
    )
    extraction_instructions: str | None = Field(
        default=None,
        min_length=1,
        max_length=2_000,
        pattern=r"^[^\x00]*$",
        description="Tells the memory model what else to keep, or never to keep.",
    )
    temporary_ttl_seconds: TtlSeconds = Field(
        default=SECONDS_PER_DAY, description="The TTL of a temporary conversation, from its last write."
    )
    standard_ttl_seconds: TtlSeconds | None = Field(
        default=30 * SECONDS_PER_DAY,
        description="The TTL of a standard conversation, from its last write. Null means no expiry.",
    )
    fact_extra_seconds: int = Field(
        default=0,
        ge=0,
        le=limits.MAX_TTL_SECONDS,
        description="How long extracted facts outlive the user's last standard conversation.",
    )
    max_age_seconds: TtlSeconds | None = Field(
        default=None, description="The maximum age of turns and extracted facts."
    )
    requests_per_minute: int | None = Field(
        default=None, ge=1, le=10**9, description="The tenant's rate limit, across all gateways."
    )
    user_requests_per_minute: int | None = Field(
        default=None, ge=1, le=10**9, description="Each user's rate limit, across all gateways."
    )
    user_id_source: IdSource | None = Field(
        default=None,
        description="Where the proxy reads the user id if `X-User-Id` is absent: `header:NAME` or `body:FIELD`.",
    )
    conversation_id_source: IdSource | None = Field(
        default=None, description="Like `user_id_source`, for a request without `X-Conversation-Id`."
    )

    def get_local_time(self, timezone: str | None = None) -> datetime:
        """The current time in `timezone`, or else in the tenant's time zone."""
        return datetime.now(ZoneInfo(timezone or self.timezone))

    @cached_property
    def fingerprint(self) -> bytes:
        """A hash of the settings. A cached profile is valid only under the fingerprint that it was computed with."""
        return blake2b(self.model_dump_json().encode(), digest_size=8).digest()

    def is_recall_on(self, override: bool | None = None) -> bool:
        """`override` is a request's own `recall` option, which takes precedence unless it is None."""
        return self.recall if override is None else override

    def get_recall_tokens(self, override: bool | None = None) -> int:
        return self.recall_tokens if self.is_recall_on(override) else 0
