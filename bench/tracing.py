"""Throughput of request pairs with tracing off, sampling 1% and recording every request."""

from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from bench.harness import open_deployment, open_servers, report_result
from bench.load import run_interleaved, run_load, seed_conversations
from tests.support.collector import Collector

_LOAD_SECONDS = 3
_OFF_LABEL = "Tracing off"
_SAMPLING_RATIOS = {"1% of requests sampled": "0.01", "Every request sampled": "1"}


async def run_benchmark(round_count: int = 5) -> None:
    async with AsyncExitStack() as exit_stack:
        collector = await exit_stack.enter_async_context(Collector(decodes_spans=False))
        servers = await exit_stack.enter_async_context(open_servers())
        deployment = await exit_stack.enter_async_context(open_deployment(servers))
        targets = {_OFF_LABEL: deployment.target}
        for label, ratio in _SAMPLING_RATIOS.items():
            deployment.stack.environment |= {
                "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
                "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
                "OTEL_TRACES_SAMPLER_ARG": ratio,
            }
            gateway = await deployment.stack.start_gateway()
            targets[label] = replace(deployment.target, url=gateway.url, pid=gateway.pid)
        await seed_conversations(deployment.target)
        for target in targets.values():
            await run_load(target, 1, mode="read_only")  # warms the cache

        loads = {label: partial(run_load, target, _LOAD_SECONDS) for label, target in targets.items()}
        results = await run_interleaved(loads, round_count)
        assert collector.request_bodies, "No span was exported."
        for label, result in results.items():
            report_result(label, f"{result.format_comparison(results[_OFF_LABEL])}, {targets[label].rss_mb:.0f} MB")
