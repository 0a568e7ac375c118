"""Finds other text that says what a deleted memory says. Only rules compare, so no model reads the deleted text."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from uuid import uuid4

from turnkeep_core.derivation import sincerity, support
from turnkeep_core.derivation.link_rules import link_by_rules
from turnkeep_core.derivation.rules.own_text import split_own_sentences
from turnkeep_core.derivation.rules.statements import find_statements
from turnkeep_core.domain.profile import normalize_value
from turnkeep_core.domain.proposals import LinkCandidate
from turnkeep_core.domain.spans import Spans, find_spans, has_overlap, iter_user_texts
from turnkeep_core.domain.statements import Statement
from turnkeep_core.domain.tenant_settings import ProfileKey
from turnkeep_core.domain.turns import Turn

_MIN_PREFIX_LENGTH = 3  # "bee" matches "beehive"
_FILLER_WORDS = support.extract_words(
    "user mine really actually still now currently always usually every daily day way btw remember please"
) | set("用户很还啦哦其实")


class _Wording(NamedTuple):
    words: frozenset[str]
    prefixes: frozenset[str]  # of `words`, to reject unrelated texts quickly
    mentions_other_person: bool


def find_siblings(targets: Collection[Statement], statements: Iterable[Statement]) -> list[Statement]:
    """Return the `statements` from a target's quote that have every word which the target took from that quote."""
    targets_by_turn: dict[tuple[str | None, int | None], list[Statement]] = {}
    for target in targets:
        targets_by_turn.setdefault((target.conversation, target.seq), []).append(target)
    return [
        statement
        for statement in statements
        if any(
            _contains_target(statement, target)
            for target in targets_by_turn.get((statement.conversation, statement.seq), ())
        )
    ]


class RepeatFinder:
    """Finds the clauses that repeat one of the `deleted` statements, or that one of the `requests` to forget names."""

    def __init__(
        self, deleted: Collection[Statement], requests: Sequence[LinkCandidate], keys: Mapping[str, ProfileKey]
    ) -> None:
        self._requests, self._keys = requests, keys
        self._facts = {(fact.key, normalize_value(fact.value)) for fact in deleted if fact.key and fact.value}
        # The value of a fact, such as "Oslo", is not a statement without its key.
        texts = {statement.quote for statement in deleted} | {item.value for item in deleted if not item.key}
        self._wordings = {_parse_wording(text) for text in texts if text}

    def list_search_words(self) -> list[frozenset[str]]:
        """Return sets of words. A repeat has at least half of the words of one set."""
        texts = [*(value for _, value in self._facts), *(request.text for request in self._requests)]
        word_sets = [wording.words for wording in self._wordings]
        word_sets += [frozenset([word]) for text in texts for word in _parse_wording(text).words]
        return [words for words in word_sets if words]

    def find_spans(self, turn: Turn) -> Spans:
        return [
            span
            for _, _, text in iter_user_texts(turn)
            for quote in {*self._find_similar_clauses(text), *self._find_named_statements(text, turn)}
            for span in find_spans(turn, re.compile(re.escape(quote)).finditer)
        ]

    def _find_similar_clauses(self, message: str) -> Iterator[str]:
        """Yield a whole sentence only if none of its clauses is a repeat by itself."""
        for clauses in split_own_sentences(message) if self._wordings else ():
            texts = [message[clause.start : clause.end] for clause in clauses if not clause.is_question]
            if repeats := list(filter(self._is_repeat, texts)):
                yield from repeats
            elif len(texts) == len(clauses) > 1 and self._is_repeat(
                text := message[clauses[0].start : clauses[-1].end]
            ):
                yield text

    def _is_repeat(self, text: str) -> bool:
        wording = _parse_wording(text)
        return any(_repeats_wording(wording, deleted) for deleted in self._wordings)

    def _find_named_statements(self, message: str, turn: Turn) -> Iterator[str]:
        requests = [request for request in self._requests if turn.created_at <= request.stated_at]
        if not requests and not any(value in normalize_value(message) for _, value in self._facts):
            return
        for statement in find_statements(message, self._keys):
            candidate = [LinkCandidate(uuid4(), statement.text, statement.key, turn.created_at)]
            if (statement.key, normalize_value(statement.text)) in self._facts or (
                statement.kind != "forget" and any(link_by_rules(request, candidate) for request in requests)
            ):
                yield statement.quote


def _contains_target(statement: Statement, target: Statement) -> bool:
    """Two values of one key are separate facts, even if one contains the other: "tea" and "green tea"."""
    if (target.key and statement.key == target.key) or not has_overlap(statement.quote_spans, target.quote_spans):
        return False
    words = _parse_wording(target.value or "").words
    words = words & support.extract_words(target.quote or "") or words - support.FRAMING_WORDS
    return bool(words) and words <= support.extract_words(statement.value or "")


def _parse_wording(text: str) -> _Wording:
    words = frozenset(support.extract_words(text) - _FILLER_WORDS)
    return _Wording(
        words, frozenset(word[:_MIN_PREFIX_LENGTH] for word in words), sincerity.mentions_other_person(text)
    )


def _repeats_wording(wording: _Wording, deleted: _Wording) -> bool:
    """A repeat has all the deleted words, or half of them and no other. A text that replaces one is no repeat."""
    has_same_subject = wording.mentions_other_person == deleted.mentions_other_person
    if not has_same_subject or 2 * len(wording.prefixes & deleted.prefixes) < len(deleted.prefixes):
        return False
    matches = [(word, other) for word in wording.words for other in deleted.words if _is_same_word(word, other)]
    has_only_deleted_words = {word for word, _ in matches} == wording.words
    matched_count, word_count = len({other for _, other in matches}), len(deleted.words)
    if matched_count < 2:
        return has_only_deleted_words and matched_count == word_count == 1
    return matched_count == word_count or (has_only_deleted_words and 2 * matched_count >= word_count)


def _is_same_word(first: str, second: str) -> bool:
    shorter, longer = sorted((first, second), key=len)
    return first == second or (len(shorter) >= _MIN_PREFIX_LENGTH and shorter.isalpha() and longer.startswith(shorter))
