"""Selects the earlier conversations that recall may summarize."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from turnkeep.models import RecalledSummary
from turnkeep_core.application.recall.request import RecallRequest
from turnkeep_core.application.search import SearchService
from turnkeep_core.application.search_cache import estimate_object_bytes
from turnkeep_core.application.search_offloading import MAX_INLINE_CHARACTERS, offload_if, rank_without_blocking
from turnkeep_core.derivation.secret_masking import mask_secrets
from turnkeep_core.domain.prompt.recall import SummaryItem
from turnkeep_core.repositories import search_index
from turnkeep_core.repositories.search_index import ConversationRecap
from turnkeep_core.search.documents import index_document
from turnkeep_core.search.scan import MessageMatch
from turnkeep_core.search.segments import EntryKey, Segment, estimate_memory_bytes

# The candidates are the conversations that were written last, and those of the best matching messages.
_RECENT_CONVERSATION_COUNT = 10
_MATCH_COUNT = 5

_MAX_CONVERSATIONS = 2
_MAX_LAST_TURNS = 4


class _CachedSummaries(NamedTuple):
    documents: dict[RecalledSummary, Segment]  # keyed by content, so none can be stale


async def select_conversations(
    search: SearchService, request: RecallRequest, matches: Sequence[MessageMatch]
) -> list[ConversationRecap]:
    """Return the conversations whose summary matches the query, best first.

    A request for a recap also selects the conversation of the best match and, unless it has a date, the latest one.
    """
    if not request.has_other_conversations:
        return []
    matched_ids = [match.conversation_id for match in matches[:_MATCH_COUNT]]
    recaps = await search.run_query(
        request.user,
        lambda database: search_index.list_conversation_recaps(
            database, request.scope, matched_ids, _RECENT_CONVERSATION_COUNT
        ),
    )
    summaries = [(recap, recap.summary) for recap in recaps if recap.summary]
    documents = await _index_summaries(search, request, [summary for _, summary in summaries])
    indexes = await rank_without_blocking(documents, request.query, None, only_relevant=True)
    selected = [summaries[index][0] for index in indexes]
    if request.query.asks_for_recap:
        best_match = [recap for recap in recaps if [recap.conversation_id] == matched_ids[:1]]
        selected = (best_match or selected[:1]) + ([] if request.query.period else recaps[:1])
    return list(dict.fromkeys(selected))[:_MAX_CONVERSATIONS]


def build_summary_items(request: RecallRequest, recaps: Sequence[ConversationRecap]) -> list[SummaryItem]:
    return [
        SummaryItem(
            msgspec.structs.replace(summary, text=mask_secrets(summary.text)),
            request.is_outdated(summary.conversation, 1, summary.through),
        )
        for recap in recaps
        if (summary := recap.summary)
    ]


def list_last_turn_keys(recaps: Sequence[ConversationRecap]) -> list[EntryKey]:
    """Return each conversation's last turn and the others that its summary lacks, newest first."""
    return [
        (recap.conversation_id, seq)
        for distance in range(_MAX_LAST_TURNS)
        for recap in recaps
        if (seq := recap.last_seq - distance) > (recap.summary.through if recap.summary and distance else 0)
    ]


async def _index_summaries(
    search: SearchService, request: RecallRequest, summaries: list[RecalledSummary]
) -> list[Segment]:
    cache_key = request.user.id, request.snapshot.agent
    (cached_documents,) = search.cache.get(_CachedSummaries, cache_key) or _CachedSummaries({})

    def index_summaries() -> list[Segment]:
        return [
            cached_documents.get(summary)
            or index_document(summary.conversation, summary.text, summary.created_at.date())
            for summary in summaries
        ]

    uncached_length = sum(len(summary.text) for summary in summaries if summary not in cached_documents)
    documents = await offload_if(uncached_length > MAX_INLINE_CHARACTERS, index_summaries)
    byte_count = estimate_memory_bytes(documents) + estimate_object_bytes(summaries)
    search.cache.put(cache_key, _CachedSummaries(dict(zip(summaries, documents, strict=True))), byte_count)
    return documents
