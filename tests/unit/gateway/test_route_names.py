"""A handler's name is public: it is the `route` metric label and the OpenAPI operationId."""

import pytest
from fastapi.routing import iter_route_contexts

from turnkeep_core.settings import Settings
from turnkeep_gateway.app import create_api

ROUTE_NAMES = {
    "POST /v1/chat/completions": "complete_chat",
    "GET /v1/models": "list_models",
    "POST /v1/responses": "create_response",
    "GET /v1/responses": "refuse_responses",
    "POST /v1/conversations": "refuse_responses",
    **{
        f"{method} /v1/{collection}/{{path:path}}": "refuse_responses"
        for method in ("GET", "POST", "DELETE")
        for collection in ("responses", "conversations")
    },
    "POST /v1/users/{user}/conversations/{conversation}/turns": "append_turn",
    "GET /v1/users/{user}/conversations/{conversation}/messages": "read_messages",
    "GET /v1/users/{user}/conversations/{conversation}/turns": "list_turns",
    "POST /v1/users/{user}/conversations/{conversation}/context": "read_context",
    "GET /v1/users/{user}/conversations/{conversation}/summary": "read_summary",
    "PUT /v1/users/{user}/conversations/{conversation}": "configure_conversation",
    "PATCH /v1/users/{user}/conversations/{conversation}": "update_conversation",
    "GET /v1/users/{user}/conversations/{conversation}": "read_conversation",
    "GET /v1/users/{user}/conversations": "list_conversations",
    "GET /v1/users": "list_users",
    "GET /v1/users/{user}": "read_user",
    "PATCH /v1/users/{user}": "configure_user",
    "GET /v1/users/{user}/memories": "list_memories",
    "POST /v1/users/{user}/memories": "add_memory",
    "PATCH /v1/users/{user}/memories/{id}": "update_memory",
    "DELETE /v1/users/{user}/memories/{id}": "erase_memory",
    "DELETE /v1/users/{user}/agents/{agent}": "erase_agent",
    "DELETE /v1/users/{user}/memories": "erase_memories",
    "GET /v1/users/{user}/facts": "list_facts",
    "PUT /v1/users/{user}/facts/{key}": "set_core_fact",
    "POST /v1/users/{user}/search": "search",
    "POST /v1/users/{user}/memories/search": "search_memories",
    "POST /v1/users/{user}/flush": "flush",
    "GET /v1/users/{user}/export": "export_user",
    "DELETE /v1/users/{user}": "erase_user",
    "DELETE /v1/users/{user}/conversations/{conversation}": "erase_conversation",
    "DELETE /v1/users/{user}/conversations/{conversation}/turns": "erase_turns",
    "DELETE /v1/users/{user}/conversations/{conversation}/turns/{seq}": "erase_turn",
    "DELETE /v1/users/{user}/facts/{key}": "erase_fact",
    "POST /v1/erasures": "erase_users",
    "GET /v1/erasures/{id}": "read_receipt",
    "GET /v1/erasures": "list_receipts",
    "POST /v1/cleanups": "start_cleanup",
    "GET /v1/cleanups": "list_cleanups",
    "GET /v1/cleanups/{id}": "read_cleanup",
    "DELETE /v1/cleanups/{id}": "cancel_cleanup",
    "POST /v1/webhooks": "create_webhook",
    "GET /v1/webhooks": "list_webhooks",
    "GET /v1/webhooks/{id}": "read_webhook",
    "DELETE /v1/webhooks/{id}": "delete_webhook",
    "GET /v1/webhooks/{id}/deliveries": "list_deliveries",
    "POST /v1/webhooks/{id}/deliveries/retry": "retry_deliveries",
    "POST /v1/webhooks/{id}/deliveries/{delivery}/retry": "retry_delivery",
    "GET /v1/settings": "read_settings",
    "PATCH /v1/settings": "change_settings",
    "GET /v1/jobs": "read_backlog",
    "GET /v1/jobs/dead-letters": "list_dead_letters",
    "POST /v1/jobs/dead-letters/retry": "retry_dead_letters",
    "POST /v1/jobs/dead-letters/{id}/retry": "retry_dead_letter",
    "GET /v1/tenant": "read_tenant",
    "GET /v1/activity": "read_activity",
    "GET /v1/users/{user}/diagnosis": "diagnose_user",
    "GET /healthz": "liveness",
    "GET /readyz": "readiness",
    "GET /metrics": "read_metrics",
}


@pytest.fixture(scope="module")
def application():
    return create_api(Settings(_env_file=None))


def test_metric_labels_are_stable(application):
    labels = {
        f"{method} {route.path}": route.endpoint.__name__
        for route in iter_route_contexts(application.routes)
        for method in route.methods
        if route.path.startswith("/v1/")
    }
    assert labels == {route: name for route, name in ROUTE_NAMES.items() if " /v1/" in route}


def test_operation_ids_are_stable(application):
    operation_ids = {
        f"{method.upper()} {path}": operation["operationId"]
        for path, operations in application.openapi()["paths"].items()
        for method, operation in operations.items()
    }
    assert operation_ids == {route: name for route, name in ROUTE_NAMES.items() if name != "refuse_responses"}
