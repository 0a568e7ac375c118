"""The traces that real gateways and workers export to a collector."""

import asyncio
import os
import re
import secrets
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.integration.gateway.limits.test_route_authorization import NIL_UUID, REQUEST_BODIES
from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path, build_user_message
from tests.support.mcp_client import build_rpc_request, connect_mcp, post_rpc
from tests.support.provider import API_KEY, ConnectionDrop, ErrorResponse
from tests.support.routes import list_routes
from tests.support.stack import find_free_port

CLIENT_SPAN_ID = "00f067aa0ba902b7"
CHAT_HEADERS = {"X-User-Id": "ann", "X-Conversation-Id": "new"}
QUESTION = "What did I tell you about my dog Biscuit?"
CHAT = {"messages": [build_user_message(QUESTION)]}
CANARY = "quince7301"


def build_traceparent(trace_id, span_id=CLIENT_SPAN_ID, flags="01"):
    return f"00-{trace_id}-{span_id}-{flags}"


def get_child_names(collector, span):
    return Counter(child.name for child in collector.list_children(span))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), [("/chat/completions", CHAT), ("/responses", {"input": QUESTION})])
async def test_chat_is_one_trace_from_the_client_to_the_provider(api, provider, collector, path, body, stream):
    await api.append_exchange("My dog Biscuit is afraid of thunder")
    trace_id = secrets.token_hex(16)
    headers = CHAT_HEADERS | {"traceparent": build_traceparent(trace_id), "tracestate": "a=1", "baggage": "user=ann"}

    span = await collector.wait_for_request(
        await api.post(f"/v1{path}", json=body | {"stream": stream}, headers=headers)
    )

    assert span.name == f"POST /v1{path}"
    assert span.service == "turnkeep-gateway"
    assert span.trace_id == trace_id
    assert span.parent_id == CLIENT_SPAN_ID
    children = {child.name: child for child in collector.list_children(span)}
    assert {"postgresql get_versions", "redis LRANGE", "recall", "postgresql append_turns"} <= children.keys()
    assert collector.list_children(children["recall"])
    provider_headers = provider.chat.calls[-1].headers
    assert provider_headers["traceparent"] == build_traceparent(trace_id, children[f"provider POST {path}"].span_id)
    assert provider_headers["tracestate"] == "a=1"
    assert "baggage" not in provider_headers


async def test_each_request_of_a_batch_has_its_own_store_spans(api, collector):
    paths = [build_path(f"user {index}", "chat") for index in range(20)]
    appends = await asyncio.gather(*(api.post(f"{path}/turns", json=CHAT) for path in paths))
    await asyncio.gather(*map(api.get_messages, paths))
    reads = await asyncio.gather(*(api.get(f"{path}/messages") for path in paths))

    for responses, route, expected_names in (
        (appends, "turns", {"postgresql append_turns": 1}),
        (reads, "messages", {"postgresql get_versions": 1, "redis LRANGE": 1}),
    ):
        for response in responses:
            span = await collector.wait_for_request(response)
            assert span.attributes["http.route"] == f"/v1/users/{{user}}/conversations/{{conversation}}/{route}"
            child_names = get_child_names(collector, span)
            assert {name: child_names[name] for name in expected_names} == expected_names


@pytest.mark.parametrize("is_in_meta", [False, True])
async def test_mcp_tool_continues_the_trace_in_the_header_or_in_meta(api, collector, is_in_meta):
    trace_id = secrets.token_hex(16)
    carrier = {"traceparent": build_traceparent(trace_id)}
    request = build_rpc_request("tools/call", name="list_memories", _meta=carrier if is_in_meta else {})

    request_span = await collector.wait_for_request(
        await post_rpc(api, request, headers=None if is_in_meta else carrier)
    )

    (span,) = [span for span in collector.spans if (span.trace_id, span.name) == (trace_id, "tools/call list_memories")]
    assert span.parent_id == (CLIENT_SPAN_ID if is_in_meta else request_span.span_id)
    assert span.linked_span_ids == ([request_span.span_id] if is_in_meta else [])
    assert any(name.startswith("postgresql") for name in get_child_names(collector, span))


async def test_job_links_to_the_request_of_each_turn_and_passes_its_trace_on(api, provider, collector):
    turn = {"messages": [build_user_message("I have kept bees on Gozo for years.")]}
    spans = [await collector.wait_for_request(await api.post(f"{CONVERSATION_PATH}/turns", json=turn)) for _ in "ab"]
    await api.flush_user()

    for span in spans:
        for job_name in ("job index", "job extract"):
            job = await collector.wait_for_span(
                lambda job, span=span, name=job_name: job.name == name and span.span_id in job.linked_span_ids
            )
            assert job.service == "turnkeep-worker"
    _, trace_id, span_id, _ = provider.extraction.calls[0].headers["traceparent"].split("-")
    job = await collector.wait_for_span(lambda span: (span.trace_id, span.name) == (trace_id, "job extract"))
    assert (span_id, "provider chat") in [(child.span_id, child.name) for child in collector.list_children(job)]


async def test_unsampled_trace_is_passed_on_and_not_recorded(api, provider, collector):
    traceparent = build_traceparent(trace_id := secrets.token_hex(16), flags="00")
    await api.request_json("POST", "/v1/chat/completions", CHAT, headers=CHAT_HEADERS | {"traceparent": traceparent})
    await collector.wait_for_request(await api.get(f"{USER_PATH}/facts"))

    assert re.fullmatch(build_traceparent(trace_id, r"\w{16}", "00"), provider.chat.calls[-1].headers["traceparent"])
    assert [span for span in collector.spans if span.trace_id == trace_id] == []


async def test_invalid_traceparent_starts_a_new_trace(api, collector):
    response = await api.get(f"{CONVERSATION_PATH}/messages", headers={"traceparent": "00-x-y-01"})

    assert response.status_code == 200
    assert (await collector.wait_for_request(response)).parent_id == ""


async def test_invalid_tracestate_is_not_logged(stack, api):
    headers = {"traceparent": build_traceparent(secrets.token_hex(16)), "tracestate": f"User:{CANARY}"}

    assert (await api.get(f"{CONVERSATION_PATH}/messages", headers=headers)).status_code == 200
    assert CANARY not in stack.log.read_text()


@pytest.mark.parametrize(
    ("failure", "expected_type"), [(ErrorResponse(503), "503"), (ConnectionDrop(), "ServerDisconnectedError")]
)
async def test_provider_failure_marks_both_spans(api, provider, collector, failure, expected_type):
    provider.chat.responder = lambda call: failure

    span = await collector.wait_for_request(await api.post("/v1/chat/completions", json=CHAT, headers=CHAT_HEADERS))

    assert span.is_error
    errors = {child.name: child.attributes["error.type"] for child in collector.list_children(span) if child.is_error}
    assert errors == {"provider POST /chat/completions": expected_type}


async def test_no_span_holds_text_an_id_or_a_key(stack, api, provider, collector):
    path, turn = build_path(CANARY, CANARY), {"messages": [build_user_message(f"Remember my word {CANARY}")]}
    api.headers.update(
        dict.fromkeys(("X-User-Id", "X-Conversation-Id", "X-Agent-Id", "User-Agent", "Host"), CANARY)
        | {"baggage": f"user={CANARY}"}
    )
    provider.chat.responder = lambda call: CANARY
    provider.chat.enqueue(ErrorResponse(500, CANARY, CANARY))
    provider.extraction.enqueue(CANARY, ErrorResponse(400, CANARY, CANARY))
    await api.post("/v1/chat/completions", json=turn | {"model": CANARY})
    await api.request_json("POST", f"{path}/turns", turn | {"agent": CANARY}, headers={"Idempotency-Key": CANARY})
    await api.flush_user(build_path(CANARY))

    # PostgreSQL's error for a check violation includes the contents of the failing row.
    await stack.database.execute("ALTER TABLE turnkeep.turns ADD CONSTRAINT reject CHECK (false) NOT VALID")
    error_span = await collector.wait_for_request(await api.post(f"{path}/turns", json=turn | {"id": CANARY}))
    await stack.database.execute("ALTER TABLE turnkeep.turns DROP CONSTRAINT reject")

    async with connect_mcp(api, CANARY, CANARY) as client:
        for tool in (await client.list_tools()).tools:
            arguments = dict.fromkeys(tool.input_schema.get("required", ()), CANARY)
            await client.call_tool(tool.name, arguments, meta={"baggage": f"user={CANARY}"})
    await post_rpc(api, build_rpc_request(CANARY) | {"id": CANARY})
    await post_rpc(api, build_rpc_request("tools/call", name=CANARY))

    routes = [route for route in await list_routes(api) if route.template.startswith("/v1/")]
    for route in sorted(routes, key=lambda route: route.method == "DELETE"):
        url = re.sub(r"{\w+}", CANARY, route.template.replace("{seq}", "1").replace("{id}", NIL_UUID))
        body = REQUEST_BODIES.get(repr(route), {}) if "requestBody" in route.operation else None
        if body:
            body = body | dict.fromkeys(body.keys() & {"query", "text", "input", "title", "value"}, CANARY)
        await api.request(route.method, f"{url}?{CANARY}={CANARY}", json={CANARY: CANARY})
        span = await collector.wait_for_request(await api.request(route.method, url, json=body))
        assert span.name == repr(route)
    await api.get(f"/{CANARY}")
    await api.get(f"{path}/messages", headers={"Authorization": f"Bearer {CANARY}"})
    await collector.wait_for_request(await api.get(f"/v1/{CANARY}"))
    await collector.wait_for_span(lambda span: span.name == "provider chat" and span.is_error)

    assert "CheckViolationError" in [span.attributes.get("error.type") for span in collector.list_children(error_span)]
    exported_bytes = b"".join(collector.request_bodies)
    assert [text for text in (CANARY, api.key, API_KEY, api.tenant.name) if text.encode() in exported_bytes] == []


async def test_every_gateway_process_exports_its_spans_at_shutdown(stack, api, collector, monkeypatch):
    monkeypatch.setitem(stack.environment, "OTEL_BSP_SCHEDULE_DELAY", "3600000")
    gateway = await stack.start_gateway("--processes", "2")
    gateway_api = await stack.create_client(api.key, url=gateway.url)
    responses_by_process = {}
    while len(responses_by_process) < 2:
        response = await gateway_api.get(f"{CONVERSATION_PATH}/messages", headers={"Connection": "close"})
        responses_by_process.setdefault(response.headers["X-Turnkeep-Request-Id"].partition("-")[0], response)
        await asyncio.sleep(0.02)

    await asyncio.to_thread(gateway.stop)

    for response in responses_by_process.values():
        await collector.wait_for_request(response)


async def test_requests_succeed_while_the_collector_is_down(stack, api, monkeypatch):
    monkeypatch.setitem(stack.environment, "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{find_free_port()}")
    gateway = await stack.start_gateway()
    gateway_api = await stack.create_client(api.key, url=gateway.url)

    assert [await gateway_api.append_exchange("Hello.") for _ in range(3)] == [1, 2, 3]
    gateway.kill()


async def test_documented_client_starts_the_trace(api, provider, collector):
    markdown = (Path(__file__).parents[3] / "docs/tracing.md").read_text()
    (code,) = re.findall(r"^```python\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)
    environment = os.environ | collector.environment | {"TURNKEEP_URL": api.url, "TURNKEEP_API_KEY": api.key}
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, env=environment)
    assert await process.wait() == 0

    client_span = await collector.wait_for_span(lambda span: span.name == "answer")
    request_span = await collector.wait_for_span(lambda span: span.parent_id == client_span.span_id)
    provider_span_id = provider.chat.calls[-1].headers["traceparent"].split("-")[2]
    assert provider_span_id in [span.span_id for span in collector.list_children(request_span)]
