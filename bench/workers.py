"""One worker's throughput with an instant mock model, its model usage, and the cacheable prefix of chat prompts."""

import json
import random
import time
from itertools import pairwise
from os.path import commonprefix
from statistics import mean, median

import psutil

from bench.harness import Servers, get_cpu_seconds, open_deployment, open_servers, report_result
from bench.load import CONVERSATION_COUNT, seed_conversations
from bench.model import open_instant_provider
from bench.workload import generate_turn
from tests.support.api import build_path
from tests.support.provider import CHAT_MODEL, ScriptedProvider, extract_text
from turnkeep_core.common import tokenizer

_SUMMARY_EVERY = 5  # the default of the `summary_every` setting
_ROUND_COUNT = 4


async def run_benchmark() -> None:
    async with open_servers() as servers:
        for measure_scenario in (_measure_throughput, _measure_model_usage):
            async with open_instant_provider() as provider:
                await measure_scenario(servers, provider)


async def _measure_throughput(servers: Servers, provider: ScriptedProvider) -> None:
    """Each conversation has `_SUMMARY_EVERY` pending turns. A deeper backlog would be batched, inflating the result."""
    async with open_deployment(servers, provider) as deployment:
        worker = psutil.Process(deployment.stack.start_worker().pid)
        await seed_conversations(deployment.target, turn_count=_SUMMARY_EVERY)
        await deployment.wait_for_workers()
        throughputs, turn_count = [], CONVERSATION_COUNT * _SUMMARY_EVERY
        pids = {"worker": worker.pid, "PostgreSQL": servers.postgres_pid}
        cpu_seconds = dict.fromkeys(pids, 0.0)
        for _ in range(_ROUND_COUNT):
            worker.suspend()
            await seed_conversations(deployment.target, turn_count=_SUMMARY_EVERY)
            start_cpu_seconds = {name: get_cpu_seconds(pid) for name, pid in pids.items()}
            start_time = time.perf_counter()
            worker.resume()
            await deployment.wait_for_workers()
            throughputs.append(turn_count / (time.perf_counter() - start_time))
            for name, pid in pids.items():
                cpu_seconds[name] += get_cpu_seconds(pid) - start_cpu_seconds[name]
        report_result("Summaries, fact extraction and indexing", f"{median(throughputs):,.0f} turns/s")
        for name, seconds in cpu_seconds.items():
            report_result(f"CPU time per turn: {name}", f"{1e6 * seconds / (_ROUND_COUNT * turn_count):,.0f} µs")


async def _measure_model_usage(servers: Servers, provider: ScriptedProvider, turn_count: int = 200) -> None:
    async with open_deployment(servers, provider) as deployment:
        deployment.stack.start_worker()
        await deployment.api.request_json("PUT", f"{build_path('ann')}/facts/name", {"value": "Ann"})
        rng, delays_ms = random.Random(3), []
        for seq in range(1, turn_count + 1):
            body = {"model": CHAT_MODEL, "messages": generate_turn(rng)[:1]}
            await deployment.api.request_json(
                "POST", "/v1/chat/completions", body, headers={"X-User-Id": "ann", "X-Conversation-Id": "c"}
            )
            if seq % _SUMMARY_EVERY == 0:
                start_time = time.perf_counter()
                await provider.summary.wait_for_calls(seq // _SUMMARY_EVERY)
                delays_ms.append(1000 * (time.perf_counter() - start_time))
                await deployment.wait_for_workers()

    del delays_ms[0]  # includes the worker's startup time
    report_result(
        "Delay before a due summary starts", f"median {median(delays_ms):.0f} ms, maximum {max(delays_ms):.0f} ms"
    )
    calls = provider.summary.calls + provider.extraction.calls + provider.links.calls
    prompt_tokens = sum(
        tokenizer.count_tokens(extract_text(message)) + tokenizer.TOKENS_PER_MESSAGE
        for call in calls
        for message in call.messages
    )
    schema_tokens = sum(
        tokenizer.count_tokens(json.dumps(call.body["response_format"]))
        for call in calls
        if "response_format" in call.body
    )
    report_result(
        "Background model usage per turn",
        f"{len(calls) / turn_count:.2f} calls, {(prompt_tokens + schema_tokens) / turn_count:.0f} prompt tokens, "
        f"of which {schema_tokens / turn_count:.0f} in schemas",
    )
    prompts = [json.dumps(call.messages) for call in provider.chat.calls]
    prefix_ratios = [len(commonprefix(pair)) / len(pair[1]) for pair in pairwise(prompts)]  # noqa: RUF071 - not paths
    report_result("Chat prompt prefix shared with the previous prompt", f"{mean(prefix_ratios):.0%}")
