"""Locates quotes in a conversation without storing their text, for tombstones and provenance.

A position is `seq * POSITIONS_PER_TURN + offset`, where `offset` counts the characters of that turn's user messages.
One sorted list of ranges can therefore describe parts of sentences as well as many whole turns.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import msgspec

from turnkeep_core.domain.messages import encode_messages, extract_indexable_text
from turnkeep_core.domain.turns import Turn

type Spans = Sequence[range]
type Offsets = list[tuple[int, int]]  # half-open ranges within one turn, which stay valid if its seq changes

POSITIONS_PER_TURN = 100_000_000  # more than any turn's length; equal to turnkeep.get_positions_per_turn()
WHOLE_TURN_OFFSETS = (0, POSITIONS_PER_TURN)
DELETION_MARKER = "[…]"

_MAX_OCCURRENCES = 20


def build_turn_span(seq: int) -> range:
    return range(seq * POSITIONS_PER_TURN, (seq + 1) * POSITIONS_PER_TURN)


def get_span_seqs(span: range) -> range:
    return range(span.start // POSITIONS_PER_TURN, (span.stop - 1) // POSITIONS_PER_TURN + 1)


def convert_to_offsets(spans: Spans, seq: int) -> Offsets:
    """Return the parts of `spans` that are in the turn `seq`."""
    turn_span = build_turn_span(seq)
    return [
        (max(span.start - turn_span.start, 0), min(span.stop - turn_span.start, POSITIONS_PER_TURN))
        for span in spans
        if span.start < turn_span.stop and turn_span.start < span.stop
    ]


def convert_to_spans(offsets: Offsets, seq: int) -> list[range]:
    return [build_turn_span(seq)[start:end] for start, end in offsets]


def find_quote_spans(turn: Turn, quote: str) -> Spans:
    """Return each occurrence of `quote`. If there is none, as after masking, return the whole turn."""
    return (find_spans(turn, re.compile(re.escape(quote)).finditer) if quote else []) or [build_turn_span(turn.seq)]


def find_spans(turn: Turn, find_matches: Callable[[str], Iterator[re.Match[str]]]) -> Spans:
    """Return each result of `find_matches` in the user's messages. If there are too many, return the whole turn."""
    occurrences = (
        range(start + match.start(), start + match.end())
        for _, start, text in iter_user_texts(turn)
        for match in find_matches(text)
    )
    spans = list(islice(occurrences, _MAX_OCCURRENCES + 1))
    return spans if len(spans) <= _MAX_OCCURRENCES else [build_turn_span(turn.seq)]


def get_span_text(turn: Turn, span: range) -> str | None:
    """Return None unless `span` is within one user message of `turn`."""
    for _, start, text in iter_user_texts(turn):
        if start <= span.start and span.stop <= start + len(text):
            return text[span.start - start : span.stop - start]
    return None


def has_overlap(left: Spans, right: Spans) -> bool:
    return any(one.start < other.stop and other.start < one.stop for one in left for other in right)


def covers_turn(spans: Spans, seq: int) -> bool:
    turn_span = build_turn_span(seq)
    return any(span.start <= turn_span.start and turn_span.stop <= span.stop for span in spans)


def remove_spans(turn: Turn, spans: Spans) -> Turn:
    """Return `turn` with `DELETION_MARKER` in place of the text at `spans`, which must be sorted and disjoint.

    The replies of a turn that has such text are replaced too, because they may repeat it.
    """
    if not has_overlap(spans, [build_turn_span(turn.seq)]):
        return turn
    messages = list(turn.messages)
    for index, message in enumerate(turn.messages):
        if message.role == "assistant":
            (messages[index],) = encode_messages([message.to_dict() | {"content": DELETION_MARKER}])
    for index, start, text in iter_user_texts(turn):
        for span in reversed(spans):
            if span.start < start + len(text) and start < span.stop:
                text = text[: max(span.start - start, 0)] + DELETION_MARKER + text[span.stop - start :]
        (messages[index],) = encode_messages([messages[index].to_dict() | {"content": text}])
    return msgspec.structs.replace(turn, messages=messages)


def iter_user_texts(turn: Turn) -> Iterator[tuple[int, int, str]]:
    """Yield each user message's index in `turn.messages`, the position of its first character, and its text."""
    position = turn.seq * POSITIONS_PER_TURN
    for index, message in enumerate(turn.messages):
        if message.role == "user":
            text = extract_indexable_text(message.to_dict())
            yield index, position, text
            position += len(text)
