"""Every way to use Turnkeep in a LangGraph graph: `with_memory` in a plain node, and an agent with the middleware."""

import asyncio
from operator import itemgetter

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk, HumanMessage, RemoveMessage, SystemMessage
from langchain_core.output_parsers import StrOutputParser
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from openai import InternalServerError

from tests.support.api import CONVERSATION_PATH, build_assistant_message, build_path, get_contents
from tests.support.provider import ErrorResponse, Reply, build_tool_call
from turnkeep import limits
from turnkeep.adapters.langchain import TurnkeepMiddleware
from turnkeep.adapters.langgraph import with_memory
from turnkeep.errors import BadRequest, Conflict, TooLarge

RUN_CONFIG = {"configurable": {"user_id": "ann", "thread_id": "chat"}}

parametrize_style = pytest.mark.parametrize("style", ["plain", "agent", "subgraph", "own config"])


def get_weather(city: str) -> str:
    """Return the forecast for `city`."""
    return f"Sunny in {city}"


def build_tool_call_reply():
    return Reply("Checking.", tool_calls=[build_tool_call("get_weather", city="Porto")])


@pytest.fixture
def build_graph(client, model):
    """Each call builds new adapter objects, as another process would. The graphs share one checkpointer."""
    shared_checkpointer = InMemorySaver()

    def build_plain_graph(options):
        model_with_memory = with_memory(model.bind_tools([get_weather]), client, **options)
        builder = StateGraph(MessagesState).set_entry_point("chat")
        builder.add_node("chat", itemgetter("messages") | model_with_memory | (lambda reply: {"messages": reply}))
        builder.add_node("tools", ToolNode([get_weather])).add_edge("tools", "chat")
        return builder.add_conditional_edges("chat", tools_condition)

    def build_styled_graph(style, checkpointer=shared_checkpointer, **options):
        if style == "plain":
            return build_plain_graph(options).compile(checkpointer)
        middleware = [TurnkeepMiddleware(client, **options)]
        if style == "agent":
            return create_agent(model, [get_weather], middleware=middleware, checkpointer=checkpointer)
        agent = create_agent(model, [get_weather], middleware=middleware)

        def run_with_own_config(state, config):
            run_ids = {name: config["configurable"][name] for name in ("user_id", "thread_id")}
            return agent.invoke(state, {"configurable": run_ids})

        node = agent if style == "subgraph" else run_with_own_config
        return StateGraph(MessagesState).add_node("agent", node).set_entry_point("agent").compile(checkpointer)

    return build_styled_graph


def send_messages(graph, *messages, config=RUN_CONFIG):
    return graph.ainvoke({"messages": list(messages)}, config)


def replay_run(graph, run_index=-1, *, step_offset=0):
    """Run again from a run's input checkpoint, or from the checkpoint `step_offset` steps after it."""
    history = list(graph.get_state_history(RUN_CONFIG))[::-1]
    input_index = [index for index, state in enumerate(history) if state.metadata["source"] == "input"][run_index]
    checkpoint = history[input_index + step_offset].config["configurable"]
    return graph.ainvoke(None, {"configurable": RUN_CONFIG["configurable"] | checkpoint})


def get_last_prompt(provider):
    return get_contents(provider.chat.calls[-1].messages)


async def list_stored_turns(api, path=CONVERSATION_PATH):
    return [get_contents(turn["messages"]) for turn in await api.list_turns(path)]


@pytest.mark.parametrize("checkpointer_factory", [lambda: None, InMemorySaver])
async def test_plain_graph_streams_and_stores_a_tool_loop_as_one_turn(build_graph, api, provider, checkpointer_factory):
    graph = build_graph("plain", checkpointer_factory())
    provider.chat.enqueue(build_tool_call_reply(), "Sunny.")
    await send_messages(graph, "Weather?")
    events = await asyncio.to_thread(list, graph.stream({"messages": ["Thanks."]}, RUN_CONFIG, stream_mode="messages"))

    tool_loop = ["Weather?", "Checking.", "Sunny in Porto", "Sunny."]
    assert get_last_prompt(provider) == [*tool_loop, "Thanks."]
    assert await list_stored_turns(api) == [tool_loop, ["Thanks.", "Noted."]]
    assert all(isinstance(message, AIMessageChunk) for message, _ in events)
    assert "".join(message.text for message, _ in events) == "Noted."


@pytest.mark.usefixtures("seeded_memory")
async def test_model_with_memory_joins_the_system_messages(client, model, api, provider):
    await with_memory(model, client).ainvoke([SystemMessage("Be brief."), HumanMessage("Where am I?")], RUN_CONFIG)
    system_text, *history = get_last_prompt(provider)
    assert system_text.startswith("Be brief.\n\n")
    assert "city: Lisbon" in system_text
    assert history == ["Plan a walk.", "Go west.", "Where am I?"]
    assert (await list_stored_turns(api))[-1] == ["Where am I?", "Noted."]


async def test_model_that_returns_no_message_is_rejected(client, model):
    with pytest.raises(BadRequest, match="must return an AIMessage"):
        await with_memory(model | StrOutputParser(), client).ainvoke("Hello.", RUN_CONFIG)


@pytest.mark.parametrize(
    ("style", "step_offset"),
    [("plain", 0), ("plain", 3), ("agent", 0), ("agent", 2), ("subgraph", 1), ("own config", 1)],
)
async def test_replay_replaces_the_reply(build_graph, api, provider, style, step_offset):
    graph = build_graph(style)
    provider.chat.enqueue("A", build_tool_call_reply(), "B1")
    await send_messages(graph, "a")
    await send_messages(graph, "b")
    provider.chat.responder = lambda call: "B2"
    await replay_run(build_graph(style), step_offset=step_offset)

    assert "B1" not in get_last_prompt(provider)
    first_turn, second_turn = await list_stored_turns(api)
    assert first_turn == ["a", "A"]
    assert second_turn[-1] == "B2"


@pytest.mark.parametrize("style", ["plain", "agent"])
async def test_replay_of_an_earlier_run_erases_the_later_turns(build_graph, api, provider, style):
    graph = build_graph(style)
    provider.chat.enqueue("A1", "B", build_tool_call_reply(), "A2")
    await send_messages(graph, "a")
    await send_messages(graph, "b")
    await replay_run(graph, 0, step_offset=1)
    assert await list_stored_turns(api) == [["a", "Checking.", "Sunny in Porto", "A2"]]


@pytest.mark.parametrize("style", ["plain", "agent"])
async def test_removing_the_reply_regenerates_it(build_graph, api, provider, style):
    graph = build_graph(style)
    provider.chat.enqueue("A1", "A2")
    state = await send_messages(graph, "a")
    await send_messages(graph, RemoveMessage(state["messages"][-1].id))
    assert get_last_prompt(provider) == ["a"]
    assert await list_stored_turns(api) == [["a", "A2"]]


@pytest.mark.parametrize("style", ["plain", "agent"])
async def test_failed_regeneration_keeps_the_reply(build_graph, api, provider, style):
    graph = build_graph(style)
    provider.chat.enqueue("A", ErrorResponse(500))
    await send_messages(graph, "a")
    with pytest.raises(InternalServerError):
        await replay_run(graph)
    assert await list_stored_turns(api) == [["a", "A"]]


@pytest.mark.parametrize("style", ["plain", "agent"])
async def test_resent_history_regenerates_and_keeps_the_old_reply(build_graph, api, provider, style):
    graph = build_graph(style, checkpointer=None)
    provider.chat.enqueue("A", "B1", build_tool_call_reply(), "B2", "B3")
    await send_messages(graph, "a")
    history = ["a", build_assistant_message("A"), "b"]
    await send_messages(graph, *history)
    await send_messages(graph, *history)
    assert get_last_prompt(provider) == ["a", "A", "b", "Checking.", "Sunny in Porto"]

    await send_messages(graph, *history, build_assistant_message("B2"), "b")
    assert [turn[-1] for turn in await list_stored_turns(api)] == ["A", "B2", "B3"]
    assert list(map(get_contents, (await api.list_turns())[1]["previous_replies"])) == [["B1"]]


async def test_short_message_id_does_not_identify_a_turn(build_graph, api):
    graph = build_graph("plain", checkpointer=None)
    for text in ("yes", "no", "yes"):
        await send_messages(graph, HumanMessage(text, id="1"))
    assert [turn[0] for turn in await list_stored_turns(api)] == ["yes", "no", "yes"]


@parametrize_style
async def test_failed_input_is_dropped_and_every_new_message_is_stored(build_graph, api, provider, style):
    provider.chat.enqueue(ErrorResponse(500))
    with pytest.raises(InternalServerError):
        await send_messages(build_graph(style), "secret")
    await send_messages(build_graph(style), "a", "b")
    assert get_last_prompt(provider) == ["a", "b"]
    assert await list_stored_turns(api) == [["a", "b", "Noted."]]


@parametrize_style
async def test_failed_run_is_resumed_only_if_no_erasure_covers_it(build_graph, client, api, provider, style):
    provider.chat.enqueue(ErrorResponse(500), "A", ErrorResponse(500))
    with pytest.raises(InternalServerError):
        await send_messages(build_graph(style), "a")
    client.delete_conversation("ann", "other")
    await build_graph(style).ainvoke(None, RUN_CONFIG)
    assert await list_stored_turns(api) == [["a", "A"]]

    with pytest.raises(InternalServerError):
        await send_messages(build_graph(style), "secret")
    client.delete_user("ann")
    with pytest.raises(Conflict):
        await build_graph(style).ainvoke(None, RUN_CONFIG)
    assert len(provider.chat.calls) == 3


@parametrize_style
async def test_replay_does_not_restore_an_erased_turn(build_graph, api, provider, style):
    graph = build_graph(style)
    await send_messages(graph, "secret")
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/1")
    with pytest.raises(Conflict):
        await replay_run(graph)
    await send_messages(graph, "hello")
    assert get_last_prompt(provider) == ["hello"]
    assert get_contents(await api.get_messages()) == ["hello", "Noted."]


async def test_plain_graph_is_conditional_on_its_first_read(build_graph, client, api, provider):
    client.set_fact("ann", "plan", "premium")
    provider.chat.enqueue(build_tool_call_reply(), "Your plan is premium.")
    graph = build_graph("plain")
    await graph.ainvoke({"messages": ["Weather?"]}, RUN_CONFIG, interrupt_before=["tools"])
    client.delete_fact("ann", "plan")
    with pytest.raises(Conflict):
        await graph.ainvoke(None, RUN_CONFIG)
    assert await list_stored_turns(api) == [["Weather?", "Checking."]]


async def test_plain_graph_does_not_send_another_users_checkpoint(build_graph, api, provider):
    graph = build_graph("plain")
    await send_messages(graph, "secret")
    await send_messages(graph, "hello", config={"configurable": {"user_id": "bob", "thread_id": "chat"}})
    assert get_last_prompt(provider) == ["hello"]
    assert await list_stored_turns(api, build_path("bob", "chat")) == [["hello", "Noted."]]


@pytest.mark.parametrize("style", ["plain", "agent"])
async def test_agent_id_selects_memory_and_labels_the_conversation(build_graph, client, provider, style):
    client.add_memory("ann", "Is learning Korean", agent="tutor")
    client.add_memory("ann", "Runs on Sundays", agent="coach")
    await send_messages(build_graph(style, agent="tutor"), "Hello.")
    assert "Korean" in provider.chat.calls[-1].text
    assert "Sundays" not in provider.chat.calls[-1].text
    assert client.conversation("ann", "chat").agent == "tutor"


@pytest.mark.parametrize("style", ["plain", "agent"])
@pytest.mark.parametrize(
    ("limit_name", "error_class"), [("MAX_BODY_BYTES", TooLarge), ("MAX_MESSAGES_PER_TURN", BadRequest)]
)
async def test_input_over_a_limit_is_refused_before_the_model_call(
    build_graph, provider, monkeypatch, style, limit_name, error_class
):
    graph = build_graph(style)
    monkeypatch.setattr(limits, limit_name, 1)
    with pytest.raises(error_class, match="including the reply"):
        await send_messages(graph, HumanMessage("Hi"))
    assert provider.chat.calls == []
