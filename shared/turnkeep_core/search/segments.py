"""Segments: consecutive index entries of one conversation, stored by column so that no step handles single entries."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Self

import msgspec
import numpy as np
from msgspec.structs import force_setattr
from numpy.typing import NDArray

from turnkeep_core.search.index_format import PackedKeywords

type EntryKey = tuple[bytes, int]  # (conversation_id, seq)

MAX_PAGE_ENTRIES = 25_000
MAX_PAGE_BYTES = 32 * 1024 * 1024

# An entry's header is its seq, then the byte counts of its metadata, its terms and its vectors.
_HEADER_DTYPE = np.dtype((">i4", 4))
_SEGMENT_OVERHEAD_BYTES = 450  # its Python objects, and its slot in a dict


class Segment(msgspec.Struct, frozen=True, gc=False):
    conversation_id: bytes
    last_seq: int  # the end of the range that it covers, in which some turns may have no entry
    headers: bytes
    metadata: bytes
    terms: bytes
    vectors: bytes
    byte_count: int = 0  # computed, without `headers`

    def __post_init__(self) -> None:
        force_setattr(self, "byte_count", len(self.metadata) + len(self.terms) + len(self.vectors))

    @classmethod
    def from_entry(cls, key: EntryKey, keywords: PackedKeywords, vectors: bytes = b"") -> Self:
        header = np.array([key[1], *map(len, keywords), len(vectors)], _HEADER_DTYPE.base)
        return cls(*key, header.tobytes(), *keywords, vectors)

    @property
    def entry_count(self) -> int:
        return len(self.headers) // _HEADER_DTYPE.itemsize

    def slice_entries(self, start: int, stop: int) -> Segment:
        """`start` and `stop` are entry indexes, with `start < stop`."""
        headers = unpack_headers(self.headers)
        starts, stops = headers[:start, 1:].sum(axis=0).tolist(), headers[:stop, 1:].sum(axis=0).tolist()
        columns = zip((self.metadata, self.terms, self.vectors), starts, stops, strict=True)
        metadata, terms, vectors = (column[start_offset:stop_offset] for column, start_offset, stop_offset in columns)
        last_seq = int(headers[stop - 1, 0])
        return Segment(self.conversation_id, last_seq, headers[start:stop].tobytes(), metadata, terms, vectors)


get_last_key = attrgetter("conversation_id", "last_seq")


def unpack_headers(headers: bytes) -> NDArray[np.int32]:
    """Return one row for each entry."""
    return np.frombuffer(headers, _HEADER_DTYPE)


def count_segment_bytes(segments: Iterable[Segment]) -> int:
    return sum([segment.byte_count for segment in segments])


def count_entries(segments: Iterable[Segment]) -> int:
    return sum([len(segment.headers) for segment in segments]) // _HEADER_DTYPE.itemsize


def estimate_memory_bytes(segments: Sequence[Segment]) -> int:
    header_bytes = count_entries(segments) * _HEADER_DTYPE.itemsize
    return count_segment_bytes(segments) + header_bytes + len(segments) * _SEGMENT_OVERHEAD_BYTES


def truncate_to_page(segments: Sequence[Segment]) -> list[Segment] | None:
    """Keep the entries up to the one that reaches `MAX_PAGE_ENTRIES` or `MAX_PAGE_BYTES`. Return None if none does."""
    if count_entries(segments) < MAX_PAGE_ENTRIES and count_segment_bytes(segments) < MAX_PAGE_BYTES:
        return None
    remaining_entries, remaining_bytes = MAX_PAGE_ENTRIES, MAX_PAGE_BYTES
    for index, segment in enumerate(segments):
        if segment.entry_count >= remaining_entries or segment.byte_count >= remaining_bytes:
            end_offsets = unpack_headers(segment.headers)[:, 1:].sum(axis=1).cumsum().tolist()
            entry_count = min(remaining_entries, bisect_right(end_offsets, remaining_bytes - 1) + 1)
            return [*segments[:index], segment.slice_entries(0, entry_count)]
        remaining_entries -= segment.entry_count
        remaining_bytes -= segment.byte_count
    raise AssertionError("the totals of `segments` reach a page limit, so one segment must")


def merge_entries(sorted_segments: Sequence[Segment], single_entries: Iterable[Segment]) -> list[Segment]:
    """Insert each of `single_entries` in the order of keys, unless its key is present. Empty segments are dropped."""
    segments = [segment for segment in sorted_segments if segment.headers]
    for entry in single_entries:
        index = bisect_left(segments, get_last_key(entry), key=get_last_key)
        if index == len(segments) or (segment := segments[index]).conversation_id != entry.conversation_id:
            segments.insert(index, entry)
        elif entry.last_seq not in (seqs := unpack_headers(segment.headers)[:, 0].tolist()):
            position = bisect_left(seqs, entry.last_seq)
            before = [segment.slice_entries(0, position)] if position else []
            after = [segment.slice_entries(position, len(seqs))] if position < len(seqs) else []
            segments[index : index + 1] = [*before, entry, *after]
    return segments
