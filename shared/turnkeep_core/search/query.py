"""Parses a query into its terms, topics, speakers, date and intent."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import numpy as np

from turnkeep_core.search.chinese_scripts import convert_to_simplified, list_spellings
from turnkeep_core.search.dates import Period, extract_period
from turnkeep_core.search.index_format import Vector, split_name_words
from turnkeep_core.search.index_page import QueryTerm, Scores
from turnkeep_core.search.terms import STOP_CHARACTERS, count_terms, hash_terms, iter_bigrams, tokenize_text

# A long prompt usually has its question at the start or the end, and pasted content in the middle.
_MAX_AFFIX_CHARACTERS = 500
_MAX_UNSPACED_NAME_LENGTH = 4

_GENERIC_TERM_WEIGHT = 0.5
_CHARACTER_WEIGHT = 0.6  # a Chinese word also matches through each of its characters
_QUERY_K3 = 8  # BM25's saturation of a term's frequency in the query

_ASSISTANT_REFERENCE_PATTERN = re.compile(
    r"""\b(?:did\ you|you(?:\ had|\ have|'ve)?\ (?:said|told|gave|wrote|(?!need)\w{3,}ed))\b
    |\byour\ (?:\w+\ )?(?:answer|advice|suggestion|recommendation)
    |(?<![和跟给向对与同诉])你(?:曾经?|之前|以前|上次|当时|刚才)?(?:[给向为跟和对]我)?(?:推荐|说|建议|告诉|提到)""",
    re.VERBOSE,
)

# These phrases can start any request, so their pronoun is no reference to the user. Neither is that of "tell me".
_IMPERSONAL_PHRASE_PATTERN = re.compile(
    r"\bhow (?:\w+ )?(?:do|can|would) i\b|\bi(?: want| need|['’]d like| would like) to know"
    r"|\bi wonder|我想(?:知道|了解|问)"
)
_USER_REFERENCE_PATTERN = re.compile(r"\b(?:i|my|mine|we|our|for me|remember|remind)\b|(?<![帮给诉])我|咱|记得")

_QUESTION_WORD_PATTERN = re.compile(r"\b(?:what|which|who|where|when)\b|什么|啥|哪|谁")
_QUESTION_PATTERN = re.compile(r"\?|吗")
_ADVICE_REQUEST_PATTERN = re.compile(r"\b(?:can|could|should|shall) (?:i|we)\b|该|要|可以")
_PAST_REFERENCE_PATTERN = re.compile(
    r"""\b(?:remember|remind\ me|last\ time|(?:did|have|was|were)\ (?:i|we))\b
    |\b(?:i|we)\ (?:said|told|mentioned|talked|discussed)\b
    |记得|曾|之前|以前|上次|来着|(?:[说提到聊讲去看读做买吃]|分享|告诉)过|了(?:什么|啥|哪)""",
    re.VERBOSE,
)

_RECAP_PATTERN = re.compile(
    r"""\b(?:(?:leave|left)\ (?:things\ |it\ )?off|where\ (?:were|was)\ (?:we|i)(?=\ *(?:\W|$)(?!\w)|\ with\b)
    |where\ (?:did\ |had\ )?(?:we|i)\ (?:stop(?:ped)?|get\ to|got\ to)
    |what\ (?:did|have|had|were)\ we\ (?:been\ )?(?:last\ )?(?:talk|discuss|chat|decid|agree|cover|work|do)\w*
    |what\ we\ (?:were\ |have\ |had\ )?(?:talk|discuss|decid|agree|cover|work)\w*
    |(?:(?:recap|summari[sz]e|summary\ of|continue|resume)\ )?(?:our|the)\ (?:last|previous|earlier)
        \ (?:conversation|chat|discussion|session)
    |(?:continue|carry\ on|pick\ up)\ from\ (?:last\ time|yesterday)|catch\ me\ up)\b
    |(?:[聊说讲谈]|讨论|进行|[做学写])到(?:哪[里儿]?|什么)|(?:[聊谈]|讨论)(?:了些?|过些?|的是?)(?:什么|啥|哪些)
    |(?:上一?次|上回|之前|昨天)的?(?:话题|对话|聊天|讨论)|(?:接着|继续)(?:上一?次|上回)""",
    re.VERBOSE,
)
_RECOMMENDATION_REQUEST_PATTERN = re.compile(r"\b(?:recommend|suggest|advice|advise|ideas?\b|tips?\b|best\b)|推荐|建议")

# Terms that occur in chats on any topic. A match on one of them does not make a message relevant.
_GENERIC_TERMS = count_terms(
    """hi hello hey bye thank please sorry yes yeah ok okay sure well really maybe good great nice best new
    like love favourite favorite want need help know think feel remember remind forget mention say tell talk
    ask give get go make take use try see look find let call name write explain show recommend recommendation
    suggest suggestion idea advice tip thing something anything way kind type lot many much one time day today
    tonight tomorrow yesterday morning night week year now last next earlier ago still ever back may might
    continue right wrong happen"""
)
_CHINESE_GENERIC_TERM_PATTERN = re.compile(
    rf"""你好|您好|谢谢|再见|请问|可以|能不能|怎么样|怎么|怎样|如何|为什么|哪里|哪儿|哪些|哪个|多少|时候
    |一下|一些|一个|一点|几个|喜欢|觉得|知道|记得|告诉|提到|推荐|建议|介绍|名字|东西|事情|问题|需要|应该
    |今天|明天|昨天|现在|最近|之前|以前|上次|曾经|已经|但是|因为|所以|如果|非常|真的
    |早上好|晚上好|早安|晚安|继续|一次|几点|比较|发生|我家|多[大重高长久远]
    |[{STOP_CHARACTERS}请帮给跟对把被想要能会去来说叫很太最还又再不没好做讲试个只过着得啥哪谁几嗯哦哈啦]""",
    re.VERBOSE,
)

# A message is small talk if it has no topic besides these, and is not a question about the user.
_SMALL_TALK_TERMS = count_terms(
    """yo hiya howdy greetings afternoon evening weekend goodbye goodnight later soon meet hope glad happy fine cool
    awesome perfect excellent wonderful amazing sound alright yep nope wow oh ah hmm lol haha cheers thx appreciate
    welcome worry problem understand sense long friend buddy mate care chat"""
).keys()
_CHINESE_SMALL_TALK_PATTERN = re.compile(
    r"[上中下]午|早上|晚上|午安|周末|愉快|快乐|高兴|认识|见到|好久不见|回来|回见|回头|拜拜|辛苦|麻烦|收到|明白|[了理]解|多谢|感谢|打扰"
    r"|不错|厉害|开心|[嗨嘿喂嘻呵噢哇早见行棒谢懂忙聊]"
)

# Generic terms that count as topics if a question has no other topic, as in "What is my name?".
_FALLBACK_TOPICS = count_terms("name like love favourite want need recommend suggest").keys() | {
    *("名字", "叫", "喜欢", "推荐", "建议")
}


@dataclass(frozen=True, slots=True)
class Query:
    """A parsed query. Terms, topics, characters and speakers are hashed as in the index."""

    text: str
    today: date  # the local date from which relative dates are resolved
    terms: dict[QueryTerm, float]  # with their weights
    topics: list[QueryTerm]  # the terms that are not generic
    topic_characters: list[QueryTerm]  # the individual characters of the Chinese topics
    speakers: list[int]  # the speakers that the query names, in order
    period: Period | None
    refers_to_assistant: bool
    is_personal: bool  # it refers to the chat's participants or their past, unlike a general question
    refers_to_past: bool  # it asks about an earlier message or event
    asks_for_recap: bool  # it asks what an earlier conversation covered, or where it ended
    asks_for_recommendation: bool  # the answer depends on the user's preferences
    is_memory_request: bool  # it refers to the past, or requests a fact about a participant

    @property
    def all_terms(self) -> list[QueryTerm]:
        return [*self.terms, *self.topics, *self.topic_characters]

    @property
    def can_trigger_recall(self) -> bool:
        """False if the query has only generic terms, or only a date and no past reference ("see you in May")."""
        return bool(self.topics or self.asks_for_recap or (self.period and self.refers_to_past))


class QueryEmbedding(NamedTuple):
    vector: Vector
    baseline: float  # the cosine similarity of `vector` to unrelated texts
    model_id: str

    def rescale_cosines(self, cosines: Scores) -> Scores:
        """Map the baseline to 0 and keep 1, so that the same thresholds apply to any model."""
        return (cosines - np.float32(self.baseline)) / np.float32(1 - self.baseline)


def parse_query(text: str, today: date, indexed_speakers: Set[int] = frozenset()) -> Query:
    """Parse `text` on the local date `today`. A word is a speaker's name if its hash is in `indexed_speakers`."""
    if len(text) > 2 * _MAX_AFFIX_CHARACTERS:
        text = f"{text[:_MAX_AFFIX_CHARACTERS]}\n{text[-_MAX_AFFIX_CHARACTERS:]}"
    normalized = unicodedata.normalize("NFKC", text).lower()
    speaker_names = _find_speaker_names(normalized, indexed_speakers)
    # A name selects the speaker and is not a search term, because messages rarely contain their author's name.
    if speaker_names and count_terms(text_without_names := _remove_names(text, speaker_names.values())):
        text, normalized = text_without_names, _remove_names(normalized, speaker_names.values())
    normalized = convert_to_simplified(normalized)
    period, text_without_date = extract_period(normalized, today)
    refers_to_assistant = bool(_ASSISTANT_REFERENCE_PATTERN.search(normalized))
    asks_for_recap = bool(_RECAP_PATTERN.search(normalized))
    topics, topic_characters = _extract_topics(_RECAP_PATTERN.sub(" ", text_without_date))
    is_fact_request = bool(_QUESTION_WORD_PATTERN.search(normalized)) and not _ADVICE_REQUEST_PATTERN.search(normalized)
    is_question = bool(_QUESTION_PATTERN.search(normalized)) and not _ADVICE_REQUEST_PATTERN.search(normalized)
    asks_about_date = period and ((is_fact_request and not topics) or (period.day and (is_question or is_fact_request)))
    refers_to_past = bool(
        speaker_names
        or refers_to_assistant
        or asks_for_recap
        or asks_about_date
        or _PAST_REFERENCE_PATTERN.search(normalized)
    )
    is_personal = refers_to_past or bool(
        period or _USER_REFERENCE_PATTERN.search(_IMPERSONAL_PHRASE_PATTERN.sub("", normalized))
    )
    term_counts = count_terms(convert_to_simplified(text))
    terms = _weight_terms(term_counts, topics | topic_characters)
    is_memory_request = refers_to_past or (is_personal and is_fact_request)
    if not is_memory_request and _is_small_talk(text_without_date):
        topics = topic_characters = set()
    if not topics and not period and is_personal and is_fact_request:
        topics = term_counts.keys() & _FALLBACK_TOPICS
    return Query(
        text=text.strip(),
        today=today,
        terms=terms,
        topics=list(map(_hash_spellings, topics)),
        topic_characters=list(map(_hash_spellings, topic_characters)),
        speakers=list(speaker_names),
        period=period,
        refers_to_assistant=refers_to_assistant,
        is_personal=is_personal,
        refers_to_past=refers_to_past,
        asks_for_recap=asks_for_recap,
        asks_for_recommendation=bool(_RECOMMENDATION_REQUEST_PATTERN.search(normalized)),
        is_memory_request=is_memory_request,
    )


def resolve_speakers(query: Query, indexed_speakers: Set[int]) -> Query:
    """Return `query`, which was parsed without speakers, as `parse_query` would with `indexed_speakers`."""
    return parse_query(query.text, query.today, indexed_speakers) if indexed_speakers else query


def _weight_terms(term_counts: Counter[str], specific_terms: Set[str]) -> dict[QueryTerm, float]:
    weights = {}
    for term, count in term_counts.items():
        weight = (_QUERY_K3 + 1) * count / (_QUERY_K3 + count)
        if term not in specific_terms:
            weight *= _GENERIC_TERM_WEIGHT
        if len(term) == 1:
            weight *= _CHARACTER_WEIGHT
        weights[_hash_spellings(term)] = weight
    return weights


def _hash_spellings(term: str) -> QueryTerm:
    return tuple(hash_terms(list_spellings(term)))


def _extract_topics(text: str) -> tuple[set[str], set[str]]:
    """Return the topics and their characters. A single character is ambiguous, so it is a topic only if isolated."""
    unspaced_runs, stems = tokenize_text(text)
    segments = [segment for run in unspaced_runs for segment in _CHINESE_GENERIC_TERM_PATTERN.split(run) if segment]
    ngrams = (iter_bigrams(segment) if segment[1:] else segment for segment in segments)
    return set(stems).difference(_GENERIC_TERMS).union(*ngrams), set("".join(segments))


def _is_small_talk(text: str) -> bool:
    topics, _ = _extract_topics(_CHINESE_SMALL_TALK_PATTERN.sub(" ", text))
    return topics <= _SMALL_TALK_TERMS


def _find_speaker_names(text: str, indexed_speakers: Set[int]) -> dict[int, str]:
    """Return the names of `indexed_speakers` that occur in `text`, keyed by hash."""
    candidates = []
    for word in split_name_words(text):
        candidates.append(word)
        if word >= "\u3000":  # CJK text has no word separators, so each short substring is a candidate
            lengths = range(2, _MAX_UNSPACED_NAME_LENGTH + 1)
            candidates += [word[start : start + length] for start in range(len(word) - 1) for length in lengths]
    return {key: name for key, name in zip(hash_terms(candidates), candidates, strict=True) if key in indexed_speakers}


def _remove_names(text: str, names: Iterable[str]) -> str:
    return re.sub(rf"(?<![a-z])(?:{'|'.join(names)})(?:['’]s)?(?![a-z])", "", text, flags=re.IGNORECASE)
