import pytest

from tests.integration.gateway.proxy.chat_client import ChatClient


@pytest.fixture
async def chat(api):
    async with ChatClient(api) as chat:
        yield chat


@pytest.fixture(params=[False, True], ids=["non-streaming", "streaming"])
def stream(request):
    return request.param


@pytest.fixture
def disable_tracing(monkeypatch):
    import agents  # slow to import, and most tests do not need it

    agents.set_tracing_disabled(True)
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")
