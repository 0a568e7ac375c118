"""Authorization of every route: without a valid key, with an app key, and with another tenant's key."""

from unittest.mock import ANY

import httpx2

from tests.support.api import CONVERSATION_PATH, USER_PATH, build_user_message
from tests.support.provider import build_facts_reply
from tests.support.routes import list_routes
from tests.support.webhook_endpoint import build_refused_webhook
from turnkeep_core.domain.identifiers import ConversationRef, UserRef

SECRET = "plum-7731"
NIL_UUID = "00000000-0000-0000-0000-000000000000"

PUBLIC_ROUTES = {"GET /healthz", "GET /readyz", "GET /metrics"}
# An app key may call APP_KEY_ROUTES and the routes under /v1/users/{user}. Every other route requires an admin key.
APP_KEY_ROUTES = {"POST /v1/chat/completions", "POST /v1/responses", "GET /v1/models", "GET /v1/erasures/{id}"}

REQUEST_BODIES = {
    "POST /v1/chat/completions": {"messages": [build_user_message("What is my locker word?")]},
    "POST /v1/users/{user}/conversations/{conversation}/turns": {"messages": [build_user_message("Hello.")]},
    "POST /v1/users/{user}/conversations/{conversation}/context": {"input": "my locker word", "recall": True},
    "POST /v1/users/{user}/search": {"query": "locker word"},
    "POST /v1/users/{user}/memories/search": {"query": "locker word"},
    "PUT /v1/users/{user}/conversations/{conversation}": {"ttl_seconds": 5000},
    "PATCH /v1/users/{user}/conversations/{conversation}": {"title": "Other"},
    "POST /v1/responses": {"input": "What is my locker word?"},
    "PUT /v1/users/{user}/facts/{key}": {"value": "other"},
    "POST /v1/users/{user}/memories": {"text": "Has a cat"},
    "PATCH /v1/users/{user}/memories/{id}": {"pinned": False},
    "PATCH /v1/users/{user}": {"memory_enabled": False},
    "POST /v1/erasures": {"users": ["ann"]},
    "POST /v1/cleanups": {"idle_seconds": 0, "dry_run": False},
    "PATCH /v1/settings": {"window_overlap": 3},
}


async def call_route(client, route, resource_ids=None):
    resource_id = (resource_ids or {}).get(route.template.partition("/{id}")[0], NIL_UUID)
    url = route.template.format(
        user="ann", conversation="chat", seq=1, key="notes", agent="tutor", id=resource_id, delivery=NIL_UUID
    )
    bodies = REQUEST_BODIES | {"POST /v1/webhooks": build_refused_webhook(client)}
    body = bodies.get(repr(route), {}) if "requestBody" in route.operation else None
    return await client.request(route.method, url, json=body, headers={"X-User-Id": "ann", "X-Conversation-Id": "chat"})


async def test_only_health_and_metrics_routes_are_public(api):
    for headers in ({}, {"Authorization": "Bearer tk_unknown"}, {"Authorization": api.key}):
        async with httpx2.AsyncClient(base_url=api.url, headers=headers, verify=False) as unauthenticated_client:
            statuses = {
                repr(route): (await call_route(unauthenticated_client, route)).status_code
                for route in await list_routes(api)
            }
        assert {route for route, status in statuses.items() if status != 401} == PUBLIC_ROUTES


async def test_app_key_is_limited_to_single_user_routes(stack, api):
    app_client = await stack.create_client(await stack.create_key(api.tenant, "app"))
    for route in await list_routes(api):
        is_allowed = "{user}" in route.template or repr(route) in PUBLIC_ROUTES | APP_KEY_ROUTES
        status = (await call_route(app_client, route)).status_code
        assert status in ((200, 201, 202, 404) if is_allowed else (403,)), route


async def test_admin_key_cannot_read_or_modify_another_tenant(stack, api, provider):
    provider.extraction.responder = lambda call: build_facts_reply(("notes", SECRET, f"my locker word is {SECRET}"))
    await api.update_settings(summary_every=1)
    await api.append_exchange(f"Remember: my locker word is {SECRET}", metadata={"note": SECRET})
    await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": SECRET})
    await api.append_exchange("Hello.", path=f"/v1/users/{SECRET}/conversations/{SECRET}")
    await api.flush_user()
    conversation = ConversationRef.from_external_id(UserRef.from_external_id(api.tenant, "ann"), "chat")
    dead_letter_id = await stack.database.fetchval(
        """
        INSERT INTO turnkeep.dead_letters (user_id, conversation_id, job, seq, cause)
        VALUES ($1, $2, 'extract', 1, $3) RETURNING id
        """,
        conversation.user.id,
        conversation.id,
        SECRET,
    )
    resource_ids = {
        "/v1/erasures": (await api.erase_and_wait("/v1/users/bob"))["id"],
        "/v1/cleanups": (await api.request_json("POST", "/v1/cleanups", {"idle_seconds": 0}))["id"],
        "/v1/users/{user}/memories": (await api.request_json("POST", f"{USER_PATH}/memories", {"text": SECRET}))["id"],
        "/v1/webhooks": (await api.request_json("POST", "/v1/webhooks", build_refused_webhook(api)))["id"],
        "/v1/jobs/dead-letters": str(dead_letter_id),
    }

    async def read_tenant_state():
        list_paths = (
            f"{CONVERSATION_PATH}/turns",
            f"{USER_PATH}/facts",
            f"{USER_PATH}/memories",
            f"{USER_PATH}/conversations",
            "/v1/users",
            "/v1/jobs/dead-letters",
        )
        return [
            await api.get_context() | {"read_token": ANY},  # the token encodes the time of the read
            await api.request_json("GET", "/v1/settings"),
            *[await api.list_all(path) for path in list_paths],
        ]

    initial_state, other_tenant_api = await read_tenant_state(), await stack.create_tenant_client()
    assert ("notes", SECRET) in await api.list_facts()
    for route in await list_routes(api):
        response = await call_route(other_tenant_api, route, resource_ids)
        response_text = response.text
        if "{id}" in route.template:
            collection_path = route.template.partition("/{id}")[0]
            assert collection_path in resource_ids, f"resource_ids has no id for {route}"
            assert response.status_code == 404, route
            # The error echoes the requested id. It must otherwise be identical to the error for a nonexistent id.
            response_text = response_text.replace(resource_ids[collection_path], NIL_UUID)
            assert response_text == (await call_route(other_tenant_api, route)).text, route
        else:
            assert response.status_code in (200, 201, 202, 404), f"REQUEST_BODIES has no valid body for {route}"
        assert not [value for value in (SECRET, *resource_ids.values()) if value in response_text], route
    await other_tenant_api.flush_user()

    assert SECRET not in provider.chat.calls[0].text
    assert await read_tenant_state() == initial_state
