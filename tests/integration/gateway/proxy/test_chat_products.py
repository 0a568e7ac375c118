"""Agents, usage and id sources, through the proxy."""

import re

import pytest

from tests.integration.gateway.proxy.chat_client import COMPLETIONS_PATH, assert_rejected
from tests.support.api import CONVERSATION_PATH, build_path, build_user_message
from tests.support.waiting import wait_until

OPEN_WEBUI_SOURCES = {
    "user_id_source": "header:X-OpenWebUI-User-Id",
    "conversation_id_source": "header:X-OpenWebUI-Chat-Id",
}
BODY_SOURCES = {"user_id_source": "body:user", "conversation_id_source": "body:metadata.chat_id"}


def post_completion(api, headers=None, **fields):
    return api.post(COMPLETIONS_PATH, json={"messages": [build_user_message("Hello.")], **fields}, headers=headers)


async def read_prompt_token_metric(api):
    metrics = (await api.get("/metrics")).text
    return float(re.search(r'^turnkeep_chat_tokens_total\{kind="prompt"\} (.+)$', metrics, re.MULTILINE)[1])


@pytest.mark.parametrize("stored_agent", ["导师", None])
@pytest.mark.parametrize("memory_mode", ["on", "read"])
async def test_another_agent_is_rejected_before_the_model_call(api, chat, provider, stored_agent, memory_mode):
    await chat.send_messages("Hello.", headers={"X-Agent-Id": "%E5%AF%BC%E5%B8%88"} if stored_agent else None)
    assert (await api.request_json("GET", CONVERSATION_PATH))["agent"] == stored_agent

    headers = {"X-Agent-Id": "chef", "X-Memory": memory_mode}
    await assert_rejected(chat.send_messages("Soup?", headers=headers), "agent_conflict")
    assert len(provider.chat.calls) == 1


async def test_a_turn_has_the_model_and_usage_of_its_reply(api, chat, stream):
    if stream:
        chunks = await chat.create_completion("Hello.", stream=True, stream_options={"include_usage": True})
        *_, response = [chunk async for chunk in chunks]
    else:
        response = await chat.create_completion("Hello.")
    (turn,) = await api.list_turns()
    assert turn["model"] == response.model
    assert turn["usage"] == response.usage.to_dict()


async def test_chat_tokens_are_counted_in_every_memory_mode(api, chat):
    initial_token_count = await read_prompt_token_metric(api)
    responses = [await chat.create_completion("Hi.", headers={"X-Memory": mode}) for mode in ("on", "read", "off")]
    prompt_tokens = sum(response.usage.prompt_tokens for response in responses)
    completion_tokens = sum(response.usage.completion_tokens for response in responses)

    async def has_all_tokens():
        points = (await api.request_json("GET", "/v1/activity"))["points"]
        totals = [sum(point[name] for point in points) for name in ("chat_prompt_tokens", "chat_completion_tokens")]
        return totals == [prompt_tokens, completion_tokens]

    await wait_until(has_all_tokens)
    assert await read_prompt_token_metric(api) == initial_token_count + prompt_tokens


@pytest.mark.parametrize(
    ("sources", "request_options", "expected_ids"),
    [
        (OPEN_WEBUI_SOURCES, {"headers": {"x-openwebui-user-id": "a%40b", "X-OpenWebUI-Chat-Id": "c"}}, ("a%40b", "c")),
        (BODY_SOURCES, {"user": "老陈", "metadata": {"chat_id": 7}}, ("老陈", "7")),
        (BODY_SOURCES, {"headers": {"X-User-Id": "ann"}, "user": "bob", "metadata": {"chat_id": "c"}}, ("ann", "c")),
    ],
    ids=["headers", "body", "own header has precedence"],
)
async def test_ids_are_read_from_their_sources(api, sources, request_options, expected_ids):
    await api.update_settings(**sources)
    assert (await post_completion(api, **request_options)).status_code == 200
    assert len(await api.list_turns(build_path(*expected_ids))) == 1


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"metadata": {"chat_id": "c"}}, "X-User-Id"),
        ({"user": "", "metadata": {"chat_id": "c"}}, "X-User-Id"),
        ({"user": "ann", "metadata": "c"}, "X-Conversation-Id"),
        ({"user": True, "metadata": {"chat_id": "c"}}, "user"),
        ({"user": "ann", "metadata": {"chat_id": "a/b"}}, "metadata.chat_id"),
    ],
)
async def test_a_missing_or_invalid_id_gets_no_default(api, provider, fields, param):
    await api.update_settings(**BODY_SOURCES)
    response = await post_completion(api, **fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param
    assert provider.chat.calls == []


@pytest.mark.parametrize("source", ["user", "query:user", "body:", "header:X-User\n", "header:Authorization"])
async def test_an_invalid_id_source_is_rejected(api, source):
    response = await api.patch("/v1/settings", json={"user_id_source": source})
    assert response.json()["error"]["param"] == "user_id_source"
