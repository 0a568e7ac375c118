from datetime import date

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnkeep_core.search.query import parse_query


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.sampled_from([*"0139年月日十二三 -/٣²ß(", "may ", "in ", "2024"]) | st.characters(codec="utf-8")))
def test_arbitrary_text_is_parsed(fragments):
    query = parse_query("".join(fragments), date(2025, 1, 1))
    if query.period:
        assert 0 <= query.period.compute_proximity(np.array([19_800]))[0] <= 1
    assert query.speakers == []


def parse_text(text):
    return parse_query(text, date(2025, 1, 1))


@pytest.mark.parametrize("text", ["hi", "Hope you're doing well!", "Have a nice weekend", "好的，明白了", "謝謝，晚安"])
def test_small_talk_triggers_no_recall(text):
    assert not parse_text(text).can_trigger_recall


@pytest.mark.parametrize(
    "text", ["Where did we meet?", "What do I do at the weekend?", "A weekend in Rome", "周末去爬山"]
)
def test_small_talk_words_are_topics_in_other_messages(text):
    assert parse_text(text).can_trigger_recall


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Where were we?", True),
        ("Let's pick up where we left off", True),
        ("What did we talk about last time?", True),
        ("Recap our last conversation", True),
        ("我们上次说到哪儿了", True),
        ("昨天聊了什么", True),
        ("Where was I born?", False),
        ("Continue", False),
        ("继续", False),
    ],
)
def test_recap_request_is_recognized(text, expected):
    assert parse_text(text).asks_for_recap == expected


def test_repeated_and_specific_terms_have_higher_weights():
    generic_weight, single_weight, repeated_weight = parse_text("help violin cello cello").terms.values()
    assert generic_weight < single_weight < repeated_weight
