"""Webhooks and their deliveries. Every route requires an admin key."""

from typing import Annotated
from uuid import UUID

from fastapi import Query
from pydantic import Field

from turnkeep.models import CreatedWebhook, DeliveryStatus, Page, RetryResult, Webhook, WebhookDelivery, WebhookEvent
from turnkeep_core.repositories import webhook_deliveries, webhooks
from turnkeep_gateway.http.dependencies import DEFAULT_PAGE_SIZE, AdminTenantDep, CursorQuery, LimitQuery, ServicesDep
from turnkeep_gateway.http.openapi import document_response
from turnkeep_gateway.http.pagination import CursorTime, build_page_response, decode_cursor
from turnkeep_gateway.http.responses import JsonResponse
from turnkeep_gateway.http.routing import RequestBody, create_router

router = create_router("Webhooks")


class WebhookRequest(RequestBody):
    url: str = Field(description="The endpoint that receives the events.", examples=["http://localhost:9000/turnkeep"])
    events: list[WebhookEvent] = Field(min_length=1, examples=[["erasure.completed"]])


@router.post("/webhooks", **document_response(CreatedWebhook, 201))
async def create_webhook(services: ServicesDep, tenant: AdminTenantDep, body: WebhookRequest) -> JsonResponse:
    """Creates a webhook, which receives every later event. Only this response has its secret. Requires an admin key."""
    return JsonResponse(await webhooks.create_webhook(services.database, tenant, body.url, body.events), 201)


@router.get("/webhooks", **document_response(Page[Webhook]))
async def list_webhooks(services: ServicesDep, tenant: AdminTenantDep) -> JsonResponse:
    """Lists all webhooks, oldest first. Requires an admin key."""
    return JsonResponse(Page(await webhooks.list_webhooks(services.database, tenant), None))


@router.get("/webhooks/{id}", **document_response(Webhook))
async def read_webhook(services: ServicesDep, tenant: AdminTenantDep, id: UUID) -> JsonResponse:
    """Returns a webhook, with its counts of pending and failed deliveries. Requires an admin key."""
    return JsonResponse(await webhooks.get_webhook(services.database, tenant, id))


@router.delete("/webhooks/{id}", **document_response(Webhook))
async def delete_webhook(services: ServicesDep, tenant: AdminTenantDep, id: UUID) -> JsonResponse:
    """Deletes a webhook and its deliveries, including those that are pending. Requires an admin key."""
    return JsonResponse(await webhooks.delete_webhook(services.database, tenant, id))


@router.get("/webhooks/{id}/deliveries", **document_response(Page[WebhookDelivery]))
async def list_deliveries(
    services: ServicesDep,
    tenant: AdminTenantDep,
    id: UUID,
    status: Annotated[DeliveryStatus | None, Query(description="Return only the deliveries with this status.")] = None,
    cursor: CursorQuery = None,
    limit: LimitQuery = DEFAULT_PAGE_SIZE,
) -> JsonResponse:
    """Lists a webhook's deliveries, newest first. Requires an admin key."""
    before = decode_cursor(cursor, tuple[CursorTime, UUID])
    await webhooks.require_webhook(services.database, tenant, id)
    deliveries = await webhook_deliveries.list_deliveries(services.database, id, status, before, limit + 1)
    return build_page_response(deliveries, limit, lambda delivery: (delivery.created_at, delivery.id))


@router.post("/webhooks/{id}/deliveries/retry", **document_response(RetryResult, 202))
async def retry_deliveries(services: ServicesDep, tenant: AdminTenantDep, id: UUID) -> JsonResponse:
    """Enables the webhook, and sends all of its failed and pending deliveries now. Requires an admin key."""
    return JsonResponse(RetryResult(await webhooks.retry_deliveries(services.database, tenant, id, None)), 202)


@router.post("/webhooks/{id}/deliveries/{delivery}/retry", **document_response(RetryResult, 202))
async def retry_delivery(services: ServicesDep, tenant: AdminTenantDep, id: UUID, delivery: UUID) -> JsonResponse:
    """Enables the webhook, and sends one failed or pending delivery now. Requires an admin key."""
    return JsonResponse(RetryResult(await webhooks.retry_deliveries(services.database, tenant, id, delivery)), 202)
