"""Adds the memories, messages and summaries that are relevant to the user's message to a prompt."""

import asyncio
from collections.abc import Sequence

from turnkeep.errors import TurnkeepError
from turnkeep_core.application.memory_reader import MemoryScope, MemorySnapshot
from turnkeep_core.application.recall.request import RecallRequest
from turnkeep_core.application.recall.selection import select_items
from turnkeep_core.application.search import SearchService
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import ChatMessage, extract_indexable_text
from turnkeep_core.domain.prompt.budget import PromptContext, find_last_user_index
from turnkeep_core.domain.prompt.recall import MIN_ITEM_TOKENS, add_recall_block
from turnkeep_core.observability import tracing
from turnkeep_core.observability.logging import log
from turnkeep_core.observability.metrics import OMITTED_RECALLS

RECALL_TIMEOUT_SECONDS = 1.5


async def add_recall(
    context: PromptContext,
    search: SearchService,
    conversation: ConversationRef,
    snapshot: MemorySnapshot,
    input_messages: list[ChatMessage],
    scope: MemoryScope,
    *,
    resent_messages: Sequence[ChatMessage] = (),
    before_seq: int | None = None,
) -> None:
    """Search for the last user message of `input_messages`, and add the results that fit to `context`.

    `resent_messages` is the history that the request already contains. `before_seq` is the one that `snapshot` was read
    with. If the search times out or fails, this sets `context.is_recall_omitted` and does not raise.
    """
    if context.remaining_tokens < MIN_ITEM_TOKENS or (index := find_last_user_index(input_messages)) is None:
        return
    request = RecallRequest(
        conversation=conversation,
        snapshot=snapshot,
        context=context,
        query_text=extract_indexable_text(input_messages[index]),
        is_current_only=scope == "conversation" or not snapshot.user_memory.is_enabled,
        resent_messages=resent_messages,
        before_seq=before_seq,
    )
    if not (request.has_other_messages or request.has_other_memories) or not request.query.can_trigger_recall:
        return
    try:
        with tracing.start_span("recall"):
            async with asyncio.timeout(RECALL_TIMEOUT_SECONDS):
                items = await select_items(search, request)
    except Exception as error:  # noqa: BLE001 - a prompt is valid without recall
        context.is_recall_omitted = True
        _report_omission(error)
    else:
        add_recall_block(context, items)


def _report_omission(error: Exception) -> None:
    OMITTED_RECALLS.labels("timeout" if isinstance(error, TimeoutError) else "error").inc()
    if isinstance(error, TimeoutError):
        log.warning("recall omitted", cause=f"The search timed out after {RECALL_TIMEOUT_SECONDS} s.")
    elif isinstance(error, TurnkeepError):
        log.warning("recall omitted", cause=error.message)
    else:
        log.error("recall omitted", exc_info=error)
