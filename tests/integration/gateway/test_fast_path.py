"""The fast path and FastAPI's router must return the same status and body for the same request."""

import json
import re

import httpx2
import pytest

from tests.support.api import CONVERSATION_PATH, build_assistant_message, build_path, build_user_message
from tests.support.stack import create_database, open_stack
from turnkeep import limits
from turnkeep_core.settings import Settings
from turnkeep_gateway import fast_path
from turnkeep_gateway.app import create_api
from turnkeep_gateway.http.middleware import RequestMiddleware

READ_TOKEN_PATTERN = re.compile(r'(?<="read_token":")[^"]+')  # its value differs between tenants and reads
TURN = {"messages": [build_user_message("Hello."), build_assistant_message("Hi.")]}
CHAT_REQUEST = {"messages": [build_user_message("Hello again.")]}
CHAT_HEADERS = {"X-User-Id": "ann", "X-Conversation-Id": "chat"}
INVALID_ID_PATH = build_path("a" * (limits.MAX_ID_LENGTH + 1), "chat")


class InProcessGateway:
    """One application behind two middlewares, only one of which has the fast path."""

    def __init__(self, stack, application, state):
        self._stack, self._application, self._state = stack, application, state
        self.used_fast_path = False  # for the most recently compared request

    async def compare_responses(self, method, url, body=None, headers=None):
        """Send the request through both routers, assert that the responses are equal, and return the status."""
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        responses = []
        for matcher in (self._match_and_record, lambda *_: None):
            async with await self._create_client(matcher) as client:
                setup_response = await client.post(
                    f"{CONVERSATION_PATH}/turns", json=TURN, headers={"Idempotency-Key": "first"}
                )
                assert setup_response.status_code == 201
                responses.append(await client.request(method, url, content=content, headers=headers))
        fast_response, router_response = responses
        assert fast_response.status_code == router_response.status_code
        assert READ_TOKEN_PATTERN.sub("", fast_response.text) == READ_TOKEN_PATTERN.sub("", router_response.text)
        return fast_response.status_code

    def _match_and_record(self, scope, headers):
        self.used_fast_path = True  # stays True if the fast path raises a validation error
        pending_response = fast_path.match_route(scope, headers)
        self.used_fast_path = pending_response is not None
        return pending_response

    async def _create_client(self, matcher):
        """Each client has a new tenant, so both routers start from the same data."""
        middleware = RequestMiddleware(self._application, matcher)

        async def call_with_state(scope, receive, send):
            await middleware(scope | {"state": dict(self._state)}, receive, send)

        tenant_client = await self._stack.create_tenant_client("http://gateway")
        return httpx2.AsyncClient(
            transport=httpx2.ASGITransport(call_with_state), base_url="http://gateway", headers=tenant_client.headers
        )


@pytest.fixture(scope="module")
async def gateway(tmp_path_factory, postgres, valkey, shared_provider):
    directory, database_url = tmp_path_factory.mktemp("stack"), await create_database(postgres.url)
    async with open_stack(directory, database_url, valkey.url, shared_provider.environment) as stack:
        setting_values = {
            name.removeprefix("TURNKEEP_").lower(): value
            for name, value in stack.environment.items()
            if name.startswith("TURNKEEP_")
        }
        application = create_api(Settings(_env_file=None, **setting_values))
        async with application.router.lifespan_context(application) as state:
            yield InProcessGateway(stack, application, state)


@pytest.mark.parametrize(
    ("url", "expected_status"),
    [
        (f"{CONVERSATION_PATH}/messages", 200),
        (f"{CONVERSATION_PATH}/messages?last=0", 200),
        (f"{CONVERSATION_PATH}/messages?last=01", 200),
        (f"{CONVERSATION_PATH}/messages?last={limits.MAX_LAST_MESSAGES}", 200),
        (f"{build_path('陈', 'a b')}/messages", 200),
        pytest.param(f"{INVALID_ID_PATH}/messages", 400, id="invalid id"),
    ],
)
async def test_read_messages_matches_router(gateway, url, expected_status):
    assert await gateway.compare_responses("GET", url) == expected_status
    assert gateway.used_fast_path


@pytest.mark.parametrize(
    ("body", "headers", "expected_status"),
    [
        (TURN, {}, 201),
        (TURN, {"Content-Type": "text/plain"}, 201),
        (TURN | {"id": "a", "created_at": "2026-01-01T00:00:00+08:00", "tier": "standard", "metadata": {}}, {}, 201),
        (TURN | {"tier": "temporary"}, {}, 409),
        (TURN, {"X-Timezone": "Asia/Shanghai"}, 201),
        (TURN, {"X-Timezone": "Mars/Olympus"}, 400),
        (TURN, {"Idempotency-Key": "first"}, 201),
        (TURN, {"Idempotency-Key": b"caf\xe9"}, 201),
        (TURN | {"id": "a"}, {"Idempotency-Key": "first"}, 409),
        (TURN, {"Idempotency-Key": ""}, 400),
        (TURN | {"unknown": 1}, {}, 400),
        (TURN | {"id": 1}, {}, 400),
        (TURN | {"created_at": "0001-01-01T00:00:00Z"}, {}, 400),
        ({"messages": [{"role": "robot"}]}, {}, 400),
    ],
)
async def test_append_turn_matches_router(gateway, body, headers, expected_status):
    assert await gateway.compare_responses("POST", f"{CONVERSATION_PATH}/turns", body, headers) == expected_status
    assert gateway.used_fast_path


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [
        (None, 200),
        ({"input": "Hello?", "system": "Be brief.", "max_tokens": 8, "recall": "off", "scope": "conversation"}, 200),
        ({"input": [build_user_message("Hello?")]}, 200),
        ({"input": 7}, 400),
        ({"input": [{"role": "system", "content": "Be brief."}]}, 400),
        ({"max_tokens": "8"}, 400),
        ({"scope": "tenant"}, 400),
    ],
)
async def test_read_context_matches_router(gateway, body, expected_status):
    assert await gateway.compare_responses("POST", f"{CONVERSATION_PATH}/context", body) == expected_status
    assert gateway.used_fast_path


@pytest.mark.parametrize(
    ("body", "headers", "expected_status"),
    [
        (CHAT_REQUEST, CHAT_HEADERS, 200),
        (CHAT_REQUEST | {"stream": True}, CHAT_HEADERS, 200),
        (CHAT_REQUEST, {}, 400),
        ({"messages": []}, CHAT_HEADERS, 400),
        (b"{", CHAT_HEADERS, 400),
    ],
)
@pytest.mark.usefixtures("provider")
async def test_complete_chat_matches_router(gateway, body, headers, expected_status):
    assert await gateway.compare_responses("POST", "/v1/chat/completions", body, headers) == expected_status
    assert gateway.used_fast_path


@pytest.mark.parametrize("route", ["turns", "context"])
@pytest.mark.parametrize("path", [CONVERSATION_PATH, INVALID_ID_PATH], ids=["valid id", "invalid id"])
@pytest.mark.parametrize("body", [b"{", b"null", b"[]", b'"text"', b'{"unknown": 1}'])
async def test_first_reported_error_matches_router(gateway, route, path, body):
    assert await gateway.compare_responses("POST", f"{path}/{route}", body) == 400
    assert gateway.used_fast_path


@pytest.mark.parametrize(
    ("method", "url", "expected_status"),
    [
        ("GET", f"{CONVERSATION_PATH}/messages?last=1&last=2", 400),
        ("GET", f"{CONVERSATION_PATH}/messages?last=-1", 400),
        ("GET", f"{CONVERSATION_PATH}/messages?last={limits.MAX_LAST_MESSAGES + 1}", 400),
        ("GET", f"{build_path('', 'chat')}/messages", 400),
        ("POST", f"{build_path('ann', '')}/context", 400),
        ("GET", f"{CONVERSATION_PATH}/context", 405),
    ],
)
async def test_unusual_request_falls_back_to_router(gateway, method, url, expected_status):
    assert await gateway.compare_responses(method, url) == expected_status
    assert not gateway.used_fast_path
