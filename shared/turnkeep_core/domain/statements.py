"""A statement is one occasion on which a user said something. A memory is a group of equivalent statements."""

from datetime import datetime
from typing import NamedTuple
from uuid import UUID, uuid4

import msgspec

from turnkeep.models import Fact, Memory, MemoryKind, Source
from turnkeep_core.domain.spans import Spans

MAX_SOURCES = 10  # the newest sources of a memory, which are the ones that it lists


class Statement(msgspec.Struct, frozen=True, gc=False):
    """A core fact, or a memory that was added through the API, has no source."""

    key: str | None
    value: str | None  # the text of a memory, or the value of a fact; None retracts every value of `key`
    retracts: bool
    core: bool
    stated_at: datetime
    conversation: str | None = None  # the source conversation's external_id
    seq: int | None = None
    quote: str | None = None
    id: UUID = msgspec.field(default_factory=uuid4)
    kind: MemoryKind = "fact"
    event_date: str | None = None
    is_pinned: bool = False
    conversation_id: bytes | None = None  # None if the source turn has expired
    quote_spans: Spans = ()
    duplicate_ids: tuple[UUID, ...] = ()
    conflict_ids: tuple[UUID, ...] = ()  # of two conflicting statements, the later one supersedes the other
    agent: str | None = None  # None if it is shared with every agent

    def is_visible_to(self, agent: str | None) -> bool:
        return self.agent in (None, agent)


class Provenance(NamedTuple):
    """Where a statement's text has words from, besides its quote, and what replaces the text when those are erased."""

    context_spans: Spans = ()  # if empty, the text depends only on its quote and needs no fallback
    fallback_value: str | None = None  # the text without those words; None if nothing remains
    fallback_quote: str | None = None  # the quote as a text; preferred to `fallback_value`, and deleted with the quote
    fallback_date: str | None = None  # the date that the quote alone gives


class StatementGroup(NamedTuple):
    """The statements of one memory, oldest first. The oldest gives its id and text, which therefore stay stable."""

    statements: list[Statement]
    is_current: bool

    @property
    def key(self) -> str | None:
        return self.statements[0].key

    @property
    def agent(self) -> str | None:
        return self._get_original().agent

    @property
    def is_pinned(self) -> bool:
        return any(statement.is_pinned for statement in self.statements)

    @property
    def stated_at(self) -> datetime:
        return self.statements[-1].stated_at

    @property
    def statement_ids(self) -> list[UUID]:
        return [statement.id for statement in self.statements]

    def to_fact(self) -> Fact:
        first = self._get_original()
        return Fact(
            key=first.key or "",
            value=first.value or "",
            core=first.core,
            stated_at=self.stated_at,
            current=self.is_current,
            sources=self._list_sources(),
            id=str(first.id),
            agent=first.agent,
        )

    def to_memory(self) -> Memory:
        first = self._get_original()
        return Memory(
            id=str(first.id),
            text=first.value or "",
            kind=first.kind,
            key=first.key,
            date=first.event_date,
            pinned=self.is_pinned,
            current=self.is_current,
            stated_at=self.stated_at,
            sources=self._list_sources(),
            agent=first.agent,
        )

    def _get_original(self) -> Statement:
        """A memory that is both shared and an agent's own appears to that agent as the shared one."""
        return next((statement for statement in self.statements if statement.agent is None), self.statements[0])

    def _list_sources(self) -> list[Source]:
        quotes_by_turn = {
            (statement.conversation, statement.seq): statement.quote
            for statement in self.statements[-MAX_SOURCES:]
            if statement.seq
        }
        return [Source(conversation, seq, quote) for (conversation, seq), quote in quotes_by_turn.items()]
