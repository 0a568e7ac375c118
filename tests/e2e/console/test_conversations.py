"""Reading and erasing a user's conversations and turns."""

import asyncio

from playwright.async_api import expect

from tests.support.api import (
    CONVERSATION_PATH,
    USER_PATH,
    build_assistant_message,
    build_path,
    build_tool_call_message,
    build_tool_result,
    build_user_message,
)
from tests.support.browser import (
    confirm_dialog,
    get_button,
    get_panel,
    open_console,
    parametrize_viewports,
    press_button,
    submit_text,
)


async def append_long_conversation(api, turn_count):
    await api.update_settings(summary_every=1000)
    await asyncio.gather(*(api.append_exchange("hello") for _ in range(turn_count)))


def get_turn(page, seq):
    return page.get_by_role("listitem", name=f"Turn {seq}", exact=True)


async def expect_seqs(page, seqs):
    await expect(page.get_by_role("group", name="Turns").get_by_role("link")).to_have_text([f"#{seq}" for seq in seqs])


async def test_conversation_with_erased_turns_opens_at_its_newest_and_pages_without_gaps(api, page):
    await append_long_conversation(api, 50)
    erased_seqs = {2, 15, 30, 40}
    for seq in erased_seqs:
        await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/{seq}")
    live_seqs = [seq for seq in range(1, 51) if seq not in erased_seqs]

    await open_console(page, api, "user", id="ann")
    await expect_seqs(page, live_seqs[-20:])
    await expect(get_turn(page, 50)).to_be_in_viewport()
    await press_button(page, "Earlier turns")
    await expect_seqs(page, live_seqs[-40:])
    await expect(get_turn(page, live_seqs[-20])).to_be_in_viewport()
    await press_button(page, "Earlier turns")
    await expect_seqs(page, live_seqs)
    await expect(get_button(page, "Earlier turns")).to_have_count(0)

    await press_button(page, "Erase turn 20…")
    await confirm_dialog(page, "Erase")
    await expect_seqs(page, [seq for seq in live_seqs if seq != 20])
    await expect(get_turn(page, 21)).to_be_in_viewport()


@parametrize_viewports
async def test_link_to_a_turn_scrolls_to_it(api, page):
    await append_long_conversation(api, 45)
    await open_console(page, api, "user", id="ann", conversation="chat", turn=22)
    await expect(get_turn(page, 22)).to_be_focused()
    await expect(get_panel(page, "Next prompt")).to_contain_text("tokens")
    await expect(get_panel(page, "Diagnosis")).to_contain_text("was last written")
    await expect(get_turn(page, 22)).to_be_in_viewport(ratio=0.9)
    await press_button(page, "Later turns")
    await expect_seqs(page, range(3, 46))


async def test_link_to_missing_data_says_so(api, page):
    await api.append_exchange("hello")
    await open_console(page, api, "user", id="ann", conversation="chat", turn=7)
    await expect(get_panel(page, "Conversation")).to_contain_text("Turn 7 is not stored.")
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/1")
    await press_button(page, "Erase turn 1…")
    await expect(page.get_by_role("status")).to_contain_text("Nothing matches: turn 1 is no longer stored.")
    await open_console(page, api, "user", id="ann", conversation="caht")
    await expect(get_panel(page, "Conversation")).to_contain_text("The conversation “caht” is not stored.")


async def test_last_written_conversation_opens_first_and_is_erased_where_it_is_shown(api, page):
    """The newest conversation is not on the first page in order of creation."""
    await asyncio.gather(*(api.request_json("PUT", build_path("ann", f"empty-{index}"), {}) for index in range(50)))
    await api.append_exchange("Plan the trip", path=build_path("ann", "trip"))
    await api.append_exchange("The newest question")
    await api.request_json("PATCH", build_path("ann", "trip"), {"title": "Lisbon in May"})

    await open_console(page, api, "user", id="ann")
    links = get_panel(page, "Conversations").get_by_role("link")
    await expect(get_panel(page, "Conversation")).to_contain_text("The newest question")
    await expect(links).to_contain_text(["The newest question", "Lisbon in May"])
    await press_button(get_panel(page, "Conversations"), "Show more")
    await expect(links).to_have_count(52)

    await press_button(page, "Erase this conversation…")
    await confirm_dialog(page, "Erase")
    await expect(get_panel(page, "Conversation")).to_contain_text("Plan the trip")
    await expect(links).to_have_count(51)
    assert await api.list_turns() == []


async def test_search_result_opens_its_turn(api, page):
    for text in ("你好", "周末想去看桂花"):
        await api.append_exchange(text, path=build_path("ann", "older"))
    await api.append_exchange("hello")
    await api.flush_user(USER_PATH)
    await open_console(page, api, "user", id="ann")
    await submit_text(page.get_by_label("Search messages"), "桂花")
    await get_panel(page, "Conversations").get_by_role("link", name="older #2").first.press("Enter")
    await expect(get_turn(page, 2)).to_be_focused()
    await page.reload()
    await expect(page.locator(".cited-turn")).to_contain_text("周末想去看桂花")


async def test_no_kind_of_message_is_an_empty_bubble(api, page):
    empty_reply = build_assistant_message(None)
    custom_call = {"id": "b", "type": "custom", "custom": {"name": "run", "input": "ls"}}
    texts_and_messages = [
        ("refusalI cannot help.", empty_reply | {"refusal": "I cannot help."}),
        ("refusalNo.", build_assistant_message([{"type": "refusal", "refusal": "No."}])),
        ("audioSpoken reply", empty_reply | {"audio": {"id": "a", "transcript": "Spoken reply"}}),
        ("ReasoningThinking", empty_reply | {"reasoning_content": "Thinking"}),
        ("legacy({})", empty_reply | {"function_call": {"name": "legacy", "arguments": "{}"}}),
        ("run(ls)", empty_reply | {"tool_calls": [custom_call]}),
        ('look_up({"q": 1})', build_tool_call_message("a")),
        ("Show all 2,500 characters", build_tool_result("a", "long " * 500)),
        ("image_url", build_user_message([{"type": "image_url", "image_url": {"url": "data:,"}}])),
        ("(empty)", build_assistant_message("")),
    ]
    texts, messages = zip(*texts_and_messages, strict=True)
    await api.append_turn(*messages)
    await open_console(page, api, "user", id="ann")
    await expect(get_turn(page, 1).locator(".message")).to_contain_text(list(texts))
    await press_button(get_turn(page, 1), "Show all 2,500 characters")
    await expect(get_turn(page, 1)).to_contain_text("long " * 499)
