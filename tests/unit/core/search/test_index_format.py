from datetime import date

import numpy as np

from turnkeep_core.llm.embeddings.base import normalize_vector
from turnkeep_core.search.index_format import SearchableMessage, pack_keywords, pack_vectors
from turnkeep_core.search.index_page import IndexPage
from turnkeep_core.search.segments import Segment


def test_quantization_preserves_cosines():
    vectors = [normalize_vector(row) for row in np.random.default_rng(0).normal(size=(50, 384))]
    keywords = pack_keywords([SearchableMessage(index, "user", "", "a") for index in range(51)], date(2024, 1, 1))
    page = IndexPage([Segment.from_entry((b"", 1), keywords, pack_vectors([*vectors, None]))])
    expected = [*(np.array(vectors) @ vectors[0]), np.nan]
    np.testing.assert_allclose(page.compute_cosines(vectors[0]), expected, atol=0.002)
