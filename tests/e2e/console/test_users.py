"""Finding a user, and the parts of the user page that are about the whole user."""

from playwright.async_api import expect

from tests.support.api import build_assistant_message, build_path, build_user_message
from tests.support.browser import (
    assert_no_horizontal_overflow,
    confirm_dialog,
    get_panel,
    open_console,
    parametrize_viewports,
    press_button,
    submit_text,
)
from tests.support.waiting import wait_until

MARKUP = "<img src=x onerror=alert(1)> &amp; ?#%41 陈"


async def test_users_are_searched_by_part_of_an_id_while_typing(api, page):
    for user_id in ("ann", "joanna@example.com", "bob"):
        await api.append_exchange("hello", path=build_path(user_id, "chat"))
    await open_console(page, api, "user")
    results = page.get_by_role("search").get_by_role("link")
    await expect(results).to_have_count(3)

    slow_routes = []
    await page.route("**/v1/users?query=b&*", lambda route: slow_routes.append(route))
    await page.keyboard.type("b")
    await wait_until(lambda: slow_routes)
    await page.get_by_label("User id").fill("ann")
    await expect(results).to_have_text(["ann", "joanna@example.com"])
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        await page.keyboard.press(key)
    await expect(page.get_by_role("heading", level=1)).to_have_text("joanna@example.com")

    await page.get_by_label("User id").fill("zed")
    await expect(page.get_by_text("No user id contains this text.")).to_be_visible()
    await page.get_by_label("User id").fill("ob")
    await page.get_by_role("link", name="bob").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("bob")


async def test_looking_up_the_same_id_again_reloads_the_page(api, page):
    await open_console(page, api, "user", id="ann")
    await expect(get_panel(page, "Diagnosis")).to_contain_text("No turn is stored")
    await api.append_exchange("hello")
    await submit_text(page.get_by_label("User id"), "ann")
    await expect(get_panel(page, "Diagnosis")).to_contain_text("'chat' was last written")
    await expect(get_panel(page, "Conversation")).to_contain_text("hello")


async def test_diagnosis_shows_the_cause_and_collapses_routine_notes(api, page):
    for index in range(3):
        for message in (build_user_message("hello"), build_assistant_message("Noted.")):
            await api.append_turn(message, path=build_path("ann", f"chat-{index}"))
    await open_console(page, api, "user", id="ann")
    visible_findings = get_panel(page, "Diagnosis").get_by_role("listitem")
    await expect(visible_findings).to_contain_text(["a new conversation id for each turn"])
    await expect(visible_findings).to_have_count(1)
    await page.get_by_text("more finding").press("Enter")
    await expect(visible_findings.nth(1)).to_contain_text("was last written")


@parametrize_viewports
async def test_user_content_is_never_rendered_as_html_and_never_widens_the_page(api, provider, page):
    long_id = MARKUP + "x" * 200
    user_path, conversation_path = build_path(long_id), build_path(long_id, long_id)
    provider.summary.responder = lambda call: MARKUP
    image_part = {"type": "image_url", "image_url": {"url": f"{api.url}/image"}}
    await api.update_settings(summary_every=1)
    await api.request_json("PUT", conversation_path, {"title": long_id, "agent": long_id})
    await api.request_json("POST", f"{user_path}/memories", {"text": long_id})
    await api.append_turn(
        build_user_message([{"type": "text", "text": long_id}, image_part]) | {"name": MARKUP},
        build_assistant_message(MARKUP),
        path=conversation_path,
    )
    await api.flush_user(user_path)

    await open_console(page, api, "user")
    await page.get_by_role("link", name=MARKUP).press("Enter")
    await expect(page.get_by_role("heading", level=1)).to_have_text(long_id)
    for title in ("Diagnosis", "Conversations", "Memories", "Summary", "Conversation", "Next prompt"):
        await expect(get_panel(page, title)).to_contain_text(MARKUP)
    await assert_no_horizontal_overflow(page)
    await submit_text(page.get_by_label("Search messages"), "onerror")
    await expect(get_panel(page, "Conversations")).to_contain_text(f"{long_id} #1")
    assert await page.locator("main img").count() == 0

    await press_button(page, "Erase user…")
    await expect(page.get_by_role("dialog")).to_contain_text(f"{long_id}: 1 conversation and 1 memory.")
    await confirm_dialog(page, "Erase")
    await expect(get_panel(page, "Conversation")).to_have_count(0)
    assert await api.list_all("/v1/users") == []
    await page.get_by_role("link", name="Receipts").press("Enter")
    await expect(get_panel(page, "Receipts")).to_contain_text("turns: 1")
    await assert_no_horizontal_overflow(page)
