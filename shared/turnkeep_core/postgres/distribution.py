"""Distributes the schema over a Citus cluster. The rules depend only on names, so they also cover later migrations.

- `users`, and each table with a `user_id` column, is distributed by the user's id. One user's rows share a node.
- `REFERENCE_TABLES` are copied to every node. The other tables stay on the coordinator.
- A function with a parameter in `ROUTING_PARAMETERS` runs on the node of that user, unless a transaction calls it.
"""

from turnkeep.errors import Misconfigured
from turnkeep_core.postgres.database import Session

DEFAULT_SHARD_COUNT = 32
REFERENCE_TABLES = ("tenants", "webhooks")
ROUTING_PARAMETERS = ("p_user_id", "p_routing_id")

# The settings of every session on the coordinator.
DATABASE_SETTINGS = {
    # The nodes must apply the lock timeout and the planner settings of a transaction.
    "citus.propagate_set_commands": "local",
    # A session opens one connection to each node. With more, a transaction could wait for its own locks.
    "citus.multi_shard_modify_mode": "sequential",
    # An unreachable node is reported before the query times out, which would look like an outage of the coordinator.
    "citus.node_connection_timeout": "2s",
}

_MIN_CITUS_VERSION = 14

_GET_CITUS_VERSION_SQL = "SELECT extversion FROM pg_extension WHERE extname = 'citus'"
_HAS_COORDINATOR_SQL = "SELECT citus_is_coordinator() AND EXISTS (SELECT 1 FROM pg_dist_node WHERE groupid = 0)"

_COUNT_OTHER_CLIENTS_SQL = """
SELECT count(*) FROM pg_stat_activity
WHERE datname = current_database() AND application_name = 'turnkeep' AND pid <> pg_backend_pid()
"""

# Tables are listed in order of creation, so a foreign key's target precedes its source. `users` is first in any case.
_LIST_UNDISTRIBUTED_TABLES_SQL = """
SELECT c.oid::regclass::text AS name, a.attname AS distribution_column
FROM pg_class c LEFT JOIN pg_attribute a
    ON a.attrelid = c.oid AND a.attname = CASE c.relname WHEN 'users' THEN 'id' ELSE 'user_id' END
WHERE c.relnamespace = 'turnkeep'::regnamespace AND c.relkind = 'r' AND NOT relation_is_a_known_shard(c.oid)
    AND (a.attname IS NOT NULL OR c.relname = ANY ($1))
    AND c.oid NOT IN (SELECT logicalrelid FROM pg_dist_partition WHERE partmethod = 'h' OR repmodel = 't')
ORDER BY a.attname NULLS FIRST, EXISTS (SELECT 1 FROM pg_constraint WHERE confrelid = c.oid) DESC, c.oid
"""

_CREATE_REFERENCE_TABLE_SQL = "SELECT create_reference_table($1::text::regclass)"
_DISTRIBUTE_USERS_SQL = "SELECT create_distributed_table('turnkeep.users', 'id', shard_count => $1)"
_DISTRIBUTE_TABLE_SQL = "SELECT create_distributed_table($1::text::regclass, $2, colocate_with => 'turnkeep.users')"
_TRUNCATE_LOCAL_COPY_SQL = "SELECT truncate_local_data_after_distributing_table($1::text::regclass)"

_LIST_FUNCTIONS_SQL = """
SELECT oid::regprocedure::text AS signature,
    'plan_cache_mode=force_generic_plan' = ANY (proconfig) AS has_generic_plans,
    (SELECT min(name) FROM unnest(proargnames) name WHERE name = ANY ($1)) AS routing_parameter
FROM pg_proc WHERE pronamespace = 'turnkeep'::regnamespace
"""

_DISTRIBUTE_FUNCTION_SQL = """
SELECT create_distributed_function($1::text::regprocedure, $2, colocate_with => 'turnkeep.users')
"""


async def get_citus_version(session: Session) -> str | None:
    """Return None if the database lacks the extension."""
    version: str | None = await session.fetchval(_GET_CITUS_VERSION_SQL)
    return version


async def check_coordinator(session: Session) -> None:
    """Raise `Misconfigured` unless the database can be distributed now."""
    version = await get_citus_version(session)
    if version is None:
        raise Misconfigured(
            "TURNKEEP_DATABASE_URL: the database lacks the extension citus. Set up the cluster as docs/citus.md shows."
        )
    if int(version.partition(".")[0]) < _MIN_CITUS_VERSION:
        raise Misconfigured(
            f"TURNKEEP_DATABASE_URL: Turnkeep needs Citus {_MIN_CITUS_VERSION} or later, not {version}."
        )
    if not await session.fetchval(_HAS_COORDINATOR_SQL):
        raise Misconfigured(
            "TURNKEEP_DATABASE_URL: the server is not a registered Citus coordinator. On the coordinator, run "
            "SELECT citus_set_coordinator_host('HOST', PORT)."
        )
    if connection_count := await session.fetchval(_COUNT_OTHER_CLIENTS_SQL):
        raise Misconfigured(
            f"Other Turnkeep processes have {connection_count} connections to the database. Stop all gateways and "
            "workers first, because they detect a distributed database only when they start."
        )


async def apply_settings(session: Session) -> None:
    """Apply `DATABASE_SETTINGS` to this transaction and to all later sessions."""
    database_name = await session.fetchval("SELECT quote_ident(current_database())")
    for name, value in DATABASE_SETTINGS.items():
        await session.execute(f"SET LOCAL {name} = '{value}'")
    for name, value in DATABASE_SETTINGS.items():
        await session.execute(f"ALTER DATABASE {database_name} SET {name} = '{value}'")


async def distribute_tables(session: Session, shard_count: int = DEFAULT_SHARD_COUNT) -> None:
    """Move the rows of each table that is not distributed yet. `shard_count` applies only if `users` is among them."""
    tables = await session.fetch(_LIST_UNDISTRIBUTED_TABLES_SQL, REFERENCE_TABLES)
    for name, distribution_column in tables:
        if distribution_column is None:
            await session.execute(_CREATE_REFERENCE_TABLE_SQL, name)
        elif distribution_column == "id":
            await session.execute(_DISTRIBUTE_USERS_SQL, shard_count)
        else:
            await session.execute(_DISTRIBUTE_TABLE_SQL, name, distribution_column)
    # Citus leaves the original rows on the coordinator, where no erasure would reach them.
    for name, _ in tables:
        await session.execute(_TRUNCATE_LOCAL_COPY_SQL, name)


async def distribute_functions(session: Session) -> None:
    for signature, has_generic_plans, routing_parameter in await session.fetch(_LIST_FUNCTIONS_SQL, ROUTING_PARAMETERS):
        if has_generic_plans:  # Citus needs the parameters' values to choose the shard of a join
            await session.execute(f"ALTER FUNCTION {signature} RESET plan_cache_mode")
        if routing_parameter:
            await session.execute(_DISTRIBUTE_FUNCTION_SQL, signature, routing_parameter)
