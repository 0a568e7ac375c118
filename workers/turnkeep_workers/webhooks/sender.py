"""One delivery attempt: a POST that is signed as Standard Webhooks specifies."""

import asyncio
import string
from collections.abc import Collection
from datetime import UTC, datetime
from http import HTTPStatus
from importlib.metadata import version
from typing import NamedTuple
from urllib.parse import quote

import aiohttp
import standardwebhooks
from yarl import URL

from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.common.network_addresses import normalize_host
from turnkeep_core.repositories.webhook_deliveries import ClaimedDelivery
from turnkeep_core.repositories.webhooks import Endpoint
from turnkeep_workers.webhooks.connections import NonPublicAddressError, create_session

REQUEST_TIMEOUT_SECONDS = 15

_USER_AGENT = f"Turnkeep/{version('turnkeep')}"


class AttemptResult(NamedTuple):
    response_status: int | None
    error: str | None  # None after a success. It is stored and logged, so it holds no part of the URL or the response.


class WebhookSender:
    def __init__(self, allowed_hosts: Collection[str]) -> None:
        """The normalized `allowed_hosts` may resolve to a non-public address."""
        self._allowed_hosts = allowed_hosts
        self._public_session = create_session(allows_non_public_addresses=False)
        self._allowed_host_session = create_session(allows_non_public_addresses=True)

    async def send_delivery(self, endpoint: Endpoint, delivery: ClaimedDelivery) -> AttemptResult:
        body = encode_json({"type": delivery.event, "timestamp": delivery.created_at, "data": delivery.data})
        headers = _build_headers(endpoint.secret, str(delivery.id), body)
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                status = await self._post_body(_parse_url(endpoint.url), body, headers)
        except (aiohttp.ClientError, OSError, ValueError) as error:  # a host that IDNA rejects raises ValueError
            return AttemptResult(None, _describe_error(error))
        return AttemptResult(status, _describe_status(status))

    async def close(self) -> None:
        await self._public_session.close()
        await self._allowed_host_session.close()

    async def _post_body(self, url: URL, body: bytes, headers: dict[str, str]) -> int:
        """Return the response's status without reading its body."""
        is_allowed_host = normalize_host(url.raw_host or "") in self._allowed_hosts
        session = self._allowed_host_session if is_allowed_host else self._public_session
        async with session.post(url, data=body, headers=headers, allow_redirects=False) as response:
            return response.status


def _parse_url(text: str) -> URL:
    """`URL(text)` alone would decode escapes such as %2F, which invalidates a signature in the path or the query."""
    raw_url = URL(quote(text, safe=string.punctuation), encoded=True)
    return raw_url.with_host(URL(text).raw_host or "")  # a non-ASCII host needs IDNA instead of percent-encoding


def _build_headers(secret: str, message_id: str, body: bytes) -> dict[str, str]:
    now = datetime.now(UTC)
    return {
        "content-type": "application/json",
        "user-agent": _USER_AGENT,
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": standardwebhooks.Webhook(secret).sign(message_id, now, body),
    }


def _describe_status(status: int) -> str | None:
    if 200 <= status < 300:
        return None
    if 300 <= status < 400:
        return f"The endpoint responded with {status}. Redirects are not followed."
    if status == HTTPStatus.GONE:
        return "The endpoint responded with 410, which disables the webhook."
    return f"The endpoint responded with {status}."


def _describe_error(error: Exception) -> str:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return f"The TLS certificate was rejected: {getattr(error.certificate_error, 'verify_message', 'invalid')}."
        case aiohttp.ClientConnectorDNSError():
            return "The host name could not be resolved."
        case aiohttp.ClientConnectorError(os_error=NonPublicAddressError()):
            return "The host has a non-public address, and is not in TURNKEEP_WEBHOOK_ALLOWED_HOSTS."
        case aiohttp.ClientConnectorError(os_error=cause):
            return f"The connection failed ({type(cause).__name__})."
        case TimeoutError():
            return f"The endpoint did not respond within {REQUEST_TIMEOUT_SECONDS} s."
    return f"The request failed ({type(error).__name__})."
