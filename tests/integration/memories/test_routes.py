"""Listing, adding, editing and pinning memories, and disabling memory for a user."""

import uuid

import pytest

from tests.integration.memories.helpers import (
    ALLERGY,
    DOG,
    MEMORIES_PATH,
    NEW_PATH,
    build_prompt_text,
    get_memory_path,
    rebuild_memories,
    state_memories,
)
from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path
from tests.support.provider import build_memories_reply
from tests.support.time_travel import advance_time
from tests.support.waiting import wait_until
from turnkeep import limits


async def test_memory_is_listed_with_its_source_and_reaches_a_new_conversation(api, provider):
    quote = "I fly to Tokyo next month"
    provider.extraction.responder = lambda call: build_memories_reply(("Flies to Tokyo next month", quote, "plan"))
    await state_memories(api, f"Guess what: {quote}!", created_at="2026-03-05T09:00:00Z")
    (memory,) = await api.list_memories()
    assert memory == {
        "id": memory["id"],
        "text": "Flies to Tokyo next month",
        "kind": "plan",
        "key": None,
        "date": "2026-04",
        "pinned": False,
        "current": True,
        "stated_at": "2026-03-05T09:00:00Z",
        "sources": [{"conversation": "chat", "seq": 1, "quote": quote}],
        "agent": None,
    }
    assert (await api.get_context(NEW_PATH))["memories"] == [memory]
    assert (await api.get_context(NEW_PATH, scope="conversation"))["memories"] == []
    assert await api.list_memories(build_path("bob")) == []


async def test_facts_are_listed_as_memories_with_the_same_id(api, script):
    script.facts = [("city", "Lima", "I live in Lima")]
    await state_memories(api, "I live in Lima")
    core_fact = await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": "gold"})
    facts = await api.list_all(f"{USER_PATH}/facts")
    assert facts[0] == core_fact
    assert [(memory["id"], memory["key"], memory["text"]) for memory in await api.list_memories()] == [
        (fact["id"], fact["key"], fact["value"]) for fact in facts
    ]


async def test_listing_is_newest_first_paginated_and_filtered(api):
    for index in range(5):
        await api.request_json("POST", MEMORIES_PATH, {"text": f"Note {index}", "kind": ["fact", "plan"][index % 2]})
    assert [memory["text"] for memory in await api.list_memories(limit=2)] == [
        f"Note {4 - index}" for index in range(5)
    ]
    assert await api.list_memory_texts(kind="plan") == ["Note 1", "Note 3"]


@pytest.mark.parametrize("body", [{}, {"text": " "}, {"text": "x" * 501}, {"text": "x", "kind": "forget"}, {"text": 1}])
async def test_invalid_memory_is_rejected(api, body):
    assert (await api.post(MEMORIES_PATH, json=body)).status_code == 400
    assert await api.list_memories() == []


async def test_memory_beyond_the_limit_of_pins_is_rejected(stack, api):
    await api.request_json("POST", MEMORIES_PATH, {"text": "First"})
    await stack.database.execute(
        """
        INSERT INTO turnkeep.statements (user_id, tenant_id, arrived_at, stated_at, value, retracts, model, is_pinned)
        SELECT id, tenant_id, now(), now(), number::text::bytea, false, '', true
        FROM turnkeep.users, generate_series(3, $2) number WHERE tenant_id = $1
        """,
        api.tenant.id,
        limits.MAX_PINNED_MEMORIES,
    )
    await api.request_json("POST", MEMORIES_PATH, {"text": "Last"})
    response = await api.post(MEMORIES_PATH, json={"text": "One too many"})
    assert "1,000 pinned memories" in response.json()["error"]["message"]
    assert len(await api.list_memories(limit=1000)) == limits.MAX_PINNED_MEMORIES


@pytest.mark.parametrize("method", ["PATCH", "DELETE"])
async def test_memory_of_another_user_is_not_found(api, method):
    memory = await api.request_json("POST", f"{build_path('bob')}/memories", {"text": "Has a cat"})
    body = {"pinned": False} if method == "PATCH" else None
    for memory_id in (memory["id"], uuid.uuid4()):
        assert (await api.request(method, f"{MEMORIES_PATH}/{memory_id}", json=body)).status_code == 404


@pytest.mark.parametrize(
    "settings", [{}, {"standard_ttl_seconds": None, "max_age_seconds": 86_400}], ids=["TTL", "age"]
)
async def test_pinned_memories_outlive_expiry_but_not_erasure(stack, api, script, settings):
    await api.update_settings(**settings)
    await state_memories(api, f"{ALLERGY} {DOG}")
    await api.request_json("PATCH", await get_memory_path(api, ALLERGY), {"pinned": True})
    await api.request_json("POST", MEMORIES_PATH, {"text": "Is a beta tester"})
    await advance_time(stack.database, api.tenant, days=31)
    assert await api.list_memory_texts() == [ALLERGY, "Is a beta tester"]

    async def count_rows():
        query = "SELECT count(*), count(quote) FROM turnkeep.statements WHERE tenant_id = $1"
        return tuple(await stack.database.fetchrow(query, api.tenant.id))

    async def is_swept():
        return await count_rows() == (2, 0)

    await wait_until(is_swept)
    assert ALLERGY in await build_prompt_text(api)
    assert (await api.erase_and_wait(USER_PATH))["removed"]["memories"] == 2


async def test_edited_memory_is_pinned_and_survives_a_rebuild(stack, api, script):
    await state_memories(api, ALLERGY, DOG)
    memory = await api.request_json("PATCH", await get_memory_path(api, ALLERGY), {"text": "Is allergic to cashews"})
    assert memory["pinned"]
    await rebuild_memories(stack, api)
    await api.erase_and_wait(f"{CONVERSATION_PATH}/turns/2")
    await api.flush_user()
    assert await api.list_memories() == [memory]
    assert "peanuts" not in await build_prompt_text(api, "What am I allergic to?")
    await api.erase_and_wait(f"{CONVERSATION_PATH}/turns/1")
    assert await api.list_memories() == []


async def test_edit_with_the_unchanged_text_only_pins_the_memory(api, script):
    text = "I fly to Tokyo next month."
    await state_memories(api, text)
    (memory,) = await api.list_memories()
    assert memory["date"]
    assert await api.request_json("PATCH", await get_memory_path(api, text), {"text": text}) == memory | {
        "pinned": True
    }


async def test_rebuild_keeps_ids_and_pins(stack, api, script):
    await state_memories(api, ALLERGY, DOG)
    await api.request_json("PATCH", await get_memory_path(api, DOG), {"pinned": True})
    expected_memories = await api.list_memories()
    await rebuild_memories(stack, api)
    assert await api.list_memories() == expected_memories


async def test_nothing_crosses_conversations_while_memory_is_disabled(stack, api, script, provider):
    await state_memories(api, ALLERGY)
    user = await api.request_json("PATCH", USER_PATH, {"memory_enabled": False})
    assert user == {"id": "ann", "memory_enabled": False}
    await state_memories(api, DOG)
    assert await build_prompt_text(api, "What am I allergic to, and what is my dog named?") == ""

    await api.request_json("PATCH", USER_PATH, {"memory_enabled": True})
    await rebuild_memories(stack, api)
    assert await api.list_memory_texts() == [ALLERGY]
    assert not any("Biscuit" in call.text for call in provider.extraction.calls)
    assert "Biscuit" not in await build_prompt_text(api, "What is my dog named?")


async def test_disabled_memory_stays_disabled_after_the_user_is_erased(api):
    await api.request_json("PATCH", USER_PATH, {"memory_enabled": False})
    await api.erase_and_wait(USER_PATH)
    assert not (await api.request_json("GET", USER_PATH))["memory_enabled"]
    assert "memory_disabled" in [finding["code"] for finding in await api.list_all(f"{USER_PATH}/diagnosis")]


async def test_diagnosis_warns_if_most_proposals_are_dropped(api, provider):
    invented_memories = [(f"Owns boat {index}", f"I own boat {index}") for index in range(12)]
    provider.extraction.responder = lambda call: build_memories_reply(*invented_memories)
    await state_memories(api, DOG)

    async def has_warning():
        return "proposals_dropped" in [finding["code"] for finding in await api.list_all(f"{USER_PATH}/diagnosis")]

    await wait_until(has_warning)
    assert await api.list_memories() == []
