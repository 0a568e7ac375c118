"""A webhook endpoint on loopback, which records its requests and verifies them with the official library."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

import standardwebhooks
from aiohttp import web

from tests.support.waiting import wait_until

ALL_EVENTS = ["memory.changed", "erasure.completed", "cleanup.completed"]


def build_refused_webhook(client):
    """A webhook whose deliveries stay pending: its URL is the gateway's, and the shared stack allows no such host."""
    return {"url": str(client.base_url), "events": ["memory.changed"]}


class ReceivedRequest(NamedTuple):
    target: str  # the path and the query string, without decoding
    headers: dict
    body: bytes


class WebhookEndpoint:
    """Responds with `status` and `response_headers` once `is_responding` is set."""

    def __init__(self):
        self.requests = []
        self.status, self.response_headers = 204, {}
        self.is_responding = asyncio.Event()
        self.is_responding.set()
        self.secret = self.webhook_path = None

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._handle_request))
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.port = self._runner.addresses[0][1]
        with suppress(OSError):  # the machine may lack IPv6
            await web.TCPSite(self._runner, "::1", self.port).start()
        self.url = f"http://127.0.0.1:{self.port}/events"
        return self

    async def __aexit__(self, *exc_info):
        self.is_responding.set()
        await self._runner.cleanup()

    async def create_webhook(self, api, events=ALL_EVENTS):
        webhook = await api.request_json("POST", "/v1/webhooks", {"url": self.url, "events": events})
        self.secret, self.webhook_path = webhook["secret"], f"/v1/webhooks/{webhook['id']}"
        self._api = api
        return webhook

    def list_events(self):
        verifier = standardwebhooks.Webhook(self.secret)
        return [verifier.verify(request.body, request.headers) for request in self.requests]

    async def list_deliveries(self, **query):
        return await self._api.list_all(f"{self.webhook_path}/deliveries", **query)

    async def wait_for_deliveries(self, status):
        return await wait_until(lambda: self.list_deliveries(status=status))

    async def collect_data(self, event_type):
        """Wait until every committed event is delivered, and return the `data` of those of `event_type`, in order."""

        async def is_drained():
            return not await self.list_deliveries(status="pending")

        await wait_until(is_drained)
        events = sorted(self.list_events(), key=lambda event: event["timestamp"])
        return [event["data"] for event in events if event["type"] == event_type]

    async def _handle_request(self, request):
        self.requests.append(ReceivedRequest(request.raw_path, dict(request.headers), await request.read()))
        status = self.status
        await self.is_responding.wait()
        return web.Response(status=status, headers=self.response_headers)
