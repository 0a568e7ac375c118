"""Runs every example of docs/clients.md unmodified."""

import asyncio
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.api import build_path, get_contents
from tests.support.provider import API_KEY

MARKDOWN = (Path(__file__).parents[3] / "docs/clients.md").read_text()
EXAMPLES = re.findall(r"^```(\w+)\n(.*?)^```", MARKDOWN, re.DOTALL | re.MULTILINE)
INTERPRETERS = {"python": [sys.executable, "-c"], "sh": ["sh", "-ec"]}


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=[language for language, _ in EXAMPLES])
async def test_example_runs(api, provider, language, code):
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "TURNKEEP_URL": api.url,
        "TURNKEEP_API_KEY": api.key,
        "OPENAI_BASE_URL": provider.url,
        "OPENAI_API_KEY": API_KEY,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
    }
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *INTERPRETERS[language], code, env=environment, stdout=pipe, stderr=pipe
    )
    stdout, stderr = await process.communicate()
    assert process.returncode == 0, stderr.decode()

    stored_contents = get_contents(await api.get_messages(build_path("ada", "first")))
    if "delete_user" in code:
        assert stored_contents == []
        assert stdout.split()[-1] == b"done"
    else:
        question, reply = stored_contents
        assert question == "Call me Ada."
        assert reply in stdout.decode()
