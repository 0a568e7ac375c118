import json

import pytest

from tests.support.api import USER_PATH
from tests.support.commands import run_in_process
from tests.support.tenants import open_tenant_client


@pytest.fixture
def run_cli(stack, api):
    """Run a `turnkeep` command in this process, with the key of `api` by default."""
    return lambda *arguments, api=api: run_in_process(stack, *map(str, arguments), api=api)


@pytest.fixture
def write_lines(tmp_path):
    """Write one line for each record and return the file's path. Records that are not strings are encoded as JSON."""

    def write_file(*records, name="history.jsonl"):
        lines = (record if isinstance(record, str) else json.dumps(record, ensure_ascii=False) for record in records)
        path = tmp_path / name
        path.write_bytes("".join(line + "\n" for line in lines).encode())
        return path

    return write_file


@pytest.fixture
def import_file(run_cli):
    """Return the import's JSON report."""

    async def run_import(path, *options, **run_options):
        result = await run_cli("import", path, "--json", *options, **run_options)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run_import


@pytest.fixture
def export_user(write_lines):
    """With `is_dated=False`, the first line has no time, as in the exports of earlier releases."""

    async def write_export(api, *, is_dated=True):
        start_line, *lines = (await api.get(f"{USER_PATH}/export")).text.splitlines()
        return write_lines(start_line if is_dated else {"type": "export", "version": 1}, *lines)

    return write_export


@pytest.fixture
async def other_api(stack, provider):
    """The client of a second, empty tenant."""
    async with open_tenant_client(stack, provider) as api:
        yield api
