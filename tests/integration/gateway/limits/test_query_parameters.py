"""A misspelled query parameter is an error, because ignoring it would change the result."""

import pytest

from tests.support.api import CONVERSATION_PATH, USER_PATH

TURN = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.mark.parametrize(
    ("method", "path", "body", "expected_param"),
    [
        ("GET", f"{CONVERSATION_PATH}/messages?limit=5", None, "limit"),
        ("GET", f"{CONVERSATION_PATH}/messages?last=5&order=desc", None, "order"),
        ("GET", f"{CONVERSATION_PATH}/messages?last=5&last=6", None, "last"),
        ("GET", f"{USER_PATH}/memories?History=true", None, "History"),
        ("POST", f"{CONVERSATION_PATH}/turns?tier=temporary", TURN, "tier"),
        ("POST", f"{CONVERSATION_PATH}/context?scope=conversation", {}, "scope"),
    ],
)
async def test_unknown_or_repeated_parameter_is_rejected(api, method, path, body, expected_param):
    response = await api.request(method, path, json=body)

    assert response.status_code == 400
    assert response.json()["error"]["param"] == expected_param
    assert await api.list_all(f"{CONVERSATION_PATH}/turns") == []


async def test_error_lists_the_accepted_parameters(api):
    response = await api.get(f"{CONVERSATION_PATH}/messages?limit=5")
    assert response.json()["error"]["message"] == "Unknown query parameter 'limit'. This route accepts: last."


async def test_proxy_ignores_a_parameter_that_an_sdk_adds(api):
    response = await api.get("/v1/models?api-version=2024-10-21")
    assert response.status_code == 200
