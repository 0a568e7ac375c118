"""Assigns a role to each clause of a sentence."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from turnkeep_core.derivation.rules import chinese, english
from turnkeep_core.derivation.rules.grammar import Grammar
from turnkeep_core.derivation.rules.keyed_facts import KeyedFact, match_keyed_facts
from turnkeep_core.derivation.rules.own_text import Clause, strip_fillers

_CHINESE_CHARACTER_PATTERN = re.compile("[一-鿿]")


class Role(Enum):
    FORGET_REQUEST = auto()
    OPT_OUT = auto()
    INSTRUCTION = auto()
    STYLE_REQUEST = auto()
    NOTE = auto()  # the user asked to remember it
    STATEMENT = auto()
    KEYED_FACT = auto()  # says nothing beyond its `facts`
    CONTEXT = auto()  # stored only as a part of an adjacent statement
    REQUEST = auto()
    IGNORED = auto()


# After a request to remember, a declarative clause with one of these roles is a note.
_NOTE_ROLES = (Role.STYLE_REQUEST, Role.STATEMENT, Role.CONTEXT, Role.REQUEST, Role.IGNORED)


@dataclass(slots=True)
class Span:
    """One or more adjacent clauses, as offsets in the message."""

    start: int
    end: int
    role: Role
    facts: list[KeyedFact] = field(default_factory=list)


def select_grammar(text: str) -> Grammar:
    """An English sentence can contain a Chinese name, and the reverse."""
    is_chinese = 2 * len(_CHINESE_CHARACTER_PATTERN.findall(text)) > text.count(" ")
    return chinese.GRAMMAR if is_chinese else english.GRAMMAR


def assign_roles(message: str, clauses: list[Clause], keys: Collection[str]) -> list[Span]:
    """Return the spans of one sentence of `message`, which consists of `clauses`."""
    grammar = select_grammar(message[clauses[0].start : clauses[-1].end])
    spans: list[Span] = []
    is_note = False
    for clause in clauses:
        request = grammar.remember_request.match(clause.text)
        if request and (request["polite"] or not clause.is_question):
            is_note, clause = True, _remove_prefix(message, clause, request[0])
        span = _classify_clause(message, clause, grammar, keys)
        if is_note and _is_declarative(clause) and span.role in _NOTE_ROLES:
            span.role = Role.NOTE
        if spans and _continues_span(message, spans[-1], span, clause, grammar):
            _extend_span(message, spans[-1], span.end)
        else:
            spans.append(span)
    return spans


def _remove_prefix(message: str, clause: Clause, prefix: str) -> Clause:
    remainder = message[clause.start : clause.end].partition(prefix.split()[-1])[2].lstrip()
    return clause._replace(start=clause.end - len(remainder), text=strip_fillers(remainder), is_question=False)


def _is_declarative(clause: Clause) -> bool:
    return clause.is_storable and bool(clause.text) and not clause.is_question


def _classify_clause(message: str, clause: Clause, grammar: Grammar, keys: Collection[str]) -> Span:
    role = _match_role(clause, message[clause.start : clause.end], grammar)
    if keys and _is_declarative(clause) and role not in (Role.REQUEST, Role.FORGET_REQUEST):
        facts = [fact for fact in match_keyed_facts(clause.text) if fact.key in keys]
        if facts:
            return Span(clause.start, clause.end, Role.KEYED_FACT if facts[0].is_full_match else role, facts)
    return Span(clause.start, clause.end, role)


def _match_role(clause: Clause, original_text: str, grammar: Grammar) -> Role:
    if not clause.is_storable or not clause.text:
        return Role.IGNORED
    if grammar.opt_out.search(clause.text):
        return Role.OPT_OUT
    # In Chinese, a filler can be the only mark of the imperative.
    if grammar.forget_request.search(clause.text) or grammar.forget_request.search(original_text):
        return Role.FORGET_REQUEST
    if grammar.instruction.search(clause.text):
        return Role.INSTRUCTION
    if grammar.style_request.search(clause.text):
        return Role.STYLE_REQUEST
    if clause.is_question or grammar.request.search(clause.text):
        return Role.REQUEST
    if grammar.small_talk.search(clause.text):
        return Role.IGNORED
    return Role.STATEMENT if grammar.statement.search(clause.text) else Role.CONTEXT


def _continues_span(message: str, previous: Span, span: Span, clause: Clause, grammar: Grammar) -> bool:
    if not _is_declarative(clause):
        return False
    match previous.role:
        case Role.FORGET_REQUEST:  # "Forget that I live in Oslo and I have a dog" states nothing
            return span.role is Role.CONTEXT or "and" in message[previous.end : span.start]
        case Role.INSTRUCTION | Role.STYLE_REQUEST:
            return bool(grammar.instruction_detail.search(clause.text))
        case Role.KEYED_FACT | Role.REQUEST:
            return span.role is Role.CONTEXT
        case _:
            return bool(previous.facts) and span.role is Role.CONTEXT


def _extend_span(message: str, span: Span, end: int) -> None:
    """The added clause may complete a list of keyed facts. Otherwise it makes a keyed fact a statement too."""
    span.end = end
    if span.facts:
        facts = match_keyed_facts(strip_fillers(message[span.start : end]))
        if facts and facts[0].is_full_match:
            span.role, span.facts = Role.KEYED_FACT, facts
        elif span.role is Role.KEYED_FACT:
            span.role = Role.STATEMENT
