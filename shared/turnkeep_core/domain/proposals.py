"""What extraction and linking produce, before it is stored."""

from collections import Counter
from datetime import datetime
from typing import Literal, NamedTuple
from uuid import UUID

import msgspec

from turnkeep.models import MemoryKind

type Relation = Literal["duplicates", "supersedes", "forgets"]


class Proposal(msgspec.Struct, frozen=True, kw_only=True):
    """A verified statement of the user, or a request to forget one."""

    seq: int  # the turn that contains `quote`
    source_seqs: tuple[int, ...]  # every turn whose text the extractor had when it wrote `text`, including `seq`
    quote: str  # a substring of a user message
    kind: MemoryKind | Literal["forget"]
    text: str | None  # with a `key`, the value; None retracts every value of that key
    key: str | None = None
    retracts: bool = False  # only with a `key`
    date: str | None = None
    withdrawn_texts: tuple[str, ...] = ()  # the memories of `source_seqs` that the message corrects


class Extraction(NamedTuple):
    proposals: list[Proposal]  # ordered by seq; within a turn, retractions come first
    drop_counts: Counter[str]  # the model's entries that failed verification, by reason


class LinkCandidate(NamedTuple):
    id: UUID
    text: str
    key: str | None
    stated_at: datetime
    is_forget_request: bool = False
    agent: str | None = None


class Link(NamedTuple):
    new_id: UUID
    existing_id: UUID
    relation: Relation
