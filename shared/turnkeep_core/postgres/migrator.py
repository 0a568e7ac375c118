"""Creates and upgrades the schema from the files in `sql/`.

- `schema.sql` creates the current tables in a new database.
- `migrations/*.sql` bring the tables of an existing database to the same state. Each runs once, in order of name.
- `functions/*.sql` and `views.sql` are repeatable: they are dropped and recreated whenever the schema changes.

The same files apply to a distributed database, in which `distribution` then places the new tables and functions.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache, partial
from hashlib import sha256
from importlib.resources import files
from importlib.resources.abc import Traversable

import asyncpg

from turnkeep.errors import Misconfigured
from turnkeep_core.common.errors import LockTimeoutError
from turnkeep_core.postgres import distribution
from turnkeep_core.postgres.database import Database, Session, detect_distribution

SQL_DIRECTORY = files("turnkeep_core.postgres") / "sql"
ROUTINES_NAME = "functions_and_views"

# While DDL waits for a lock, every query on that table queues behind it, so the wait must be short.
LOCK_TIMEOUT_SECONDS = 3
_MAX_ATTEMPTS = 5
_TRANSACTION_TIMEOUT_SECONDS = 24 * 3600
_ADVISORY_LOCK_ID = int.from_bytes(b"turnkeep") >> 1
_MIN_SERVER_VERSION = 15

_LOCK_SCHEMA_STATEMENTS = (
    "SET LOCAL lock_timeout = 0",
    f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_ID})",
    f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'",
    # While one node of a cluster executes a long statement, the transaction is idle on the others.
    "SET LOCAL idle_in_transaction_session_timeout = 0",
)

_CREATE_HISTORY_SQL = """
CREATE TABLE IF NOT EXISTS turnkeep.migrations (name text PRIMARY KEY, applied_at timestamptz DEFAULT now());
ALTER TABLE turnkeep.migrations ADD IF NOT EXISTS checksum text
"""

# Reads `checksum` through JSON, because a database at migration 008 has no such column.
_LIST_APPLIED_SQL = "SELECT name, to_jsonb(migrations) ->> 'checksum' AS checksum FROM turnkeep.migrations"

_RECORD_APPLIED_SQL = """
INSERT INTO turnkeep.migrations (name, checksum) SELECT * FROM unnest($1::text[], $2::text[])
ON CONFLICT (name) DO UPDATE SET checksum = excluded.checksum
"""

# A function that a column default depends on belongs to the numbered migrations, and is left to them.
_BUILD_DROP_ROUTINES_SQL = """
SELECT concat(
    (
        SELECT 'DROP VIEW ' || string_agg(oid::regclass::text, ', ') || ';' FROM pg_class
        WHERE relnamespace = 'turnkeep'::regnamespace AND relkind = 'v'
    ), (
        SELECT 'DROP FUNCTION ' || string_agg(oid::regprocedure::text, ', ') || ';' FROM pg_proc
        WHERE pronamespace = 'turnkeep'::regnamespace AND oid NOT IN (
            SELECT refobjid FROM pg_depend WHERE classid = 'pg_attrdef'::regclass AND refclassid = 'pg_proc'::regclass
        )
    ), 'SELECT 1'
)
"""


@dataclass(frozen=True)
class Migration:
    name: str
    sql: str

    @property
    def checksum(self) -> str:
        return sha256(self.sql.encode()).hexdigest()


@cache
def load_migrations() -> tuple[Migration, ...]:
    """The numbered migrations in order, followed by one that creates all functions and views."""
    numbered_migrations = [
        Migration(file.name.removesuffix(".sql"), _read_sql(file)) for file in _list_files("migrations")
    ]
    routines = "\n".join(map(_read_sql, [*_list_files("functions"), SQL_DIRECTORY / "views.sql"]))
    return *numbered_migrations, Migration(ROUTINES_NAME, routines)


async def apply_migrations(database: Database) -> list[str]:
    """Apply the pending migrations in one transaction, and return their names. Concurrent calls run one at a time."""
    return await _change_schema(database, _apply_pending_migrations)


async def distribute_database(database: Database, shard_count: int) -> bool:
    """Distribute a migrated database in one transaction. Return False if it was distributed already."""
    return await _change_schema(database, partial(_distribute_schema, shard_count=shard_count))


async def list_pending_migrations(session: Session) -> list[str]:
    """Raises `Misconfigured` if the database has a migration that this version lacks, or one that has been edited."""
    return [migration.name for migration in _select_pending(await _load_applied_checksums(session))]


async def require_migrated(database: Database) -> None:
    if pending_names := await list_pending_migrations(database):
        raise Misconfigured(f"The database lacks the migration {pending_names[0]}. Run `turnkeep migrate`.")


async def _change_schema[Result](database: Database, apply_change: Callable[[Session], Awaitable[Result]]) -> Result:
    for _ in range(_MAX_ATTEMPTS):
        try:
            async with database.open_transaction(_TRANSACTION_TIMEOUT_SECONDS) as session:
                for statement in _LOCK_SCHEMA_STATEMENTS:
                    await session.execute(statement)
                return await apply_change(session)
        except LockTimeoutError:
            continue
        except (asyncpg.InsufficientPrivilegeError, asyncpg.DependentObjectsStillExistError) as error:
            raise Misconfigured(f"The migration failed, and nothing was changed. PostgreSQL reports: {error}") from None
    raise LockTimeoutError(
        f"The migration could not lock its tables in {_MAX_ATTEMPTS} attempts of {LOCK_TIMEOUT_SECONDS} s, and nothing "
        "was changed. End the long-running transactions on the database, such as a backup, and run it again."
    )


async def _distribute_schema(session: Session, shard_count: int) -> bool:
    if await detect_distribution(session):
        await distribution.apply_settings(session)
        return False
    await distribution.check_coordinator(session)
    await distribution.apply_settings(session)
    await _drop_routines(session)
    await distribution.distribute_tables(session, shard_count)
    await _create_routines(session)
    return True


async def _apply_pending_migrations(session: Session) -> list[str]:
    await _check_server(session)
    applied_checksums = await _load_applied_checksums(session)
    pending_migrations = _select_pending(applied_checksums)
    if not pending_migrations:
        return []

    *_, routines = migrations = load_migrations()
    # `CREATE SCHEMA IF NOT EXISTS` needs a privilege on the database, which a role that owns only the schema lacks.
    if await session.fetchval("SELECT to_regnamespace('turnkeep') IS NULL"):
        await session.execute("CREATE SCHEMA turnkeep")
    await session.execute(_CREATE_HISTORY_SQL)
    if applied_checksums:
        await _drop_routines(session)
        scripts = [migration.sql for migration in pending_migrations if migration is not routines]
    else:
        scripts = [_read_sql(SQL_DIRECTORY / "schema.sql")]
    for script in scripts:
        await session.execute(script)
    await _create_routines(session)
    await session.execute(
        _RECORD_APPLIED_SQL,
        [migration.name for migration in migrations],
        [migration.checksum for migration in migrations],
    )
    return [migration.name for migration in pending_migrations]


async def _drop_routines(session: Session) -> None:
    """Views and functions would block changes to the columns that they use."""
    await session.execute(await session.fetchval(_BUILD_DROP_ROUTINES_SQL))


async def _create_routines(session: Session) -> None:
    is_distributed = await detect_distribution(session)
    if is_distributed:
        await distribution.distribute_tables(session)
    # Function bodies refer to views and to each other, so no order of creation would pass the check.
    await session.execute("SET LOCAL check_function_bodies = off")
    await session.execute(load_migrations()[-1].sql)
    if is_distributed:
        await distribution.distribute_functions(session)


async def _load_applied_checksums(session: Session) -> dict[str, str | None]:
    try:
        if await session.fetchval("SELECT to_regclass('turnkeep.migrations') IS NULL"):
            return {}
        return {row["name"]: row["checksum"] for row in await session.fetch(_LIST_APPLIED_SQL)}
    except asyncpg.InsufficientPrivilegeError as error:
        raise Misconfigured(f"TURNKEEP_DATABASE_URL: the role must own the schema turnkeep ({error}).") from None


def _select_pending(applied_checksums: dict[str, str | None]) -> list[Migration]:
    *numbered_migrations, routines = migrations = load_migrations()
    if unknown_names := applied_checksums.keys() - {migration.name for migration in migrations}:
        raise Misconfigured(
            f"The database has the migration {max(unknown_names)}, which is newer than this version of Turnkeep. "
            "Upgrade Turnkeep."
        )
    for migration in numbered_migrations:
        if applied_checksums.get(migration.name) not in (None, migration.checksum):
            raise Misconfigured(
                f"The file of migration {migration.name} has changed since it was applied to this database. "
                "Restore the file, and put the change in a new migration."
            )
    pending_migrations = [migration for migration in numbered_migrations if migration.name not in applied_checksums]
    return (
        [*pending_migrations, routines]
        if applied_checksums.get(routines.name) != routines.checksum
        else pending_migrations
    )


async def _check_server(session: Session) -> None:
    major_version = int(await session.fetchval("SHOW server_version_num")) // 10_000
    if major_version < _MIN_SERVER_VERSION:
        raise Misconfigured(
            f"TURNKEEP_DATABASE_URL: Turnkeep needs PostgreSQL {_MIN_SERVER_VERSION} or later, not {major_version}."
        )
    if (encoding := await session.fetchval("SHOW server_encoding")) != "UTF8":
        raise Misconfigured(
            f"TURNKEEP_DATABASE_URL: the database must be created with ENCODING 'UTF8', not {encoding}."
        )


def _list_files(directory_name: str) -> list[Traversable]:
    return sorted((SQL_DIRECTORY / directory_name).iterdir(), key=lambda file: file.name)


def _read_sql(file: Traversable) -> str:
    return file.read_text(encoding="utf-8")
