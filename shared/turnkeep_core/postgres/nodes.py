"""Groups work by the Citus node that stores its users. Stock PostgreSQL is a single node, which needs no lookup.

A function that serves a batch runs on the node of its `p_routing_id`. If all of the batch's users are stored there, it
needs no two-phase commit, and no other node's outage affects it. A stale location is slower, but never incorrect.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from typing import Any, Protocol

from turnkeep.errors import Unavailable
from turnkeep_core.common.batching import Batcher
from turnkeep_core.postgres.batching import RunBatch, create_query_batcher
from turnkeep_core.postgres.database import Row, Session

_LOCATION_TTL_SECONDS = 10

_SELECT_NODE_ID = """
SELECT groupid FROM pg_dist_placement WHERE shardid = get_shard_id_for_distribution_column('turnkeep.users', user_id)
"""

LOCATE_USERS_SQL = f"SELECT ARRAY(SELECT ({_SELECT_NODE_ID}) FROM unnest($1::bytea[]) user_id)"

# For each node that has shards, the first of the candidate ids that hashes to one of them.
LIST_ROUTING_IDS_SQL = f"""
SELECT user_id FROM (
    SELECT DISTINCT groupid FROM pg_dist_placement JOIN pg_dist_shard USING (shardid)
    WHERE logicalrelid = 'turnkeep.users'::regclass
) node, LATERAL (
    SELECT user_id FROM (SELECT int4send(generate_series(1, 1000000)) AS user_id) candidates
    WHERE ({_SELECT_NODE_ID}) = node.groupid LIMIT 1
) first_match
"""


class UserBatcher[Item, Result](Protocol):
    def submit(self, item: Item) -> Awaitable[Result]: ...


def create_user_batcher[Item, Result](
    session: Session,
    operation: str,
    run_batch: RunBatch[Item, Result],
    get_user_id: Callable[[Item], bytes],
    **options: Any,
) -> UserBatcher[Item, Result]:
    """Like `create_query_batcher`, but each batch has the users of one node."""
    if not session.is_distributed:
        return create_query_batcher(operation, run_batch, **options)
    return _NodeBatcher(session, lambda: create_query_batcher(operation, run_batch, **options), get_user_id)


async def run_on_each_node[Item](
    session: Session,
    run_group: Callable[[list[Item]], Awaitable[None]],
    items: Collection[Item],
    get_user_id: Callable[[Item], bytes],
) -> None:
    """Call `run_group` with the `items` of each node, in their order. An unavailable node is skipped."""
    if not items:
        return
    if not session.is_distributed:
        await run_group(list(items))
        return
    groups: defaultdict[int, list[Item]] = defaultdict(list)
    for item, node_id in zip(items, await _locate_users(session, list(map(get_user_id, items))), strict=True):
        groups[node_id].append(item)
    await _gather_available(map(run_group, groups.values()))


async def fetch_from_each_node(session: Session, query: str, *arguments: Any) -> list[Row]:
    """Run `query` once for each node, with a `p_routing_id` before `arguments`. An unavailable node is skipped."""
    if not session.is_distributed:
        return await session.fetch(query, b"", *arguments)
    routing_ids = [row["user_id"] for row in await session.fetch(LIST_ROUTING_IDS_SQL)]
    results = await _gather_available(session.fetch(query, routing_id, *arguments) for routing_id in routing_ids)
    return [row for rows in results for row in rows]


async def _gather_available[Result](calls: Iterable[Awaitable[Result]]) -> list[Result]:
    """Return the results of the `calls` that reached their node. Raises `Unavailable` if none did."""
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    results = [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]
    for outcome in outcomes:
        if isinstance(outcome, BaseException) and not (results and isinstance(outcome, Unavailable)):
            raise outcome
    return results


async def _locate_users(session: Session, user_ids: list[bytes]) -> list[int]:
    node_ids: list[int] = await session.fetchval(LOCATE_USERS_SQL, user_ids)
    return node_ids


class _NodeBatcher[Item, Result]:
    """Has one `Batcher` for each node, so a slow node delays only its own users."""

    def __init__(
        self,
        session: Session,
        create_batcher: Callable[[], Batcher[Item, Result]],
        get_user_id: Callable[[Item], bytes],
    ) -> None:
        self._get_user_id = get_user_id
        self._batchers: defaultdict[int, Batcher[Item, Result]] = defaultdict(create_batcher)
        self._location_batcher: Batcher[bytes, int] = create_query_batcher(
            "locate_users", partial(_locate_users, session)
        )
        self._node_ids: dict[bytes, int] = {}  # by user id
        self._expires_at = 0.0

    async def submit(self, item: Item) -> Result:
        if (now := time.monotonic()) > self._expires_at:  # this bounds the size, and follows a rebalance
            self._node_ids, self._expires_at = {}, now + _LOCATION_TTL_SECONDS
        user_id = self._get_user_id(item)
        if (node_id := self._node_ids.get(user_id)) is None:
            node_id = self._node_ids[user_id] = await self._location_batcher.submit(user_id)
        return await self._batchers[node_id].submit(item)
