"""`TurnkeepMiddleware` with a LangChain agent."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware, wrap_tool_call
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command
from openai import InternalServerError

from tests.support.api import (
    build_assistant_message,
    build_path,
    build_tool_call_message,
    build_tool_result,
    build_user_message,
    get_contents,
)
from tests.support.provider import ErrorResponse, Reply, build_tool_call
from turnkeep.adapters.langchain import TurnkeepMiddleware
from turnkeep.errors import BadRequest, Conflict

RUN_CONFIG = {"configurable": {"user_id": "ann", "thread_id": "chat"}}


def get_weather(city: str) -> str:
    """Return the forecast for `city`."""
    return f"Sunny in {city}"


@pytest.fixture
def agent_factory(client, model):
    def build_agent(*other_middleware, checkpointer=None, **options):
        middleware = [TurnkeepMiddleware(client, **options), *other_middleware]
        return create_agent(
            model, [get_weather], system_prompt="Be brief.", middleware=middleware, checkpointer=checkpointer
        )

    return build_agent


def invoke_agent(agent, *messages):
    return agent.ainvoke({"messages": list(messages)}, RUN_CONFIG)


def stream_agent_sync(agent, *messages):
    return asyncio.to_thread(list, agent.stream({"messages": list(messages)}, RUN_CONFIG, stream_mode="messages"))


def get_last_prompt(provider):
    return get_contents(provider.chat.calls[-1].messages)


@pytest.mark.parametrize("run_agent", [invoke_agent, stream_agent_sync])
@pytest.mark.parametrize("checkpointer_factory", [lambda: None, InMemorySaver])
async def test_tool_loop_is_stored_once_and_replayed(agent_factory, api, provider, run_agent, checkpointer_factory):
    agent = agent_factory(checkpointer=checkpointer_factory())
    provider.chat.enqueue(Reply("Checking.", tool_calls=[build_tool_call("get_weather", city="杭州")]), "Sunny.")
    for text in ("Weather?", "Again", "Again"):
        await run_agent(agent, build_user_message(text))

    history = ["Weather?", "Checking.", "Sunny in 杭州", "Sunny.", "Again", "Noted.", "Again"]
    assert get_last_prompt(provider) == ["Be brief.", *history]
    assert "杭州" in provider.chat.calls[-1].messages[2]["tool_calls"][0]["function"]["arguments"]
    assert get_contents(await api.get_messages()) == [*history, "Noted."]


@pytest.mark.usefixtures("seeded_memory")
async def test_memory_is_sent_to_the_model_and_not_stored(agent_factory, api, provider):
    state = await invoke_agent(
        agent_factory(recall=False), {"role": "system", "content": "Be kind."}, build_user_message("Where do I live?")
    )

    system, *history = get_last_prompt(provider)
    assert system.startswith("Be brief.\n\nBe kind.\n\n")
    assert "city: Lisbon" in system
    assert "They planned a walk." in system
    assert history == ["Plan a walk.", "Go west.", "Where do I live?"]
    assert get_contents(await api.get_messages())[4:] == ["Where do I live?", "Noted."]
    assert [message.text for message in state["messages"]] == ["Be kind.", "Where do I live?", "Noted."]


async def test_recalled_messages_are_sent_to_the_model_and_not_stored(agent_factory, api, provider):
    await api.append_exchange("The osmanthus cake recipe needs rice flour.", path=build_path("ann", "older"))
    await api.flush_user()
    await invoke_agent(agent_factory(recall=True), build_user_message("What was the osmanthus cake recipe?"))
    assert "rice flour" in get_last_prompt(provider)[-1]
    assert get_contents(await api.get_messages()) == ["What was the osmanthus cake recipe?", "Noted."]


async def test_resent_history_and_examples_are_sent_once_and_not_stored(agent_factory, api, provider):
    agent = agent_factory()
    await api.append_exchange("a", "A")
    await api.append_exchange("b", "B")
    await invoke_agent(agent, build_user_message("b"), build_assistant_message("B"), build_user_message("c"))
    assert get_last_prompt(provider)[1:] == ["a", "A", "b", "B", "c"]
    await invoke_agent(agent, build_user_message("example"), build_assistant_message("Noted."), build_user_message("d"))
    assert get_last_prompt(provider)[1:] == ["example", "Noted.", "a", "A", "b", "B", "c", "Noted.", "d"]
    assert get_contents(await api.get_messages()) == ["a", "A", "b", "B", "c", "Noted.", "d", "Noted."]


async def test_checkpointer_does_not_restore_erased_messages(agent_factory, client, api, provider):
    agent = agent_factory(checkpointer=InMemorySaver())
    await invoke_agent(agent, build_user_message("secret"))
    client.clear("ann", "chat")
    await invoke_agent(agent, build_user_message("hello"))
    assert get_last_prompt(provider) == ["Be brief.", "hello"]
    assert get_contents(await api.get_messages()) == ["hello", "Noted."]


async def test_run_resumed_after_approval_is_stored_once(agent_factory, api, provider):
    agent = agent_factory(HumanInTheLoopMiddleware({"get_weather": True}), checkpointer=InMemorySaver())
    provider.chat.enqueue(Reply("Checking.", tool_calls=[build_tool_call("get_weather", city="Porto")]), "Sunny.")
    await invoke_agent(agent, build_user_message("Weather?"))
    await agent.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), RUN_CONFIG)
    assert get_contents(await api.get_messages()) == ["Weather?", "Checking.", "Sunny in Porto", "Sunny."]


async def test_failed_run_is_not_stored(agent_factory, api, provider):
    provider.chat.enqueue(ErrorResponse(500))
    with pytest.raises(InternalServerError):
        await invoke_agent(agent_factory(), build_user_message("hello"))
    assert await api.get_messages() == []


async def test_malformed_tool_arguments_in_history_are_replaced_with_empty_object(agent_factory, api, provider):
    malformed_message = build_tool_call_message("x")
    malformed_message["tool_calls"][0]["function"]["arguments"] = '{"q": '
    await api.append_turn(
        build_user_message("a"), malformed_message, build_tool_result("x"), build_assistant_message("b")
    )
    await invoke_agent(agent_factory(), build_user_message("c"))
    assert provider.chat.calls[-1].messages[2]["tool_calls"][0]["function"]["arguments"] == "{}"


async def test_user_id_is_required(agent_factory, provider):
    with pytest.raises(BadRequest, match="user_id is missing"):
        await agent_factory().ainvoke(
            {"messages": [build_user_message("hello")]}, {"configurable": {"thread_id": "chat"}}
        )
    assert provider.chat.calls == []


@pytest.mark.parametrize(
    "replies_before_failure", [[], [Reply("Checking.", tool_calls=[build_tool_call("get_weather", city="Porto")])]]
)
async def test_checkpointed_failed_run_is_excluded_from_the_next_run(
    agent_factory, api, provider, replies_before_failure
):
    agent = agent_factory(checkpointer=InMemorySaver())
    provider.chat.enqueue("A", *replies_before_failure, ErrorResponse(500))
    await invoke_agent(agent, build_user_message("a"))
    with pytest.raises(InternalServerError):
        await invoke_agent(agent, build_user_message("secret"))
    await invoke_agent(agent, build_user_message("hello"))
    assert get_last_prompt(provider)[1:] == ["a", "A", "hello"]
    assert get_contents(await api.get_messages()) == ["a", "A", "hello", "Noted."]


async def test_checkpointed_thread_is_rejected_for_another_user(agent_factory, api, provider):
    agent = agent_factory(checkpointer=InMemorySaver())
    await invoke_agent(agent, build_user_message("a"))
    with pytest.raises(BadRequest, match="another user"):
        await agent.ainvoke(
            {"messages": [build_user_message("secret")]}, {"configurable": {"user_id": "bob", "thread_id": "chat"}}
        )
    await invoke_agent(agent, build_user_message("b"))
    assert get_last_prompt(provider)[1:] == ["a", "Noted.", "b"]
    assert await api.get_messages(build_path("bob", "chat")) == []


async def test_regenerated_history_with_changed_whitespace_is_sent_once(agent_factory, api, provider):
    for text in "abc":
        await api.append_exchange(text, text.upper())
    await invoke_agent(
        agent_factory(), build_user_message("b"), build_assistant_message("B\n"), build_user_message("c")
    )
    assert get_last_prompt(provider)[1:] == ["a", "A", "b", "B\n", "c"]


def build_parent_graph(node):
    return StateGraph(MessagesState).add_node("agent", node).set_entry_point("agent").compile(InMemorySaver())


def build_node_with_own_config(agent):
    """An explicit `thread_id` hides the parent graph and its checkpointer from the agent."""

    def run_agent(state, config):
        run_ids = {name: config["configurable"][name] for name in ("user_id", "thread_id")}
        return agent.invoke(state, {"configurable": run_ids})

    return run_agent


@pytest.mark.parametrize("build_node", [lambda agent: agent, build_node_with_own_config], ids=["subgraph", "function"])
@pytest.mark.parametrize("next_user", ["ann", "bob"])
async def test_parent_state_reaches_no_later_run(agent_factory, client, api, provider, build_node, next_user):
    graph = build_parent_graph(build_node(agent_factory()))
    await invoke_agent(graph, build_user_message("secret"))
    await invoke_agent(graph, build_user_message("more"))
    assert get_last_prompt(provider)[1:] == ["secret", "Noted.", "more"]
    if next_user == "ann":
        client.delete_user("ann")

    config = {"configurable": {"user_id": next_user, "thread_id": "chat"}}
    for text in ("a", "b"):
        await graph.ainvoke({"messages": [build_user_message(text)]}, config)
    assert "secret" not in str(provider.chat.calls[-2].messages)
    assert get_last_prompt(provider)[1:] == ["a", "Noted.", "b"]
    assert get_contents(await api.get_messages(build_path(next_user, "chat"))) == ["a", "Noted.", "b", "Noted."]


async def test_failed_run_in_parent_state_is_excluded_and_named_examples_are_sent(agent_factory, api, provider):
    graph = build_parent_graph(agent_factory())
    examples = [
        build_user_message("q") | {"name": "example_user"},
        build_assistant_message("r") | {"name": "example_assistant"},
    ]
    provider.chat.enqueue(ErrorResponse(500))
    with pytest.raises(InternalServerError):
        await invoke_agent(graph, *examples, build_user_message("secret"))
    await invoke_agent(graph, build_user_message("hello"))
    assert get_last_prompt(provider)[1:] == ["q", "r", "hello"]
    assert get_contents(await api.get_messages()) == ["hello", "Noted."]


async def test_checkpoint_that_predates_the_middleware_is_not_sent(agent_factory, model, provider):
    checkpointer = InMemorySaver()
    await invoke_agent(create_agent(model, checkpointer=checkpointer), build_user_message("secret"))
    await invoke_agent(agent_factory(checkpointer=checkpointer), build_user_message("hello"))
    assert get_last_prompt(provider)[1:] == ["hello"]


async def test_examples_of_a_checkpointed_run_are_sent_and_not_stored(agent_factory, api, provider):
    agent = agent_factory(checkpointer=InMemorySaver())
    for text in "ab":
        await invoke_agent(agent, build_user_message("q"), build_assistant_message("r"), build_user_message(text))
    assert get_last_prompt(provider)[1:] == ["q", "r", "a", "Noted.", "b"]
    assert get_contents(await api.get_messages()) == ["a", "Noted.", "b", "Noted."]


@pytest.mark.parametrize("checkpointer_factory", [lambda: None, InMemorySaver])
async def test_run_is_conditional_on_its_first_read(agent_factory, client, api, provider, checkpointer_factory):
    @wrap_tool_call
    def erase_conversation(request, handler):
        client.delete_conversation("ann", "chat")
        return handler(request)

    agent = agent_factory(erase_conversation, checkpointer=checkpointer_factory())
    provider.chat.enqueue(Reply("Checking.", tool_calls=[build_tool_call("get_weather", city="Porto")]))
    with pytest.raises(Conflict):
        await stream_agent_sync(agent, build_user_message("secret"))
    await stream_agent_sync(agent, build_user_message("hello"))
    assert get_last_prompt(provider)[1:] == ["hello"]
    assert get_contents(await api.get_messages()) == ["hello", "Noted."]


@pytest.mark.parametrize("resume_input", [None, {"messages": []}])
async def test_run_resumed_after_user_erasure_does_not_call_the_model(agent_factory, client, provider, resume_input):
    agent = agent_factory(checkpointer=InMemorySaver())
    provider.chat.enqueue(ErrorResponse(500))
    with pytest.raises(InternalServerError):
        await invoke_agent(agent, build_user_message("secret"))
    client.delete_user("ann")
    with pytest.raises(Conflict):
        await agent.ainvoke(resume_input, RUN_CONFIG)
    assert len(provider.chat.calls) == 1


async def test_summary_of_a_checkpoint_is_not_stored(agent_factory, client, model, api, provider):
    summarization = SummarizationMiddleware(model, trigger=("messages", 5), keep=("messages", 2))
    agent = agent_factory(summarization, checkpointer=InMemorySaver())
    tool_call_reply = Reply("Checking.", tool_calls=[build_tool_call("get_weather", city="Porto")])
    provider.chat.enqueue("Noted.", tool_call_reply, "A summary of the secret.", "Sunny.")
    await invoke_agent(agent, build_user_message("secret"))
    client.clear("ann", "chat")
    await invoke_agent(agent, build_user_message("Weather?"))
    assert get_contents(await api.get_messages()) == ["Weather?", "Checking.", "Sunny in Porto", "Sunny."]
