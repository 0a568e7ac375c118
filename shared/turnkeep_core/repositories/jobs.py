"""The job backlog, the running workers, and the dead letters.

A `scope` parameter restricts a query to one tenant or one user. None selects all tenants.
"""

from datetime import datetime, timedelta
from uuid import UUID

import msgspec

from turnkeep.errors import NotFound
from turnkeep.models import DeadLetter
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Database, Session
from turnkeep_core.repositories.clock import get_database_time

HEARTBEAT_INTERVAL_SECONDS = 2
_HEARTBEAT_TIMEOUT = timedelta(seconds=5 * HEARTBEAT_INTERVAL_SECONDS)
_MAX_RETRIES_PER_TRANSACTION = 100

# $1 and $2 are the result of `_get_user_id_bounds`.
_USER_RANGE_FILTER = "user_id BETWEEN $1 AND $2"

_LIVE_DEAD_LETTERS_SQL = f"""
(SELECT * FROM turnkeep.dead_letters WHERE {_USER_RANGE_FILTER}) dead_letter
JOIN turnkeep.live_conversations c ON (c.user_id, c.id) = (dead_letter.user_id, dead_letter.conversation_id)
"""

LIST_WORKER_MODELS_SQL = "SELECT model FROM turnkeep.workers WHERE seen_at > now() - $1::interval"

MEASURE_BACKLOG_SQL = f"""
SELECT * FROM (
    SELECT count(*) FILTER (WHERE due_at <= now()) AS due,
        greatest(extract(epoch FROM now() - min(due_at)), 0)::float8 AS age_seconds,
        count(*) FILTER (WHERE due_at <= now() AND locked_until > now() AND lease IS NOT NULL) AS running,
        count(*) FILTER (WHERE due_at <= now() AND locked_until <= now()) AS waiting_for_worker,
        count(*) FILTER (WHERE due_at <= now() AND locked_until > now() AND lease IS NULL) AS waiting_to_retry,
        count(*) FILTER (WHERE due_at > now()) AS waiting_for_idleness
    FROM turnkeep.outbox_events WHERE {_USER_RANGE_FILTER}
) event_counts, (
    SELECT count(*) AS pending_erasures,
        greatest(extract(epoch FROM now() - min(requested_at)), 0)::float8 AS erasure_age_seconds
    FROM turnkeep.erasures WHERE {_USER_RANGE_FILTER} AND finished_at IS NULL AND is_receipt
) erasure_counts, (SELECT count(*) AS dead_letters FROM {_LIVE_DEAD_LETTERS_SQL}) dead_letter_counts
"""

LIST_JOB_FAILURES_SQL = f"""
SELECT job, failure ->> 'cause' AS cause, count(*) AS conversations,
    bool_and((failure -> 'attempts')::int = 0) AS outage
FROM turnkeep.outbox_events, jsonb_each(failures) AS job_failures (job, failure)
WHERE {_USER_RANGE_FILTER} AND failures <> '{{}}'
GROUP BY job, cause ORDER BY conversations DESC, job, cause LIMIT 20
"""

LIST_DEAD_LETTERS_SQL = f"""
SELECT dead_letter.id, tenants.name AS tenant, users.external_id AS user, c.external_id AS conversation,
    seq, job, cause, failed_at
FROM {_LIVE_DEAD_LETTERS_SQL}
JOIN turnkeep.users ON users.id = c.user_id
JOIN turnkeep.tenants ON tenants.id = c.tenant_id
WHERE (failed_at, dead_letter.id) < (coalesce($3::timestamptz, 'infinity'), $4)
ORDER BY failed_at DESC, dead_letter.id DESC LIMIT $5
"""

LIST_FAILED_JOBS_SQL = f"""
SELECT c.tenant_id, c.user_id, c.id, job, min(seq) AS seq, count(*) AS dead_letter_count
FROM {_LIVE_DEAD_LETTERS_SQL}
WHERE dead_letter.id = coalesce($3, dead_letter.id)
    AND (dead_letter.user_id, dead_letter.conversation_id, job) > ($4, $5, $6)
GROUP BY c.tenant_id, c.user_id, c.id, job ORDER BY c.user_id, c.id, job LIMIT {_MAX_RETRIES_PER_TRANSACTION}
"""
RESET_WATERMARK_SQL = "SELECT turnkeep.reset_watermark($1, $2, $3, $4, $5)"

EXPEDITE_EVENTS_SQL = "SELECT turnkeep.expedite_events($1)"

HAS_PENDING_WORK_SQL = """
SELECT EXISTS (SELECT 1 FROM turnkeep.erasures WHERE user_id = $1 AND finished_at IS NULL AND requested_at <= $2)
    OR EXISTS (SELECT 1 FROM turnkeep.outbox_events WHERE user_id = $1 AND due_at <= $2)
"""

FIND_FAILURE_CAUSE_SQL = """
SELECT failure ->> 'cause' FROM turnkeep.outbox_events, jsonb_each(failures) AS job_failures (job, failure)
WHERE user_id = $1 LIMIT 1
"""


class JobFailure(msgspec.Struct, frozen=True):
    """The conversations in which `job` is failing with the same `cause`.

    If `outage` is true, the job is retried until the dependency recovers. Otherwise the input causes the failure, and
    the turn may become a dead letter.
    """

    job: str
    cause: str
    conversations: int
    outage: bool


class Backlog(msgspec.Struct, frozen=True):
    """`due` is a number of conversations: the sum of `running`, `waiting_for_worker` and `waiting_to_retry`."""

    workers: int
    due: int
    age_seconds: float
    running: int
    waiting_for_worker: int
    waiting_to_retry: int
    waiting_for_idleness: int
    failures: list[JobFailure]
    dead_letters: int
    pending_erasures: int
    erasure_age_seconds: float


async def list_worker_models(session: Session) -> list[str]:
    """Return the memory model of each worker that has a recent heartbeat."""
    return [row["model"] for row in await session.fetch(LIST_WORKER_MODELS_SQL, _HEARTBEAT_TIMEOUT)]


async def measure_backlog(session: Session, scope: Tenant | UserRef | None) -> Backlog:
    bounds = _get_user_id_bounds(scope)
    counts = await session.fetchrow(MEASURE_BACKLOG_SQL, *bounds)
    assert counts
    failures = [JobFailure(**row) for row in await session.fetch(LIST_JOB_FAILURES_SQL, *bounds)]
    return Backlog(workers=len(await list_worker_models(session)), failures=failures, **counts)


async def list_dead_letters(
    session: Session, scope: Tenant | UserRef | None, before: tuple[datetime, UUID] | None, limit: int
) -> list[DeadLetter]:
    """Return the dead letters whose `(failed_at, id)` precedes `before`, newest first."""
    before_time, before_id = before or (None, UUID(int=0))
    rows = await session.fetch(LIST_DEAD_LETTERS_SQL, *_get_user_id_bounds(scope), before_time, before_id, limit)
    return [DeadLetter(**row) for row in rows]


async def retry_dead_letters(database: Database, scope: Tenant | None, dead_letter_id: UUID | None = None) -> int:
    """Requeue the dead letter `dead_letter_id`, or all in `scope` if it is None, and return the number requeued.

    Each job resumes at the seq of its dead letter.
    """
    lower_bound, upper_bound = _get_user_id_bounds(scope)
    retried_count, cursor = 0, (b"", b"", "")
    while True:
        async with database.open_transaction() as session:
            rows = await session.fetch(LIST_FAILED_JOBS_SQL, lower_bound, upper_bound, dead_letter_id, *cursor)
            await session.executemany(RESET_WATERMARK_SQL, [row[:-1] for row in rows])
        if not rows:
            break
        retried_count += sum(row["dead_letter_count"] for row in rows)
        cursor = rows[-1]["user_id"], rows[-1]["id"], rows[-1]["job"]
    if dead_letter_id and not retried_count:
        raise NotFound(f"No dead letter has the id {dead_letter_id}. It may have been retried already.", param="id")
    return retried_count


async def expedite_events(database: Database, user: UserRef) -> datetime:
    """Make the user's outbox events due immediately. Return a database time at which all of them are due."""
    await database.execute(EXPEDITE_EVENTS_SQL, user.id)
    return await get_database_time(database)


async def has_pending_work(session: Session, user: UserRef, due_by: datetime) -> bool:
    """Return whether the user has an unfinished erasure or outbox event that was due at or before `due_by`."""
    return bool(await session.fetchval(HAS_PENDING_WORK_SQL, user.id, due_by))


async def find_failure_cause(session: Session, user: UserRef) -> str | None:
    """Return the cause of one of the user's failing jobs, or None if no job is failing."""
    cause: str | None = await session.fetchval(FIND_FAILURE_CAUSE_SQL, user.id)
    return cause


def _get_user_id_bounds(scope: Tenant | UserRef | None) -> tuple[bytes, bytes]:
    if isinstance(scope, UserRef):
        return scope.id, scope.id
    return scope.user_id_bounds if scope else (b"", b"\xff")
