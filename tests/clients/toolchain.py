"""Runs the programs of a client's toolchain, and reads the examples in its README."""

import asyncio
import re
import subprocess
from pathlib import Path

from tests.support.processes import build_clean_environment

CLIENTS_DIRECTORY = Path(__file__).parents[2] / "clients"


async def run_program(*command, cwd, environment=None):
    """Return the standard output. The event loop stays free, because it serves the scripted model."""
    variables = build_clean_environment() | (environment or {})
    result = await asyncio.to_thread(subprocess.run, command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def list_code_blocks(client_directory, language):
    """Return the README's code blocks in `language`, keyed by the heading of their section."""
    blocks = {}
    for section in re.split(r"^#{2,} ", (client_directory / "README.md").read_text(), flags=re.MULTILINE):
        if section_blocks := re.findall(rf"^```{language}\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
            (blocks[section.partition("\n")[0]],) = section_blocks
    return blocks
