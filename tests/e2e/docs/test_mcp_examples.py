"""Runs the Python examples of docs/mcp.md unmodified."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

from tests.support.api import build_path
from tests.support.provider import API_KEY, Reply, build_tool_call

MARKDOWN = (Path(__file__).parents[3] / "docs/mcp.md").read_text()
CLIENT_EXAMPLE, AGENTS_EXAMPLE = re.findall(r"^```python\n(.*?)^```", MARKDOWN, re.DOTALL | re.MULTILINE)
DOCUMENTED_OUTPUT = re.findall(r"^```json\n(.*?)^```", MARKDOWN, re.DOTALL | re.MULTILINE)[0]


async def run_example(code, api, **variables):
    environment = {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), "TURNKEEP_URL": api.url, "TURNKEEP_API_KEY": api.key}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", code, env=environment | variables, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output


async def test_client_example_prints_the_documented_result(api):
    (memory,) = json.loads(await run_example(CLIENT_EXAMPLE, api))["memories"]

    (documented_memory,) = json.loads(DOCUMENTED_OUTPUT)["memories"]
    assert memory == documented_memory | {"id": memory["id"], "stated_on": memory["stated_on"]}


async def test_agent_example_saves_a_memory(api, provider):
    provider.chat.enqueue(Reply(tool_calls=[build_tool_call("add_memory", text="Is allergic to peanuts")]))

    await run_example(
        AGENTS_EXAMPLE, api, OPENAI_BASE_URL=provider.url, OPENAI_API_KEY=API_KEY, OPENAI_AGENTS_DISABLE_TRACING="1"
    )

    assert await api.list_memory_texts(build_path("ada")) == ["Is allergic to peanuts"]
