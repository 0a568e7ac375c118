"""PostgreSQL connections. Every call has a timeout, and only this module converts an outage into `Unavailable`.

No code relies on session state that outlives a transaction, so a pooler in transaction mode is supported.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, Protocol, cast, override

import asyncpg
from asyncpg.pool import PoolConnectionProxy

from turnkeep.errors import Misconfigured, Unauthorized, Unavailable
from turnkeep_core.common.errors import LockTimeoutError
from turnkeep_core.observability import tracing
from turnkeep_core.observability.tracing.span import Span
from turnkeep_core.postgres.connection_url import INVALID_URL_MESSAGE, ConnectionOptions, parse_connection_url
from turnkeep_core.settings import Settings

Row = asyncpg.Record
type Values = Sequence[Any] | Row
type Connection = PoolConnectionProxy[Row]

QUERY_TIMEOUT_SECONDS = 5.0
_MAX_POOL_WAIT_SHARE = 0.7  # of a timeout; the rest is reserved for the query, whose timeout means an outage
_MAX_RETENTION_SECONDS = 0.05
_CLOSE_TIMEOUT_SECONDS = 1.0
# Shorter than the idle time after which firewalls and load balancers silently drop a connection.
_MAX_IDLE_SECONDS = 60

_OUTAGE_ERRORS = (
    OSError,  # includes TimeoutError
    asyncpg.InternalClientError,  # the server sent a message, such as a shutdown notice, to an idle connection
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.IdleInTransactionSessionTimeoutError,
)
# A coordinator reports the outage of a node with one of these errors, and keeps its own connection open.
_NODE_ERRORS = (asyncpg.PostgresConnectionError, asyncpg.OperatorInterventionError)
# On a closed connection, _CLIENT_ERRORS mean an outage: uvloop raises RuntimeError for a write to a closed socket.
# On an open connection they are a programming error, such as a wrong number of arguments.
_CLIENT_ERRORS = (asyncpg.InterfaceError, RuntimeError)
# Any failure to connect is an outage, whatever its SQLSTATE. Supavisor reports its connection limit as XX000.
_CONNECT_ERRORS = (*_OUTAGE_ERRORS, *_CLIENT_ERRORS, asyncpg.PostgresError)

# The idle timeout releases a user's lock if the process freezes inside the transaction.
_TRANSACTION_SETTINGS_SQL = """
SET LOCAL lock_timeout = '3s'; SET LOCAL idle_in_transaction_session_timeout = '5s'; SET LOCAL jit = off
"""

_HAS_CITUS_SQL = "SELECT to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL"
_IS_DISTRIBUTED_SQL = """
SELECT EXISTS (
    SELECT 1 FROM pg_dist_partition JOIN pg_class c ON c.oid = logicalrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = 'turnkeep' AND relname = 'users' AND partmethod = 'h'
)
"""


class NodeUnavailableError(Unavailable):
    """The coordinator of a Citus cluster responded, but a node that the query needs did not."""


class _ServerTraits(NamedTuple):
    has_pooler: bool  # a pooler may not keep prepared statements
    has_citus: bool
    is_distributed: bool


def extract_columns(rows: list[Row], *column_names: str) -> list[list[Any]]:
    """Transpose `rows` into one list for each column, for use with `unnest`."""
    return [[row[name] for row in rows] for name in column_names]


def parse_row_count(command_tag: str) -> int:
    """Return the number of affected rows from a result of `execute`, such as "DELETE 3"."""
    return int(command_tag.rpartition(" ")[2])


class Session(Protocol):
    """Runs queries: either a `Database`, in autocommit mode, or an open transaction. The methods are asyncpg's."""

    is_distributed: bool  # whether the database was distributed over a Citus cluster when it was opened

    async def fetch(self, query: str, /, *args: Any) -> list[Row]: ...
    async def fetchrow(self, query: str, /, *args: Any) -> Row | None: ...
    async def fetchval(self, query: str, /, *args: Any) -> Any: ...
    async def execute(self, query: str, /, *args: Any) -> str: ...
    async def executemany(self, query: str, args: Iterable[Values], /) -> None: ...


class _LocalConnection(asyncpg.Connection):
    is_distributed = False


class _DistributedConnection(_LocalConnection):
    is_distributed = True


class Database:
    def __init__(self, pool: asyncpg.Pool[Row], *, is_distributed: bool = False) -> None:
        self.is_distributed = is_distributed
        self._pool = pool
        self._release_tasks: set[asyncio.Task[None]] = set()
        self._waiter_count = 0  # the callers that are inside `self._pool.acquire()`
        # Returning a connection to the pool and acquiring it again costs more than a short query. While no caller
        # waits for the pool, a connection is therefore retained for the next query, until `_release_timer` fires.
        self._retained_connections: list[Connection] = []
        self._release_timer: asyncio.TimerHandle | None = None

    async def fetch(self, query: str, /, *args: Any) -> list[Row]:
        async with self.acquire_connection() as connection:
            return await connection.fetch(query, *args)

    async def fetchrow(self, query: str, /, *args: Any) -> Row | None:
        async with self.acquire_connection() as connection:
            return await connection.fetchrow(query, *args)

    async def fetchval(self, query: str, /, *args: Any) -> Any:
        async with self.acquire_connection() as connection:
            return await connection.fetchval(query, *args)

    async def execute(self, query: str, /, *args: Any) -> str:
        async with self.acquire_connection() as connection:
            return await connection.execute(query, *args)

    async def executemany(self, query: str, args: Iterable[Values], /) -> None:
        async with self.acquire_connection() as connection:
            await connection.executemany(query, map(tuple, args))

    @asynccontextmanager
    async def open_transaction(self, timeout: float = QUERY_TIMEOUT_SECONDS) -> AsyncIterator[Session]:
        async with self.acquire_connection(timeout) as connection:
            if self.is_distributed:  # Citus sends the whole query string of a SET LOCAL to the nodes
                await connection.execute("BEGIN")
                await connection.execute(_TRANSACTION_SETTINGS_SQL)
            else:
                await connection.execute(f"BEGIN; {_TRANSACTION_SETTINGS_SQL}")
            try:
                yield cast(Session, connection)  # the pool's proxy forwards `is_distributed`
            except Exception:
                await connection.execute("ROLLBACK")
                raise
            await connection.execute("COMMIT")

    @asynccontextmanager
    async def acquire_connection(self, timeout: float = QUERY_TIMEOUT_SECONDS) -> AsyncIterator[Connection]:
        """`timeout` covers both the wait for a connection and the block."""
        connection, is_reusable = None, True
        try:
            async with asyncio.timeout(timeout):
                connection = self._take_retained_connection() or await self._acquire_from_pool(timeout)
                try:
                    yield connection
                except (asyncio.CancelledError, *_OUTAGE_ERRORS) as error:
                    if self.is_distributed and isinstance(error, _NODE_ERRORS) and not _is_closed(connection):
                        message = f"A database node is unavailable ({type(error).__name__}). Try again."
                        raise NodeUnavailableError(message) from error
                    is_reusable = False  # the server may be unresponsive, or no longer the primary
                    raise
                except _CLIENT_ERRORS as error:
                    if _is_closed(connection):
                        raise ConnectionResetError from error
                    raise
        except (asyncpg.LockNotAvailableError, asyncpg.TransactionRollbackError) as error:
            message = f"Lock timeout or deadlock on this user's data ({type(error).__name__}). Try again."
            raise LockTimeoutError(message) from error
        except asyncpg.NoDataFoundError as error:
            raise Unauthorized("This key's tenant has been deleted.") from error
        except _CONNECT_ERRORS as error:
            if connection and not isinstance(error, _OUTAGE_ERRORS):
                raise
            # The other connections lead to the same server, and each would fail one more request.
            await self._pool.expire_connections()
            self._release_retained_connections()
            raise Unavailable(f"PostgreSQL is unavailable ({type(error).__name__}). Try again.") from error
        finally:
            if connection and is_reusable and not _is_closed(connection) and not connection.is_in_transaction():
                self._retain_connection(connection)
            elif connection:
                self._start_release_task(self._discard_connection(connection))

    async def close(self) -> None:
        self._release_retained_connections()
        await asyncio.gather(*self._release_tasks)
        self._pool.terminate()

    async def _acquire_from_pool(self, timeout: float) -> Connection:
        """A busy pool is not an outage. Replacing its connections would add load, and cause further timeouts."""
        max_wait_seconds = _MAX_POOL_WAIT_SHARE * timeout
        self._waiter_count += 1
        try:
            return await self._pool.acquire(timeout=max_wait_seconds)
        except TimeoutError as error:
            message = f"PostgreSQL is unavailable (no connection within {max_wait_seconds:g} s). Try again."
            raise Unavailable(message) from error
        finally:
            self._waiter_count -= 1

    def _take_retained_connection(self) -> Connection | None:
        if self._retained_connections and _is_closed(self._retained_connections[-1]):
            self._release_retained_connections()
        return self._retained_connections.pop() if self._retained_connections else None

    def _retain_connection(self, connection: Connection) -> None:
        self._retained_connections.append(connection)
        if self._waiter_count:
            self._release_retained_connections()
        elif self._release_timer is None:
            loop = asyncio.get_running_loop()
            self._release_timer = loop.call_later(_MAX_RETENTION_SECONDS, self._release_retained_connections)

    def _release_retained_connections(self) -> None:
        if self._release_timer:
            self._release_timer.cancel()
            self._release_timer = None
        while self._retained_connections:
            self._start_release_task(self._release_connection(self._retained_connections.pop()))

    def _start_release_task(self, coroutine: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._release_tasks.add(task)
        task.add_done_callback(self._release_tasks.discard)

    async def _release_connection(self, connection: Connection) -> None:
        with suppress(*_OUTAGE_ERRORS, *_CLIENT_ERRORS):  # the pool discards the connection
            await self._pool.release(connection, timeout=_CLOSE_TIMEOUT_SECONDS)

    async def _discard_connection(self, connection: Connection) -> None:
        """Cancel the running query on the server, then close. The pool opens no replacement until this has finished."""
        with suppress(*_OUTAGE_ERRORS, *_CLIENT_ERRORS):
            await connection.close(timeout=_CLOSE_TIMEOUT_SECONDS)
        with suppress(asyncpg.InterfaceError):  # raised if the connection has already left the pool
            connection.terminate()


class _TracedDatabase(Database):
    """Records one span for each query, and one for each transaction. Neither has the query's arguments."""

    @override
    async def fetch(self, query: str, /, *args: Any) -> list[Row]:
        with _start_query_span(query):
            return await super().fetch(query, *args)

    @override
    async def fetchrow(self, query: str, /, *args: Any) -> Row | None:
        with _start_query_span(query):
            return await super().fetchrow(query, *args)

    @override
    async def fetchval(self, query: str, /, *args: Any) -> Any:
        with _start_query_span(query):
            return await super().fetchval(query, *args)

    @override
    async def execute(self, query: str, /, *args: Any) -> str:
        with _start_query_span(query):
            return await super().execute(query, *args)

    @override
    @asynccontextmanager
    async def acquire_connection(self, timeout: float = QUERY_TIMEOUT_SECONDS) -> AsyncIterator[Connection]:
        with tracing.start_store_span("postgresql", "transaction"):  # records nothing inside a query's span
            async with super().acquire_connection(timeout) as connection:
                yield connection


def _start_query_span(query: str) -> Span:
    """The span is named after the first table, view or function in `query`."""
    match = re.search(r"turnkeep\.(\w+)", query)
    return tracing.start_store_span("postgresql", match[1] if match else "query")


def _is_closed(connection: Connection) -> bool:
    try:
        return connection.is_closed()
    except asyncpg.InterfaceError:  # the pool detaches a closed connection from its proxy
        return True


@asynccontextmanager
async def open_database(settings: Settings) -> AsyncIterator[Database]:
    """Raises `Misconfigured` if the first connection fails. After that, the pool survives server restarts."""
    options = parse_connection_url(settings.require_url("database_url"))
    try:
        has_pooler, has_citus, is_distributed = await _inspect_server(options)
    except _CONNECT_ERRORS as error:
        raise Misconfigured(f"TURNKEEP_DATABASE_URL: cannot connect to PostgreSQL: {error!r}") from None
    except ValueError:
        raise Misconfigured(INVALID_URL_MESSAGE) from None
    pool = await asyncpg.create_pool(
        options.dsn,
        timeout=options.connect_timeout,
        min_size=0,
        max_size=settings.database_connections,
        max_inactive_connection_lifetime=_MAX_IDLE_SECONDS,
        init=_show_shards if has_citus else None,
        reset=_skip_reset,
        connection_class=_DistributedConnection if is_distributed else _LocalConnection,
        statement_cache_size=0 if has_pooler else 200,
        max_cached_statement_lifetime=60,  # replans a statement as its tables grow
    )
    database = (_TracedDatabase if tracing.is_enabled() else Database)(pool, is_distributed=is_distributed)
    try:
        yield database
    finally:
        await database.close()


async def detect_distribution(session: Session) -> bool:
    """Whether the database is distributed now, whereas `session.is_distributed` is the state when it was opened."""
    return bool(await session.fetchval(_HAS_CITUS_SQL) and await session.fetchval(_IS_DISTRIBUTED_SQL))


async def _show_shards(connection: asyncpg.Connection[Row]) -> None:
    """Citus hides shards by filtering each scan of pg_class, which makes asyncpg's type lookups take seconds."""
    await connection.execute("SET citus.show_shards_for_app_name_prefixes = '*'")


async def _skip_reset(_connection: object) -> None:
    """There is no session state to reset, and asyncpg's default reset costs a round trip for each release."""


async def _inspect_server(options: ConnectionOptions) -> _ServerTraits:
    connection = await asyncpg.connect(
        options.dsn, timeout=options.connect_timeout, command_timeout=QUERY_TIMEOUT_SECONDS, statement_cache_size=0
    )
    try:
        # A pooler reports a fake backend PID.
        has_pooler = await connection.fetchval("SELECT pg_backend_pid() <> $1::bigint", connection.get_server_pid())
        has_citus = await connection.fetchval(_HAS_CITUS_SQL)
        return _ServerTraits(has_pooler, has_citus, has_citus and await connection.fetchval(_IS_DISTRIBUTED_SQL))
    finally:
        connection.terminate()
