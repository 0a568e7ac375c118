"""One Redis server. Commands are sent in batches, and during an outage each one resolves to None at once."""

import asyncio
from collections.abc import Callable
from typing import Any

import hiredis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from turnkeep_core.common.batching import Batcher
from turnkeep_core.observability.logging import log
from turnkeep_core.redis.connection import REDIS_ERRORS, RedisCommand, describe_redis_error

COMMAND_TIMEOUT_SECONDS = 0.5
RECONNECT_INTERVAL_SECONDS = 1.0
_MAX_WRITE_DELAY_SECONDS = 0.002


class RedisNode:
    def __init__(self, connection: AbstractConnection, on_error: Callable[[Exception], None]) -> None:
        """`on_error` receives each error that `send_command` hides, and each failure to reconnect."""
        self._connection = connection
        self._on_error = on_error
        self._lock = asyncio.Lock()
        self._batcher = Batcher(self._execute_or_miss)
        self._reconnect_task: asyncio.Task[None] | None = None
        self.is_available = True
        self._deferred_writes: list[RedisCommand] = []
        self._flush_timer: asyncio.TimerHandle | None = None

    @property
    def host(self) -> str:
        return getattr(self._connection, "host", "localhost")  # a connection to a Unix socket has none

    def send_command(self, command: RedisCommand) -> asyncio.Future[Any]:
        """Resolve to the command's reply, or to None after any failure. Commands run in the order of these calls."""
        if not self.is_available:
            return create_miss()
        self._submit_deferred_writes()
        return self._batcher.submit(command)

    def defer_write(self, command: RedisCommand) -> None:
        """No caller waits for a write, so it shares the round trip of the next command, if one follows soon."""
        if self.is_available:
            self._deferred_writes.append(command)
            if self._flush_timer is None:
                self._flush_timer = asyncio.get_running_loop().call_later(_MAX_WRITE_DELAY_SECONDS, self._flush_writes)

    async def execute_batch(self, commands: list[RedisCommand], timeout: float) -> list[Any]:
        """Return each command's reply, or the `ResponseError` that rejected it. An outage raises `REDIS_ERRORS`."""
        # redis-py's pipeline is slower: it packs commands in Python, and probes a pooled connection first.
        # An interrupted connection closes itself, so a reply can never be attributed to the wrong batch.
        packed_commands = map(hiredis.pack_command, commands)  # type: ignore[arg-type]  # the stub allows only 1-tuples
        replies = []
        async with asyncio.timeout(timeout), self._lock:
            await self._connection.send_packed_command(b"".join(packed_commands))
            for _ in commands:
                try:
                    replies.append(await self._connection.read_response())
                except ResponseError as error:
                    replies.append(error)
        return replies

    async def disconnect(self) -> None:
        """The next batch opens a new connection."""
        async with self._lock:
            await self._connection.disconnect(nowait=True)

    async def close(self) -> None:
        self.is_available = False
        if self._reconnect_task:
            self._reconnect_task.cancel()
        await self.disconnect()

    def _flush_writes(self) -> None:
        self._flush_timer = None
        self._submit_deferred_writes()

    def _submit_deferred_writes(self) -> None:
        for command in self._deferred_writes:
            self._batcher.submit(command)
        self._deferred_writes.clear()

    async def _execute_or_miss(self, commands: list[RedisCommand]) -> list[Any]:
        try:
            if self.is_available:
                replies = await self.execute_batch(commands, COMMAND_TIMEOUT_SECONDS)
                return [self._on_error(reply) if isinstance(reply, Exception) else reply for reply in replies]
        except REDIS_ERRORS as error:
            if self.is_available:  # otherwise the node was closed during the batch
                log.warning("cache unavailable, reading PostgreSQL", cause=describe_redis_error(error))
                self.is_available = False
                self._reconnect_task = asyncio.create_task(self._reconnect())
        return [None] * len(commands)

    async def _reconnect(self) -> None:
        """Runs in the background, so that only the first request of an outage waits for the timeout."""
        while True:
            try:
                await self.disconnect()
                await self.execute_batch([("PING",)], COMMAND_TIMEOUT_SECONDS)
            except REDIS_ERRORS as error:
                self._on_error(error)
            except Exception:  # noqa: BLE001 - if this task ended, the node would stay unavailable
                log.exception("cache reconnection failed", retry_delay_seconds=RECONNECT_INTERVAL_SECONDS)
            else:
                log.info("cache reconnected")
                self.is_available = True
                return
            await asyncio.sleep(RECONNECT_INTERVAL_SECONDS)


def create_miss() -> asyncio.Future[Any]:
    miss: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    miss.set_result(None)
    return miss
