"""The committed `openapi.json` matches the gateway, and describes its real responses."""

import json

from jsonschema import Draft202012Validator

from tests.support.api import build_assistant_message, build_user_message
from tests.support.dead_letters import create_dead_letter
from tests.support.openapi import OPENAPI_PATH
from tests.support.webhook_endpoint import build_refused_webhook

DOCUMENT = json.loads(OPENAPI_PATH.read_text(encoding="utf-8"))
USER = "/v1/users/{user}"
CONVERSATION = USER + "/conversations/{conversation}"
WEBHOOK = "/v1/webhooks/{id}"


class ValidatingClient:
    """Validates each response against the document, and records which operations have succeeded."""

    def __init__(self, api):
        self._api = api
        self.covered_operations = set()

    async def send_request(self, method, template, body=None, *, expected_status=None, **path_parameters):
        path = template.format(**{"user": "ann", "conversation": "chat"} | path_parameters)
        response = await self._api.request(method, path, json=body)
        if expected_status:
            assert response.status_code == expected_status
        else:
            assert response.is_success, response.text
            self.covered_operations.add((method, template))

        responses = DOCUMENT["paths"][template][method.lower()]["responses"]
        content = (responses.get(str(response.status_code)) or responses[f"{response.status_code // 100}XX"])["content"]
        if response.headers["content-type"].startswith("application/json"):
            schema = content["application/json"]["schema"] | {"components": DOCUMENT["components"]}
            Draft202012Validator(schema).validate(response.json())
            return response.json()
        assert response.headers["content-type"].partition(";")[0] in content
        return None


async def test_the_committed_document_is_current(api):
    assert await api.request_json("GET", "/openapi.json") == DOCUMENT, "Run `make openapi`."


async def test_a_real_response_of_every_operation_matches_the_document(api, provider):
    client = ValidatingClient(api)
    send = client.send_request
    await create_dead_letter(api, provider)
    (dead_letter,) = (await send("GET", "/v1/jobs/dead-letters"))["data"]
    await send("POST", "/v1/jobs/dead-letters/{id}/retry", id=dead_letter["id"])
    await send("POST", "/v1/jobs/dead-letters/retry")

    await send("PATCH", "/v1/settings", {"summary_every": 1})
    await send("PUT", CONVERSATION, {"metadata": {"title": "Travel"}})
    await send("PATCH", CONVERSATION, {"title": "Travel"})
    messages = [build_user_message("Which ferry sails to Madeira?"), build_assistant_message("The night ferry.")]
    await send("POST", CONVERSATION + "/turns", {"messages": messages, "id": "ferry", "metadata": {"rating": 5}})
    await send("PUT", USER + "/facts/{key}", {"value": "premium"}, key="plan")
    memory = await send("POST", USER + "/memories", {"text": "Has a cat"})
    await send("PATCH", USER + "/memories/{id}", {"text": "Has two cats"}, id=memory["id"])
    await send("PATCH", USER, {"memory_enabled": True})
    await send("POST", USER + "/flush")
    await send("POST", USER + "/search", {"query": "ferry"})
    await send("POST", USER + "/memories/search", {"query": "premium"})
    await send("POST", CONVERSATION + "/context", {"input": "ferry to Madeira", "recall": True}, conversation="other")
    await send("POST", CONVERSATION + "/context")
    api.headers.update({"X-User-Id": "ann", "X-Conversation-Id": "chat"})
    await send("POST", "/v1/chat/completions", {"messages": messages[:1]})
    await send("POST", "/v1/chat/completions", {"messages": messages[:1], "stream": True})
    await send("POST", "/v1/responses", {"input": "Hello."})

    webhook = await send("POST", "/v1/webhooks", build_refused_webhook(api))
    await send("PUT", USER + "/facts/{key}", {"value": "free"}, key="plan")
    delivery, *_ = (await send("GET", WEBHOOK + "/deliveries", id=webhook["id"]))["data"]
    await send("POST", WEBHOOK + "/deliveries/{delivery}/retry", id=webhook["id"], delivery=delivery["id"])
    await send("POST", WEBHOOK + "/deliveries/retry", id=webhook["id"])
    await send("GET", WEBHOOK, id=webhook["id"])
    await send("DELETE", WEBHOOK, id=webhook["id"])

    cleanup = await send("POST", "/v1/cleanups", {"idle_seconds": 86_400, "dry_run": False})
    await send("GET", "/v1/cleanups/{id}", id=cleanup["id"])
    await send("DELETE", "/v1/cleanups/{id}", id=cleanup["id"])
    (receipt,) = (await send("POST", "/v1/erasures", {"users": ["bob"]}))["data"]
    await send("GET", "/v1/erasures/{id}", id=receipt["id"])
    for template, operations in DOCUMENT["paths"].items():
        if "get" in operations and "{id}" not in template:
            await send("GET", template)

    await send("DELETE", CONVERSATION + "/turns/{seq}", seq=1)
    await send("DELETE", USER + "/agents/{agent}", agent="tutor")
    await send("DELETE", USER + "/facts/{key}", key="plan")
    await send("DELETE", USER + "/memories/{id}", id=memory["id"])
    for template in (USER + "/memories", CONVERSATION + "/turns", CONVERSATION, USER):
        await send("DELETE", template)
    await send("GET", CONVERSATION, expected_status=404)
    await send("POST", CONVERSATION + "/turns", {"messages": []}, expected_status=400)

    documented_operations = {(method.upper(), path) for path, item in DOCUMENT["paths"].items() for method in item}
    assert client.covered_operations == documented_operations
