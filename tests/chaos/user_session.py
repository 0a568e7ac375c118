"""One simulated user: its random choice of requests, and the races that it sets up deliberately."""

import asyncio
from collections import defaultdict
from functools import partial

from tests.chaos.chat_script import ChatRequest, Stall
from tests.chaos.history import Append, MemoryRead, Regeneration
from tests.chaos.markers import build_question, build_reply_text, generate_marker
from tests.chaos.rest_client import CONVERSATIONS
from tests.support.api import build_assistant_message

_STATEMENT_WEIGHTS = {None: 88, "fact": 8, "memory": 4}
_CHAT_RECALL_PROBABILITY = 0.02
_ERASURE_RECALL_PROBABILITY = 0.4
_RESPONSES_API_PROBABILITY = 0.2
_RESENT_MESSAGE_COUNT = 4
_SCOPES = ("user", "conversation", "turns", "facts")


class UserSession:
    def __init__(self, history, rng, rest_client, chat_client):
        self.history, self.rest_client = history, rest_client
        self._rng, self._chat_client = rng, chat_client
        self._transcripts = defaultdict(list)  # the messages that the client itself keeps, by conversation

    async def run_step(self):
        """Send one group of writes, optionally with one concurrent read and one subsequent read."""
        rng, rest_client, history = self._rng, self.rest_client, self.history
        conversation, erasure_count = rng.choice(CONVERSATIONS), len(history.erasures)
        weights = {
            self._append_concurrently: 85,
            self._erase_random_turns: 3,
            self._erase_during_appends: 2,
            self._run_regeneration: 4,
            self._run_stalled_chat: 4,
            self._run_stale_append: 1,
            self._erase_random_memory: 1,
        }
        operations = [rng.choices(list(weights), list(weights.values()))[0](conversation)]
        if rng.random() < 0.15:
            operations.append(rest_client.record_read(history, conversation, rng.choice((None, 3, 10))))
        await asyncio.gather(*operations)
        if len(history.erasures) > erasure_count:
            await rest_client.record_read(history, conversation)
            history.searches.append(await rest_client.search_turns(history))
            await self._read_after_erasure(history.erasures[-1])
        elif rng.random() < 0.25:
            await rest_client.record_read(history, conversation, rng.choice((None, 3, 10)))

    async def send_chat(self, conversation, *, resends_history=False, during_stall=None, **options):
        """Send a new turn through the proxy. `options` override the random fields of its `ChatRequest`."""
        marker, statement = generate_marker(), self._select_statement()
        question, transcript = build_question(marker, statement), self._transcripts[conversation]
        messages = [*transcript, question] if resends_history else [question]
        request = self._build_request(marker, messages, {"has_turn_id": self._rng.random() < 0.3} | options)
        fields = await self._chat_client.send_request(self.history, conversation, request, during_stall)
        append = Append(**fields, statement=statement, interface="proxy")
        self.history.appends.append(append)
        # A regeneration's prompts are not recorded, because a delayed call of an earlier request has the same marker.
        self.history.memory_reads += [
            MemoryRead(append.start_time, append.close_time, *prompt, conversation)
            for prompt in request.prompts
            if any(prompt)
        ]
        for reply in append.generated_replies:
            if reply.marker == append.received_reply:
                transcript += question, build_assistant_message(build_reply_text(reply.marker, reply.quoted_marker))
                del transcript[:-_RESENT_MESSAGE_COUNT]

    async def regenerate_turn(self, conversation, *, during_stall=None, **options):
        """Regenerate a recent turn by its id, or else the newest turn by resending the history before it."""
        list_turns = partial(self.rest_client.record_listing, self.history, conversation)
        listing, turns = await list_turns()
        if len(turns) < 2:
            return
        index = -2 if turns[-2]["id"] and self._rng.random() < 0.3 else -1
        marker, turn = listing.window[index], turns[index]
        if listing.window.count(marker) > 1 or turns[-1]["interrupted"] or turns[-2]["interrupted"]:
            return
        stored_messages = [*([] if turn["id"] else turns[-2]["messages"]), turn["messages"][0]]
        messages = [{"role": message["role"], "content": message["content"]} for message in stored_messages]
        request = self._build_request(marker, messages, {"has_turn_id": bool(turn["id"])} | options)

        async def list_and_continue():
            await list_turns()  # shows the checker that the gateway read the conversation as the client listed it
            await during_stall()

        fields = await self._chat_client.send_request(
            self.history, conversation, request, during_stall and list_and_continue
        )
        self.history.regenerations.append(Regeneration(**fields, listing=listing))
        await list_turns()

    async def erase_newest_turn(self, conversation):
        await self.rest_client.erase_turns(self.history, conversation, 1)

    def _build_request(self, marker, messages, options):
        rng = self._rng
        random_options = {
            "is_streaming": rng.random() < 0.5,
            "has_key": rng.random() < 0.5,
            "has_recall": rng.random() < _CHAT_RECALL_PROBABILITY,
            "uses_responses_api": rng.random() < _RESPONSES_API_PROBABILITY,
            "breaks_first_reply": rng.random() < (0.3 if options.get("stall") else 0.01),
            "quote_position": rng.choice((None, rng.random(), 0.999)),
        }
        return ChatRequest(marker=marker, messages=messages, **random_options | options)

    def _select_statement(self):
        return self._rng.choices(list(_STATEMENT_WEIGHTS), list(_STATEMENT_WEIGHTS.values()))[0]

    async def _read_after_erasure(self, erasure):
        """List the memories, or else try to recall a turn that `erasure` may have covered."""
        rng, history = self._rng, self.history
        markers = sorted(erasure.markers or (append.marker for append in history.appends))
        if markers and rng.random() < _ERASURE_RECALL_PROBABILITY:
            await self.rest_client.record_recall(history, rng.choice(CONVERSATIONS), rng.choice(markers))
        else:
            await self.rest_client.record_memories(history)

    async def _append_turn(self, conversation):
        rng, rest_client = self._rng, self.rest_client
        statement, choice = self._select_statement(), rng.random()
        if choice < 0.5:
            await self.send_chat(conversation, resends_history=rng.random() < 0.4)
        elif choice < 0.6:
            await rest_client.append_after_context(self.history, conversation, statement=statement)
        else:
            request_count = 1 + (rng.random() < 0.05)
            await rest_client.append_turn(self.history, conversation, statement=statement, request_count=request_count)

    async def _append_concurrently(self, conversation):
        await asyncio.gather(*(self._append_turn(conversation) for _ in range(self._rng.choice((1, 1, 2, 4)))))

    async def _erase_random_turns(self, conversation):
        rng = self._rng
        await self.rest_client.erase_turns(self.history, conversation, rng.random(), truncate=rng.random() < 0.3)

    async def _erase_random_scope(self, conversation):
        scopes = (*_SCOPES, "agent") if conversation in self.history.agents else _SCOPES
        await self.rest_client.erase_scope(self.history, conversation, self._rng.choice(scopes))

    async def _erase_random_memory(self, _conversation=None):
        await self.rest_client.erase_memory(self.history, self._rng.random())

    async def _erase_during_appends(self, conversation):
        await asyncio.gather(self._append_concurrently(conversation), self._erase_random_scope(conversation))

    async def _run_regeneration(self, conversation):
        choice = self._rng.random()
        if choice < 0.4:
            await self.regenerate_turn(conversation)
        elif choice < 0.5:
            await asyncio.gather(self.regenerate_turn(conversation), self._erase_random_scope(conversation))
        else:
            await self.regenerate_turn(conversation, **self._select_stall(conversation))

    async def _run_stalled_chat(self, conversation):
        resends_history = self._rng.random() < 0.4
        await self.send_chat(conversation, resends_history=resends_history, **self._select_stall(conversation))
        await self.rest_client.record_listing(self.history, conversation)

    async def _run_stale_append(self, conversation):
        before_append = self._select_interference(conversation)
        await self.rest_client.append_after_context(self.history, conversation, before_append=before_append)

    def _select_stall(self, conversation):
        stall = Stall(self._rng.choice(("wait", "wait", "SDK retry", "application retry", "disconnect")))
        return {"stall": stall, "during_stall": self._select_interference(conversation)}

    def _select_interference(self, conversation):
        """Return an operation to run between another request's read and its commit."""
        other_conversation = CONVERSATIONS[1 - CONVERSATIONS.index(conversation)]
        return self._rng.choice(
            (
                partial(self._append_concurrently, conversation),
                partial(self._append_concurrently, conversation),
                partial(self.regenerate_turn, conversation),
                partial(self.regenerate_turn, other_conversation),
                partial(self.erase_newest_turn, conversation),
                partial(self._erase_random_turns, self._rng.choice(CONVERSATIONS)),
                partial(self._erase_random_scope, conversation),
                self._erase_random_memory,
            )
        )
