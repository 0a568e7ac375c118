"""Finds the top-ranked messages of a paginated index, with one page in memory at a time.

Scores from different pages are not comparable. The top candidates of each page are therefore ranked again with the
next page, and the last ranking is the result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from turnkeep_core.search.index_page import Indexes, IndexPage, Scores
from turnkeep_core.search.query import Query, QueryEmbedding, resolve_speakers
from turnkeep_core.search.ranking import score_messages
from turnkeep_core.search.relevance import compute_relevance_mask, refine_by_score
from turnkeep_core.search.segments import (
    MAX_PAGE_BYTES,
    EntryKey,
    Segment,
    count_entries,
    count_segment_bytes,
    merge_entries,
)
from turnkeep_core.search.terms import count_terms, hash_terms

_MIN_CANDIDATES = 100

_COST_PER_SEGMENT = 500
_COST_PER_TERM = 30_000
_COST_PER_TERM_AND_ENTRY = 20

_SECRET_LABEL_TERMS = [
    (term_hash,)
    for term_hash in hash_terms(
        [*count_terms("password passcode passphrase pin cvv cvc key"), "密码", "口令", "证码", "全码"]
    )
]


class MessageMatch(NamedTuple):
    conversation_id: bytes
    seq: int
    message_index: int
    score: float

    @property
    def key(self) -> EntryKey:
        return self.conversation_id, self.seq


class IndexScan:
    def __init__(self, query: Query, embedding: QueryEmbedding | None, limit: int, *, only_relevant: bool) -> None:
        """`query` was parsed without speakers."""
        self._query, self._embedding = query, embedding
        self._limit, self._only_relevant = limit, only_relevant
        self._candidate_entries: list[Segment] = []
        self.top_matches: list[MessageMatch] = []
        # The turns that may name a secret, which a matched message can repeat without naming it.
        self.secret_label_keys: set[EntryKey] = set()

    @property
    def model_id(self) -> str | None:
        return self._embedding.model_id if self._embedding else None

    def estimate_cost(self, segments: Sequence[Segment]) -> int:
        return estimate_scan_cost([*segments, *self._candidate_entries], self._query)

    def add_candidates(self, single_entries: Sequence[Segment]) -> None:
        """`single_entries` may be in any order. They are ranked with the next page."""
        self._candidate_entries += single_entries

    def rank_page(self, segments: Sequence[Segment], *, is_last: bool) -> None:
        """Rank `segments`, which are sorted by key, with the previous candidates. The last page sets `top_matches`."""
        segments = merge_entries(segments, self._candidate_entries)
        if not segments:
            return
        page = IndexPage(segments)
        query = resolve_speakers(self._query, page.get_speakers())
        page.load_postings([*query.all_terms, *_SECRET_LABEL_TERMS])
        self.secret_label_keys.update(page.get_entry_keys(page.find_occurrences(_SECRET_LABEL_TERMS)[1]))
        scores = compute_scores(page, query, self._embedding, only_relevant=self._only_relevant)
        if not is_last:
            candidates = _select_top_indexes(page, scores, max(self._limit, _MIN_CANDIDATES))
            self._candidate_entries = _extract_with_neighbors(page, page.entry_indexes[candidates].tolist())
            return
        top_indexes = _select_top_indexes(page, scores, self._limit)
        message_indexes, top_scores = page.metadata["message_index"][top_indexes].tolist(), scores[top_indexes].tolist()
        self.top_matches = [
            MessageMatch(*key, message_index, round(score, 3))
            for key, message_index, score in zip(
                page.get_entry_keys(top_indexes), message_indexes, top_scores, strict=True
            )
        ]


def estimate_scan_cost(segments: Sequence[Segment], query: Query) -> int:
    """Return the cost of ranking `segments`, in units of the time that scanning one byte of the index takes."""
    term_cost = _COST_PER_TERM + _COST_PER_TERM_AND_ENTRY * count_entries(segments)
    return count_segment_bytes(segments) + len(segments) * _COST_PER_SEGMENT + len(query.terms) * term_cost


def compute_scores(page: IndexPage, query: Query, embedding: QueryEmbedding | None, *, only_relevant: bool) -> Scores:
    """Return each message's score, or -inf if it does not match."""
    page.load_postings(query.all_terms)
    cosines = page.compute_cosines(embedding.vector) if embedding else None
    if not only_relevant:
        return score_messages(page, query, cosines)
    similarities = embedding.rescale_cosines(cosines) if embedding and cosines is not None else None
    is_relevant = compute_relevance_mask(page, query, similarities)
    if not is_relevant.any():
        return np.full(page.message_count, -np.inf, np.float32)
    scores = score_messages(page, query, cosines)
    return np.where(refine_by_score(page, query, is_relevant, scores), scores, -np.inf)


def _select_top_indexes(page: IndexPage, scores: Scores, limit: int) -> Indexes:
    """Return the indexes of up to `limit` matching messages, in descending order of score."""
    indexes = np.flatnonzero(scores > -np.inf)
    if len(indexes) > limit:
        indexes = indexes[scores[indexes] >= np.partition(scores, -limit)[-limit]]
    # On equal scores the newer message ranks first, because it is less likely to be outdated.
    return indexes[np.lexsort((indexes, page.metadata["epoch_day"][indexes], scores[indexes]))[::-1][:limit]]


def _extract_with_neighbors(page: IndexPage, entry_indexes: list[int]) -> list[Segment]:
    """Return the entries at `entry_indexes` and their adjacent entries, stopping once they exceed `MAX_PAGE_BYTES`."""
    entries: list[Segment] = []
    remaining_bytes = MAX_PAGE_BYTES
    for index in entry_indexes:
        window = list(map(page.extract_entry, range(max(index - 1, 0), min(index + 2, page.entry_count))))
        entries += window
        remaining_bytes -= count_segment_bytes(window)
        if remaining_bytes < 0:
            break
    return entries
