"""The HTTP connections to an OpenAI-compatible endpoint.

The base URL and the headers come from the openai SDK. Requests are sent directly with aiohttp, because the SDK's
request path costs several times as much CPU. Import this module lazily: the SDK adds startup time and memory that a
process without model calls does not need.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cached_property
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
import msgspec
import openai
from yarl import URL

from turnkeep_core.llm.errors import ProviderConnectionError, ProviderStatusError
from turnkeep_core.llm.provider import Endpoint
from turnkeep_core.observability import tracing

_CONNECT_TIMEOUT_SECONDS = 10

# Local servers close idle connections after 5 s, and a request that races with the close fails.
_KEEP_ALIVE_SECONDS = 4


class ProviderSession:
    """It never retries, and has a timeout only for connecting."""

    def __init__(self, endpoint: Endpoint) -> None:
        sdk_client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        self.base_url = URL(str(sdk_client.base_url), encoded=True)
        # As in the SDK, credentials in the URL take precedence over the API key.
        headers: dict[str, object] = {} if self.base_url.user else {**sdk_client.auth_headers}
        if endpoint.is_chat_provider:  # OPENAI_CUSTOM_HEADERS, OPENAI_ORG_ID and so on belong only to that provider
            headers |= sdk_client.default_headers
        else:
            headers |= {
                "Accept": "application/json",
                "Content-Type": "application/json",
                "User-Agent": sdk_client.user_agent,
            }
        self._headers = {name: value for name, value in headers.items() if isinstance(value, str)}
        self._ssl_context = httpx2.create_ssl_context()

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def open_response(
        self, path: str, body: bytes | None, span_name: str, span_attributes: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a POST, or a GET if `body` is None. `path` goes before the base URL's query, such as `?api-version=`."""
        url = self.base_url.with_path(self.base_url.raw_path.rstrip("/") + path, encoded=True, keep_query=True)
        method = "GET" if body is None else "POST"
        with tracing.start_client_span(span_name, {**span_attributes, "server.address": url.host or ""}) as span:
            async with self._session.request(method, url, data=body, headers=span.build_headers()) as response:
                span.set_http_status(response.status)
                yield response

    async def post_json(self, path: str, body: Mapping[str, object], *, operation: str) -> bytes:
        """Return the body of a successful response. `operation` is the name in OpenTelemetry's GenAI conventions."""
        attributes = {"gen_ai.operation.name": operation, "gen_ai.request.model": str(body.get("model"))}
        request_body = msgspec.json.encode(body)
        try:
            async with self.open_response(path, request_body, f"provider {operation}", attributes) as response:
                content = await response.read()
                if response.status >= 300:
                    retry_after = response.headers.get("Retry-After", "")
                    raise ProviderStatusError(response.status, _decode_error(content), retry_after)
                return content
        except aiohttp.ClientError as error:
            raise ProviderConnectionError(str(error) or type(error).__name__) from None

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Created on first use, because it needs a running event loop."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, ssl=self._ssl_context),
            headers=self._headers,
            proxy=_resolve_outbound_proxy(self.base_url),
            cookie_jar=aiohttp.DummyCookieJar(),  # a cookie set for one user must not be sent with another's request
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS),
        )


def _decode_error(content: bytes) -> object:
    text = content.decode(errors="replace").strip()
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return text


def _resolve_outbound_proxy(url: URL) -> str | None:
    """Read HTTPS_PROXY and the related variables once. aiohttp would read them in a thread for every request."""
    proxies = {} if proxy_bypass(url.host_port_subcomponent or "") else getproxies()
    proxy_url = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy_url}" if proxy_url and "://" not in proxy_url else proxy_url
