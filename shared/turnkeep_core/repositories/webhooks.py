"""A tenant's webhooks: the endpoints that receive its events."""

import base64
import secrets
from dataclasses import dataclass, field
from uuid import UUID

from turnkeep import limits
from turnkeep.errors import BadRequest, NotFound, Unauthorized
from turnkeep.models import CreatedWebhook, Webhook, WebhookEvent
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.domain.webhooks import validate_url
from turnkeep_core.postgres.database import Database, Row, Session
from turnkeep_core.repositories import webhook_deliveries

_SECRET_BYTES = 32
_WEBHOOK_COLUMNS = "id, url, events, created_at, disabled_at"

LOCK_TENANT_SQL = "SELECT name FROM turnkeep.tenants WHERE id = $1 FOR NO KEY UPDATE"

CREATE_WEBHOOK_SQL = f"""
INSERT INTO turnkeep.webhooks (tenant_id, url, events, secret) VALUES ($1, $2, $3, $4) RETURNING {_WEBHOOK_COLUMNS}
"""
LIST_WEBHOOKS_SQL = f"SELECT {_WEBHOOK_COLUMNS} FROM turnkeep.webhooks WHERE tenant_id = $1 ORDER BY created_at, id"
GET_WEBHOOK_SQL = f"SELECT {_WEBHOOK_COLUMNS} FROM turnkeep.webhooks WHERE (tenant_id, id) = ($1, $2)"
DELETE_WEBHOOK_SQL = "DELETE FROM turnkeep.webhooks WHERE id = $1"
DELETE_TENANT_WEBHOOKS_SQL = "DELETE FROM turnkeep.webhooks WHERE tenant_id = $1"
ENABLE_WEBHOOK_SQL = "UPDATE turnkeep.webhooks SET disabled_at = NULL WHERE id = $1 AND disabled_at IS NOT NULL"
DISABLE_WEBHOOK_SQL = "UPDATE turnkeep.webhooks SET disabled_at = now() WHERE id = $1 AND disabled_at IS NULL"
FIND_ENDPOINT_SQL = "SELECT url, secret, disabled_at IS NULL AS is_enabled FROM turnkeep.webhooks WHERE id = $1"


@dataclass(frozen=True)
class Endpoint:
    url: str = field(repr=False)  # its query string may hold a token
    secret: str = field(repr=False)
    is_enabled: bool


async def create_webhook(database: Database, tenant: Tenant, url: str, events: list[WebhookEvent]) -> CreatedWebhook:
    validate_url(url)
    secret = "whsec_" + base64.b64encode(secrets.token_bytes(_SECRET_BYTES)).decode()
    async with database.open_transaction() as session:
        if await session.fetchval(LOCK_TENANT_SQL, tenant.id) is None:
            raise Unauthorized("This key's tenant has been deleted.")
        if len(await session.fetch(LIST_WEBHOOKS_SQL, tenant.id)) >= limits.MAX_WEBHOOKS:
            raise BadRequest(f"The tenant has reached the limit of {limits.MAX_WEBHOOKS} webhooks. Delete one first.")
        row = await session.fetchrow(CREATE_WEBHOOK_SQL, tenant.id, url, list(dict.fromkeys(events)), secret)
    assert row
    return CreatedWebhook(**row, pending_count=0, failed_count=0, secret=secret)


async def list_webhooks(session: Session, tenant: Tenant) -> list[Webhook]:
    return [await _decode_with_counts(session, row) for row in await session.fetch(LIST_WEBHOOKS_SQL, tenant.id)]


async def get_webhook(session: Session, tenant: Tenant, webhook_id: UUID) -> Webhook:
    return await _decode_with_counts(session, await require_webhook(session, tenant, webhook_id))


async def require_webhook(session: Session, tenant: Tenant, webhook_id: UUID) -> Row:
    row = await session.fetchrow(GET_WEBHOOK_SQL, tenant.id, webhook_id)
    if row is None:
        raise NotFound(f"No webhook has the id {webhook_id}.", param="id")
    return row


async def delete_webhook(database: Database, tenant: Tenant, webhook_id: UUID) -> Webhook:
    """Also delete its deliveries, including those that are pending."""
    webhook = await get_webhook(database, tenant, webhook_id)
    await database.execute(DELETE_WEBHOOK_SQL, webhook_id)
    await webhook_deliveries.delete_deliveries(database, webhook_id)
    return webhook


async def retry_deliveries(database: Database, tenant: Tenant, webhook_id: UUID, delivery_id: UUID | None) -> int:
    """Enable the webhook, and make `delivery_id` due. If it is None, make all undelivered events due.

    Return the number of deliveries.
    """
    await require_webhook(database, tenant, webhook_id)
    if delivery_id is None:
        await database.execute(ENABLE_WEBHOOK_SQL, webhook_id)
        return await webhook_deliveries.requeue_deliveries(database, webhook_id)
    async with database.open_transaction() as session:
        await session.execute(ENABLE_WEBHOOK_SQL, webhook_id)
        return await webhook_deliveries.requeue_delivery(session, webhook_id, delivery_id)


async def find_endpoint(session: Session, webhook_id: UUID) -> Endpoint | None:
    row = await session.fetchrow(FIND_ENDPOINT_SQL, webhook_id)
    return Endpoint(**row) if row else None


async def disable_webhook(session: Session, webhook_id: UUID) -> None:
    await session.execute(DISABLE_WEBHOOK_SQL, webhook_id)


async def erase_tenant_webhooks(session: Session, tenant_id: int) -> bool:
    """Delete the tenant's webhooks or, if it has none, a page of its deliveries. Return whether there were any."""
    if await session.fetch(LIST_WEBHOOKS_SQL, tenant_id):
        await session.execute(DELETE_TENANT_WEBHOOKS_SQL, tenant_id)
        return True
    return await webhook_deliveries.delete_tenant_page(session, tenant_id)


async def _decode_with_counts(session: Session, row: Row) -> Webhook:
    return Webhook(
        **row,
        pending_count=await webhook_deliveries.count_deliveries(session, "pending", row["id"]),
        failed_count=await webhook_deliveries.count_deliveries(session, "failed", row["id"]),
    )
