"""Extracts facts and memories from new turns, links them to the stored ones, and stores one row for each statement.

The extraction prompt contains no stored memory, and the link call returns no text. A statement can therefore contain
only text of the turns that its extraction read, and its provenance records which.
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import ClassVar
from uuid import UUID, uuid4
from weakref import WeakValueDictionary

from prometheus_client import Counter

from turnkeep_core.application.memory_repeats import find_repeat_spans
from turnkeep_core.derivation.chunking import count_turns_per_chunk
from turnkeep_core.derivation.extraction import compute_extraction_input_tokens, extract_memories
from turnkeep_core.derivation.forget_requests import is_request_to_forget_everything
from turnkeep_core.derivation.links import MemoryLinker
from turnkeep_core.derivation.offloading import offload_if_large
from turnkeep_core.derivation.opt_outs import find_opt_out_spans
from turnkeep_core.derivation.provenance import trace_provenance
from turnkeep_core.derivation.repeats import find_siblings
from turnkeep_core.derivation.retractions import narrow_retractions
from turnkeep_core.derivation.speakers import collect_speaker_names
from turnkeep_core.domain.jobs import JobName
from turnkeep_core.domain.memory_update import MemoryUpdate, plan_update
from turnkeep_core.domain.profile import find_prunable_statements
from turnkeep_core.domain.proposals import Extraction, LinkCandidate, Proposal
from turnkeep_core.domain.spans import Spans, covers_turn, get_span_seqs, remove_spans
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.domain.turns import Turn
from turnkeep_core.llm.chat_client import MemoryModel
from turnkeep_core.observability.usage import record_proposals
from turnkeep_core.postgres.database import Database, Session
from turnkeep_core.repositories import erasures, events, forget_requests, repeats, statements
from turnkeep_core.repositories.statements import StatementSnapshot, StatementSource
from turnkeep_core.repositories.turns import decode_turn
from turnkeep_core.settings import EXTRACTIVE
from turnkeep_workers.jobs.base import Commit, DeferredResult, TurnBatch

PROPOSALS = Counter("turnkeep_proposals", "The memory model's proposals: kept, or dropped for a reason.", ["outcome"])

_MAX_COMMIT_ATTEMPTS = 20  # an attempt fails only if another change to the user's memories has been committed


class _StaleSnapshotError(Exception):
    """The user's statements have changed since the links were computed."""


@dataclass(frozen=True)
class ExtractJob:
    name: ClassVar[JobName] = "extract"
    database: Database
    model: MemoryModel | None
    _user_locks: WeakValueDictionary[bytes, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    def get_batch_size(self, batch: TurnBatch) -> int:
        """A batch has only turns to skip, or only turns to extract."""
        is_skipped = _is_skipped(batch, batch.turns[0])
        turns = list(takewhile(lambda turn: _is_skipped(batch, turn) == is_skipped, batch.turns))
        if is_skipped or self.model is None or not batch.extraction.keeps_memories:
            return len(turns)
        max_tokens = compute_extraction_input_tokens(self.model.context_tokens, batch.tenant.settings)
        return count_turns_per_chunk(turns, max_tokens, role="user")

    async def derive_result(self, batch: TurnBatch) -> DeferredResult | None:
        if _is_skipped(batch, batch.turns[0]):
            return None
        deleted_spans, previous_turn = batch.extraction.deleted_spans, batch.previous_turn
        if previous_turn and not covers_turn(deleted_spans, previous_turn.seq):
            previous_turn = remove_spans(previous_turn, deleted_spans)
        else:
            previous_turn = None
        turns = await offload_if_large(batch.turns, lambda: [remove_spans(turn, deleted_spans) for turn in batch.turns])
        earlier_speakers = await self._load_earlier_speakers(batch)
        keeps_memories = batch.extraction.keeps_memories
        model = self.model if keeps_memories else None  # the rules find the requests to forget
        extraction = await extract_memories(model, turns, batch.tenant.settings, previous_turn, earlier_speakers)
        if model:
            _count_proposals(extraction)
        proposals = [proposal for proposal in extraction.proposals if keeps_memories or proposal.kind == "forget"]
        opt_out_spans = await offload_if_large(batch.turns, lambda: _find_new_opt_out_spans(batch))
        if not (proposals or opt_out_spans or (keeps_memories and batch.extraction.has_statements)):
            return None
        return DeferredResult(partial(self._link_and_commit, batch, proposals, opt_out_spans))

    async def _load_earlier_speakers(self, batch: TurnBatch) -> set[str]:
        """Read the conversation's first page only if `batch` has one named speaker, who may not be the only one."""
        if len(collect_speaker_names(batch.turns)) != 1:
            return set()
        rows = await events.load_turn_page(self.database, batch.user_id, batch.conversation_id, batch.generation, 1)
        return collect_speaker_names(map(decode_turn, rows))

    async def _link_and_commit(
        self, batch: TurnBatch, proposals: list[Proposal], opt_out_spans: Spans, commit: Commit
    ) -> bool:
        """Compute the update without the user's lock, and commit it only if its snapshot is still current.

        Otherwise two conversations that conflict could each miss the other. A further attempt calls the model only for
        pairs that it has not compared. If every attempt fails, the batch stays due.
        """
        source = StatementSource(batch.user_id, batch.conversation_id, batch.generation)
        agent, linker, id_namespace = batch.extraction.agent, MemoryLinker(self.model), uuid4()
        async with self._user_locks.setdefault(batch.user_id, asyncio.Lock()):  # avoids retries within this worker
            for _ in range(_MAX_COMMIT_ATTEMPTS):
                snapshot = await self._load_snapshot(batch)
                plan = partial(_plan_update, batch, proposals, snapshot, id_namespace)
                update = await offload_if_large(batch.turns, plan)
                forgotten_ids = await self._link_update(batch, source, update, linker)
                forgotten_ids |= update.apply_opt_outs(opt_out_spans, batch.conversation_id)
                prunable_statements = [] if agent else find_prunable_statements(update.list_statements(), update.keys)
                result = _ExtractionResult(
                    tenant=batch.tenant,
                    source=source,
                    model_name=self.model.name if self.model else EXTRACTIVE,
                    snapshot=snapshot,
                    update=update,
                    forgotten_ids=forgotten_ids,
                    repeat_spans=await self._find_repeat_spans(batch, update, forgotten_ids),
                    pruned_ids=[statement.id for statement in prunable_statements],
                )
                with suppress(_StaleSnapshotError):
                    return await commit(result.store_changes)
        return False

    async def _load_snapshot(self, batch: TurnBatch) -> StatementSnapshot:
        """What is said with no agent reaches every agent, so it can update or forget the memories of any."""
        if (agent := batch.extraction.agent) is None:
            return await statements.load_statements(self.database, batch.user_id)
        return await statements.load_visible_statements(self.database, batch.user_id, agent)

    async def _link_update(
        self, batch: TurnBatch, source: StatementSource, update: MemoryUpdate, linker: MemoryLinker
    ) -> set[UUID]:
        """Add the links to `update`, and return the ids of the statements to forget."""
        new_statements = (statement for statement, _ in update.new_statements)
        erased_ids = await statements.find_erased_facts(self.database, batch.tenant, source, new_statements)
        update.drop_erased_statements(erased_ids)
        await linker.link_new_items(*update.list_link_candidates())
        stored_requests: list[LinkCandidate] = []
        if candidates := update.list_unseen_candidates():
            since = min(candidate.stated_at for candidate in candidates)
            stored_requests = await forget_requests.list_forget_requests(
                self.database, source, batch.extraction.agent, since
            )
            await linker.link_stored_requests(stored_requests, candidates)
        update.apply_links(linker.links)
        forgotten_ids = update.find_forgotten_ids(linker.links, stored_requests)
        targets = [statement for statement in update.list_statements() if statement.id in forgotten_ids]
        siblings = find_siblings(targets, update.list_statements())
        return forgotten_ids | {sibling.id for sibling in siblings if not sibling.is_pinned}

    async def _find_repeat_spans(
        self, batch: TurnBatch, update: MemoryUpdate, forgotten_ids: set[UUID]
    ) -> Mapping[StatementSource, Spans]:
        requests = update.forget_requests
        if not (requests or forgotten_ids) or any(is_request_to_forget_everything(item.text) for item in requests):
            return {}  # a request to forget everything covers every earlier turn
        return await find_repeat_spans(
            self.database,
            batch.user_id,
            update.keys,
            update.list_statements(),
            forgotten_ids,
            requests=requests,
            agent=batch.extraction.agent,
            before=max((request.stated_at for request in requests), default=batch.turns[0].created_at),
        )


@dataclass(frozen=True)
class _ExtractionResult:
    tenant: Tenant
    source: StatementSource
    model_name: str
    snapshot: StatementSnapshot
    update: MemoryUpdate
    forgotten_ids: set[UUID]
    repeat_spans: Mapping[StatementSource, Spans]
    pruned_ids: list[UUID]

    async def store_changes(self, session: Session) -> None:
        tenant, source, update, user_id = self.tenant, self.source, self.update, self.source.user_id
        if not await statements.is_snapshot_current(session, user_id, self.snapshot):
            raise _StaleSnapshotError
        await statements.delete_statements(session, user_id, update.replaced_ids)
        await statements.insert_statements(session, tenant, source, update.new_statements, self.model_name)
        if self.forgotten_ids or self.repeat_spans:
            receipt = await erasures.erase_memories(
                session, tenant, user_id, key=None, statement_ids=self.forgotten_ids
            )
            await repeats.add_repeat_tombstones(session, self.repeat_spans, receipt.id)
        await statements.add_tombstones(session, source, update.tombstones)
        await forget_requests.add_forget_spans(session, source, update.forget_spans)
        for request in update.forget_requests:
            if is_request_to_forget_everything(request.text) and (spans := update.request_spans[request.id]):
                await forget_requests.add_earlier_turn_tombstones(
                    session, source, get_span_seqs(spans[0]).start, request.agent
                )
        await statements.delete_statements(session, user_id, self.pruned_ids)
        has_changes = update.new_statements or update.replaced_ids or update.tombstones or self.pruned_ids
        await statements.invalidate_profile(session, user_id, cause="extraction" if has_changes else None)


def _is_skipped(batch: TurnBatch, turn: Turn) -> bool:
    return covers_turn(batch.extraction.deleted_spans, turn.seq)


def _find_new_opt_out_spans(batch: TurnBatch) -> Spans:
    """In a rebuild, the text of an opt-out already has a tombstone."""
    return [
        span
        for span in find_opt_out_spans(batch.turns, batch.previous_turn)
        if not any(span.start in deleted and span.stop <= deleted.stop for deleted in batch.extraction.deleted_spans)
    ]


def _plan_update(
    batch: TurnBatch, proposals: list[Proposal], snapshot: StatementSnapshot, id_namespace: UUID
) -> MemoryUpdate:
    keys = batch.tenant.settings.profile_keys
    stored_values: defaultdict[str, set[str]] = defaultdict(set)
    for statement in snapshot.statements:
        if statement.key and statement.value:
            stored_values[statement.key].add(statement.value)
    proposals = narrow_retractions(proposals, stored_values, keys)
    provenances = trace_provenance(proposals, batch.turns, batch.extraction.deleted_spans)
    return plan_update(provenances, batch.turns, batch.extraction, snapshot.statements, keys, id_namespace)


def _count_proposals(extraction: Extraction) -> None:
    PROPOSALS.labels("kept").inc(len(extraction.proposals))
    for reason, proposal_count in extraction.drop_counts.items():
        PROPOSALS.labels(reason).inc(proposal_count)
    record_proposals(kept_count=len(extraction.proposals), dropped_count=extraction.drop_counts.total())
