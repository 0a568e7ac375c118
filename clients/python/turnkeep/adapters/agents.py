"""A `Session` for the OpenAI Agents SDK."""

import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Unpack

from agents import Agent, RunContextWrapper, ToolApprovalItem, TResponseInputItem
from agents.memory import SessionSettings

from turnkeep import limits
from turnkeep.adapters.items import (
    Item,
    convert_to_items,
    convert_to_last_items,
    convert_to_messages,
    convert_window_to_items,
    extract_text,
)
from turnkeep.client import AsyncClient, Context, Turn
from turnkeep.errors import Conflict
from turnkeep.models import MemoryOptions

_MEMORY_PREFIX, _MEMORY_SUFFIX = "<turnkeep_memory>\n", "\n</turnkeep_memory>"
# Assistant messages that keep the roles alternating.
_MEMORY_ACKNOWLEDGEMENT = "[Memory received.]"
_MISSING_REPLY = "[No reply was stored.]"
# A serialized `RunState` has no field for a session's data, but keeps the message of each rejected tool. A run's token
# is therefore saved as the rejection message of a tool that does not exist.
_TOKEN_TOOL_PREFIX = "turnkeep_read_token:"
_TOKEN_TOOL_OWNER = Agent[Any]("turnkeep")
_TURNS_PER_PAGE = 20


@dataclass(slots=True)
class _RunRead:
    """A run's first read. All of the run's writes are conditional on it."""

    token: str
    conflict: Conflict | None = None


class TurnkeepSession:
    """A session for one conversation. Its history is the memory block, followed by the window.

    The runner passes each method the run's context as `wrapper`, which distinguishes concurrent runs.
    """

    session_settings: SessionSettings | None = None

    def __init__(self, client: AsyncClient, user: str, conversation: str, **options: Unpack[MemoryOptions]) -> None:
        self.session_id = f"{user}/{conversation}"
        self._client, self._options = client, options
        self._user, self._conversation = user, conversation
        self._token_tool_name = _TOKEN_TOOL_PREFIX + self.session_id
        self._reads_without_wrapper: dict[str, _RunRead] = {}

    async def get_items(
        self, limit: int | None = None, *, wrapper: RunContextWrapper[Any] | None = None
    ) -> list[TResponseInputItem]:
        """With `limit`, return only the newest stored items, which the runner also uses to verify its writes."""
        if limit is not None:
            return await self._read_last_items(limit, wrapper)

        context = await self._read_context()
        self._start_run(wrapper, context.read_token)
        messages = context.messages
        if messages and messages[0]["role"] == "system":
            # The agent's instructions are the system message, and many providers reject a second one.
            memory = {"role": "user", "content": _MEMORY_PREFIX + messages[0]["content"] + _MEMORY_SUFFIX}
            messages[:1] = [memory, {"role": "assistant", "content": _MEMORY_ACKNOWLEDGEMENT}]
        if wrapper is not None and messages and messages[-1]["role"] != "assistant":
            # The previous run failed after its input was stored, and this run's input follows.
            messages.append({"role": "assistant", "content": _MISSING_REPLY})
        return convert_window_to_items(messages)

    async def add_items(
        self, items: list[TResponseInputItem], *, wrapper: RunContextWrapper[Any] | None = None
    ) -> None:
        """Raise `Conflict` if memory that the run read was erased, or if an earlier write of the run raised one."""
        messages = convert_to_messages(item for item in items if not _is_synthetic_item(item))
        if not messages:
            return
        read = self._find_read(wrapper)
        if read and read.conflict:
            raise read.conflict
        try:
            await self._client.add(
                self._user,
                self._conversation,
                messages,
                read_token=read.token if read else None,
                id=secrets.token_hex(16),  # so that `pop_item` can replace the turn
                agent=self._options.get("agent"),
            )
        except Conflict as error:
            if read:
                read.conflict = error
            raise

    async def pop_item(self, *, wrapper: RunContextWrapper[Any] | None = None) -> TResponseInputItem | None:
        """Replace the newest turn with a copy that omits its last item."""
        read_token = (await self._read_context()).read_token  # the copy must not undo a concurrent erasure
        turn = await anext((turn async for turn in self._iter_turns() if convert_to_items(turn.messages)), None)
        if turn is None:
            return None

        remaining_messages, items = list(turn.messages), list[TResponseInputItem]()
        while not items:
            items = convert_to_items([remaining_messages.pop()])
        popped_item = items.pop()
        remaining_messages += convert_to_messages(items)
        if remaining_messages:
            await self._client.add(
                self._user,
                self._conversation,
                remaining_messages,
                read_token=read_token,
                id=turn.id,
                created_at=turn.created_at,
                metadata=turn.metadata,
            )
        if not remaining_messages or turn.id is None:
            await self._client.delete_turn(self._user, self._conversation, turn.seq)
        if wrapper is None:  # the runner pops only items that it added after its read, so that read stays valid
            self._reads_without_wrapper.clear()
        return popped_item

    async def clear_session(self, *, wrapper: RunContextWrapper[Any] | None = None) -> None:
        await self._client.clear(self._user, self._conversation)
        self._get_reads(wrapper).pop(self.session_id, None)
        self._save_token(wrapper, "")

    def _start_run(self, wrapper: RunContextWrapper[Any] | None, token: str) -> None:
        self._get_reads(wrapper)[self.session_id] = _RunRead(token)
        self._save_token(wrapper, token)

    def _save_token(self, wrapper: RunContextWrapper[Any] | None, token: str) -> None:
        if wrapper is not None:
            tool = ToolApprovalItem(_TOKEN_TOOL_OWNER, {}, self._token_tool_name)
            wrapper.reject_tool(tool, always_reject=True, rejection_message=token)

    def _find_read(self, wrapper: RunContextWrapper[Any] | None) -> _RunRead | None:
        """A run that was restored from a serialized `RunState` has only its saved token."""
        reads = self._get_reads(wrapper)
        if wrapper is not None and (token := wrapper.get_rejection_message(self._token_tool_name, call_id="")):
            return reads.setdefault(self.session_id, _RunRead(token))
        return reads.get(self.session_id)

    def _get_reads(self, wrapper: RunContextWrapper[Any] | None) -> dict[str, _RunRead]:
        """Return a run's reads by session id. They are an attribute of `wrapper`, so that `to_state` copies them."""
        if wrapper is None:
            return self._reads_without_wrapper
        reads: dict[str, _RunRead] = vars(wrapper).setdefault("_turnkeep_reads", {})
        return reads

    async def _read_context(self) -> Context:
        return await self._client.context(
            self._user, self._conversation, format="items", track_read=False, **self._options
        )

    async def _read_last_items(self, limit: int, wrapper: RunContextWrapper[Any] | None) -> list[Item]:
        read = self._find_read(wrapper)
        # Without `wrapper`, only a `Conflict` shows that the previous run has ended.
        if read is None or (wrapper is None and read.conflict):
            self._start_run(wrapper, (await self._read_context()).read_token)
        message_count = min(max(limit, 0), limits.MAX_LAST_MESSAGES)
        messages = await self._client.messages(self._user, self._conversation, last=message_count)
        return convert_to_last_items(messages, limit)

    def _iter_turns(self) -> AsyncIterator[Turn]:
        return self._client.turns(self._user, self._conversation, order="desc", page_size=_TURNS_PER_PAGE)


def _is_synthetic_item(item: Item) -> bool:
    """Whether `get_items` synthesized `item`. If stored, its text would outlive an erasure of its sources."""
    match item:
        case {"role": "user", "content": str(text)}:
            return text.startswith(_MEMORY_PREFIX) and text.endswith(_MEMORY_SUFFIX)
        case {"role": "assistant", "content": content} if "id" not in item:
            return extract_text(content) in (_MEMORY_ACKNOWLEDGEMENT, _MISSING_REPLY)
    return False
