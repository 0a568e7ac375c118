"""Dispatches the hot routes directly, because FastAPI's routing and dependency injection cost more than the handlers.

The handlers are the same functions that FastAPI documents, and arguments are validated in FastAPI's order: JSON syntax,
path ids, then body fields. A request with an empty path segment or an unusual query string falls back to FastAPI.
"""

from collections.abc import Awaitable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from turnkeep import limits
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_gateway.http.routing import parse_body
from turnkeep_gateway.routes import chat_completions, context, turns

_DEFAULT_MESSAGES_QUERY = b"last=%d" % turns.DEFAULT_MESSAGE_COUNT


def match_route(scope: Scope, headers: dict[bytes, bytes]) -> Awaitable[Response] | None:
    """Return the handler's coroutine, or None if the request must go through FastAPI's router."""
    services = scope["state"]["services"]
    match scope["method"], scope["path"].split("/"):
        case _ if "//" in scope["path"]:
            return None
        case "GET", ["", "v1", "users", user, "conversations", conversation, "messages"]:
            name, _, value = (scope["query_string"] or _DEFAULT_MESSAGES_QUERY).partition(b"=")
            if name == b"last" and value.isdigit() and len(value) < 9 and int(value) <= limits.MAX_LAST_MESSAGES:
                scope["endpoint"] = turns.read_messages
                return turns.read_messages(services, _resolve_conversation(scope, user, conversation), int(value))
        case "POST", ["", "v1", "users", *_] if scope["query_string"]:
            return None
        case "POST", ["", "v1", "users", user, "conversations", conversation, "turns"]:
            scope["endpoint"] = turns.append_turn
            body = parse_body(scope)
            return turns.append_turn(
                services,
                _resolve_conversation(scope, user, conversation),
                turns.AppendTurnRequest.model_validate(body),
                _get_header(headers, b"idempotency-key"),
                _get_header(headers, b"x-timezone"),
            )
        case "POST", ["", "v1", "users", user, "conversations", conversation, "context"]:
            scope["endpoint"] = context.read_context
            body = parse_body(scope)
            return context.read_context(
                services, _resolve_conversation(scope, user, conversation), context.ContextRequest.model_validate(body)
            )
        case "POST", ["", "v1", "chat", "completions"]:
            scope["endpoint"] = chat_completions.complete_chat
            return chat_completions.complete_chat(Request(scope))
        case "POST", ["", "v1", "responses"]:
            scope["endpoint"] = chat_completions.create_response
            return chat_completions.create_response(Request(scope))
    return None


def _get_header(headers: dict[bytes, bytes], name: bytes) -> str | None:
    return headers[name].decode("latin-1") if name in headers else None


def _resolve_conversation(scope: Scope, user_external_id: str, conversation_external_id: str) -> ConversationRef:
    user = UserRef.from_external_id(scope["caller"].tenant, user_external_id)
    return ConversationRef.from_external_id(user, conversation_external_id)
