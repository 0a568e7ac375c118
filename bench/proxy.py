"""The chat proxy's added time to first byte, and its resource usage with many concurrent streams."""

import asyncio
import json
import random
import resource
import statistics
import sys
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from itertools import batched, pairwise
from pathlib import Path
from typing import NamedTuple

import aiohttp

from bench.harness import Deployment, get_cpu_seconds, open_deployment, open_servers, report_result, wait_for_port
from bench.load import seed_conversations
from bench.upstream import CHUNK_INTERVAL_SECONDS, DONE_EVENT, PACED_CHUNK_COUNT, RESPONSE_ID
from bench.workload import Messages, generate_turn
from tests.support.stack import find_free_port
from turnkeep_cli.embedded.process import Process

_COMPLETIONS_PATH = "/v1/chat/completions"
_RESPONSES_PATH = "/v1/responses"
_STORED_TURN_COUNT = 8
_RESENT_TURN_COUNT = 200
_STALL_THRESHOLD_SECONDS = 1
_COUNT_COMPLETE_TURNS_SQL = "SELECT count(*) FROM turnkeep.turns WHERE NOT interrupted"


class _Scenario(NamedTuple):
    name: str
    path: str
    fields: Mapping[str, object]  # of the request body
    stored_history: Messages


async def run_benchmark(call_count: int = 300, stream_count: int = 1_000) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 8 * stream_count + 1024), hard_limit))
    async with (
        open_servers() as servers,
        _open_upstream() as upstream_url,
        open_deployment(
            servers, model="instant", model_base_url=f"{upstream_url}/v1", model_api_key="none", recall="off"
        ) as deployment,
    ):
        await _measure_added_latency(deployment, upstream_url, call_count)
        await _measure_concurrent_streams(deployment, stream_count)


async def _measure_added_latency(deployment: Deployment, upstream_url: str, call_count: int) -> None:
    rng, gateway = random.Random(1), deployment.target
    history = [message for _ in range(_RESENT_TURN_COUNT) for message in generate_turn(rng)]
    stored_history = history[-2 * _STORED_TURN_COUNT :]
    # As a reply through the Responses API is stored. Chat Completions is measured with plain messages.
    response_history = [*stored_history[:-1], stored_history[-1] | {"turnkeep_response_id": RESPONSE_ID}]
    question = generate_turn(rng)[:1]
    inputs = {
        "a new message": question,
        "a 100 KB message": generate_turn(rng, message_lengths=(100_000, 0))[:1],
        f"{len(history)} resent messages": history + question,
    }
    scenarios = [
        *(_Scenario(name, _COMPLETIONS_PATH, {"messages": inputs[name]}, stored_history) for name in inputs),
        *(
            _Scenario(f"Responses API, {name}", _RESPONSES_PATH, {"input": inputs[name]}, response_history)
            for name in inputs
        ),
        _Scenario(
            "Responses API, previous_response_id",
            _RESPONSES_PATH,
            {"input": question, "previous_response_id": RESPONSE_ID},
            response_history,
        ),
    ]
    async with (
        gateway.create_session() as proxy_session,
        aiohttp.ClientSession(upstream_url, raise_for_status=True) as direct_session,
    ):
        sessions = proxy_session, direct_session
        for is_streaming in (True, False):
            for name, path, fields, seeded_history in scenarios:
                # Each call uses a separate conversation, so that all calls have the same stored history.
                users = [f"{is_streaming}-{name}-{index}" for index in range(call_count)]
                for batch in batched(users, 32, strict=False):
                    await asyncio.gather(*(_seed_user(proxy_session, user, seeded_history) for user in batch))
                body = _build_body("instant", fields, is_streaming=is_streaming)
                initial_cpu_seconds = get_cpu_seconds(gateway.pid)
                # Proxied and direct calls alternate, so that drift in the machine's speed affects both equally.
                latencies = [
                    [await _time_first_byte(session, path, user, body) for session in sessions] for user in users
                ]
                cpu_ms = 1000 * (get_cpu_seconds(gateway.pid) - initial_cpu_seconds) / call_count
                proxied_ms, direct_ms = (1000 * statistics.median(column) for column in zip(*latencies, strict=True))
                report_result(
                    f"Added time to first byte, {'streaming' if is_streaming else 'non-streaming'}, {name}",
                    f"{proxied_ms - direct_ms:.2f} ms ({proxied_ms:.2f} proxied, {direct_ms:.2f} direct), "
                    f"{cpu_ms:.1f} ms of gateway CPU per call",
                )


async def _seed_user(session: aiohttp.ClientSession, user: str, history: Messages) -> None:
    """Store a fact and `history` for `user`, then read the context to warm the cache."""

    async def send_request(method: str, path: str, body: object) -> None:
        async with session.request(method, f"/v1/users/{user}/{path}", json=body) as response:
            await response.read()

    await send_request("PUT", "facts/city", {"value": "Lisbon"})
    for messages in batched(history, 2, strict=True):
        await send_request("POST", "conversations/c0/turns", {"messages": messages})
    await send_request("POST", "conversations/c0/context", {})


async def _time_first_byte(session: aiohttp.ClientSession, path: str, user: str, body: bytes) -> float:
    start_time = time.perf_counter()
    async with session.post(path, data=body, headers=_build_headers(user, "c0")) as response:
        response_body = await response.content.readany()
        elapsed_seconds = time.perf_counter() - start_time
        response_body += await response.read()
    assert b'"error"' not in response_body, response_body
    return elapsed_seconds


async def _measure_concurrent_streams(deployment: Deployment, stream_count: int) -> None:
    gateway, database = deployment.target, deployment.stack.database
    await seed_conversations(
        gateway, conversation_count=stream_count, user_count=stream_count, turn_count=_STORED_TURN_COUNT
    )
    body = _build_body("paced", {"messages": generate_turn(random.Random(2))[:1]}, is_streaming=True)
    initial_turn_count = await database.fetchval(_COUNT_COMPLETE_TURNS_SQL)
    initial_cpu_seconds = get_cpu_seconds(gateway.pid)

    async def record_chunk_times(index: int) -> list[float]:
        chunk_times, response_body = [], bytearray()
        headers = _build_headers(f"u{index}", f"c{index}")
        async with session.post(_COMPLETIONS_PATH, data=body, headers=headers) as response:
            async for chunk in response.content.iter_any():
                chunk_times.append(time.perf_counter())
                response_body += chunk
        assert response_body.endswith(DONE_EVENT), response_body[-300:]
        return chunk_times

    async with gateway.create_session() as session:
        start_time, peak_rss_mb = time.perf_counter(), 0.0
        streams_future = asyncio.gather(*map(record_chunk_times, range(stream_count)))
        while not streams_future.done():
            peak_rss_mb = max(peak_rss_mb, gateway.rss_mb)
            await asyncio.wait([streams_future], timeout=0.1)
        streams = streams_future.result()

    last_start_time = max(chunk_times[0] for chunk_times in streams)
    concurrent_count = sum(chunk_times[-1] > last_start_time for chunk_times in streams)
    max_gaps = [max(current - previous for previous, current in pairwise(chunk_times)) for chunk_times in streams]
    stored_turn_count = await database.fetchval(_COUNT_COMPLETE_TURNS_SQL) - initial_turn_count
    cpu_seconds = get_cpu_seconds(gateway.pid) - initial_cpu_seconds
    report_result(
        f"{stream_count:,} streams started together, {1 / CHUNK_INTERVAL_SECONDS:g} chunks/s each",
        f"{concurrent_count:,} concurrent after {last_start_time - start_time:.1f} s, "
        f"{stored_turn_count:,} turns stored",
    )
    report_result("  Gateway peak memory", f"{peak_rss_mb:.0f} MB")
    report_result(
        f"  Stalled streams (a pause of over {_STALL_THRESHOLD_SECONDS} s)",
        f"{sum(gap > _STALL_THRESHOLD_SECONDS for gap in max_gaps)}, longest pause {1000 * max(max_gaps):.0f} ms",
    )
    report_result("  Gateway CPU per chunk", f"{1e6 * cpu_seconds / stream_count / PACED_CHUNK_COUNT:.0f} µs")


def _build_headers(user: str, conversation: str) -> dict[str, str]:
    return {"Content-Type": "application/json", "X-User-Id": user, "X-Conversation-Id": conversation}


def _build_body(model: str, fields: Mapping[str, object], *, is_streaming: bool) -> bytes:
    return json.dumps({"model": model, "stream": is_streaming, **fields}).encode()


@asynccontextmanager
async def _open_upstream() -> AsyncIterator[str]:
    port = find_free_port()
    command = [sys.executable, "-m", "uvicorn", "bench.upstream:handle_request", "--port", str(port)]
    command += ["--lifespan", "off", "--log-level", "warning", "--timeout-keep-alive", "75"]
    with Process(command, cwd=Path(__file__).parents[1]):
        await wait_for_port(port)
        yield f"http://127.0.0.1:{port}"
