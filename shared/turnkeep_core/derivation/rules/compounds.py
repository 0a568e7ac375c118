"""Splits a sentence with several claims into one statement for each, which can be superseded or deleted alone."""

import re

from turnkeep_core.derivation import sincerity
from turnkeep_core.derivation.rules.statements import Statement, find_statements
from turnkeep_core.derivation.rules.supersession import is_claim

_FLAGS = re.VERBOSE | re.IGNORECASE
# A main verb without a subject starts no clause, because it may depend on the first one: "I don't drink and drive".
_SEPARATOR_PATTERN = re.compile(
    r"""(?:,?\ (?:and|but|so|because)|[,;])\ (?=(?:i|my)\b)
      | [，；](?:而且|但是?|不过|所以|因为|另外)?(?=我)
      | (?P<omits_subject>,?\ (?:and|but)\ (?=(?:am|can't|cannot|don't|do\ not)\b)|，(?=[也还]|每天|不[吃喝抽]))
    """,
    _FLAGS,
)
_SUBJECT_PATTERN = re.compile(r"i[ '’]|我(?!.*[有养])", re.IGNORECASE)  # the object of 有 or 养 may be the next subject
# After other verbs, "and" may be part of one object: "I eat fish and chips".
_LIST_PATTERN = re.compile(
    r"""(?P<start>i(?:\ take|\ speak|(?:'m|\ am)\ (?:taking|allergic\ to))[ ]|我(?:每天)?(?:吃|服用)|我对(?=.+过敏))
        (?P<items>(?:\w+,\ )*\w+,?\ and\ \w+|(?:\w{2,4}?[、和])+\w{2,4}?)
        (?P<end>(?:\ daily|\ every\ \w+|都?过敏)?)[.!。！]?
    """,
    _FLAGS,
)
_LIST_SEPARATOR_PATTERN = re.compile(r",? and |, |[、和]")
# A pronoun, a condition or a report makes one clause depend on another.
_DEPENDENCY_PATTERN = re.compile(
    r"""^(?!(?:i|my)\b|我)
      | \b(?:it|this|that|these|those|s?he|him|her|they|them|there|one|too|either)\b | [这那他她它]
      | \b(?:when(?:ever)?|if|unless|while|until|think|believe|hope|said|says|told)\b | 如果|的?时候?[，,]|觉得|希望|就
    """,
    _FLAGS,
)


def split_compound(statement: Statement) -> list[Statement]:
    """Return `[statement]` unless each part is understandable alone, and one is a claim that rules can supersede."""
    if statement.key or statement.kind not in ("fact", "preference") or statement.text != statement.quote:
        return [statement]
    parts = [item for clause in _split_clauses(statement) for item in _split_list(clause)]
    if len(parts) == 1 or _DEPENDENCY_PATTERN.search(statement.text) or not any(is_claim(part.text) for part in parts):
        return [statement]
    parsed_parts = [list(find_statements(part.text, {})) for part in parts]
    if any([item.text for item in items] != [part.text] for part, items in zip(parts, parsed_parts, strict=True)):
        return [statement]
    return [part._replace(kind=items[0].kind) for part, items in zip(parts, parsed_parts, strict=True)]


def _split_clauses(statement: Statement) -> list[Statement]:
    """A clause that omits the subject gets "I" or 我, if the clause before it is about nobody else."""
    text, start, subject = statement.text, 0, ""
    clauses = []
    for separator in _SEPARATOR_PATTERN.finditer(text.replace("’", "'")):
        clause = text[start : separator.start()]
        is_about_user = _SUBJECT_PATTERN.match(subject + clause) and not sincerity.mentions_other_person(clause)
        if separator["omits_subject"] and not is_about_user:
            continue
        clauses.append(statement._replace(quote=clause, text=subject + clause))
        start = separator.end()
        subject = ("I " if separator[0].isascii() else "我") if separator["omits_subject"] else ""
    return [*clauses, statement._replace(quote=text[start:], text=subject + text[start:])]


def _split_list(statement: Statement) -> list[Statement]:
    if not (match := _LIST_PATTERN.fullmatch(statement.text.replace("’", "'"))):
        return [statement]
    items = _LIST_SEPARATOR_PATTERN.split(match["items"])
    return [statement._replace(text=match["start"] + item + match["end"].removeprefix("都")) for item in items]
