"""Recognizes text that states nothing about the user. Small models list it anyway, and then miss real statements."""

import re

from turnkeep_core.derivation import sincerity
from turnkeep_core.derivation.rules.clause_roles import Role, assign_roles
from turnkeep_core.derivation.rules.own_text import Clause, split_own_sentences
from turnkeep_core.derivation.rules.statements import find_statements
from turnkeep_core.derivation.transcript import split_sentences

_REMARK_WORD_COUNTS = range(5, 13)  # a shorter text may be an answer, and a longer one a description
_RECORD_CHANGE_PATTERN = re.compile(r"\b(?:add|remove|change|update|cancel)\b|[添增]加|删[除掉]|改[成为到]|取消", re.I)
# A number, a proper noun, a possessive, an answer to a yes-no question, a request that may be a standing one,
# or a letter of another language.
_DETAIL_PATTERN = re.compile(
    r"\d|[a-z,] [A-Z][a-z]|(?i:\b(?:my|our|please|always|never|(?:can|could|would|will) you)\b|^(?:yes|no)\W*$)"
    r"|[^\x00-\x7f’‘“”—–]"
)
# What the user does with these verbs is a reaction to the chat. With any other verb, it may be an event in their life.
_REACTION_PATTERN = re.compile(
    r"""\bi(?:['’](?:m|d|ve|ll))?(?:\ \w+(?:['’]t)?){0,2}?
        \ (?:see|agree|think|thought|guess|suppose|imagine|understand|know|mean|bet|wonder\w*|hope|appreciate|heard?
           |glad|curious|doing|fine|good|well|sure|keep\ (?:that|it)\ in\ mind)\b
    """,
    re.VERBOSE | re.IGNORECASE,
)


def has_statement(text: str) -> bool:
    """Whether the rules find a statement in `text`, or a request to change a record such as a list of tasks."""
    return any(find_statements(text, {})) or bool(_RECORD_CHANGE_PATTERN.search(text))


def is_statement_free(text: str) -> bool:
    """Whether `text` has only greetings, questions, tasks and impersonal remarks."""
    if not (clauses := _split_readable_text(text)) or has_statement(text):
        return False
    if all(_assign_role(text, clause) in (Role.REQUEST, Role.IGNORED) for clause in clauses):
        return True
    is_impersonal = not sincerity.is_first_person(text) and not _DETAIL_PATTERN.search(text)
    return is_impersonal and len(text.split()) in _REMARK_WORD_COUNTS


def is_small_talk(text: str) -> bool:
    """Whether English `text` has only greetings, remarks and impersonal questions, with no detail to keep."""
    if _DETAIL_PATTERN.search(text) or not (clauses := _split_readable_text(text)):
        return False
    return all(_is_small_talk_clause(text, clause) for clause in clauses)


def _is_small_talk_clause(text: str, clause: Clause) -> bool:
    if sincerity.is_first_person(clause.text):
        return bool(_REACTION_PATTERN.search(clause.text)) and _assign_role(text, clause) is Role.IGNORED
    role = _assign_role(text, clause)
    return role is Role.IGNORED or (role is Role.REQUEST and clause.is_question)


def _assign_role(text: str, clause: Clause) -> Role:
    return assign_roles(text, [clause], ())[0].role


def _split_readable_text(text: str) -> list[Clause]:
    """Return nothing unless the rules can read all of `text`."""
    sentences = list(split_own_sentences(text))
    clauses = [clause for sentence in sentences for clause in sentence]
    if len(sentences) != len(split_sentences(text)) or not all(clause.is_storable for clause in clauses):
        return []
    return clauses
