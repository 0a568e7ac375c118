"""Unmodified frameworks that speak the Responses API, in each of the ways in which they send history."""

import agents
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.integration.gateway.proxy.agent_tools import INSTRUCTIONS, extract_texts_or_call_ids, get_weather
from tests.integration.gateway.proxy.chat_client import ID_HEADERS
from tests.integration.gateway.proxy.responses.responses_client import REASONING_FIELDS, WEB_SEARCH_ITEM
from tests.support.provider import Reply, build_tool_call

pytestmark = pytest.mark.usefixtures("disable_tracing")


def create_agents_runner(chat, history_mode, stream, add_finalizer):
    if history_mode == "conversation_id":
        options = {"default_headers": {"X-User-Id": ID_HEADERS["X-User-Id"]}, "http_client": chat.http_client}
        chat = openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key, **options)
    model = agents.OpenAIResponsesModel("chat", chat)
    agent = agents.Agent("helper", instructions=INSTRUCTIONS, model=model, tools=[agents.function_tool(get_weather)])
    last_run = None
    if history_mode == "session":
        session = agents.SQLiteSession("chat")
        add_finalizer(session.close)

    async def send_text(text):
        nonlocal last_run
        items, options = text, {}
        match history_mode:
            case "input_list" if last_run:
                items = [*last_run.to_input_list(), {"role": "user", "content": text}]
            case "session":
                options = {"session": session}
            case "conversation_id":
                options = {"conversation_id": ID_HEADERS["X-Conversation-Id"]}
            case "previous_response_id":
                previous_id = last_run and last_run.last_response_id
                options = {"previous_response_id": previous_id, "auto_previous_response_id": True}
        if stream:
            last_run = agents.Runner.run_streamed(agent, items, **options)
            async for _ in last_run.stream_events():
                pass
        else:
            last_run = await agents.Runner.run(agent, items, **options)
        return last_run.final_output

    return send_text


def create_langchain_runner(chat, history_mode, stream, _add_finalizer):
    model = ChatOpenAI(
        model="chat",
        base_url=str(chat.base_url),
        api_key=chat.api_key,
        default_headers=ID_HEADERS,
        streaming=stream,
        http_async_client=chat.http_client,
        use_responses_api=True,
        use_previous_response_id=history_mode == "previous_response_id",
    )
    agent, history = create_agent(model, [get_weather], system_prompt=INSTRUCTIONS), []

    async def send_text(text):
        state = await agent.ainvoke({"messages": [*history, {"role": "user", "content": text}]})
        history[:] = [] if history_mode == "none" else state["messages"]
        return state["messages"][-1].text

    return send_text


def create_pydantic_runner(chat, _history_mode, stream, _add_finalizer):
    settings = {"openai_send_reasoning_ids": True}  # the default for a reasoning model that Pydantic AI knows
    model = OpenAIResponsesModel("chat", provider=OpenAIProvider(openai_client=chat), settings=settings)
    agent, history = pydantic_ai.Agent(model, instructions=INSTRUCTIONS, tools=[get_weather]), []

    async def send_text(text):
        if stream:
            async with agent.run_stream(text, message_history=history) as run:
                output = await run.get_output()
        else:
            output = (run := await agent.run(text, message_history=history)).output
        history[:] = run.all_messages()
        return output

    return send_text


RUNNERS = [
    *[
        (create_agents_runner, history_mode)
        for history_mode in ("none", "input_list", "session", "conversation_id", "previous_response_id")
    ],
    *[(create_langchain_runner, history_mode) for history_mode in ("none", "input_list", "previous_response_id")],
    (create_pydantic_runner, "input_list"),
]


@pytest.mark.parametrize(("create_runner", "history_mode"), RUNNERS)
async def test_each_item_is_stored_once_and_sent_once(
    request, api, chat, provider, create_runner, history_mode, stream
):
    await api.request_json("PUT", "/v1/users/ann/facts/plan", {"value": "gold"})
    parallel_calls = [build_tool_call("get_weather", id=id, city=city) for id, city in (("a", "杭州"), ("b", "苏州"))]
    provider.chat.enqueue(
        Reply("Hello.", items=[WEB_SEARCH_ITEM]),
        Reply(None, parallel_calls, REASONING_FIELDS),
        Reply("All sunny.", fields=REASONING_FIELDS),
        *["Welcome."] * 2,
    )
    send_text = create_runner(chat, history_mode, stream, request.addfinalizer)
    for text, expected_reply in (("hi", "Hello."), ("weather?", "All sunny."), *[("thanks", "Welcome.")] * 2):
        assert await send_text(text) == expected_reply

    expected_messages = ["hi", "Hello.", "weather?", ["a", "b"], "sunny in 杭州", "sunny in 苏州", "All sunny."]
    expected_messages += ["thanks", "Welcome."] * 2
    assert extract_texts_or_call_ids(await api.get_messages()) == expected_messages
    assert [extract_texts_or_call_ids(call.messages[1:]) for call in provider.chat.calls] == [
        expected_messages[:length] for length in (1, 3, 6, 8, 10)
    ]
    for call in provider.chat.calls:
        assert call.body["store"] is False
        assert bool(call.body.get("stream")) == stream
        assert "gold" in call.messages[0]["content"]
    assert "encrypted_content" in provider.chat.calls[2].body["input"][-5]


async def test_agents_sdk_raises_conflict_from_stream(api, chat, provider):
    provider.chat.enqueue(reply := Reply("Hello there.", pause_after=1))
    run = agents.Runner.run_streamed(agents.Agent("helper", model=agents.OpenAIResponsesModel("chat", chat)), "hi")
    await reply.gate.wait_for_calls()
    await api.request_json("DELETE", "/v1/users/ann")
    reply.gate.release()

    with pytest.raises(openai.APIError) as error_info:
        _ = [event async for event in run.stream_events()]
    assert error_info.value.code == "erased_since_read"
