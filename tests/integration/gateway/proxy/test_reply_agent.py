"""A reply can repeat an agent's memories, so it is stored only in a conversation of that agent."""

import asyncio

import pytest

from tests.support.api import CONVERSATION_PATH, USER_PATH, build_assistant_message, build_user_message
from tests.support.time_travel import advance_time
from tests.support.waiting import wait_until

IS_SWEPT_SQL = "SELECT count(*) = 0 FROM turnkeep.conversations WHERE user_id > $1 AND user_id < $2"
PROXY_REQUESTS = {"/v1/chat/completions": {"messages": [build_user_message("Hi")]}, "/v1/responses": {"input": "Hi"}}


def post_reply(api, context, agent):
    messages = [build_user_message("Hi"), build_assistant_message("Hello.")]
    body = {"messages": messages, "read_token": context["read_token"], "agent": agent}
    return api.post(f"{CONVERSATION_PATH}/turns", json=body)


async def get_agent(api):
    return (await api.request_json("GET", CONVERSATION_PATH))["agent"]


@pytest.mark.parametrize("agent", [None, "coach"])
async def test_first_append_must_name_the_agent_of_its_context(api, agent):
    context = await api.get_context(agent="tutor")
    assert (await post_reply(api, context, agent)).json()["error"]["code"] == "agent_conflict"
    assert (await api.get(CONVERSATION_PATH)).status_code == 404

    await post_reply(api, context, "tutor")
    assert await get_agent(api) == "tutor"


async def test_append_may_omit_the_agent_until_the_conversation_expires(stack, api):
    await api.request_json("PUT", CONVERSATION_PATH, {"agent": "tutor", "ttl_seconds": 3600})
    assert (await post_reply(api, await api.get_context(), None)).status_code == 201

    context = await api.get_context()
    await advance_time(stack.database, api.tenant, hours=2)
    assert (await post_reply(api, context, None)).json()["error"]["code"] == "agent_conflict"


@pytest.mark.parametrize("path", PROXY_REQUESTS)
async def test_conversation_that_expires_during_the_model_call_keeps_its_agent(stack, api, provider, path):
    await api.request_json("PUT", CONVERSATION_PATH, {"agent": "tutor", "ttl_seconds": 3600})
    gate = provider.chat.hold_calls()
    headers = {"X-User-Id": "ann", "X-Conversation-Id": "chat"}
    request = asyncio.create_task(api.request_json("POST", path, PROXY_REQUESTS[path], headers=headers))
    await gate.wait_for_calls()
    await advance_time(stack.database, api.tenant, hours=2)
    gate.release()
    await request
    assert await get_agent(api) == "tutor"


@pytest.mark.parametrize("is_swept", [False, True])
@pytest.mark.parametrize(
    ("erased_path", "named_agent", "expected_agent"),
    [
        (None, None, "tutor"),
        (None, "coach", "coach"),
        (f"{USER_PATH}/agents/coach", None, "tutor"),
        (f"{USER_PATH}/agents/tutor", None, None),
        (CONVERSATION_PATH, None, None),
        (USER_PATH, None, None),
    ],
)
async def test_expired_id_keeps_its_agent_until_an_erasure(
    stack, api, is_swept, erased_path, named_agent, expected_agent
):
    await api.request_json("PUT", CONVERSATION_PATH, {"agent": "tutor", "ttl_seconds": 3600})
    await advance_time(stack.database, api.tenant, hours=2)
    if is_swept:
        await wait_until(lambda: stack.database.fetchval(IS_SWEPT_SQL, *api.tenant.user_id_bounds))
    if erased_path and is_swept:
        await api.erase_and_wait(erased_path)
    elif erased_path:
        await api.request_json("DELETE", erased_path)
    await api.append_exchange("Hi", agent=named_agent)
    assert await get_agent(api) == expected_agent
