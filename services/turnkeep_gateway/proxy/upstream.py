"""The proxy's client for the provider. It forwards only the request body, and redacts the provider's API key."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from turnkeep_core.application.chat.errors import ProviderFailedError
from turnkeep_core.llm.provider import Endpoint
from turnkeep_core.llm.provider_session import ProviderSession

# The response headers that clients use. The others describe the upstream connection or the operator's account.
_FORWARDED_HEADER_PREFIXES = (b"content-type", b"retry-after", b"x-should-retry", b"x-ratelimit-", b"x-request-id")

# A key up to this length is often a placeholder, such as "x", so it is redacted only at word boundaries.
_MAX_PLACEHOLDER_KEY_LENGTH = 8


class UpstreamClient:
    def __init__(self, endpoint: Endpoint, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds  # covers the request and its response; `ProxyResponse` enforces it
        self._session = ProviderSession(endpoint)
        escaped_key = re.escape(endpoint.api_key.encode()).replace(b"/", rb"\\?/")
        is_placeholder = len(endpoint.api_key) <= _MAX_PLACEHOLDER_KEY_LENGTH
        self._api_key_pattern = re.compile(rb"\b%b\b" % escaped_key if is_placeholder else escaped_key)

    @asynccontextmanager
    async def send_request(self, path: str, body: bytes | None) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield the response, regardless of status. Exiting the context before its body is read cancels the request."""
        method = "GET" if body is None else "POST"
        attributes = {"http.request.method": method}  # the model is not one, because the caller chooses its name
        try:
            async with self._session.open_response(path, body, f"provider {method} {path}", attributes) as response:
                yield response
        except aiohttp.ClientError as error:
            raise ProviderFailedError(
                f"The connection to the provider failed ({type(error).__name__}). "
                "If the error persists, check TURNKEEP_MODEL_BASE_URL."
            ) from None

    def filter_response_headers(self, response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
        return [
            (name, self.redact_api_key(value))
            for name, value in response.raw_headers
            if name.lower().startswith(_FORWARDED_HEADER_PREFIXES)
        ]

    def redact_api_key(self, content: bytes) -> bytes:
        """Some providers include a rejected API key in their error message."""
        return self._api_key_pattern.sub(b"[redacted]", content)

    async def close(self) -> None:
        await self._session.close()
