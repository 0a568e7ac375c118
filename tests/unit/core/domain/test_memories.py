from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.sample_turns import build_turn
from turnkeep_core.domain.memories import compute_memories, group_statements
from turnkeep_core.domain.messages import extract_text
from turnkeep_core.domain.spans import DELETION_MARKER, build_turn_span, find_quote_spans, remove_spans
from turnkeep_core.domain.statements import Statement
from turnkeep_core.domain.tenant_settings import DEFAULT_PROFILE_KEYS
from turnkeep_core.domain.user_memory import build_user_memory

START_TIME = datetime(2024, 1, 1, tzinfo=UTC)


def build_statement(day, text, key=None, **fields):
    source = {"conversation": "chat", "conversation_id": b"chat", "seq": day, "quote_spans": [build_turn_span(day)]}
    return Statement(key, text, False, False, START_TIME + timedelta(day), **source, **fields)


def list_current_texts(statements):
    return [memory.text for memory in compute_memories(statements, DEFAULT_PROFILE_KEYS)]


def test_repeating_a_superseded_memory_makes_it_current_again():
    first = build_statement(1, "Drinks coffee")
    second = build_statement(2, "Gave up coffee", conflict_ids=(first.id,))
    assert list_current_texts([first, second]) == ["Gave up coffee"]
    assert list_current_texts([first, second, build_statement(3, "drinks  coffee")]) == ["Drinks coffee"]


def test_pinned_memory_is_never_superseded():
    first = build_statement(1, "Is vegetarian", is_pinned=True)
    assert list_current_texts([first, build_statement(2, "Ate a steak", conflict_ids=(first.id,))]) == [
        "Ate a steak",
        "Is vegetarian",
    ]


def test_pinned_fact_hides_a_later_value_of_its_key():
    statements = [build_statement(1, "Oslo", key="city", is_pinned=True), build_statement(2, "Porto", key="city")]
    assert list_current_texts(statements) == ["Oslo"]


def test_pinned_fact_is_never_retracted():
    statements = [
        build_statement(1, "coffee", key="likes", is_pinned=True),
        build_statement(2, "tea", key="likes"),
        replace(build_statement(3, "coffee", key="likes"), retracts=True),
    ]
    assert list_current_texts(statements) == ["tea", "coffee"]


def test_memory_is_outdated_with_the_fact_that_it_repeats():
    statements = [
        build_statement(1, "Oslo", key="city"),
        build_statement(1, "Lives in Oslo with her wife"),
        build_statement(1, "Got married in Oslo", kind="event"),
        build_statement(2, "Porto", key="city"),
    ]
    assert list_current_texts(statements) == ["Porto", "Got married in Oslo"]


def test_same_text_with_another_date_is_another_memory():
    statements = [build_statement(day, "Has an exam tomorrow", event_date=f"2024-01-0{day + 2}") for day in (1, 5)]
    assert len(list_current_texts(statements)) == 2


@given(st.data())
def test_memories_do_not_depend_on_arrival_order_and_use_every_statement_once(data):
    statements = []
    for day in range(1, data.draw(st.integers(2, 9))):
        linked_ids = st.lists(st.sampled_from([statement.id for statement in statements] or [None]), max_size=2)
        links = {name: tuple(data.draw(linked_ids)) for name in ("duplicate_ids", "conflict_ids")}
        statements.append(build_statement(day, f"text {day}", **links))
    groups = group_statements(statements, DEFAULT_PROFILE_KEYS)
    assert group_statements(data.draw(st.permutations(statements)), DEFAULT_PROFILE_KEYS) == groups
    seqs = [source.seq for group in groups for source in group.to_memory().sources]
    assert sorted(seqs) == list(range(1, len(statements) + 1))
    assert max(groups, key=lambda group: group.stated_at).is_current


def test_old_allergy_and_every_kind_precede_a_flood_of_one_kind():
    statements = [build_statement(1, "Is allergic to peanuts"), build_statement(2, "Flies to Tokyo", kind="plan")]
    statements += [build_statement(day, f"Owns the rare stamp number {day}") for day in range(3, 500)]
    user_memory = build_user_memory(statements, DEFAULT_PROFILE_KEYS, is_enabled=True)
    assert {"Is allergic to peanuts", "Flies to Tokyo"} <= {memory.text for memory in user_memory.memories[:5]}
    assert user_memory.has_more_memories


@given(st.lists(st.sampled_from(["I row.", "我有一只猫。", "I have asthma."]), min_size=1, max_size=30))
def test_removing_a_quote_removes_every_occurrence(sentences):
    turn = build_turn(" ".join(sentences), seq=7)
    text = extract_text(remove_spans(turn, find_quote_spans(turn, sentences[0])).messages[0].to_dict())
    assert sentences[0] not in text
    assert text in (" ".join(sentences).replace(sentences[0], DELETION_MARKER), DELETION_MARKER)
