"""A page of one user's index entries, decoded into arrays with one element for each message."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import batched
from operator import ne

import numpy as np
from numpy.typing import NDArray

from turnkeep_core.search.index_format import (
    MESSAGE_METADATA_DTYPE,
    TERM_DTYPE,
    MessageFlag,
    Vector,
    build_vector_dtype,
)
from turnkeep_core.search.segments import EntryKey, Segment, unpack_headers

type Scores = NDArray[np.float32]
type Mask = NDArray[np.bool_]
type Indexes = NDArray[np.intp]
type QueryTerm = tuple[int, ...]  # the hash of each spelling of a term

# Terms and vectors are concatenated in batches of about this size, which stay in the CPU's cache.
_BATCH_BYTES = 256 * 1024


class IndexPage:
    def __init__(self, segments: Sequence[Segment]) -> None:
        """`segments` are sorted by key, and none is empty."""
        self._segments = segments
        conversation_ids = [segment.conversation_id for segment in segments]
        headers, metadata = [segment.headers for segment in segments], [segment.metadata for segment in segments]
        self._seqs, metadata_sizes, _, self._vector_sizes = unpack_headers(b"".join(headers)).T.astype(np.intp, "C")
        self._message_counts = metadata_sizes // MESSAGE_METADATA_DTYPE.itemsize
        self.metadata = np.frombuffer(b"".join(metadata), MESSAGE_METADATA_DTYPE)
        self.message_count = len(self.metadata)
        self.term_counts = self.metadata["term_count"].astype(np.intp)
        self._flags = self.metadata["flags"].copy()
        self._postings: dict[int, Indexes] = {}

        segment_lengths = np.fromiter(map(len, metadata), np.intp, len(segments)) // MESSAGE_METADATA_DTYPE.itemsize
        id_changes = np.fromiter(map(ne, conversation_ids, [None, *conversation_ids], strict=False), bool)
        self._segment_starts = segment_lengths.cumsum() - segment_lengths
        # For each message, the index of its entry and of its conversation within the page.
        self.entry_indexes = np.arange(len(self._seqs)).repeat(self._message_counts)
        self.conversation_indexes = (id_changes.cumsum() - 1).repeat(segment_lengths)
        # For each conversation, the index of its first message.
        self.conversation_starts = self._segment_starts[id_changes]

    @property
    def entry_count(self) -> int:
        return len(self._seqs)

    def get_entry_keys(self, message_indexes: Indexes) -> list[EntryKey]:
        segment_indexes = self._segment_starts.searchsorted(message_indexes, "right") - 1
        conversation_ids = [self._segments[index].conversation_id for index in segment_indexes.tolist()]
        return list(zip(conversation_ids, self._seqs[self.entry_indexes[message_indexes]].tolist(), strict=True))

    def extract_entry(self, entry_index: int) -> Segment:
        segment_index = int(self._first_entry_indexes.searchsorted(entry_index, "right")) - 1
        position = entry_index - int(self._first_entry_indexes[segment_index])
        return self._segments[segment_index].slice_entries(position, position + 1)

    def get_speakers(self) -> set[int]:
        speakers = self.metadata["speaker"].copy()
        return set(np.unique(speakers[speakers != 0]).tolist())

    def has_flag(self, flag: MessageFlag) -> Mask:
        mask: Mask = self._flags & flag.value != 0
        return mask

    def is_same_conversation(self, distance: int) -> Mask:
        """Return, for each index `i`, whether messages `i` and `i + distance` are in the same conversation."""
        mask: Mask = self.conversation_indexes[distance:] == self.conversation_indexes[:-distance]
        return mask

    def follows_question(self) -> Mask:
        """Return, for each message except the first, whether it follows a question in its conversation."""
        return self.is_same_conversation(1) & self.has_flag(MessageFlag.CONTAINS_QUESTION)[:-1]

    def load_postings(self, terms: Iterable[QueryTerm]) -> None:
        """Find the messages of all `terms` in one pass, which `find_occurrences` then need not repeat."""
        hashes = sorted({term_hash for term in terms for term_hash in term}.difference(self._postings))
        if not hashes:
            return
        sorted_hashes = np.array(hashes, TERM_DTYPE)
        # A table of the low 16 bits rejects nearly all other terms with one lookup each.
        prefilter = np.zeros(1 << 16, bool)
        prefilter[sorted_hashes & 0xFFFF] = True
        batch_offsets, batch_hashes, term_count = [], [], 0
        for data in _join_in_batches([segment.terms for segment in self._segments]):
            batch = np.frombuffer(data, TERM_DTYPE)
            (offsets,) = prefilter.take(batch.view("<u2")[::2], mode="wrap").nonzero()
            batch_offsets.append(offsets + term_count)
            batch_hashes.append(batch[offsets])
            term_count += len(batch)
        found_hashes = np.concatenate(batch_hashes)
        message_indexes = self.term_counts.cumsum().searchsorted(np.concatenate(batch_offsets), "right")
        order = found_hashes.argsort()
        found_hashes, message_indexes = found_hashes[order], message_indexes[order]
        starts, stops = (found_hashes.searchsorted(sorted_hashes, side).tolist() for side in ("left", "right"))
        for term_hash, start, stop in zip(hashes, starts, stops, strict=True):
            self._postings[term_hash] = message_indexes[start:stop]

    def find_occurrences(self, terms: Collection[QueryTerm]) -> tuple[Indexes, Indexes]:
        """Return two parallel arrays with one element for each message that has a term: the indexes of both."""
        self.load_postings(terms)
        term_indexes_by_hash = {term_hash: index for index, term in enumerate(terms) for term_hash in term}
        postings = [self._postings[term_hash] for term_hash in term_indexes_by_hash]
        term_indexes = np.array(list(term_indexes_by_hash.values()), np.intp).repeat(list(map(len, postings)))
        message_indexes = np.concatenate(postings) if postings else term_indexes
        if len(postings) > len(terms):  # a message can have several spellings of one term
            message_indexes, term_indexes = divmod(np.unique(message_indexes * len(terms) + term_indexes), len(terms))
        return term_indexes, message_indexes

    def compute_cosines(self, vector: Vector) -> Scores:
        """Return each message's cosine similarity to `vector`, or NaN if it has no vector of the same dimensions."""
        dtype = build_vector_dtype(len(vector))
        is_comparable = self._vector_sizes == self._message_counts * dtype.itemsize
        packed_vectors = [segment.vectors for segment in self._segments]
        if self._vector_sizes[~is_comparable].any():
            all_bytes = np.frombuffer(b"".join(packed_vectors), np.uint8)
            packed_vectors = [all_bytes[is_comparable.repeat(self._vector_sizes)].tobytes()]
        batch_cosines = []
        for data in _join_in_batches(packed_vectors):
            batch = np.frombuffer(data, dtype)
            scales = np.where(batch["scale"] > 0, batch["scale"], np.nan)
            batch_cosines.append(np.einsum("ij,j->i", batch["values"], vector) * scales)
        cosines = np.full(self.message_count, np.nan, np.float32)
        cosines[is_comparable.repeat(self._message_counts)] = np.concatenate(batch_cosines)
        return cosines

    @cached_property
    def _first_entry_indexes(self) -> Indexes:
        return self.entry_indexes[self._segment_starts]


def _join_in_batches(columns: list[bytes]) -> Iterable[bytes]:
    batch_size = len(columns) * _BATCH_BYTES // (sum(map(len, columns)) or 1)
    return map(b"".join, batched(columns, min(max(batch_size, 1), len(columns)), strict=False))
