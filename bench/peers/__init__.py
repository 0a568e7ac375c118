"""Runs each peer library inside a small FastAPI application."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from bench.harness import Servers, wait_for_port
from bench.load import Target
from bench.peers.environments import PEERS_DIRECTORY, ensure_venv
from tests.support.stack import create_database, find_free_port
from turnkeep_cli.embedded.process import Process

PEER_LABELS = {
    "redis_session": "Agents SDK RedisSession",
    "langchain_postgres": "langchain-postgres",
    "langgraph_saver": "LangGraph Postgres saver",
}


@asynccontextmanager
async def open_peer(servers: Servers, name: str) -> AsyncIterator[Target]:
    store_url = servers.redis_url if name == "redis_session" else await create_database(servers.database_url)
    port = find_free_port()
    command = [ensure_venv("peers") / "python", "-m", "uvicorn", "peer_app:app", "--port", str(port)]
    command += ["--no-access-log", "--log-level=warning"]
    with Process(command, cwd=PEERS_DIRECTORY, env=os.environ | {"PEER": name, "STORE_URL": store_url}) as process:
        await wait_for_port(port)
        yield Target(f"http://127.0.0.1:{port}", "unused", process.pid)
