from datetime import timedelta

import asyncpg

from tests.support.stored_rows import open_lock_transaction
from tests.support.waiting import wait_until

_TIMESTAMP_COLUMNS = {
    "users": ("logical_clock", "erased_at", "active_until", "sweep_at", "memory_disabled_at"),
    "conversations": ("generation", "written_at", "expires_at", "sweep_at", "oldest_at", "revised_at"),
    "turns": ("generation", "arrived_at", "attempted_at"),
    "index_entries": ("generation", "arrived_at"),
    "summaries": ("generation", "arrived_at"),
    "statements": ("generation", "arrived_at"),
    "core_facts": ("arrived_at",),
    "idempotency_keys": ("arrived_at", "expires_at"),
    "erasures": ("since", "cutoff"),
}


def _build_assignment(column):
    """With a fixed time zone the subtraction is immutable, as Citus requires."""
    return f"{column} = ({column} AT TIME ZONE 'UTC' - $1::interval) AT TIME ZONE 'UTC'"


async def _try_lock_tables(session):
    """The sweep locks a user and then opens an erasure, so waiting for `users` with `erasures` locked can deadlock."""
    try:
        async with session.transaction():  # the rollback of a savepoint releases its locks
            await session.execute("LOCK turnkeep.erasures IN EXCLUSIVE MODE")
            await session.execute("LOCK turnkeep.users IN EXCLUSIVE MODE NOWAIT")
    except asyncpg.LockNotAvailableError:
        return False
    return True


async def advance_time(database, tenant, **duration):
    """Age all of a tenant's data by `duration`, given as the arguments of `timedelta`."""
    async with open_lock_transaction(database) as session:
        await wait_until(lambda: _try_lock_tables(session))
        await session.execute(
            f"UPDATE turnkeep.tenants SET {_build_assignment('fact_expiry_cutoff')} WHERE id = $2",
            timedelta(**duration),
            tenant.id,
        )
        for table, columns in _TIMESTAMP_COLUMNS.items():
            assignments = [_build_assignment(column) for column in columns]
            if table == "users":  # a cached profile contains its expiry time, which has changed
                assignments.append("profile_version = profile_version + 1")
            if table == "conversations":
                assignments.append("version = version + 1, input_version = input_version + 1")
            user_id_column = "id" if table == "users" else "user_id"
            await session.execute(
                f"UPDATE turnkeep.{table} SET {', '.join(assignments)} "
                f"WHERE {user_id_column} > $2 AND {user_id_column} < $3",
                timedelta(**duration),
                *tenant.user_id_bounds,
            )
