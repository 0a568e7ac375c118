"""The tests of the TypeScript and Java clients. They need Node.js and Maven, so only `make test-clients` runs them."""

import pytest

from tests.clients.control_server import open_control_server
from tests.support.provider import API_KEY, build_facts_reply

_EXTRACTED_FACTS = [("name", "老陈", "以后叫我老陈就行"), ("city", "杭州", "我住在杭州")]


@pytest.fixture
async def environment(api, provider):
    """The variables with which a program reaches a new tenant, the scripted model and its control server."""
    provider.extraction.responder = lambda call: build_facts_reply(
        *[(key, value, quote) for key, value, quote in _EXTRACTED_FACTS if quote in call.messages[-1]["content"]]
    )
    async with open_control_server(provider) as control_url:
        yield {
            "TURNKEEP_URL": api.url,
            "TURNKEEP_API_KEY": api.key,
            "OPENAI_BASE_URL": provider.url,
            "OPENAI_API_KEY": API_KEY,
            "MODEL_CONTROL_URL": control_url,
        }
