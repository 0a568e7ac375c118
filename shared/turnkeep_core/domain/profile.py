"""Computes a user's profile from the user's live statements that have a key.

Only statements are stored, never a current value. Statements can therefore be extracted in any order, and erasing the
newest one restores the previous value without running a job.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from turnkeep.models import Fact
from turnkeep_core.domain.statements import MAX_SOURCES, Statement, StatementGroup
from turnkeep_core.domain.tenant_settings import ProfileKey

MIN_RETAINED_STATEMENTS = 300  # a user's newest statements with a key, which are never pruned

# Stating a value under one of these keys retracts the same value under the opposite key.
_OPPOSITE_KEYS = {"likes": "dislikes", "dislikes": "likes"}


def compute_facts(
    statements: Iterable[Statement], keys: Mapping[str, ProfileKey], *, history: bool = False
) -> list[Fact]:
    """Compute the facts from `statements`, which must be in arrival order. `history` adds superseded values."""
    return [group.to_fact() for group in group_facts(statements, keys) if history or group.is_current]


def group_facts(statements: Iterable[Statement], keys: Mapping[str, ProfileKey]) -> list[StatementGroup]:
    """Return a group for each current or past value. Statements without one of `keys` are ignored.

    Core facts come first, then extracted facts in the order of `keys`. A repeated value keeps its position, so that
    the prompt prefix changes only when the profile changes.
    """
    core_facts: dict[str, Statement] = {}
    timelines: defaultdict[str, list[Statement]] = defaultdict(list)
    for statement in sorted(statements, key=lambda statement: statement.stated_at):
        if statement.key and statement.core:
            core_facts[statement.key] = statement
        elif statement.key is not None and statement.key in keys:
            timelines[statement.key].append(statement)
            if statement.key in _OPPOSITE_KEYS and not statement.retracts:
                timelines[_OPPOSITE_KEYS[statement.key]].append(statement)

    groups = [StatementGroup([core_facts[key]], is_current=True) for key in sorted(core_facts)]
    for key, definition in keys.items():
        if key in timelines:
            statements_by_value, active_values = _replay_timeline(key, timelines[key], multi_valued=definition.many)
            current_values = {} if key in core_facts else active_values
            groups += [StatementGroup(statements_by_value[value], is_current=True) for value in current_values]
            past_values = [value for value in reversed(statements_by_value) if value not in current_values]
            groups += [StatementGroup(statements_by_value[value], is_current=False) for value in past_values]
    return groups


def find_prunable_statements(statements: Sequence[Statement], keys: Mapping[str, ProfileKey]) -> list[Statement]:
    """Return the old statements with a key that can be deleted without changing the current profile.

    Only a later statement can supersede an earlier one, so the newest statements do not depend on the pruned ones.
    With agents, each has a profile of its own that an old statement can change, so nothing is pruned.
    """
    keyed_statements = [statement for statement in statements if statement.key and not statement.core]
    if len(keyed_statements) <= MIN_RETAINED_STATEMENTS or any(statement.agent for statement in keyed_statements):
        return []
    needed_ids = {
        statement.id
        for group in group_facts(keyed_statements, keys)
        if group.is_current
        for statement in (group.statements[0], *group.statements[-MAX_SOURCES:])
    }
    pinned_keys = {statement.key for statement in keyed_statements if statement.is_pinned}
    oldest_first = sorted(keyed_statements, key=lambda statement: statement.stated_at)
    # A pinned statement is kept, and so are the statements of its key, which supersede it once it is unpinned.
    return [
        statement
        for statement in oldest_first[:-MIN_RETAINED_STATEMENTS]
        if statement.id not in needed_ids and statement.key not in pinned_keys
    ]


def normalize_value(value: str) -> str:
    """Return the comparison form of `value`: case-folded, without whitespace."""
    return "".join(value.casefold().split())


def contains_phrase(text: str, phrase: str) -> bool:
    """Whether `text` contains `phrase` at word boundaries, so that "tea" does not match "steak"."""
    if normalize_value(phrase) not in normalize_value(text):
        return False
    pattern = r"\s*".join(map(re.escape, phrase.casefold().split()))
    start_boundary = r"(?<![a-z0-9])" if phrase[:1].isascii() else ""
    end_boundary = r"(?![a-z0-9])" if phrase[-1:].isascii() else ""
    return re.search(start_boundary + pattern + end_boundary, text.casefold()) is not None


def _replay_timeline(
    key: str, timeline: list[Statement], *, multi_valued: bool
) -> tuple[dict[str, list[Statement]], dict[str, str]]:
    """Return the statements by normalized value, most recently stated last, and the active values, oldest first.

    A pinned value is always active. Under a single-valued key, the latest pinned value hides all others.
    """
    statements_by_value: dict[str, list[Statement]] = {}
    active_values: dict[str, str] = {}  # normalized value -> original text
    for statement in timeline:
        if statement.value is None:
            active_values.clear()
            continue
        value = normalize_value(statement.value)
        if statement.key != key or statement.retracts:
            active_values.pop(value, None)
            # A retraction often abbreviates the value: "coffee" for "black coffee". A single character is too
            # ambiguous for a partial match: 猫 means cat, but 熊猫 means panda.
            if statement.retracts and len(value) > 1:
                active_values = {
                    active_value: text
                    for active_value, text in active_values.items()
                    if not contains_phrase(text, statement.value)
                }
        else:
            statements_by_value[value] = statements_by_value.pop(value, [])
            statements_by_value[value].append(statement)
            if not multi_valued:
                active_values.clear()
            active_values[value] = statement.value
    for value, value_statements in statements_by_value.items():
        if any(statement.is_pinned for statement in value_statements):
            if not multi_valued:
                active_values.clear()
            active_values.setdefault(value, value_statements[0].value or "")
    return statements_by_value, active_values
