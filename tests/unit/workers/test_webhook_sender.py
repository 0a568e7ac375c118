"""The address check. Every server is on loopback, and the resolver is a stub that returns only loopback addresses."""

import asyncio
import socket
import threading
from datetime import UTC, datetime
from uuid import uuid4

import pytest

from tests.support.webhook_endpoint import WebhookEndpoint
from turnkeep_core.repositories.webhook_deliveries import ClaimedDelivery
from turnkeep_core.repositories.webhooks import Endpoint
from turnkeep_workers.webhooks import connections
from turnkeep_workers.webhooks import sender as sender_module
from turnkeep_workers.webhooks.sender import WebhookSender

NON_PUBLIC_ERROR = "The host has a non-public address, and is not in TURNKEEP_WEBHOOK_ALLOWED_HOSTS."


class StubResolver:
    """Returns `addresses` for every host. A host that starts with "slow" waits for `is_slow_host_released`."""

    def __init__(self):
        self.addresses, self.requested_hosts = ["127.0.0.1"], []
        self.is_slow_host_released = threading.Event()

    def __call__(self, host, port, *_arguments):
        self.requested_hosts.append(host)
        if host.startswith("slow"):
            self.is_slow_host_released.wait()
        if not self.addresses:
            raise socket.gaierror(socket.EAI_NONAME, "unknown host")
        return [
            (socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port))
            for address in self.addresses
        ]


@pytest.fixture
async def endpoint():
    async with WebhookEndpoint() as endpoint:
        yield endpoint


@pytest.fixture
def resolver(endpoint, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", resolver := StubResolver())
    yield resolver
    resolver.is_slow_host_released.set()


@pytest.fixture
async def send_event(endpoint, resolver):
    sender = WebhookSender({"allowed.test"})
    delivery = ClaimedDelivery(b"", uuid4(), "memory.changed", {"user": "ann"}, datetime.now(UTC), attempt_count=1)
    yield lambda host, target="/": sender.send_delivery(
        Endpoint(f"http://{host}:{endpoint.port}{target}", "whsec_c2VjcmV0", True), delivery
    )
    await sender.close()


@pytest.mark.parametrize("host", ["allowed.test", "Allowed.Test."])
async def test_an_allowed_host_may_resolve_to_loopback(send_event, host):
    assert await send_event(host) == (204, None)


@pytest.mark.parametrize("addresses", [["127.0.0.1"], ["::1"], ["::ffff:127.0.0.1"], ["::1", "127.0.0.1"]], ids=str)
async def test_a_name_that_resolves_to_loopback_is_refused(send_event, resolver, addresses):
    resolver.addresses = addresses
    assert (await send_event("allowed.test.other.test")).error == NON_PUBLIC_ERROR


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "[::ffff:127.0.0.1]", "127.1", "2130706433", "0x7f.0.0.1"])
async def test_a_loopback_literal_is_refused(send_event, endpoint, host):
    assert (await send_event(host)).error
    assert endpoint.requests == []


async def test_each_attempt_checks_the_result_of_its_only_lookup(send_event, endpoint, resolver, monkeypatch):
    monkeypatch.setattr(connections, "is_public_address", lambda address: address == "127.0.0.1")
    assert await send_event("changing.test") == (204, None)
    resolver.addresses = ["::ffff:127.0.0.1"]
    assert (await send_event("changing.test")).error == NON_PUBLIC_ERROR
    assert resolver.requested_hosts == ["changing.test"] * 2


@pytest.mark.parametrize(
    ("target", "expected_target"),
    [
        ("/a%3Ab%7e?scope=%2Frun&signature=c%2B%40%3D", "/a%3Ab%7e?scope=%2Frun&signature=c%2B%40%3D"),
        ("/陈?user=陈#fragment", "/%E9%99%88?user=%E9%99%88"),
        ("?token=a+b", "/?token=a+b"),
    ],
)
async def test_percent_encoding_in_the_url_is_preserved(send_event, endpoint, target, expected_target):
    await send_event("allowed.test", target)
    assert [request.target for request in endpoint.requests] == [expected_target]


async def test_a_redirect_is_a_failure_and_is_not_followed(send_event, endpoint):
    endpoint.status, endpoint.response_headers = 307, {"Location": "/other"}
    assert "Redirects are not followed" in (await send_event("allowed.test")).error
    assert len(endpoint.requests) == 1


async def test_proxy_variables_are_ignored(send_event, endpoint, monkeypatch):
    async with WebhookEndpoint() as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
        await send_event("allowed.test")
    assert len(endpoint.requests) == 1


async def test_an_unknown_host_is_a_failure(send_event, resolver):
    resolver.addresses = []
    assert (await send_event("unknown.test")).error == "The host name could not be resolved."


async def test_an_attempt_times_out(send_event, endpoint, monkeypatch):
    monkeypatch.setattr(sender_module, "REQUEST_TIMEOUT_SECONDS", 0.05)
    endpoint.is_responding.clear()
    assert (await send_event("allowed.test")).error == "The endpoint did not respond within 0.05 s."


async def test_slow_lookups_do_not_block_another_host(send_event, resolver):
    slow_attempts = asyncio.gather(*(send_event(f"slow-{number}.test") for number in range(40)))
    await asyncio.sleep(0)
    assert (await send_event("fast.test")).error == NON_PUBLIC_ERROR
    resolver.is_slow_host_released.set()
    await slow_attempts
