from uuid import uuid4

import pytest

from tests.support.sample_turns import CREATED_AT, build_turn
from turnkeep_core.derivation.repeats import RepeatFinder, find_siblings
from turnkeep_core.domain.proposals import LinkCandidate
from turnkeep_core.domain.spans import get_span_text
from turnkeep_core.domain.statements import Statement
from turnkeep_core.domain.tenant_settings import DEFAULT_PROFILE_KEYS


def build_statement(value, key=None, quote=None):
    return Statement(key, value, False, False, CREATED_AT, "chat", 1, quote or value, quote_spans=[range(1, 9)])


def find_repeated_texts(message, deleted=(), requests=()):
    turn = build_turn(message, seq=1)
    return [
        get_span_text(turn, span) for span in RepeatFinder(deleted, requests, DEFAULT_PROFILE_KEYS).find_spans(turn)
    ]


@pytest.mark.parametrize(
    ("deleted_text", "message", "expected_text"),
    [
        ("Is allergic to peanuts", "I have a peanut allergy.", None),
        (
            "Is allergic to peanuts",
            "I'm severely allergic to peanuts and I have a dog",
            "I'm severely allergic to peanuts",
        ),
        ("I take warfarin every day", "I take warfarin daily", None),
        ("I fly to Tokyo next month", "I fly to Tokyo", None),
        ("My bank is Zorbank", "Hello. Zorbank is my bank. What is an IBAN?", "Zorbank is my bank."),
        ("我对花生过敏", "其实我对花生严重过敏，推荐个菜吧", "其实我对花生严重过敏"),
    ],
)
def test_repeat_is_found(deleted_text, message, expected_text):
    assert find_repeated_texts(message, [build_statement(deleted_text)]) == [expected_text or message]


@pytest.mark.parametrize(
    ("deleted_text", "message"),
    [
        ("I take warfarin every day", "I take aspirin every day"),
        ("I am allergic to peanuts", "My sister is allergic to peanuts"),
        ("I am allergic to peanuts", "Can dogs be allergic to peanuts?"),
        ("My daughter Mia is allergic to peanuts", "My daughter Mia turns five in June"),
        ("I have a dog", "The dog next door barks"),
        ("My room is 120", "My room is 1204"),
        ("我对花生过敏", "我对海鲜过敏"),
    ],
)
def test_different_statement_is_no_repeat(deleted_text, message):
    assert find_repeated_texts(message, [build_statement(deleted_text)]) == []


def test_fact_is_repeated_only_by_a_statement_of_its_key():
    deleted = [build_statement("Oslo", "city", quote="I moved to Oslo")]
    assert find_repeated_texts("I live in Oslo. Oslo has trams.", deleted) == ["I live in Oslo."]


def test_request_to_forget_covers_the_statement_that_it_names():
    requests = [LinkCandidate(uuid4(), "Forget my address", None, CREATED_AT, is_forget_request=True)]
    assert find_repeated_texts("I live in Oslo. I have a dog.", requests=requests) == ["I live in Oslo."]


@pytest.mark.parametrize(
    ("target", "other", "is_sibling"),
    [
        (("Is allergic to peanuts", None), ("I have a peanut allergy and a dog", None), True),
        (("Is allergic to peanuts", None), ("peanut allergy", "notes"), True),
        (("peanut", "dislikes"), ("peanut allergy", "notes"), True),
        (("Is allergic to peanuts", None), ("Has a dog", None), False),
        (("peanut", "dislikes"), ("peanut butter", "dislikes"), False),
    ],
)
def test_sibling_has_every_word_of_the_target(target, other, is_sibling):
    target, other = (build_statement(*item, quote="I have a peanut allergy and a dog") for item in (target, other))
    assert bool(find_siblings([target], [other])) == is_sibling
