"""The recorded requests and responses. All times are from one monotonic clock.

Every turn contains a unique marker, which also appears in every summary, fact, memory and search hit derived from it.
Every reply has a marker of its own. An erasure is retried until it is acknowledged, so it took effect between its
`start_time` and `end_time`. A write is retried until it is acknowledged, rejected with a 409, or stopped by its user.
"""

from dataclasses import KW_ONLY, dataclass, field
from math import inf
from typing import Literal, NamedTuple


class GeneratedReply(NamedTuple):
    marker: str
    call_time: float  # its attempt had read memory by this time
    send_time: float  # it cannot have been stored before this time
    quoted_marker: str | None = None  # a turn from memory that the reply repeats


class StoredTurn(NamedTuple):
    seq: int
    marker: str
    reply: str | None
    previous_replies: tuple[str, ...] = ()
    is_interrupted: bool = False


class Memory(NamedTuple):
    """A memory without a key."""

    marker: str  # of the turn that stated it
    copied_markers: tuple[str, ...] = ()  # of other turns in the same extraction call


@dataclass(frozen=True, slots=True)
class MemoryRead:
    """The memories in a listing or a prompt, and the markers of a prompt's recalled messages and summaries."""

    start_time: float
    end_time: float
    memories: tuple[Memory, ...] = ()
    recalled_markers: frozenset[str] = frozenset()
    conversation: str | None = None  # None for a listing


@dataclass(frozen=True, slots=True)
class Read:
    """The markers in each section of a response: `window`, `summary` and `facts`."""

    conversation: str
    start_time: float
    end_time: float
    window: tuple[str, ...]  # oldest first
    summary: frozenset[str] = frozenset()
    facts: frozenset[str] = frozenset()
    is_complete: bool = True  # whether `window` and `summary` together must cover every turn
    turns: tuple[StoredTurn, ...] | None = None  # None if the read is not a listing of turns


@dataclass(slots=True)
class Write:
    """All attempts of one request. Each optional time defaults to that of a single attempt."""

    marker: str
    conversation: str
    start_time: float
    end_time: float  # when the caller got the outcome
    _: KW_ONLY
    outcome: Literal["acknowledged", "conflict", "stopped"] = "acknowledged"
    received_reply: str | None = None
    generated_replies: tuple[GeneratedReply, ...] = ()
    has_key: bool = True
    has_turn_id: bool = False
    attempt_count: int = 1
    last_attempt_time: float | None = None
    fence_time: float | None = None  # an erasure that starts later covers the write, even if it has not committed yet
    close_time: float | None = None  # when the last connection closed, including those that the caller had abandoned
    may_commit_late: bool = False  # an attempt has an unknown outcome, so it may commit after `close_time`

    def __post_init__(self):
        self.last_attempt_time = self.last_attempt_time or self.start_time
        self.fence_time = self.fence_time or self.end_time
        self.close_time = self.close_time or self.end_time

    @property
    def is_acknowledged(self):
        return self.outcome == "acknowledged"

    @property
    def last_commit_time(self):
        """An upper bound of the time at which any attempt committed."""
        if self.has_key and self.is_acknowledged:
            return self.end_time
        return inf if self.may_commit_late else self.close_time


@dataclass(slots=True)
class Append(Write):
    seqs: tuple[int, ...] = ()  # one per acknowledgement that has a seq, because some turns are sent twice concurrently
    statement: Literal["fact", "memory"] | None = None  # what the model extracts from the turn
    interface: Literal["REST", "proxy", "import"] = "REST"


@dataclass(slots=True)
class Regeneration(Write):
    listing: Read  # from which the client chose the turn


@dataclass(frozen=True, slots=True)
class Erasure:
    start_time: float
    end_time: float
    conversation: str | None = None  # None means all of the user's conversations
    markers: frozenset[str] | None = None  # None means every turn
    target: Literal["turns", "fact", "memory"] = "turns"  # the last two erase only that kind of statement
    listing_time: float = inf  # a truncation may also cover turns that were written after `markers` were listed
    is_certain: bool = True


@dataclass(frozen=True, slots=True)
class Search:
    """A search across all of the user's conversations, with a query that matches every turn."""

    start_time: float
    end_time: float
    hits: frozenset[str]


@dataclass(slots=True)
class UserHistory:
    external_id: str
    appends: list[Append] = field(default_factory=list)
    erasures: list[Erasure] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
    regenerations: list[Regeneration] = field(default_factory=list)
    memory_reads: list[MemoryRead] = field(default_factory=list)
    agents: dict[str, str] = field(default_factory=dict)  # by conversation; a user has at most one agent

    # Recorded after the load has stopped and the backlog is empty. The dictionaries are keyed by conversation.
    final_turn_lists: dict[str, Read] = field(default_factory=dict)
    final_contexts: dict[str, Read] = field(default_factory=dict)
    final_search: Search | None = None
    final_memories: MemoryRead | None = None
    replacement_receipt_count: int = 0  # receipts with the reason "replaced"
    # The markers in PostgreSQL's rows at that time, keyed by section: "window", "summary" or "facts".
    stored_markers: dict[str, set[str]] = field(default_factory=dict)
    stored_memories: list[Memory] = field(default_factory=list)

    @property
    def writes(self):
        return [*self.appends, *self.regenerations]

    @property
    def listings(self):
        return [read for read in (*self.reads, *self.final_turn_lists.values()) if read.turns is not None]
