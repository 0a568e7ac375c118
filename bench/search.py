"""The cost of search and of recall over HTTP, and the effect of searches on other requests and on memory.

Unless a row says "local", vectors come from a mock endpoint that responds immediately, so latencies include that
request but no inference. CPU times are those of the gateway and PostgreSQL.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import accumulate, batched
from statistics import median, quantiles

import psutil

from bench.harness import Servers, get_cpu_seconds, measure_latencies_ms, open_deployment, open_servers, report_result
from tests.support.api import ApiClient, build_path
from tests.support.provider import API_KEY, ScriptedProvider
from tests.support.stack import Stack
from tests.support.waiting import wait_until
from turnkeep_core.domain.identifiers import UserRef

_MESSAGE_COUNTS = (2_000, 20_000)  # one user for each; the count is also the user's id
_TURNS_PER_CONVERSATION = 20
_DIMENSIONS = 384
_REQUEST_COUNT = 200
_CLIENT_COUNT = 16
_ROUND_COUNT = 4  # the kinds of request alternate, so that a change in the machine's load affects all of them
_ACTIVE_USER_COUNT, _ACTIVE_USER_MESSAGE_COUNT = 10_000, 80

# Recall adds at most three messages for a general question, and fills its budget for a question about the past.
_QUESTION_TEMPLATES = {"general": "What is {}?", "about the past": "What did I say about {}?"}

_COPY_USER_SQL = """
CREATE TEMP TABLE copies AS SELECT * FROM turnkeep.{table} WHERE {id_column} = '\\x{user_id}';
ALTER TABLE copies DROP {id_column};
INSERT INTO turnkeep.{table} ({id_column}, {columns}) SELECT new_id, copies.* FROM new_users, copies ORDER BY 1;
DROP TABLE copies
"""
_LIST_COLUMNS_SQL = """
SELECT string_agg(column_name, ', ' ORDER BY ordinal_position) FROM information_schema.columns
WHERE table_schema = 'turnkeep' AND table_name = $1 AND column_name <> $2
"""

_rng = random.Random(0)

# A Zipf distribution without the 100 most frequent ranks, which are stop words in real text.
_WORDS = [f"w{rank}" for rank in range(100, 30_000)]
_CUMULATIVE_WEIGHTS = list(accumulate(1 / rank for rank in range(100, 30_000)))
_VECTORS = [[round(_rng.gauss(0, 1), 2) for _ in range(_DIMENSIONS)] for _ in range(2_000)]


def _generate_text(word_count: int) -> str:
    return " ".join(_rng.choices(_WORDS, cum_weights=_CUMULATIVE_WEIGHTS, k=word_count))


async def _append_exchange(api: ApiClient, path: str) -> None:
    await api.append_exchange(_generate_text(12), _generate_text(48), path=path)


async def _read_context(api: ApiClient, path: str, template: str, *, recall: bool) -> None:
    context = await api.get_context(path, input=template.format(_generate_text(4)), recall=recall)
    assert not context["recall_omitted"]


async def _seed_user(api: ApiClient, message_count: int) -> None:
    user = str(message_count)

    async def seed_conversation(conversation: int) -> None:
        for _ in range(_TURNS_PER_CONVERSATION):
            await _append_exchange(api, build_path(user, str(conversation)))

    for conversations in batched(range(message_count // 2 // _TURNS_PER_CONVERSATION), _CLIENT_COUNT, strict=False):
        await asyncio.gather(*map(seed_conversation, conversations))
    while (await api.post(f"{build_path(user)}/flush")).status_code == 504:
        print("Waiting for the worker…")


async def _copy_user(stack: Stack, api: ApiClient, user: str, new_users: list[str]) -> None:
    """Copy `user` with SQL, because appending and indexing the copies would be too slow."""
    user_id, *new_ids = (UserRef.from_external_id(api.tenant, name).id for name in (user, *new_users))
    async with stack.database.acquire_connection(timeout=1800) as connection:
        await connection.execute("CREATE TEMP TABLE new_users (new_id bytea)")
        await connection.execute("INSERT INTO new_users SELECT unnest($1::bytea[])", new_ids)
        for table in ("users", "conversations", "turns", "index_entries", "summaries"):
            id_column = "id" if table == "users" else "user_id"
            columns = await connection.fetchval(_LIST_COLUMNS_SQL, table, id_column)
            await connection.execute(
                _COPY_USER_SQL.format(table=table, id_column=id_column, columns=columns, user_id=user_id.hex())
            )
        await connection.execute("VACUUM ANALYZE")
        await connection.execute("CHECKPOINT")


async def _send_search(api: ApiClient, message_count: int, term_count: int) -> None:
    query = f"{_generate_text(term_count - 1)} w100"  # the most frequent word guarantees a full page of hits
    page = await api.request_json("POST", f"{build_path(str(message_count))}/search", {"query": query})
    assert len(page["data"]) == 10


async def _measure_percentiles(send_request: Callable[[], Awaitable[object]]) -> str:
    percentiles = quantiles(await measure_latencies_ms(send_request, _REQUEST_COUNT), n=100)
    return f"p50 {percentiles[49]:5.1f} ms, p95 {percentiles[94]:5.1f} ms"


async def _measure_searches(api: ApiClient, gateway: psutil.Process) -> None:
    for message_count in _MESSAGE_COUNTS:
        for term_count in (6, 24):
            percentiles = await _measure_percentiles(partial(_send_search, api, message_count, term_count))
            report_result(f"{message_count:,} messages, {term_count} terms", percentiles)

    read_messages = partial(api.get_messages, build_path(str(_MESSAGE_COUNTS[0]), "0"))
    report_result("Message reads, with no searches", await _measure_percentiles(read_messages))
    read_task = asyncio.create_task(_measure_percentiles(read_messages))
    rss_samples = [gateway.memory_info().rss]

    async def run_search_loop() -> None:
        while not read_task.done():
            await _send_search(api, _MESSAGE_COUNTS[-1], 6)
            rss_samples.append(gateway.memory_info().rss)

    await asyncio.gather(*(run_search_loop() for _ in range(_CLIENT_COUNT)))
    report_result(
        f"Message reads, while {_CLIENT_COUNT} clients search {_MESSAGE_COUNTS[-1]:,} messages", await read_task
    )
    report_result("Gateway memory, initial and peak", f"{rss_samples[0] >> 20} MB, {max(rss_samples) >> 20} MB")


async def _measure_contexts(api: ApiClient, message_count: int, server_pids: list[int]) -> None:
    """Compare contexts with and without recall. A turn is appended before each."""
    path = build_path(str(message_count), "0")
    reads: dict[str, Callable[[], Awaitable[object]]] = {
        "append only": partial(asyncio.sleep, 0),
        "no recall": partial(_read_context, api, path, "{}", recall=False),
    }
    for name, template in _QUESTION_TEMPLATES.items():
        reads[f"recall, {name}"] = partial(_read_context, api, path, template, recall=True)
    latencies: dict[str, list[float]] = {name: [] for name in reads}
    cpu_seconds = dict.fromkeys(reads, 0.0)
    for _ in range(_ROUND_COUNT):
        for name, read in reads.items():
            cpu_seconds[name] -= sum(map(get_cpu_seconds, server_pids))
            for _ in range(_REQUEST_COUNT // _ROUND_COUNT):
                await _append_exchange(api, path)
                latencies[name] += await measure_latencies_ms(read, 1)
            cpu_seconds[name] += sum(map(get_cpu_seconds, server_pids))

    append_seconds = cpu_seconds.pop("append only")
    cpu_ms = {name: 1000 * (seconds - append_seconds) / _REQUEST_COUNT for name, seconds in cpu_seconds.items()}
    for name in cpu_ms:
        p50 = median(latencies[name])
        report_result(
            f"{message_count:,} messages, {name}",
            f"p50 {p50:5.1f} ms ({p50 / median(latencies['no recall']):4.1f}x), "
            f"CPU {cpu_ms[name]:5.1f} ms ({cpu_ms[name] / cpu_ms['no recall']:4.1f}x)",
        )


async def _measure_active_users(stack: Stack, api: ApiClient, server_pids: list[int]) -> None:
    """Every user reads one context with recall, twice. `server_pids` starts with the gateway's."""
    users = [f"active-{index}" for index in range(_ACTIVE_USER_COUNT)]
    await _seed_user(api, _ACTIVE_USER_MESSAGE_COUNT)
    await _copy_user(stack, api, str(_ACTIVE_USER_MESSAGE_COUNT), users)
    gateway = psutil.Process(server_pids[0])
    initial_rss = gateway.memory_info().rss
    for name in ("first", "second"):
        start_seconds, latencies = sum(map(get_cpu_seconds, server_pids)), []
        for user in users:
            read = partial(
                _read_context, api, build_path(user, "new"), _QUESTION_TEMPLATES["about the past"], recall=True
            )
            latencies += await measure_latencies_ms(read, 1)
        cpu_ms = 1000 * (sum(map(get_cpu_seconds, server_pids)) - start_seconds) / len(users)
        growth_mb = (gateway.memory_info().rss - initial_rss) >> 20
        report_result(
            f"{len(users):,} users of {_ACTIVE_USER_MESSAGE_COUNT} messages, {name} recall of each",
            f"p50 {median(latencies):5.1f} ms, CPU {cpu_ms:5.1f} ms, memory +{growth_mb} MB",
        )


async def _measure_mock_deployment(servers: Servers, provider: ScriptedProvider) -> None:
    provider.embeddings.responder = lambda call: _rng.choices(_VECTORS, k=len(call.body["input"]))
    async with open_deployment(
        servers, embeddings="scripted", embeddings_base_url=provider.url, embeddings_api_key=API_KEY
    ) as deployment:
        stack, api = deployment.stack, deployment.api
        stack.start_worker()
        for message_count in _MESSAGE_COUNTS:
            await _seed_user(api, message_count)
        print("Search by keywords and vectors")
        await _measure_searches(api, psutil.Process(deployment.target.pid))

        keyword_gateway = await stack.start_gateway(embeddings="off")
        keyword_api = await stack.create_client(api.key, url=keyword_gateway.url)
        print("Search by keywords")
        await _measure_searches(keyword_api, psutil.Process(keyword_gateway.pid))
        print("Contexts, with keyword recall")
        for message_count in _MESSAGE_COUNTS:
            await _measure_contexts(keyword_api, message_count, [keyword_gateway.pid, servers.postgres_pid])

        cold_gateway = await stack.start_gateway(embeddings="off", search_cache_mb=0)
        cold_api = await stack.create_client(api.key, url=cold_gateway.url)
        print("Contexts, with keyword recall and an empty search cache")
        for message_count in _MESSAGE_COUNTS:
            await _measure_contexts(cold_api, message_count, [cold_gateway.pid, servers.postgres_pid])

        print("Active users, with keywords and vectors")
        await _measure_active_users(stack, api, [deployment.target.pid, servers.postgres_pid])


async def _measure_local_deployment(servers: Servers) -> None:
    async with open_deployment(servers, embeddings="local") as deployment:
        stack, api = deployment.stack, deployment.api
        stack.start_worker()
        await wait_until(lambda: stack.log.read_text().count("embedding model loaded") == 2, 300)
        await _seed_user(api, _MESSAGE_COUNTS[0])
        print("Contexts, with local embeddings")
        await _measure_contexts(api, _MESSAGE_COUNTS[0], [deployment.target.pid, servers.postgres_pid])


async def run_benchmark() -> None:
    async with open_servers() as servers, ScriptedProvider() as provider:
        await _measure_mock_deployment(servers, provider)
        await _measure_local_deployment(servers)
