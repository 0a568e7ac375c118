"""The `/mcp` endpoint: protocol versions, headers, keys and limits."""

import asyncio
import subprocess
import sys

import pytest
from mcp import MCPError
from mcp.types import METHOD_NOT_FOUND

from tests.support.api import USER_PATH, build_path
from tests.support.mcp_client import build_rpc_request, connect_mcp, post_rpc
from tests.support.waiting import wait_until
from turnkeep import limits

LIST_REQUEST = build_rpc_request("tools/call", name="list_memories")
MAX_REQUESTS_IN_FLIGHT = 4


def build_add_request(text):
    return build_rpc_request("tools/call", name="add_memory", arguments={"text": text})


@pytest.fixture(scope="module")
async def second_gateway(stack):
    gateway = await stack.start_gateway(limit_overrides={"MAX_REQUESTS_IN_FLIGHT": MAX_REQUESTS_IN_FLIGHT})
    yield gateway
    gateway.kill()


@pytest.fixture
async def second_api(stack, api, second_gateway):
    return await stack.create_client(api.key, api.tenant, second_gateway.url)


@pytest.mark.parametrize(("mode", "expected_version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_app_key_works_with_a_non_local_host_header(stack, api, mode, expected_version):
    app_api = await stack.create_client(await stack.create_key(api.tenant, "app"))
    await post_rpc(api, LIST_REQUEST)  # loads the library, because "auto" falls back to "legacy" after a timeout
    async with connect_mcp(app_api, mode=mode, headers={"Host": "memory.example.com"}) as client:
        assert client.protocol_version == expected_version
        assert await client.list_memory_texts() == []


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"])
async def test_earlier_version_is_served_by_a_gateway_that_did_not_see_the_handshake(api, second_api, version):
    client_info = {"name": "test", "version": "1"}
    request = build_rpc_request("initialize", protocolVersion=version, capabilities={}, clientInfo=client_info)
    response = await post_rpc(api, request)
    assert response.json()["result"]["protocolVersion"] == version
    assert "mcp-session-id" not in response.headers

    headers = {"MCP-Protocol-Version": version} if version >= "2025-06-18" else {}
    notification = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    assert (await post_rpc(api, notification, headers=headers)).status_code == 202
    response = await post_rpc(second_api, build_add_request("Has a cat"), headers=headers)
    assert "Has a cat" in response.json()["result"]["content"][0]["text"]


@pytest.mark.parametrize("method", ["GET", "DELETE"])
async def test_there_is_no_stream_or_session(api, method):
    assert (await api.request(method, "/mcp", headers={"X-User-Id": "ann"})).status_code == 405


async def test_subscription_is_refused(api):
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
    request = build_rpc_request("subscriptions/listen", notifications={"toolsListChanged": True}, _meta=meta)
    headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "subscriptions/listen"}

    assert (await post_rpc(api, request, headers=headers)).json()["error"]["code"] == METHOD_NOT_FOUND


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize(
    ("headers", "expected_message"),
    [
        ({"Authorization": ""}, "Missing API key"),
        ({"Authorization": "Bearer tk_unknown"}, "unknown or revoked"),
        ({"X-User-Id": ""}, "X-User-Id is missing"),
        ({"X-User-Id": "a%2Fb"}, "X-User-Id may not hold"),
        ({"X-Agent-Id": ""}, "X-Agent-Id must be 1 to"),
    ],
)
async def test_client_reports_why_it_cannot_connect(api, mode, headers, expected_message):
    with pytest.RaisesGroup(pytest.RaisesExc(MCPError, match=expected_message), flatten_subgroups=True):
        async with connect_mcp(api, mode=mode, headers=headers):
            pass


async def test_user_id_is_percent_decoded_or_read_from_the_tenants_source(api):
    await post_rpc(api, build_add_request("Has a cat"), user="%E9%99%88")
    assert await api.list_memory_texts(build_path("陈")) == ["Has a cat"]

    await api.update_settings(user_id_source="header:X-Account")
    await post_rpc(api, build_add_request("Has a dog"), user="", headers={"X-Account": "bob"})
    assert await api.list_memory_texts(build_path("bob")) == ["Has a dog"]


async def test_unknown_tool_is_a_protocol_error(api):
    async with connect_mcp(api) as client:
        with pytest.raises(MCPError, match="The tools are: add_memory"):
            await client.call_tool("erase_user")


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [
        pytest.param(b" " * (limits.MAX_BODY_BYTES + 1), 413, id="bytes"),
        pytest.param(b"[%b0]" % (b"0," * limits.MAX_JSON_VALUES), 413, id="values"),
        pytest.param(b"[" * 100 + b"]" * 100, 400, id="depth"),
        pytest.param(rb'{"text": "\ud83d"}', 400, id="surrogate"),
        pytest.param(b"{", 400, id="syntax"),
    ],
)
async def test_body_has_the_limits_of_the_rest_api(api, body, expected_status):
    response, rest_response = await post_rpc(api, body), await api.post(f"{USER_PATH}/memories", content=body)

    assert response.status_code == expected_status
    assert response.json()["error"]["data"] == rest_response.json()["error"]


@pytest.mark.parametrize("setting", ["requests_per_minute", "user_requests_per_minute"])
async def test_tool_calls_share_the_rate_limit_except_for_erasures(api, setting):
    memory = await api.request_json("POST", f"{USER_PATH}/memories", {"text": "Has a cat"})
    await api.update_settings(**{setting: 3})
    await api.list_memories()

    responses = [await post_rpc(api, LIST_REQUEST) for _ in range(3)]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert 1 <= int(responses[-1].headers["Retry-After"]) <= 60
    assert (await api.get(f"{USER_PATH}/memories")).status_code == 429
    bob_response = await post_rpc(api, LIST_REQUEST, user="bob")
    assert bob_response.status_code == (200 if setting == "user_requests_per_minute" else 429)

    async with connect_mcp(api) as client:
        with pytest.raises(MCPError, match=f"{setting} is 3"):
            await client.call_tool("list_memories")
        await client.get_result("delete_memory", id=memory["id"])


async def test_requests_in_flight_count_toward_the_users_share_of_the_gateway(api, second_api, second_gateway):
    writers = []
    for _ in range(MAX_REQUESTS_IN_FLIGHT):  # each waits for its body
        reader, writer = await asyncio.open_connection("127.0.0.1", second_gateway.port)
        writers.append(writer)
        headers = f"Host: gateway\r\nAuthorization: Bearer {api.key}\r\nX-User-Id: ann\r\nContent-Length: 2"
        writer.write(f"POST /mcp HTTP/1.1\r\n{headers}\r\nExpect: 100-continue\r\n\r\n".encode())
        assert b" 100 " in await reader.readuntil(b"\r\n\r\n")

    assert (await second_api.get(f"{USER_PATH}/facts")).status_code == 503
    assert (await post_rpc(second_api, LIST_REQUEST)).json()["error"]["data"]["code"] == "overloaded"
    for writer in writers:
        writer.close()


async def test_server_error_has_its_status_and_is_logged_without_text(stack, api):
    secret = "quince-5521"
    # PostgreSQL's error for a check violation includes the contents of the failing row.
    constraint = f"CHECK (agent <> '{secret}') NOT VALID"
    await stack.database.execute(f"ALTER TABLE turnkeep.statements ADD CONSTRAINT reject_secret {constraint}")
    response = await post_rpc(api, build_add_request(secret), user=secret, headers={"X-Agent-Id": secret})
    rest_response = await api.post(f"{USER_PATH}/memories", json={"text": secret, "agent": secret})
    await stack.database.execute("ALTER TABLE turnkeep.statements DROP CONSTRAINT reject_secret")
    for body in (
        build_rpc_request(secret),
        build_rpc_request("tools/call", name=secret),
        build_rpc_request("tools/call", name={secret: secret}),
        {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": [secret]}},
        {"jsonrpc": "2.0", "method": secret},
        [secret],
    ):
        await post_rpc(api, body, user=secret)

    for failed_response in (response, rest_response):
        assert failed_response.status_code == 500
        assert failed_response.headers["X-Turnkeep-Request-Id"] in failed_response.json()["error"]["message"]
        assert secret not in failed_response.text
    await wait_until(lambda: response.headers["X-Turnkeep-Request-Id"] in stack.log.read_text())
    assert secret not in stack.log.read_text()


def test_mcp_library_is_not_imported_at_startup():
    code = "import sys, turnkeep_cli.main, turnkeep_gateway.app; sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
