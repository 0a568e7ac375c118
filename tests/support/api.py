"""The HTTP API for tests: message builders, and a client with a method for each common request."""

from urllib.parse import quote

import httpx2

from tests.support.waiting import TIMEOUT_SECONDS, wait_until


def build_user_message(text):
    return {"role": "user", "content": text}


def build_assistant_message(text):
    return {"role": "assistant", "content": text}


def build_tool_call_message(*ids, text=None):
    tool_calls = [
        {"id": id, "type": "function", "function": {"name": "look_up", "arguments": '{"q": 1}'}} for id in ids
    ]
    return {"role": "assistant", "content": text, "tool_calls": tool_calls}


def build_tool_result(id, text="found"):
    return {"role": "tool", "tool_call_id": id, "content": text}


def get_contents(messages):
    return [message["content"] for message in messages]


def build_path(user="ann", conversation=None):
    user_path = f"/v1/users/{quote(user, safe='')}"
    return user_path if conversation is None else f"{user_path}/conversations/{quote(conversation, safe='')}"


USER_PATH, CONVERSATION_PATH = build_path("ann"), build_path("ann", "chat")


class ApiClient(httpx2.AsyncClient):
    """A client for one gateway, with one tenant's key."""

    def __init__(self, url, key, tenant=None):
        super().__init__(
            base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=TIMEOUT_SECONDS, verify=False
        )
        self.url, self.key, self.tenant = url, key, tenant

    async def request_json(self, method, url, body=None, **options):
        response = await self.request(method, url, json=body, **options)
        assert response.is_success, f"{method} {url}: {response.status_code} {response.text}"
        return response.json()

    async def append_turn(self, *messages, path=CONVERSATION_PATH, key=None, **fields):
        headers = {"Idempotency-Key": key} if key else {}
        return (await self.request_json("POST", f"{path}/turns", {"messages": messages, **fields}, headers=headers))[
            "seq"
        ]

    async def append_exchange(self, text, reply="Noted.", **options):
        return await self.append_turn(build_user_message(text), build_assistant_message(reply), **options)

    async def get_messages(self, path=CONVERSATION_PATH, last=20):
        return (await self.request_json("GET", f"{path}/messages?last={last}"))["messages"]

    async def get_context(self, path=CONVERSATION_PATH, **fields):
        return await self.request_json("POST", f"{path}/context", fields)

    async def list_all(self, url, **query):
        items, cursor = [], {}
        while True:
            page = await self.request_json("GET", url, params=query | cursor)
            items += page["data"]
            if page["next"] is None:
                return items
            cursor = {"cursor": page["next"]}

    async def list_turns(self, path=CONVERSATION_PATH):
        return await self.list_all(f"{path}/turns")

    async def list_facts(self, path=USER_PATH, **query):
        return [(fact["key"], fact["value"]) for fact in await self.list_all(f"{path}/facts", **query)]

    async def list_memories(self, path=USER_PATH, **query):
        return await self.list_all(f"{path}/memories", **query)

    async def list_memory_texts(self, path=USER_PATH, **query):
        return sorted(memory["text"] for memory in await self.list_memories(path, **query))

    async def flush_user(self, path=USER_PATH):
        """The request times out after 30 s, which a loaded machine can exceed, so it is repeated."""

        async def get_final_response():
            response = await self.post(f"{path}/flush")
            return None if response.status_code == 504 else response

        response = await wait_until(get_final_response)
        assert response.is_success, response.text

    async def update_settings(self, **settings):
        return await self.request_json("PATCH", "/v1/settings", settings)

    async def wait_for_receipt(self, receipt):
        async def get_finished_receipt():
            current_receipt = await self.request_json("GET", f"/v1/erasures/{receipt['id']}")
            return current_receipt["status"] == "done" and current_receipt

        return await wait_until(get_finished_receipt)

    async def erase_and_wait(self, url):
        """Send a DELETE to `url`, and return its receipt once the status is `done`."""
        return await self.wait_for_receipt(await self.request_json("DELETE", url))
