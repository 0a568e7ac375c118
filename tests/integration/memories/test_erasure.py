"""A deleted memory never returns, and an erased turn leaves no text in another memory."""

import re
import secrets

import pytest

from tests.integration.memories.helpers import (
    ALLERGY,
    DOG,
    MEMORIES_PATH,
    OTHER_PATH,
    build_prompt_text,
    get_memory_path,
    rebuild_memories,
    state_memories,
)
from tests.support.api import CONVERSATION_PATH, USER_PATH
from tests.support.provider import build_memories_reply
from tests.support.stored_rows import reset_extraction
from tests.support.traces import find_stores_containing


async def test_one_of_several_values_from_one_sentence_is_deleted(stack, api, script):
    sentence = "I like jazz, poker and hiking"
    script.facts = [("likes", value, sentence) for value in ("jazz", "poker", "hiking")]
    await state_memories(api, sentence)
    receipt = await api.erase_and_wait(await get_memory_path(api, "poker"))
    assert receipt["removed"]["facts"] == 1
    await rebuild_memories(stack, api)
    assert await api.list_facts(history=True) == [("likes", "jazz"), ("likes", "hiking")]


async def test_deleted_memory_is_hidden_at_once_and_never_extracted_again(stack, api, script, provider):
    await state_memories(api, f"{ALLERGY} {DOG}")
    await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": "gold"})
    assert DOG in await build_prompt_text(api)
    assert (await api.delete(await get_memory_path(api, DOG))).status_code == 202
    assert "Biscuit" not in await build_prompt_text(api, "What is my dog named?")
    provider.extraction.calls.clear()
    await rebuild_memories(stack, api)
    assert not any("Biscuit" in call.text for call in provider.extraction.calls)
    assert await api.list_memory_texts(history=True) == [ALLERGY, "gold"]
    assert len(await api.list_turns()) == 1

    await state_memories(api, DOG)
    assert DOG in await api.list_memory_texts()


async def test_deleting_a_fact_deletes_the_memory_that_repeats_it(api, script):
    sentence = "I moved to Lima for a job at the harbour."
    script.facts = [("city", "Lima", sentence)]
    await state_memories(api, f"{sentence} {DOG}")
    await api.erase_and_wait(f"{USER_PATH}/facts/city")
    assert await api.list_memory_texts() == [DOG]
    assert "Lima" not in await build_prompt_text(api, "Which city did I move to for a job?")


async def test_deleted_fact_stays_deleted_after_its_key_is_renamed(stack, api, script):
    script.facts = [("city", "Lima", "I live in Lima"), ("home", "Lima", "I live in Lima")]
    await state_memories(api, "I live in Lima")
    await api.erase_and_wait(f"{USER_PATH}/facts/city")
    await api.update_settings(profile_keys={"home": {"description": "where the user lives"}})
    await rebuild_memories(stack, api)
    assert await api.list_memories(history=True) == []


async def test_deleting_with_sources_erases_the_turns(stack, api, script):
    canary = f"quince{secrets.token_hex(4)}"
    text = f"My boat is called {canary}."
    await state_memories(api, text, ALLERGY)
    await state_memories(api, text, path=OTHER_PATH)
    await api.erase_and_wait(f"{await get_memory_path(api, text)}?sources=true")
    assert await find_stores_containing(stack, canary) == set()
    await api.flush_user()
    assert await api.list_memory_texts() == [ALLERGY]


async def test_deleting_all_memories_keeps_the_conversations(stack, api, script):
    await state_memories(api, ALLERGY)
    await api.append_exchange("My cousin keeps bees on Gozo.")
    await api.request_json("POST", MEMORIES_PATH, {"text": DOG})
    await api.erase_and_wait(MEMORIES_PATH)
    await rebuild_memories(stack, api)
    assert await api.list_memories(history=True) == []
    assert await build_prompt_text(api, "What am I allergic to, and where does my cousin keep bees?") == ""
    assert len(await api.list_turns()) == 2


@pytest.mark.parametrize("erased_seq", [1, 3, 5, 6, 12])
async def test_canary_that_the_model_copies_everywhere_is_erased_with_its_turn(stack, api, provider, erased_seq):
    def find_canaries(call):
        return " ".join(sorted(set(re.findall(r"canary\w+", call.text))))

    def build_extraction_reply(call):
        sentences = re.findall(r"<user[^>]*>(.*?)</user>", call.messages[-1]["content"])
        return build_memories_reply(*((text.replace(" it ", f" {find_canaries(call)} "), text) for text in sentences))

    provider.extraction.responder = build_extraction_reply
    provider.summary.responder = lambda call: f"The user mentioned {find_canaries(call)}."
    canaries = [f"canary{secrets.token_hex(4)}" for _ in range(12)]
    for index, canary in enumerate(canaries):
        text = f"I keep it down in the northern harbour with a large old wooden sailing boat named {canary}."
        await api.append_exchange(text, f"Is {canary} fast?")
        if index % 5 == 4:
            await api.flush_user()
    await api.flush_user()
    erased_canary = canaries.pop(erased_seq - 1)
    assert sum(erased_canary in text for text in await api.list_memory_texts()) > 1
    await build_prompt_text(api)  # fills the cache

    receipt = await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/{erased_seq}")
    assert erased_canary not in await build_prompt_text(api, "What is my boat named?")
    await api.wait_for_receipt(receipt)
    assert await find_stores_containing(stack, erased_canary) == set()
    await api.flush_user()
    assert await find_stores_containing(stack, erased_canary) == set()
    cited_seqs = {source["seq"] for memory in await api.list_memories() for source in memory["sources"]}
    assert cited_seqs == set(range(1, 13)) - {erased_seq}


async def test_memory_that_is_deleted_during_a_rebuild_does_not_return(stack, api, script, provider):
    await state_memories(api, DOG)
    gate = provider.extraction.hold_calls()
    await reset_extraction(stack.database, api.tenant)
    await gate.wait_for_calls()
    await api.erase_and_wait(await get_memory_path(api, DOG))
    gate.release()
    await api.flush_user()
    assert await api.list_memories(history=True) == []
