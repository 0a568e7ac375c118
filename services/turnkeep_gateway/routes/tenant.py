"""A tenant's name and activity, for the console's overview page. Every route requires an admin key."""

from datetime import timedelta
from typing import Annotated

import msgspec
from fastapi import Query

from turnkeep_core.repositories import activity
from turnkeep_core.repositories.activity import ActivityHistory
from turnkeep_gateway.http.dependencies import AdminTenantDep, ServicesDep
from turnkeep_gateway.http.openapi import document_response
from turnkeep_gateway.http.responses import JsonResponse
from turnkeep_gateway.http.routing import create_router

router = create_router("Operations")


class TenantResponse(msgspec.Struct):
    name: str


@router.get("/tenant", **document_response(TenantResponse))
async def read_tenant(tenant: AdminTenantDep) -> JsonResponse:
    """Returns the name of the tenant that owns the API key. Requires an admin key."""
    return JsonResponse(TenantResponse(tenant.name))


@router.get("/activity", **document_response(ActivityHistory))
async def read_activity(
    services: ServicesDep,
    tenant: AdminTenantDep,
    minutes: Annotated[int, Query(ge=1, le=activity.ACTIVITY_RETENTION // timedelta(minutes=1))] = 60,
) -> JsonResponse:
    """Returns a time series of the tenant's requests, backlog and model tokens. Requires an admin key."""
    return JsonResponse(await activity.load_activity_history(services.database, tenant, minutes))
