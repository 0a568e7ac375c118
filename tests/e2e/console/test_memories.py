"""Correcting a user's memories, and the preview of the next prompt."""

import json
import re

import pytest
from playwright.async_api import expect

from tests.support.api import USER_PATH, build_path, get_contents
from tests.support.browser import (
    assert_no_horizontal_overflow,
    confirm_dialog,
    get_button,
    get_panel,
    open_console,
    parametrize_viewports,
    press_button,
    submit_text,
)
from tests.support.provider import build_memories_reply

FACTS = [("city", "苏州", "我住在苏州"), ("city", "杭州", "我搬到杭州了")]
MEMORIES = [("Is allergic to peanuts", "I am allergic to peanuts")]


@pytest.fixture
async def extracted_memories(api, provider):
    """The conversation `older` states a city and an allergy, and `chat` supersedes the city."""
    provider.extraction.responder = lambda call: build_memories_reply(
        *(memory for memory in MEMORIES if memory[1] in call.text),
        facts=[fact for fact in FACTS if fact[2] in call.text],
    )
    for text in ("我住在苏州", "I am allergic to peanuts", "The osmanthus blooms at Lingyin temple"):
        await api.append_exchange(text, path=build_path("ann", "older"))
    await api.append_exchange("我搬到杭州了")
    await api.flush_user()


def get_memory(page, text):
    return get_panel(page, "Memories").get_by_role("listitem").filter(has_text=text)


@parametrize_viewports
@pytest.mark.usefixtures("extracted_memories")
async def test_memories_are_listed_with_sources_and_history_and_can_be_corrected(api, page):
    await open_console(page, api, "user", id="ann")
    await expect(page.get_by_role("list", name="Current")).to_contain_text("city: 杭州我搬到杭州了 chat #1")
    await expect(page.get_by_role("list", name="History")).to_contain_text("city: 苏州我住在苏州 older #1")
    await assert_no_horizontal_overflow(page)

    await press_button(get_memory(page, "杭州"), "Edit")
    await expect(page.get_by_label("Text")).to_be_focused()
    await expect(page.get_by_label("Text")).to_have_value("杭州")
    await submit_text(page.get_by_label("Text"), "宁波")
    await expect(get_memory(page, "宁波")).to_contain_text("pinned")
    await expect(get_button(get_memory(page, "宁波"), "Edit")).to_be_focused()
    await expect(get_panel(page, "Next prompt")).to_contain_text("- city: 宁波")

    await press_button(get_memory(page, "peanuts"), "Pin")
    await expect(get_memory(page, "peanuts")).to_contain_text("pinned")
    await expect(get_button(get_memory(page, "peanuts"), "Unpin")).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(get_memory(page, "peanuts")).not_to_contain_text("pinned")

    await get_memory(page, "peanuts").get_by_role("link", name="older #2").click()
    await expect(page.get_by_role("listitem", name="Turn 2")).to_be_in_viewport()


@pytest.mark.usefixtures("extracted_memories")
@pytest.mark.parametrize(("erases_sources", "expected_seqs"), [(False, [1, 2, 3]), (True, [1, 3])])
async def test_erasing_a_memory_erases_its_source_turns_only_on_request(api, page, erases_sources, expected_seqs):
    await open_console(page, api, "user", id="ann")
    await press_button(get_memory(page, "peanuts"), "Erase…")
    await page.get_by_label("Also erase those turns").set_checked(erases_sources)
    await confirm_dialog(page, "Erase")
    await expect(get_memory(page, "peanuts")).to_have_count(0)
    await expect(get_panel(page, "Next prompt")).not_to_contain_text("peanuts")
    assert [turn["seq"] for turn in await api.list_turns(build_path("ann", "older"))] == expected_seqs


async def test_memories_are_added_and_filtered_and_a_core_fact_is_edited(api, page):
    await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": "premium"})
    await open_console(page, api, "user", id="ann")
    await expect(get_panel(page, "Next prompt")).to_contain_text("- plan: premium")
    await press_button(page, "Add memory…")
    dialog = page.get_by_role("dialog")
    await dialog.get_by_label("Kind").select_option("Instruction")
    await dialog.get_by_label("Agent id").fill("tutor")
    await submit_text(dialog.get_by_label("Text"), "x" * 501)
    await expect(dialog.get_by_role("alert")).to_have_text("Text should have at most 500 characters.")

    await submit_text(dialog.get_by_label("Text"), "Wants metric units")
    await expect(get_memory(page, "Wants metric units")).to_contain_text("instructionpinnedagent tutor")

    await press_button(get_memory(page, "plan: premium"), "Edit")
    await submit_text(page.get_by_label("Text"), "trial")
    await expect(get_memory(page, "plan: trial")).to_contain_text("core")

    await page.get_by_label("Filter memories").fill("METRIC")
    await expect(get_panel(page, "Memories").get_by_role("listitem")).to_have_count(1)
    await page.get_by_label("Filter by kind").select_option("Event")
    await expect(get_panel(page, "Memories")).to_contain_text("No memory matches the filter.")
    assert await api.list_all(f"{USER_PATH}/conversations") == []


async def test_finished_job_refreshes_the_page_and_keeps_typed_text_and_focus(api, provider, page):
    provider.extraction.responder = lambda call: build_memories_reply(*MEMORIES)
    gate = provider.extraction.hold_calls()
    await api.append_exchange("I am allergic to peanuts")
    await gate.wait_for_calls()
    await open_console(page, api, "user", id="ann")
    await expect(get_panel(page, "Diagnosis")).to_contain_text("Jobs are in progress")
    await page.get_by_label("Next message").fill("Unsent")

    gate.release()
    await expect(get_memory(page, "peanuts")).to_be_visible()
    await expect(page.get_by_label("Next message")).to_have_value("Unsent")
    await expect(page.get_by_label("Next message")).to_be_focused()


async def test_disabled_memory_is_diagnosed_and_can_be_turned_on(api, page):
    await api.append_exchange("hello")
    await open_console(page, api, "user", id="ann")
    await press_button(page, "Turn off")
    await expect(get_panel(page, "Diagnosis").get_by_role("listitem").first).to_contain_text("Memory is disabled")
    await press_button(page, "Turn on")
    await expect(get_panel(page, "Diagnosis")).not_to_contain_text("Memory is disabled")


@pytest.mark.usefixtures("extracted_memories")
async def test_next_prompt_shows_its_memories_recalled_messages_and_the_tokens_of_each_part(api, page):
    question = "Where does the osmanthus bloom?"
    await open_console(page, api, "user", id="ann")
    prompt = get_panel(page, "Next prompt")
    await submit_text(page.get_by_label("Budget"), "9999999")
    await expect(prompt.get_by_role("alert")).to_contain_text("Budget should be less than or equal to")
    await page.get_by_label("Budget").fill("3000")
    await submit_text(page.get_by_label("Next message"), question)

    await expect(prompt.get_by_role("list", name="Recalled")).to_contain_text("Lingyin templeolder #3")
    await expect(prompt.get_by_role("list", name="Memories used").get_by_role("listitem")).to_have_text(
        ["city: 杭州 chat #1", "Is allergic to peanuts older #2"]
    )
    context = await api.get_context(input=question, max_tokens=3000)
    await expect(prompt).to_contain_text(f"{context['tokens']} of 3,000 tokens")
    await expect(prompt.get_by_role("list", name="Tokens of each part").get_by_role("listitem")).to_have_text(
        [re.compile(f"^{token_count} ") for token_count in context["token_counts"].values()]
    )
    assert await prompt.locator(".message .text").all_text_contents() == get_contents(context["messages"])
    await press_button(prompt, "As JSON")
    assert json.loads(await page.get_by_role("dialog").locator("pre").text_content()) == context["messages"]
