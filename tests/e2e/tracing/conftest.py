"""A stack that exports its spans to `collector`. The `api` fixture uses it in this directory."""

import pytest

from tests.support.collector import Collector
from tests.support.stack import create_database, open_stack
from tests.support.timeouts import EXTENDED_TIMEOUTS


@pytest.fixture(scope="module")
async def collector():
    async with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
async def stack(tmp_path_factory, postgres, valkey, shared_provider, collector):
    # With this variable, FastAPI would export its own spans and logs, which contain paths and exception messages.
    environment = shared_provider.environment | collector.environment | {"FASTAPI_OTEL_AUTO_CONFIGURE": "true"}
    directory, database_url = tmp_path_factory.mktemp("stack"), await create_database(postgres.url)
    async with open_stack(
        directory, database_url, valkey.url, environment, timeouts=EXTENDED_TIMEOUTS, embeddings="embedding"
    ) as stack:
        stack.start_worker()
        await stack.start_gateway()
        yield stack
