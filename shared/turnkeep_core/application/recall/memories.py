"""Selects the relevant memories that the system block does not hold."""

import msgspec

from turnkeep.models import Memory
from turnkeep_core.application.memory_search import load_memories, load_memories_before_turn, rank_memories
from turnkeep_core.application.recall.request import RecallRequest
from turnkeep_core.application.search import SearchService
from turnkeep_core.derivation.secret_masking import mask_secrets
from turnkeep_core.domain.user_memory import UserMemory
from turnkeep_core.search.query import QueryEmbedding


async def select_memories(
    search: SearchService, request: RecallRequest, embedding: QueryEmbedding | None, limit: int
) -> list[Memory]:
    """Return up to `limit` memories without a key, best first."""
    if not request.has_other_memories:
        return []
    included_ids = {memory.id for memory in request.context.memories}
    candidates = [
        memory for memory in await _list_memories(search, request) if not memory.key and memory.id not in included_ids
    ]
    memories = await rank_memories(
        search, request.user, request.snapshot.agent, candidates, request.query, embedding, is_recall=True
    )
    return [msgspec.structs.replace(memory, text=mask_secrets(memory.text)) for memory in memories[:limit]]


async def _list_memories(search: SearchService, request: RecallRequest) -> list[Memory]:
    conversation, user_memory = request.conversation, request.snapshot.user_memory
    if not user_memory.has_more_memories:
        return user_memory.memories
    agent = request.snapshot.agent
    if request.before_seq:
        memories = await load_memories_before_turn(search, request.user, agent, conversation.id, request.before_seq)
    else:
        memories = await load_memories(search, request.user, agent, request.snapshot.versions)
    if request.is_current_only:
        return UserMemory(memories=memories).restrict_to_conversation(conversation.external_id).memories
    return memories
