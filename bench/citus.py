"""CPU time for one turn on a Citus coordinator and on each node, with 1, 2 and 4 nodes.

`TURNKEEP_TEST_CITUS_URL` names the coordinator of a cluster with four nodes, all on this machine.
"""

import secrets
from collections.abc import Awaitable, Callable

import psutil
from yarl import URL

from bench.harness import Deployment, Servers, get_cpu_seconds, open_deployment, open_servers, report_result
from bench.load import run_load, seed_conversations
from tests.support import citus
from turnkeep_core.postgres import migrator
from turnkeep_core.postgres.database import open_database
from turnkeep_core.postgres.distribution import DEFAULT_SHARD_COUNT
from turnkeep_core.settings import Settings

_NODE_COUNTS = (1, 2, 4)
_LOAD_SECONDS = 8
_CONNECTION_COUNT = 64
_COUNT_TURNS_SQL = "SELECT sum(last_seq) FROM turnkeep.conversations"


async def run_benchmark() -> None:
    if not citus.COORDINATOR_URL:
        raise SystemExit("Set TURNKEEP_TEST_CITUS_URL to the coordinator of a cluster on this machine.")
    server_urls = await citus.list_server_urls(citus.COORDINATOR_URL)
    if len(server_urls) <= max(_NODE_COUNTS):
        raise SystemExit(f"The cluster has {len(server_urls) - 1} nodes, but {max(_NODE_COUNTS)} are needed.")
    async with open_servers() as servers:
        async with open_deployment(servers) as deployment:
            await _measure_deployment("Stock PostgreSQL", deployment, [servers.postgres_pid])
        for node_count in _NODE_COUNTS:
            await _measure_cluster(servers, server_urls[: node_count + 1])


async def _measure_cluster(servers: Servers, server_urls: list[URL]) -> None:
    name = f"bench_{secrets.token_hex(6)}"
    try:
        database_url = await citus.create_cluster_database(server_urls, name)
        async with open_database(Settings(_env_file=None, database_url=database_url)) as database:
            await migrator.apply_migrations(database)
            await migrator.distribute_database(database, DEFAULT_SHARD_COUNT)
        pids = [await _find_postmaster_pid(url) for url in server_urls]
        async with open_deployment(servers, database_url=database_url) as deployment:
            await _measure_deployment(f"Nodes: {len(server_urls) - 1}", deployment, pids)
    finally:
        await citus.drop_cluster_database(server_urls, name)


async def _find_postmaster_pid(url: URL) -> int:
    async with citus.connect(url) as connection:
        return psutil.Process(connection.get_server_pid()).ppid()


async def _measure_deployment(label: str, deployment: Deployment, pids: list[int]) -> None:
    """`pids` are those of the coordinator, or of the only server, and then of the nodes."""
    database = deployment.stack.database

    async def measure_microseconds(run: Callable[[], Awaitable[object]]) -> list[float]:
        start_seconds = list(map(get_cpu_seconds, pids))
        await run()
        return [1e6 * (get_cpu_seconds(pid) - seconds) for pid, seconds in zip(pids, start_seconds, strict=True)]

    async def send_pairs() -> None:
        await run_load(deployment.target, _LOAD_SECONDS, connection_count=_CONNECTION_COUNT)

    async def process_backlog() -> None:
        deployment.stack.start_worker()
        await deployment.wait_for_workers()

    await seed_conversations(deployment.target, turn_count=1)
    await send_pairs()  # fills the cache, and lets each session cache its plans
    initial_turn_count = await database.fetchval(_COUNT_TURNS_SQL)
    request_times = await measure_microseconds(send_pairs)
    turn_count = await database.fetchval(_COUNT_TURNS_SQL)
    _report_times(f"{label}, a read and an append", request_times, turn_count - initial_turn_count)
    _report_times(f"{label}, background jobs", await measure_microseconds(process_backlog), turn_count)


def _report_times(label: str, microseconds: list[float], turn_count: int) -> None:
    coordinator_time, *node_times = times = [time / turn_count for time in microseconds]
    result = f"{sum(times):,.0f} µs a turn, over {turn_count:,} turns"
    if node_times:
        result += (
            f"; coordinator {coordinator_time:,.0f} ({coordinator_time / sum(times):.0%}), "
            f"nodes {' '.join(f'{time:,.0f}' for time in node_times)} "
            f"(the busiest has {max(node_times) / sum(node_times) * len(node_times):.2f}/N)"
        )
    report_result(label, result)
