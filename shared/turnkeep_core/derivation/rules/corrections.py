"""Applies a user's correction, such as "Sorry, I mean Bergen" or "不对，是苏州", to the statement before it."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from turnkeep_core.derivation import support
from turnkeep_core.derivation.rules.compounds import split_compound
from turnkeep_core.derivation.rules.keyed_facts import match_keyed_facts
from turnkeep_core.derivation.rules.own_text import MAX_MESSAGE_LENGTH, split_own_sentences, strip_fillers
from turnkeep_core.derivation.rules.statements import Statement, find_statements
from turnkeep_core.domain.tenant_settings import ProfileKey

_APOLOGY = r"(?:sorry|oops|whoops|no|wait|actually|my\ (?:bad|mistake)|typo)[,.!\ —-]+"
_CORRECTION_PATTERN = re.compile(
    rf"""(?:^|(?<=[,.!;—，。！；\n])|(?<=\ -))\ {{0,3}}
        (?: (?:{_APOLOGY}){{1,3}}i\ meant?(?:\ to\ say)?[,:]?\ | i\ meant(?:\ to\ say)?[,:]?[ ]
          | (?:{_APOLOGY}){{0,3}}(?:make\ that|or\ rather|correction:|scratch\ that|no,?\ wait|wait,?\ no)[,:]?[ ]
          | (?:(?:哦|啊|抱歉|不好意思|不对)[，,]?){{0,3}}(?:我|刚才){{0,2}}
            (?:[说打写记]错了|口误|更正一?下?)[，,。：]?(?:其实|应该)?是?
          | (?:不对|哦不|啊不)[，,]我是说
          | (?P<dispute>no,\ it(?:['’]s|\ is)\ (?=(?-i:[A-Z\d]))|[哦啊]?不对?[，,](?:其实|应该)?(?:是|(?=我)|(?=不是)))
        )
        (?:(?:not\ |不是)(?P<rejected_before>[^,，.。]{{1,40}})(?:,\ (?:but\ )?|[，,]而?是))?
        (?P<replacement>[^,.!?;，。！？；\n]{{1,200}}?)
        (?:(?:,?\ not\ |[，,]不是)(?P<rejected_after>[^,.!?;，。！？；\n]{{1,40}}))?
        (?:[.!;。！；]+|(?=[,，\n])|\Z)
    """,
    re.VERBOSE | re.IGNORECASE,
)
# In "I mean it" and "I meant to call", the text after the marker replaces nothing.
_NON_REPLACEMENT_PATTERN = re.compile(r"(?:it|that|this|what|no|not|well|to (?-i:[a-z]+))\b|[这那你]", re.I)
_ASSISTANT_CLAIM_PATTERN = re.compile(r"\b(?:is|are|was)\b|[是?？]")
_VALUE_PREFIX_PATTERN = re.compile(r"^(?:(?:in|to|as|an?) |在|叫)+", re.IGNORECASE)
_PUNCTUATION = " \n,.!;—-，。！；"
# A replacement is a value of a key if the rules find that value in one of the key's sentences.
_TEMPLATES_BY_KEY = {
    "name": ("call me {}", "我叫{}"),
    "city": ("I live in {}", "我住在{}"),
    "occupation": ("I work as a {}", "我是{}", "我在{}"),
    "language": ("always answer in {}", "用{}回答"),
    "likes": ("I like {}", "我喜欢{}"),
    "dislikes": ("I hate {}", "我讨厌{}"),
}


class Exchange(NamedTuple):
    """The speaker's previous message, and the assistant's reply to it."""

    message: str
    reply: str


class CorrectedStatements(NamedTuple):
    statements: list[Statement]
    withdrawn_statements: list[Statement]  # statements of the previous message that no longer hold


class _Correction(NamedTuple):
    start: int
    end: int
    text: str
    replacement: str
    rejected_text: str | None  # "Oslo" in "I mean Bergen, not Oslo"
    is_dispute: bool  # "No, it's Bergen" may contradict the assistant instead


def find_corrected_statements(
    message: str, keys: Mapping[str, ProfileKey], previous_exchange: Exchange | None
) -> CorrectedStatements:
    corrections = list(_find_corrections(message))
    # Line breaks preserve the offsets, and keep a correction out of the statement that it follows.
    remainder = message
    for correction in corrections:
        remainder = (
            remainder[: correction.start] + "\n" * (correction.end - correction.start) + remainder[correction.end :]
        )
    statements, withdrawn_statements = (
        [part for statement in find_statements(remainder, keys) for part in split_compound(statement)],
        [],
    )
    for correction in corrections:
        restatements = list(find_statements(correction.replacement, keys))
        targets = _select_targets(correction, restatements, statements, message[: correction.start])
        statements = [statement for statement in statements if statement not in targets]
        if correction.start == 0 and previous_exchange and not _may_dispute_reply(correction, previous_exchange):
            previous_statements = find_corrected_statements(previous_exchange.message, keys, None).statements
            targets = _select_targets(correction, restatements, previous_statements, previous_exchange.message)
            withdrawn_statements = targets
            statements += [
                target._replace(quote=correction.text, retracts=True)
                for target in targets
                if target.key and not target.retracts
            ]
        if restatements:
            statements += restatements
        elif targets:
            statements += _replace_targets(correction, targets)
        else:
            statements += find_statements(correction.text, keys)
    return CorrectedStatements(statements, withdrawn_statements)


def _find_corrections(message: str) -> Iterator[_Correction]:
    if not _CORRECTION_PATTERN.search(message[:MAX_MESSAGE_LENGTH]):
        return
    clauses = [clause for sentence in split_own_sentences(message) for clause in sentence]
    for match in _CORRECTION_PATTERN.finditer(message[:MAX_MESSAGE_LENGTH]):
        own_clauses = [
            clause for clause in clauses if clause.start < match.end() and match.start("replacement") < clause.end
        ]
        is_storable = own_clauses and all(clause.is_storable and not clause.is_question for clause in own_clauses)
        if is_storable and not _NON_REPLACEMENT_PATTERN.match(match["replacement"]):
            rejected_text = match["rejected_before"] or match["rejected_after"]
            yield _Correction(
                *match.span(), match[0].strip(), match["replacement"], rejected_text, bool(match["dispute"])
            )


def _may_dispute_reply(correction: _Correction, exchange: Exchange) -> bool:
    is_ambiguous = correction.is_dispute and not correction.rejected_text
    return is_ambiguous and bool(_ASSISTANT_CLAIM_PATTERN.search(exchange.reply))


def _select_targets(
    correction: _Correction, restatements: list[Statement], statements: list[Statement], preceding_text: str
) -> list[Statement]:
    """Return the `statements` that have the rejected text, or else those that end `preceding_text`."""
    statements = [
        statement for statement in statements if statement.quote in preceding_text and statement.kind != "forget"
    ]
    if rejected_text := correction.rejected_text:
        return [statement for statement in statements if support.shares_word(rejected_text, statement.text)]
    ending = preceding_text.rstrip(_PUNCTUATION)
    targets = [statement for statement in statements if ending.endswith(statement.quote.rstrip(_PUNCTUATION))]
    if restatements:
        targets = [target for target in targets if any(_is_restated(target, other) for other in restatements)]
    # Of "I like tea and jazz", only the last item is corrected.
    return targets[-1:] if len({target.key is None for target in targets}) == 1 else targets


def _is_restated(target: Statement, restatement: Statement) -> bool:
    if target.key and target.key == restatement.key:
        return True
    return support.shares_word(restatement.text, target.text)


def _replace_targets(correction: _Correction, targets: list[Statement]) -> list[Statement]:
    """Give a fact its new value. Any other statement keeps the correction beside it, both in the user's words."""
    target = targets[-1]
    if len(targets) == 1 and target.key and (values := _parse_values(target.key, correction.replacement)):
        return [target._replace(quote=correction.text, text=value) for value in values]
    original_text = target.text if target.key in (None, "notes") else target.quote
    separator = "" if original_text.endswith(("。", "！")) else " " if original_text.endswith((".", "!")) else " — "
    key = "notes" if target.key == "notes" else None
    return [Statement(correction.text, original_text + separator + correction.text, target.kind, key)]


def _parse_values(key: str, replacement: str) -> list[str]:
    value = _VALUE_PREFIX_PATTERN.sub("", strip_fillers(replacement))
    for template in _TEMPLATES_BY_KEY.get(key, ()):
        if facts := [fact for fact in match_keyed_facts(template.format(value)) if fact.is_full_match]:
            return [fact.value for fact in facts]
    return []
