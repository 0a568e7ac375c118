"""Runs recall's searches, and divides its tokens between their results."""

from turnkeep_core.application.recall import summaries
from turnkeep_core.application.recall.memories import select_memories
from turnkeep_core.application.recall.messages import add_message_items
from turnkeep_core.application.recall.request import RecallRequest
from turnkeep_core.application.search import SearchService
from turnkeep_core.domain.prompt.recall import MessageItem, RecallItem, RecallSelection
from turnkeep_core.search.scan import IndexScan

_TOKENS_PER_CANDIDATE = 20  # half of a typical message, because some candidates are duplicates or too long
_MIN_CANDIDATES, _MAX_CANDIDATES = 10, 1_000
_MIN_SUMMARY_TOKENS = 50
_MEMORY_SHARE = 0.15
_SUFFICIENT_MESSAGE_COUNT = 5  # with this many, further memories and summaries would mostly repeat them


async def select_items(search: SearchService, request: RecallRequest) -> list[RecallItem]:
    """Select in this order: a recap's summaries, the best memories, messages, further memories, matching summaries."""
    user, max_tokens = request.user, request.context.remaining_tokens
    selection = RecallSelection(max_tokens)
    embedding = await search.embed_query(user, request.query, is_recall=True) if request.query.topics else None

    candidate_count = min(max(max_tokens // _TOKENS_PER_CANDIDATE, _MIN_CANDIDATES), _MAX_CANDIDATES)
    scan = IndexScan(request.query, embedding, candidate_count, only_relevant=True)
    if request.has_other_messages:
        await search.scan_index(user, request.scope, scan)

    recaps = []
    if request.query.asks_for_recap:
        recaps = await summaries.select_conversations(search, request, scan.top_matches)
        selection.add_items(summaries.build_summary_items(request, recaps))
    memories = await select_memories(search, request, embedding, candidate_count)
    selection.add_items(memories, reserved_tokens=int((1 - _MEMORY_SHARE) * selection.remaining_tokens))
    last_turn_keys = summaries.list_last_turn_keys(recaps)
    if last_turn_keys or scan.top_matches:
        await add_message_items(selection, search, request, last_turn_keys, scan.top_matches, scan.secret_label_keys)

    if sum(isinstance(item, MessageItem) for item in selection.items) >= _SUFFICIENT_MESSAGE_COUNT:
        return selection.items
    selection.add_items([memory for memory in memories if memory not in selection.items])
    if not request.query.asks_for_recap and selection.remaining_tokens >= _MIN_SUMMARY_TOKENS:
        recaps = await summaries.select_conversations(search, request, scan.top_matches)
        selection.add_items(summaries.build_summary_items(request, recaps))
    return selection.items
