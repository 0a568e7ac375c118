"""User messages that a LangGraph node creates: from a template, beside the question, or after tool results."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt
from openai import InternalServerError

from tests.integration.client.test_langgraph import (
    RUN_CONFIG,
    build_tool_call_reply,
    get_last_prompt,
    get_weather,
    list_stored_turns,
    replay_run,
    send_messages,
)
from tests.support.api import CONVERSATION_PATH, USER_PATH
from tests.support.provider import ErrorResponse
from turnkeep.adapters import langgraph_checkpoints
from turnkeep.adapters.langchain import TurnkeepMiddleware
from turnkeep.adapters.langgraph import with_memory
from turnkeep.errors import Conflict

TOOL_ROUND = ["Checking.", "Sunny in Porto"]


class SlowSaver(InMemorySaver):
    """A node starts before its checkpoint is saved, as it does with a database."""

    async def aput(self, *args, **kwargs):
        await asyncio.sleep(0.02)
        return await super().aput(*args, **kwargs)


def append_note(messages):
    return [*messages, HumanMessage("note")]


def append_note_to_results(messages):
    return append_note(messages) if messages[-1].type == "tool" else messages


def fill_template(messages):
    index = max(index for index, message in enumerate(messages) if message.type == "human")
    return [HumanMessage(f"Q: {messages[index].text}"), *messages[index + 1 :]]


@pytest.fixture
def create_builder(client, model):
    """The graph's entry point is `chat`. The caller adds the edge that leaves `tools`."""

    def create_builder_with_input(build_input=list):
        async def call_model(state):
            return {"messages": await with_memory(model, client).ainvoke(build_input(state["messages"]))}

        builder = StateGraph(MessagesState).add_node("chat", call_model).set_entry_point("chat")
        return builder.add_node("tools", ToolNode([get_weather])).add_conditional_edges("chat", tools_condition)

    return create_builder_with_input


@pytest.fixture
def build_graph(create_builder):
    return lambda build_input: create_builder(build_input).add_edge("tools", "chat").compile(InMemorySaver())


@pytest.fixture(params=["model input", "state", "agent input"])
def template_graph(request, create_builder, client, model):
    """A graph in which a node builds the question from a template, and passes it on as the parameter says."""
    if request.param == "model input":
        return create_builder(fill_template).add_edge("tools", "chat").compile(SlowSaver())
    agent = create_agent(model, middleware=[TurnkeepMiddleware(client)])

    async def call_agent(state):
        return {"messages": (await agent.ainvoke({"messages": fill_template(state["messages"])}))["messages"][-1]}

    async def call_model(state):
        return {"messages": await with_memory(model, client).ainvoke(state["messages"][-1:])}

    def add_question(state):
        return {"messages": fill_template(state["messages"])}

    nodes = [add_question, call_model] if request.param == "state" else [call_agent]
    return StateGraph(MessagesState).add_sequence(nodes).set_entry_point(nodes[0].__name__).compile(SlowSaver())


@pytest.mark.parametrize("step_offset", [0, 1])
async def test_replay_of_templated_question_replaces_the_reply(template_graph, api, provider, step_offset):
    provider.chat.enqueue("r1", "r2", "again")
    for _ in range(2):
        await send_messages(template_graph, "q")
    await replay_run(template_graph, step_offset=step_offset)
    assert await list_stored_turns(api) == [["Q: q", "r1"], ["Q: q", "again"]]


@pytest.mark.parametrize("erased_path", [USER_PATH, f"{CONVERSATION_PATH}/turns/1"])
async def test_replay_of_erased_templated_question_is_rejected(template_graph, api, erased_path):
    await send_messages(template_graph, "secret")
    await api.request_json("DELETE", erased_path)
    with pytest.raises(Conflict):
        await replay_run(template_graph)
    await send_messages(template_graph, "hello")
    assert await list_stored_turns(api) == [["Q: hello", "Noted."]]


async def test_each_resumed_answer_is_a_turn_even_after_an_erasure(client, model, api):
    async def ask_user(state):
        return {"messages": await with_memory(model, client).ainvoke(interrupt("Next?"))}

    builder = StateGraph(MessagesState).add_node(ask_user).set_entry_point("ask_user")
    graph = builder.add_edge("ask_user", "ask_user").compile(InMemorySaver())
    await send_messages(graph)
    await graph.ainvoke(Command(resume="yes"), RUN_CONFIG)
    client.clear("ann", "chat")
    for _ in range(2):
        await graph.ainvoke(Command(resume="yes"), RUN_CONFIG)
    assert await list_stored_turns(api) == [["yes", "Noted."]] * 2


async def test_message_beside_the_question_is_sent_and_not_stored(build_graph, api, provider):
    graph = build_graph(append_note)
    provider.chat.enqueue("r1", "r2", "again")
    for question in ("q1", "q2"):
        await send_messages(graph, question)
    await replay_run(graph)
    assert get_last_prompt(provider) == ["q1", "r1", "q2", "note"]
    assert await list_stored_turns(api) == [["q1", "r1"], ["q2", "again"]]


@pytest.mark.parametrize("checkpointer_factory", [lambda: None, InMemorySaver])
@pytest.mark.parametrize("build_input", [append_note, append_note_to_results, None])
async def test_message_after_tool_results_continues_the_turn(
    create_builder, api, provider, build_input, checkpointer_factory
):
    if build_input:
        builder = create_builder(build_input).add_edge("tools", "chat")
    else:
        builder = create_builder().add_node("note", lambda state: {"messages": "note"})
        builder.add_edge("tools", "note").add_edge("note", "chat")
    provider.chat.enqueue(build_tool_call_reply(), build_tool_call_reply(), "Sunny.")
    await send_messages(builder.compile(checkpointer_factory()), "q")

    prompt = get_last_prompt(provider)
    assert prompt[-1] == "note"
    assert [text for text in prompt if text != "note"] == ["q", *TOOL_ROUND * 2]
    (turn,) = await list_stored_turns(api)
    assert turn[-5:] == [*TOOL_ROUND * 2, "Sunny."]


async def test_template_that_changes_between_tool_rounds_is_one_turn(build_graph, api, provider):
    graph = build_graph(lambda messages: append_note(fill_template(messages)))
    provider.chat.enqueue(build_tool_call_reply(), "Sunny.")
    await send_messages(graph, "q")
    assert get_last_prompt(provider) == ["Q: q", *TOOL_ROUND, "note"]
    assert await list_stored_turns(api) == [["Q: q", "note", *TOOL_ROUND, "Sunny."]]


@pytest.mark.parametrize("checkpointer_factory", [lambda: None, InMemorySaver])
@pytest.mark.parametrize("is_erased", [False, True])
async def test_question_after_final_tool_results_starts_a_turn(
    create_builder, client, api, provider, checkpointer_factory, is_erased
):
    graph = create_builder().add_edge("tools", END).compile(checkpointer_factory())
    provider.chat.enqueue(build_tool_call_reply())
    state = await send_messages(graph, "q1")
    if is_erased:
        client.clear("ann", "chat")
    await send_messages(graph, *state["messages"], "q2")

    expected_texts = ["q2"] if is_erased else ["q1", *TOOL_ROUND, "q2"]
    assert [text for text in get_last_prompt(provider) if text != "(no reply)"] == expected_texts
    assert [text for turn in await list_stored_turns(api) for text in turn] == [*expected_texts, "Noted."]


async def test_replay_of_a_run_with_two_templated_questions_replaces_both(client, model, api, provider):
    async def draft_and_refine(state):
        for template in ("Draft: {}", "Refine: {}"):
            await with_memory(model, client).ainvoke(template.format(state["messages"][-1].text))

    builder = StateGraph(MessagesState).add_node("chat", draft_and_refine).set_entry_point("chat")
    graph = builder.compile(InMemorySaver())
    provider.chat.enqueue("a1", "b1", "a2", "b2")
    await send_messages(graph, "q")
    await replay_run(graph)
    assert await list_stored_turns(api) == [["Draft: q", "a2"], ["Refine: q", "b2"]]


async def test_templated_question_is_stored_without_the_question_of_a_failed_run(build_graph, api, provider):
    graph = build_graph(lambda messages: [*messages[:-1], *fill_template(messages)])
    provider.chat.enqueue(ErrorResponse(500))
    with pytest.raises(InternalServerError):
        await send_messages(graph, "secret")
    await send_messages(graph, "q")
    assert await list_stored_turns(api) == [["Q: q", "Noted."]]


async def test_graph_that_saves_checkpoints_on_exit_does_not_wait_for_them(build_graph, api, provider, monkeypatch):
    monkeypatch.setattr(langgraph_checkpoints, "_SAVE_POLL_DELAYS_SECONDS", None)
    graph = build_graph(append_note_to_results)
    provider.chat.enqueue("r1", build_tool_call_reply(), "r2")
    for question in ("q1", "q2"):
        await graph.ainvoke({"messages": question}, RUN_CONFIG, durability="exit")
    assert await list_stored_turns(api) == [["q1", "r1"], ["q2", *TOOL_ROUND, "r2"]]
