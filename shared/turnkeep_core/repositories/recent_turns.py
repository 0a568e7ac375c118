"""The batched reads of the request path: cache versions, and a conversation's newest turns."""

from datetime import datetime
from typing import NamedTuple

from turnkeep.models import Summary
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.prompt.recent_turns import ConversationHeader
from turnkeep_core.domain.turns import Turn
from turnkeep_core.postgres.database import Row, Session
from turnkeep_core.repositories.turns import decode_turn

GET_VERSIONS_SQL = """
SELECT version, profile_version, logical_clock, read_at, retention_cutoff, has_other_conversations, agent
FROM turnkeep.get_versions($1, $2, $3, $4)
"""
GET_RECENT_TURNS_SQL = "SELECT * FROM turnkeep.get_recent_turns($1, $2, $3, $4, $5, $6)"


class MemoryVersions(NamedTuple):
    """The values against which cache entries are validated."""

    conversation_version: int | None  # None if the conversation is not live
    profile_version: int | None  # None if the user does not exist
    logical_clock: datetime
    read_at: datetime
    retention_cutoff: datetime
    has_other_conversations: bool = False  # whether the user may have a standard conversation besides this one
    agent: str | None = None  # the conversation's


class RecentTurnsQuery(NamedTuple):
    conversation: ConversationRef
    before_seq: int
    max_turns: int
    max_bytes: int


class RecentTurnsResult(NamedTuple):
    version: int
    header: ConversationHeader
    newest_first: list[Turn]


async def fetch_versions(
    session: Session, conversations: list[ConversationRef], *, for_prompt: bool
) -> list[MemoryVersions]:
    """`for_prompt` also computes `has_other_conversations`, which a read of messages does not need."""
    rows = await session.fetch(
        GET_VERSIONS_SQL,
        conversations[0].user.id,
        [conversation.user.id for conversation in conversations],
        [conversation.id for conversation in conversations],
        for_prompt,
    )
    return list(map(MemoryVersions._make, rows))


async def fetch_recent_turns(session: Session, queries: list[RecentTurnsQuery]) -> list[Row]:
    """Return one row for each query, in order. Rows are not decoded here, so that decoding does not delay a batch."""
    return await session.fetch(
        GET_RECENT_TURNS_SQL,
        queries[0].conversation.user.id,
        [query.conversation.user.id for query in queries],
        [query.conversation.id for query in queries],
        [query.before_seq for query in queries],
        [query.max_turns for query in queries],
        [query.max_bytes for query in queries],
    )


def decode_recent_turns(row: Row) -> RecentTurnsResult | None:
    """Decode a row of `fetch_recent_turns`. Return None if the conversation is not live."""
    if row["version"] is None:
        return None
    header = ConversationHeader(
        first_seq=row["first_seq"],
        was_empty=row["first_seq"] > row["last_seq"],
        erased_seqs=[(seq_range.lower, seq_range.upper) for seq_range in row["erased_seqs"]],
        oldest_at=row["oldest_at"],
        summary=Summary(row["summary"].decode(), row["through"]) if row["through"] else None,
        skipped_seqs=[(seq_range.lower, seq_range.upper) for seq_range in row["skipped_seqs"]],
    )
    return RecentTurnsResult(row["version"], header, [decode_turn(turn_row) for turn_row in row["newest_first"]])
