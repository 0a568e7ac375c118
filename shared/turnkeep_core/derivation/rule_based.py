"""The `extractive` mode: facts, memories and summaries from the user's own sentences, with no model."""

import re
from collections.abc import Mapping

from turnkeep_core.common import tokenizer
from turnkeep_core.derivation.rules.corrections import Exchange, find_corrected_statements
from turnkeep_core.derivation.rules.own_text import MAX_MESSAGE_LENGTH
from turnkeep_core.derivation.rules.statements import Statement
from turnkeep_core.derivation.time_expressions import resolve_date
from turnkeep_core.derivation.transcript import TranscriptSegment, split_sentences
from turnkeep_core.derivation.verification import SourcedProposal
from turnkeep_core.domain.fact_triggers import has_fact_trigger
from turnkeep_core.domain.proposals import Proposal
from turnkeep_core.domain.tenant_settings import ProfileKey

MAX_PROPOSALS_PER_MESSAGE = 60
_MAX_STATEMENT_LENGTH = 500
_MAX_LINE_TOKENS = 50
_ANNIVERSARY_PATTERN = re.compile("birthday|anniversary|生日|纪念日", re.IGNORECASE)


def extract_proposals(
    transcript: list[TranscriptSegment], keys: Mapping[str, ProfileKey], first_seq: int = 0
) -> list[SourcedProposal]:
    """Return the facts, memories and requests to forget in the user messages of `transcript`.

    The segments before `first_seq` are context: a later message may correct them.
    """
    proposals: list[SourcedProposal] = []
    previous_segment, reply = None, ""
    for segment in transcript:
        if segment.speaker != "user":
            reply += segment.text
            continue
        if segment.seq >= first_seq:
            exchange = None
            if previous_segment and previous_segment.name == segment.name:
                exchange = Exchange(previous_segment.text, reply)
            statements, withdrawn_statements = find_corrected_statements(segment.text, keys, exchange)
            source_seqs: tuple[int, ...] = (segment.seq,)
            # A withdrawn fact is not listed, because its retraction moves it to the history.
            withdrawn_texts = tuple(item.text for item in withdrawn_statements if not item.key)
            if previous_segment and withdrawn_statements:
                source_seqs = tuple(sorted({previous_segment.seq, segment.seq}))
                proposals = [
                    sourced
                    for sourced in proposals
                    if sourced.source is not previous_segment or sourced.proposal.text not in withdrawn_texts
                ]
            proposals += [
                SourcedProposal(_build_proposal(statement, segment, source_seqs, withdrawn_texts), segment)
                for statement in _select_statements(statements)
            ]
        previous_segment, reply = segment, ""
    return proposals


def _select_statements(statements: list[Statement]) -> list[Statement]:
    """Return the distinct `statements` up to the limit, retractions first."""
    statements = [
        statement
        for statement in dict.fromkeys(statements)
        if max(len(statement.quote), len(statement.text)) <= _MAX_STATEMENT_LENGTH
    ]
    statements.sort(key=lambda statement: not (statement.retracts or statement.kind == "forget"))
    return statements[:MAX_PROPOSALS_PER_MESSAGE]


def _build_proposal(
    statement: Statement, segment: TranscriptSegment, source_seqs: tuple[int, ...], withdrawn_texts: tuple[str, ...]
) -> Proposal:
    text, kind, event_date = statement.text, statement.kind, None
    if kind in ("fact", "plan") and statement.key in (None, "notes") and not statement.retracts:
        # The quote of a corrected statement is the correction, whose date takes precedence.
        event_date = resolve_date(statement.quote, segment.created_at) or resolve_date(text, segment.created_at)
    if event_date and statement.key:
        # The profile shows only the value, and "tomorrow" is read on later days.
        text = text if event_date in text else f"{text} ({event_date})"[:_MAX_STATEMENT_LENGTH]
    elif event_date and kind == "fact" and not _ANNIVERSARY_PATTERN.search(text):
        is_future = event_date > segment.created_at.date().isoformat()
        kind = "plan" if is_future else "event"
    return Proposal(
        seq=segment.seq,
        source_seqs=source_seqs,
        quote=statement.quote,
        kind=kind,
        text=text,
        key=statement.key,
        retracts=statement.retracts,
        date=event_date,
        withdrawn_texts=withdrawn_texts,
    )


def update_summary(previous_summary: str, transcript: list[TranscriptSegment], max_tokens: int) -> str:
    """Append one line per user message. Above `max_tokens`, drop the oldest lines without a fact trigger first."""
    lines = previous_summary.splitlines()
    for segment in transcript:
        if segment.speaker == "user":
            sentences = split_sentences(segment.text[:MAX_MESSAGE_LENGTH])
            fact_sentences = [sentence for sentence in sentences if has_fact_trigger(sentence)]
            text = tokenizer.truncate_to_tokens(" ".join(fact_sentences or sentences), _MAX_LINE_TOKENS)
            lines.append(f"{segment.name or 'User'}: {text}")
    lines = list(dict.fromkeys(lines))
    tokens_by_line = {line: tokenizer.count_tokens(line + "\n") for line in lines}
    excess_tokens = sum(tokens_by_line.values()) - max_tokens
    for line in sorted(lines, key=has_fact_trigger):
        if excess_tokens <= 0:
            break
        excess_tokens -= tokens_by_line.pop(line)
    return "\n".join(tokens_by_line)
