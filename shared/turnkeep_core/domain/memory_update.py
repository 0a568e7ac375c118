"""Decides what one extraction changes: the statements to insert and replace, their links, and what to forget."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple
from uuid import UUID, uuid5

from msgspec.structs import replace

from turnkeep_core.domain.memories import collect_erased_ids, group_by_agent, repeats_fact
from turnkeep_core.domain.profile import normalize_value
from turnkeep_core.domain.proposals import Link, LinkCandidate, Proposal
from turnkeep_core.domain.spans import Spans, find_quote_spans, has_overlap
from turnkeep_core.domain.statements import Provenance, Statement, StatementGroup
from turnkeep_core.domain.tenant_settings import ProfileKey
from turnkeep_core.domain.turns import Turn

_MAX_LINKED_IDS = 50


class ExtractionState(NamedTuple):
    """What extraction needs to know of a conversation."""

    conversation_id: bytes
    conversation_external_id: str
    agent: str | None
    keeps_memories: bool  # False if the conversation is temporary or memory is disabled; requests to forget still apply
    has_statements: bool  # whether an earlier extraction stored statements for turns above the watermark
    deleted_spans: Spans


class NewStatement(NamedTuple):
    statement: Statement
    provenance: Provenance


@dataclass(slots=True)
class MemoryUpdate:
    """Create it with `plan_update`. Call `drop_erased_statements` and `apply_links` before finding what to erase."""

    keys: Mapping[str, ProfileKey]
    kept_statements: list[Statement]
    replaced_ids: list[UUID]
    extracted_seqs: set[int | None]  # the turns that already have statements, as in a rebuild
    new_statements: list[NewStatement] = field(default_factory=list)
    forget_requests: list[LinkCandidate] = field(default_factory=list)
    request_spans: dict[UUID, Spans] = field(default_factory=dict)  # the quotes of `forget_requests`, by id
    tombstones: list[range] = field(default_factory=list)

    @property
    def forget_spans(self) -> Spans:
        return [span for spans in self.request_spans.values() for span in spans]

    def list_link_candidates(self) -> tuple[list[LinkCandidate], list[LinkCandidate]]:
        """Return the new candidates in the order in which they were stated, and the existing ones."""
        new_candidates = [
            _build_candidate(statement, statement.stated_at)
            for statement, _ in self.new_statements
            if not statement.retracts
        ]
        new_candidates += self.forget_requests
        # A request must not cover the replacement in "Forget my address. I live in Bergen now."
        positions = {
            statement.id: min((span.start for span in statement.quote_spans), default=0)
            for statement, _ in self.new_statements
        } | {
            request_id: max((span.stop - 1 for span in spans), default=0)
            for request_id, spans in self.request_spans.items()
        }
        return sorted(new_candidates, key=lambda candidate: (candidate.stated_at, positions[candidate.id])), [
            _build_candidate(group.statements[0], group.stated_at)
            for group in group_by_agent(self.kept_statements, self.keys)
            if not group.statements[0].core
        ]

    def list_unseen_candidates(self) -> list[LinkCandidate]:
        """Return the new statements that no earlier request to forget can have covered."""
        return [
            _build_candidate(statement, statement.stated_at)
            for statement, _ in self.new_statements
            if not statement.retracts and statement.seq not in self.extracted_seqs
        ]

    def drop_erased_statements(self, erased_ids: Collection[UUID]) -> None:
        """Drop the new statements `erased_ids`, which a later erasure covers, and whatever repeats one of its facts."""
        erased_statements = [statement for statement, _ in self.new_statements if statement.id in erased_ids]
        self.tombstones += [span for statement in erased_statements for span in statement.quote_spans]
        facts = [statement for statement in erased_statements if statement.key]
        self.new_statements = [
            new
            for new in self.new_statements
            if new.statement.id not in erased_ids
            and (new.statement.key or not any(repeats_fact(new.statement, fact) for fact in facts))
        ]

    def apply_links(self, links: Collection[Link]) -> None:
        """A statement links to a whole memory, and inherits its conflicts, so that no single erasure cuts a chain."""
        if not links:
            return
        groups_by_id = self._map_groups_by_id()
        statements_by_id = {statement.id: statement for statement in self.list_statements()}
        for index, (statement, provenance) in enumerate(self.new_statements):
            duplicate_ids, conflict_ids = list(statement.duplicate_ids), list(statement.conflict_ids)
            for new_id, existing_id, relation in links:
                if new_id == statement.id and relation != "forgets" and (group := groups_by_id.get(existing_id)):
                    (duplicate_ids if relation == "duplicates" else conflict_ids).extend(group.statement_ids)
                    is_successor = relation == "duplicates" or group.stated_at <= statement.stated_at
                    if is_successor and group.statements[0].is_visible_to(statement.agent):
                        conflict_ids += _list_superseded_ids(group, statements_by_id)
            if duplicate_ids or conflict_ids:
                statements_by_id[statement.id] = statement = replace(
                    statement, duplicate_ids=_limit_ids(duplicate_ids), conflict_ids=_limit_ids(conflict_ids)
                )
                self.new_statements[index] = NewStatement(statement, provenance)

    def find_forgotten_ids(self, links: Iterable[Link], stored_requests: Sequence[LinkCandidate]) -> set[UUID]:
        """Return the statements to erase: each forgotten memory, and the older ones that would replace it."""
        if not (forget_links := [link for link in links if link.relation == "forgets"]):
            return set()
        statements, groups_by_id = self.list_statements(), self._map_groups_by_id()
        statements_by_id = {statement.id: statement for statement in statements}
        request_times = {request.id: request.stated_at for request in (*self.forget_requests, *stored_requests)}
        targets: list[Statement] = []
        for new_id, existing_id, _ in forget_links:
            group = groups_by_id.get(existing_id)
            if new_id not in request_times or group is None or group.is_pinned:
                continue
            if group.key and not self.keys[group.key].many:
                related_statements = _list_value_history(group, statements)
            else:
                older_ids = _list_superseded_ids(group, statements_by_id)
                related_statements = group.statements + [statements_by_id[older_id] for older_id in older_ids]
            targets += [
                statement
                for statement in related_statements
                if statement.stated_at <= request_times[new_id] and group.statements[0].is_visible_to(statement.agent)
            ]
        if not targets:
            return set()
        last_request_at = max(request_times.values())
        return {
            statement_id
            for statement_id in collect_erased_ids(targets, statements)
            if not (statement := statements_by_id[statement_id]).is_pinned and statement.stated_at <= last_request_at
        }

    def apply_opt_outs(self, spans: Spans, conversation_id: bytes) -> set[UUID]:
        """Add tombstones for `spans`, which the user asked not to keep, and return the statements to erase."""
        if not spans:
            return set()
        self.tombstones += spans
        groups_by_id = self._map_groups_by_id()
        return {
            target.id
            for statement in self.list_statements()
            if statement.conversation_id == conversation_id and has_overlap(statement.quote_spans, spans)
            for target in (groups_by_id[statement.id].statements if statement.id in groups_by_id else [statement])
            if not target.is_pinned and target.stated_at <= statement.stated_at
        }

    def list_statements(self) -> list[Statement]:
        return self.kept_statements + [statement for statement, _ in self.new_statements]

    def _map_groups_by_id(self) -> dict[UUID, StatementGroup]:
        groups = group_by_agent(self.list_statements(), self.keys)
        return {statement_id: group for group in groups for statement_id in group.statement_ids}


def plan_update(
    proposals: Mapping[Proposal, Provenance],
    turns: Sequence[Turn],
    state: ExtractionState,
    stored_statements: Sequence[Statement],
    keys: Mapping[str, ProfileKey],
    id_namespace: UUID,
) -> MemoryUpdate:
    """`proposals` replace the stored statements of `turns`, except where a tombstone or a pin marks their text.

    `id_namespace` is random. A second plan with the same one gives each proposal the same id, so its links stay valid.
    """
    turns_by_seq = {turn.seq: turn for turn in turns}
    old_statements = [
        statement
        for statement in stored_statements
        if state.keeps_memories and statement.conversation_id == state.conversation_id and statement.seq in turns_by_seq
    ]
    # Several memories can share a quote. Those that remain after one was deleted could not be extracted again.
    pinned_spans = [span for statement in old_statements if statement.is_pinned for span in statement.quote_spans]
    frozen_spans = [*state.deleted_spans, *pinned_spans]
    replaced_statements = [
        statement for statement in old_statements if not has_overlap(statement.quote_spans, frozen_spans)
    ]
    replaced_ids = {statement.id for statement in replaced_statements}
    reusable_statements = {_describe_content(statement): statement for statement in replaced_statements}
    update = MemoryUpdate(
        keys=keys,
        kept_statements=[statement for statement in stored_statements if statement.id not in replaced_ids],
        replaced_ids=list(replaced_ids),
        extracted_seqs={statement.seq for statement in old_statements},
    )

    for proposal, provenance in proposals.items():
        turn = turns_by_seq[proposal.seq]
        quote_spans = find_quote_spans(turn, proposal.quote)
        if has_overlap(quote_spans, frozen_spans):
            continue
        proposal_id = uuid5(id_namespace, repr(proposal))
        if proposal.kind == "forget":
            text = proposal.text or proposal.quote
            update.forget_requests.append(LinkCandidate(proposal_id, text, None, turn.created_at, True, state.agent))
            update.request_spans[proposal_id] = quote_spans
            update.tombstones += quote_spans  # the request names what it forgets, and must not be extracted twice
            continue
        statement = Statement(
            id=proposal_id,
            key=proposal.key,
            value=proposal.text,
            retracts=proposal.retracts,
            core=False,
            stated_at=turn.created_at,
            conversation=state.conversation_external_id,
            seq=turn.seq,
            quote=proposal.quote,
            kind=proposal.kind,
            event_date=proposal.date,
            conversation_id=state.conversation_id,
            quote_spans=quote_spans,
            conflict_ids=_find_withdrawn_ids(proposal, state, update.kept_statements),
            agent=state.agent,
        )
        if old := reusable_statements.pop(_describe_content(statement), None):
            statement = replace(statement, id=old.id, duplicate_ids=old.duplicate_ids, conflict_ids=old.conflict_ids)
        update.new_statements.append(NewStatement(statement, provenance))
    return update


def _find_withdrawn_ids(
    proposal: Proposal, state: ExtractionState, statements: Sequence[Statement]
) -> tuple[UUID, ...]:
    return tuple(
        statement.id
        for statement in (statements if proposal.withdrawn_texts else ())
        if statement.conversation_id == state.conversation_id
        and statement.seq in proposal.source_seqs
        and (statement.value or "").endswith(proposal.withdrawn_texts)  # it may start with the speaker's name
    )


def _describe_content(statement: Statement) -> tuple[object, ...]:
    return statement.seq, statement.key, normalize_value(statement.value or ""), statement.retracts


def _build_candidate(statement: Statement, stated_at: datetime) -> LinkCandidate:
    return LinkCandidate(statement.id, statement.value or "", statement.key, stated_at, agent=statement.agent)


def _list_value_history(group: StatementGroup, statements: Sequence[Statement]) -> list[Statement]:
    """Return the statements of the single-valued key of `group`, without those that superseded it."""
    timeline = sorted(
        (statement for statement in statements if statement.key == group.key), key=lambda statement: statement.stated_at
    )
    return timeline if group.is_current else timeline[: timeline.index(group.statements[-1]) + 1]


def _list_superseded_ids(group: StatementGroup, statements_by_id: Mapping[UUID, Statement]) -> list[UUID]:
    return [
        other_id
        for statement_id in group.statement_ids
        for other_id in statements_by_id[statement_id].conflict_ids
        if other_id in statements_by_id and statements_by_id[other_id].stated_at <= group.stated_at
    ]


def _limit_ids(statement_ids: list[UUID]) -> tuple[UUID, ...]:
    return tuple(dict.fromkeys(statement_ids))[:_MAX_LINKED_IDS]
