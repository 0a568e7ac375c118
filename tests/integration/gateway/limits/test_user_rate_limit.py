"""The tenant's `user_requests_per_minute`, through the proxy and the REST API."""

from collections import Counter

import pytest

from tests.support.api import build_path, build_user_message


async def send_chat(api, user):
    headers = {"X-User-Id": user, "X-Conversation-Id": "chat"}
    return await api.post("/v1/chat/completions", json={"messages": [build_user_message("Hello")]}, headers=headers)


async def read_messages(api, user):
    return await api.get(f"{build_path(user, 'chat')}/messages")


@pytest.mark.parametrize("send_request", [send_chat, read_messages])
async def test_rejected_requests_of_one_user_do_not_consume_the_limit_of_the_tenant(api, send_request):
    await api.update_settings(user_requests_per_minute=2, requests_per_minute=5)

    assert Counter([(await send_request(api, "ann")).status_code for _ in range(6)]) == {200: 2, 429: 4}
    assert Counter([(await send_request(api, "bob")).status_code for _ in range(3)]) == {200: 2, 429: 1}
    assert Counter([(await send_request(api, "eve")).status_code for _ in range(2)]) == {200: 1, 429: 1}


async def test_interfaces_and_id_encodings_share_one_count(api):
    await api.update_settings(user_requests_per_minute=1)
    assert (await send_chat(api, "%E9%99%88")).status_code == 200

    response = await read_messages(api, "陈")
    assert response.status_code == 429
    assert "user_requests_per_minute is 1" in response.json()["error"]["message"]
    assert 1 <= int(response.headers["Retry-After"]) <= 60


async def test_user_over_the_limit_can_be_erased(api):
    await api.update_settings(user_requests_per_minute=1)
    await send_chat(api, "ann")
    assert (await api.erase_and_wait(build_path("ann")))["removed"]["turns"] == 1
