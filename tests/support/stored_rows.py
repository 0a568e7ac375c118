"""Statements over all users of a tenant, run user by user, as Citus requires of row locks and function calls."""

from contextlib import asynccontextmanager

from tests.support.waiting import TIMEOUT_SECONDS


@asynccontextmanager
async def open_lock_transaction(database):
    """Unlike `Database.open_transaction`, it has no lock timeout of 3 s and no idle timeout of 5 s."""
    async with database.acquire_connection(TIMEOUT_SECONDS) as connection, connection.transaction():
        yield connection


async def lock_rows(connection, tenant, table, condition="true"):
    """Lock the tenant's rows of `table` that meet `condition`, until the transaction of `connection` ends."""
    user_ids = await connection.fetch("SELECT id FROM turnkeep.users WHERE tenant_id = $1", tenant.id)
    await connection.executemany(
        f"SELECT 1 FROM turnkeep.{table} WHERE user_id = $1 AND {condition} FOR UPDATE", user_ids
    )


async def reset_extraction(database, tenant):
    """Make a worker extract from all of the tenant's turns again."""
    keys = await database.fetch(
        "SELECT tenant_id, user_id, id FROM turnkeep.conversations WHERE tenant_id = $1", tenant.id
    )
    await database.executemany("SELECT turnkeep.reset_watermark($1, $2, $3, 'extract', 1)", keys)
