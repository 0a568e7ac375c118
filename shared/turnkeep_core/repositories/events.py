"""Outbox events: their leases, and the conversation state and turns that a worker reads to process one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec

from turnkeep_core.common.fair_limiter import Workload
from turnkeep_core.domain.jobs import MAX_TURNS_PER_BATCH, JobName
from turnkeep_core.domain.memory_update import ExtractionState
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres import nodes
from turnkeep_core.postgres.database import Row, Session
from turnkeep_core.repositories.multiranges import decode_multirange
from turnkeep_core.repositories.tenants import decode_tenant
from turnkeep_core.settings import Settings

_MAX_PAGE_BYTES = 1024 * 1024

_WATERMARK_COLUMNS: dict[JobName, str] = {
    "index": "indexed_seq",
    "embed": "embedded_seq",
    "extract": "extracted_seq",
    "summarise": "summarized_seq",
}

POLL_READY_EVENTS_SQL = "SELECT * FROM turnkeep.poll_ready_events($1, $2)"
CLAIM_EVENTS_SQL = "SELECT event_index FROM turnkeep.claim_events($1, $2, $3, $4, $5) event_index"
RENEW_LEASES_SQL = "SELECT turnkeep.renew_leases($1, $2, $3, $4, $5)"
COMPLETE_EVENT_SQL = "SELECT turnkeep.complete_event($1, $2, $3, $4, $5, $6, $7, $8)"
LOAD_EVENT_STATE_SQL = "SELECT * FROM turnkeep.get_event_state($1, $2, $3, $4)"
LOAD_TURN_PAGE_SQL = "SELECT * FROM turnkeep.get_turn_page($1, $2, $3, $4, $5, $6)"


class ReadyEvent(NamedTuple):
    workload: Workload
    conversation_id: bytes
    ready_at: datetime


class LeasedEvent(NamedTuple):
    workload: Workload  # at the time of the claim
    conversation_id: bytes
    lease: int

    @property
    def user_id(self) -> bytes:
        return self.workload.user_id


class JobFailure(msgspec.Struct):
    """A job's latest failure. It is stored with the event, as JSON, between runs."""

    cause: str
    attempts: int = 0  # failures caused by the input, not by an outage; a certain rejection counts as the maximum
    through: int | None = None  # the last seq of the failed batch, which bounds the retries and the bisection


@dataclass(frozen=True)
class ConversationState:
    generation: datetime
    input_version: int
    last_seq: int
    due_seq: int
    summary_due_seq: int
    watermarks: dict[JobName, int]
    summary_seq: int | None  # of the latest checkpoint at or below the summary's watermark
    summary_text: bytes
    extraction: ExtractionState


@dataclass(frozen=True)
class EventState:
    tenant: Tenant
    is_bulk: bool
    due_at: datetime
    read_at: datetime
    failures: dict[str, JobFailure]  # by job name
    conversation: ConversationState | None  # None if it is erased or expired


_decode_failures = msgspec.json.Decoder(dict[str, JobFailure]).decode


async def poll_ready_events(session: Session, sample_size: int) -> list[ReadyEvent]:
    """Return up to `sample_size` live events and as many bulk events, divided equally between tenants and users.

    On Citus, each available node contributes a sample of that size.
    """
    rows = await nodes.fetch_from_each_node(session, POLL_READY_EVENTS_SQL, sample_size)
    return [
        ReadyEvent(Workload(row["is_bulk"], row["tenant_id"], row["user_id"]), row["conversation_id"], row["ready_at"])
        for row in rows
    ]


async def claim_events(
    session: Session, events: Sequence[ReadyEvent], *, lease: int, duration: timedelta
) -> list[LeasedEvent]:
    """Lease the `events` that no other worker has claimed, and return them in the same order."""
    claimed_events: set[ReadyEvent] = set()

    async def claim_on_node(group: list[ReadyEvent]) -> None:
        user_ids = [event.workload.user_id for event in group]
        conversation_ids = [event.conversation_id for event in group]
        rows = await session.fetch(CLAIM_EVENTS_SQL, user_ids[0], user_ids, conversation_ids, lease, duration)
        claimed_events.update(group[row["event_index"]] for row in rows)

    await nodes.run_on_each_node(session, claim_on_node, events, lambda event: event.workload.user_id)
    return [LeasedEvent(event.workload, event.conversation_id, lease) for event in events if event in claimed_events]


async def renew_leases(session: Session, events: Collection[LeasedEvent], duration: timedelta) -> None:
    """Make each event's lease end `duration` from now."""

    async def renew_on_node(group: list[LeasedEvent]) -> None:
        user_ids = [event.user_id for event in group]
        conversation_ids = [event.conversation_id for event in group]
        leases = [event.lease for event in group]
        await session.execute(RENEW_LEASES_SQL, user_ids[0], user_ids, conversation_ids, leases, duration)

    await nodes.run_on_each_node(session, renew_on_node, events, lambda event: event.user_id)


async def load_event_state(session: Session, settings: Settings, event: LeasedEvent) -> EventState | None:
    """Return None if the event has been deleted or has another lease."""
    idle_delay = timedelta(seconds=settings.idle_seconds)
    row = await session.fetchrow(LOAD_EVENT_STATE_SQL, event.user_id, event.conversation_id, event.lease, idle_delay)
    if row is None:
        return None
    return EventState(
        tenant=decode_tenant(row, settings),
        is_bulk=row["is_bulk"],
        due_at=row["due_at"],
        read_at=row["read_at"],
        failures=_decode_failures(row["failures"]),
        conversation=_decode_conversation(row) if row["generation"] else None,
    )


async def load_turn_page(
    session: Session, user_id: bytes, conversation_id: bytes, generation: datetime, first_seq: int
) -> list[Row]:
    """Return live turns from `first_seq` on, in order. Each row has `TURN_COLUMNS`, `trace_context` and `has_next`."""
    return await session.fetch(
        LOAD_TURN_PAGE_SQL, user_id, conversation_id, generation, first_seq, MAX_TURNS_PER_BATCH, _MAX_PAGE_BYTES
    )


async def complete_event(
    session: Session,
    event: LeasedEvent,
    *,
    has_embedder: bool,
    idle_seconds: float,
    caught_up_at: datetime | None,
    back_off_seconds: float,
    failures: dict[str, JobFailure],
) -> None:
    """End the lease, and reschedule or delete the event. `caught_up_at` is None if a job is still behind."""
    await session.execute(
        COMPLETE_EVENT_SQL,
        event.user_id,
        event.conversation_id,
        event.lease,
        has_embedder,
        timedelta(seconds=idle_seconds),
        caught_up_at,
        timedelta(seconds=back_off_seconds),
        msgspec.json.encode(failures).decode(),
    )


def _decode_conversation(row: Row) -> ConversationState:
    return ConversationState(
        generation=row["generation"],
        input_version=row["input_version"],
        last_seq=row["last_seq"],
        due_seq=row["due_seq"],
        summary_due_seq=row["summary_due_seq"],
        watermarks={job_name: row[column] for job_name, column in _WATERMARK_COLUMNS.items()},
        summary_seq=row["summary_seq"],
        summary_text=row["summary_text"] or b"",
        extraction=ExtractionState(
            conversation_id=row["conversation_id"],
            conversation_external_id=row["conversation_external_id"],
            agent=row["agent"],
            keeps_memories=row["keeps_memories"],
            has_statements=row["has_statements"],
            deleted_spans=decode_multirange(row["deleted_spans"]),
        ),
    )
