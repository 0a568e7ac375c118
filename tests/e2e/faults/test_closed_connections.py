"""uvloop raises RuntimeError for a write to a socket that closed before the client library was notified."""

import asyncio

import pytest
import uvloop

from turnkeep.errors import Unavailable
from turnkeep_core.postgres.database import open_database
from turnkeep_core.redis.cache import open_cache
from turnkeep_core.settings import Settings


async def test_cache_treats_write_to_closed_socket_as_miss(valkey):
    async def ping_before_and_after_close():
        async with open_cache(Settings(_env_file=None, redis_url=valkey.url)) as cache:
            assert await cache.send_command(b"", ("PING",)) == b"PONG"
            writer = cache._router.get_node(b"")._connection._writer
            writer.transport.abort()
            await writer.wait_closed()
            assert await cache.send_command(b"", ("PING",)) is None

    await asyncio.to_thread(uvloop.run, ping_before_and_after_close())


async def test_database_converts_runtime_error_only_if_connection_is_closed(postgres):
    async def raise_runtime_error(database, *, close_connection):
        async with database.acquire_connection() as connection:
            if close_connection:
                connection.terminate()
            raise RuntimeError

    async with open_database(Settings(_env_file=None, database_url=postgres.url)) as database:
        with pytest.raises(Unavailable):
            await raise_runtime_error(database, close_connection=True)
        with pytest.raises(RuntimeError):
            await raise_runtime_error(database, close_connection=False)
