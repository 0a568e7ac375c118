"""The cost of publishing webhook events, and the latency and throughput of their delivery."""

import time
from statistics import median

from bench.harness import Deployment, Servers, get_cpu_seconds, open_deployment, open_servers, report_result
from tests.support.api import USER_PATH
from tests.support.waiting import wait_until
from tests.support.webhook_endpoint import WebhookEndpoint
from turnkeep_core.domain.identifiers import UserRef

_EVENT_COUNT = 5_000
_PUBLISH_SQL = "SELECT count(turnkeep.publish_memory_change($1, 'edit')) FROM generate_series(1, $2)"


async def run_benchmark() -> None:
    async with (
        open_servers() as servers,
        open_deployment(servers, webhook_allowed_hosts="127.0.0.1") as deployment,
        WebhookEndpoint() as endpoint,
    ):
        api = deployment.api
        await api.append_exchange("Hello.")
        await _measure_publishing(deployment, servers, "with no webhook")
        await endpoint.create_webhook(api)
        await _measure_publishing(deployment, servers, "with one webhook")

        worker = deployment.stack.start_worker()
        await wait_until(lambda: endpoint.requests)
        start_time, start_cpu_seconds = time.perf_counter(), get_cpu_seconds(worker.pid)
        await wait_until(lambda: len(endpoint.requests) >= _EVENT_COUNT, 600)
        throughput = _EVENT_COUNT / (time.perf_counter() - start_time)
        cpu_ms = 1000 * (get_cpu_seconds(worker.pid) - start_cpu_seconds) / _EVENT_COUNT
        report_result("One worker, one endpoint on loopback", f"{throughput:,.0f} events/s, {cpu_ms:.1f} ms CPU each")

        latencies_ms = []
        for _ in range(20):
            endpoint.requests.clear()
            start_time = time.perf_counter()
            await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": "premium"})
            await wait_until(lambda: endpoint.requests)
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
        report_result("From a change to its delivery, median", f"{median(latencies_ms):.0f} ms")


async def _measure_publishing(deployment: Deployment, servers: Servers, label: str) -> None:
    user = UserRef.from_external_id(deployment.api.tenant, "ann")
    start_cpu_seconds = get_cpu_seconds(servers.postgres_pid)
    async with deployment.stack.database.open_transaction(timeout=120) as session:
        await session.execute(_PUBLISH_SQL, user.id, _EVENT_COUNT)
    microseconds = 1e6 * (get_cpu_seconds(servers.postgres_pid) - start_cpu_seconds) / _EVENT_COUNT
    report_result(f"PostgreSQL CPU added to a memory change, {label}", f"{microseconds:.0f} µs")
