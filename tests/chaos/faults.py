"""The faults and their schedule. Each fault reverts only its own effect, so Turnkeep must recover by itself."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import psutil
from redis.asyncio import Redis

from tests.support.provider import ConnectionDrop, ErrorResponse, RawResponse

_SHORT_FAULT_SECONDS_RANGE = (0.1, 1.0)
# A long fault exceeds every timeout of its component, and the lease on a worker's events.
_LONG_FAULT_SECONDS = {"gateway": 6, "worker": 12, "PostgreSQL": 6, "Redis": 6, "model": 6}
_LONG_FAULT_PROBABILITY = 0.12


class Fault(NamedTuple):
    component: str
    name: str
    action: Callable  # async, called with `seconds`
    seconds: float = 0


class FaultInjector:
    """Faults in different components may overlap. Faults in the same component are serialized."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._component_locks = defaultdict(asyncio.Lock)

    def build_schedule(self, fault_count, seed, *, short_only=False):
        """Sample without replacement, so that every fault is scheduled once before any is repeated."""
        rng, faults, schedule = random.Random(seed), list(self._iter_faults()), []
        while len(schedule) < fault_count:
            for fault in rng.sample(faults, len(faults)):
                if rng.random() < _LONG_FAULT_PROBABILITY and not short_only:
                    seconds = _LONG_FAULT_SECONDS[fault.component.split()[0]]
                else:
                    seconds = rng.uniform(*_SHORT_FAULT_SECONDS_RANGE)
                schedule.append(fault._replace(seconds=seconds))
        return schedule[:fault_count]

    async def inject_fault(self, fault, on_start):
        async with self._component_locks[fault.component]:
            on_start(fault)
            await fault.action(fault.seconds)

    def _iter_faults(self):
        cluster = self._cluster
        for node in cluster.nodes:
            yield Fault(node.name, "kill -9", partial(self._kill_node, node))
            yield Fault(node.name, "pause", lambda seconds, node=node: _pause_process(node.process.pid, seconds))
            yield Fault(node.name, "dropped connections", partial(_drop_connections, node.proxies))
            yield Fault(node.name, "hung connections", partial(_pause_traffic, node.proxies))
        for component, server, proxies in (
            ("PostgreSQL", cluster.postgres, [node.postgres_proxy for node in cluster.nodes]),
            ("Redis", cluster.redis, [node.redis_proxy for node in cluster.nodes]),
        ):
            yield Fault(component, "kill -9", partial(_restart_server, server, crash_server))
            yield Fault(component, "restart", partial(_restart_server, server, type(server).stop))
            yield Fault(component, "pause", lambda seconds, server=server: _pause_process(server.pid, seconds))
            yield Fault(component, "dropped connections", partial(_drop_connections, proxies))
        yield Fault("Redis", "flush", partial(_flush_redis, cluster.redis))
        yield Fault("Redis", "rollback", partial(_roll_back_redis, cluster.redis))
        for name, failure in {
            "503": ErrorResponse(503),
            "429": ErrorResponse(429, headers={"Retry-After": "1"}),
            "dropped calls": ConnectionDrop(),
            "truncated JSON": RawResponse(b'{"choices": [{"mess'),
        }.items():
            yield Fault("model", name, partial(_fail_model_calls, cluster.provider, failure))
        yield Fault("model", "hung calls", partial(_block_model_calls, cluster.provider))

    async def _kill_node(self, node, seconds):
        if not node.process.is_running:
            return  # a restart would hide this unexpected exit, which is reported as a `crashed` violation
        await asyncio.to_thread(node.process.kill)
        await asyncio.sleep(seconds)
        async with self._component_locks["PostgreSQL"]:  # a node fails to start while PostgreSQL is unavailable
            await node.start()


def crash_server(server):
    """Send SIGKILL to `server` and all of its child processes."""
    for process in _list_process_tree(server.pid):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    server.kill()


@contextmanager
def suspend_process_tree(pid):
    processes = _list_process_tree(pid)
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def _list_process_tree(pid):
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


async def _pause_process(pid, seconds):
    with suspend_process_tree(pid):
        await asyncio.sleep(seconds)


async def _drop_connections(proxies, seconds):
    for _ in range(3):
        for proxy in proxies:
            proxy.cut_connections()
        await asyncio.sleep(seconds / 3)


async def _pause_traffic(proxies, seconds):
    for proxy in proxies:
        proxy.pause_traffic()
    await asyncio.sleep(seconds)
    for proxy in proxies:
        proxy.resume_traffic()


async def _restart_server(server, stop_server, seconds):
    await asyncio.to_thread(stop_server, server)
    await asyncio.sleep(seconds)
    await asyncio.to_thread(server.start)


async def _flush_redis(redis, _seconds):
    async with Redis.from_url(redis.url) as client:
        await client.flushall()


async def _roll_back_redis(redis, seconds):
    async with Redis.from_url(redis.url) as client:
        await client.save()
    await asyncio.sleep(seconds)
    await _restart_server(redis, crash_server, 0)
    (redis.data_directory / "dump.rdb").unlink()


async def _fail_model_calls(provider, failure, seconds):
    provider.start_outage(failure)
    await asyncio.sleep(seconds)
    provider.end_outage()


async def _block_model_calls(provider, seconds):
    scripts = (provider.summary, provider.extraction, provider.links)
    for script in scripts:
        script.is_responsive.clear()
    await asyncio.sleep(seconds)
    for script in scripts:
        script.is_responsive.set()
