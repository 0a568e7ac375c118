"""The commands of a production deployment: `gateway`, `worker` and `migrate`."""

from typing import Annotated

import typer
import uvloop

from turnkeep_core.observability.logging import configure_logging
from turnkeep_core.settings import Settings, load_settings


def serve_gateway(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8420,
    processes: Annotated[int, typer.Option(min=1, help="The number of gateway processes. Use one per CPU core.")] = 1,
) -> None:
    """Serve the HTTP API and the chat proxy."""
    from turnkeep_gateway.server import run_gateway

    run_gateway(_prepare_service(), host, port, processes)


def serve_worker() -> None:
    """Run background jobs: summaries, fact extraction, indexing, sweeps and erasures."""
    from turnkeep_core.observability import tracing
    from turnkeep_workers.worker import run_worker

    settings = _prepare_service()
    tracing.start_tracing("turnkeep-worker")
    try:
        uvloop.run(run_worker(settings))
    finally:
        tracing.stop_tracing()


def migrate_database() -> None:
    """Create or upgrade the database schema. Safe to run concurrently."""
    from turnkeep_core.postgres.database import open_database
    from turnkeep_core.repositories.upgrade import upgrade_database

    async def apply_migrations() -> list[str]:
        async with open_database(load_settings()) as database:
            return await upgrade_database(database)

    applied_names = uvloop.run(apply_migrations())
    print(f"Applied {', '.join(applied_names)}." if applied_names else "The schema is up to date.")


def _prepare_service() -> Settings:
    """Load the settings, configure logging, and log the start-up warnings."""
    from turnkeep_core.redis.persistence import log_cache_persistence

    settings = load_settings()
    configure_logging(settings.log_level)
    uvloop.run(log_cache_persistence(settings))
    return settings
