"""The router of every `/v1` route, and strict parsing of request bodies and query strings."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Query
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict
from starlette.datastructures import QueryParams
from starlette.types import Scope

from turnkeep.errors import BadRequest
from turnkeep_core.common import json_codec
from turnkeep_gateway.http.admission import PROXY_PATHS
from turnkeep_gateway.http.openapi import build_response_spec
from turnkeep_gateway.http.responses import MAX_PARAM_NAME_LENGTH, ErrorResponse

USER_PATH = "/users/{user}"
CONVERSATION_PATH = USER_PATH + "/conversations/{conversation}"


class RequestBody(BaseModel):
    """Rejects unknown fields, because ignoring a misspelled field would change the meaning of the request."""

    model_config = ConfigDict(extra="forbid", strict=True)


def parse_body(scope: Scope) -> Any:
    return json_codec.parse_untrusted_json(scope["body"]) if scope["body"] else {}


def create_router(tag: str) -> APIRouter:
    return APIRouter(
        prefix="/v1",
        tags=[tag],
        route_class=_StrictRoute,
        # This only documents the security scheme. RequestMiddleware authenticates the request.
        dependencies=[Depends(HTTPBearer(auto_error=False, scheme_name="key"))],
        responses={
            "4XX": build_response_spec("The request was rejected, and no data was changed", ErrorResponse),
            "5XX": build_response_spec("The service is unavailable or overloaded. Retry the request", ErrorResponse),
        },
    )


class _BufferedRequest(Request):
    """A request whose body `RequestMiddleware` has already read into the scope."""

    async def body(self) -> bytes:
        return self.scope["body"] or b"{}"

    async def json(self) -> Any:
        return self.scope["json"]


class _StrictRoute(APIRoute):
    """Parses the body as JSON regardless of its Content-Type, and rejects unknown query parameters."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        default_handler = super().get_route_handler()
        query_names = {field.alias for field in get_flat_params(self.dependant) if isinstance(field.field_info, Query)}

        async def handle_request(request: Request) -> Response:
            scope = request.scope
            if scope["path"] not in PROXY_PATHS:  # some SDKs add a parameter, such as Azure's `api-version`
                _validate_query_names(request.query_params, query_names)
            if request.method == "DELETE" and scope["body"].strip() not in (b"", b"{}"):
                raise BadRequest(
                    "A DELETE request must not have a body. Pass filters as query parameters.", param="body"
                )
            if self.body_field:
                scope["json"] = parse_body(scope)
                scope["headers"] = [(b"content-type", b"application/json"), *scope["headers"]]
            return await default_handler(_BufferedRequest(scope, request.receive))

        return handle_request


def _validate_query_names(query: QueryParams, allowed_names: set[str]) -> None:
    """Ignoring a misspelled filter would return or delete more data than the caller intended."""
    for name in query:
        if name not in allowed_names:
            param = name[:MAX_PARAM_NAME_LENGTH]
            allowed_text = ", ".join(sorted(allowed_names)) or "none"
            raise BadRequest(f"Unknown query parameter {param!r}. This route accepts: {allowed_text}.", param=param)
        if len(query.getlist(name)) > 1:
            raise BadRequest(f"Query parameter {name!r} is repeated.", param=name)
