"""BM25 scores for a query's terms, with corpus statistics from one page of the user's index."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple, Self

import numpy as np

from turnkeep_core.search.index_page import Indexes, IndexPage, Mask, QueryTerm, Scores

BM25_K1 = 1.2
BM25_B = 0.75

_MAX_SCORED_TERMS = 128  # the terms with the lowest document frequency are scored
_MAX_MATRIX_CELLS = 50_000

# Adjacent messages usually share a topic, so their terms also count. A preceding question has the highest weight.
_NEIGHBOR_WEIGHT = 0.3
_QUESTION_WEIGHT = 0.8
_WINDOW_OFFSETS = np.arange(-2, 3)[:, None]


@dataclass(frozen=True, slots=True)
class KeywordScores:
    message_scores: Scores  # of each message with its neighbors, normalized so that the maximum is 1
    conversation_scores: Scores  # of each message's conversation, normalized in the same way
    has_all_terms: Mask  # the message itself contains every query term
    query_coverage: float  # the top message score relative to the query's total IDF, from 0 to 1


def compute_keyword_scores(page: IndexPage, terms: Mapping[QueryTerm, float]) -> KeywordScores:
    """`terms` maps each query term to its weight."""
    weights = list(terms.values())
    term_indexes, message_indexes = page.find_occurrences(terms)
    document_frequencies = np.bincount(term_indexes, minlength=len(terms))
    idfs = [
        weight * compute_idf(frequency, page.message_count)
        for weight, frequency in zip(weights, document_frequencies.tolist(), strict=True)
    ]
    message_scores = np.zeros(page.message_count, np.float32)
    conversation_count = len(page.conversation_starts)
    conversation_scores = np.zeros(conversation_count, np.float32)
    matched_terms = np.flatnonzero(document_frequencies)
    scored_terms = matched_terms[np.argsort(document_frequencies[matched_terms], kind="stable")[:_MAX_SCORED_TERMS]]

    lengths = page.term_counts.astype(np.float32)
    window = _NeighborWindow.from_page(page)
    conversation_norms = _compute_length_norms(np.add.reduceat(lengths, page.conversation_starts))
    # Only the messages near an occurrence can score, so the matrices below have a column only for those.
    nearby_indexes = _list_nearby_indexes(message_indexes, page.message_count)
    nearby_norms = _compute_length_norms(window.compute_weighted_sums(lengths))[nearby_indexes]
    nearby_window, nearby_scores = window.select_messages(nearby_indexes), message_scores[nearby_indexes]
    batch_size = max(_MAX_MATRIX_CELLS // max(len(nearby_indexes), conversation_count), 1)
    for batch in batched(scored_terms.tolist(), batch_size, strict=False):
        rows_by_term = np.full(len(terms), -1)
        rows_by_term[list(batch)] = range(len(batch))
        is_in_batch = (rows := rows_by_term[term_indexes]) >= 0
        rows, postings = rows[is_in_batch], message_indexes[is_in_batch]

        frequencies = np.zeros((len(batch), len(nearby_indexes)), np.float32)
        frequencies[rows, nearby_indexes.searchsorted(postings)] = 1
        saturations = _apply_saturation(nearby_window.compute_weighted_sums(frequencies), nearby_norms)
        _add_weighted_rows(nearby_scores, saturations, [idfs[term] for term in batch])

        cells = rows * conversation_count + page.conversation_indexes[postings]
        counts = np.bincount(cells, minlength=len(batch) * conversation_count).reshape(len(batch), -1)
        conversation_idfs = [
            weights[term] * compute_idf(frequency, conversation_count)
            for term, frequency in zip(batch, (counts > 0).sum(axis=1).tolist(), strict=True)
        ]
        saturations = _apply_saturation(counts.astype(np.float32), conversation_norms)
        _add_weighted_rows(conversation_scores, saturations, conversation_idfs)
    message_scores[nearby_indexes] = nearby_scores

    max_score = message_scores.max()
    return KeywordScores(
        message_scores=message_scores / (max_score or 1),
        conversation_scores=(conversation_scores / (conversation_scores.max() or 1))[page.conversation_indexes],
        has_all_terms=np.bincount(message_indexes, minlength=page.message_count) == max(len(terms), 1),
        query_coverage=min(1.0, float(max_score / (sum(idfs) or 1))),
    )


def compute_idf(document_frequency: int, document_count: int) -> float:
    return math.log1p((document_count - document_frequency + 0.5) / (document_frequency + 0.5))


class _NeighborWindow(NamedTuple):
    """The weights of the two messages before and the two after each message, within its conversation.

    Element `i` of an array is the weight between message `i` and a later one.
    """

    extra_question_weights: Scores
    weights_by_distance: dict[int, Scores]

    @classmethod
    def from_page(cls, page: IndexPage) -> Self:
        return cls(
            page.follows_question() * np.float32(_QUESTION_WEIGHT - _NEIGHBOR_WEIGHT),
            {distance: page.is_same_conversation(distance) * np.float32(_NEIGHBOR_WEIGHT) for distance in (1, 2)},
        )

    def select_messages(self, indexes: Indexes) -> _NeighborWindow:
        """The result gives the same sums if `indexes` has each message with a nonzero value, and its neighbors."""
        return _NeighborWindow(
            self.extra_question_weights[indexes[:-1]],
            {distance: weights[indexes[:-distance]] for distance, weights in self.weights_by_distance.items()},
        )

    def compute_weighted_sums(self, values: Scores) -> Scores:
        """The last axis of `values` has one element for each message."""
        sums = values.copy()
        sums[..., 1:] += self.extra_question_weights * values[..., :-1]
        for distance, weights in self.weights_by_distance.items():
            sums[..., distance:] += weights * values[..., :-distance]
            sums[..., :-distance] += weights * values[..., distance:]
        return sums


def _list_nearby_indexes(message_indexes: Indexes, message_count: int) -> Indexes:
    is_nearby = np.zeros(message_count, bool)
    is_nearby.put(message_indexes + _WINDOW_OFFSETS, True, mode="clip")
    return np.flatnonzero(is_nearby)


def _add_weighted_rows(totals: Scores, rows: Scores, weights: list[float]) -> None:
    for row in rows * np.array(weights, np.float32)[:, None]:
        totals += row


def _compute_length_norms(lengths: Scores) -> Scores:
    """Return, for each document, the term frequency that yields half of the maximum score."""
    relative_lengths = lengths / float(lengths.mean() or 1)
    return (BM25_K1 * (1 - BM25_B + BM25_B * relative_lengths)).astype(np.float32)


def _apply_saturation(frequencies: Scores, length_norms: Scores) -> Scores:
    return (BM25_K1 + 1) * frequencies / (frequencies + length_norms)
