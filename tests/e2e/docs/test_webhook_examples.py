"""Runs the commands and the endpoint of docs/webhooks.md, and compares its sample events with real ones."""

import asyncio
import json
import re
import shlex
import sys
from pathlib import Path

from tests.support.stack import find_free_port
from tests.support.waiting import TIMEOUT_SECONDS, is_port_open, wait_until
from tests.support.webhook_endpoint import WebhookEndpoint

MARKDOWN = (Path(__file__).parents[3] / "docs/webhooks.md").read_text()


def list_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", MARKDOWN, re.DOTALL | re.MULTILINE)


def get_shape(event):
    return event["type"], frozenset(event), frozenset(event["data"])


async def test_the_examples_work_as_documented(new_stack):
    stack = await new_stack(webhook_allowed_hosts="localhost,127.0.0.1")
    stack.start_worker()
    await stack.start_gateway()
    api, port = await stack.create_tenant_client(), find_free_port()

    async def run_documented_command(line, webhook_id=""):
        line = line.replace("9000", str(port)).replace("WEBHOOK", webhook_id)
        result = await stack.run_command(*shlex.split(line, comments=True)[1:], api=api)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    create_command, erase_command, *management_commands = "".join(list_blocks("sh")).splitlines()
    _, webhook_id, *_, secret = (await run_documented_command(create_command)).split()
    (code,) = list_blocks("python")
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", code.replace("9000", str(port))),
        env={"WEBHOOK_SECRET": secret},
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        await wait_until(lambda: is_port_open(port))
        await run_documented_command(erase_command)
        assert await asyncio.wait_for(process.stdout.readline(), TIMEOUT_SECONDS) == b"Delete the profile of chen\n"
    finally:
        process.kill()
        await process.wait()
    for command in management_commands:
        await run_documented_command(command, webhook_id)

    async with WebhookEndpoint() as endpoint:
        await endpoint.create_webhook(api)
        await api.request_json("POST", "/v1/users/chen/memories", {"text": "Has a cat"})
        await api.request_json("DELETE", "/v1/users/chen")
        await api.request_json("POST", "/v1/cleanups", {"idle_seconds": 0, "dry_run": False})
        expected_shapes = {get_shape(json.loads(block)) for block in list_blocks("json")}
        await wait_until(lambda: set(map(get_shape, endpoint.list_events())) == expected_shapes)
