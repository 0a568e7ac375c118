"""JSON responses, and error responses in OpenAI's format."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from starlette.responses import Response

from turnkeep.errors import BadRequest, TurnkeepError
from turnkeep_core.common import json_codec

# A caller-supplied field or parameter name is truncated to this length in an error response.
MAX_PARAM_NAME_LENGTH = 64

_CONTENT_TYPE_HEADER = (b"content-type", b"application/json")
_JSON_RPC_SERVER_ERROR_CODE = -32000


class JsonResponse(Response):
    def __init__(self, content: object, status: int = 200) -> None:
        # `Response.__init__` is skipped, because it is slower than the JSON encoding itself.
        self.body = body = json_codec.encode_json(content)
        self.status_code = status
        self.background = None
        self.raw_headers = [_CONTENT_TYPE_HEADER, (b"content-length", b"%d" % len(body))]


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    code: str
    param: str | None


class ErrorResponse(msgspec.Struct):
    error: ErrorDetail


def build_error_response(error: TurnkeepError, *, is_json_rpc: bool = False) -> JsonResponse:
    """MCP clients show the message of an error only if it is in JSON-RPC's format."""
    detail = ErrorDetail(message=error.message, type=error.type, code=error.code, param=error.param)
    response = JsonResponse(_build_json_rpc_error(detail) if is_json_rpc else ErrorResponse(detail), error.status)
    if error.retry_after:
        response.raw_headers.append((b"retry-after", b"%d" % error.retry_after))
    if error.status == 409:  # the OpenAI SDKs retry a 409 by default
        response.raw_headers.append((b"x-should-retry", b"false"))
    if error.status == 401:
        response.raw_headers.append((b"www-authenticate", b"Bearer"))
    return response


def convert_validation_errors(errors: Sequence[Mapping[str, Any]]) -> BadRequest:
    """Convert the first of pydantic's `errors` to a `BadRequest` whose `param` is the field's path."""
    error = errors[0]
    field_path = "".join(
        f"[{segment}]" if isinstance(segment, int) else f".{segment[:MAX_PARAM_NAME_LENGTH]}"
        for segment in error["loc"]
    ).lstrip(".")
    if not field_path:
        return BadRequest("The request body must be a JSON object that matches this route's schema.", param="body")
    reason = "unknown field" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
    return BadRequest(f"{field_path}: {reason}.", param=field_path)


def _build_json_rpc_error(detail: ErrorDetail) -> dict[str, object]:
    error = {"code": _JSON_RPC_SERVER_ERROR_CODE, "message": detail.message, "data": detail}
    return {"jsonrpc": "2.0", "id": None, "error": error}
