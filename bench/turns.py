"""A whole turn in the default configuration, compared with Hindsight: recall, an append and their background work.

Both systems use the same embedding model. Turnkeep runs it in its own processes, and Hindsight calls a loopback
endpoint in this process.
"""

import json
import random
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from statistics import mean, median
from typing import Any, Protocol

import aiohttp
from huggingface_hub import hf_hub_download

from bench.harness import get_cpu_seconds, open_deployment, open_servers, report_result
from bench.model import open_instant_provider
from bench.peers.hindsight import build_pgvector_options, open_hindsight
from turnkeep_core.llm.embeddings.local import DEFAULT_MODEL, load_model
from turnkeep_core.llm.embeddings.onnx import OnnxModel

type Exchange = tuple[str, str]

_STORED_TURN_COUNT = 1_000
_TURNS_PER_CONVERSATION = 20
_ROUND_COUNT = 10


class _TextGenerator:
    """English words with a Zipf distribution. The embedding model's vocabulary lists them by frequency."""

    def __init__(self) -> None:
        tokenizer = json.loads(Path(hf_hub_download(DEFAULT_MODEL, "tokenizer.json")).read_text())
        self._words = [
            word for word in tokenizer["model"]["vocab"] if len(word) > 1 and word.isascii() and word.isalpha()
        ]
        self._cumulative_weights = list(accumulate(1 / rank for rank in range(1, len(self._words) + 1)))
        self._rng = random.Random(0)

    def generate_conversation(self) -> list[Exchange]:
        return [(self._generate_text(20), self._generate_text(70)) for _ in range(_TURNS_PER_CONVERSATION)]

    def _generate_text(self, word_count: int) -> str:
        return " ".join(self._rng.choices(self._words, cum_weights=self._cumulative_weights, k=word_count))


class _Embedder:
    """The scripted provider's responder, which also counts the CPU time of its inference."""

    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        self.cpu_seconds = 0.0

    def __call__(self, call: Any) -> list[list[float]]:
        start_time = time.thread_time()
        vectors = [self._model.embed_text(text) for text in call.body["input"]]
        self.cpu_seconds += time.thread_time() - start_time
        return [vector.tolist() for vector in vectors if vector is not None]


class _System(Protocol):
    async def count_recalled(self, conversation: str, query: str) -> int: ...
    async def append_exchanges(self, conversation: str, exchanges: list[Exchange]) -> None: ...
    async def finish_background_work(self) -> None: ...


@dataclass(frozen=True)
class _Turnkeep:
    session: aiohttp.ClientSession

    async def count_recalled(self, conversation: str, query: str) -> int:
        path = f"/v1/users/ann/conversations/{conversation}/context"
        return len((await _post_json(self.session, path, {"input": query}))["recalled"])

    async def append_exchanges(self, conversation: str, exchanges: list[Exchange]) -> None:
        for question, reply in exchanges:
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            await _post_json(self.session, f"/v1/users/ann/conversations/{conversation}/turns", {"messages": messages})

    async def finish_background_work(self) -> None:
        await _post_json(self.session, "/v1/users/ann/flush", {})


@dataclass(frozen=True)
class _Hindsight:
    session: aiohttp.ClientSession

    async def count_recalled(self, conversation: str, query: str) -> int:
        body = {"query": query, "max_tokens": 1000}  # Turnkeep's default budget for recall
        return len((await _post_json(self.session, "/v1/default/banks/ann/memories/recall", body))["results"])

    async def append_exchanges(self, conversation: str, exchanges: list[Exchange]) -> None:
        items = [{"content": text} for exchange in exchanges for text in exchange]
        await _post_json(self.session, "/v1/default/banks/ann/memories", {"items": items})

    async def finish_background_work(self) -> None:
        """Hindsight embeds and indexes before it responds."""


@dataclass
class _Measurements:
    recall_ms: list[float] = field(default_factory=list)
    append_ms: list[float] = field(default_factory=list)
    turn_cpu_ms: list[float] = field(default_factory=list)
    recalled_counts: list[int] = field(default_factory=list)


async def _post_json(session: aiohttp.ClientSession, path: str, body: object) -> Any:
    async with session.post(path, json=body) as response:
        return await response.json()


async def _run_conversation(system: _System, name: str, exchanges: list[Exchange], results: _Measurements) -> None:
    for exchange in exchanges:
        start_time = time.perf_counter()
        results.recalled_counts.append(await system.count_recalled(name, exchange[0]))
        recalled_at = time.perf_counter()
        await system.append_exchanges(name, [exchange])
        results.recall_ms.append(1000 * (recalled_at - start_time))
        results.append_ms.append(1000 * (time.perf_counter() - recalled_at))
    await system.finish_background_work()


async def run_benchmark() -> None:
    text_generator, embedder = _TextGenerator(), _Embedder(await load_model(None))
    async with AsyncExitStack() as exit_stack:
        servers = await exit_stack.enter_async_context(open_servers(build_pgvector_options()))
        provider = await exit_stack.enter_async_context(open_instant_provider())
        provider.embeddings.responder = embedder
        deployment = await exit_stack.enter_async_context(open_deployment(servers, provider, embeddings="local"))
        worker = deployment.stack.start_worker()
        peer = await exit_stack.enter_async_context(open_hindsight(servers, provider))
        systems: dict[str, _System] = {
            "Turnkeep": _Turnkeep(await exit_stack.enter_async_context(deployment.target.create_session())),
            "Hindsight": _Hindsight(await exit_stack.enter_async_context(peer.create_session())),
        }
        pids = {"Turnkeep": (deployment.target.pid, worker.pid, servers.redis_pid), "Hindsight": (peer.pid,)}

        def get_total_cpu_seconds(label: str) -> float:
            return embedder.cpu_seconds + sum(map(get_cpu_seconds, (servers.postgres_pid, *pids[label])))

        for index in range(_STORED_TURN_COUNT // _TURNS_PER_CONVERSATION):
            exchanges = text_generator.generate_conversation()
            for system in systems.values():
                await system.append_exchanges(f"stored-{index}", exchanges)
                await system.finish_background_work()

        results = {label: _Measurements() for label in systems}
        for index in range(_ROUND_COUNT):
            exchanges = text_generator.generate_conversation()
            for label, system in systems.items():
                initial_cpu_seconds = get_total_cpu_seconds(label)
                await _run_conversation(system, f"measured-{index}", exchanges, results[label])
                cpu_seconds = get_total_cpu_seconds(label) - initial_cpu_seconds
                results[label].turn_cpu_ms.append(1000 * cpu_seconds / len(exchanges))

    ours, theirs = results["Turnkeep"], results["Hindsight"]
    for label, our_values, their_values in (
        ("Recall, p50", ours.recall_ms, theirs.recall_ms),
        ("Append, p50", ours.append_ms, theirs.append_ms),
        ("CPU of a turn, in all processes", ours.turn_cpu_ms, theirs.turn_cpu_ms),
    ):
        our_ms, their_ms = median(our_values), median(their_values)
        report_result(label, f"{our_ms:.1f} ms, Hindsight {their_ms:.1f} ms ({their_ms / our_ms:.1f}x)")
    report_result(
        "Recalled messages, mean", f"{mean(ours.recalled_counts):.1f}, Hindsight {mean(theirs.recalled_counts):.1f}"
    )
