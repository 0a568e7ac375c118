"""Computes a user's memories from the live statements and their links.

Nothing records which memory is current. Erasing an update therefore restores the older memory without a model call.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from uuid import UUID

from turnkeep.models import Memory
from turnkeep_core.domain.profile import contains_phrase, group_facts, normalize_value
from turnkeep_core.domain.spans import has_overlap
from turnkeep_core.domain.statements import Statement, StatementGroup
from turnkeep_core.domain.tenant_settings import ProfileKey


def compute_memories(statements: Sequence[Statement], keys: Mapping[str, ProfileKey]) -> list[Memory]:
    """Return the current memories, newest first, including the facts."""
    groups = [group for group in group_statements(statements, keys) if group.is_current]
    return [group.to_memory() for group in sorted(groups, key=lambda group: group.stated_at)[::-1]]


def group_statements(statements: Sequence[Statement], keys: Mapping[str, ProfileKey]) -> list[StatementGroup]:
    """Return the facts in the profile's order, then the other memories by their first statement.

    `statements` must be visible to one agent, and in arrival order, which decides between statements of the same time.
    """
    timeline = sorted(statements, key=lambda statement: statement.stated_at)
    duplicate_lists = _merge_duplicates([statement for statement in timeline if statement.key is None])

    # A memory is as recent as its last statement, so repeating a superseded memory makes it current again.
    ranks = {statement.id: index for index, statement in enumerate(timeline)}
    for duplicates in duplicate_lists:
        ranks |= dict.fromkeys((statement.id for statement in duplicates), ranks[duplicates[-1].id])
    superseded_ranks = {
        min(ranks[statement.id], ranks[other_id])
        for statement in timeline
        for other_id in statement.conflict_ids
        if other_id in ranks and ranks[other_id] != ranks[statement.id]
    }
    fact_groups = group_facts(statements, keys)
    past_facts_by_turn: defaultdict[tuple[str | None, int | None], list[Statement]] = defaultdict(list)
    for fact in (statement for group in fact_groups if not group.is_current for statement in group.statements):
        past_facts_by_turn[fact.conversation, fact.seq].append(fact)

    def is_superseded(statement: Statement) -> bool:
        # "I live in Oslo with my wife" is outdated with its fact `city`, whereas an event in Oslo still happened.
        past_facts = past_facts_by_turn.get((statement.conversation, statement.seq), ())
        return ranks[statement.id] in superseded_ranks or (
            statement.kind != "event" and any(repeats_fact(statement, fact) for fact in past_facts)
        )

    return fact_groups + [
        StatementGroup(
            duplicates,
            is_current=not is_superseded(duplicates[-1]) or any(statement.is_pinned for statement in duplicates),
        )
        for duplicates in duplicate_lists
    ]


def group_by_agent(statements: Sequence[Statement], keys: Mapping[str, ProfileKey]) -> list[StatementGroup]:
    """Group the `statements` of any agents. A group has one agent's statements or only shared ones.

    An agent's group is current if that agent sees it as current, and a shared group if no shared one supersedes it.
    """
    return [
        StatementGroup(own_statements, group.is_current)
        for agent in dict.fromkeys(statement.agent for statement in statements)
        for group in group_statements(select_visible(statements, agent), keys)
        if (own_statements := [statement for statement in group.statements if statement.agent == agent])
    ]


def find_memory(
    statements: Sequence[Statement], keys: Mapping[str, ProfileKey], statement_id: UUID
) -> StatementGroup | None:
    """Return the statements that a change to a memory applies to. A shared memory includes the agents' duplicates.

    Any statement's id identifies its memory, so an id stays valid when memories merge.
    """
    group = _find_group(group_by_agent(statements, keys), statement_id)
    if group is None or group.agent is not None:
        return group
    agent_groups = (
        _find_group(group_statements(select_visible(statements, agent), keys), statement_id)
        for agent in {statement.agent for statement in statements} - {None}
    )
    duplicates = [item for other in agent_groups if other for item in other.statements if item.agent is not None]
    return group._replace(statements=group.statements + duplicates)


def select_visible(statements: Iterable[Statement], agent: str | None) -> list[Statement]:
    return [statement for statement in statements if statement.is_visible_to(agent)]


def _find_group(groups: Iterable[StatementGroup], statement_id: UUID) -> StatementGroup | None:
    return next((group for group in groups if statement_id in group.statement_ids), None)


def collect_erased_ids(targets: Collection[Statement], statements: Sequence[Statement]) -> set[UUID]:
    """Return the ids of `targets`, and of the other `statements` that would keep the value of one of its facts.

    Those are the retractions of that value, and the memories that repeat it from the same words of the user.
    """
    facts = [target for target in targets if target.key and target.value]
    return {target.id for target in targets} | {
        statement.id for statement in statements if any(repeats_fact(statement, fact) for fact in facts)
    }


def repeats_fact(statement: Statement, fact: Statement) -> bool:
    if statement.core or not (statement.value and fact.value and fact.is_visible_to(statement.agent)):
        return False
    if statement.key:
        return statement.key == fact.key and normalize_value(statement.value) == normalize_value(fact.value)
    return (
        (statement.conversation, statement.seq) == (fact.conversation, fact.seq)
        and has_overlap(statement.quote_spans, fact.quote_spans)
        and contains_phrase(statement.value, fact.value)
    )


def _merge_duplicates(timeline: list[Statement]) -> list[list[Statement]]:
    """Partition `timeline` by `duplicate_ids` and by equal text, with a union-find."""
    parent_ids = {statement.id: statement.id for statement in timeline}

    def find_root_id(statement_id: UUID) -> UUID:
        while (parent_id := parent_ids[statement_id]) != statement_id:
            parent_ids[statement_id] = statement_id = parent_ids[parent_id]
        return statement_id

    first_ids_by_content: dict[tuple[str, str | None], UUID] = {}
    for statement in timeline:
        content = normalize_value(statement.value or ""), statement.event_date
        for other_id in (first_ids_by_content.setdefault(content, statement.id), *statement.duplicate_ids):
            if other_id in parent_ids:
                parent_ids[find_root_id(statement.id)] = find_root_id(other_id)

    duplicate_lists: defaultdict[UUID, list[Statement]] = defaultdict(list)
    for statement in timeline:
        duplicate_lists[find_root_id(statement.id)].append(statement)
    return list(duplicate_lists.values())
