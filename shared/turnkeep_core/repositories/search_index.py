"""The PostgreSQL queries of a search, which call functions/search.sql. Every result is bounded in rows and in bytes."""

from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta, timezone
from typing import NamedTuple

from turnkeep.models import RecalledSummary
from turnkeep_core.domain.turns import Turn
from turnkeep_core.postgres.database import Row, Session
from turnkeep_core.repositories.turns import decode_turn
from turnkeep_core.search.index_format import unpack_speakers
from turnkeep_core.search.segments import EntryKey, Segment, get_last_key

FIRST_CURSOR: EntryKey = (b"", 0)

MAX_BATCH_BYTES = 4 * 1024 * 1024
MAX_BATCH_SEGMENTS = 2_000
_MAX_UNINDEXED_TURNS = 100

READ_SEARCH_INDEX_SQL = "SELECT * FROM turnkeep.read_search_index($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)"
LIST_FOUND_TURNS_SQL = "SELECT * FROM turnkeep.list_found_turns($1, $2, $3, $4, $5, $6, $7, $8)"
LIST_CONVERSATION_RECAPS_SQL = "SELECT * FROM turnkeep.list_conversation_recaps($1, $2, $3, $4, $5, $6, $7)"
SAMPLE_MESSAGE_METADATA_SQL = "SELECT turnkeep.sample_message_metadata($1)"

_SEGMENT_COLUMNS = (
    "loaded_ids", "loaded_last_seqs", "loaded_headers", "loaded_metadata", "loaded_terms", "loaded_vectors"
)  # fmt: skip


class SearchScope(NamedTuple):
    """The turns that a search covers."""

    user_id: bytes
    current_conversation_id: bytes | None = None
    current_only: bool = False
    before_seq: int | None = None  # applies only to the current conversation
    agent: str | None = None  # of the other conversations, only this agent's and those with no agent are covered


class UnindexedTurn(NamedTuple):
    conversation_id: bytes
    turn: Turn


class FoundTurn(NamedTuple):
    key_index: int  # in the `keys` argument of `list_turns`
    conversation_external_id: str
    turn: Turn


class ConversationRecap(NamedTuple):
    conversation_id: bytes
    last_seq: int
    summary: RecalledSummary | None


class IndexBatch(NamedTuple):
    """A part of the index, by cache key. `turnkeep.read_search_index` defines the keys."""

    segments: dict[int, Segment]  # in the order of their entries
    unindexed_turns: dict[int, UnindexedTurn | None]  # smallest first, with None for a cached one
    next_cursor: EntryKey | None  # None at the end of the index


async def read_index_batch(
    session: Session,
    scope: SearchScope,
    model_id: str | None,
    cursor: EntryKey,
    cached_segments: Mapping[int, Segment],
    cached_turn_keys: Collection[int],
) -> IndexBatch:
    """Return the segments after `cursor`, loading those that are not cached. They have only the vectors of `model_id`.

    The batch at `FIRST_CURSOR` also has the newest turns above the index watermark.
    """
    cached_keys, limits = (
        [*cached_segments, *cached_turn_keys],
        (MAX_BATCH_SEGMENTS, _MAX_UNINDEXED_TURNS, MAX_BATCH_BYTES),
    )
    (row,) = await session.fetch(READ_SEARCH_INDEX_SQL, *scope, model_id, *cursor, cached_keys, *limits)

    loaded_turns = map(
        UnindexedTurn, row["loaded_turn_ids"] or (), map(decode_turn, row["loaded_turns"] or ()), strict=True
    )
    turns = {key: None if key in cached_turn_keys else next(loaded_turns) for key in row["turn_keys"] or ()}

    loaded_segments = map(Segment, *(row[column] or () for column in _SEGMENT_COLUMNS), strict=False)
    keys: list[int] = row["segment_keys"] or []
    segments: dict[int, Segment] = {}
    for key in keys:
        if (segment := cached_segments.get(key) or next(loaded_segments, None)) is None:
            break
        segments[key] = segment
        if segment.byte_count >= MAX_BATCH_BYTES:  # it may be truncated, so the next key need not continue it
            return IndexBatch(segments, turns, get_last_key(segment))
    is_at_end = len(segments) == len(keys) < MAX_BATCH_SEGMENTS
    return IndexBatch(segments, turns, None if is_at_end else get_last_key(next(reversed(segments.values()))))


async def sample_speakers(session: Session, user_id: bytes) -> set[int]:
    """Return the speaker hashes in a small sample of the user's index entries."""
    return unpack_speakers(await session.fetchval(SAMPLE_MESSAGE_METADATA_SQL, user_id))


async def list_turns(session: Session, scope: SearchScope, keys: Sequence[EntryKey]) -> list[FoundTurn]:
    """Return the visible turns of `keys` in order, ending with the turn that reaches `MAX_BATCH_BYTES`."""
    rows = await session.fetch(LIST_FOUND_TURNS_SQL, *scope, *zip(*keys, strict=True), MAX_BATCH_BYTES)
    return [FoundTurn(row["ordinal"] - 1, row["conversation_external_id"], decode_turn(row)) for row in rows]


async def list_conversation_recaps(
    session: Session, scope: SearchScope, conversation_ids: Collection[bytes], recent_count: int
) -> list[ConversationRecap]:
    """Return `conversation_ids` and the `recent_count` last written, newest first, without the current one."""
    rows = await session.fetch(LIST_CONVERSATION_RECAPS_SQL, *scope, conversation_ids, recent_count)
    return [ConversationRecap(row["id"], row["last_seq"], _decode_summary(row)) for row in rows]


def _decode_summary(row: Row) -> RecalledSummary | None:
    if row["created_at"] is None:
        return None
    created_at = row["created_at"].astimezone(timezone(timedelta(seconds=row["utc_offset"])))
    return RecalledSummary(row["external_id"], row["text"].decode(), row["through"], created_at)
