"""The Grafana dashboard in ops/dashboard.json."""

import json
import re
import subprocess
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.api import build_user_message
from tests.support.programs import require_program
from tests.support.provider import ErrorResponse, build_facts_reply
from tests.support.stack import find_free_port

DASHBOARD = json.loads((Path(__file__).parents[3] / "ops/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
SELECTOR_PATTERN = re.compile(r"(turnkeep_\w+)(?:{(.*?)})?")


async def scrape_deployment(new_stack, provider):
    """Return the samples of a gateway and a worker that have served each kind of request on the dashboard."""
    stack, worker_address = await new_stack(scripted=True), f"127.0.0.1:{find_free_port()}"
    stack.start_worker(worker_address=worker_address)
    await stack.start_gateway()
    api = await stack.create_tenant_client()
    provider.extraction.responder = lambda call: build_facts_reply(("city", "Oslo", "I live in Oslo"))
    provider.chat.enqueue(ErrorResponse(503))
    headers = {"X-User-Id": "ann", "X-Conversation-Id": "chat"}
    await api.post("/v1/chat/completions", json={"messages": [build_user_message("Hello.")]}, headers=headers)
    await api.post("/v1/responses", json={"input": "Hello."}, headers=headers)
    await api.append_exchange("I live in Oslo.")
    await api.get_messages()
    await api.get_context()
    await api.flush_user()
    texts = [(await api.get(url)).text for url in ("/metrics", f"http://{worker_address}")]
    return [sample for text in texts for family in text_string_to_metric_families(text) for sample in family.samples]


async def test_queries_use_real_series_and_show_every_metric(new_stack, provider):
    samples = await scrape_deployment(new_stack, provider)

    queried_names = set()
    for target in TARGETS:
        query = target["expr"]
        grouping_labels = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) == grouping_labels - {"le"}, query
        selectors = SELECTOR_PATTERN.findall(query)
        assert selectors, query
        for name, matchers in selectors:
            queried_names.add(name)
            label_sets = [sample.labels for sample in samples if sample.name == name]
            assert label_sets, query
            assert grouping_labels <= label_sets[0].keys(), query
            for label, patterns in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                for pattern in patterns.split("|"):
                    assert any(re.fullmatch(pattern, labels[label]) for labels in label_sets), query

    exposed_names = {sample.name for sample in samples if re.fullmatch(r"turnkeep_\w+(?<!_created)", sample.name)}
    assert exposed_names - queried_names == {"turnkeep_request_seconds_sum"}


def test_queries_are_valid_promql(tmp_path):
    promtool = require_program("promtool", "TURNKEEP_TEST_PROMTOOL", "The dashboard's queries")
    rules = [
        {"record": f"query_{index}", "expr": target["expr"].replace("$__rate_interval", "1m")}
        for index, target in enumerate(TARGETS)
    ]
    (rules_path := tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    result = subprocess.run([promtool, "check", "rules", rules_path], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
