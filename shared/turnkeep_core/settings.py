"""The deployment's settings, from `TURNKEEP_*` variables or a `.env` file in the working directory."""

import json
import logging
import os
import re
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal

from dotenv import dotenv_values
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from turnkeep import limits
from turnkeep.errors import Misconfigured
from turnkeep_core.common.network_addresses import normalize_host
from turnkeep_core.common.timezones import TimezoneName

ENV_PREFIX = "TURNKEEP_"
EXTRACTIVE = "extractive"

# Matches `NAME=value`, without the prefix, for the test suite's variables and for those that Kubernetes sets for a
# service whose name starts with turnkeep.
_FOREIGN_VARIABLE_PATTERN = re.compile(
    r"TEST_|(?:\w+_)?(?:SERVICE_(?:HOST|PORT)|PORT_\d+_(?:TCP|UDP|SCTP)|PORT=(?:tcp|udp|sctp)://)"
)
_MIN_MISSPELLING_SIMILARITY = 0.87

_OLLAMA_URL_PATTERN = re.compile(r"https?://[^/]+:11434\b")
_OLLAMA_MODEL_TAG_PATTERN = re.compile(r":(?:latest|[\d.]+[bm])\b")


def _require_scheme(*schemes: str) -> AfterValidator:
    def validate_url(url: str) -> str:
        if url.partition("://")[0] not in schemes:
            raise ValueError("must start with " + " or ".join(f"{scheme}://" for scheme in schemes))
        return url

    return AfterValidator(validate_url)


def _parse_hosts(value: object) -> object:
    if not isinstance(value, str):
        return value
    hosts = set()
    for entry in filter(None, map(str.strip, value.split(","))):
        try:
            hosts.add(normalize_host(entry))
        except ValueError:
            raise ValueError("each entry must be a host, with no scheme, port, path or wildcard") from None
    return hosts


DatabaseUrl = Annotated[str, _require_scheme("postgresql", "postgres")]
RedisUrl = Annotated[str, _require_scheme("redis", "rediss", "unix")]
HttpUrl = Annotated[str, _require_scheme("http", "https")]
# A validator decodes the JSON, so that a syntax error is reported like any other invalid setting.
JsonObject = Annotated[
    dict[str, Any], NoDecode, BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
]
HostSet = Annotated[frozenset[str], NoDecode, BeforeValidator(_parse_hosts)]
SummaryEvery = Annotated[int, Field(ge=1, le=1_000)]
WindowOverlap = Annotated[int, Field(ge=0, le=1_000)]
ContextTokens = Annotated[int, Field(ge=0, le=limits.MAX_CONTEXT_TOKENS)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_file=".env", env_ignore_empty=True, extra="ignore", frozen=True
    )

    database_url: DatabaseUrl | None = Field(default=None, repr=False)
    database_connections: int = Field(default=8, ge=4)
    redis_url: RedisUrl | None = Field(default=None, repr=False)
    redis_password: str | None = Field(default=None, repr=False)
    cache_url: Literal["off"] | RedisUrl | None = Field(default=None, repr=False)
    api_key: str | None = Field(default=None, repr=False, pattern=r"^[!-~]+$")
    url: HttpUrl | None = None

    model: str | None = None
    model_base_url: HttpUrl | None = None
    model_api_key: str | None = Field(default=None, repr=False)
    model_timeout_seconds: PositiveFloat = 600

    memory_model: str | None = None
    memory_model_base_url: HttpUrl | None = None
    memory_model_api_key: str | None = Field(default=None, repr=False)
    memory_context_tokens: int = Field(default=4_000, ge=2_000)
    memory_concurrency: PositiveInt = 16
    memory_timeout_seconds: PositiveFloat = 120
    memory_extra_body: JsonObject = Field(default_factory=dict)

    embeddings: str = "local"  # without the `embeddings` extra, search uses only keywords
    embeddings_model: str | None = None
    embeddings_base_url: HttpUrl | None = None
    embeddings_api_key: str | None = Field(default=None, repr=False)
    search_cache_mb: int = Field(default=256, ge=0)

    summary_every: SummaryEvery = 5
    window_overlap: WindowOverlap = 6
    context_tokens: ContextTokens = 4_000
    recall: bool = True
    recall_tokens: ContextTokens = 1_000
    timezone: TimezoneName = "UTC"
    idle_seconds: PositiveFloat = 120
    sweep_seconds: PositiveFloat = 60

    webhook_allowed_hosts: HostSet = frozenset()
    worker_address: str | None = Field(default=None, pattern=r"^.+:\d{1,5}$")
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @model_validator(mode="before")
    @classmethod
    def _apply_ollama_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        """By default, Ollama serves one request at a time, and silently truncates a prompt over 4,096 tokens."""
        chat_model, chat_url = values.get("model"), values.get("model_base_url") or os.environ.get("OPENAI_BASE_URL")
        defaults = {}
        if is_ollama(chat_url, chat_model):
            defaults["context_tokens"] = 2_000
        if is_ollama(values.get("memory_model_base_url") or chat_url, values.get("memory_model") or chat_model):
            defaults["memory_concurrency"] = 1
        return defaults | values

    @property
    def memory_model_name(self) -> str | None:
        return self.memory_model or self.model

    def require_url(self, name: Literal["database_url", "redis_url"]) -> str:
        url: str | None = getattr(self, name)
        if url is None:
            raise Misconfigured(
                f"{ENV_PREFIX}{name.upper()} is not set. Set it, or run `turnkeep up`, which starts local servers."
            )
        return url


def is_ollama(base_url: str | None, model: str | None) -> bool:
    """Recognize a self-hosted Ollama by its default port, or by plain HTTP and a model tag such as `:8b`."""
    if not base_url or not model:
        return False
    has_ollama_tag = base_url.startswith("http://") and _OLLAMA_MODEL_TAG_PATTERN.search(model)
    return bool(has_ollama_tag or _OLLAMA_URL_PATTERN.match(base_url))


def load_settings() -> Settings:
    _check_variable_names()
    try:
        return Settings()
    except ValidationError as error:
        # The message omits the values, because several settings contain passwords.
        causes = {str(problem["loc"][0]): problem["msg"] for problem in error.errors()}
        raise Misconfigured(
            "; ".join(f"{ENV_PREFIX}{name.upper()}: {cause}" for name, cause in causes.items())
        ) from None


def _check_variable_names() -> None:
    """Reject a near match of a setting's name, and warn about any other unknown name."""
    setting_names = [name.upper() for name in Settings.model_fields]
    for variable, value in {**dotenv_values(".env"), **os.environ}.items():
        name = variable.upper().removeprefix(ENV_PREFIX)
        if name == variable.upper() or name in setting_names or _FOREIGN_VARIABLE_PATTERN.match(f"{name}={value}"):
            continue
        matches = get_close_matches(name, setting_names, 1)
        suggestion = f" Did you mean {ENV_PREFIX}{matches[0]}?" if matches else ""
        if get_close_matches(name, matches, 1, _MIN_MISSPELLING_SIMILARITY):
            raise Misconfigured(f"{variable} is not a setting.{suggestion}")
        _warn_once(f"{variable} is not a setting, and is ignored.{suggestion}")


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)  # written to standard error, even before logging is configured
