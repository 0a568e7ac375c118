import pytest

from tests.support.webhook_endpoint import WebhookEndpoint


@pytest.fixture(scope="module")
async def stack(open_running_stack):
    async with open_running_stack(sweep_seconds=0.2, log_level="debug", webhook_allowed_hosts="127.0.0.1") as stack:
        yield stack


@pytest.fixture
async def endpoint():
    async with WebhookEndpoint() as endpoint:
        yield endpoint
