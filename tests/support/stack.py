"""A deployment for tests: gateway and worker processes, with a separate database."""

import asyncio
import itertools
import os
import secrets
import socket
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import asyncpg
import httpx2
from redis.asyncio import Redis

from tests.support.api import ApiClient
from tests.support.forking import ForkedProcess
from tests.support.timeouts import REAL_TIMEOUTS
from tests.support.waiting import TIMEOUT_SECONDS, wait_until
from turnkeep_cli.embedded.process import Process
from turnkeep_core.postgres.database import open_database
from turnkeep_core.repositories import api_keys, tenants
from turnkeep_core.repositories.upgrade import upgrade_database
from turnkeep_core.settings import Settings

TURNKEEP_COMMAND = [sys.executable, "-m", "turnkeep_cli"]

# Below the kernel's ephemeral ports, which outgoing connections use. Each test process has a separate range.
_FIRST_PORT = 10_000 + 1_000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12)
_PORTS = itertools.cycle(secrets.SystemRandom().sample(range(_FIRST_PORT, _FIRST_PORT + 1_000), 1_000))


def find_free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            return port


async def create_database(server_url):
    name = f"test_{secrets.token_hex(6)}"
    connection = await asyncpg.connect(server_url)
    await connection.execute(f"CREATE DATABASE {name}")
    await connection.close()
    return f"{server_url.rpartition('/')[0]}/{name}"


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str


class Stack:
    """No process runs until `start_gateway` or `start_worker` is called. All are killed when the stack closes."""

    def __init__(self, directory, environment, database, exit_stack, timeouts):
        self.directory, self.environment, self.database, self._exit_stack = directory, environment, database, exit_stack
        self._timeouts = timeouts
        self.settings = Settings(_env_file=None)
        self.url = None  # of the first gateway
        self.log = directory / "turnkeep.log"
        self.is_forking = True  # if False, each gateway and worker is a new interpreter, with its true memory use

    async def start_gateway(self, *arguments, port=None, limit_overrides=None, timeouts=None, **settings):
        """`limit_overrides` maps names in `turnkeep.limits` to values. `timeouts` replaces those of the stack."""
        port = port or find_free_port()
        overrides = {f"turnkeep.limits.{name}": value for name, value in (limit_overrides or {}).items()}
        overrides |= self._timeouts if timeouts is None else timeouts
        process = self._start_process(["gateway", "--port", str(port), *arguments], settings, overrides)
        process.url, process.port = f"http://127.0.0.1:{port}", port
        self.url = self.url or process.url

        async with httpx2.AsyncClient(verify=False) as client:

            async def is_ready():
                assert process.is_running, self.log.read_text()
                try:
                    return (await client.get(f"{process.url}/healthz")).is_success
                except httpx2.TransportError:
                    return False

            await wait_until(is_ready)
        return process

    def start_worker(self, **settings):
        return self._start_process(["worker"], settings, self._timeouts)

    async def create_key(self, tenant, role="admin"):
        secret = api_keys.generate_secret()
        await api_keys.register_key(self.database, tenant, secret, role, None)
        return secret

    async def create_tenant_client(self, url=None):
        """Create a tenant, and return a client with an admin key for it."""
        name = f"tenant-{secrets.token_hex(4)}"
        await tenants.create_tenant(self.database, name)
        tenant = await tenants.get_tenant_by_name(self.database, self.settings, name)
        return await self.create_client(await self.create_key(tenant), tenant, url)

    async def create_client(self, key, tenant=None, url=None):
        api = ApiClient(url or self.url, key, tenant)
        self._exit_stack.push_async_callback(api.aclose)
        return api

    async def connect_redis(self):
        client = Redis.from_url(self.environment["TURNKEEP_REDIS_URL"])
        self._exit_stack.push_async_callback(client.aclose)
        return client

    async def clear_cache(self):
        redis = await self.connect_redis()
        if cache_keys := await redis.keys("turnkeep:1:*"):
            await redis.delete(*cache_keys)

    async def run_command(self, *arguments, api=None, stdin=b"", **settings):
        """Run a `turnkeep` command in a subprocess, with the URL and key of `api` if given."""
        if api:
            settings = {"url": api.url, "api_key": api.key} | settings
        with TemporaryDirectory() as directory:
            stdin_path, stdout_path, stderr_path = (Path(directory, name) for name in ("stdin", "stdout", "stderr"))
            stdin_path.write_bytes(stdin)
            process = ForkedProcess(
                arguments,
                env=self.environment | _build_environment(settings),
                cwd=self.directory,
                stdin_path=stdin_path,
                stdout_path=stdout_path,
                stderr_path=stderr_path,
            )
            exit_code = await asyncio.to_thread(process.wait, TIMEOUT_SECONDS)
            return CommandResult(exit_code, stdout_path.read_bytes().decode(), stderr_path.read_bytes().decode())

    def _start_process(self, arguments, settings, overrides):
        options = {"env": self.environment | _build_environment(settings), "cwd": self.directory}
        with self.log.open("ab") as log:
            if self.is_forking:
                process = ForkedProcess(
                    arguments, stdout_path=self.log, stderr_path=self.log, overrides=overrides, **options
                )
            else:
                process = Process([*TURNKEEP_COMMAND, *arguments], log=log, **options)
        self._exit_stack.callback(process.kill)
        return process


@asynccontextmanager
async def open_stack(directory, database_url, redis_url, environment=None, *, timeouts=REAL_TIMEOUTS, **settings):
    """`settings` are lower-case setting names. Unless set, the memory model is `extractive`, with no embeddings.

    `timeouts` applies to forked gateways and workers.
    """
    base_environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("TURNKEEP_", "OPENAI_"))
    }
    defaults = {"database_url": database_url, "redis_url": redis_url, "memory_model": "extractive", "embeddings": "off"}
    variables = _build_environment(defaults) | (environment or {}) | _build_environment(settings)
    async with AsyncExitStack() as exit_stack:
        database = await exit_stack.enter_async_context(
            open_database(Settings(_env_file=None, database_url=database_url))
        )
        await upgrade_database(database)
        stack_environment = base_environment | {"XDG_STATE_HOME": str(directory)} | variables
        yield Stack(directory, stack_environment, database, exit_stack, timeouts)


def _build_environment(settings):
    return {f"TURNKEEP_{name.upper()}": str(value) for name, value in settings.items()}
