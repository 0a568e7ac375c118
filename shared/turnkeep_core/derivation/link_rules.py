"""Links memories without a model, and limits the damage of a model's wrong link."""

import re

from turnkeep_core.derivation import sincerity, support
from turnkeep_core.derivation.link_candidates import format_candidate, list_valid_relations
from turnkeep_core.derivation.rules.supersession import link_contradictions
from turnkeep_core.derivation.time_expressions import resolve_date
from turnkeep_core.derivation.topics import find_topics, remove_key_aliases
from turnkeep_core.domain.proposals import Link, LinkCandidate

_MAX_UNRELATED_TARGETS = 2

_FILLER_PATTERN = re.compile(
    r"^(?:the )?user(?:'s)?\b|^i(?:'m|'ve)?\b|\b(?:a|an|the|am|is|has|have|really|also|just|very|still)\b"
    r"|^(?:用户|我)|[的啊呀吧哦啦也很]|\W"
)
# The words of a request to forget that do not describe its target.
_REQUEST_PATTERN = re.compile(
    r"""\b(?:(?:do(?:n['’]t|\ not)|stop)\ (?:remember|stor|keep|sav)\w*|from\ (?:your\ )?memory
          |forget|delete|erase|remove|wipe|please|user|want|need|would\ like|(?<=['’])d\ like|everything|anything|ever
          |fact|memory|memories|information|know|remember|told|said|mentioned|earlier|actually)\b
      | 能不能|可以|麻烦|帮我|用户|[别不][要用]?再?记[住着得]?|忘[掉记了]?|删[除掉]?|清除|从?记忆[里中]?|关于|有关
      | (?:之前|刚才)?(?:告诉你|[跟和]你说|说)过?的|[这那]件事|的事情?|信息|所有|一切|[请把]
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_EVERYTHING_PATTERN = re.compile(r"\b(?:everything|all)\b|所有|一切|全部", re.IGNORECASE | re.ASCII)
# These separate the targets in "my cat and my car" and in "my name and address", but not in "my trip to Rome and Bari".
_TARGET_SEPARATOR_PATTERN = re.compile(
    r"(?:,| and| or)+ (?=(?:my|our|i|that|where|what)\b)|(?:[、和跟]|以及|还有)(?=我的)", re.IGNORECASE
)
_SHORT_LIST_PATTERN = re.compile(
    r"\W*(?:my ((?:\w+, )*\w+,? (?:and|or) \w+)|我的((?:\w{1,4}[、和])+\w{1,4}))\W*", re.IGNORECASE
)
_LIST_SEPARATOR_PATTERN = re.compile(r",? (?:and|or) |, |[、和]")
# The stemmer does not relate these adjectives to their nouns.
_NOUNS_BY_ADJECTIVE = {"allergic": "allergy", "asthmatic": "asthma", "pregnant": "pregnancy", "epileptic": "epilepsy"}
_ADJECTIVE_PATTERN = re.compile("|".join(_NOUNS_BY_ADJECTIVE))
_POSSESSIVE_PATTERN = re.compile(r"\bmy\b|我的", re.IGNORECASE)
# Maps a default profile key to the start of a memory that gives the user's own value for it.
_KEY_STATEMENT_PATTERNS = {
    key: re.compile(rf"(?:i |my |(?:the )?user(?:'s)? |(?:我|用户)[的家]?)?(?:{pattern})", re.IGNORECASE)
    for key, pattern in {
        "name": r"(?:full |last |first |sur)?name is|姓|名字",
        "city": r"lives? (?:at|in|on) |(?:home )?address is|住在|[住地]址",
        "occupation": r"works? (?:at|as|for) |job is|在\w{2,12}(?:上班|工作)|工作是",
    }.items()
}
# Maps a default profile key to the verbs by which "forget that I live in Lima" names the key beside its value.
_KEY_VERBS = {
    "name": support.extract_words("name called 叫 名字"),
    "city": support.extract_words("live based moved 住 搬到"),
    "occupation": support.extract_words("work 上班 工作 一名 个"),
    "likes": support.extract_words("like love enjoy 喜欢 爱 吃 喝"),
    "dislikes": support.extract_words("dislike hate like 讨厌 不喜欢 吃 喝"),
}


def link_by_rules(item: LinkCandidate, neighbors: list[LinkCandidate]) -> list[Link]:
    """Link only what is certain: a near-identical text, a contradiction, or a clear target of a request to forget."""
    if item.is_forget_request:
        return [Link(item.id, target.id, "forgets") for target in neighbors if _is_named_by(target, item)]
    return link_contradictions(item, neighbors) + [
        Link(item.id, neighbor.id, "duplicates")
        for neighbor in neighbors
        if "duplicates" in list_valid_relations(item, neighbor)
        and _normalize_text(item.text) == _normalize_text(neighbor.text)
        and may_be_duplicates(item, neighbor)
    ]


def may_be_duplicates(first: LinkCandidate, second: LinkCandidate) -> bool:
    """Two texts differ if their numbers or dates conflict. "Ran 5 km today" is a new event on each day."""
    numbers = [set(re.findall(r"\d+(?:\.\d+)?", item.text)) for item in (first, second)]
    if numbers[0] - numbers[1] and numbers[1] - numbers[0]:
        return False
    first_date, second_date = (resolve_date(item.text, item.stated_at) or "" for item in (first, second))
    return first_date.startswith(second_date) or second_date.startswith(first_date)


def filter_forget_targets(
    request: LinkCandidate, targets: list[LinkCandidate], neighbors: list[LinkCandidate]
) -> list[LinkCandidate]:
    """Return those of a model's `targets` that `request` can plausibly mean.

    If none is related to it, they are accepted only if they are few, and none of `neighbors` is a clearly better match.
    """
    if related_targets := find_related_targets(request, targets):
        return related_targets
    if len(targets) > _MAX_UNRELATED_TARGETS or not support.extract_words(_REQUEST_PATTERN.sub(" ", request.text)):
        return []
    return [] if not targets or any(_is_named_by(neighbor, request) for neighbor in neighbors) else targets


def find_related_targets(request: LinkCandidate, targets: list[LinkCandidate]) -> list[LinkCandidate]:
    """Return the `targets` that share a word or a topic with `request`, or a word with such a target."""
    subject = _REQUEST_PATTERN.sub(" ", request.text)
    if not support.extract_words(subject):  # "forget it" usually means "never mind"
        return targets if _EVERYTHING_PATTERN.search(request.text) else []
    topics = find_topics(subject)
    related_targets = {
        target
        for target in targets
        if _is_named_by(target, request)
        or support.shares_word(subject, format_candidate(target))
        or topics & find_topics(format_candidate(target))
    }
    related_words = support.extract_words(" ".join(target.text for target in related_targets))
    return [
        target
        for target in targets
        if target in related_targets or support.extract_content_words(target.text) & related_words
    ]


def _is_named_by(target: LinkCandidate, request: LinkCandidate) -> bool:
    return any(
        _names_fact(subject, target.key, target.text) if target.key else _names_memory(subject, target.text)
        for subject in _split_subjects(_REQUEST_PATTERN.sub(" ", request.text))
        if support.extract_words(subject)
    )


def _split_subjects(text: str) -> list[str]:
    """Return one description for each target that `text` lists."""
    if short_list := _SHORT_LIST_PATTERN.fullmatch(text):
        return [f"my {item}" for item in _LIST_SEPARATOR_PATTERN.split(short_list[1] or short_list[2])]
    return _TARGET_SEPARATOR_PATTERN.split(text)


def _names_fact(subject: str, key: str, value: str) -> bool:
    if _names_only_key(subject, key):
        return True
    words = support.extract_words(remove_key_aliases(subject, key)) - _KEY_VERBS.get(key, set())
    value_words = support.extract_words(value)
    return bool(words) and (words == value_words or (words < value_words and _is_distinctive(words)))


def _names_memory(subject: str, text: str) -> bool:
    for key, pattern in _KEY_STATEMENT_PATTERNS.items():
        if _names_only_key(subject, key):  # "my name" does not mean "has a dog named Rex"
            return bool(pattern.match(text))
    is_about_user = _POSSESSIVE_PATTERN.search(subject) and not sincerity.mentions_other_person(subject)
    if is_about_user and sincerity.is_about_other_person(text):  # "my birthday" does not mean "my son's birthday"
        return False
    if not _is_distinctive(words := support.extract_words(subject)):
        return any(_has_one_character_word(text, word) for word in words)
    return support.contains_all_terms(_replace_adjectives(text), _replace_adjectives(subject))


def _has_one_character_word(text: str, character: str) -> bool:
    """Whether `character` is a whole noun in `text`, as 猫 is in 我养了一只猫 but not in 熊猫 or 猫头鹰."""
    return bool(re.search(rf"[的了有养只条辆个家]{re.escape(character)}(?:[叫名是有在的很和了]|今年|\W|$)", text))


def _replace_adjectives(text: str) -> str:
    return _ADJECTIVE_PATTERN.sub(lambda match: _NOUNS_BY_ADJECTIVE[match[0]], text.lower())


def _names_only_key(subject: str, key: str) -> bool:
    """No other word may remain, so "my sister's address" does not name the user's city."""
    return not support.extract_words(remove_key_aliases(subject, key))


def _is_distinctive(words: set[str]) -> bool:
    """One character is too ambiguous for a partial match: 猫 means cat, but 熊猫 means panda."""
    return sum(map(len, words)) > 1


def _normalize_text(text: str) -> str:
    normalized = text.casefold().replace("’", "'")
    return _FILLER_PATTERN.sub("", normalized) or normalized
