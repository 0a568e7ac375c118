"""Evicted and ambiguous read tokens, and contexts for a regenerated or replayed request."""

import asyncio
import base64
from contextvars import Context
from datetime import datetime, timedelta

import pytest

from tests.support.api import build_assistant_message, build_user_message, get_contents
from tests.support.provider import build_facts_reply
from turnkeep.client import pending_reads
from turnkeep.errors import BadRequest, Conflict


def build_exchange(question, reply):
    return [build_user_message(question), build_assistant_message(reply)]


async def test_add_with_an_evicted_token_is_rejected_only_after_an_erasure(async_client, monkeypatch):
    monkeypatch.setattr(pending_reads, "_MAX_BYTES", 0)
    for user in ("ann", "bob"):
        await async_client.context(user, "chat", "a")
    await async_client.delete_user("ann")
    with pytest.raises(Conflict, match="evicted"):
        await async_client.add("ann", "chat", build_exchange("a", "A"))
    assert await async_client.add("ann", "chat", build_exchange("b", "B")) == 1
    assert await async_client.add("bob", "chat", build_exchange("a", "A")) == 1


@pytest.fixture
def advance_clock(monkeypatch):
    """A function that advances the clock of the pending reads. The clock starts one day in the past."""

    class Clock:
        offset = timedelta(days=-1)

        @classmethod
        def now(cls, timezone):
            return datetime.now(timezone) + cls.offset

    def add_offset(**duration):
        Clock.offset += timedelta(**duration)

    monkeypatch.setattr(pending_reads, "datetime", Clock)
    return add_offset


async def read_in_subtask(client, input_text):
    """The caller's `add` cannot tell this read from those of other callers."""
    await asyncio.create_task(client.context("ann", "chat", input_text), context=Context())


@pytest.mark.parametrize("input_text", [None, "a"])
@pytest.mark.parametrize("messages", [build_exchange("a", "A"), [build_assistant_message("A")]])
async def test_every_reply_that_may_be_a_slow_one_is_rejected_after_an_erasure(
    async_client, advance_clock, input_text, messages
):
    await async_client.add("ann", "chat", build_exchange("secret", "Noted."))
    await read_in_subtask(async_client, input_text)
    await async_client.delete_turn("ann", "chat", 1)
    advance_clock(hours=1)
    for _ in range(2):
        await read_in_subtask(async_client, input_text)
        with pytest.raises(Conflict):
            await async_client.add("ann", "chat", messages)
    with pytest.raises(Conflict):
        await async_client.add("ann", "chat", messages)


async def test_slow_reply_to_a_stored_question_is_rejected_after_an_erasure(async_client):
    await read_in_subtask(async_client, "a")
    await async_client.add("ann", "chat", [build_user_message("a")])
    await async_client.delete_user("ann")
    await read_in_subtask(async_client, "b")
    with pytest.raises(Conflict):
        await async_client.add("ann", "chat", [build_assistant_message("A")])


async def test_reply_is_rejected_if_only_the_newer_of_its_possible_reads_is_erased(async_client):
    await read_in_subtask(async_client, "a")
    await async_client.add("ann", "chat", build_exchange("secret", "Noted."), read_token=None)
    await read_in_subtask(async_client, "a")
    await async_client.add("ann", "chat", build_exchange("a", "A"))
    await async_client.delete_turn("ann", "chat", 1)
    with pytest.raises(Conflict):
        await async_client.add("ann", "chat", build_exchange("a", "A"))


@pytest.mark.parametrize("input_text", [None, "a"])
async def test_abandoned_read_stops_rejecting_replies(async_client, advance_clock, input_text):
    await read_in_subtask(async_client, input_text)
    await async_client.delete_user("ann")
    await read_in_subtask(async_client, input_text)
    with pytest.raises(Conflict):
        await async_client.add("ann", "chat", build_exchange("a", "A"))
    advance_clock(minutes=11)
    await read_in_subtask(async_client, input_text)
    assert await async_client.add("ann", "chat", build_exchange("a", "A")) == 1


async def test_abandoned_regeneration_does_not_capture_a_later_reply(async_client):
    await async_client.add("ann", "chat", build_exchange("a", "A"), id="first")
    await asyncio.create_task(async_client.context("ann", "chat", "a", turn_id="first"), context=Context())
    await read_in_subtask(async_client, "a")
    assert await async_client.add("ann", "chat", build_exchange("a", "A2")) == 2


async def test_token_has_no_fact_key_or_conversation_id(async_client, provider):
    provider.extraction.responder = lambda call: build_facts_reply(("city", "Lisbon", "I live in Lisbon"))
    await async_client.add("ann", "divorce", build_exchange("I live in Lisbon.", "Lovely."))
    await async_client.flush("ann")
    context = await async_client.context("ann", "chat", "Where do I live?")
    assert [fact.key for fact in context.facts] == ["city"]
    assert b"city" not in base64.urlsafe_b64decode(context.read_token)
    assert b"divorce" not in base64.urlsafe_b64decode(context.read_token)


@pytest.mark.parametrize(
    ("options", "expected_turns"),
    [
        ({"id": "second"}, [("A", 0), ("B2", 0)]),
        ({}, [("A", 0), ("B2", 1), ("C", 0)]),
    ],
)
async def test_context_with_a_turn_id_regenerates_that_turn(async_client, options, expected_turns):
    for turn_id, question in (("first", "a"), ("second", "b"), ("third", "c")):
        await async_client.add("ann", "chat", build_exchange(question, question.upper()), id=turn_id)
    context = await async_client.context("ann", "chat", "b", turn_id="second")
    assert get_contents(context.messages) == ["a", "A", "b"]

    await async_client.add("ann", "chat", build_exchange("b", "B2"), **options)
    turns = [turn async for turn in async_client.turns("ann", "chat")]
    assert [(turn.messages[-1]["content"], len(turn.previous_replies)) for turn in turns] == expected_turns


async def test_input_that_predates_its_erasure_is_rejected(async_client):
    await async_client.add("ann", "chat", build_exchange("secret", "Noted."))
    await async_client.delete_turn("ann", "chat", 1)
    await async_client.context("ann", "chat", "secret", input_age_seconds=0)
    await async_client.context("ann", "chat", "unrelated", input_age_seconds=3600)
    with pytest.raises(Conflict):
        await async_client.context("ann", "chat", "secret", input_age_seconds=3600)


@pytest.mark.parametrize(("name", "value"), [("turn_id", ""), ("input_age_seconds", -1), ("input_age_seconds", 1e30)])
async def test_invalid_context_field_is_rejected(async_client, name, value):
    with pytest.raises(BadRequest) as exc_info:
        await async_client.context("ann", "chat", "a", **{name: value})
    assert exc_info.value.param == name
