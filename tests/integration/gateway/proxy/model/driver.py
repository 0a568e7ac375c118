"""Runs steps against a gateway as one new user, and reports each observation to the reference model."""

import asyncio
import itertools
import json
import re
import secrets
from dataclasses import dataclass, field

from tests.integration.gateway.proxy.chat_client import RETRY_HEADERS
from tests.integration.gateway.proxy.model.reference_model import (
    ERASED,
    OVERTAKEN,
    REPEATED_TEXT,
    Attempt,
    ReferenceModel,
    Request,
    Response,
    Snapshot,
    Turn,
    find_markers,
    get_inputs,
)
from tests.integration.gateway.proxy.model.request_formats import encode_request, list_reply_messages
from tests.integration.gateway.proxy.model.steps import CONVERSATIONS, Erase, Finish, Retry, Send, Summarize
from tests.support.api import build_path, build_tool_result, build_user_message
from tests.support.provider import CHAT_MODEL, ErrorResponse, Reply, Script, build_tool_call
from tests.support.waiting import wait_until

_PROVIDER_ERROR_CODE = "provider_failed"
_STALE_ERROR_CODE = "stale_previous_response"
_CHAT_REQUEST_COUNT_PATTERN = re.compile(
    r'turnkeep_request_seconds_count\{route="(?:complete_chat|create_response)".*\} (.+)'
)


class DeferredScript(Script):
    """Blocks each call until the test supplies its reply, so that calls can end in any order and in any way."""

    def __init__(self):
        super().__init__(default_responder=None)
        self.next_call = None  # a future for the next call and the future of its reply

    async def _get_reply(self, call, override):
        if override:
            return override
        reply = asyncio.get_running_loop().create_future()
        self.next_call.set_result((call, reply))
        return await reply


@dataclass
class _StalledAttempt:
    attempt: Attempt
    task: asyncio.Task | None = None
    reply: asyncio.Future | None = None
    text_received: asyncio.Event = field(default_factory=asyncio.Event)


class Driver:
    def __init__(self, api, script, model=None):
        self.model = model or ReferenceModel()
        self.trace = []
        self._api, self._script = api, script
        self._user = secrets.token_hex(8)
        self._numbers = itertools.count(1)
        self._requests = []
        self._formats = {}  # by request
        self._stalled_attempts = []

    async def run_steps(self, steps):
        self.model.snapshot = await self._take_snapshot()
        try:
            for step in steps:
                await self._run_step(step)
            while self._stalled_attempts:
                await self._run_step(Finish())
        finally:
            for stalled in self._stalled_attempts:
                await self._disconnect_client(stalled)

    async def _run_step(self, step):
        self.trace.append(repr(step))
        match step:
            case Send() if request := self._build_request(step):
                self._requests.append(request)
                self._formats[request] = step.format
                await self._start_attempt(request, step.has_retry_header, step.ending)
            case Retry() if request := _select_candidate(
                [other for other in self._requests if not other.is_rejected], step
            ):
                # With neither a key nor the retry header, erased text that is sent again is new data.
                is_identified = request.key or (request.turn_id and not request.is_affected_by_erasure)
                await self._start_attempt(request, step.has_retry_header or not is_identified, step.ending)
            case Finish() if stalled := _select_candidate(self._stalled_attempts, step):
                await self._finish_attempt(stalled, step.ending)
            case Erase():
                await self._erase_turns(step)
            case Summarize():
                await self._api.flush_user(build_path(self._user))
                self.model.check_unchanged(await self._take_snapshot())

    def _build_request(self, step):
        """Build the request that a client would send while it displays the stored turns, or None if there is none."""
        turns = self.model.snapshot.turns[step.conversation]
        number = next(self._numbers)
        request = Request(
            kind=step.kind,
            conversation=step.conversation,
            messages=[build_user_message(REPEATED_TEXT if step.kind == "repeated_text" else f"q{number}")],
            turn_id=f"turn-{number}" if step.has_turn_id else None,
            key=f"{self._user}-{number}" if step.has_key else None,
            is_stream=step.is_stream,
        )
        if step.kind in ("question", "repeated_text"):
            if step.has_erased_question:
                request.erased_question = self.model.erased_inputs[step.conversation][-1]
                request.messages.insert(0, request.erased_question)
            request.messages[:0] = _build_history(turns) if step.has_history else []
            return request

        if step.kind == "tool_result":
            answered_ids = {request.call_marker for request in self._requests}
            call_turns = [turn for turn in turns if "tool_calls" in turn.messages[-1]]
            turn = _select_candidate([turn for turn in call_turns if _get_call_id(turn) not in answered_ids], step)
        else:
            turn = _select_candidate([turn for turn in turns if not turn.call_marker], step)
        if turn is None:
            return None
        request.parent = self.model.requests_by_turn[step.conversation, turn.seq]
        request.target_seq = turn.seq
        request.turn_id = turn.id if step.has_turn_id else None
        earlier_turns, later_turns = turns[: turns.index(turn)], turns[turns.index(turn) + 1 :]
        history = _build_history(earlier_turns) if step.has_history or not request.turn_id else []

        if step.kind == "tool_result":
            request.call_marker = _get_call_id(turn)
            result = build_tool_result(request.call_marker, f"t{number}")
            history = _build_history([*earlier_turns, turn], result)
            request.messages = history if step.has_history else [turn.messages[-1], result]
        elif step.kind == "edit":
            request.messages[:0] = history
        else:
            request.messages = history + turn.inputs
            request.is_regeneration = bool(request.turn_id) or (
                bool(history)
                and history[-1] == earlier_turns[-1].messages[-1]
                and history[-1]["role"] == "assistant"
                and all(
                    later_turn.call_marker in find_markers(previous_turn.messages)
                    for previous_turn, later_turn in itertools.pairwise([turn, *later_turns])
                )
            )
        return request

    async def _start_attempt(self, request, has_retry_header, ending):
        attempt = Attempt(request, f"r{next(self._numbers)}", has_retry_header)
        stalled = _StalledAttempt(attempt)
        next_call = self._script.next_call = asyncio.get_running_loop().create_future()
        stalled.task = asyncio.create_task(self._send_request(attempt, stalled.text_received))
        await asyncio.wait([next_call, stalled.task], return_when=asyncio.FIRST_COMPLETED)
        self.trace.append(
            f"    {attempt.reply_marker} starts: {[message['content'] for message in request.messages]}"
            f" id={request.turn_id} retry_header={has_retry_header}"
        )
        if not next_call.done() and (await stalled.task).error_code == _STALE_ERROR_CODE:
            await self._check_stale_request(request)
            return
        if not next_call.done():
            self.model.start_attempt(attempt, [])
            await self._report_response(attempt, await stalled.task)
            return
        call, stalled.reply = next_call.result()
        self._stalled_attempts.append(stalled)
        self.model.start_attempt(attempt, call.messages)
        if ending:
            await self._finish_attempt(stalled, ending)

    async def _check_stale_request(self, request):
        """A branch from an older response changes nothing, and is rejected only if a later response exists."""
        _, body = encode_request(self._formats[request], request.messages)
        replies = [turn.messages[-1] for turn in self.model.snapshot.turns[request.conversation]]
        response_ids = list(filter(None, (reply.get("turnkeep_response_id") for reply in replies)))
        self.model.assert_rule(response_ids[-1] != body["previous_response_id"], "the latest response id was rejected")
        self.model.assert_rule(not self.model.is_call_unanswered(request), "the result of a stored call was rejected")
        self.model.check_unchanged(await self._take_snapshot())
        request.is_rejected = True

    async def _finish_attempt(self, stalled, ending):
        self._stalled_attempts.remove(stalled)
        attempt = stalled.attempt
        chunks = [attempt.reply_marker, " end"]
        match ending, attempt.request.is_stream:
            case "reply", _:
                stalled.reply.set_result(Reply(chunks))
            case "tool_call", _:
                stalled.reply.set_result(Reply(chunks, [build_tool_call("look_up", id=attempt.reply_marker)]))
            case "provider_break", True:
                stalled.reply.set_result(Reply(chunks, disconnect_after=1))
            case "provider_break" | "provider_error", _:
                stalled.reply.set_result(ErrorResponse(code=_PROVIDER_ERROR_CODE))
            case "late_disconnect", True:
                stalled.reply.set_result(Reply(chunks, pause_after=1))
                await stalled.text_received.wait()
        response = await (self._disconnect_client(stalled) if ending.endswith("disconnect") else stalled.task)
        await self._report_response(attempt, response)

    async def _disconnect_client(self, stalled):
        """The gateway counts a request in its metrics only after its last write, so wait for that count to change."""
        request_count = await self._count_chat_requests()

        async def is_counted():
            return await self._count_chat_requests() > request_count

        stalled.task.cancel()
        await asyncio.wait([stalled.task])
        await wait_until(is_counted)
        return Response()

    async def _count_chat_requests(self):
        return sum(map(float, _CHAT_REQUEST_COUNT_PATTERN.findall((await self._api.get("/metrics")).text)))

    async def _report_response(self, attempt, response):
        snapshot = await self._take_snapshot()
        self.trace.append(
            f"    {attempt.reply_marker} ends: {response.reply_marker or response.error_code or 'disconnected'};"
            f" {snapshot.turns[attempt.request.conversation]}"
        )
        self.model.assert_rule(
            response.error_code in (None, OVERTAKEN, ERASED, _PROVIDER_ERROR_CODE), "unexpected error", response
        )
        self.model.finish_attempt(attempt, response, snapshot)

    async def _send_request(self, attempt, text_received):
        request = attempt.request
        headers = {"X-User-Id": self._user, "X-Conversation-Id": request.conversation, "X-Recall": "off"}
        headers |= {"X-Turn-Id": request.turn_id} if request.turn_id else {}
        headers |= {"Idempotency-Key": request.key} if request.key else {}
        headers |= RETRY_HEADERS if attempt.has_retry_header else {}
        path, body = encode_request(self._formats[request], request.messages)
        body |= {"model": CHAT_MODEL, "stream": request.is_stream}
        documents = []
        async with self._api.stream("POST", path, json=body, headers=headers) as response:
            async for line in response.aiter_lines():
                if line and not line.startswith(("data: [DONE]", "event:")):
                    documents.append(json.loads(line.removeprefix("data: ")))
                if attempt.reply_marker in line:
                    text_received.set()
        if error := documents[-1].get("error"):
            return Response(error_code=error["code"] or error["message"])
        (reply_marker,) = find_markers(list_reply_messages(documents))
        return Response(reply_marker)

    async def _erase_turns(self, step):
        path, conversations, seqs = build_path(self._user, step.conversation), [step.conversation], None
        stored_seqs = [turn.seq for turn in self.model.snapshot.turns[step.conversation]]
        seq = _select_candidate(
            self.model.erased_seqs[step.conversation] if step.scope == "erased_turn" else stored_seqs, step
        )
        match step.scope:
            case "user":
                path, conversations = build_path(self._user), CONVERSATIONS
            case "all_turns":
                path += "/turns"
            case "later_turns" if seq:
                path, seqs = f"{path}/turns?from={seq}", stored_seqs[stored_seqs.index(seq) :]
            case "turn" | "erased_turn" if seq:
                path, seqs = f"{path}/turns/{seq}", [seq]
            case scope if scope != "conversation":
                return
        await self._api.request_json("DELETE", path)
        snapshot = await self._take_snapshot()
        self.trace.append(f"    {snapshot.turns}")
        self.model.apply_erasure(step.scope, conversations, seqs, snapshot)

    async def _take_snapshot(self):
        receipts = (await self._api.request_json("GET", "/v1/erasures?limit=1"))["data"]
        turns = {name: await self._api.list_turns(build_path(self._user, name)) for name in CONVERSATIONS}
        return Snapshot(
            {name: list(map(_parse_turn, documents)) for name, documents in turns.items()},
            receipts[0]["id"] if receipts else None,
        )


def _select_candidate(candidates, step):
    return candidates[-1 - step.index % len(candidates)] if candidates else None


def _parse_turn(document):
    previous_messages = [message for reply in document.get("previous_replies", []) for message in reply]
    return Turn(document["seq"], document["id"], document["messages"], document["interrupted"], previous_messages)


def _get_call_id(turn):
    return turn.messages[-1]["tool_calls"][0]["id"]


def _build_history(turns, *new_messages):
    """Return the messages of `turns` and `new_messages`, without the tool calls and results that are not adjacent."""
    messages = [*(message for turn in turns for message in turn.messages), *new_messages]
    paired_indexes = {
        paired_index
        for index, (call, result) in enumerate(itertools.pairwise(messages))
        if "tool_calls" in call and call["tool_calls"][0]["id"] == result.get("tool_call_id")
        for paired_index in (index, index + 1)
    }
    history = [
        message for index, message in enumerate(messages) if index in paired_indexes or not _is_tool_message(message)
    ]
    if new_messages or not any(map(_is_tool_message, get_inputs(history))):
        return history
    # A question that directly follows a tool result would count as part of the tool loop.
    return [message for message in history if not _is_tool_message(message)]


def _is_tool_message(message):
    return "tool_calls" in message or message["role"] == "tool"
