import httpx2
import pytest

from tests.support.provider import API_KEY, build_facts_reply
from turnkeep import AsyncClient, Client


@pytest.fixture
def client(api):
    with Client(api.url, api.key) as client:
        yield client


@pytest.fixture
async def async_client(api):
    async with AsyncClient(api.url, api.key) as client:
        yield client


@pytest.fixture
async def model(provider, monkeypatch):
    """A LangChain model that calls the scripted provider."""
    from langchain_openai import ChatOpenAI  # a slow import, which most tests do not need

    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    # LangChain's default HTTP clients are process-wide, and are never closed.
    with httpx2.Client(verify=False) as sync_http_client:
        async with httpx2.AsyncClient(verify=False) as async_http_client:
            http_clients = {"http_client": sync_http_client, "http_async_client": async_http_client}
            yield ChatOpenAI(model="chat", base_url=provider.url, api_key=API_KEY, max_retries=0, **http_clients)


@pytest.fixture
def disabled_agents_tracing():
    from agents import set_trace_provider  # a slow import, which most tests do not need
    from agents.tracing.provider import DefaultTraceProvider

    trace_provider = DefaultTraceProvider()  # it has no exporter
    trace_provider.set_disabled(True)
    set_trace_provider(trace_provider)


@pytest.fixture
async def seeded_memory(api, provider):
    """Create a summary and a fact for the conversation ann/chat, with two messages remaining in its window."""
    await api.update_settings(summary_every=2, window_overlap=2)
    provider.summary.responder = lambda call: "They planned a walk."
    provider.extraction.responder = lambda call: build_facts_reply(("city", "Lisbon", "I live in Lisbon"))
    await api.append_exchange("I live in Lisbon.", "Lovely.")
    await api.append_exchange("Plan a walk.", "Go west.")
    await api.flush_user()
    await api.update_settings(summary_every=100)
