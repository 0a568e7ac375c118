"""The upstream client connects to the provider with the same settings as the openai SDK."""

import os

import httpx2
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from turnkeep_core.settings import Settings
from turnkeep_gateway.proxy import open_upstream
from turnkeep_gateway.proxy.chat_reader import ChatReplyReader
from turnkeep_gateway.proxy.provider_call import ProviderCall
from turnkeep_gateway.proxy.response import ProxyResponse


@pytest.fixture
async def server(monkeypatch):
    """An HTTP server that records each request and returns a compressed response with a cookie."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("OPENAI_"):
            monkeypatch.delenv(name)

    async def handle_request(request):
        server.requests.append(request)
        response = web.Response(body=b"response", headers={"Set-Cookie": "visitor=1", "X-Request-Id": "req-1"})
        response.enable_compression()
        return response

    async with RawTestServer(handle_request) as server:
        server.requests = []
        yield server


async def send_requests(base_url, request_count=1):
    settings = Settings(_env_file=None, model="chat", model_base_url=base_url, model_api_key="sk-provider-key")
    async with open_upstream(settings) as upstream:
        for _ in range(request_count):
            async with upstream.send_request("/chat/completions", b"{}") as response:
                body = await response.read()
        return body, dict(upstream.filter_response_headers(response))


async def test_sdk_environment_variables_apply_and_cookies_are_ignored(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://localhost:{server.port}/a%20b/v1?api-version=1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "project-1")
    body, headers = await send_requests(None, request_count=2)

    assert body == b"response"
    assert set(headers) == {b"Content-Type", b"X-Request-Id"}
    request = server.requests[-1]
    assert request.raw_path == "/a%20b/v1/chat/completions?api-version=1"
    assert request.headers["Authorization"] == "Bearer sk-provider-key"
    assert request.headers["OpenAI-Project"] == "project-1"
    assert request.headers["Content-Type"] == "application/json"
    assert "Cookie" not in request.headers


async def test_model_list_is_not_redacted_when_it_contains_placeholder_key(provider):
    settings = Settings(_env_file=None, model="chat", model_base_url=provider.url, model_api_key="memory")
    async with (
        open_upstream(settings) as upstream,
        httpx2.AsyncClient(
            transport=httpx2.ASGITransport(ProxyResponse(ProviderCall(upstream, "/models", ChatReplyReader())))
        ) as client,
    ):
        model_list = (await client.get("http://gateway/v1/models")).json()
    assert [model["id"] for model in model_list["data"]] == ["chat", "memory"]


async def test_url_credentials_are_sent_as_basic_auth(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://ann:p%40ss@127.0.0.1:{server.port}/v1")
    await send_requests(None)
    assert server.requests[0].headers["Authorization"] == "Basic YW5uOnBAc3M="


@pytest.mark.parametrize(("no_proxy", "is_proxied"), [("", True), ("127.0.0.1", False)])
async def test_outbound_proxy_is_used_unless_host_is_in_no_proxy(server, provider, monkeypatch, no_proxy, is_proxied):
    monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{server.port}")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    await send_requests(provider.url)
    assert [request.raw_path for request in server.requests] == [f"{provider.url}/chat/completions"] * is_proxied
    assert len(provider.chat.calls) == (not is_proxied)
