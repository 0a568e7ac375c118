"""Detects without a model that two memories cannot both be current.

A link hides the whole of the earlier memory, so each text must state one claim and nothing else. `split_compound` makes
two such texts of "I'm vegetarian and I can't eat gluten".
"""

import re
from typing import NamedTuple

from turnkeep_core.derivation import support
from turnkeep_core.derivation.link_candidates import list_valid_relations
from turnkeep_core.derivation.rules.own_text import strip_fillers
from turnkeep_core.domain.proposals import Link, LinkCandidate

_MAX_TEXT_LENGTH = 160
_REASON_PATTERN = re.compile(r",? because .+|，因为.+")
_INTERJECTION_PATTERN = re.compile(r"^(?:actually|by the way|btw|update|对了|其实)[,，:] ?", re.IGNORECASE)

_PHONE_NUMBER = r"\+?\(?\d[\d ().-]{2,20}\d"
_AMOUNT = r"[$€£¥]?\d[\d,.]* ?(?:k|kg|lbs?|pounds|kilos|euros|dollars|元|块|万|公斤|斤)?(?: (?:a|per) (?:month|year))?"
_DATE = r"(?:on )?(?:[a-z]+ \d\d?(?:st|nd|rd|th)?|(?:the )?\d\d?(?:st|nd|rd|th)? (?:of )?[a-z]+)|\w{1,2}月\w{1,3}[日号]"
_STREET_ADDRESS = (
    r"\d+[a-z]?(?: (?:(?-i:[A-Z\d])[\w.'-]*|d[aeo]s?))+(?:, (?-i:[A-Z\d])[\w .-]+){0,2}|\w+[路街道巷]\w*\d\w*"
)
# Each single-valued attribute is (names, value). The value's format excludes remarks such as "my email is down".
_ATTRIBUTES = [
    (r"(?:(?:tele|cell ?|mobile )?phone|mobile|cell)(?: number)?|(?:手机|电话)(?:号码?)?", _PHONE_NUMBER),
    (r"e-?mail(?: address)?|(?:电子)?邮箱(?:地址)?", r"[a-z\d_.+-]+@[a-z\d.-]+"),
    (r"(?:home )?address|(?:家庭?)?[住地]址", _STREET_ADDRESS),
    (r"(?:zip|postal|post) ?code|邮编", r"[a-z]{0,2}\d[a-z\d]*(?:[ -]\d[a-z\d]*)?"),
    (r"birthday|生日", _DATE),
    (r"blood (?:type|group)|血型", r"(?:ab|[abo])(?:[+型-]| positive| negative)?"),
    (r"rent|房租", _AMOUNT),
    (r"salary|工资", _AMOUNT),
    (r"weight|体重", _AMOUNT),
    (r"(?:room|apartment) number|房间号", r"\d+[a-z]?"),
    (r"favou?rite colou?r|最喜欢的颜色", r"(?:(?:light|dark) )?[a-z]+|\w{1,2}色"),
]
_ATTRIBUTE_PATTERNS = [
    re.compile(
        rf"(?:my (?:new |current )?(?:{names})(?: is(?: now)?| (?:has )?changed to) "
        rf"|i(?:'ve| have)? changed my (?:{names}) to "
        rf"|我(?:现在)?[的把]?新?的?(?:{names})(?:现在|已经)?(?:是|[换改变][成为]了?) ?)"
        rf"(?P<value>{value})(?: now|了)?",
        re.IGNORECASE,
    )
    for names, value in _ATTRIBUTES
]

_ADVERBS = "finally|completely|usually|regularly|now|still|also|just|always"
_SUBJECT = rf"i(?:'m| am|'ve| have(?= (?:\w+ )?(?:stopped|quit|given)))?(?: (?:{_ADVERBS}))?"
_PREDICATE = r"(?P<predicate>[\w' -]+?)"
_CESSATION_DETAIL = r"(?: (?:any ?more|any longer|now|recently|yesterday|completely|last \w+|\w+ \w+ ago))?"
_ZH_SUBJECT = "我(?:现在|目前|已经|最近|早就|上个?[月周]|去年|也)*"
_NEGATION_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"{_SUBJECT} (?:no longer|not|don't|do not) {_PREDICATE}{_CESSATION_DETAIL}",
        rf"{_SUBJECT} (?:stopped|quit|gave up|given up) (?=\w+ing\b)(?:being )?{_PREDICATE}{_CESSATION_DETAIL}",
        rf"{_ZH_SUBJECT}(?:不再|再也不|不|戒[掉了]*|停[止用了]+)(?P<predicate>\w+?)了?",
        rf"{_ZH_SUBJECT}把(?P<predicate>\w+?)[戒停]掉?了",
    )
]
_AFFIRMATION_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"{_SUBJECT} {_PREDICATE}(?: now| again)?",
        r"我(?:现在|目前|一直|平时|每[天晚周]|天天|经常|长期|正?在(?=[吃喝抽服学用])|都|还|也|又|开始)*(?P<predicate>\w+)",
    )
]
# A dose, a frequency or a purpose, which a negation of the whole predicate need not repeat.
_MODIFIER_PATTERN = re.compile(
    r" (?:\d+ ?mg(?: of)?|daily|weekly|regularly|(?:every|each|(?:once|twice|\w+ times) a) \w+|for my \w+$)"
)
# A pronoun or a relative date can have a different referent in each text. A conjunction starts a second claim.
_AMBIGUITY_PATTERN = re.compile(
    r"\b(?:it|this|that|these|those|them|him|her|t?here|one|any(?! ?more| longer)|and|but|because)\b"
    r"|\b(?:today|tonight|tomorrow|next)\b|[这那他她它]|[今明后][天晚年]|下个?[周月]"
)
_ARTICLE_PATTERN = re.compile(r"\b(?:an?|the) |^(?:是(?:一?[个名位])?|服用|[吃喝抽吸服])(?=.)")


class _Claim(NamedTuple):
    """Two claims contradict each other if they share a subject and differ in `value`."""

    subjects: frozenset[str]
    value: str | bool


def link_contradictions(item: LinkCandidate, neighbors: list[LinkCandidate]) -> list[Link]:
    """Link `item` to the `neighbors` that negate it, that it negates, or that give its attribute another value."""
    if not (claim := _parse_claim(_REASON_PATTERN.sub("", item.text))):
        return []
    if _REASON_PATTERN.search(item.text):  # the reason is a second claim, so `item` must not be the superseded one
        neighbors = [neighbor for neighbor in neighbors if neighbor.stated_at <= item.stated_at]
    return [
        Link(item.id, neighbor.id, "supersedes")
        for neighbor in neighbors
        if "supersedes" in list_valid_relations(item, neighbor)
        and (other_claim := _parse_claim(neighbor.text))
        and claim.subjects & other_claim.subjects
        and claim.value != other_claim.value
    ]


def is_claim(text: str) -> bool:
    """Whether another text can contradict `text`."""
    return _parse_claim(text) is not None


def _parse_claim(text: str) -> _Claim | None:
    if len(text) > _MAX_TEXT_LENGTH:
        return None
    text = strip_fillers(_INTERJECTION_PATTERN.sub("", text))
    return _parse_attribute(text) or _parse_predicate(text.casefold())


def _parse_attribute(text: str) -> _Claim | None:
    for pattern in _ATTRIBUTE_PATTERNS:
        if match := pattern.fullmatch(text):
            return _Claim(frozenset([pattern.pattern]), re.sub(r"[ ().,]|-(?=.)", "", match["value"].casefold()))
    return None


def _parse_predicate(text: str) -> _Claim | None:
    if _AMBIGUITY_PATTERN.search(text):
        return None
    for pattern in _NEGATION_PATTERNS:
        if match := pattern.fullmatch(text):
            return _Claim(frozenset([_normalize_predicate(match["predicate"])]), value=False)
    for pattern in _AFFIRMATION_PATTERNS:
        if match := pattern.fullmatch(text):
            predicates = (match["predicate"], _MODIFIER_PATTERN.sub("", match["predicate"]))
            return _Claim(frozenset(map(_normalize_predicate, predicates)), value=True)
    return None


def _normalize_predicate(predicate: str) -> str:
    """Remove articles and the Chinese verbs that 戒 and 停 omit, and stem an English verb: "taking" equals "take"."""
    verb, _, complement = _ARTICLE_PATTERN.sub("", predicate).partition(" ")
    is_present_tense = verb.isascii() and verb.isalpha() and not verb.endswith("ed")
    stems = support.extract_words(verb) if is_present_tense else None
    return f"{min(stems) if stems else verb} {complement}"
