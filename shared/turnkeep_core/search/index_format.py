"""The stored format of a turn's index entry: packed arrays that can be concatenated across turns."""

import re
from collections.abc import Sequence
from datetime import date
from enum import IntFlag, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnkeep_core.domain.messages import extract_indexable_text
from turnkeep_core.domain.turns import Turn
from turnkeep_core.search.terms import count_terms, hash_terms

MAX_INDEXED_CHARACTERS = 100_000

type Vector = NDArray[np.float32]

TERM_DTYPE = np.dtype("<u4")
MESSAGE_METADATA_DTYPE = np.dtype(
    [
        ("message_index", "<u2"),  # within the turn
        ("flags", "u1"),  # MessageFlag bits
        ("term_count", "<u4"),  # the number of the entry's terms that belong to this message
        ("speaker", TERM_DTYPE),  # the hash of the first word of the message's `name`, or 0
        ("epoch_day", "<i4"),  # days since 1970-01-01, in the caller's time zone
    ]
)


class MessageFlag(IntFlag):
    FROM_USER = auto()
    CONTAINS_QUESTION = auto()
    ENDS_WITH_QUESTION = auto()
    FIRST_PERSON = auto()


_FIRST_PERSON_PATTERN = re.compile(r"\W(?:i|me|my|we|our)\b")


class SearchableMessage(NamedTuple):
    message_index: int  # within the turn
    role: str
    name: str
    text: str


class PackedKeywords(NamedTuple):
    metadata: bytes  # one MESSAGE_METADATA_DTYPE record for each message
    terms: bytes  # each message's distinct term hashes, concatenated in message order


def extract_searchable_messages(turn: Turn, only_index: int | None = None) -> list[SearchableMessage]:
    """Return the user and assistant messages of `turn` that have text. `only_index` selects a single message."""
    messages = []
    for index, stored_message in enumerate(turn.messages):
        is_selected = stored_message.role in ("user", "assistant") and only_index in (None, index)
        if is_selected and (text := extract_indexable_text(message := stored_message.to_dict())):
            name = name if isinstance(name := message.get("name"), str) else ""
            messages.append(SearchableMessage(index, stored_message.role, name, text[:MAX_INDEXED_CHARACTERS]))
    return messages


def pack_keywords(
    messages: Sequence[SearchableMessage], created_on: date, flags: MessageFlag | None = None
) -> PackedKeywords:
    """`flags` replaces the flags that would be computed from each message."""
    records, terms = [], []
    epoch_day = to_epoch_day(created_on)
    for message in messages:
        message_terms = hash_terms(count_terms(message.text))
        terms += message_terms
        message_flags = _compute_flags(message) if flags is None else flags
        speaker = _hash_speaker(message.name)
        records.append((message.message_index, message_flags, len(message_terms), speaker, epoch_day))
    return PackedKeywords(np.array(records, MESSAGE_METADATA_DTYPE).tobytes(), np.array(terms, TERM_DTYPE).tobytes())


def build_vector_dtype(dimensions: int) -> np.dtype[np.void]:
    """Return the dtype of a quantized unit vector, `scale * values`. Scale 0 means that the message has no vector."""
    return np.dtype([("scale", "<f4"), ("values", "i1", (dimensions,))])


def pack_vectors(vectors: Sequence[Vector | None]) -> bytes:
    vectors_by_index = {index: vector for index, vector in enumerate(vectors) if vector is not None}
    if not vectors_by_index:
        return b""
    records = np.zeros(len(vectors), build_vector_dtype(max(map(len, vectors_by_index.values()))))
    for index, vector in vectors_by_index.items():
        scale = np.abs(vector).max() / 127
        records[index] = scale, np.rint(vector / scale)
    return records.tobytes()


def unpack_speakers(metadata: bytes) -> set[int]:
    return set(np.frombuffer(metadata, MESSAGE_METADATA_DTYPE)["speaker"].tolist()) - {0}


def to_epoch_day(day: date) -> int:
    return (day - date(1970, 1, 1)).days


def split_name_words(text: str) -> list[str]:
    """Split `text` for matching speaker names. Words are not stemmed, so that "Jones" does not match "Jon"."""
    return re.findall(r"[a-z\xe0-\u052f]+|[^\W_a-z\xe0-\u052f]+", text.casefold())


def _hash_speaker(name: str) -> int:
    return sum(hash_terms(split_name_words(name[:100])[:1]))


def _compute_flags(message: SearchableMessage) -> int:
    text = message.text
    conditions = {
        MessageFlag.FROM_USER: message.role == "user",
        MessageFlag.CONTAINS_QUESTION: "?" in text or "？" in text,
        MessageFlag.ENDS_WITH_QUESTION: text.endswith(("?", "？")),
        MessageFlag.FIRST_PERSON: "我" in text or _FIRST_PERSON_PATTERN.search(f" {text.lower()}"),
    }
    return sum(flag for flag, is_set in conditions.items() if is_set)
