"""With default settings and no memory model, a new conversation's prompt has what the user said about their life."""

import pytest

from tests.integration.gateway.proxy.chat_client import ChatClient
from tests.integration.memories.helpers import (
    ALLERGY,
    BEES,
    DOG,
    OTHER_PATH,
    build_prompt_text,
    get_memory_path,
    state_memories,
)
from tests.support.api import USER_PATH

ENGLISH_STATEMENTS = {
    "I'm allergic to shellfish.": "shellfish",
    "I take metformin every morning.": "metformin",
    "My daughter's birthday is on March 12.": "March 12",
    "I have a beagle called Toast.": "Toast",
    "I'm going to Lisbon next month.": "Lisbon",
    "I'm building a budgeting app in Kotlin.": "Kotlin",
    "We decided to use PostgreSQL for it.": "PostgreSQL",
    "Please always answer in bullet points.": "bullet points",
    "I live in Leeds.": "Leeds",
    "I work as a nurse.": "nurse",
}
CHINESE_STATEMENTS = {
    "我对芒果过敏。": "芒果",
    "我每天早上吃二甲双胍。": "二甲双胍",
    "我女儿的生日是3月12号。": "3月12号",
    "我养了一只叫豆包的柯基。": "豆包",
    "我下个月要去成都旅游。": "成都",
    "我最近在做一个记账软件。": "记账",
    "我们决定用PostgreSQL。": "PostgreSQL",
    "以后回答请简短一点。": "简短",
    "我住在杭州。": "杭州",
    "我是一名护士。": "护士",
}
NOTES = {f"Remember that locker {number} holds the item{number}.": f"item{number}" for number in range(100, 160)}


@pytest.fixture(scope="module")
async def stack(open_running_stack):
    async with open_running_stack(memory_model="extractive") as stack:
        yield stack


@pytest.mark.parametrize("keywords_by_text", [ENGLISH_STATEMENTS, CHINESE_STATEMENTS, NOTES], ids=["en", "zh", "notes"])
async def test_greeting_in_a_new_conversation_has_everything(stack, provider, keywords_by_text):
    api = await stack.create_tenant_client()
    async with ChatClient(api) as chat:
        for text in keywords_by_text:
            await chat.send_messages(text)
        await api.flush_user()
        await chat.send_messages("Hello!", headers={"X-Conversation-Id": "new"})
    assert [keyword for keyword in keywords_by_text.values() if keyword not in provider.chat.calls[-1].text] == []


async def test_second_speaker_never_overwrites_the_profile_of_the_first(stack, provider):
    api = await stack.create_tenant_client()
    for name, text in [("Alice", "I live in Leeds."), ("Bob", "Hi."), ("Bob", "Hello."), ("Bob", "I live in Lima.")]:
        await api.append_turn({"role": "user", "name": name, "content": text})
        await api.flush_user()
    assert await api.list_facts() == [("city", "Leeds")]
    assert any(text.startswith("Bob: I live in Lima") for text in await api.list_memory_texts())


async def test_new_conversation_has_nothing_that_was_deleted_or_opted_out(stack):
    api = await stack.create_tenant_client()
    await state_memories(api, "My bank is Zorbank.", "I have herpes. Don't remember that.")
    await api.append_exchange("My bank is Zorbank.", path=OTHER_PATH)
    await api.erase_and_wait(await get_memory_path(api, "My bank is Zorbank."))
    await api.flush_user()
    prompt_text = await build_prompt_text(api, "Which bank do I use, and do I have herpes?")
    assert [word for word in ("Zorbank", "herpes") if word in prompt_text] == []


@pytest.mark.parametrize(
    ("texts", "expected_texts"),
    [
        (
            ["I'm vegetarian and I can't eat gluten.", "I'm not vegetarian any more."],
            ["I can't eat gluten.", "I'm not vegetarian any more."],
        ),
        (["My dog is called Rex.", "Sorry, I mean Max."], ["My dog is called Rex. Sorry, I mean Max."]),
        (["My dog is called Rex.", "Sorry, I mean my dog is called Max."], ["my dog is called Max"]),
    ],
    ids=["compound", "correction", "restatement"],
)
async def test_later_message_supersedes_a_stored_memory(stack, texts, expected_texts):
    api = await stack.create_tenant_client()
    for text in texts:
        await state_memories(api, text)
    assert await api.list_memory_texts() == expected_texts


async def test_context_reports_the_tokens_of_each_part(stack):
    api = await stack.create_tenant_client()
    await api.update_settings(summary_every=2)
    await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": "gold"})
    await state_memories(api, BEES, path=OTHER_PATH)
    await state_memories(api, ALLERGY, DOG)
    context = await api.get_context(input="Who keeps bees on Gozo?", recall=True)
    assert min(context["token_counts"].values()) > 0
    assert sum(context["token_counts"].values()) == context["tokens"]
