"""The queue and the history of webhook deliveries. The functions in `functions/webhooks.sql` insert them.

A webhook can have millions of deliveries, so a change to all of them runs one statement for each page.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, get_args
from uuid import UUID

import msgspec

from turnkeep.errors import Conflict, NotFound
from turnkeep.models import DeliveryStatus, WebhookDelivery, WebhookEvent
from turnkeep_core.domain.tenant import compute_user_id_bounds
from turnkeep_core.domain.webhooks import DELIVERY_RETENTION
from turnkeep_core.postgres.database import Row, Session, extract_columns, parse_row_count

_PAGE_SIZE = 1_000
_MAX_COUNTED_ROWS = 100_000
_STATUSES: tuple[DeliveryStatus, ...] = get_args(DeliveryStatus)

_HAS_LISTED_KEY = "user_id = ANY ($1) AND id = ANY ($2)"
_HOLDS_LEASE = "user_id = $1 AND id = $2 AND attempt_count = $3 AND status = 'pending'"

LIST_DUE_WEBHOOKS_SQL = "SELECT ARRAY(SELECT turnkeep.list_due_webhooks())"
CLAIM_DELIVERY_SQL = "SELECT * FROM turnkeep.claim_delivery($1, $2)"

# A success is recorded even if its lease has expired.
SAVE_SUCCESS_SQL = """
UPDATE turnkeep.webhook_deliveries
SET status = 'delivered', data = NULL, due_at = NULL, response_status = $3, error = NULL, expires_at = $4
WHERE user_id = $1 AND id = $2
"""

SCHEDULE_RETRY_SQL = f"""
UPDATE turnkeep.webhook_deliveries SET response_status = $4, error = $5, due_at = now() + $6 WHERE {_HOLDS_LEASE}
"""

SAVE_FINAL_FAILURE_SQL = f"""
UPDATE turnkeep.webhook_deliveries
SET response_status = $4, error = $5, status = 'failed', due_at = NULL, expires_at = coalesce(expires_at, $6)
WHERE {_HOLDS_LEASE}
"""

LIST_DELIVERIES_SQL = """
SELECT * FROM turnkeep.webhook_deliveries
WHERE webhook_id = $1 AND status = $2 AND (created_at, id) < (coalesce($3::timestamptz, 'infinity'), $4)
ORDER BY created_at DESC, id DESC LIMIT $5
"""
GET_DELIVERY_SQL = "SELECT user_id, id, status FROM turnkeep.webhook_deliveries WHERE id = $1 AND webhook_id = $2"

COUNT_DELIVERIES_SQL = f"""
SELECT count(*) FROM (SELECT 1 FROM turnkeep.webhook_deliveries WHERE {{condition}} LIMIT {_MAX_COUNTED_ROWS}) counted
"""

GET_PENDING_AGE_SQL = """
SELECT extract(epoch FROM now() - created_at)::float8 FROM turnkeep.webhook_deliveries
WHERE status = 'pending' ORDER BY created_at LIMIT 1
"""

REQUEUE_DELIVERIES_SQL = f"""
UPDATE turnkeep.webhook_deliveries SET status = 'pending', due_at = now()
WHERE {_HAS_LISTED_KEY} AND status <> 'delivered'
"""

FAIL_DELIVERIES_SQL = f"""
UPDATE turnkeep.webhook_deliveries SET
    status = 'failed', due_at = NULL, expires_at = coalesce(expires_at, $3),
    error = 'The webhook is disabled, because its endpoint responded with 410.'
WHERE {_HAS_LISTED_KEY} AND status = 'pending'
    AND EXISTS (SELECT 1 FROM turnkeep.webhooks WHERE id = $4 AND disabled_at IS NOT NULL)
"""

DELETE_DELIVERIES_SQL = f"DELETE FROM turnkeep.webhook_deliveries WHERE {_HAS_LISTED_KEY}"
# A delivery may have been requeued since it was listed.
DELETE_FINISHED_DELIVERIES_SQL = f"{DELETE_DELIVERIES_SQL} AND status <> 'pending'"

LIST_EXPIRED_KEYS_SQL = f"""
SELECT user_id, id FROM turnkeep.webhook_deliveries
WHERE status IN ('delivered', 'failed') AND expires_at <= now() LIMIT {_PAGE_SIZE}
"""

LIST_TENANT_KEYS_SQL = f"""
SELECT user_id, id FROM turnkeep.webhook_deliveries WHERE user_id >= $1 AND user_id < $2 LIMIT {_PAGE_SIZE}
"""


class ClaimedDelivery(NamedTuple):
    user_id: bytes
    id: UUID
    event: WebhookEvent
    data: dict[str, Any]
    created_at: datetime
    attempt_count: int  # including this attempt


class DeliveryBacklog(NamedTuple):
    pending_count: int
    pending_age_seconds: float
    failed_count: int


async def list_due_webhooks(session: Session) -> list[UUID]:
    webhook_ids: list[UUID] = await session.fetchval(LIST_DUE_WEBHOOKS_SQL)
    return webhook_ids


async def claim_delivery(session: Session, webhook_id: UUID, lease: timedelta) -> ClaimedDelivery | None:
    """The delivery becomes due again after `lease`, unless its result has been saved."""
    row = await session.fetchrow(CLAIM_DELIVERY_SQL, webhook_id, lease)
    if row is None:
        return None
    data = msgspec.json.decode(row["data"])
    return ClaimedDelivery(row["user_id"], row["id"], row["event"], data, row["created_at"], row["attempt_count"])


async def save_success(session: Session, delivery: ClaimedDelivery, response_status: int | None) -> None:
    await session.execute(SAVE_SUCCESS_SQL, delivery.user_id, delivery.id, response_status, _compute_expiry())


async def save_failure(
    session: Session, delivery: ClaimedDelivery, response_status: int | None, error: str, retry_delay: timedelta | None
) -> None:
    """A `retry_delay` of None makes the failure final. This has no effect if the delivery has been claimed again."""
    arguments = delivery.user_id, delivery.id, delivery.attempt_count, response_status, error
    if retry_delay is None:
        await session.execute(SAVE_FINAL_FAILURE_SQL, *arguments, _compute_expiry())
    else:
        await session.execute(SCHEDULE_RETRY_SQL, *arguments, retry_delay)


async def list_deliveries(
    session: Session, webhook_id: UUID, status: DeliveryStatus | None, before: tuple[datetime, UUID] | None, limit: int
) -> list[WebhookDelivery]:
    """Return the newest deliveries that have `status`, or any status if it is None."""
    rows = [
        row
        for listed_status in ([status] if status else _STATUSES)
        for row in await _load_page(session, webhook_id, listed_status, before, limit)
    ]
    # A delivery whose status changed between the queries has two rows.
    deliveries = {row["id"]: _decode_delivery(row) for row in rows}.values()
    return sorted(deliveries, key=lambda delivery: (delivery.created_at, delivery.id), reverse=True)[:limit]


async def count_deliveries(session: Session, status: DeliveryStatus, webhook_id: UUID | None = None) -> int:
    """Count the deliveries of `webhook_id`, or of all tenants if it is None, up to `_MAX_COUNTED_ROWS`."""
    condition = f"status = '{status}'"  # a literal, so that the planner can use the partial indexes
    if webhook_id is None:
        return int(await session.fetchval(COUNT_DELIVERIES_SQL.format(condition=condition)))
    query = COUNT_DELIVERIES_SQL.format(condition=f"{condition} AND webhook_id = $1")
    return int(await session.fetchval(query, webhook_id))


async def measure_backlog(session: Session) -> DeliveryBacklog:
    """Measure the deliveries of all tenants."""
    return DeliveryBacklog(
        pending_count=await count_deliveries(session, "pending"),
        pending_age_seconds=await session.fetchval(GET_PENDING_AGE_SQL) or 0.0,
        failed_count=await count_deliveries(session, "failed"),
    )


async def requeue_delivery(session: Session, webhook_id: UUID, delivery_id: UUID) -> int:
    row = await session.fetchrow(GET_DELIVERY_SQL, delivery_id, webhook_id)
    if row is None:
        raise NotFound(f"The webhook has no delivery with the id {delivery_id}.", param="delivery")
    if row["status"] == "delivered":
        raise Conflict(
            f"Delivery {delivery_id} has succeeded, so its payload is no longer stored.",
            param="delivery",
            code="already_delivered",
        )
    return await _change_rows(session, REQUEUE_DELIVERIES_SQL, [row])


async def requeue_deliveries(session: Session, webhook_id: UUID) -> int:
    """Make the webhook's pending and failed deliveries due now, and return their count."""
    return await _change_all_rows(session, REQUEUE_DELIVERIES_SQL, webhook_id, ["pending", "failed"])


async def fail_pending_deliveries(session: Session, webhook_id: UUID) -> None:
    """Has no effect once a retry has enabled the webhook again."""
    await _change_all_rows(session, FAIL_DELIVERIES_SQL, webhook_id, ["pending"], _compute_expiry(), webhook_id)


async def delete_deliveries(session: Session, webhook_id: UUID) -> None:
    await _change_all_rows(session, DELETE_DELIVERIES_SQL, webhook_id, _STATUSES)


async def delete_expired_page(session: Session) -> bool:
    """Return whether any delivery was deleted."""
    rows = await session.fetch(LIST_EXPIRED_KEYS_SQL)
    return await _change_rows(session, DELETE_FINISHED_DELIVERIES_SQL, rows) > 0


async def delete_tenant_page(session: Session, tenant_id: int) -> bool:
    """Return whether any delivery was deleted."""
    rows = await session.fetch(LIST_TENANT_KEYS_SQL, *compute_user_id_bounds(tenant_id))
    return await _change_rows(session, DELETE_DELIVERIES_SQL, rows) > 0


async def _load_page(
    session: Session, webhook_id: UUID, status: DeliveryStatus, before: tuple[datetime, UUID] | None, limit: int
) -> list[Row]:
    return await session.fetch(LIST_DELIVERIES_SQL, webhook_id, status, *(before or (None, UUID(int=0))), limit)


async def _change_all_rows(
    session: Session, query: str, webhook_id: UUID, statuses: Iterable[DeliveryStatus], *arguments: object
) -> int:
    row_count = 0
    for status in statuses:
        before = None
        while rows := await _load_page(session, webhook_id, status, before, _PAGE_SIZE):
            row_count += await _change_rows(session, query, rows, *arguments)
            before = rows[-1]["created_at"], rows[-1]["id"]
    return row_count


async def _change_rows(session: Session, query: str, rows: list[Row], *arguments: object) -> int:
    """Run `query` with the user ids and the ids of `rows`, followed by `arguments`. Return the affected row count."""
    if not rows:
        return 0
    return parse_row_count(await session.execute(query, *extract_columns(rows, "user_id", "id"), *arguments))


def _compute_expiry() -> datetime:
    return datetime.now(UTC) + DELIVERY_RETENTION


def _decode_delivery(row: Row) -> WebhookDelivery:
    return WebhookDelivery(
        id=row["id"],
        event=row["event"],
        status=row["status"],
        data=row["data"] and msgspec.json.decode(row["data"]),
        created_at=row["created_at"],
        attempt_count=row["attempt_count"],
        attempted_at=row["attempted_at"],
        next_attempt_at=row["due_at"],
        response_status=row["response_status"],
        error=row["error"],
        expires_at=None if row["status"] == "pending" else row["expires_at"],
    )
