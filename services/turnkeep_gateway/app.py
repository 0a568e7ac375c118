"""The ASGI application: routers, lifespan, OpenAPI document and exception handlers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from turnkeep.errors import BadRequest, NotFound, TurnkeepError
from turnkeep_core.application.container import open_services
from turnkeep_core.common import gc_tuning
from turnkeep_core.observability import tracing
from turnkeep_core.observability.logging import configure_logging
from turnkeep_core.settings import Settings, load_settings
from turnkeep_gateway import activity_reporter, console, fast_path, mcp
from turnkeep_gateway.http.admission import MCP_PATH
from turnkeep_gateway.http.middleware import RequestMiddleware
from turnkeep_gateway.http.openapi import RESPONSE_SCHEMAS
from turnkeep_gateway.http.responses import JsonResponse, build_error_response, convert_validation_errors
from turnkeep_gateway.routes import (
    chat_completions,
    cleanups,
    context,
    conversations,
    diagnosis,
    erasures,
    export,
    facts,
    flush,
    health,
    jobs,
    memories,
    metrics,
    search,
    settings,
    tenant,
    turns,
    webhooks,
)
from turnkeep_gateway.tracing import TracingMiddleware

# /docs lists the routes in this order.
_CLIENT_MODULES = (chat_completions, turns, context, conversations, memories, facts, search, flush, export, erasures)
_OPERATOR_MODULES = (cleanups, webhooks, settings, jobs, tenant, diagnosis, health, metrics, console)

_HANDLED_ERROR_TYPES = (TurnkeepError, HTTPException, RequestValidationError, Exception)

_API_DESCRIPTION = """
The memory backend for chat products. Send `Authorization: Bearer KEY` with every request under `/v1`.

You choose the user and conversation ids, and percent-encode them in URLs. Users and conversations are created by
their first write.
"""


class _TurnkeepApi(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["schemas"].update(RESPONSE_SCHEMAS)
        return document


def create_app() -> ASGIApp:
    """The application factory that uvicorn calls in each gateway process."""
    process_settings = load_settings()
    configure_logging(process_settings.log_level)
    tracing.start_tracing("turnkeep-gateway")
    api = create_api(process_settings)
    app = RequestMiddleware(api, fast_path.match_route)
    return TracingMiddleware(app, api) if tracing.is_enabled() else app


def create_api(process_settings: Settings) -> FastAPI:
    """Create the FastAPI application. Its routes under `/v1` must be wrapped in `RequestMiddleware`."""

    @asynccontextmanager
    async def manage_lifespan(_api: FastAPI) -> AsyncIterator[dict[str, object]]:
        async with (
            open_services(process_settings) as services,
            chat_completions.open_proxy_state(services) as proxy_state,
            activity_reporter.run_reporter(services.database),
        ):
            gc_tuning.freeze_gc()
            yield {
                "services": services,
                "backlog_collector": metrics.BacklogCollector(services.database),
                **proxy_state,
            }
        tracing.stop_tracing()  # uvicorn ends the process with a signal, so `atexit` handlers would not run

    api = _TurnkeepApi(
        title="Turnkeep",
        version=version("turnkeep"),
        description=_API_DESCRIPTION,
        lifespan=manage_lifespan,
        docs_url=None,  # the console package serves /docs, without a CDN
        redoc_url=None,
        redirect_slashes=False,  # a redirect would make `DELETE .../turns/`, with an empty seq, erase every turn
        # FastAPI's own telemetry records paths and exception messages, which contain ids and text.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(_HANDLED_ERROR_TYPES, _handle_exception),
    )
    for module in (*_CLIENT_MODULES, *_OPERATOR_MODULES, mcp):
        api.include_router(module.router)
    return api


async def _handle_exception(request: Request, error: Exception) -> JsonResponse:
    if isinstance(error, TurnkeepError):
        return build_error_response(error, is_json_rpc=request.scope["path"] == MCP_PATH)
    if isinstance(error, RequestValidationError):
        # FastAPI prefixes each location with its source, such as "body" or "query".
        field_errors = [field_error | {"loc": field_error["loc"][1:]} for field_error in error.errors()]
        return build_error_response(convert_validation_errors(field_errors))
    if not isinstance(error, HTTPException):
        raise error  # to `RequestMiddleware`. By default, Starlette would first send a plain-text 500
    if error.status_code == 404 and "//" not in request.scope["path"]:
        return build_error_response(NotFound("No route matches the request path. See /docs for the routes."))
    if error.status_code == 404:
        return build_error_response(BadRequest("The path contains an empty id. Ids have no default.", param="path"))
    response = build_error_response(BadRequest(f"{error.detail}. See /docs for the routes."))
    response.status_code = error.status_code
    response.headers.update(error.headers or {})
    return response
