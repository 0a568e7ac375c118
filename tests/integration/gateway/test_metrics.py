"""The Prometheus metrics of gateways and workers."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.api import CONVERSATION_PATH
from tests.support.stack import find_free_port
from tests.support.waiting import wait_until

# A new connection for each request distributes the requests over the gateway's processes.
CLOSE_CONNECTION = {"Connection": "close"}

BUCKET_BOUNDS = ["0.001", "0.0025", "0.005", "0.01", "0.025", "0.05", "0.1", "0.25", "1.0", "5.0", "30.0", "+Inf"]


async def scrape_samples(api, url="/metrics"):
    """Return sample values by (sample name, *label values), with the labels sorted by name."""
    text = (await api.get(url, headers=CLOSE_CONNECTION | {"Authorization": ""})).text
    assert "ann" not in text.split('"')
    assert api.tenant.name not in text
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def wait_for_sample(api, key, expected_value, url="/metrics"):
    async def get_matching_samples():
        samples = await scrape_samples(api, url)
        return samples.get(key) == expected_value and samples

    return await wait_until(get_matching_samples)


@pytest.mark.parametrize("process_count", [1, 2])
async def test_gateway_exposes_exactly_the_documented_series(new_stack, process_count):
    stack = await new_stack()
    await stack.start_gateway("--processes", str(process_count))
    api = await stack.create_tenant_client()
    await api.get_messages()

    samples = await wait_for_sample(api, ("turnkeep_request_seconds_count", "read_messages", "200"), 1)

    assert samples.keys() == {
        *[("turnkeep_request_seconds_bucket", bound, "read_messages", "200") for bound in BUCKET_BOUNDS],
        ("turnkeep_request_seconds_count", "read_messages", "200"),
        ("turnkeep_request_seconds_sum", "read_messages", "200"),
        ("turnkeep_cache_reads_total", "hit"),
        ("turnkeep_cache_reads_total", "miss"),
        ("turnkeep_omitted_recalls_total", "timeout"),
        ("turnkeep_omitted_recalls_total", "error"),
        ("turnkeep_searches_without_embedder_total",),
        ("turnkeep_plain_text_retries_total", "accepted"),
        ("turnkeep_plain_text_retries_total", "failed"),
        ("turnkeep_chat_tokens_total", "prompt"),
        ("turnkeep_chat_tokens_total", "completion"),
        ("turnkeep_database_up",),
        ("turnkeep_workers",),
        ("turnkeep_backlog_conversations",),
        ("turnkeep_backlog_age_seconds",),
        ("turnkeep_dead_letters",),
        ("turnkeep_webhook_pending_deliveries",),
        ("turnkeep_webhook_pending_age_seconds",),
        ("turnkeep_webhook_failed_deliveries",),
        ("turnkeep_pending_erasures",),
        ("turnkeep_pending_erasure_age_seconds",),
        ("turnkeep_webhook_pending_deliveries",),
        ("turnkeep_webhook_pending_age_seconds",),
        ("turnkeep_webhook_failed_deliveries",),
    }


async def test_metrics_aggregate_processes_and_gauges_track_backlog(new_stack):
    stack = await new_stack(scripted=True)
    await stack.start_gateway("--processes", "2")
    api = await stack.create_tenant_client()
    await api.append_exchange("Call me Ann.")
    await api.request_json("DELETE", "/v1/users/bob")

    process_prefixes, read_count = set(), 0
    while len(process_prefixes) < 2:
        response = await api.get(f"{CONVERSATION_PATH}/messages", headers=CLOSE_CONNECTION)
        process_prefixes.add(response.headers["x-turnkeep-request-id"].partition("-")[0])
        read_count += 1
        assert read_count < 20_000

    samples = await wait_for_sample(api, ("turnkeep_request_seconds_count", "read_messages", "200"), read_count)
    assert samples["turnkeep_request_seconds_bucket", "+Inf", "read_messages", "200"] == read_count
    assert samples["turnkeep_request_seconds_sum", "read_messages", "200"] > 0
    assert samples["turnkeep_cache_reads_total", "hit"] + samples["turnkeep_cache_reads_total", "miss"] == read_count
    assert samples["turnkeep_workers",] == 0
    assert samples["turnkeep_backlog_conversations",] == 1
    assert samples["turnkeep_pending_erasures",] == 1
    assert samples["turnkeep_dead_letters",] == 0
    assert samples["turnkeep_database_up",] == 1
    assert samples["turnkeep_pending_erasure_age_seconds",] > 0
    assert samples["turnkeep_backlog_age_seconds",] > samples["turnkeep_pending_erasure_age_seconds",]

    worker_address = f"127.0.0.1:{find_free_port()}"
    stack.start_worker(worker_address=worker_address)
    await api.flush_user()
    await wait_for_sample(api, ("turnkeep_pending_erasures",), 0)
    await wait_for_sample(api, ("turnkeep_backlog_age_seconds",), 0)
    await wait_for_sample(api, ("turnkeep_workers",), 1)
    worker_samples = await wait_for_sample(
        api, ("turnkeep_model_calls_total", "answered", "extract"), 1, f"http://{worker_address}"
    )
    assert worker_samples["turnkeep_model_tokens_total", "prompt", "extract"] > 0
