"""Checks a Citus cluster."""

from collections.abc import Iterator
from datetime import timedelta

from turnkeep.models import Finding
from turnkeep_core.common.formatting import format_count
from turnkeep_core.postgres.database import Database
from turnkeep_core.postgres.distribution import get_citus_version
from turnkeep_core.repositories import cluster_status
from turnkeep_core.repositories.cluster_status import NodeStatus

NODE_DOWN_CODE = "node_down"

_MAX_CLOCK_OFFSET = timedelta(milliseconds=100)


async def check_cluster(database: Database) -> list[Finding]:
    """Stock PostgreSQL has no findings."""
    if (version := await get_citus_version(database)) is None:
        return []
    if not database.is_distributed:
        text = f"Citus {version} is installed, but all data is on the coordinator."
        return [Finding("note", "undistributed", text, "Run `turnkeep distribute`.")]
    nodes = await cluster_status.list_nodes(database)
    findings = [finding for node in nodes for finding in check_node(node)]
    if setting_names := await cluster_status.list_changed_settings(database):
        text = f"These settings lack the values that Turnkeep needs: {', '.join(setting_names)}."
        fix = "Run `turnkeep distribute` again, and remove any override from the role and the database URL."
        findings.append(Finding("failure", "cluster_settings", text, fix))
    text = f"Citus {version} has {format_count(len(nodes), 'node')} besides the coordinator, and all are reachable."
    return findings or [Finding("ok", "cluster", text)]


def check_node(node: NodeStatus) -> Iterator[Finding]:
    if not node.is_reachable:
        text = (
            f"Node {node.address} is unreachable. The users of its {format_count(node.shard_count, 'shard')} get 503."
        )
        yield Finding("failure", NODE_DOWN_CODE, text, "Start the node, or run citus_update_node with its standby.")
    if not node.has_metadata:
        text = f"Node {node.address} lacks current metadata, so it cannot run Turnkeep's functions."
        yield Finding("failure", "node_unsynced", text, "Run SELECT start_metadata_sync_to_all_nodes().")
    if not node.is_durable:
        text = f"Node {node.address} runs with fsync or synchronous_commit off, so a crash can lose acknowledged turns."
        yield Finding("failure", "not_durable", text, "Set both to on for that node.")
    if node.clock_offset > _MAX_CLOCK_OFFSET:
        seconds = node.clock_offset.total_seconds()
        text = f"The clock of node {node.address} differs from the coordinator's by at least {seconds:.1f} s."
        yield Finding("warning", "node_clock", text, "Synchronize the clocks of all servers with NTP.")
    if node.should_have_shards and not node.shard_count:
        yield Finding(
            "warning", "node_empty", f"Node {node.address} has no shards.", "Run SELECT citus_rebalance_start()."
        )
