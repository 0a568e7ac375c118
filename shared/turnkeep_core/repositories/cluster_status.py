"""The state of the nodes of a Citus cluster."""

from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec

from turnkeep_core.postgres.database import Session
from turnkeep_core.postgres.distribution import DATABASE_SETTINGS
from turnkeep_core.repositories.clock import get_database_time

_NODE_STATE_SQL = """
SELECT json_build_object(
    'clock', clock_timestamp(),
    'is_durable', 'off' NOT IN (current_setting('fsync'), current_setting('synchronous_commit'))
)
"""

LIST_NODES_SQL = """
SELECT format('%s:%s', nodename, nodeport) AS address, hasmetadata AND metadatasynced AS has_metadata,
    shouldhaveshards AS should_have_shards, CASE WHEN success THEN result END AS state, (
        SELECT count(*) FROM pg_dist_placement JOIN pg_dist_shard USING (shardid)
        WHERE groupid = n.groupid AND logicalrelid = 'turnkeep.users'::regclass
    ) AS shard_count
FROM pg_dist_node n JOIN run_command_on_workers($1) USING (nodename, nodeport)
WHERE groupid <> 0 ORDER BY groupid
"""

LIST_CHANGED_SETTINGS_SQL = """
SELECT name FROM unnest($1::text[], $2::text[]) AS expected (name, value) WHERE current_setting(name) <> value
"""


class _NodeState(msgspec.Struct, frozen=True):
    clock: datetime
    is_durable: bool


class NodeStatus(NamedTuple):
    address: str
    shard_count: int
    should_have_shards: bool
    has_metadata: bool
    is_reachable: bool
    is_durable: bool = True
    clock_offset: timedelta = timedelta(0)  # a lower bound of the difference from the coordinator's clock


async def list_nodes(session: Session) -> list[NodeStatus]:
    """Return the nodes other than the coordinator."""
    started_at = await get_database_time(session)
    rows = await session.fetch(LIST_NODES_SQL, _NODE_STATE_SQL)
    finished_at = await get_database_time(session)
    nodes = []
    for row in rows:
        node = NodeStatus(
            row["address"], row["shard_count"], row["should_have_shards"], row["has_metadata"], bool(row["state"])
        )
        if node.is_reachable:
            state = msgspec.json.decode(row["state"], type=_NodeState)
            clock_offset = max(started_at - state.clock, state.clock - finished_at, timedelta(0))
            node = node._replace(is_durable=state.is_durable, clock_offset=clock_offset)
        nodes.append(node)
    return nodes


async def list_changed_settings(session: Session) -> list[str]:
    """Return the names in `DATABASE_SETTINGS` that have another value in this session."""
    rows = await session.fetch(LIST_CHANGED_SETTINGS_SQL, list(DATABASE_SETTINGS), list(DATABASE_SETTINGS.values()))
    return [row["name"] for row in rows]
