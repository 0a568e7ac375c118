"""Runs the TypeScript client's own tests, and its README's examples in a project outside the checkout."""

import json
import re

import pytest

from tests.clients.toolchain import CLIENTS_DIRECTORY, list_code_blocks, run_program
from tests.support.api import build_path
from tests.support.provider import extract_text

CLIENT_DIRECTORY = CLIENTS_DIRECTORY / "typescript"
EXAMPLES = list_code_blocks(CLIENT_DIRECTORY, "ts")
DEPENDENCY_DIRECTORY = CLIENTS_DIRECTORY.parent / "node_modules"


async def test_client_suite_passes(environment):
    output = await run_program("npm", "test", cwd=CLIENT_DIRECTORY, environment=environment)
    assert re.search(r"\bpass [1-9]", output), output


@pytest.fixture(scope="module")
async def project_directory(tmp_path_factory):
    """A project with the README's examples, the packed client, and links to the other packages that they import."""
    directory = tmp_path_factory.mktemp("typescript_project")
    await run_program("npm", "pack", "--pack-destination", directory, cwd=CLIENT_DIRECTORY)
    [tarball] = directory.glob("*.tgz")
    (directory / "package.json").write_text(json.dumps({"private": True, "type": "module"}))
    await run_program("npm", "install", "--offline", tarball, cwd=directory)
    for name in ("ai", "@ai-sdk", "@types", "openai"):
        (directory / "node_modules" / name).symlink_to(DEPENDENCY_DIRECTORY / name)
    for heading, code in EXAMPLES.items():
        (directory / f"{heading}.ts").write_text(code)
    return directory


async def test_examples_pass_the_strict_type_check(project_directory):
    options = ["--strict", "--noEmit", "--skipLibCheck", "--module", "nodenext", "--types", "node"]
    files = [f"{heading}.ts" for heading in EXAMPLES]
    await run_program(CLIENT_DIRECTORY / "node_modules/.bin/tsc", *options, *files, cwd=project_directory)


@pytest.mark.parametrize("heading", EXAMPLES)
async def test_example_runs(project_directory, environment, api, heading):
    output = await run_program("node", f"{heading}.ts", cwd=project_directory, environment=environment)

    question, reply = map(extract_text, await api.get_messages(build_path("ada", "first")))
    assert question == "Call me Ada."
    assert reply in output
