"""Sends one tenant's REST requests through both gateways, and records them in each user's history."""

import asyncio
import itertools
import random
import time
from collections import Counter

import aiohttp
import msgspec

from tests.chaos.checker import Violation
from tests.chaos.history import Append, Erasure, GeneratedReply, MemoryRead, Read, Search, StoredTurn
from tests.chaos.markers import (
    MATCH_ALL_QUERY,
    build_question,
    build_reply_text,
    find_markers,
    find_reply_marker,
    generate_marker,
    generate_reply_marker,
    parse_memory,
    parse_prompt,
)
from tests.support.api import build_assistant_message, build_path
from tests.support.provider import extract_text

CONVERSATIONS = ("left", "right")
CONFLICT_CODES = ("erased_since_read", "turn_overtaken")
RETRY_TIMEOUT_SECONDS = 120

_FIRST_ATTEMPT_TIMEOUT_SECONDS = 3


def create_session():
    """Callers use `asyncio.timeout`, because aiohttp's timer swallows a cancellation that coincides with its expiry."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())


def compute_attempt_timeout(retry_count):
    """A timeout leaves the gateway working, so on a slow machine a constant one would prevent all progress."""
    return _FIRST_ATTEMPT_TIMEOUT_SECONDS * (1 + 3 * retry_count)


class RestClient:
    def __init__(self, session, gateway_urls, api, seed):
        self.session, self.gateway_urls, self.api = session, gateway_urls, api
        self.status_counts = Counter()
        self.errors = []
        self._headers = {"Authorization": f"Bearer {api.key}"}
        self._routing_rng = random.Random(seed)

    async def append_turn(self, history, conversation, *, statement=None, request_count=1):
        marker, reply, start_time = generate_marker(), generate_reply_marker(), time.monotonic()
        messages = [build_question(marker, statement), build_assistant_message(build_reply_text(reply))]
        body = {"messages": messages, "agent": history.agents.get(conversation)}
        path = f"{build_path(history.external_id, conversation)}/turns"
        responses = await asyncio.gather(
            *(self._send_request("POST", path, body, idempotency_key=marker) for _ in range(request_count))
        )
        seqs = tuple(response["seq"] for response in responses)
        history.appends.append(
            Append(marker, conversation, start_time, time.monotonic(), seqs, statement, received_reply=reply)
        )

    async def append_after_context(self, history, conversation, *, statement=None, before_append=None):
        """Read the context, await `before_append`, and append a reply that quotes the context, with `read_token`."""
        read, read_token = await self.read_context(history, conversation)
        history.reads.append(read)
        if before_append:
            await before_append()
        marker, quoted_marker = generate_marker(), read.window[-1] if read.window else None
        reply = GeneratedReply(generate_reply_marker(), read.end_time, time.monotonic(), quoted_marker)
        reply_message = build_assistant_message(build_reply_text(reply.marker, quoted_marker))
        messages = [build_question(marker, statement), reply_message]
        response = await self._send_request(
            "POST",
            f"{build_path(history.external_id, conversation)}/turns",
            {"messages": messages, "read_token": read_token, "agent": history.agents.get(conversation)},
            idempotency_key=marker,
            allowed_error="erased_since_read",
        )
        history.appends.append(
            Append(
                marker,
                conversation,
                read.start_time,
                time.monotonic(),
                (response["seq"],) if response else (),
                statement,
                outcome="acknowledged" if response else "conflict",
                received_reply=reply.marker if response else None,
                generated_replies=(reply,),
                fence_time=read.end_time,
            )
        )

    async def flush_user(self, history):
        await self._send_request("POST", f"{build_path(history.external_id)}/flush")

    async def erase_scope(self, history, conversation, scope):
        user_path, conversation_path = build_path(history.external_id), build_path(history.external_id, conversation)
        path, erasure_fields = {
            "user": (user_path, {}),
            "facts": (f"{user_path}/facts/notes", {"target": "fact"}),
            "agent": (f"{user_path}/agents/{history.agents.get(conversation)}", {"conversation": conversation}),
            "conversation": (conversation_path, {"conversation": conversation}),
            "turns": (f"{conversation_path}/turns", {"conversation": conversation}),
        }[scope]
        await self._record_erasure(history, path, **erasure_fields)

    async def erase_turns(self, history, conversation, relative_position, *, truncate=False):
        """Erase the turn at `relative_position` (0 to 1), and with `truncate` every later turn."""
        read, _ = await self.record_listing(history, conversation)
        if not read.turns:
            return
        index = round(relative_position * (len(read.turns) - 1))
        path, seq = f"{build_path(history.external_id, conversation)}/turns", read.turns[index].seq
        if truncate:
            path, fields = f"{path}?from={seq}", {"markers": frozenset(read.window[index:])}
            fields["listing_time"] = read.start_time
        else:
            path, fields = f"{path}/{seq}", {"markers": frozenset([read.window[index]])}
        await self._record_erasure(history, path, conversation=conversation, **fields)

    async def erase_memory(self, history, relative_position):
        """Delete the listed memory at `relative_position` (0 to 1), and return its marker, or None if there is none."""
        read, memory_ids = await self.list_memories(history)
        history.memory_reads.append(read)
        if not memory_ids:
            return None
        index, start_time = round(relative_position * (len(memory_ids) - 1)), time.monotonic()
        path, marker = f"{build_path(history.external_id)}/memories/{memory_ids[index]}", read.memories[index].marker
        # After a 404, either an earlier attempt deleted the memory, or a concurrent erasure did.
        receipt = await self._send_request("DELETE", path, allowed_error="not_found")
        history.erasures.append(
            Erasure(start_time, time.monotonic(), None, frozenset([marker]), "memory", is_certain=bool(receipt))
        )
        return marker

    async def record_memories(self, history):
        read, _ = await self.list_memories(history)
        history.memory_reads.append(read)

    async def record_recall(self, history, conversation, marker):
        """Read a prompt that recalls the turn `marker` if it is visible. Return False if recall was omitted."""
        start_time, path = time.monotonic(), f"{build_path(history.external_id, conversation)}/context"
        body = {"input": marker, "recall": True, "agent": history.agents.get(conversation)}
        context = await self._send_request("POST", path, body)
        prompt = parse_prompt(context["messages"])
        history.memory_reads.append(MemoryRead(start_time, time.monotonic(), *prompt, conversation))
        return not context["recall_omitted"]

    async def record_read(self, history, conversation, max_turns=None):
        """Read the newest `max_turns` turns, or the context if `max_turns` is None."""
        if max_turns:
            read = await self._read_recent_turns(history, conversation, max_turns)
        else:
            read, _ = await self.read_context(history, conversation)
        history.reads.append(read)

    async def record_listing(self, history, conversation):
        read, turns = await self.list_turns(history, conversation)
        history.reads.append(read)
        return read, turns

    async def read_context(self, history, conversation):
        """Record the context's memories, and return a `Read` and the `read_token`."""
        start_time, path = time.monotonic(), f"{build_path(history.external_id, conversation)}/context"
        context = await self._send_request("POST", path, {"agent": history.agents.get(conversation)})
        summary = frozenset(find_markers(context["summary"]["text"]) if context["summary"] else ())
        facts = frozenset(fact["value"] for fact in context["facts"])
        window = _extract_markers(context["messages"])
        if memories := tuple(parse_memory(memory["text"]) for memory in context["memories"]):
            history.memory_reads.append(MemoryRead(start_time, time.monotonic(), memories, conversation=conversation))
        return Read(conversation, start_time, time.monotonic(), window, summary, facts), context["read_token"]

    async def list_turns(self, history, conversation):
        """Return a `Read` and the turns of the response."""
        start_time, path = time.monotonic(), f"{build_path(history.external_id, conversation)}/turns?limit=1000"
        turns = (await self._send_request("GET", path))["data"]
        stored_turns = tuple(map(_parse_turn, turns))
        window = tuple(turn.marker for turn in stored_turns)
        return Read(conversation, start_time, time.monotonic(), window, turns=stored_turns), turns

    async def list_memories(self, history):
        """Return a `MemoryRead` of the memories without a key, and their ids."""
        start_time, path = time.monotonic(), f"{build_path(history.external_id)}/memories?limit=1000"
        memories = [memory for memory in (await self._send_request("GET", path))["data"] if memory["key"] is None]
        read = MemoryRead(start_time, time.monotonic(), tuple(parse_memory(memory["text"]) for memory in memories))
        return read, [memory["id"] for memory in memories]

    async def search_turns(self, history):
        start_time, agent = time.monotonic(), next(iter(history.agents.values()), None)
        body = {"query": MATCH_ALL_QUERY, "limit": 1000, "agent": agent}
        page = await self._send_request("POST", f"{build_path(history.external_id)}/search", body)
        return Search(start_time, time.monotonic(), frozenset(_extract_markers(page["data"])))

    async def count_replacement_receipts(self, history):
        page = await self._send_request("GET", f"/v1/erasures?user={history.external_id}&limit=1000")
        return sum(receipt["reason"] == "replaced" for receipt in page["data"])

    async def _record_erasure(self, history, path, **erasure_fields):
        start_time = time.monotonic()
        await self._send_request("DELETE", path)
        history.erasures.append(Erasure(start_time, time.monotonic(), **erasure_fields))

    async def _read_recent_turns(self, history, conversation, max_turns):
        start_time = time.monotonic()
        path = f"{build_path(history.external_id, conversation)}/messages?last={2 * max_turns}"
        messages = (await self._send_request("GET", path))["messages"]
        window, is_complete = _extract_markers(messages), len(messages) < 2 * max_turns
        return Read(conversation, start_time, time.monotonic(), window, is_complete=is_complete)

    async def _send_request(self, method, path, body=None, *, idempotency_key=None, allowed_error=None):
        """Retry the request on alternating gateways until it succeeds, and return the decoded response body.

        Return None if the response has the error code `allowed_error`.
        """
        options = {
            "data": body and msgspec.json.encode(body),
            "headers": self._headers | {"Idempotency-Key": idempotency_key} if idempotency_key else self._headers,
        }
        deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
        urls = self._routing_rng.sample(self.gateway_urls, len(self.gateway_urls))
        timeout_count = 0
        for attempt, url in enumerate(itertools.cycle(urls)):
            # A request that timed out can reach a gateway long after its retry. That is harmless for an append, which
            # has an idempotency key, but a delayed DELETE would correctly erase newer turns.
            timeout = RETRY_TIMEOUT_SECONDS if method == "DELETE" else compute_attempt_timeout(timeout_count)
            try:
                async with asyncio.timeout(timeout), self.session.request(method, url + path, **options) as response:
                    content = await response.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                self.status_counts["no response"] += 1
                timeout_count += isinstance(error, TimeoutError)
            else:
                self.status_counts[str(response.status)] += 1
                if response.ok:
                    return msgspec.json.decode(content)
                if allowed_error and f'"{allowed_error}"'.encode() in content:
                    return None
                if response.status != 503 or "Retry-After" not in response.headers:
                    self.errors.append(Violation("error", f"{method} {path}: {response.status} {content.decode()}"))
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(min(0.05 * attempt, 0.3))
        raise TimeoutError(f"{method} {path} did not succeed within {RETRY_TIMEOUT_SECONDS} s")


def _parse_turn(turn):
    question, *replies = turn["messages"]
    return StoredTurn(
        seq=turn["seq"],
        marker=find_markers(question["content"])[0],
        reply=find_reply_marker(replies[0]["content"]) if replies else None,
        is_interrupted=turn["interrupted"],
        previous_replies=tuple(find_reply_marker(messages[0]["content"]) for messages in turn["previous_replies"]),
    )


def _extract_markers(messages):
    return tuple(
        marker for message in messages if message["role"] == "user" for marker in find_markers(extract_text(message))
    )
