"""Operations on segments give what the same operations on a list of entries do."""

from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from turnkeep_core.search import segments
from turnkeep_core.search.index_format import PackedKeywords
from turnkeep_core.search.segments import Segment, get_last_key, merge_entries, truncate_to_page

KEYS = st.tuples(st.sampled_from([b"a", b"b", b"c"]), st.integers(1, 8))
COLUMN = st.binary(max_size=4)
ENTRIES = st.lists(
    st.builds(Segment.from_entry, KEYS, st.builds(PackedKeywords, COLUMN, COLUMN), COLUMN), unique_by=get_last_key
)


def join_by_conversation(entries):
    joined = []
    for conversation_id in sorted({entry.conversation_id for entry in entries}):
        group = sorted((entry for entry in entries if entry.conversation_id == conversation_id), key=get_last_key)
        columns = [[entry.headers, entry.metadata, entry.terms, entry.vectors] for entry in group]
        joined.append(Segment(conversation_id, max(group[-1].last_seq, 6), *map(b"".join, zip(*columns, strict=True))))
    return joined


def split_into_entries(joined):
    return [segment.slice_entries(index, index + 1) for segment in joined for index in range(segment.entry_count)]


@given(ENTRIES, ENTRIES)
def test_merge_inserts_missing_entries_in_order(entries, extra_entries):
    expected = sorted({get_last_key(entry): entry for entry in extra_entries + entries}.values(), key=get_last_key)
    assert split_into_entries(merge_entries(join_by_conversation(entries), extra_entries)) == expected


@given(ENTRIES, st.integers(1, 20), st.integers(1, 80))
def test_page_ends_with_the_entry_that_reaches_a_limit(entries, max_entries, max_bytes):
    entries.sort(key=get_last_key)
    prefixes = (entries[:count] for count in range(1, len(entries) + 1))
    expected = next(
        (
            prefix
            for prefix in prefixes
            if len(prefix) == max_entries or segments.count_segment_bytes(prefix) >= max_bytes
        ),
        None,
    )
    with patch.multiple(segments, MAX_PAGE_ENTRIES=max_entries, MAX_PAGE_BYTES=max_bytes):
        page = truncate_to_page(join_by_conversation(entries))
    assert (page and split_into_entries(page)) == expected
