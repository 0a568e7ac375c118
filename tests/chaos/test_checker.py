"""The checker on small handwritten histories, both valid and invalid."""

from dataclasses import replace

import pytest

from tests.chaos.checker import find_violations
from tests.chaos.history import (
    Append,
    Erasure,
    GeneratedReply,
    Memory,
    MemoryRead,
    Read,
    Regeneration,
    Search,
    StoredTurn,
    UserHistory,
)

APPEND_A = Append("a", "chat", 1, 2, (1,), statement="fact")
APPEND_B = Append("b", "chat", 3, 4, (2,))


def build_read(window, start_time=7, end_time=8, **fields):
    return Read("chat", start_time, end_time, tuple(window), **fields)


def find_violation_kinds(*reads, appends=(APPEND_A, APPEND_B), erasures=(), summary_every=5, **fields):
    history = UserHistory("ann", list(appends), list(erasures), list(reads), **fields)
    return {violation.kind for violation in find_violations(history, summary_every)}


@pytest.mark.parametrize("window", ["a", "ab"])
def test_read_concurrent_with_append_allows_either_order(window):
    assert find_violation_kinds(build_read(window, 3.5, 5)) == set()


@pytest.mark.parametrize("window", ["", "ab"])
def test_read_concurrent_with_erasure_allows_either_order(window):
    assert find_violation_kinds(build_read(window, 5.5, 8), erasures=[Erasure(5, 6)]) == set()


@pytest.mark.parametrize("window", ["", "b"])
def test_append_concurrent_with_erasure_allows_either_order(window):
    assert find_violation_kinds(build_read(window), erasures=[Erasure(2.5, 3.5)]) == set()


def test_missing_turn_is_stale_if_in_final_state_and_otherwise_lost():
    assert find_violation_kinds(build_read("a"), final_turn_lists={"chat": build_read("ab", 9, 10)}) == {"stale"}
    assert find_violation_kinds(final_turn_lists={"chat": build_read("a")}) == {"lost"}


def test_partial_window_may_omit_only_oldest_turns():
    assert find_violation_kinds(build_read("b", is_complete=False), build_read("b", summary={"a"})) == set()
    assert find_violation_kinds(build_read("a", is_complete=False)) == {"stale"}


def test_turn_outside_erasure_scope_is_still_required():
    erasures = [Erasure(5, 6, "other"), Erasure(5, 6, markers={"b"}), Erasure(5, 6, target="fact"), Erasure(0, 0.5)]
    assert find_violation_kinds(build_read("a"), erasures=erasures) == set()
    assert find_violation_kinds(build_read(""), erasures=erasures) == {"stale"}


def test_duplicate_turn_is_detected():
    assert find_violation_kinds(build_read("abb")) == {"doubled"}
    assert find_violation_kinds(appends=[Append("a", "chat", 1, 2, (1, 2))]) == {"doubled"}


def test_reordered_turns_are_detected():
    assert find_violation_kinds(build_read("ba")) == {"reordered"}
    assert find_violation_kinds(build_read("cb"), appends=[APPEND_B, Append("c", "chat", 5, 6, (1,))]) == {"reordered"}


def test_turn_from_another_user_or_conversation_is_detected():
    assert find_violation_kinds(build_read("abz")) == {"crossed"}
    assert find_violation_kinds(build_read("c"), appends=[Append("c", "other", 1, 2, (1,))]) == {"crossed"}


@pytest.mark.parametrize(("agent_conversation", "expected_kinds"), [("chat", {"crossed"}), ("other", set())])
def test_only_data_without_an_agent_may_reach_another_conversation(agent_conversation, expected_kinds):
    agents = {agent_conversation: "tutor"}
    assert find_violation_kinds(Read("other", 7, 8, (), facts={"a"}), agents=agents) == expected_kinds
    assert find_violation_kinds(memory_reads=[MemoryRead(7, 8, (), {"a"}, "other")], agents=agents) == expected_kinds


@pytest.mark.parametrize("section", ["window", "summary", "facts"])
def test_erased_turn_is_detected_in_every_section(section):
    erasures, sections = [Erasure(5, 6)], {"window": (), section: ("a",)}
    assert find_violation_kinds(build_read(**sections), erasures=erasures) == {f"erased in {section}"}
    assert find_violation_kinds(erasures=erasures, stored_markers={section: {"a"}}) == {f"erased in {section}"}


def test_search_must_not_return_erased_turns():
    erasures, final_search = [Erasure(5, 6, markers={"b"})], Search(9, 10, {"a"})
    assert find_violation_kinds(erasures=erasures, searches=[Search(5.5, 8, {"b"})], final_search=final_search) == set()
    assert find_violation_kinds(erasures=erasures, searches=[Search(7, 8, {"b"})]) == {"erased in search"}


def test_search_must_not_return_turns_of_another_user():
    assert find_violation_kinds(searches=[Search(7, 8, {"z"})]) == {"crossed"}


def test_final_search_must_return_every_live_turn():
    assert find_violation_kinds(final_search=Search(9, 10, {"a"})) == {"undone"}


def test_missing_fact_or_summary_is_detected():
    assert find_violation_kinds(final_contexts={"chat": build_read("ab", facts={"a"})}) == set()
    assert find_violation_kinds(final_contexts={"chat": build_read("ab")}) == {"undone"}
    assert find_violation_kinds(final_contexts={"chat": build_read("ab", facts={"a"})}, summary_every=2) == {"undone"}


def build_listing(*turns, start_time=20):
    return build_read([turn.marker for turn in turns], start_time, start_time + 1, turns=turns)


def build_chat(**fields):
    """Turn "b", whose client received the reply "old"."""
    fields = {"received_reply": "old", "generated_replies": (GeneratedReply("old", 3.2, 3.8),)} | fields
    return Append("b", "chat", 3, 4, **fields)


def build_regeneration(reply="new", start_time=8, **fields):
    """A regeneration of turn "b" that reads memory within 1 s, and ends after 5 s."""
    defaults = {
        "received_reply": reply,
        "generated_replies": (GeneratedReply(reply, start_time + 1, start_time + 4),),
        "fence_time": start_time + 1,
    }
    return Regeneration("b", "chat", start_time, start_time + 5, FIRST_LISTING, **defaults | fields)


def find_kinds_after_regeneration(*turns, has_turn_id=False, **fields):
    fields.setdefault("regenerations", [build_regeneration(has_turn_id=has_turn_id)])
    fields.setdefault("appends", [APPEND_A, build_chat(has_turn_id=has_turn_id)])
    return find_violation_kinds(FIRST_LISTING, build_listing(TURN_A, *turns), **fields)


TURN_A, TURN_B = StoredTurn(1, "a", None), StoredTurn(2, "b", "old")
REGENERATED_TURN_B = StoredTurn(2, "b", "new", ("old",))
FIRST_LISTING = build_listing(TURN_A, TURN_B, start_time=6)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"has_key": False, "attempt_count": 2}, set()),
        ({"has_key": False}, {"doubled"}),
        ({"attempt_count": 2}, {"doubled"}),
        ({"has_key": False, "has_turn_id": True, "attempt_count": 2}, {"doubled"}),
    ],
)
def test_only_retry_without_key_or_turn_id_may_duplicate_turn(fields, expected):
    assert find_violation_kinds(build_read("abb"), appends=[APPEND_A, build_chat(**fields)]) == expected


@pytest.mark.parametrize("window", ["a", "ab"])
def test_stopped_turn_is_optional(window):
    appends = [APPEND_A, build_chat(outcome="stopped", received_reply=None)]
    assert find_violation_kinds(build_read(window), appends=appends) == set()


@pytest.mark.parametrize(("fence_time", "expected"), [(3.1, {"erased in window"}), (3.95, set())])
def test_erasure_covers_pending_turn_unless_retry_read_later(fence_time, expected):
    appends = [build_chat(fence_time=fence_time)]
    assert find_violation_kinds(build_read("b"), appends=appends, erasures=[Erasure(3.5, 3.9)]) == expected


def test_received_reply_must_be_stored_and_complete():
    appends = [APPEND_A, build_chat()]
    assert find_violation_kinds(FIRST_LISTING, appends=appends) == set()
    for turn in (TURN_B._replace(reply="other"), TURN_B._replace(is_interrupted=True)):
        assert find_violation_kinds(build_listing(TURN_A, turn), appends=appends) == {"reply not stored"}


@pytest.mark.parametrize(("has_key", "expected"), [(True, {"reply not stored"}), (False, set())])
def test_delayed_attempt_may_replace_reply_only_without_key(has_key, expected):
    replies = GeneratedReply("old", 3.2, 3.8), GeneratedReply("late", 5, 5)
    appends = [build_chat(has_key=has_key, has_turn_id=True, attempt_count=2, generated_replies=replies)]
    assert find_violation_kinds(build_listing(StoredTurn(1, "b", "late")), appends=appends) == expected


def test_reply_must_not_be_acknowledged_after_erasure_of_its_turn():
    appends = [build_chat(fence_time=3.2)]
    assert find_violation_kinds(appends=appends, erasures=[Erasure(3.3, 3.5)]) == {"reply not stored"}


def test_inferred_regeneration_must_keep_previous_reply():
    turn = REGENERATED_TURN_B._replace(previous_replies=())
    assert find_kinds_after_regeneration(REGENERATED_TURN_B) == set()
    assert find_kinds_after_regeneration(turn) == {"reply discarded"}
    assert find_kinds_after_regeneration(turn, has_turn_id=True) == set()


def test_overtaken_regeneration_must_not_replace_later_one():
    regenerations = [build_regeneration("first", 8, has_turn_id=True), build_regeneration("new", 10, has_turn_id=True)]
    fields = {"regenerations": regenerations, "has_turn_id": True}
    assert find_kinds_after_regeneration(StoredTurn(2, "b", "new"), **fields) == set()
    assert find_kinds_after_regeneration(StoredTurn(2, "b", "first"), **fields) == {"reply not stored"}


def test_regeneration_must_not_move_or_double_turn():
    assert find_kinds_after_regeneration(REGENERATED_TURN_B._replace(seq=3)) == {"moved by regeneration"}
    assert find_kinds_after_regeneration(TURN_B, StoredTurn(3, "b", "new")) == {"moved by regeneration", "doubled"}


def test_inferred_regeneration_after_concurrent_append_may_be_new_turn():
    appends = [APPEND_A, build_chat(), Append("c", "chat", 7.5, 8.5, (3,))]
    turns = TURN_B, StoredTurn(3, "c", None), StoredTurn(4, "b", "new")
    assert find_kinds_after_regeneration(*turns, appends=appends) == set()


@pytest.mark.parametrize("has_turn_id", [False, True])
def test_regeneration_of_newest_turn_must_not_leave_receipt(has_turn_id):
    kinds = find_kinds_after_regeneration(REGENERATED_TURN_B, has_turn_id=has_turn_id, replacement_receipt_count=1)
    assert kinds == {"receipt of regeneration"}


@pytest.mark.parametrize(("start_time", "expected"), [(7.5, set()), (10, {"stale", "receipt of regeneration"})])
def test_reused_turn_id_may_erase_only_turns_that_it_saw(start_time, expected):
    fields = {
        "appends": [APPEND_A, build_chat(has_turn_id=True), Append("c", "chat", start_time, start_time + 1, (3,))],
        "regenerations": [build_regeneration(has_turn_id=True, has_key=False)],
    }
    assert find_kinds_after_regeneration(REGENERATED_TURN_B, replacement_receipt_count=1, **fields) == expected


@pytest.mark.parametrize(("erasure_end_time", "expected"), [(3.5, {"restored by reply"}), (3.9, set())])
def test_reply_must_not_quote_turn_that_was_erased_before_it_was_sent(erasure_end_time, expected):
    appends = [APPEND_A, build_chat(generated_replies=(GeneratedReply("old", 3.2, 3.8, quoted_marker="a"),))]
    erasures = [Erasure(3.3, erasure_end_time, markers={"a"})]
    assert find_violation_kinds(appends=appends, erasures=erasures) == expected


@pytest.mark.parametrize(("erasure_start_time", "expected"), [(10, {"restored by regeneration"}), (8.5, set())])
def test_regeneration_that_read_before_erasure_must_not_restore_turn(erasure_start_time, expected):
    fields = {
        "regenerations": [build_regeneration(has_turn_id=True, received_reply=None)],
        "erasures": [Erasure(erasure_start_time, 11, markers={"b"})],
    }
    assert find_kinds_after_regeneration(StoredTurn(3, "b", "new"), has_turn_id=True, **fields) == expected


def test_import_must_not_restore_erased_turn():
    fields = {
        "appends": [Append("a", "chat", 1, 6, (1,), interface="import", fence_time=1)],
        "erasures": [Erasure(2, 3)],
    }
    assert find_violation_kinds(build_read(""), **fields) == set()
    assert find_violation_kinds(build_read("a"), **fields) == {"restored by import"}


def test_conflict_requires_concurrent_request():
    appends = [build_chat(outcome="conflict", received_reply=None)]
    assert find_violation_kinds(appends=appends, erasures=[Erasure(3.3, 3.5)]) == set()
    assert find_violation_kinds(appends=appends, erasures=[Erasure(1, 2)]) == {"error"}


MEMORY_A, MEMORY_B = Memory("a", ("b",)), Memory("b", ("a",))
MEMORY_APPENDS = replace(APPEND_A, statement="memory"), replace(APPEND_B, statement="memory")
ERASURE_OF_A = Erasure(5, 6, markers={"a"})
DELETION_OF_A = replace(ERASURE_OF_A, target="memory")


def find_memory_violation_kinds(*memory_reads, appends=MEMORY_APPENDS, **fields):
    return find_violation_kinds(appends=appends, memory_reads=memory_reads, **fields)


@pytest.mark.parametrize(
    ("erasure", "memory", "expected"),
    [
        (ERASURE_OF_A, MEMORY_A, {"erased in memories"}),
        (ERASURE_OF_A, MEMORY_B, {"erased in memories"}),
        (ERASURE_OF_A, Memory("b"), set()),
        (DELETION_OF_A, MEMORY_A, {"deleted in memories"}),
        (DELETION_OF_A, MEMORY_B, {"deleted in memories"}),
        (DELETION_OF_A, Memory("b"), set()),
        (replace(DELETION_OF_A, is_certain=False), MEMORY_A, set()),
        (Erasure(5, 6, target="fact"), MEMORY_A, set()),
    ],
)
def test_memory_is_checked_in_reads_and_in_storage(erasure, memory, expected):
    assert find_memory_violation_kinds(MemoryRead(7, 8, (memory,)), erasures=[erasure]) == expected
    assert find_memory_violation_kinds(stored_memories=[memory], erasures=[erasure]) == expected


@pytest.mark.parametrize("erasure", [ERASURE_OF_A, DELETION_OF_A])
def test_memory_read_concurrent_with_erasure_allows_either_order(erasure):
    assert find_memory_violation_kinds(MemoryRead(5.5, 8, (MEMORY_A,), {"a"}, "other"), erasures=[erasure]) == set()


def test_memory_must_not_repeat_a_deleted_fact():
    arguments = {"appends": [APPEND_A, MEMORY_APPENDS[1]], "erasures": [Erasure(5, 6, target="fact")]}
    assert find_memory_violation_kinds(MemoryRead(7, 8, (MEMORY_B,)), **arguments) == {"deleted in memories"}


@pytest.mark.parametrize(("memories", "expected"), [((Memory("b"),), set()), ((), {"memory missing"})])
def test_listed_memory_must_stay_listed_after_erasure_of_its_sibling(memories, expected):
    listings = MemoryRead(4.1, 4.2, (MEMORY_A, MEMORY_B)), MemoryRead(7, 8, memories)
    assert find_memory_violation_kinds(*listings, erasures=[ERASURE_OF_A]) == expected


def test_deleting_memory_of_duplicated_turn_may_leave_another_copy():
    appends = [replace(MEMORY_APPENDS[0], has_key=False, attempt_count=2), APPEND_B]
    assert find_memory_violation_kinds(stored_memories=[MEMORY_A], appends=appends, erasures=[DELETION_OF_A]) == set()


def test_deleting_memory_does_not_erase_its_turn():
    assert find_violation_kinds(build_read("b"), appends=MEMORY_APPENDS, erasures=[DELETION_OF_A]) == {"stale"}


@pytest.mark.parametrize(
    ("erasure", "conversation", "expected"),
    [
        (ERASURE_OF_A, "chat", {"erased in recall"}),
        (DELETION_OF_A, "chat", set()),
        (DELETION_OF_A, "other", {"deleted in recall"}),
    ],
)
def test_turn_of_deleted_memory_may_be_recalled_only_in_its_conversation(erasure, conversation, expected):
    assert find_memory_violation_kinds(MemoryRead(7, 8, (), {"a"}, conversation), erasures=[erasure]) == expected


@pytest.mark.parametrize("read", [MemoryRead(7, 8, (Memory("a", ("z",)),)), MemoryRead(7, 8, (), {"z"}, "chat")])
def test_memory_or_recalled_turn_of_another_user_is_detected(read):
    assert find_memory_violation_kinds(read) == {"crossed"}


@pytest.mark.parametrize("erasure", [ERASURE_OF_A, DELETION_OF_A, replace(DELETION_OF_A, is_certain=False)])
def test_memory_must_survive_erasure_of_its_sibling(erasure):
    assert find_memory_violation_kinds(final_memories=MemoryRead(9, 10, (Memory("b"),)), erasures=[erasure]) == set()
    assert find_memory_violation_kinds(final_memories=MemoryRead(9, 10), erasures=[erasure]) == {"memory missing"}
