"""Deletions and requests to forget that concern statements which await extraction."""

import pytest

from tests.integration.memories.helpers import (
    ALLERGY,
    BEES,
    DOG,
    OTHER_PATH,
    build_prompt_text,
    get_memory_path,
    rebuild_memories,
    state_memories,
)
from tests.support.api import CONVERSATION_PATH, USER_PATH
from tests.support.provider import build_memories_reply

BEES_PARAPHRASE = "A cousin of mine has beehives on Gozo."


@pytest.mark.parametrize(
    ("repeat", "path", "query"),
    [(BEES, OTHER_PATH, "?sources=true"), (BEES, CONVERSATION_PATH, ""), (BEES_PARAPHRASE, OTHER_PATH, "")],
)
async def test_earlier_repeat_does_not_restore_a_deleted_memory(api, script, provider, repeat, path, query):
    other_text = "My cousin teaches on Malta."
    await state_memories(api, BEES)
    await api.append_exchange(f"{repeat} {other_text}", path=path)
    provider.extraction.calls.clear()
    receipt = await api.erase_and_wait(await get_memory_path(api, BEES) + query)
    assert len(receipt["target"]["tombstones"]) == 2
    assert "Gozo" not in await build_prompt_text(api, "Who keeps bees on Gozo?")
    await api.flush_user()
    assert await api.list_memory_texts(history=True) == [other_text]
    assert not any("Gozo" in call.text for call in provider.extraction.calls + provider.links.calls)


async def test_earlier_repeat_does_not_restore_the_text_of_an_edited_memory(api, script):
    await state_memories(api, BEES)
    await api.append_exchange(BEES, path=OTHER_PATH)
    await api.request_json("PATCH", await get_memory_path(api, BEES), {"text": DOG})
    await api.flush_user()
    assert await api.list_memory_texts(history=True) == [DOG]


async def test_repeat_that_only_a_rebuild_extracts_does_not_restore_a_deleted_memory(stack, api, script, provider):
    responder, provider.extraction.responder = provider.extraction.responder, lambda call: build_memories_reply()
    await state_memories(api, BEES, path=OTHER_PATH)
    provider.extraction.responder = responder
    await state_memories(api, BEES)
    await api.erase_and_wait(f"{await get_memory_path(api, BEES)}?sources=true")
    await rebuild_memories(stack, api)
    assert await api.list_memory_texts(history=True) == []


async def test_request_to_forget_outlives_its_conversation(stack, api, script, provider):
    responder, provider.extraction.responder = provider.extraction.responder, lambda call: build_memories_reply()
    await state_memories(api, f"{DOG} {BEES}")
    await state_memories(api, "Forget my dog.", path=OTHER_PATH)
    await api.erase_and_wait(OTHER_PATH)
    provider.extraction.responder = responder
    await rebuild_memories(stack, api)
    assert await api.list_memory_texts(history=True) == [BEES]


@pytest.mark.parametrize("mode", ["temporary", "disabled"])
async def test_request_to_forget_applies_where_nothing_is_extracted(api, script, provider, mode):
    script.links = [("Forget my dog.", DOG, "forgets")]
    await state_memories(api, DOG, ALLERGY)
    provider.extraction.calls.clear()
    await api.request_json("PATCH", USER_PATH, {"memory_enabled": mode != "disabled"})
    tier = "temporary" if mode == "temporary" else None
    await state_memories(api, BEES, "Forget my dog.", path=OTHER_PATH, tier=tier)
    assert await api.list_memory_texts(history=True) == [ALLERGY]
    assert provider.extraction.calls == []


async def test_deleted_words_do_not_survive_in_a_memory_with_the_same_quote(api, provider):
    sentence = "I'm allergic to peanuts, and my cousin keeps bees"
    texts = ["Is allergic to peanuts", "Cousin keeps bees", sentence]
    provider.extraction.responder = lambda call: build_memories_reply(*((text, sentence) for text in texts))
    await state_memories(api, sentence)
    await api.erase_and_wait(await get_memory_path(api, texts[0]))
    assert await api.list_memory_texts(history=True) == [texts[1]]


async def test_later_repeat_restores_a_deleted_memory(api, script):
    await state_memories(api, BEES)
    await api.erase_and_wait(await get_memory_path(api, BEES))
    await state_memories(api, BEES, path=OTHER_PATH)
    assert await api.list_memory_texts() == [BEES]


async def test_earlier_repeat_does_not_restore_a_deleted_fact(api, script):
    script.facts = [("likes", "tea", "Tea is good, I like tea"), ("likes", "tea", "I like tea and jazz")]
    await state_memories(api, "I like tea and jazz")
    await api.append_exchange("Tea is good, I like tea", path=OTHER_PATH)
    await api.erase_and_wait(await get_memory_path(api, "tea"))
    await api.flush_user()
    assert await api.list_memory_texts(history=True) == []


@pytest.mark.parametrize(
    "batches",
    [[[f"{BEES} Don't remember that."]], [[BEES, "Forget that."]], [[BEES], ["Don't remember that."]]],
    ids=["same message", "same batch", "later batch"],
)
async def test_opt_out_leaves_no_memory_and_no_recall(api, script, batches):
    for texts in [[ALLERGY], *batches]:
        await state_memories(api, *texts)
    assert await api.list_memory_texts(history=True) == [ALLERGY]
    assert "Gozo" not in await build_prompt_text(api, "Who keeps bees on Gozo?")


async def test_request_to_forget_everything_applies_even_if_the_model_omits_it(api, script):
    await state_memories(api, ALLERGY, BEES)
    await state_memories(api, "忘掉关于我的一切", path=OTHER_PATH)
    assert await api.list_memory_texts(history=True) == []


async def test_request_to_forget_everything_ends_recall_of_earlier_turns_only(api, script):
    question = "Which ferry goes to Gozo?"
    await state_memories(api, question)
    assert question in await build_prompt_text(api, "What was that ferry to Gozo?")
    await state_memories(api, "Forget everything you know about me.", path=OTHER_PATH)
    assert question not in await build_prompt_text(api, "What was that ferry to Gozo?")
    await state_memories(api, BEES)
    assert await api.list_memory_texts() == [BEES]
