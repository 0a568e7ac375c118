"""Finds the words of a proposal that its quote lacks, and the text from which the model may have copied them.

Only the words of the quote and `_GRAMMAR_TOKENS` are trusted. Any other word is traced to all of its occurrences. A
content word that no user wrote, such as a paraphrase, depends on every turn that the model read. A function word can be
a name too ("Will", 一一), so it is trusted only if it has no occurrence.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import groupby

from turnkeep_core.derivation import support
from turnkeep_core.derivation.speakers import collect_speaker_names
from turnkeep_core.derivation.time_expressions import resolve_date
from turnkeep_core.domain.messages import extract_indexable_text
from turnkeep_core.domain.proposals import Proposal
from turnkeep_core.domain.spans import (
    DELETION_MARKER,
    Spans,
    build_turn_span,
    find_quote_spans,
    find_spans,
    has_overlap,
)
from turnkeep_core.domain.statements import Provenance
from turnkeep_core.domain.turns import Turn

_UNSPACED_RANGES = "\u0e00-\u0eff\u3041-\u30fc\u3400-\u9fff\uac00-\ud7af"  # each of these characters is a token
_LETTER = rf"[^\W_{_UNSPACED_RANGES}]"
_LETTER_PATTERN = re.compile(_LETTER)
_TOKEN_PATTERN = re.compile(rf"{_LETTER}+(?:['’]{_LETTER}+)?|.", re.DOTALL)
_MIN_QUOTE_WORDS = 2  # a shorter quote is not understandable alone
# These tokens, in exactly this case, disclose nothing about the text that they occur in.
_GRAMMAR_TOKENS = frozenset(
    _TOKEN_PATTERN.findall(
        """The User User's the user user's a an is are was were be been has have had does and or that who as at by for
        from in of on to with about their they his her its 用户的了是在"""
    )
)


def trace_provenance(
    proposals: Sequence[Proposal], turns: Sequence[Turn], deleted_spans: Spans
) -> dict[Proposal, Provenance]:
    """`proposals` are all that were extracted from `turns`. The model did not read the text at `deleted_spans`."""
    turns_by_seq = {turn.seq: turn for turn in turns}

    @cache
    def get_quote_spans(proposal: Proposal) -> Spans:
        return find_quote_spans(turns_by_seq[proposal.seq], proposal.quote)

    def shares_quote(proposal: Proposal) -> bool:
        other_proposals = (other for other in proposals if other.seq == proposal.seq and other != proposal)
        return any(has_overlap(get_quote_spans(proposal), get_quote_spans(other)) for other in other_proposals)

    provenances = {proposal: _trace_proposal(proposal, turns, deleted_spans) for proposal in proposals}
    for proposal, provenance in provenances.items():
        # A quote that also states another memory must not become a text, because that memory can be deleted.
        if provenance.fallback_quote and shares_quote(proposal):
            provenances[proposal] = provenance._replace(fallback_quote=None)
    return provenances


def _trace_proposal(proposal: Proposal, turns: Sequence[Turn], deleted_spans: Spans) -> Provenance:
    if proposal.text is None or proposal.text in proposal.quote:
        return Provenance()
    cited_turn = next(turn for turn in turns if turn.seq == proposal.seq)
    speaker = max(
        (name for name in collect_speaker_names([cited_turn]) if proposal.text.casefold().startswith(name.casefold())),
        key=len,
        default=None,
    )
    quote = f"{speaker}: {proposal.quote}" if speaker else proposal.quote
    tokens = _TOKEN_PATTERN.findall(proposal.text)
    source_turns = [turn for turn in turns if turn.seq in proposal.source_seqs]
    spans_by_token = _trace_tokens(tokens, quote, source_turns, deleted_spans)
    if not spans_by_token:
        return Provenance()

    if all(spans_by_token.values()):
        context_spans = [span for spans in spans_by_token.values() for span in spans]
    else:
        context_spans = [build_turn_span(seq) for seq in proposal.source_seqs]
    is_quote_usable = proposal.key is None and len(support.extract_words(proposal.quote)) >= _MIN_QUOTE_WORDS
    return Provenance(
        context_spans=context_spans,
        fallback_value=_remove_tokens(tokens, set(spans_by_token), is_fact=proposal.key is not None),
        fallback_quote=quote if is_quote_usable else None,
        fallback_date=proposal.date and resolve_date(proposal.quote, cited_turn.created_at),
    )


def _trace_tokens(tokens: list[str], quote: str, turns: list[Turn], deleted_spans: Spans) -> dict[str, list[range]]:
    """Map each token that may be copied to its sources in `turns`. An empty list means that they are unknown."""
    quote_tokens = {*_TOKEN_PATTERN.findall(quote), *_TOKEN_PATTERN.findall(quote.casefold())}
    quote_words = support.extract_words(quote)
    spans_by_token = {}
    for token in dict.fromkeys(tokens):
        if token in quote_tokens or token in _GRAMMAR_TOKENS or _is_separator(token):
            continue
        words = support.extract_words(token)
        is_quote_word = token.casefold() in quote_tokens or bool(words and words <= quote_words)
        if is_quote_word and token == token.lower():
            continue
        # Only its case distinguishes the name "Will" from the "will" of a quote.
        user_spans, reply_spans = _find_token(token, turns, deleted_spans, ignore_case=not is_quote_word)
        if not is_quote_word and not _is_function_word(token, is_first=token not in tokens[1:]):
            spans_by_token[token] = user_spans + reply_spans if user_spans else []
        elif user_spans or reply_spans:
            spans_by_token[token] = user_spans + reply_spans
    return spans_by_token


def _is_function_word(token: str, *, is_first: bool) -> bool:
    """With `is_first`, `token` starts the text, where a capital letter need not mark a name."""
    if not token[0].isalnum():
        return False
    words = support.extract_words(token)
    if token == token.lower():
        return words <= support.FRAMING_WORDS or support.is_negated(token)
    is_verb = bool(words and words <= support.FRAMING_WORDS) or support.is_negated(token)
    return is_verb and is_first and token == token.capitalize()


def _is_separator(token: str) -> bool:
    return token.isspace() or unicodedata.category(token[0]).startswith("P")


def _find_token(
    token: str, turns: list[Turn], deleted_spans: Spans, *, ignore_case: bool
) -> tuple[list[range], list[range]]:
    """Return the spans of `token` in the user's messages, and those of the turns that have it only in a reply."""
    is_word = bool(_LETTER_PATTERN.match(token))
    pattern = re.compile(re.escape(token), re.IGNORECASE if is_word and ignore_case else re.NOFLAG)
    find_matches = partial(_iter_whole_words, pattern) if is_word else pattern.finditer
    user_spans, reply_spans = [], []
    for turn in turns:
        replies = (extract_indexable_text(message.to_dict()) for message in turn.messages if message.role != "user")
        if spans := find_spans(turn, find_matches):
            # A whole turn stands for many occurrences, so deleting one of them does not remove it.
            user_spans += [
                span for span in spans if span == build_turn_span(turn.seq) or not has_overlap([span], deleted_spans)
            ]
        elif any(any(find_matches(reply)) for reply in replies):
            reply_spans.append(build_turn_span(turn.seq))
    return user_spans, reply_spans


def _iter_whole_words(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """Yield the matches with no adjacent letter. Lookarounds for `_LETTER` would take milliseconds to compile."""
    position = 0
    while match := pattern.search(text, position):
        start, end = match.span()
        if _LETTER_PATTERN.match(text, end) or (start and _LETTER_PATTERN.match(text, start - 1)):
            position = start + 1
        else:
            position = end
            yield match


def _remove_tokens(tokens: list[str], removed_tokens: set[str], *, is_fact: bool) -> str | None:
    """Replace each run of `removed_tokens` with one marker. Return None if no content word remains."""
    if not support.extract_words("".join(token for token in tokens if token not in removed_tokens)):
        return None
    parts = []
    for _, run in groupby(tokens, lambda token: token in removed_tokens or _is_separator(token)):
        run_tokens = list(run)
        parts.append(f" {DELETION_MARKER} " if removed_tokens.intersection(run_tokens) else "".join(run_tokens))
    text = "".join(parts).strip()
    # A fact's value is compared with other values, which a marker at either end would prevent.
    return text.removeprefix(DELETION_MARKER).removesuffix(DELETION_MARKER).strip() if is_fact else text
