"""Fuzzing with valid and invalid requests that Schemathesis generates from the OpenAPI document."""

import asyncio
import subprocess
import sys

_CONFIG_TEMPLATE = """
seed = 1
headers = {{ Authorization = "Bearer {key}" }}
generation = {{ mode = "all", max-examples = 10 }}

# A generated rate limit would turn every later request into a 429, so /v1/settings uses another tenant.
[[operations]]
include-path = "/v1/settings"
headers = {{ Authorization = "Bearer {other_key}" }}
"""


async def test_generated_requests_cause_no_server_error(stack, api, tmp_path):
    other_tenant_api, initial_settings = (
        await stack.create_tenant_client(),
        await api.request_json("GET", "/v1/settings"),
    )
    (tmp_path / "schemathesis.toml").write_text(_CONFIG_TEMPLATE.format(key=api.key, other_key=other_tenant_api.key))

    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{api.url}/openapi.json", "--no-color"]
    command += ["--checks", "not_a_server_error", "--phases", "examples,fuzzing"]
    command += ["--exclude-operation-id", "create_webhook"]  # the worker would send requests to generated URLs
    result = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    assert await api.list_all("/v1/erasures"), "no generated erasure request passed authentication and validation"
    assert await api.request_json("GET", "/v1/settings") == initial_settings
