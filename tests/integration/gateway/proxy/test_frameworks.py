"""Unmodified agent frameworks, configured with only a base URL and the two id headers."""

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.integration.gateway.proxy.agent_tools import INSTRUCTIONS, extract_texts_or_call_ids, get_weather
from tests.integration.gateway.proxy.chat_client import ID_HEADERS
from tests.support.provider import Reply, build_tool_call, extract_text

pytestmark = pytest.mark.usefixtures("disable_tracing")


async def run_agents_sdk(chat, history, text, stream):
    model = agents.OpenAIChatCompletionsModel("chat", chat)
    agent = agents.Agent("helper", instructions=INSTRUCTIONS, model=model, tools=[agents.function_tool(get_weather)])
    items = [*history, {"role": "user", "content": text}]
    if stream:
        run = agents.Runner.run_streamed(agent, items)
        async for _ in run.stream_events():
            pass
    else:
        run = await agents.Runner.run(agent, items)
    return run.final_output, run.to_input_list()


async def run_langchain(chat, history, text, stream):
    model = ChatOpenAI(
        model="chat",
        base_url=str(chat.base_url),
        api_key=chat.api_key,
        default_headers=ID_HEADERS,
        streaming=stream,
        http_async_client=chat.http_client,
    )
    agent = create_agent(model, [get_weather], system_prompt=INSTRUCTIONS)
    state = await agent.ainvoke({"messages": [*history, {"role": "user", "content": text}]})
    return state["messages"][-1].text, state["messages"]


def create_pydantic_agent(chat, **options):
    model = OpenAIChatModel("chat", provider=OpenAIProvider(openai_client=chat))
    return pydantic_ai.Agent(model, instructions=INSTRUCTIONS, tools=[get_weather], **options)


async def run_pydantic_ai(chat, history, text, stream):
    agent = create_pydantic_agent(chat)
    if not stream:
        run = await agent.run(text, message_history=history)
        return run.output, run.all_messages()
    async with agent.run_stream(text, message_history=history) as run:
        return await run.get_output(), run.all_messages()


@pytest.mark.parametrize("keeps_history", [False, True], ids=["stateless", "client history"])
@pytest.mark.parametrize("run_agent", [run_agents_sdk, run_langchain, run_pydantic_ai])
async def test_each_message_is_stored_once_and_sent_once(api, chat, provider, run_agent, keeps_history, stream):
    await api.request_json("PUT", "/v1/users/ann/facts/plan", {"value": "gold"})
    parallel_calls = [
        build_tool_call("get_weather", id="a", city="杭州"),
        build_tool_call("get_weather", id="b", city="苏州"),
    ]
    provider.chat.enqueue(
        "Hello.",
        Reply("", parallel_calls, {"reasoning_content": "Two cities."}),
        Reply(None, [build_tool_call("get_weather", id="c", city="成都")]),
        "All sunny.",
        "Welcome.",
        "Welcome.",
    )
    history = []
    for text, expected_reply in (("hi", "Hello."), ("weather?", "All sunny."), *[("thanks", "Welcome.")] * 2):
        reply, run_history = await run_agent(chat, history, text, stream)
        assert reply == expected_reply
        history = run_history if keeps_history else []

    expected_messages = ["hi", "Hello.", "weather?", ["a", "b"], "sunny in 杭州", "sunny in 苏州"]
    expected_messages += [["c"], "sunny in 成都", "All sunny.", "thanks", "Welcome.", "thanks", "Welcome."]
    assert extract_texts_or_call_ids(await api.get_messages()) == expected_messages
    assert [extract_texts_or_call_ids(call.messages[1:]) for call in provider.chat.calls] == [
        expected_messages[:length] for length in (1, 3, 6, 8, 10, 12)
    ]
    for call in provider.chat.calls:
        assert bool(call.body.get("stream")) == stream
        assert extract_text(call.messages[0]).startswith(INSTRUCTIONS)
        assert "gold" in extract_text(call.messages[0])
    for call in provider.chat.calls[2:]:
        assert call.messages[4]["reasoning_content"] == "Two cities."


class Location(BaseModel):
    city: str


@pytest.mark.parametrize("keeps_history", [False, True], ids=["stateless", "client history"])
async def test_structured_output_preserves_user_messages(api, chat, provider, keeps_history):
    provider.chat.responder = lambda call: Reply(None, [build_tool_call("final_result", city="Suzhou")])
    agent = create_pydantic_agent(chat, output_type=Location)
    first_run = await agent.run("I am in Suzhou")
    second_run = await agent.run("where am I?", message_history=first_run.all_messages() if keeps_history else None)

    assert second_run.output == Location(city="Suzhou")
    for messages in (await api.get_messages(), provider.chat.calls[-1].messages):
        assert [message["content"] for message in messages if message["role"] == "user"] == [
            "I am in Suzhou",
            "where am I?",
        ]


async def test_structured_output_with_resent_history_is_summarized(api, chat, provider):
    provider.chat.responder = lambda call: Reply(None, [build_tool_call("final_result", city="Suzhou")])
    agent, history = create_pydantic_agent(chat, output_type=Location), None
    for index in range(12):
        history = (await agent.run(f"question {index}", message_history=history)).all_messages()
    await api.flush_user()

    context = await api.get_context()
    assert context["summary"]["through"] == 10
    assert context["omitted_turns"] == 0
