"""Each ranking signal and the relevance filter, on small in-memory histories."""

from datetime import date
from typing import NamedTuple

import pytest

from turnkeep_core.llm.embeddings.base import normalize_vector
from turnkeep_core.search.index_format import PackedKeywords, SearchableMessage, pack_keywords, pack_vectors
from turnkeep_core.search.query import QueryEmbedding, parse_query
from turnkeep_core.search.scan import IndexScan
from turnkeep_core.search.segments import Segment


class IndexedTurn(NamedTuple):
    text: str
    keywords: PackedKeywords
    vectors: bytes


def build_turn(text, role="user", name="", created_on="2024-01-01", vector=None):
    keywords = pack_keywords([SearchableMessage(0, role, name, text)], date.fromisoformat(created_on))
    return IndexedTurn(text, keywords, pack_vectors([vector and normalize_vector(vector)]))


def rank_texts(query, *conversations, vector=None, baseline=0, only_relevant=False):
    embedding = vector and QueryEmbedding(normalize_vector(vector), baseline, "model")
    today = date(2025, 1, 1)
    scan = IndexScan(parse_query(query, today), embedding, 10, only_relevant=only_relevant)
    scan.rank_page(
        [
            Segment.from_entry((bytes([index]), seq), turn.keywords, turn.vectors)
            for index, conversation in enumerate(conversations)
            for seq, turn in enumerate(conversation)
        ],
        is_last=True,
    )
    return [conversations[match.conversation_id[0]][match.seq].text for match in scan.top_matches]


def test_matching_message_ranks_above_its_neighbors():
    conversation = [
        build_turn("I wonder what to cook?"),
        build_turn("Try shakshuka. Got eggs?", "assistant"),
        build_turn("I have"),
    ]
    assert rank_texts("shakshuka", conversation)[0] == "Try shakshuka. Got eggs?"


def test_answer_matches_terms_of_preceding_question_in_same_conversation():
    question, answer = build_turn("What is your dog called?", "assistant"), build_turn("Biscuit")
    assert "Biscuit" in rank_texts("dog", [question, answer])
    assert "Biscuit" not in rank_texts("dog", [question], [answer])


@pytest.mark.parametrize(("name", "query"), [("Mira Shah", "What is Mira's bike?"), ("小满", "小满的bike是什么？")])
def test_message_by_named_speaker_ranks_above_mention(name, query):
    speaker_turn = build_turn("I ride a red bike", "assistant", name)
    mention_turn = build_turn(f"{name}, I ride a blue bike", "user", "Tom")
    assert rank_texts(query, [speaker_turn], [mention_turn])[0] == "I ride a red bike"


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("Which novel did I pick?", "novel Emma"),
        ("Which novel did you pick?", "novel Dune"),
        ("你之前推荐的novel", "novel Dune"),
        ("我跟你说的novel", "novel Emma"),
    ],
)
def test_user_message_ranks_first_unless_query_refers_to_assistant(query, expected):
    assert rank_texts(query, [build_turn("novel Emma")], [build_turn("novel Dune", "assistant")])[0] == expected


@pytest.mark.parametrize("query", ["What did I cook on 9 March?", "3月9日我cook了什么"])
def test_message_on_query_date_ranks_first(query):
    conversations = [[build_turn(f"cooked {day}th", created_on=f"2024-03-{day:02}")] for day in (8, 9, 28)]
    assert rank_texts(query, *conversations)[0] == "cooked 9th"


def test_keyword_match_without_vector_ranks_above_embedded_messages():
    embedded_turns = [[build_turn(f"I like topic{index}", vector=[index**4, 10_000])] for index in range(11)]
    assert (
        rank_texts("parked where garage", *embedded_turns, [build_turn("parked in garage B")], vector=[1, 0])[0]
        == "parked in garage B"
    )


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("What's my dog's name?", ["My dog is called Biscuit"]),
        ("我的猫叫什么名字？", ["我养了一只猫"]),
        ("What did I say on 2 May?", ["I had a great day today, thanks"]),
        ("What happened on 2 May?", ["I had a great day today, thanks"]),
        ("See you in May", []),
        ("Where should I travel in May?", []),
        ("Thanks! What is the weather like today?", []),
        ("今天天气怎么样？", []),
        ("Do sled dog teams cross Alaska during winter storms?", []),
    ],
)
def test_relevance_requires_topic_overlap(query, expected):
    history = [
        [build_turn("My dog is called Biscuit")],
        [build_turn("I had a great day today, thanks", created_on="2024-05-02")],
        [build_turn("我养了一只猫")],
        [build_turn("我今天很生气")],
    ]
    assert rank_texts(query, *history, only_relevant=True) == expected


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("How do tides work?", []),
        ("Continue", []),
        ("继续", []),
        ("Where do I work?", ["I continue to work at the harbour, 继续"]),
        ("How does a harbour work?", ["I continue to work at the harbour, 继续"]),
    ],
)
def test_general_question_requires_multiple_shared_terms_in_long_history(query, expected):
    history = (
        [build_turn(f"note{number}") for number in range(200)],
        [build_turn("I continue to work at the harbour, 继续")],
    )
    assert rank_texts(query, *history, only_relevant=True) == expected


@pytest.mark.parametrize("filler_count", [0, 200])
@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("What's my name?", "My name is Ann"),
        ("What do I like?", "I like jazz"),
        ("Do I have any allergies?", "I'm allergic to peanuts"),
        ("Do you remember where I parked the blue rental car?", "I parked on level 3"),
        ("我叫什么名字？", "我叫小满"),
        ("我的猫咪几岁？", "我养了一只猫，两岁"),
        ("我家猫多重？", "我养了一只猫，两岁"),
        ("我女儿多大了？", "我女儿今年上小学"),
        ("Thanks, I like it", None),
        ("What should I do?", None),
        ("Where can I park a blue rental van?", None),
        ("熊猫吃竹子吗？", None),
        ("我的护照过期了", None),
    ],
)
def test_personal_question_recalls_matching_statement(query, expected, filler_count):
    texts = ["My name is Ann", "I like jazz", "I'm allergic to peanuts", "I parked on level 3"]
    texts += [
        "我叫小满",
        "我养了一只猫，两岁",
        "我女儿今年上小学",
        *(f"note{number}" for number in range(filler_count)),
    ]
    results = rank_texts(query, *([build_turn(text)] for text in texts), only_relevant=True)
    assert results == ([expected] if expected else [])


def test_similarity_threshold_is_relative_to_model_baseline():
    history = [build_turn("close", vector=[1, 0.1])], [build_turn("middling", vector=[1, 0.7])]
    assert len(rank_texts("supper", *history, vector=[1, 0], only_relevant=True)) == 2
    assert rank_texts("supper", *history, vector=[1, 0], baseline=0.8, only_relevant=True) == ["close"]
