"""What a model may do with one user's memory through tools.

An application may read and change everything. A model gets only what a prompt of its agent could hold, because each
result enters a conversation.
"""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple
from uuid import UUID

import msgspec

from turnkeep.errors import BadRequest, Conflict
from turnkeep.models import Hit, Memory, MemoryKind, Receipt
from turnkeep_core.application import memories, memory_search
from turnkeep_core.application.container import Services
from turnkeep_core.application.recall.messages import search_prompt_messages
from turnkeep_core.derivation.secret_masking import mask_secrets
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.domain.statements import StatementGroup
from turnkeep_core.domain.user_memory import build_user_memory
from turnkeep_core.repositories import statements


class MessageResult(NamedTuple):
    hit: Hit
    is_outdated: bool  # its turn is the source of a superseded memory


@dataclass(frozen=True, slots=True)
class AssistantMemory:
    services: Services
    user: UserRef
    agent: str | None

    async def list_memories(self) -> list[Memory]:
        await self._require_enabled()
        return await _mask_memories(await memory_search.load_memories(self.services.search, self.user, self.agent))

    async def search_memories(self, query: str, limit: int) -> list[Memory]:
        await self._require_enabled()
        matches = await memory_search.search_memories(self.services.search, self.user, query, limit, agent=self.agent)
        return await _mask_memories(matches)

    async def search_messages(self, query: str, limit: int) -> list[MessageResult]:
        await self._require_enabled()
        if not (hits := await search_prompt_messages(self.services.search, self.user, query, limit, agent=self.agent)):
            return []
        snapshot = await statements.load_visible_statements(self.services.database, self.user.id, self.agent)
        keys = self.user.tenant.settings.profile_keys
        user_memory = await asyncio.to_thread(build_user_memory, snapshot.statements, keys, is_enabled=True)
        outdated_turns = set(user_memory.outdated_turns)
        return [MessageResult(hit, (hit.conversation, hit.seq) in outdated_turns) for hit in hits]

    async def add_memory(self, text: str, kind: MemoryKind) -> Memory:
        _reject_secrets(text)
        await self._require_enabled()
        return await memories.add_memory(self.services.database, self.user, text, kind, agent=self.agent)

    async def update_memory(self, memory_id: UUID, text: str) -> Memory:
        _reject_secrets(text)
        await self._require_enabled()
        if (await self._load_changeable_group(memory_id)).agent != self.agent:
            raise BadRequest(
                f"Memory {memory_id} is shared with other agents, so this agent cannot edit it. "
                "Add the new text as a memory, and delete this one if it is wrong.",
                param="id",
            )
        return await memories.update_memory(self.services.database, self.user, memory_id, text=text, pinned=None)

    async def erase_memory(self, memory_id: UUID) -> Receipt:
        await self._load_changeable_group(memory_id)
        return await memories.erase_memory(
            self.services.database, self.user, memory_id, erases_sources=False, agent=self.agent
        )

    async def _load_changeable_group(self, memory_id: UUID) -> StatementGroup:
        """This needs no lock, because a statement never changes its agent and never becomes a core fact."""
        snapshot = await statements.load_visible_statements(self.services.database, self.user.id, self.agent)
        group = memories.require_group(self.user, snapshot.statements, memory_id)
        if group.statements[0].core:
            raise BadRequest(f"Memory {memory_id} is a core fact, which only the application can change.", param="id")
        return group

    async def _require_enabled(self) -> None:
        if not await statements.is_memory_enabled(self.services.database, self.user):
            raise Conflict(
                "Memory is turned off for this user (memory_enabled is false), so nothing can be read or saved.",
                code="memory_disabled",
            )


def _reject_secrets(text: str) -> None:
    """Extraction drops a secret too. A pinned memory would put it in every prompt."""
    if mask_secrets(text) != text:
        raise BadRequest("text contains a password, an API key or a card number. Those are never saved.", param="text")


async def _mask_memories(unmasked_memories: list[Memory]) -> list[Memory]:
    return await asyncio.to_thread(lambda: list(map(_mask_memory, unmasked_memories)))


def _mask_memory(memory: Memory) -> Memory:
    """A fact is masked together with its key, because only the key may identify the value as a password."""
    label = f"{memory.key}: " if memory.key else ""
    return msgspec.structs.replace(memory, text=mask_secrets(label + memory.text).removeprefix(label))
