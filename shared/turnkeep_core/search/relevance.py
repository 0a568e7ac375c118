"""The relevance filter for recall.

Ranking is relative, so some message always ranks first. Recalled messages are added to a prompt automatically, so
they must also pass these absolute thresholds.
"""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from turnkeep_core.search.index_format import MessageFlag
from turnkeep_core.search.index_page import IndexPage, Mask, QueryTerm, Scores
from turnkeep_core.search.query import Query

# Longer texts share more topics by chance, so the required overlap grows with the square root of each length. For a
# message of typical length, one shared topic suffices if the query has two topics, or three in a short history.
_MAX_SHORT_HISTORY_MESSAGES = 100
_TYPICAL_TERM_COUNT = 30

# A long history contains some term of almost any question, so a question that is not personal needs more overlap.
_GENERAL_QUESTION_OVERLAP_FACTOR = 1.5

# A term is rare if its document frequency is within either limit.
_MAX_RARE_TERM_FRACTION = 0.05
_MAX_RARE_TERM_FREQUENCY = 10

# A statement by the user about themselves can affect the answer without resembling the question, as an allergy affects
# the choice of a restaurant, so its threshold is lower.
_MIN_SIMILARITY = 0.3
_MIN_STATEMENT_SIMILARITY = 0.17
_MIN_GENERAL_QUESTION_SIMILARITY = 0.4
_MIN_GENERAL_QUESTION_STATEMENT_SIMILARITY = 0.3
_MIN_KEYWORD_MATCH_SIMILARITY = 0.15  # below this, a shared term is a false positive

_MAX_GENERAL_QUESTION_MESSAGES = 3
_MIN_RELATIVE_SCORE = 0.45
_MIN_RARE_TOPICS = 2


def compute_relevance_mask(page: IndexPage, query: Query, similarities: Scores | None) -> Mask:
    """`similarities` range from 0 for unrelated texts to 1 for identical texts, with NaN for a missing vector."""
    is_in_period = np.zeros(page.message_count, bool)
    if query.period and query.refers_to_past:
        is_in_period = query.period.compute_proximity(page.metadata["epoch_day"]) == 1
    if not query.topics:
        return is_in_period
    is_general = _is_general_question(page, query)
    is_relevant = _has_topic_overlap(page, query, _GENERAL_QUESTION_OVERLAP_FACTOR if is_general else 1)
    if query.is_memory_request:
        # The query implies that a relevant message exists, so a false negative costs more than a false positive.
        is_relevant |= is_in_period | (_count_rare_terms(page, query.topics) > 0)
    elif query.is_personal:
        # A long message about the user's life has many topics, of which an earlier message shares only a few.
        is_relevant |= _count_rare_terms(page, query.topics) >= _MIN_RARE_TOPICS * _compute_length_factors(page)
    if query.is_personal and query.topic_characters:
        # A one-character word can be part of a query bigram that no message contains, such as 猫 in 我家猫 or 猫咪.
        rare_character_counts = _count_rare_terms(page, query.topic_characters)
        is_relevant |= 2 * rare_character_counts >= len(query.topic_characters) * _compute_length_factors(page)
    if similarities is not None:
        is_relevant &= ~(similarities < _MIN_KEYWORD_MATCH_SIMILARITY)
        is_relevant |= similarities >= _compute_min_similarities(page, query, is_general=is_general)
    is_relevant[1:] |= is_relevant[:-1] & page.follows_question()
    return is_relevant


def refine_by_score(page: IndexPage, query: Query, is_relevant: Mask, scores: Scores) -> Mask:
    """`is_relevant` is the result of `compute_relevance_mask`, and has at least one true element."""
    if not query.topics:
        return is_relevant
    if query.refers_to_past:
        # The history covers the topic. The answer often has other words than the question, so the ranking decides.
        return scores >= _MIN_RELATIVE_SCORE * scores.max()
    if _is_general_question(page, query) and np.count_nonzero(is_relevant) > _MAX_GENERAL_QUESTION_MESSAGES:
        has_top_score: Mask = scores >= np.sort(scores[is_relevant])[-_MAX_GENERAL_QUESTION_MESSAGES]
        return is_relevant & has_top_score
    return is_relevant


def _is_general_question(page: IndexPage, query: Query) -> bool:
    is_long_history = page.message_count > _MAX_SHORT_HISTORY_MESSAGES
    return is_long_history and not query.is_personal and not query.asks_for_recommendation


def _compute_min_similarities(page: IndexPage, query: Query, *, is_general: bool) -> NDArray[np.float64]:
    is_statement = (
        page.has_flag(MessageFlag.FROM_USER)
        & page.has_flag(MessageFlag.FIRST_PERSON)
        & ~page.has_flag(MessageFlag.CONTAINS_QUESTION)
    )
    if is_general:
        return np.where(is_statement, _MIN_GENERAL_QUESTION_STATEMENT_SIMILARITY, _MIN_GENERAL_QUESTION_SIMILARITY)
    depends_on_user = query.is_personal or query.asks_for_recommendation
    return np.where(is_statement & depends_on_user, _MIN_STATEMENT_SIMILARITY, _MIN_SIMILARITY)


def _has_topic_overlap(page: IndexPage, query: Query, overlap_factor: float) -> Mask:
    _, message_indexes = page.find_occurrences(query.topics)
    query_length = len(query.topics) / (3 if page.message_count <= _MAX_SHORT_HISTORY_MESSAGES else 2)
    min_overlaps = np.minimum(overlap_factor * np.sqrt(query_length) * _compute_length_factors(page), len(query.topics))
    mask: Mask = np.bincount(message_indexes, minlength=page.message_count) >= min_overlaps
    return mask


def _compute_length_factors(page: IndexPage) -> NDArray[np.float64]:
    """Return each message's expected random overlap with a query, relative to a message of typical length."""
    factors: NDArray[np.float64] = np.sqrt(np.maximum(page.term_counts / _TYPICAL_TERM_COUNT, 1))
    return factors


def _count_rare_terms(page: IndexPage, terms: Collection[QueryTerm]) -> NDArray[np.intp]:
    term_indexes, message_indexes = page.find_occurrences(terms)
    max_frequency = max(_MAX_RARE_TERM_FREQUENCY, _MAX_RARE_TERM_FRACTION * page.message_count)
    is_rare = np.bincount(term_indexes)[term_indexes] <= max_frequency
    return np.bincount(message_indexes[is_rare], minlength=page.message_count)
