"""The span of each API request. This middleware is installed only if tracing is on."""

from http import HTTPMethod

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from starlette.types import ASGIApp, Receive, Scope, Send

from turnkeep_core.observability import tracing
from turnkeep_core.observability.tracing.span import Span
from turnkeep_gateway.http.middleware import is_api_request

_TRACE_HEADERS = (b"traceparent", b"tracestate")


class TracingMiddleware:
    """Wraps `RequestMiddleware`, which leaves the handler, the status and the request id in the scope."""

    def __init__(self, app: ASGIApp, api: FastAPI) -> None:
        self._app = app
        # A span has the route's template and never the request's path, which contains ids.
        self._templates = {route.endpoint: route.path for route in iter_route_contexts(api.routes)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not is_api_request(scope):
            return await self._app(scope, receive, send)
        method = scope["method"] if scope["method"] in HTTPMethod else "_OTHER"
        carrier = {name.decode(): value.decode("latin-1") for name, value in scope["headers"] if name in _TRACE_HEADERS}
        with tracing.start_server_span(method, {"http.request.method": method}, carrier) as span:
            try:
                await self._app(scope, receive, send)
            finally:
                self._describe_request(span, method, scope)

    def _describe_request(self, span: Span, method: str, scope: Scope) -> None:
        if template := self._templates.get(scope.get("endpoint")):
            span.set_name(f"{method} {template}")
            span.set_attributes({"http.route": template})
        span.set_attributes({"turnkeep.request_id": scope["request_id_header"][1].decode()})
        span.set_http_status(scope["status"])
