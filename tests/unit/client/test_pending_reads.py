from contextvars import Context, copy_context

import pytest

from tests.support.api import build_assistant_message, build_tool_call_message, build_tool_result, build_user_message
from turnkeep.client import pending_reads
from turnkeep.client.pending_reads import ConversationKey, PendingReads

KEY = ConversationKey("ann", "chat")
QUESTION, REPLY = build_user_message("a"), build_assistant_message("A")


@pytest.fixture
def reads():
    return PendingReads()


def add_messages(reads, *messages, key=KEY, is_stored=True):
    """Return the token that an `add` of `messages` sends."""
    match = reads.find_read(key, messages)
    reads.record_write(key, messages, match, is_stored=is_stored)
    return match and match.read.token


def take_token(reads, text, key=KEY):
    return add_messages(reads, build_user_message(text), key=key)


@pytest.mark.parametrize("text", [None, "same"])
def test_concurrent_callers_get_their_own_tokens(reads, text):
    first_caller, second_caller = Context(), Context()
    first_caller.run(reads.record_read, KEY, "first", text)
    second_caller.run(reads.record_read, KEY, "second", text)
    assert second_caller.run(take_token, reads, "same") == "second"
    assert first_caller.run(take_token, reads, "same") == "first"
    assert take_token(reads, "same") is None


def test_reads_of_one_caller_are_matched_by_input(reads):
    reads.record_read(KEY, "first", "a")
    reads.record_read(KEY, "second", [{"role": "user", "content": "b"}])
    assert take_token(reads, "a") == "first"
    assert take_token(reads, "b") == "second"


@pytest.mark.parametrize("earlier_input", [None, "a"])
def test_read_supersedes_preview_and_earlier_attempt(reads, earlier_input):
    reads.record_read(KEY, "earlier", earlier_input)
    reads.record_read(KEY, "later", "a")
    assert take_token(reads, "a") == "later"
    assert take_token(reads, "a") is None


def test_unrelated_add_does_not_consume_the_token_of_a_pending_reply(reads):
    caller = Context()
    caller.run(reads.record_read, KEY, "token", None)
    assert take_token(reads, "unrelated") == "token"
    assert take_token(reads, "unrelated") is None
    assert caller.run(take_token, reads, "a") == "token"


def test_discard_keeps_the_reads_of_other_callers(reads):
    other_caller = Context()
    other_caller.run(reads.record_read, KEY, "other", "a")
    reads.record_read(KEY, "own", "b")
    reads.discard_reads(KEY)
    assert take_token(reads, "b") is None
    assert other_caller.run(take_token, reads, "a") == "other"


@pytest.mark.parametrize(
    ("input_text", "messages", "is_found"),
    [
        ("a", [QUESTION, REPLY], True),
        ("a", [REPLY], True),
        (None, [QUESTION, REPLY], True),
        ("b", [QUESTION, REPLY], False),
    ],
)
def test_evicted_read_is_found_by_its_exchange(reads, monkeypatch, input_text, messages, is_found):
    monkeypatch.setattr(pending_reads, "_MAX_BYTES", 1000)
    other_key = ConversationKey("bob", "chat")
    reads.record_read(KEY, "first", input_text)
    reads.record_read(other_key, "second", "a")
    assert reads.find_read(KEY, messages) is None
    assert bool(reads.find_evicted_read_time(KEY, messages)) is is_found
    assert reads.find_evicted_read_time(other_key, messages) is None


def test_tool_loop_keeps_the_token_of_its_first_read(reads):
    tool_loop = [QUESTION, build_tool_call_message("x"), build_tool_result("x")]
    reads.record_read(KEY, "first", [QUESTION])
    reads.record_read(KEY, "second", tool_loop)
    assert reads.find_read(KEY, [*tool_loop, REPLY]).read.token == "first"


@pytest.mark.parametrize("input_text", [None, "a"])
@pytest.mark.parametrize("has_owner", [True, False])
def test_every_add_of_an_exchange_sends_the_token(reads, input_text, has_owner):
    caller = copy_context()
    (caller if has_owner else Context()).run(reads.record_read, KEY, "token", input_text)
    for message in (QUESTION, build_tool_call_message("x"), build_tool_result("x"), REPLY):
        assert caller.run(add_messages, reads, message) == "token"


@pytest.mark.parametrize(
    ("first_messages", "second_messages", "expected_token"),
    [
        ([QUESTION, REPLY], [REPLY], "token"),
        ([QUESTION], [QUESTION, REPLY], "token"),
        ([QUESTION, REPLY], [QUESTION, REPLY], None),
        ([QUESTION], [build_user_message("b"), REPLY], None),
    ],
)
def test_second_add_sends_the_token_only_if_it_continues_the_exchange(
    reads, first_messages, second_messages, expected_token
):
    reads.record_read(KEY, "token", "a")
    add_messages(reads, *first_messages)
    assert add_messages(reads, *second_messages) == expected_token


@pytest.mark.parametrize("first_messages", [[QUESTION], [QUESTION, REPLY]])
def test_another_question_ends_the_exchange(reads, first_messages):
    reads.record_read(KEY, "token", "a")
    add_messages(reads, *first_messages)
    take_token(reads, "b")
    assert add_messages(reads, REPLY) is None


def test_rejected_reply_ends_the_exchange(reads):
    reads.record_read(KEY, "token", "a")
    add_messages(reads, QUESTION, is_stored=False)
    assert add_messages(reads, REPLY, is_stored=False) == "token"
    assert add_messages(reads, REPLY) is None


def test_tool_loop_in_a_thread_pool_leaves_no_pending_read(reads):
    tool_loop = [QUESTION, build_tool_call_message("x"), build_tool_result("x")]
    Context().run(reads.record_read, KEY, "first", [QUESTION])
    Context().run(reads.record_read, KEY, "second", tool_loop)
    assert add_messages(reads, *tool_loop, REPLY) == "first"
    assert add_messages(reads, QUESTION, REPLY) is None


def test_discard_keeps_a_read_from_a_thread_pool(reads):
    Context().run(reads.record_read, KEY, "token", "a")
    reads.discard_reads(KEY)
    assert take_token(reads, "a") == "token"
