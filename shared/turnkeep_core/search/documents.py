"""Ranks texts that have no index entry, such as memories and summaries, with the same signals as messages."""

from collections.abc import Sequence
from datetime import date

import numpy as np

from turnkeep_core.search.index_format import MessageFlag, PackedKeywords, SearchableMessage, pack_keywords
from turnkeep_core.search.index_page import IndexPage
from turnkeep_core.search.query import Query, QueryEmbedding
from turnkeep_core.search.scan import compute_scores
from turnkeep_core.search.segments import Segment, get_last_key


def index_document(document_id: str, text: str, day: date) -> Segment:
    """A document is indexed as a conversation with one statement by the user about themselves."""
    message = SearchableMessage(0, "user", "", text)
    keywords = pack_keywords([message], day, MessageFlag.FROM_USER | MessageFlag.FIRST_PERSON)
    return Segment.from_entry((document_id.encode(), 1), keywords)


def attach_vector(document: Segment, packed_vector: bytes) -> Segment:
    keywords = PackedKeywords(document.metadata, document.terms)
    return Segment.from_entry(get_last_key(document), keywords, packed_vector)


def rank_documents(
    documents: Sequence[Segment], query: Query, embedding: QueryEmbedding | None, *, only_relevant: bool
) -> list[int]:
    """Return the indexes of the `documents` that match `query`, best first. Equal scores keep their order."""
    if not documents:
        return []
    scores = compute_scores(IndexPage(documents), query, embedding, only_relevant=only_relevant)
    indexes: list[int] = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > -np.inf)].tolist()
    return indexes
