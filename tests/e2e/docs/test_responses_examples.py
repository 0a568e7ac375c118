"""Runs the Python examples of docs/responses.md unmodified."""

import asyncio
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.api import build_path, get_contents
from tests.support.provider import DEFAULT_REPLY

MARKDOWN = (Path(__file__).parents[3] / "docs/responses.md").read_text()
EXAMPLES = re.findall(r"^```python\n(.*?)^```", MARKDOWN, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("code", EXAMPLES, ids=["openai", "agents", "langchain"])
async def test_example_continues_its_conversation(api, provider, code):
    environment = {
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "TURNKEEP_URL": api.url,
        "TURNKEEP_API_KEY": api.key,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, env=environment)
    assert await process.wait() == 0

    expected_contents = ["Call me Ada.", DEFAULT_REPLY, "Who am I?", DEFAULT_REPLY]
    assert get_contents(await api.get_messages(build_path("ada", "first"))) == expected_contents
    assert DEFAULT_REPLY in provider.chat.calls[-1].text
    assert all("input" in call.body for call in provider.chat.calls)
