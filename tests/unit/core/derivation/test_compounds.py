import pytest

from tests.support.sample_turns import CREATED_AT
from turnkeep_core.derivation.rule_based import extract_proposals
from turnkeep_core.derivation.transcript import TranscriptSegment
from turnkeep_core.domain.tenant_settings import DEFAULT_PROFILE_KEYS


def extract_texts(message):
    transcript = [TranscriptSegment(1, CREATED_AT, "user", message)]
    return [proposal.text for proposal, _ in extract_proposals(transcript, DEFAULT_PROFILE_KEYS)]


@pytest.mark.parametrize(
    ("message", "expected_texts"),
    [
        ("I'm vegetarian and I can't eat gluten", ["I'm vegetarian", "I can't eat gluten"]),
        ("I'm vegetarian and can't eat gluten", ["I'm vegetarian", "I can't eat gluten"]),
        ("I don't drink milk because I'm lactose intolerant", ["I don't drink milk", "I'm lactose intolerant"]),
        ("I take warfarin and aspirin daily.", ["I take warfarin daily", "I take aspirin daily"]),
        ("I take iron and zinc. Sorry, I mean calcium", ["I take iron", "I take zinc — Sorry, I mean calcium"]),
        ("我每天吃华法林，也吃二甲双胍", ["我每天吃华法林", "我也吃二甲双胍"]),
        ("我对花生和海鲜都过敏。", ["我对花生过敏", "我对海鲜过敏"]),
    ],
)
def test_each_claim_becomes_a_memory(message, expected_texts):
    assert extract_texts(message) == expected_texts


@pytest.mark.parametrize(
    "message",
    [
        "I don't drink and drive",
        "I have a dog and I walk him daily",
        "When I travel, I prefer trains",
        "I have a sister who is vegan and can't eat gluten",
        "我妈有糖尿病，每天打胰岛素",
        "我养了一只猫，不吃鱼",
        "我对画画和音乐感兴趣",
    ],
)
def test_dependent_clauses_stay_together(message):
    assert extract_texts(message) == [message]
