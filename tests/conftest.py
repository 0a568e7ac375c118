"""Real PostgreSQL and Valkey, real gateway and worker processes, and a scripted model over HTTP.

Most tests share one stack, and get a separate tenant through `api`. A test that injects a fault, or needs other
settings, creates a separate stack with `new_stack`. If `TURNKEEP_TEST_CITUS_URL` is set, the stacks use
distributed databases on that cluster. The stacks of these fixtures use `EXTENDED_TIMEOUTS`.
"""

from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from hypothesis import HealthCheck, settings

from tests.support import citus
from tests.support.provider import ScriptedProvider
from tests.support.stack import create_database, open_stack
from tests.support.tenants import open_tenant_client
from tests.support.timeouts import EXTENDED_TIMEOUTS
from tests.support.waiting import wait_until
from turnkeep_cli.embedded import Postgres, Valkey
from turnkeep_core.common import gc_tuning
from turnkeep_core.repositories import jobs

gc_tuning.configure_gc()  # the frameworks under test allocate millions of objects

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(scope="session")
def open_test_database(postgres):
    """`async with open_test_database()` yields the URL of a new database."""

    @asynccontextmanager
    async def open_stock_database():
        yield await create_database(postgres.url)

    return citus.open_distributed_database if citus.COORDINATOR_URL else open_stock_database


@pytest.fixture(scope="session")
def valkey(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as server:
        yield server


@pytest.fixture(scope="session")
async def shared_provider():
    async with ScriptedProvider() as provider:
        yield provider


@pytest.fixture
def provider(shared_provider):
    yield shared_provider
    shared_provider.reset()


@pytest.fixture(scope="session")
def open_running_stack(tmp_path_factory, open_test_database, valkey, shared_provider):
    """`async with open_running_stack(idle_seconds=1)` runs a worker and a gateway on a new database."""

    @asynccontextmanager
    async def open_with_settings(**settings):
        directory = tmp_path_factory.mktemp("stack")
        async with (
            open_test_database() as database_url,
            open_stack(
                directory, database_url, valkey.url, shared_provider.environment, timeouts=EXTENDED_TIMEOUTS, **settings
            ) as stack,
        ):
            stack.start_worker()
            await stack.start_gateway()
            await wait_until(lambda: jobs.list_worker_models(stack.database))
            yield stack

    return open_with_settings


@pytest.fixture(scope="session")
async def stack(open_running_stack):
    async with open_running_stack(sweep_seconds=1, log_level="debug") as stack:
        yield stack


@pytest.fixture
async def api(stack, provider):
    async with open_tenant_client(stack, provider) as api:
        yield api


@pytest.fixture
async def new_stack(tmp_path_factory, open_test_database, valkey, provider):
    """`await new_stack(idle_seconds=1)` returns a stack with a migrated database and no running process.

    With `scripted=True` it uses the scripted model, and otherwise `extractive`.
    """
    async with AsyncExitStack() as exit_stack:

        async def create_stack(*, scripted=False, database_url=None, redis_url=None, **settings):
            stack_context = open_stack(
                tmp_path_factory.mktemp("stack"),
                database_url or await exit_stack.enter_async_context(open_test_database()),
                redis_url or valkey.url,
                provider.environment if scripted else None,
                timeouts=EXTENDED_TIMEOUTS,
                **settings,
            )
            return await exit_stack.enter_async_context(stack_context)

        yield create_stack
