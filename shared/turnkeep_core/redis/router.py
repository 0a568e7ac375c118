"""Maps each key to its Redis node: the server in the URL, or the owner of the key's slot in a cluster.

redis-py's cluster pipeline fails as a whole when one node is down. Here each node has its own connection and batches,
so an outage affects only that node's keys.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from redis.asyncio import ConnectionPool
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import ResponseError

from turnkeep_core.redis.connection import REDIS_ERRORS, RedisCommand, build_redis_options
from turnkeep_core.redis.node import COMMAND_TIMEOUT_SECONDS, RECONNECT_INTERVAL_SECONDS, RedisNode
from turnkeep_core.settings import Settings

_DELETE_TIMEOUT_SECONDS = 3


class RedisRouter:
    """The server in the URL is assumed to own every key until it redirects a command."""

    def __init__(self, url: str, settings: Settings) -> None:
        self._pool = ConnectionPool.from_url(url, **build_redis_options(url, settings, timeout=COMMAND_TIMEOUT_SECONDS))
        self._seed_node = self._create_node()
        self._nodes_by_address: dict[tuple[str, int], RedisNode] = {}
        self._nodes_by_slot: list[RedisNode] = []
        self._refresh_task: asyncio.Task[None] | None = None

    def get_node(self, key: bytes) -> RedisNode:
        return self._nodes_by_slot[key_slot(key)] if self._nodes_by_slot else self._seed_node

    async def delete_keys(self, keys: Collection[bytes]) -> None:
        """Raise one of `REDIS_ERRORS` unless every key was deleted by the node that owns it."""
        try:
            await self._unlink_keys(keys)
        except REDIS_ERRORS as error:
            if not self._may_have_stale_slots(error):
                raise
            await self._load_slots()
            await self._unlink_keys(keys)

    async def close(self) -> None:
        if self._refresh_task:
            self._refresh_task.cancel()
        for node in (self._seed_node, *self._nodes_by_address.values()):
            await node.close()

    async def _unlink_keys(self, keys: Collection[bytes]) -> None:
        commands_by_node: defaultdict[RedisNode, list[RedisCommand]] = defaultdict(list)
        for key in keys:
            commands_by_node[self.get_node(key)].append(("UNLINK", key))
        for node, commands in commands_by_node.items():
            replies = await node.execute_batch(commands, _DELETE_TIMEOUT_SECONDS)
            if error := next((reply for reply in replies if isinstance(reply, Exception)), None):
                await node.disconnect()  # after a failover, the same host name may lead to the new primary
                raise error

    def _may_have_stale_slots(self, error: BaseException) -> bool:
        if isinstance(error, ResponseError):
            return str(error).startswith(("MOVED ", "CLUSTERDOWN "))
        return bool(self._nodes_by_slot)  # a replica may have replaced the node

    def _handle_error(self, error: Exception) -> None:
        if self._may_have_stale_slots(error) and (self._refresh_task is None or self._refresh_task.done()):
            self._refresh_task = asyncio.create_task(self._refresh_slots())

    async def _refresh_slots(self) -> None:
        await self._load_slots()
        await asyncio.sleep(RECONNECT_INTERVAL_SECONDS)  # limits the rate of refreshes

    async def _load_slots(self) -> None:
        """Use the slot map of the first node that returns one. A node that is down is asked last."""
        for node in sorted((self._seed_node, *self._nodes_by_address.values()), key=lambda node: not node.is_available):
            with suppress(*REDIS_ERRORS):
                (slot_ranges,) = await node.execute_batch([("CLUSTER", "SLOTS")], COMMAND_TIMEOUT_SECONDS)
                if not isinstance(slot_ranges, ResponseError):
                    await self._assign_slots(slot_ranges, default_host=node.host)
                    return

    async def _assign_slots(self, slot_ranges: list[Any], default_host: str) -> None:
        """A primary without a host is reached at `default_host`, which is the host that sent `slot_ranges`."""
        old_nodes, self._nodes_by_address = self._nodes_by_address, {}
        self._nodes_by_slot = [self._seed_node] * REDIS_CLUSTER_HASH_SLOTS
        for first_slot, last_slot, (host, port, *_), *_ in slot_ranges:
            address = (host.decode() if host else default_host, port)
            if (node := self._nodes_by_address.get(address)) is None:
                node = old_nodes.pop(address, None) or self._create_node(host=address[0], port=port)
                self._nodes_by_address[address] = node
            self._nodes_by_slot[first_slot : last_slot + 1] = [node] * (last_slot + 1 - first_slot)
        for node in old_nodes.values():
            await node.close()

    def _create_node(self, **address: Any) -> RedisNode:
        """The connection opens its socket on first use."""
        return RedisNode(self._pool.connection_class(**self._pool.connection_kwargs | address), self._handle_error)
