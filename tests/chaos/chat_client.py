"""Sends chat requests through the proxy with the openai SDK, and records their attempts."""

import asyncio
import itertools
import json
import re
import time
import uuid
from contextvars import ContextVar
from math import inf

import aiohttp
import httpx2
import openai

from tests.chaos.chat_script import Attempt
from tests.chaos.checker import Violation
from tests.chaos.markers import find_reply_marker
from tests.chaos.rest_client import CONFLICT_CODES, RETRY_TIMEOUT_SECONDS, compute_attempt_timeout
from tests.support.provider import CHAT_MODEL

_EXPECTED_STATUSES = (200, 409, 429, 502, 503)  # the model's own 429 and 503 are forwarded
_ERROR_PATTERN = re.compile(rb'"error": ?\{')  # a successful response of the Responses API has `"error": null`

_current_request = ContextVar("current_request")


class ChatClient:
    def __init__(self, rest_client, script):
        self._rest_client, self._script = rest_client, script
        self._sdk = openai.AsyncOpenAI(
            base_url=f"{rest_client.gateway_urls[0]}/v1",
            api_key=rest_client.api.key,
            http_client=httpx2.AsyncClient(transport=_HalfOpenTransport(rest_client), trust_env=False),
        )

    async def send_request(self, history, conversation, request, during_stall=None):
        """Return the fields of a `Write`, once every attempt has ended.

        If the request has a stall, `during_stall` is awaited while its first model call is blocked.
        """
        start_time = time.monotonic()
        headers = {"X-User-Id": history.external_id, "X-Conversation-Id": conversation}
        if agent := history.agents.get(conversation):
            headers["X-Agent-Id"] = agent
        if request.has_key:
            headers["Idempotency-Key"] = str(uuid.uuid4())
        if request.has_turn_id:
            headers["X-Turn-Id"] = request.marker
        if request.has_recall:
            headers["X-Recall"] = "on"

        self._script.register_request(request)
        task = asyncio.create_task(self._retry_request(request, headers))
        if request.stall:
            await _run_stall(request, task, during_stall)
        await asyncio.wait([task])
        outcome, reply, end_time = ("stopped", None, time.monotonic()) if task.cancelled() else task.result()
        await asyncio.wait([attempt.task for attempt in request.attempts])
        self._script.unregister_request(request)

        # An attempt with a key is recorded before the model call, which fences its retries too. Without a key, an
        # attempt can fail without a trace, so a retry that reads after an erasure is new data.
        has_recorded_attempt = request.has_key and request.call_times
        read_times = [attempt.read_time or inf for attempt in request.attempts]
        return {
            "marker": request.marker,
            "conversation": conversation,
            "start_time": start_time,
            "end_time": end_time,
            "outcome": outcome,
            "received_reply": reply,
            "generated_replies": tuple(request.replies),
            "has_key": request.has_key,
            "has_turn_id": request.has_turn_id,
            "attempt_count": len(request.attempts),
            "last_attempt_time": request.attempts[-1].start_time,
            "fence_time": request.call_times[0] if has_recorded_attempt else max(read_times),
            "close_time": time.monotonic(),
            "may_commit_late": any(attempt.may_commit_late for attempt in request.attempts),
        }

    async def _retry_request(self, request, headers):
        """Repeat the request as an application would, after a broken stream or the SDK's last retry."""
        _current_request.set(request)
        create_reply = self._create_response if request.uses_responses_api else self._create_completion
        options = {
            "model": CHAT_MODEL,
            "stream": request.is_streaming,
            "metadata": {"number": str(request.number)},
            "extra_headers": headers,
        }
        deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            try:
                if text := await create_reply(request, options):
                    return "acknowledged", find_reply_marker(text), time.monotonic()
            except openai.APIError as error:
                if error.code in CONFLICT_CODES:
                    return "conflict", None, time.monotonic()
            except json.JSONDecodeError:
                pass  # the model's truncated response is forwarded unchanged
            await asyncio.sleep(0.1)
        raise TimeoutError(f"The chat request for {request.marker} did not succeed within {RETRY_TIMEOUT_SECONDS} s")

    async def _create_completion(self, request, options):
        """Return the reply's text, or None if the response has no complete reply."""
        response = await self._sdk.chat.completions.create(messages=request.messages, **options)
        if not request.is_streaming:
            return response.choices[0].message.content
        choices = [chunk.choices[0] async for chunk in response]
        is_complete = any(choice.finish_reason for choice in choices)
        return "".join(choice.delta.content or "" for choice in choices) if is_complete else None

    async def _create_response(self, request, options):
        """Like `_create_completion`, but with the Responses API."""
        response = await self._sdk.responses.create(input=request.messages, **options)
        if not request.is_streaming:
            return response.output_text
        completed_responses = [event.response async for event in response if event.type == "response.completed"]
        return completed_responses[0].output_text if completed_responses else None


async def _run_stall(request, task, during_stall):
    stall = request.stall
    await asyncio.wait([task, stall.reached], return_when=asyncio.FIRST_COMPLETED)
    if stall.client_action in ("SDK retry", "application retry"):
        request.attempts[-1].abandoned.set_result(stall.client_action)
        await asyncio.wait([task])
    elif stall.client_action == "disconnect":
        task.cancel()
        for attempt in request.attempts:
            attempt.task.cancel()
    if during_stall:
        await during_stall()
    stall.released.set()


class _HalfOpenTransport(httpx2.AsyncBaseTransport):
    """Sends each attempt to the next gateway, like a load balancer.

    When the client times out, the connection to the gateway stays open, so the gateway completes that attempt later.
    """

    def __init__(self, rest_client):
        self._rest_client = rest_client
        self._gateway_urls = itertools.cycle(rest_client.gateway_urls)

    async def handle_async_request(self, request):
        attempt = Attempt(time.monotonic())
        attempt.task = asyncio.create_task(self._forward_request(request, attempt))
        chat_request = _current_request.get()
        attempts = chat_request.attempts
        timeout = compute_attempt_timeout(len(attempts))
        attempts.append(attempt)
        await asyncio.wait([attempt.task, attempt.abandoned], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not attempt.task.done():
            self._rest_client.status_counts["half-open"] += 1
            is_after_headers = attempt.abandoned.done() and attempt.abandoned.result() == "application retry"
            if is_after_headers and chat_request.is_streaming:
                return httpx2.Response(200, stream=_BufferedBody(None))
            raise httpx2.ReadTimeout("The gateway did not respond.")
        if (response := attempt.task.result()) is None:
            raise httpx2.ReadError("The connection closed before the response headers.")
        return response

    async def _forward_request(self, request, attempt):
        """Return the response, or None if the connection closed before its headers."""
        client, url = self._rest_client, next(self._gateway_urls) + request.url.path
        response = body = None
        try:
            async with (
                asyncio.timeout(RETRY_TIMEOUT_SECONDS),
                client.session.post(url, data=request.content, headers=request.headers.multi_items()) as response,
            ):
                body = await response.read()
        except aiohttp.ClientError, TimeoutError:
            client.status_counts["no response"] += 1
        else:
            client.status_counts[str(response.status)] += 1
            attempt.may_commit_late = response.status != 409 and bool(_ERROR_PATTERN.search(body))
            if response.status not in _EXPECTED_STATUSES or b'"internal_error"' in body or b"key_reused" in body:
                client.errors.append(Violation("error", f"POST {request.url.path}: {response.status} {body.decode()}"))
        attempt.read_time = attempt.read_time or time.monotonic()
        return response and httpx2.Response(response.status, headers=response.raw_headers, stream=_BufferedBody(body))


class _BufferedBody(httpx2.AsyncByteStream):
    """A response body that has been read completely, or None for one that broke."""

    def __init__(self, body):
        self._body = body

    async def __aiter__(self):
        if self._body is None:
            raise httpx2.ReadError("The connection closed before the end of the response body.")
        yield self._body
