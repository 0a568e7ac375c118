"""The chat proxy: an OpenAI-compatible API that adds memory to each request and stores the resulting turn."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from turnkeep_core.llm import provider
from turnkeep_core.settings import Settings

if TYPE_CHECKING:
    from turnkeep_gateway.proxy.upstream import UpstreamClient


@asynccontextmanager
async def open_upstream(settings: Settings) -> AsyncIterator[UpstreamClient | None]:
    """Yield a client for the provider. If `settings.model` is unset, yield None without importing the openai SDK."""
    if settings.model is None:
        yield None
        return
    from turnkeep_gateway.proxy.upstream import UpstreamClient

    upstream = UpstreamClient(provider.resolve_endpoint(settings, "model"), settings.model_timeout_seconds)
    try:
        yield upstream
    finally:
        await upstream.close()
