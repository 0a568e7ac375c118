"""`TurnkeepSession` with a reasoning model, against a Responses API mock that validates its input."""

from itertools import count, pairwise

import pytest
from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, SQLiteSession, function_tool
from agents.memory import SessionSettings
from aiohttp import web
from openai import AsyncOpenAI

from tests.support.api import build_user_message, get_contents
from tests.support.stack import find_free_port
from turnkeep.adapters.agents import TurnkeepSession

pytestmark = pytest.mark.usefixtures("disabled_agents_tracing")


class ResponsesApi:
    """Replies to a user message with a web search and a function call, and to its output with text."""

    def __init__(self):
        self.inputs, self.ids, self.reasoning_ids = [], count(), {}

    async def handle_request(self, request):
        items = (await request.json())["input"]
        self.inputs.append(items)
        if problem := self.find_problem(items):
            return web.json_response({"error": {"message": problem}}, status=400)
        if items[-1].get("role") == "user":
            call = {"call_id": f"call_{next(self.ids)}", "name": "get_weather", "arguments": '{"city":"Porto"}'}
            output = self.build_items("web_search_call", action={"type": "search", "query": "Porto"})
            output += self.build_items("function_call", **call)
        else:
            content = [{"type": "output_text", "text": "Sunny.", "annotations": []}]
            output = self.build_items("message", role="assistant", content=content)
        return web.json_response({"id": f"resp_{next(self.ids)}", "object": "response", "output": output})

    def build_items(self, item_type, **fields):
        reasoning = {"type": "reasoning", "id": f"rs_{next(self.ids)}", "summary": [], "encrypted_content": "opaque"}
        item = {"type": item_type, "id": f"item_{next(self.ids)}", "status": "completed", **fields}
        self.reasoning_ids[item["id"]] = reasoning["id"]
        return [reasoning, item]

    def find_problem(self, items):
        for previous, item in pairwise([{}, *items, {}]):
            required_id = self.reasoning_ids.get(item.get("id"))
            if required_id != (previous["id"] if previous.get("type") == "reasoning" else None):
                return f"{item} is not paired with its reasoning item"
            if previous.get("role") == item.get("role") == "user":
                return "roles must alternate"
        call_ids, output_ids = (
            {item["call_id"] for item in items if item.get("type") == item_type}
            for item_type in ("function_call", "function_call_output")
        )
        return None if call_ids == output_ids else "calls and outputs do not match"


@function_tool
def get_weather(city: str) -> str:
    return f"Sunny in {city}"


@pytest.fixture
def responses_api():
    return ResponsesApi()


@pytest.fixture
async def agent(responses_api):
    port, runner = find_free_port(), web.ServerRunner(web.Server(responses_api.handle_request))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    async with AsyncOpenAI(base_url=f"http://127.0.0.1:{port}", api_key="unused", max_retries=0) as openai:
        yield Agent("guide", model=OpenAIResponsesModel("reasoner", openai), tools=[get_weather])
    await runner.cleanup()


@pytest.fixture
def session(async_client):
    return TurnkeepSession(async_client, "ann", "chat")


async def test_history_equals_that_of_sqlite_session(agent, session, responses_api, api):
    sqlite_session = SQLiteSession("chat")
    inputs = []
    for candidate in (sqlite_session, session):
        responses_api.ids = count()
        for text in ("Weather?", "Tomorrow?"):
            await Runner.run(agent, text, session=candidate)
        inputs.append(responses_api.inputs[-1])
    expected_items = await sqlite_session.get_items()
    sqlite_session.close()

    assert inputs[1] == inputs[0]
    assert await session.get_items() == expected_items
    chat_messages = (await api.get_context())["messages"]
    assert get_contents(chat_messages)[:4] == ["Weather?", None, "Sunny in Porto", "Sunny."]
    assert "turnkeep_items" not in str(chat_messages)
    assert [await session.pop_item() for _ in expected_items] == expected_items[::-1]


@pytest.mark.parametrize("limit", [1, 4])
async def test_limit_that_cuts_off_reasoning_yields_valid_input(agent, session, limit):
    run_config = RunConfig(session_settings=SessionSettings(limit=limit))
    await Runner.run(agent, "Weather?", session=session)
    assert (await Runner.run(agent, "Tomorrow?", session=session, run_config=run_config)).final_output == "Sunny."


async def test_roles_alternate_with_memory_and_reasoning_without_a_reply(agent, session, async_client, responses_api):
    await async_client.set_fact("ann", "plan", "premium")
    await Runner.run(agent, "Weather?", session=session)
    await session.add_items([build_user_message("And?"), {"type": "reasoning", "id": "rs_last", "summary": []}])
    await Runner.run(agent, "Tomorrow?", session=session)
    assert "premium" in responses_api.inputs[0][0]["content"]
    assert "premium" not in str(await async_client.messages("ann", "chat"))


@pytest.mark.parametrize(
    ("call", "output"),
    [
        ({"type": "custom_tool_call", "name": "sql", "input": "SELECT 1"}, "1"),
        ({"type": "computer_call", "action": {"type": "screenshot"}}, {"type": "computer_screenshot", "file_id": "f"}),
        ({"type": "shell_call", "action": {"commands": ["ls"]}}, [{"stdout": "a", "stderr": ""}]),
    ],
)
async def test_other_tool_items_round_trip(session, call, output):
    items = [
        build_user_message("Go."),
        {"type": "reasoning", "id": "rs_1", "summary": []},
        call | {"id": "item_1", "call_id": "call_1"},
        {"type": f"{call['type']}_output", "call_id": "call_1", "output": output},
        {"type": "mcp_approval_request", "id": "mcpr_1", "name": "search", "arguments": "{}", "server_label": "docs"},
        {"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True},
    ]
    await session.add_items(items)
    assert await session.get_items() == items
