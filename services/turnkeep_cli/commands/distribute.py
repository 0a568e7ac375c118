"""`turnkeep distribute`: spreads the database over a Citus cluster."""

from typing import Annotated

import typer

from turnkeep_cli.connection import run_with_database
from turnkeep_core.postgres import migrator
from turnkeep_core.postgres.distribution import DEFAULT_SHARD_COUNT

_MAX_SHARD_COUNT = 1024


def distribute_database(
    shards: Annotated[
        int,
        typer.Option(min=1, max=_MAX_SHARD_COUNT, help="The number of shards, and so the most nodes that hold data."),
    ] = DEFAULT_SHARD_COUNT,
) -> None:
    """Distribute the database by user over a Citus cluster. Stop the gateways and workers first."""
    has_changed = run_with_database(lambda database, _: migrator.distribute_database(database, shards))
    print(f"Distributed the database into {shards} shards." if has_changed else "The database is already distributed.")
