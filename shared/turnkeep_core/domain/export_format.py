"""The JSON Lines format that `turnkeep export` writes and `turnkeep import` reads. The field names are public.

A line refers only to earlier lines. An export that has a `StartLine` but no `EndLine` is truncated.
"""

from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import UUID

import msgspec

from turnkeep import limits
from turnkeep.models import MemoryKind, Tier
from turnkeep_core.domain.spans import POSITIONS_PER_TURN, WHOLE_TURN_OFFSETS, Offsets

# The upper half of the seq range is reserved for turns that are appended after an import.
Seq = Annotated[int, msgspec.Meta(ge=1, le=limits.MAX_SEQ // 2)]
SeqOrZero = Annotated[int, msgspec.Meta(ge=0, le=limits.MAX_SEQ // 2)]
ModelName = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]
FactValue = Annotated[str, msgspec.Meta(min_length=1, max_length=limits.MAX_FACT_VALUE_LENGTH)]
MemoryText = Annotated[str, msgspec.Meta(min_length=1, max_length=limits.MAX_FACT_VALUE_LENGTH)]
EventDate = Annotated[str, msgspec.Meta(min_length=1, max_length=64, pattern=r"^[^\x00]*$")]
Offset = Annotated[int, msgspec.Meta(ge=0, le=POSITIONS_PER_TURN)]  # in the text of one turn's user messages
Position = Annotated[int, msgspec.Meta(ge=POSITIONS_PER_TURN, le=limits.MAX_SEQ * POSITIONS_PER_TURN)]
Title = Annotated[str, msgspec.Meta(max_length=limits.MAX_TITLE_LENGTH)]
TtlSeconds = Annotated[int, msgspec.Meta(ge=1, le=limits.MAX_TTL_SECONDS)]


class Line(msgspec.Struct, tag_field="type", omit_defaults=True, forbid_unknown_fields=True):
    pass


class StartLine(Line, tag="export"):
    version: Literal[1]
    exported_at: datetime | None = None  # the export contains nothing that was erased before this time


class EndLine(Line, tag="end"):
    pass


class SettingsLine(Line, tag="settings"):
    settings: dict[str, Any]


class UserSettingsLine(Line, tag="user"):
    """Precedes the user's turns. It is written only for a user who has disabled memory."""

    user: str
    memory_enabled: bool


class TurnLine(Line, tag="turn"):
    user: str
    conversation: str
    messages: list[Any]
    created_at: datetime | None = None
    seq: Seq | None = None
    id: str | None = None
    tier: Tier | None = None
    metadata: dict[str, Any] | None = None
    interrupted: bool = False
    processed: bool = False  # the export already contains the summaries and memories derived from this turn
    previous_replies: list[list[Any]] = []
    deleted_spans: list[tuple[Offset, Offset]] = []  # tombstones; a turn that has one is private to its conversation
    forget_spans: list[tuple[Offset, Offset]] = []  # requests to forget
    agent: str | None = None  # the conversation's
    model: str | None = None
    usage: dict[str, Any] | None = None


class SummaryLine(Line, tag="summary"):
    user: str
    conversation: str
    text: str
    through: Seq
    sources: Annotated[list[tuple[Seq, Seq]], msgspec.Meta(min_length=1)]  # inclusive seq ranges
    made_by: ModelName


class ConversationProgress(msgspec.Struct, forbid_unknown_fields=True):
    """The conversation's columns `last_seq`, `summarized_seq`, `summary_due_seq` and `exchange_count`."""

    last_seq: SeqOrZero
    summarised: SeqOrZero
    summary_due: SeqOrZero
    exchanges: SeqOrZero


class ConversationLine(Line, tag="conversation"):
    user: str
    conversation: str
    tier: Tier
    ttl_seconds: TtlSeconds | msgspec.UnsetType | None = msgspec.UNSET  # unset: the tier's TTL; null: no expiry
    metadata: dict[str, Any] | None = None
    progress: ConversationProgress | None = None
    title: Title | None = None
    agent: str | None = None


class StatementLine(Line, kw_only=True):
    """One statement. Memories, the profile and their history are computed from all of a user's statements."""

    user: str
    stated_at: datetime
    id: UUID | None = None
    kind: MemoryKind = "fact"
    date: EventDate | None = None
    pinned: bool = False
    agent: str | None = None
    duplicate_ids: list[UUID] = []
    conflict_ids: list[UUID] = []
    conversation: str | None = None  # None, like `seq`, if the memory was added through the API
    seq: Seq | None = None
    made_by: ModelName = ""
    quote: str | None = None
    quote_spans: list[tuple[Offset, Offset]] = []  # empty for the whole turn
    source_expired: bool = False
    # The fields of `turnkeep_core.domain.statements.Provenance`.
    context_spans: list[tuple[Position, Position]] = []
    fallback_value: MemoryText | None = None
    fallback_quote: MemoryText | None = None
    fallback_date: EventDate | None = None

    @property
    def live_seq(self) -> int | None:
        """The cited turn, unless it had expired before the export."""
        return None if self.source_expired else self.seq

    @property
    def source_ranges(self) -> list[tuple[int, int]]:
        """The inclusive seq range of the cited turn, if there is one."""
        return [(self.seq, self.seq)] if self.seq else []

    @property
    def context_ranges(self) -> list[tuple[int, int]]:
        """The inclusive seq ranges of `context_spans`."""
        return [(start // POSITIONS_PER_TURN, (end - 1) // POSITIONS_PER_TURN) for start, end in self.context_spans]

    @property
    def quote_offsets(self) -> Offsets:
        return self.quote_spans or [WHOLE_TURN_OFFSETS]


class FactLine(StatementLine, tag="fact"):
    key: str
    value: str | None
    retracts: bool = False


class MemoryLine(StatementLine, tag="memory"):
    text: MemoryText


class CoreFactLine(Line, tag="core_fact"):
    user: str
    key: str
    value: FactValue
    stated_at: datetime | None = None
    id: UUID | None = None


UserLine = UserSettingsLine | TurnLine | SummaryLine | ConversationLine | FactLine | MemoryLine | CoreFactLine
