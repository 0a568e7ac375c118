"""Locates the earlier messages that repeat a memory which is being deleted, but from which no memory was extracted.

They get tombstones with the deletion, while the deleted text is still known. Nothing then depends on the turn that
stated the memory, or on the one that asked to forget it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cache
from math import ceil
from uuid import UUID

from turnkeep_core.derivation.repeats import RepeatFinder
from turnkeep_core.domain.memories import select_visible
from turnkeep_core.domain.proposals import LinkCandidate
from turnkeep_core.domain.spans import has_overlap
from turnkeep_core.domain.statements import Statement
from turnkeep_core.domain.tenant_settings import ProfileKey
from turnkeep_core.postgres.database import Session
from turnkeep_core.repositories.repeats import list_repeat_candidates
from turnkeep_core.repositories.statements import StatementSource

_MAX_SEARCH_WORDS = 32  # each is searched for in every index entry of the user


async def find_repeat_spans(
    session: Session,
    user_id: bytes,
    keys: Mapping[str, ProfileKey],
    statements: Sequence[Statement],
    deleted_ids: Collection[UUID],
    *,
    requests: Sequence[LinkCandidate] = (),
    agent: str | None = None,
    before: datetime | None = None,
) -> dict[StatementSource, list[range]]:
    """`statements` are the stored ones, including `deleted_ids`. `requests` to forget also cover what they name.

    `agent` and `before` are as in `list_repeat_candidates`.
    """
    deleted = [statement for statement in statements if statement.id in deleted_ids]
    if not (word_sets := RepeatFinder(deleted, requests, keys).list_search_words()):
        return {}
    words = sorted(frozenset[str]().union(*word_sets), key=len, reverse=True)[:_MAX_SEARCH_WORDS]
    min_match_count = ceil(min(map(len, word_sets)) / 2)
    candidates = await list_repeat_candidates(session, user_id, words, min_match_count, agent=agent, before=before)

    @cache
    def get_finder(conversation_agent: str | None) -> RepeatFinder:
        return RepeatFinder(select_visible(deleted, conversation_agent), requests, keys)

    def find_spans() -> dict[StatementSource, list[range]]:
        spans_by_source: defaultdict[StatementSource, list[range]] = defaultdict(list)
        quote_spans = _map_quote_spans(statements)
        for candidate in candidates:
            known_spans = [*candidate.deleted_spans, *quote_spans[candidate.source.conversation_id, candidate.turn.seq]]
            spans = get_finder(candidate.agent).find_spans(candidate.turn)
            spans_by_source[candidate.source] += [span for span in spans if not has_overlap([span], known_spans)]
        return {source: spans for source, spans in spans_by_source.items() if spans}

    return await asyncio.to_thread(find_spans)


def _map_quote_spans(statements: Sequence[Statement]) -> defaultdict[tuple[bytes | None, int | None], list[range]]:
    """Text that a statement quotes has been linked, and the deletion covers it only if it is the same memory."""
    spans_by_turn: defaultdict[tuple[bytes | None, int | None], list[range]] = defaultdict(list)
    for statement in statements:
        spans_by_turn[statement.conversation_id, statement.seq] += statement.quote_spans
    return spans_by_turn
