"""Processes one leased event: runs each job whose watermark is below its due seq, then completes the event.

A job reads its watermark, computes its result without holding a connection, and commits by compare-and-set. A lost,
repeated or late run therefore has no effect on the stored data.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import msgspec
from prometheus_client import Counter

from turnkeep.errors import Unavailable
from turnkeep_core.common.fair_limiter import current_workload
from turnkeep_core.domain.jobs import JobName
from turnkeep_core.domain.messages import encode_messages
from turnkeep_core.llm.errors import InputRejectedError, InvalidReplyError, ModelOutageError
from turnkeep_core.observability import tracing
from turnkeep_core.observability.logging import log
from turnkeep_core.observability.usage import current_tenant_id
from turnkeep_core.postgres.database import Database, Row
from turnkeep_core.repositories import events, job_results
from turnkeep_core.repositories.events import ConversationState, EventState, JobFailure, LeasedEvent
from turnkeep_core.repositories.job_results import FunctionCall, WatermarkUpdate
from turnkeep_core.repositories.turns import decode_turn
from turnkeep_core.settings import Settings
from turnkeep_workers.jobs.base import DeferredResult, Job, JobResult, SummaryCheckpoint, TurnBatch

PROCESSED_TURNS = Counter("turnkeep_job_turns", "Turns that a memory job has processed.", ["task"])

_TIME_SLICE_SECONDS = 2  # an event with a longer backlog is rescheduled behind the other due events
_ATTEMPTS_BEFORE_SPLIT = 2
_ATTEMPTS_BEFORE_DEAD_LETTER = 5
_BASE_RETRY_DELAY_SECONDS = 0.05
_MAX_RETRY_DELAY_SECONDS = 2
_OUTAGE_BACK_OFF_SECONDS = 1
_MAX_OUTAGE_BACK_OFF_SECONDS = 60


@dataclass
class EventProcessor:
    database: Database
    settings: Settings
    jobs: Sequence[Job]
    event: LeasedEvent

    async def run(self) -> None:
        deadline = time.monotonic() + _TIME_SLICE_SECONDS
        failures: dict[str, JobFailure] | None = None
        while True:
            state = await events.load_event_state(self.database, self.settings, self.event)
            if state is None:
                return  # the event was deleted with its conversation, or another run has leased it
            if failures is None:
                failures = state.failures
            if state.conversation is None:
                is_caught_up, back_off_seconds = True, 0.0
                break
            current_tenant_id.set(state.tenant.id)
            # A live append can change `is_bulk` after the claim.
            current_workload.set(self.event.workload._replace(is_bulk=state.is_bulk))
            step = _ProcessingStep(self.database, self.event, state, state.conversation, failures)
            is_caught_up = all(await asyncio.gather(*map(step.run_job, self.jobs)))
            back_off_seconds = min(step.retry_delays, default=0)
            if is_caught_up or back_off_seconds or time.monotonic() > deadline:
                break
        await events.complete_event(
            self.database,
            self.event,
            has_embedder=any(job.name == "embed" for job in self.jobs),
            idle_seconds=self.settings.idle_seconds,
            caught_up_at=state.read_at if is_caught_up else None,
            back_off_seconds=back_off_seconds,
            failures=failures,
        )


@dataclass
class _ProcessingStep:
    """Runs one batch of each job that is behind. The jobs share one snapshot of the conversation's state."""

    database: Database
    event: LeasedEvent
    state: EventState
    conversation: ConversationState
    failures: dict[str, JobFailure]  # updated in place
    retry_delays: list[float] = field(default_factory=list)  # in seconds, one for each job that failed
    _page_tasks: dict[int, asyncio.Task[list[Row]]] = field(default_factory=dict)  # by watermark

    async def run_job(self, job: Job) -> bool:
        """Return whether the job has no more work due."""
        conversation, failure = self.conversation, self.failures.pop(job.name, JobFailure(""))
        due_seq = self._get_due_seq(job)
        target_seq = due_seq if job.name == "summarise" else conversation.last_seq
        if conversation.watermarks[job.name] >= due_seq:
            return True
        try:
            batch, new_seq = await self._load_batch(
                job, min(target_seq, failure.through or target_seq), bisect=failure.attempts >= _ATTEMPTS_BEFORE_SPLIT
            )
            return await self._derive_and_commit(job, batch, new_seq, failure) and new_seq >= due_seq
        except Unavailable as error:
            self.failures[job.name] = msgspec.structs.replace(failure, cause=error.message)
            # The back-off grows with the event's age, so a long outage causes little load on PostgreSQL.
            overdue_seconds = (self.state.read_at - self.state.due_at).total_seconds()
            min_delay = error.retry_delay if isinstance(error, ModelOutageError) else _OUTAGE_BACK_OFF_SECONDS
            self.retry_delays.append(max(min_delay, min(overdue_seconds / 10, _MAX_OUTAGE_BACK_OFF_SECONDS)))
            return False

    async def _derive_and_commit(self, job: Job, batch: TurnBatch, new_seq: int, failure: JobFailure) -> bool:
        """Return whether the watermark advanced to `new_seq`."""
        try:
            attributes = {"turnkeep.turn_count": len(batch.turns)}
            with tracing.start_job_span(f"job {job.name}", attributes, self._iter_trace_contexts(job, batch)):
                result = await job.derive_result(batch) if batch.turns else None
                is_committed = await self._commit_result(job.name, new_seq, result)
        except InputRejectedError as error:
            # A retry would fail again, so the batch is bisected without a delay.
            return await self._record_failure(
                job, batch, JobFailure(error.cause, _ATTEMPTS_BEFORE_DEAD_LETTER, new_seq)
            )
        except InvalidReplyError as error:
            failure = JobFailure(error.cause, failure.attempts + error.attempt_count, new_seq)
        except Unavailable:
            raise
        except Exception as error:  # noqa: BLE001 - a turn that triggers a bug must not block later turns
            log.exception("job failed", job=job.name)
            failure = JobFailure(f"The job raised {type(error).__name__}.", failure.attempts + 1, new_seq)
        else:
            PROCESSED_TURNS.labels(job.name).inc(len(batch.turns) if is_committed else 0)
            if is_committed and new_seq < min(failure.through or 0, self._get_due_seq(job)):
                # The failing turn must be in the rest of the failed batch, so that is bisected without being retried.
                attempt_count = min(failure.attempts, _ATTEMPTS_BEFORE_SPLIT)
                self.failures[job.name] = msgspec.structs.replace(failure, attempts=attempt_count)
            return is_committed
        if not (is_committed := await self._record_failure(job, batch, failure)):
            self.retry_delays.append(min(_BASE_RETRY_DELAY_SECONDS * 2**failure.attempts, _MAX_RETRY_DELAY_SECONDS))
        return is_committed

    async def _record_failure(self, job: Job, batch: TurnBatch, failure: JobFailure) -> bool:
        """Dead-letter a single turn that has no attempts left. Return whether that advanced the watermark."""
        if failure.attempts < _ATTEMPTS_BEFORE_DEAD_LETTER or len(batch.turns) != 1:
            self.failures[job.name] = failure
            return False
        await _require_working_model(job, batch, failure.cause)
        log.warning("dead letter", job=job.name, cause=failure.cause)
        assert failure.through
        result = _build_dead_letter_result(job.name, batch, failure.cause)
        return await self._commit_result(job.name, failure.through, result)

    def _iter_trace_contexts(self, job: Job, batch: TurnBatch) -> Iterator[bytes]:
        seqs = {turn.seq for turn in batch.turns}
        for row in self._page_tasks[self.conversation.watermarks[job.name]].result():
            if row["trace_context"] and row["seq"] in seqs:
                yield row["trace_context"]

    def _get_due_seq(self, job: Job) -> int:
        return self.conversation.summary_due_seq if job.name == "summarise" else self.conversation.due_seq

    async def _load_batch(self, job: Job, target_seq: int, *, bisect: bool) -> tuple[TurnBatch, int]:
        """Return the job's next batch and the watermark that follows it, which can be past erased turns."""
        conversation, watermark = self.conversation, self.conversation.watermarks[job.name]
        if watermark not in self._page_tasks:
            self._page_tasks[watermark] = asyncio.create_task(
                events.load_turn_page(
                    self.database,
                    self.event.user_id,
                    self.event.conversation_id,
                    conversation.generation,
                    first_seq=watermark,
                )
            )
        rows = await self._page_tasks[watermark]
        turns = [decode_turn(row) for row in rows if row["seq"] <= target_seq]
        page_reaches_target = len(turns) < len(rows) or not rows or not rows[-1]["has_next"]
        previous_turn = turns.pop(0) if turns and turns[0].seq == watermark else None
        summary_seq = conversation.summary_seq
        batch = TurnBatch(
            tenant=self.state.tenant,
            user_id=self.event.user_id,
            conversation_id=self.event.conversation_id,
            generation=conversation.generation,
            turns=turns,
            previous_turn=previous_turn,
            summary=SummaryCheckpoint(summary_seq, conversation.summary_text.decode()) if summary_seq else None,
            extraction=conversation.extraction,
        )
        if turns:
            batch_size = job.get_batch_size(batch)
            batch = replace(batch, turns=turns[: max(1, batch_size // 2) if bisect else batch_size])
        if page_reaches_target and len(batch.turns) == len(turns):
            return batch, max(target_seq, watermark)
        return batch, batch.turns[-1].seq

    async def _commit_result(self, job_name: JobName, new_seq: int, result: JobResult | DeferredResult | None) -> bool:
        if isinstance(result, DeferredResult):
            return await result.run(partial(self._commit_result, job_name, new_seq))
        conversation = self.conversation
        update = WatermarkUpdate(
            user_id=self.event.user_id,
            conversation_id=self.event.conversation_id,
            input_version=conversation.input_version,
            job_name=job_name,
            expected_seq=conversation.watermarks[job_name],
            new_seq=new_seq,
        )
        if result is None:
            return await job_results.advance_watermark(self.database, update)
        if isinstance(result, FunctionCall):
            return await job_results.advance_watermark_and_store(self.database, update, conversation.generation, result)
        async with self.database.open_transaction() as session:
            if has_advanced := await job_results.advance_watermark(session, update):
                await result(session)
            return has_advanced


async def _require_working_model(job: Job, batch: TurnBatch, cause: str) -> None:
    """Raise `ModelOutageError` if the job also fails on a trivial input, because then `batch` is not the cause."""
    probe_turn = msgspec.structs.replace(
        batch.turns[0], messages=encode_messages([{"role": "user", "content": "Good morning."}])
    )
    try:
        await job.derive_result(replace(batch, turns=[probe_turn], previous_turn=None, summary=None))
    except InvalidReplyError:
        raise ModelOutageError(f"{cause}, even for a trivial input", _OUTAGE_BACK_OFF_SECONDS) from None


def _build_dead_letter_result(job_name: JobName, batch: TurnBatch, cause: str) -> JobResult:
    return partial(
        job_results.insert_dead_letter,
        user_id=batch.user_id,
        conversation_id=batch.conversation_id,
        job_name=job_name,
        seq=batch.turns[0].seq,
        cause=cause,
    )
