"""Per-minute usage of each tenant over the last day, for the console's charts and the diagnosis.

Each process counts in memory and saves periodically. Counts are dropped if the save fails, so they are not suitable
for billing.
"""

from contextlib import suppress
from datetime import datetime, timedelta
from math import ceil

import msgspec

from turnkeep.errors import Unavailable
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.observability.usage import unsaved_usage
from turnkeep_core.postgres.database import Session

ACTIVITY_RETENTION = timedelta(days=1)
_SAMPLE_INTERVAL = timedelta(seconds=15)
_MAX_POINTS = 120
_CHARTED_COUNTER_NAMES = (
    "requests",
    "errors",
    "prompt_tokens",
    "completion_tokens",
    "chat_prompt_tokens",
    "chat_completion_tokens",
)
_COUNTER_NAMES = (*_CHARTED_COUNTER_NAMES, "plain_text_retries", "kept_proposals", "dropped_proposals")

# Rows are locked in order of tenant_id, so two processes cannot deadlock.
SAVE_ACTIVITY_SQL = f"""
INSERT INTO turnkeep.activity (minute, tenant_id, {", ".join(_COUNTER_NAMES)})
SELECT date_trunc('minute', now()), *
FROM unnest($1::int[], {", ".join(f"${number}::bigint[]" for number, _ in enumerate(_COUNTER_NAMES, start=2))})
ORDER BY 2
ON CONFLICT (tenant_id, minute) DO UPDATE
SET {", ".join(f"{name} = activity.{name} + excluded.{name}" for name in _COUNTER_NAMES)}
"""

SAMPLE_ACTIVITY_SQL = "SELECT turnkeep.sample_activity($1, $2)"

# $2 is the width of a bucket, and $3 is the number of buckets.
LOAD_ACTIVITY_HISTORY_SQL = f"""
SELECT bucket_start AS at, coalesce(max(backlog), 0) AS backlog,
    {", ".join(f"coalesce(sum({name}), 0)::bigint AS {name}" for name in _CHARTED_COUNTER_NAMES)}
FROM date_bin($2, now(), 'epoch') last_bucket_start
CROSS JOIN generate_series(last_bucket_start - $2 * ($3::int - 1), last_bucket_start, $2) bucket_start
LEFT JOIN turnkeep.activity ON tenant_id = $1 AND minute >= bucket_start AND minute < bucket_start + $2
GROUP BY bucket_start ORDER BY bucket_start
"""

COUNT_PROPOSALS_SQL = """
SELECT coalesce(sum(kept_proposals), 0)::bigint AS kept, coalesce(sum(dropped_proposals), 0)::bigint AS dropped
FROM turnkeep.activity WHERE tenant_id = $1 AND minute >= now() - $2::interval
"""

COUNT_PLAIN_TEXT_RETRIES_SQL = """
SELECT coalesce(sum(plain_text_retries), 0)::bigint FROM turnkeep.activity
WHERE tenant_id = $1 AND minute >= now() - $2::interval
"""


class ActivityPoint(msgspec.Struct, frozen=True):
    at: datetime
    requests: int
    errors: int  # the number of requests with a 5xx response
    prompt_tokens: int  # of the memory model
    completion_tokens: int
    chat_prompt_tokens: int  # of proxied requests
    chat_completion_tokens: int
    backlog: int


class ActivityHistory(msgspec.Struct, frozen=True):
    step_seconds: int
    points: list[ActivityPoint]


async def save_activity(session: Session) -> None:
    """Save this process's counters and sample the backlog.

    Gateways call this as well as workers, because the backlog must also be sampled while no worker is running.
    """
    rows = [(tenant_id, *(counts[name] for name in _COUNTER_NAMES)) for tenant_id, counts in unsaved_usage.items()]
    unsaved_usage.clear()
    with suppress(Unavailable):
        if rows:
            await session.execute(SAVE_ACTIVITY_SQL, *zip(*rows, strict=True))
        await session.execute(SAMPLE_ACTIVITY_SQL, _SAMPLE_INTERVAL, ACTIVITY_RETENTION)


async def count_plain_text_retries(session: Session, tenant: Tenant) -> int:
    """Count the proxied requests of the last day that succeeded only with their stored history as plain text."""
    retry_count: int = await session.fetchval(COUNT_PLAIN_TEXT_RETRIES_SQL, tenant.id, ACTIVITY_RETENTION)
    return retry_count


async def load_activity_history(session: Session, tenant: Tenant, minutes: int) -> ActivityHistory:
    """Return one point for each time bucket, oldest first. The last bucket is incomplete."""
    step_minutes = ceil(minutes / _MAX_POINTS)
    point_count = ceil(minutes / step_minutes)
    rows = await session.fetch(LOAD_ACTIVITY_HISTORY_SQL, tenant.id, timedelta(minutes=step_minutes), point_count)
    return ActivityHistory(step_minutes * 60, [ActivityPoint(**row) for row in rows])


async def count_proposals(session: Session, tenant: Tenant) -> tuple[int, int]:
    """Return how many of the memory model's proposals were kept and dropped within `ACTIVITY_RETENTION`."""
    (row,) = await session.fetch(COUNT_PROPOSALS_SQL, tenant.id, ACTIVITY_RETENTION)
    return row["kept"], row["dropped"]
