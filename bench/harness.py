"""Shared setup and measurement: servers with fsync enabled, a Turnkeep deployment on them, and timers."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import psutil

from bench.load import Target
from tests.support.api import ApiClient
from tests.support.provider import ScriptedProvider
from tests.support.stack import Stack, create_database, find_free_port, open_stack
from tests.support.waiting import is_port_open, wait_until
from turnkeep_cli.embedded import Postgres, Valkey

_NO_DUE_EVENTS_SQL = "SELECT NOT EXISTS (SELECT 1 FROM turnkeep.outbox_events WHERE due_at <= now())"


@dataclass(frozen=True)
class Servers:
    directory: Path
    database_url: str
    redis_url: str
    postgres_pid: int
    redis_pid: int


@dataclass(frozen=True)
class Deployment:
    stack: Stack
    api: ApiClient
    target: Target

    async def wait_for_workers(self) -> None:
        """Wait until the workers have processed every event that is due."""
        await wait_until(lambda: self.stack.database.fetchval(_NO_DUE_EVENTS_SQL), 300)


@asynccontextmanager
async def open_servers(postgres_options: dict[str, str] | None = None) -> AsyncIterator[Servers]:
    """Start PostgreSQL and Valkey with the configuration of `turnkeep up`, but on TCP ports, as in production."""
    with (
        TemporaryDirectory(prefix="turnkeep-bench-") as directory,
        Postgres(Path(directory, "postgres"), find_free_port(), postgres_options) as postgres,
        Valkey(Path(directory, "valkey"), port=find_free_port()) as valkey,
    ):
        yield Servers(Path(directory), postgres.url, valkey.url, postgres.pid, valkey.pid)


@asynccontextmanager
async def open_deployment(
    servers: Servers, provider: ScriptedProvider | None = None, *, database_url: str | None = None, **settings: Any
) -> AsyncIterator[Deployment]:
    """Start one gateway process on `database_url`, or on a new database. `stack.start_worker()` adds a worker."""
    directory = Path(mkdtemp(dir=servers.directory))
    database_url = database_url or await create_database(servers.database_url)
    environment = provider and provider.environment
    async with open_stack(directory, database_url, servers.redis_url, environment, **settings) as stack:
        stack.is_forking = False
        for setting in ("fsync", "synchronous_commit"):
            assert await stack.database.fetchval("SELECT current_setting($1)", setting) == "on"
        gateway = await stack.start_gateway()
        api = await stack.create_tenant_client()
        yield Deployment(stack, api, Target(api.url, api.key, gateway.pid))


async def wait_for_port(port: int) -> None:
    await wait_until(lambda: is_port_open(port), 60)


def get_cpu_seconds(pid: int) -> float:
    """Return the CPU time of process `pid` and its descendants, including those that have exited."""
    parent = psutil.Process(pid)
    return sum(sum(process.cpu_times()[:4]) for process in (parent, *parent.children(recursive=True)))


async def measure_latencies_ms(call: Callable[[], Awaitable[object]], call_count: int) -> list[float]:
    latencies = []
    for _ in range(call_count):
        start_time = time.perf_counter()
        await call()
        latencies.append(1000 * (time.perf_counter() - start_time))
    return latencies


async def measure_median_ms(call: Callable[[], Awaitable[object]], call_count: int) -> float:
    return median(await measure_latencies_ms(call, call_count))


def report_result(label: str, value: str) -> None:
    print(f"  {label:<62} {value}", flush=True)
