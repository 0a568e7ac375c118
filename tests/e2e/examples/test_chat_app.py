"""End-to-end tests of examples/chat in Chromium."""

import asyncio
import os
import re
import sys
from pathlib import Path

import httpx2
import pytest
from playwright.async_api import async_playwright, expect

from tests.support.api import build_path, get_contents
from tests.support.programs import require_program
from tests.support.provider import ErrorResponse, Reply, build_memories_reply
from tests.support.waiting import TIMEOUT_SECONDS, wait_until

expect.set_options(timeout=1000 * TIMEOUT_SECONDS)

APP_PATH = Path(__file__).parents[3] / "examples/chat/app.py"
USER_PATH = build_path("example-user")
MARKUP = "<img src=x onerror=alert(1)> &amp; 陈"

parametrize_width = pytest.mark.parametrize("page", [1280, 390], indirect=True)


@pytest.fixture(scope="module")
async def tenant_api(stack):
    async with await stack.create_tenant_client() as api:
        yield api


@pytest.fixture(scope="module")
async def app_url(tenant_api):
    environment = os.environ | {"TURNKEEP_URL": tenant_api.url, "TURNKEEP_API_KEY": tenant_api.key}
    process = await asyncio.create_subprocess_exec(
        sys.executable, APP_PATH, "--port=0", env=environment, stderr=asyncio.subprocess.PIPE
    )
    try:
        while not (match := re.search(r"http://127\.0\.0\.1:\d+", line := (await process.stderr.readline()).decode())):
            assert line, "the app exited"
        yield match[0]
    finally:
        process.terminate()
        await process.communicate()


@pytest.fixture(scope="module")
async def browser():
    chromium = require_program("chromium", "TURNKEEP_TEST_BROWSER", "The example app in a browser")
    async with async_playwright() as playwright, await playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
async def page(request, browser, app_url, tenant_api, provider):
    """Open the app. A script error, a CSP violation or a request to another origin fails the test."""
    violations = []
    async with await browser.new_page(viewport={"width": getattr(request, "param", 1280), "height": 760}) as page:
        page.on("pageerror", lambda error: violations.append(error))
        page.on("console", lambda message: "Content Security" in message.text and violations.append(message.text))
        page.on("request", lambda request: request.url.startswith(app_url) or violations.append(request.url))
        await page.goto(f"{app_url}/#/")
        yield page
    await tenant_api.erase_and_wait(USER_PATH)
    assert violations == []


async def click_button(container, name):
    await container.get_by_role("button", name=name, exact=True).click()


async def submit_text(field, text):
    await field.fill(text)
    await field.press("Enter")


async def send_message(page, text):
    await submit_text(page.get_by_label("Message", exact=True), text)
    await expect(page.get_by_role("button", name="Regenerate")).to_be_visible()


async def open_sidebar(page):
    if not await page.get_by_role("navigation").is_visible():
        await click_button(page, "Menu")
    return page.get_by_role("navigation")


async def follow_link(page, name):
    await (await open_sidebar(page)).get_by_role("link", name=name).click()
    await expect(page.get_by_role("heading", level=1)).to_have_text(name)


async def expect_messages(page, *texts):
    await expect(page.get_by_role("log").locator("p")).to_have_text(texts)


async def has_horizontal_overflow(page):
    script = "elements => elements.some(element => element.scrollWidth > element.clientWidth)"
    return await page.locator("html, #page, .scroller").evaluate_all(script)


@parametrize_width
async def test_reply_is_streamed_regenerated_and_edited(page, provider):
    streamed_reply, long_word = Reply([MARKUP, " 2"], pause_after=1), "x" * 300
    provider.chat.enqueue(streamed_reply, "B1", "B2", long_word)
    await submit_text(page.get_by_label("Message"), MARKUP)
    await expect_messages(page, MARKUP, MARKUP)
    streamed_reply.gate.release()
    await expect(page.get_by_role("button", name="Send")).to_be_visible()

    await send_message(page, "b")
    await click_button(page, "Regenerate")
    await expect(page.get_by_role("button", name="Send")).to_be_visible()
    await page.reload()
    await expect_messages(page, MARKUP, f"{MARKUP} 2", "b", "B2")

    await click_button(page.get_by_role("article").first, "Edit")
    await submit_text(page.get_by_role("dialog").get_by_role("textbox"), "c")
    await expect_messages(page, "c", long_word)
    await expect(page.get_by_role("button", name="Send")).to_be_visible()
    await page.reload()
    await expect_messages(page, "c", long_word)
    assert get_contents(provider.chat.calls[-1].messages)[1:] == ["c"]
    assert not await has_horizontal_overflow(page)


@parametrize_width
async def test_sidebar_lists_renames_and_deletes_chats(page):
    for text in ("first", "second"):
        await follow_link(page, "New chat")
        await send_message(page, text)
        await expect(page.get_by_role("heading", level=1)).to_have_text(text)
    chats = (await open_sidebar(page)).get_by_role("listitem")
    await expect(chats).to_have_text(["second", "first"])

    await click_button(chats.last, "Rename")
    await submit_text(page.get_by_role("dialog").get_by_role("textbox"), MARKUP)
    await follow_link(page, MARKUP)
    await expect_messages(page, "first", "Noted.")

    await open_sidebar(page)
    await click_button(chats.filter(has_text=MARKUP), "Delete")
    await click_button(page.get_by_role("dialog"), "Delete")
    await expect(page.get_by_role("heading", level=1)).to_have_text("New chat")
    await open_sidebar(page)
    await expect(chats).to_have_text(["second"])


@parametrize_width
async def test_memories_are_listed_added_edited_and_deleted(page, tenant_api, provider):
    provider.extraction.responder = lambda call: build_memories_reply(("Is allergic to nuts", "I am allergic to nuts"))
    await send_message(page, "I am allergic to nuts.")
    await tenant_api.flush_user(USER_PATH)
    await follow_link(page, "Manage memories")
    memories = page.get_by_role("list", name="Memories").get_by_role("listitem")
    await submit_text(page.get_by_label("New memory"), MARKUP)
    await expect(memories).to_contain_text([MARKUP, "Is allergic to nuts"])
    assert not await has_horizontal_overflow(page)

    await click_button(memories.first, "Delete")
    await expect(memories).to_have_count(1)
    await click_button(memories, "Edit")
    await submit_text(page.get_by_role("dialog").get_by_role("textbox"), "Is allergic to almonds")
    await expect(memories).to_contain_text(["Is allergic to almonds"])

    await click_button(page, "Delete all memories")
    await click_button(page.get_by_role("dialog"), "Delete")
    await expect(page.get_by_text("Nothing is remembered yet.")).to_be_visible()

    async def is_memory_disabled():
        return not (await tenant_api.request_json("GET", USER_PATH))["memory_enabled"]

    await page.get_by_label("Use memory").click()
    await wait_until(is_memory_disabled)
    await tenant_api.request_json("PATCH", USER_PATH, {"memory_enabled": True})


async def test_temporary_chat_is_unlisted_and_has_no_memory(page, tenant_api, provider):
    await tenant_api.request_json("POST", f"{USER_PATH}/memories", {"text": "Has a greyhound"})
    await follow_link(page, "Temporary chat")
    await send_message(page, "I live in Lisbon.")
    await tenant_api.flush_user(USER_PATH)
    assert "greyhound" not in provider.chat.calls[-1].text
    assert provider.extraction.calls == []

    await follow_link(page, "New chat")
    await send_message(page, "Hello.")
    await expect(page.get_by_role("navigation").get_by_role("listitem")).to_have_text(["Hello."])
    assert "greyhound" in provider.chat.calls[-1].text


async def test_failed_message_is_kept_and_a_stopped_regeneration_keeps_the_reply(page, provider):
    provider.chat.enqueue(ErrorResponse(401, MARKUP), "A1", Reply(["A2", "..."], pause_after=1))
    await submit_text(page.get_by_label("Message"), "a")
    await expect(page.get_by_role("alert")).to_have_text(MARKUP)
    await expect(page.get_by_label("Message")).to_have_value("a")

    await click_button(page, "Send")
    await click_button(page, "Regenerate")
    await expect_messages(page, "a", "A2")
    await click_button(page, "Stop")
    await provider.chat.calls[-1].wait_for_disconnect()
    await expect_messages(page, "a", "A1")


@pytest.mark.parametrize("headers", [{"Host": "example.com"}, {"Content-Type": "text/plain"}, {"Content-Type": ""}])
async def test_request_that_another_website_could_send_is_rejected(app_url, headers):
    async with httpx2.AsyncClient(headers={"Content-Type": "application/json"} | headers, verify=False) as client:
        response = await client.post(f"{app_url}/api/memories", content='{"text": "Is a pirate"}')
    assert response.is_client_error
