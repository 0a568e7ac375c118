"""Distributed test databases, on the Citus cluster whose coordinator is at `TURNKEEP_TEST_CITUS_URL`.

The URL's database lists the cluster's nodes. The role must be able to create databases and extensions on each node.
"""

import asyncio
import inspect
import os
import secrets
from contextlib import asynccontextmanager
from hashlib import sha256

import asyncpg
from yarl import URL

from turnkeep_core.postgres import distribution, migrator
from turnkeep_core.postgres.database import open_database
from turnkeep_core.settings import Settings

COORDINATOR_URL = os.environ.get("TURNKEEP_TEST_CITUS_URL")
SHARD_COUNT = 4


@asynccontextmanager
async def connect(url):
    connection = await asyncpg.connect(str(url))
    try:
        yield connection
    finally:
        await connection.close()


async def list_server_urls(coordinator_url):
    """Return the URL of the same database on each server, starting with the coordinator."""
    async with connect(coordinator_url) as connection:
        nodes = await connection.fetch("SELECT nodename, nodeport FROM pg_dist_node ORDER BY groupid")
    return [URL(str(coordinator_url)).with_host(host).with_port(port) for host, port in nodes]


async def execute_on_servers(urls, statement):
    async def execute(url):
        async with connect(url) as connection:
            await connection.execute(statement)

    await asyncio.gather(*map(execute, urls))


async def create_cluster_database(server_urls, name):
    """Create an empty database on each server, register the nodes in it, and return its URL on the coordinator."""
    await execute_on_servers(server_urls, f"CREATE DATABASE {name}")
    coordinator_url, *node_urls = urls = [url.with_path(name) for url in server_urls]
    await execute_on_servers(urls, "CREATE EXTENSION citus")
    async with connect(coordinator_url) as connection:
        await connection.execute(
            "SELECT citus_set_coordinator_host($1, $2)", coordinator_url.host, coordinator_url.port
        )
        for url in node_urls:
            await connection.execute("SELECT citus_add_node($1, $2)", url.host, url.port)
    return str(coordinator_url)


async def drop_cluster_database(server_urls, name):
    for urls in (server_urls[:1], server_urls[1:]):  # the coordinator is connected to the nodes
        await execute_on_servers(urls, f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


@asynccontextmanager
async def open_distributed_database():
    """Yield the URL of a new, distributed database. It is a copy of a template, because distributing takes seconds."""
    server_urls, name = await list_server_urls(COORDINATOR_URL), f"test_{secrets.token_hex(6)}"
    await execute_on_servers(server_urls, f"CREATE DATABASE {name} TEMPLATE {await _prepare_template(server_urls)}")
    try:
        async with connect(url := server_urls[0].with_path(name)) as connection, connection.transaction():
            await distribution.apply_settings(connection)
        yield str(url)
    finally:
        await drop_cluster_database(server_urls, name)


@asynccontextmanager
async def open_undistributed_database():
    """Yield the URL of a new, empty database in which the cluster's nodes are registered."""
    server_urls, name = await list_server_urls(COORDINATOR_URL), f"test_{secrets.token_hex(6)}"
    try:
        yield await create_cluster_database(server_urls, name)
    finally:
        await drop_cluster_database(server_urls, name)


@asynccontextmanager
async def disconnect_node(node_url):
    """Close all connections to the database of `node_url` on that server, and refuse new ones."""
    server_url, name = node_url.with_path(URL(COORDINATOR_URL).path), node_url.name
    await _block_connections([server_url], name)
    try:
        yield
    finally:
        await execute_on_servers([server_url], f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


async def _block_connections(server_urls, name):
    await execute_on_servers(server_urls, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    await execute_on_servers(
        server_urls, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
    )


async def _prepare_template(server_urls):
    """Return the name of the template for the current SQL. It is kept for later test runs."""
    sources = [migration.sql for migration in migrator.load_migrations()] + [inspect.getsource(distribution)]
    name = f"turnkeep_template_{sha256(''.join(sources).encode()).hexdigest()[:12]}"
    async with connect(server_urls[0]) as connection:
        await connection.execute("SELECT pg_advisory_lock(hashtext($1))", name)
        if await connection.fetchval("SELECT NOT datallowconn FROM pg_database WHERE datname = $1", name):
            return name
        await drop_cluster_database(server_urls, name)
        database_url = await create_cluster_database(server_urls, name)
        async with open_database(Settings(_env_file=None, database_url=database_url)) as database:
            await migrator.apply_migrations(database)
            await migrator.distribute_database(database, SHARD_COUNT)
        # A database can be copied only while nothing is connected to it, including Citus's maintenance daemon.
        await _block_connections(server_urls, name)
    return name
