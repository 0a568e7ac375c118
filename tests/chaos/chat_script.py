"""The scripted chat model. It runs in the load generator's process, so it can time and stall each request's calls."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Literal

from tests.chaos.history import GeneratedReply
from tests.chaos.markers import build_reply_text, find_markers, generate_reply_marker, parse_prompt
from tests.support.provider import ConnectionDrop, Reply, Script, extract_text


def _create_future():
    return asyncio.get_running_loop().create_future()


@dataclass(slots=True)
class Attempt:
    """One HTTP request to a gateway."""

    start_time: float
    task: asyncio.Task | None = None
    read_time: float | None = None  # the gateway had read memory by this time, if it ever did
    may_commit_late: bool = True
    abandoned: asyncio.Future = field(default_factory=_create_future)  # set to the `client_action` of a timeout


@dataclass(slots=True)
class Stall:
    """Blocks a request's first model call until `released` is set. Meanwhile, the client does `client_action`.

    The SDK retries a timeout before the response headers. After a stream's headers, only the application can retry.
    """

    client_action: Literal["wait", "SDK retry", "application retry", "disconnect"] = "wait"
    reached: asyncio.Future = field(default_factory=_create_future)
    released: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True, kw_only=True)
class ChatRequest:
    """The options of a request, and the state that its client and the model share."""

    marker: str
    messages: list[dict]
    is_streaming: bool
    has_key: bool
    has_turn_id: bool
    has_recall: bool = False
    uses_responses_api: bool = False
    stall: Stall | None = None
    breaks_first_reply: bool = False
    quote_position: float | None = None  # selects the turn to quote from memory: 0 for the first, near 1 for the last

    number: int = 0  # distinguishes concurrent requests for the same turn
    attempts: list[Attempt] = field(default_factory=list)
    call_times: list[float] = field(default_factory=list)
    replies: list[GeneratedReply] = field(default_factory=list)
    prompts: list[tuple] = field(default_factory=list)  # the result of `parse_prompt` for each call


class ChatScript(Script):
    """Replies to the registered requests. Unlike `Script`, it keeps no calls, which would take gigabytes."""

    def __init__(self):
        super().__init__(None)
        self._requests = {}

    def register_request(self, request):
        while (request.marker, request.number) in self._requests:
            request.number += 1
        self._requests[request.marker, request.number] = request

    def unregister_request(self, request):
        del self._requests[request.marker, request.number]

    async def _get_reply(self, call, override):
        call_time, markers = time.monotonic(), find_markers(call.text)
        if (request := self._requests.get((markers[-1], int(call.body["metadata"]["number"])))) is None:
            return ConnectionDrop()  # the client has disconnected
        request.call_times.append(call_time)
        request.prompts.append(parse_prompt(call.messages))
        match [attempt for attempt in request.attempts if attempt.read_time is None]:
            case [attempt]:
                attempt.read_time = call_time
        if override:
            return override

        is_broken, request.breaks_first_reply = request.breaks_first_reply, False
        if (stall := request.stall) and not stall.reached.done():
            stall.reached.set_result(None)
            await stall.released.wait()
        reply = GeneratedReply(generate_reply_marker(), call_time, time.monotonic(), _select_quote(request, markers))
        request.replies.append(reply)
        if is_broken and not request.is_streaming:
            return ConnectionDrop()
        chunks = [build_reply_text(reply.marker, reply.quoted_marker)]
        return Reply(chunks, disconnect_after=1 if is_broken else None)


def _select_quote(request, prompt_markers):
    """Return a marker that the gateway added to the prompt. The client's own text is not subject to erasure."""
    if request.quote_position is None:
        return None
    own_markers = {marker for message in request.messages for marker in find_markers(extract_text(message))}
    markers = [marker for marker in prompt_markers if marker not in own_markers]
    return markers[int(request.quote_position * len(markers))] if markers else None
