"""The load generator: one tenant's concurrent users and imports."""

import asyncio
import json
import random
import time
from datetime import UTC, datetime
from math import inf

from tests.chaos.chat_client import ChatClient
from tests.chaos.checker import Violation
from tests.chaos.history import Append, UserHistory
from tests.chaos.markers import build_question, build_reply_text, generate_marker, generate_reply_marker
from tests.chaos.rest_client import CONVERSATIONS, RETRY_TIMEOUT_SECONDS, RestClient
from tests.chaos.user_session import UserSession
from tests.support.api import build_assistant_message
from tests.support.waiting import wait_until

# Low enough that all of a conversation's markers fit in a summary, and all of its turns in the default token budget.
_TURNS_PER_USER = 80
_USERS_PER_AGENT_USER = 4  # every fourth user has an agent in one conversation
_TURNS_BETWEEN_IMPORTS = 5_000
_USERS_PER_IMPORT, _TURNS_PER_IMPORTED_USER = 12, 20


class LoadGenerator:
    """Generates one tenant's traffic. All tenants use the same user and conversation ids, which tests isolation."""

    def __init__(self, cluster, session, api, seed):
        self.tenant = api.tenant
        self.histories = []
        self.turn_count = 0  # of acknowledged turns, excluding imported ones
        self.import_count = 0
        self.rest_client = RestClient(session, cluster.gateway_urls, api, seed)
        self._chat_client = ChatClient(self.rest_client, cluster.provider.chat)
        self._stack, self._seed = cluster.stack, seed

    def create_user(self):
        history = UserHistory(f"user-{len(self.histories)}")
        self.histories.append(history)
        rng = random.Random(f"{self._seed}:{history.external_id}")
        return UserSession(history, rng, self.rest_client, self._chat_client)

    async def run_client(self, should_stop):
        while not should_stop():
            user = self.create_user()
            if len(self.histories) % _USERS_PER_AGENT_USER == 0:
                user.history.agents[CONVERSATIONS[1]] = "tutor"
            appends = user.history.appends
            while len(appends) < _TURNS_PER_USER and not should_stop():
                previous_count = len(appends)
                await user.run_step()
                self.turn_count += sum(append.is_acknowledged for append in appends[previous_count:])

    async def run_imports(self, should_stop):
        def is_import_due():
            return self.turn_count >= self.import_count * _TURNS_BETWEEN_IMPORTS

        while not should_stop():
            await self.import_users()
            await wait_until(lambda: should_stop() or is_import_due(), inf)

    async def import_users(self):
        """Import new users' turns. Some of the users are erased before the import, some during it, and some never."""
        self.import_count += 1
        client, conversation = self.rest_client, CONVERSATIONS[0]
        histories = [self.create_user().history for _ in range(_USERS_PER_IMPORT)]
        path = self._stack.directory / f"import-{self.tenant.name}-{self.import_count}.jsonl"
        start_time, markers_by_user = time.monotonic(), _write_import_file(path, histories, conversation)

        async def has_started_writing():
            _, turns = await client.list_turns(histories[0], conversation)
            return turns or import_task.done()

        await client.erase_scope(histories[-1], conversation, "user")
        await client.erase_scope(histories[-2], conversation, "conversation")
        await client.erase_scope(histories[-3], conversation, "user")
        await client.append_turn(histories[-3], CONVERSATIONS[1])  # this user returns after the erasure
        async with asyncio.TaskGroup() as group:
            import_task = group.create_task(self._run_import_command(path))
            await asyncio.wait([import_task], timeout=0.3)
            await client.erase_scope(histories[-4], conversation, "user")
            await wait_until(has_started_writing, inf)
            for history in histories[-7:-4]:
                group.create_task(client.erase_scope(history, conversation, "user"))

        end_time = time.monotonic()
        for history in histories:
            history.appends += [
                # The records predate every erasure of their user, so each erasure covers them.
                Append(marker, conversation, start_time, end_time, (seq,), interface="import", fence_time=start_time)
                for seq, marker in enumerate(markers_by_user[history.external_id], 1)
            ]
            await client.record_listing(history, conversation)

    async def read_final_state(self):
        client = self.rest_client

        async def read_users(histories):
            for history in histories:
                for conversation in CONVERSATIONS:
                    history.final_turn_lists[conversation], _ = await client.list_turns(history, conversation)
                    history.final_contexts[conversation], _ = await client.read_context(history, conversation)
                history.final_search = await client.search_turns(history)
                history.final_memories, _ = await client.list_memories(history)
                history.replacement_receipt_count = await client.count_replacement_receipts(history)

        await asyncio.gather(*(read_users(self.histories[offset::8]) for offset in range(8)))

    async def _run_import_command(self, path):
        """Rerun `turnkeep import` until it succeeds. It exits with 1 if PostgreSQL fails."""
        deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            result = await self._stack.run_command("import", path, "--tenant", self.tenant.name)
            if result.exit_code == 0:
                return
            if result.exit_code != 1 or "Traceback" in result.stderr:
                detail = f"turnkeep import exited with {result.exit_code}: {result.stderr}"
                self.rest_client.errors.append(Violation("error", detail))
            await asyncio.sleep(1)
        raise TimeoutError(f"turnkeep import did not succeed within {RETRY_TIMEOUT_SECONDS} s: {result.stderr}")


def _write_import_file(path, histories, conversation):
    """Return the turns' markers, keyed by the user's external id."""
    created_at = datetime.now(UTC).isoformat()
    markers_by_user = {
        history.external_id: [generate_marker() for _ in range(_TURNS_PER_IMPORTED_USER)] for history in histories
    }
    with path.open("w") as file:
        for user, markers in markers_by_user.items():
            for marker in markers:
                reply = build_assistant_message(build_reply_text(generate_reply_marker()))
                messages = [build_question(marker), reply]
                record = {"user": user, "conversation": conversation, "created_at": created_at, "messages": messages}
                print(json.dumps(record), file=file)
    return markers_by_user
