"""Resolves the OpenAI-compatible endpoints from the settings."""

import os
from dataclasses import dataclass, field
from typing import Literal

from turnkeep_core.settings import ENV_PREFIX, Settings

# The common prefix of an endpoint's `_base_url` and `_api_key` settings. "model" is the chat model's endpoint.
type EndpointName = Literal["model", "memory_model", "embeddings"]

# The SDK requires an API key. Servers without authentication ignore this value.
_PLACEHOLDER_API_KEY = "no-key-set"


@dataclass(frozen=True)
class Endpoint:
    base_url: str | None = field(repr=False)  # None selects OpenAI
    api_key: str = field(repr=False)
    is_chat_provider: bool
    base_url_variable: str  # this name and `api_key_variable` appear in error messages
    api_key_variable: str


def resolve_endpoint(settings: Settings, name: EndpointName) -> Endpoint:
    """An endpoint without a base URL falls back to the chat model's. Only then can it fall back to the chat API key."""
    base_url, api_key = getattr(settings, f"{name}_base_url"), getattr(settings, f"{name}_api_key")
    prefix, chat_prefix = ENV_PREFIX + name.upper(), ENV_PREFIX + "MODEL"
    if base_url and name != "model":
        return Endpoint(
            base_url=base_url,
            api_key=api_key or _PLACEHOLDER_API_KEY,
            is_chat_provider=False,
            base_url_variable=f"{prefix}_BASE_URL",
            api_key_variable=f"{prefix}_API_KEY",
        )
    return Endpoint(
        base_url=settings.model_base_url or os.environ.get("OPENAI_BASE_URL") or None,
        api_key=api_key or settings.model_api_key or os.environ.get("OPENAI_API_KEY") or _PLACEHOLDER_API_KEY,
        is_chat_provider=True,
        base_url_variable=f"{chat_prefix}_BASE_URL",
        api_key_variable=f"{prefix if api_key else chat_prefix}_API_KEY",
    )
