"""The system under test: PostgreSQL, Redis, a scripted model, two gateways and two workers, all on loopback."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from tests.chaos.chat_script import ChatScript
from tests.chaos.markers import configure_provider
from tests.support.fault_proxy import FaultProxy
from tests.support.provider import ScriptedProvider
from tests.support.stack import Stack, find_free_port, open_stack
from tests.support.waiting import is_port_open, wait_until
from turnkeep_cli.embedded import Postgres, Valkey

SUMMARY_EVERY = 10

_SETTINGS = {
    "summary_every": SUMMARY_EVERY,
    "idle_seconds": 4,
    "sweep_seconds": 2,
    "memory_timeout_seconds": 4,
    "database_connections": 4,  # after a fault, each new connection plans every query again
    "recall": "off",  # it costs a search, so only a few requests enable it
}
# A commit is still written to the kernel before it is acknowledged, and no fault clears the kernel's page cache.
_POSTGRES_OPTIONS = {"fsync": "off"}
_NODE_NAMES = ("gateway 1", "gateway 2", "worker 1", "worker 2")


@dataclass
class Node:
    """A gateway or worker process, with dedicated fault proxies to PostgreSQL and Redis."""

    name: str
    stack: Stack
    postgres_proxy: FaultProxy
    redis_proxy: FaultProxy
    port: int

    @property
    def proxies(self):
        return self.postgres_proxy, self.redis_proxy

    async def start(self):
        urls = {"database_url": self.postgres_proxy.url, "redis_url": self.redis_proxy.url}
        if self.name.startswith("gateway"):
            self.process = await self.stack.start_gateway(port=self.port, **urls)
        else:
            self.process = self.stack.start_worker(worker_address=f"127.0.0.1:{self.port}", **urls)
            await wait_until(self._is_listening, 60)

    async def _is_listening(self):
        assert self.process.is_running, f"{self.name} exited during startup: see {self.stack.log}"
        return await is_port_open(self.port)


@dataclass
class Cluster:
    stack: Stack
    postgres: Postgres
    redis: Valkey
    provider: ScriptedProvider
    gateways: list[Node]
    workers: list[Node]

    @property
    def nodes(self):
        return self.gateways + self.workers

    @property
    def gateway_urls(self):
        return [gateway.process.url for gateway in self.gateways]


@asynccontextmanager
async def open_cluster(directory):
    async with AsyncExitStack() as exit_stack:
        postgres = exit_stack.enter_context(Postgres(directory / "postgres", find_free_port(), _POSTGRES_OPTIONS))
        redis = exit_stack.enter_context(Valkey(directory / "redis", find_free_port()))
        provider = await exit_stack.enter_async_context(ScriptedProvider())
        configure_provider(provider)
        provider.chat = ChatScript()
        postgres_proxies, redis_proxies = [
            {name: await exit_stack.enter_async_context(FaultProxy(server.url)) for name in _NODE_NAMES}
            for server in (postgres, redis)
        ]
        stack = await exit_stack.enter_async_context(
            open_stack(directory, postgres.url, redis.url, provider.environment, **_SETTINGS)
        )
        nodes = [
            Node(name, stack, postgres_proxies[name], redis_proxies[name], find_free_port()) for name in _NODE_NAMES
        ]
        await asyncio.gather(*(node.start() for node in nodes))
        yield Cluster(stack, postgres, redis, provider, gateways=nodes[:2], workers=nodes[2:])
