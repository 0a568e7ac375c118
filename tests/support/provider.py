"""A scripted OpenAI-compatible provider, served over real HTTP on loopback.

It validates requests like the strictest real provider, and records every call. Each call type has a
`Script`: `chat`, `embeddings`, and, for `MEMORY_MODEL`, `extraction`, `links` and `summary`. `chat` serves both
Chat Completions and the Responses API.
"""

import asyncio
import base64
import itertools
import json
import re
import struct
import zlib
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.responses_endpoint import ResponsesEndpoint, convert_request_to_messages, iter_events
from tests.support.waiting import TIMEOUT_SECONDS

CHAT_MODEL = "chat"
MEMORY_MODEL = "memory"
API_KEY = "sk-scripted-provider-key"
DEFAULT_REPLY = "Noted."
DIMENSIONS = 64


_CHARACTERS_PER_CHUNK = 4
_USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
_tool_call_counter = itertools.count(1)


class Gate:
    """Blocks each call that reaches it until `release` is called."""

    def __init__(self):
        self.calls = []
        self._call_received = asyncio.Event()
        self._released = asyncio.Event()

    async def wait_for_calls(self, count=1):
        """Wait until `count` calls have arrived, and return call number `count`."""
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while len(self.calls) < count:
                self._call_received.clear()
                await self._call_received.wait()
        return self.calls[count - 1]

    def release(self):
        self._released.set()

    async def _block_call(self, call):
        self.calls.append(call)
        self._call_received.set()
        await self._released.wait()


@dataclass
class Call:
    headers: dict  # keyed by lowercase name
    body: dict
    _disconnected: asyncio.Event = field(default_factory=asyncio.Event, repr=False)

    @property
    def messages(self):
        """For the Responses API, the chat messages that correspond to `instructions` and `input`."""
        return self.body["messages"] if "messages" in self.body else convert_request_to_messages(self.body)

    @property
    def text(self):
        """The text of all messages, joined with newlines."""
        return "\n".join(map(extract_text, self.messages))

    async def wait_for_disconnect(self):
        """Wait until the client disconnects before the response to this call is complete."""
        await asyncio.wait_for(self._disconnected.wait(), TIMEOUT_SECONDS)


@dataclass
class Reply:
    """An assistant message. A script also accepts a string as shorthand for `Reply(string)`."""

    content: str | list[str] | None = None  # a list specifies the chunks of a stream
    tool_calls: list[dict] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)  # extra message fields, such as reasoning_content
    finish_reason: str | None = None
    pause_after: int | None = None  # the number of chunks to stream before blocking on `gate`
    disconnect_after: int | None = None  # the number of chunks to stream before closing the connection
    gate: Gate = field(default_factory=Gate)
    items: list[dict] = field(default_factory=list)  # for the Responses API: output items that precede `content`

    def build_message(self):
        content = "".join(self.content) if isinstance(self.content, list) else self.content
        tool_call_fields = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": "assistant", "content": content, **self.fields, **tool_call_fields}

    def split_text(self, text):
        has_chunks = isinstance(self.content, list) and "".join(self.content) == text
        return self.content if has_chunks else _split_into_chunks(text)

    def iter_deltas(self):
        for name, text in self.fields.items():
            yield from ({name: chunk} for chunk in _split_into_chunks(text))
        yield from ({"content": chunk} for chunk in self.split_text(self.build_message()["content"] or ""))
        for index, call in enumerate(self.tool_calls):
            function = call["function"]
            yield {"tool_calls": [{**call, "index": index, "function": {**function, "arguments": ""}}]}
            for chunk in _split_into_chunks(function["arguments"]):
                yield {"tool_calls": [{"index": index, "function": {"arguments": chunk}}]}

    def get_finish_reason(self):
        return self.finish_reason or ("tool_calls" if self.tool_calls else "stop")


@dataclass
class ErrorResponse:
    """An HTTP error response in OpenAI's format."""

    status: int = 503
    message: str = "The scripted provider failed."
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class RawResponse:
    """A response that contains exactly `body`, regardless of the request."""

    body: bytes
    status: int = 200
    content_type: str = "application/json"


class ConnectionDrop:
    """Closes the connection without sending a response."""


def build_tool_call(name, *, id=None, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))}
    return {"id": id or f"call_{next(_tool_call_counter)}", "type": "function", "function": function}


def build_facts_reply(*statements):
    """Build a fact extraction reply from `statements`, which are (key, value, quote) tuples."""
    facts = [{"key": key, "value": value, "quote": quote} for key, value, quote in statements]
    return json.dumps({"facts": facts}, ensure_ascii=False)


def build_memories_reply(*memories, facts=()):
    """Build an extraction reply from `memories`, which are (text, quote) or (text, quote, kind) tuples.

    `facts` are (key, value, quote) tuples.
    """
    entries = [{"text": text, "kind": next(iter(kind), "fact"), "quote": quote} for text, quote, *kind in memories]
    return json.dumps(json.loads(build_facts_reply(*facts)) | {"memories": entries}, ensure_ascii=False)


def build_links_reply(call, *links):
    """Build the reply to the links `call` from `links`, which are (new text, existing text, relation) tuples.

    Each text selects the items of the call that contain it.
    """
    items = json.loads(call.messages[-1]["content"])
    entries = [
        {"new": new["id"], "existing": existing["id"], "relation": relation}
        for new_text, existing_text, relation in links
        for new, existing in itertools.product(items["new"], items["existing"])
        if new_text in new["text"] and existing_text in existing["text"]
    ]
    return json.dumps({"links": entries})


def extract_text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


class Script:
    """Supplies the replies for one call type: from the queue, or from `responder(call)` if the queue is empty."""

    def __init__(self, default_responder):
        self._default_responder = default_responder
        self._gates = []
        self.reset()

    def reset(self):
        for gate in self._gates:
            gate.release()
        self.responder = self._default_responder
        self.calls = []
        self._gates = []
        self._queue = deque()
        self._arrival_gate = Gate()
        self._arrival_gate.release()

    def enqueue(self, *replies):
        self._queue.extend(replies)

    def hold_calls(self):
        """Block every later call before its first response byte, until the returned gate is released."""
        self._gates.append(Gate())
        return self._gates[-1]

    async def wait_for_calls(self, count=1):
        """Wait until there have been `count` calls since the last reset, and return call number `count`."""
        return await self._arrival_gate.wait_for_calls(count)

    async def _get_reply(self, call, override):
        self.calls.append(call)
        await self._arrival_gate._block_call(call)
        # Select the reply before blocking, so that replies follow arrival order and `reset` cannot change this one.
        reply = override or (self._queue.popleft() if self._queue else self.responder(call))
        for gate in self._gates[:]:
            await gate._block_call(call)
        return Reply(reply) if isinstance(reply, str) else reply


class ScriptedProvider:
    def __init__(self):
        self.chat = Script(lambda call: DEFAULT_REPLY)
        self.extraction = Script(lambda call: build_facts_reply())
        self.links = Script(lambda call: '{"links": []}')
        self.summary = Script(_echo_prompt)
        self.embeddings = Script(_embed_input)
        self._stream_gates = []
        self._responses_endpoint = ResponsesEndpoint()
        self.reset()

    def reset(self):
        """Clear the recorded calls and queued replies, release all blocked calls, and end any outage."""
        for script in (self.chat, self.extraction, self.links, self.summary, self.embeddings):
            script.reset()
        while self._stream_gates:
            self._stream_gates.pop().release()
        self.end_outage()

    def start_outage(self, failure=None):
        """Respond to every call with `failure`, by default a 503. The calls are still recorded."""
        self._outage_response = failure or ErrorResponse()

    def end_outage(self):
        self._outage_response = None

    @property
    def environment(self):
        """The environment variables that configure Turnkeep to use this provider."""
        return {
            "TURNKEEP_MODEL": CHAT_MODEL,
            "TURNKEEP_MEMORY_MODEL": MEMORY_MODEL,
            "TURNKEEP_MODEL_BASE_URL": self.url,
            "TURNKEEP_MODEL_API_KEY": API_KEY,
        }

    async def __aenter__(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/v1/chat/completions", self._handle_request)
        app.router.add_post("/v1/responses", self._handle_request)
        app.router.add_post("/v1/embeddings", self._handle_request)
        app.router.add_get("/v1/models", self._list_models)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        self.reset()
        await self._runner.cleanup()

    async def _list_models(self, request):
        if self._outage_response:
            return _build_failure_response(request, self._outage_response)
        models = [
            {"id": name, "object": "model", "created": 0, "owned_by": "tests"} for name in (CHAT_MODEL, MEMORY_MODEL)
        ]
        return web.json_response({"object": "list", "data": models})

    async def _handle_request(self, request):
        call = Call({name.lower(): value for name, value in request.headers.items()}, await request.json())
        script = self.embeddings if request.path == "/v1/embeddings" else self._select_script(call)
        is_responses_call, validation_error = request.path == "/v1/responses", None
        if is_responses_call:
            validation_error = self._responses_endpoint.find_validation_error(call.body)
        elif script is not self.embeddings:
            validation_error = find_validation_error(call)
        rejection = validation_error and ErrorResponse(400, validation_error)
        try:
            match await script._get_reply(call, override=self._outage_response or rejection):
                case Reply() as reply if is_responses_call:
                    return await self._send_response(request, call, reply)
                case Reply() as reply if call.body.get("stream"):
                    return await self._stream_reply(request, call, reply)
                case Reply() as reply:
                    return _build_completion_response(call, reply)
                case list() as vectors:
                    return _build_embeddings_response(call, vectors)
                case failure:
                    return _build_failure_response(request, failure)
        except asyncio.CancelledError:
            call._disconnected.set()
            raise
        except ConnectionError:
            call._disconnected.set()
            return web.Response()  # aiohttp would log the exception

    def _select_script(self, call):
        if call.body.get("model") != MEMORY_MODEL:
            return self.chat
        instructions = extract_text(call.messages[0])  # a fallback may have removed `response_format`
        if '{"links"' in instructions:
            return self.links
        is_extraction = "response_format" in call.body or '{"facts"' in instructions
        return self.extraction if is_extraction else self.summary

    async def _stream_reply(self, request, call, reply):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send_chunk(choices, **extra_fields):
            chunk = _build_envelope(call, "chat.completion.chunk", choices) | extra_fields
            await response.write(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode())

        async def send_delta(delta, finish_reason=None):
            for index in range(call.body.get("n") or 1):
                await send_chunk([{"index": index, "delta": delta, "finish_reason": finish_reason}])

        await send_delta({"role": "assistant", "content": ""})
        for sent_count, delta in enumerate([*reply.iter_deltas(), {}]):
            if await self._interrupt_stream(request, call, reply, sent_count):
                return response
            await send_delta(delta, None if delta else reply.get_finish_reason())
        if (call.body.get("stream_options") or {}).get("include_usage"):
            await send_chunk([], usage=_USAGE)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def _send_response(self, request, call, reply):
        document = self._responses_endpoint.build_response(call.body, reply)
        if not call.body.get("stream"):
            return web.json_response(document)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        sent_count = 0
        for number, event in enumerate(iter_events(document, reply.split_text)):
            if "delta" in event or event.get("response") is document:
                if await self._interrupt_stream(request, call, reply, sent_count):
                    break
                sent_count += 1
            data = json.dumps(event | {"sequence_number": number}, ensure_ascii=False)
            await response.write(f"event: {event['type']}\ndata: {data}\n\n".encode())
        return response

    async def _interrupt_stream(self, request, call, reply, sent_count):
        """Apply `pause_after` and `disconnect_after` after `sent_count` deltas. Return whether the stream is closed."""
        if sent_count == reply.pause_after:
            self._stream_gates.append(reply.gate)
            await reply.gate._block_call(call)
        if sent_count == reply.disconnect_after:
            request.transport.close()
        return sent_count == reply.disconnect_after


def find_validation_error(call):
    """Return the reason why a strict provider would reject `call`, or None if it is valid."""
    if not call.body.get("model") or not call.body.get("messages"):
        return "model and messages are required"
    if call.body.get("response_format") == {"type": "json_object"} and "json" not in call.text.lower():
        return "response_format json_object requires a message that contains the word JSON"
    pending_call_ids = set()
    for index, message in enumerate(call.messages):
        if message["role"] in ("system", "developer") and index > 0:
            return f"messages[{index}] is a system message, which is allowed only at index 0"
        if message["role"] == "tool":
            if message.get("tool_call_id") not in pending_call_ids:
                return f"messages[{index}].tool_call_id matches no pending tool call"
            pending_call_ids.remove(message["tool_call_id"])
        elif pending_call_ids:
            return f"messages[{index}] follows a tool call that has no result"
        elif message.get("tool_calls"):
            pending_call_ids = {tool_call["id"] for tool_call in message["tool_calls"]}
        elif message.get("content") is None:
            return f"messages[{index}] has neither content nor tool_calls"
    return "the last tool call has no result" if pending_call_ids else None


def _echo_prompt(call):
    return "\n".join(extract_text(message) for message in call.messages if message["role"] != "system")


def _embed_input(call):
    """Return hashed bag-of-words vectors, so that texts with common words have a high cosine similarity."""
    texts = call.body["input"]
    vectors = []
    for text in [texts] if isinstance(texts, str) else texts:
        vector = [0.0] * DIMENSIONS
        for word in re.findall(r"[a-z0-9]+|\w", text.lower()) or [""]:
            vector[zlib.crc32(word.encode()) % DIMENSIONS] += 1
        vectors.append(vector)
    return vectors


def _split_into_chunks(text):
    return [text[start : start + _CHARACTERS_PER_CHUNK] for start in range(0, len(text), _CHARACTERS_PER_CHUNK)]


def _build_envelope(call, object_type, choices):
    return {"id": "chatcmpl-1", "object": object_type, "created": 1, "model": call.body["model"], "choices": choices}


def _build_completion_response(call, reply):
    choices = [
        {"index": index, "message": reply.build_message(), "finish_reason": reply.get_finish_reason()}
        for index in range(call.body.get("n") or 1)
    ]
    return web.json_response(_build_envelope(call, "chat.completion", choices) | {"usage": _USAGE})


def _build_embeddings_response(call, vectors):
    if call.body.get("encoding_format") == "base64":
        vectors = [base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode() for vector in vectors]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    return web.json_response({"object": "list", "model": call.body["model"], "data": data, "usage": _USAGE})


def _build_failure_response(request, failure):
    match failure:
        case ErrorResponse(status, message, code, headers):
            error = {"message": message, "type": "scripted_error", "code": code, "param": None}
            return web.json_response({"error": error}, status=status, headers=headers)
        case RawResponse(body, status, content_type):
            return web.Response(body=body, status=status, content_type=content_type)
        case ConnectionDrop():
            request.transport.close()
            return web.Response()
    raise TypeError(f"Unsupported scripted reply: {failure!r}.")
