"""`TurnkeepSession` with the Agents SDK's runner."""

import base64

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    OpenAIChatCompletionsModel,
    Runner,
    RunState,
    function_tool,
    output_guardrail,
)
from agents.memory import Session, SessionSettings
from openai import AsyncOpenAI, InternalServerError

from tests.support.api import (
    CONVERSATION_PATH,
    USER_PATH,
    build_assistant_message,
    build_tool_call_message,
    build_tool_result,
    build_user_message,
    get_contents,
)
from tests.support.provider import API_KEY, ErrorResponse, Reply, build_tool_call
from turnkeep.adapters.agents import TurnkeepSession
from turnkeep.errors import Conflict


@function_tool
def get_weather(city: str) -> str:
    return f"Sunny in {city}"


@function_tool(needs_approval=True)
def book_trip(city: str) -> str:
    return "Booked"


@output_guardrail
def allow_output(context, agent, output):
    return GuardrailFunctionOutput(output_info=None, tripwire_triggered=False)


@pytest.fixture
async def agent(provider, disabled_agents_tracing):
    async with AsyncOpenAI(base_url=provider.url, api_key=API_KEY, max_retries=0) as openai:
        model = OpenAIChatCompletionsModel("chat", openai)
        yield Agent("guide", instructions="Be brief.", model=model, tools=[get_weather, book_trip])


@pytest.fixture
def session(async_client):
    return TurnkeepSession(async_client, "ann", "chat")


async def run_streamed(agent, text, session):
    result = Runner.run_streamed(agent, text, session=session)
    async for _ in result.stream_events():
        pass


@pytest.mark.parametrize("run_agent", [Runner.run, run_streamed])
async def test_tool_loop_is_stored_once_and_replayed(agent, session, api, provider, run_agent):
    tool_calls = [build_tool_call("get_weather", city="杭州"), build_tool_call("get_weather", city="Porto")]
    provider.chat.enqueue(Reply("Checking.", tool_calls=tool_calls), "Sunny.", "You are welcome.")
    await run_agent(agent, "Weather?", session=session)
    await run_agent(agent, "Thanks.", session=session)

    history = [
        build_user_message("Weather?"),
        build_assistant_message("Checking.") | {"tool_calls": tool_calls},
        build_tool_result(tool_calls[0]["id"], "Sunny in 杭州"),
        build_tool_result(tool_calls[1]["id"], "Sunny in Porto"),
        build_assistant_message("Sunny."),
        build_user_message("Thanks."),
    ]
    assert provider.chat.calls[-1].messages[1:] == history
    assert (await api.get_context())["messages"] == [*history, build_assistant_message("You are welcome.")]
    assert isinstance(session, Session)


async def test_run_resumed_after_approval_is_stored_once(agent, session, api, provider):
    provider.chat.enqueue(Reply(None, tool_calls=[build_tool_call("book_trip", city="Porto")]), "Done.")
    interrupted_result = await Runner.run(agent, "Book it.", session=session)
    state = interrupted_result.to_state()
    state.approve(interrupted_result.interruptions[0])
    await Runner.run(agent, state, session=session)
    assert get_contents((await api.get_context())["messages"]) == ["Book it.", None, "Booked", "Done."]


@pytest.mark.usefixtures("seeded_memory")
async def test_memory_is_sent_to_the_model_and_not_stored(agent, session, async_client, api, provider):
    await Runner.run(agent, "Where do I live?", session=session)

    instructions, memory, _, *history = get_contents(provider.chat.calls[-1].messages)
    assert instructions == "Be brief."
    assert history == ["Plan a walk.", "Go west.", "Where do I live?"]
    assert "city: Lisbon" in memory
    assert "They planned a walk." in memory
    assert get_contents(await api.get_messages())[4:] == ["Where do I live?", "Noted."]

    await TurnkeepSession(async_client, "ann", "copy").add_items(await session.get_items())
    assert get_contents(await async_client.messages("ann", "copy")) == [*history, "Noted."]


async def test_attachments_round_trip(session, api):
    parts = [
        {"type": "input_text", "text": "See"},
        {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "low"},
        {"type": "input_image", "file_id": "file-1", "detail": "auto"},
        {"type": "input_file", "file_id": "file-2"},
    ]
    await session.add_items([build_user_message(parts)])
    assert await session.get_items() == [build_user_message(parts)]
    assert [part["type"] for part in (await api.get_messages())[0]["content"][:2]] == ["text", "image_url"]


@pytest.mark.parametrize("turn_id", [None, "named"])
async def test_pop_item_returns_items_in_reverse_order(session, api, turn_id):
    await api.append_turn(
        build_user_message("a"),
        build_tool_call_message("x", "y", text="b"),
        build_tool_result("x"),
        build_tool_result("y"),
        build_assistant_message("c"),
        id=turn_id,
    )
    await session.add_items([build_user_message("d")])
    items = await session.get_items()
    assert len(items) == 8
    assert await session.get_items(2) == items[-2:]
    assert await session.get_items(0) == []
    assert [await session.pop_item() for _ in range(9)] == [*reversed(items), None]


async def test_clear_session_deletes_all_items(session):
    await session.add_items([build_user_message("a")])
    await session.clear_session()
    assert await session.get_items() == []


async def test_roles_alternate_with_memory_and_after_a_failed_run(agent, session, async_client, api, provider):
    await async_client.set_fact("ann", "plan", "premium")
    provider.chat.enqueue(ErrorResponse(500))
    with pytest.raises(InternalServerError):
        await Runner.run(agent, "a", session=session)
    await Runner.run(agent, "b", session=session)

    first_roles, second_roles = ([message["role"] for message in call.messages] for call in provider.chat.calls)
    assert first_roles == ["system", "user", "assistant", "user"]
    assert second_roles == [*first_roles, "assistant", "user"]
    assert get_contents(await api.get_messages()) == ["a", "b", "Noted."]


@pytest.mark.parametrize("limit", [None, 10])
@pytest.mark.parametrize("run_agent", [Runner.run, run_streamed])
async def test_run_is_rejected_after_erasure_despite_a_later_run(
    agent, session, async_client, api, provider, run_agent, limit
):
    @function_tool
    async def erase_user() -> str:
        await async_client.delete_user("ann")
        await Runner.run(agent, "later", session=session)
        return "secret"

    session.session_settings = SessionSettings(limit=limit)
    provider.chat.enqueue(Reply(None, tool_calls=[build_tool_call("erase_user")]))
    with pytest.raises(Conflict) as exc_info:
        await run_agent(agent.clone(tools=[erase_user]), "secret", session=session)
    assert exc_info.value.code == "erased_since_read"
    assert get_contents(await api.get_messages()) == ["later", "Noted."]


@pytest.fixture(params=["in memory", "serialized", "withheld"])
async def approved_state(request, agent, session, async_client, provider):
    """The state of a run that read a fact and turn 1, stored its input as turn 2, and was interrupted.

    Its tool call is turn 3, unless the runner has withheld it for an output guardrail.
    """
    if request.param == "withheld":
        agent.output_guardrails, agent.tool_use_behavior = [allow_output], "stop_on_first_tool"
    await async_client.set_fact("ann", "plan", "premium")
    await async_client.add("ann", "chat", [build_user_message("Hello."), build_assistant_message("Hi.")])
    provider.chat.enqueue(Reply(None, tool_calls=[build_tool_call("book_trip", city="Porto")]), "Done.")
    state = (await Runner.run(agent, "Book it.", session=session)).to_state()
    if request.param != "in memory":
        state = await RunState.from_json(agent, state.to_json())
    state.approve(state.get_interruptions()[0])
    return state


@pytest.mark.parametrize(
    "erased_path",
    [USER_PATH, f"{USER_PATH}/facts/plan", *(f"{CONVERSATION_PATH}/turns/{seq}" for seq in (1, 2))],
)
async def test_run_resumed_after_erasure_is_rejected(agent, session, api, approved_state, erased_path):
    await api.request_json("DELETE", erased_path)
    await api.append_exchange("A new start.")
    with pytest.raises(Conflict):
        await Runner.run(agent, approved_state, session=session)
    assert get_contents(await api.get_messages())[-2:] == ["A new start.", "Noted."]


async def test_run_resumed_after_unrelated_erasure_is_stored(agent, session, async_client, api, approved_state):
    await async_client.delete_conversation("ann", "other")
    await api.append_exchange("Meanwhile.")
    await Runner.run(agent, approved_state, session=session)
    assert "Booked" in get_contents(await api.get_messages())


@pytest.mark.parametrize("erased_path", [USER_PATH, f"{CONVERSATION_PATH}/turns?from=2"])
async def test_erased_run_is_rejected_if_its_question_is_pending_again(
    agent, session, api, provider, approved_state, erased_path
):
    await api.request_json("DELETE", erased_path)
    provider.chat.reset()
    provider.chat.enqueue(Reply(None, tool_calls=[build_tool_call("book_trip", city="Faro")]))
    await Runner.run(agent, "Book it.", session=session)
    with pytest.raises(Conflict):
        await Runner.run(agent, approved_state, session=session)
    assert "Booked" not in get_contents(await api.get_messages())


async def test_read_token_has_no_fact_key(async_client):
    await async_client.set_fact("ann", "diagnosis", "asthma")
    context = await async_client.context("ann", "chat")
    assert b"diagnosis" not in base64.urlsafe_b64decode(context.read_token)


async def test_agent_id_selects_memory_and_labels_the_conversation(agent, async_client, provider):
    await async_client.add_memory("ann", "Is learning Korean", agent="tutor")
    await async_client.add_memory("ann", "Runs on Sundays", agent="coach")
    await Runner.run(agent, "Hello.", session=TurnkeepSession(async_client, "ann", "chat", agent="tutor"))
    assert "Korean" in provider.chat.calls[-1].text
    assert "Sundays" not in provider.chat.calls[-1].text
    assert (await async_client.conversation("ann", "chat")).agent == "tutor"


async def test_direct_writes_are_conditional_until_the_session_is_cleared(session, async_client, api):
    await session.get_items()
    await session.add_items([build_user_message("a")])
    await async_client.delete_user("ann")
    for _ in range(2):
        with pytest.raises(Conflict):
            await session.add_items([build_assistant_message("A")])
    await session.clear_session()
    await session.add_items([build_user_message("b")])
    assert get_contents(await api.get_messages()) == ["b"]
