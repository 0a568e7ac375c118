"""The Deletion page: erasures, cleanups and receipts."""

import json

import asyncpg
import pytest
from playwright.async_api import expect

from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path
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
from tests.support.time_travel import advance_time

INSERT_CLEANUP_SQL = """
INSERT INTO turnkeep.cleanups (tenant_id, status, idle_since, matched, cursor)
VALUES ($1, 'done', now(), 100000, ARRAY['', '']::bytea[]) RETURNING id
"""


@pytest.fixture
async def running_cleanup_id(stack, api):
    """A cleanup whose progress the test controls. Its row lock allows updates, but makes the workers skip it."""
    cleanup_id = await stack.database.fetchval(INSERT_CLEANUP_SQL, api.tenant.id)
    connection = await asyncpg.connect(stack.environment["TURNKEEP_DATABASE_URL"])
    async with connection.transaction():
        await connection.execute("SELECT 1 FROM turnkeep.cleanups WHERE id = $1 FOR KEY SHARE", cleanup_id)
        await stack.database.execute("UPDATE turnkeep.cleanups SET status = 'running' WHERE id = $1", cleanup_id)
        yield cleanup_id
        await api.delete(f"/v1/cleanups/{cleanup_id}")
    await connection.close()


async def submit_erasure(page, user_id, scope, id_label=None, resource_id=None):
    panel = get_panel(page, "Erase")
    await panel.get_by_label("User id").fill(user_id)
    await panel.get_by_label("Scope").select_option(scope)
    if id_label:
        await panel.get_by_label(id_label).fill(resource_id)
    await press_button(panel, "Erase…")


async def list_conversation_ids(api):
    return [conversation["id"] for conversation in await api.list_all(f"{USER_PATH}/conversations")]


async def test_erasure_requires_confirmation_and_deletes_only_its_scope(api, page):
    await api.append_exchange("hello")
    await api.append_exchange("hello", path=build_path("ann", "other"))
    await api.append_exchange("hello", path=build_path("ann", "lesson"), agent="tutor")
    for key in ("plan", "seat"):
        await api.request_json("PUT", f"{USER_PATH}/facts/{key}", {"value": "premium"})
    await open_console(page, api, "deletion", user="ann")
    await expect(get_panel(page, "Receipts")).to_contain_text("No receipts")
    for key in ("Enter", "Escape"):
        await press_button(page, "Erase…")
        await expect(get_button(page, "Cancel")).to_be_focused()
        await page.keyboard.press(key)
        await expect(page.locator("dialog")).to_have_count(0)
    await expect(get_button(page, "Erase…")).to_be_focused()
    assert await api.list_all("/v1/erasures") == []

    await submit_erasure(page, "ann", "One conversation", "Conversation id", "other")
    await expect(page.get_by_role("dialog")).to_contain_text("the conversation other of ann: 1 turn")
    await confirm_dialog(page, "Erase")
    await expect(get_panel(page, "Receipts").get_by_text("done", exact=True)).to_be_visible()
    assert await list_conversation_ids(api) == ["chat", "lesson"]
    (receipt,) = await api.list_all("/v1/erasures")
    await press_button(page, receipt["id"][:8])
    assert json.loads(await page.get_by_role("dialog").locator("pre").text_content()) == receipt
    await confirm_dialog(page, "Close")

    await submit_erasure(page, "ann", "One agent's data", "Agent id", "tutor")
    await expect(page.get_by_role("dialog")).to_contain_text("the agent tutor: 1 conversation and 0 memories")
    await confirm_dialog(page, "Erase")
    assert await list_conversation_ids(api) == ["chat"]

    await submit_erasure(page, "ann", "One fact", "Fact key", "seat")
    await confirm_dialog(page, "Erase")
    assert await api.list_facts() == [("plan", "premium")]

    await submit_erasure(page, "ann", "All memories")
    await confirm_dialog(page, "Erase")
    assert await api.list_facts() == []
    assert len(await api.list_turns(CONVERSATION_PATH)) == 1


async def test_mistyped_id_is_reported_before_the_confirmation(api, page):
    await api.append_exchange("hello")
    await open_console(page, api, "deletion")
    errors_by_input = {
        ("Ann", "All user data"): "Nothing matches: there is no data for the user “Ann”",
        ("ann", "One conversation", "Conversation id", "caht"): "has no conversation “caht”",
        ("ann", "One agent's data", "Agent id", "tutor"): "has no data with the agent “tutor”",
        ("ann", "One fact", "Fact key", "ctiy"): "has no fact with the key “ctiy”",
        ("ann", "All memories"): "has no memories",
        ("ann", "One conversation", "Conversation id", ".."): "An id must not be",
        ("ann", "One conversation", "Conversation id", "chat/turns"): "An id must not be",
        ("a" * 257, "All user data"): "User id must be 1 to 256 characters long",
    }
    for form_input, expected_error in errors_by_input.items():
        await submit_erasure(page, *form_input)
        await expect(get_panel(page, "Erase").get_by_role("alert")).to_contain_text(expected_error)
        await expect(page.locator("dialog")).to_have_count(0)
    assert await api.list_all("/v1/erasures") == []


async def test_cleanup_runs_only_with_the_previewed_filters(stack, api, page):
    await api.append_exchange("hello", path=build_path("ann", "brief"), tier="temporary")
    await api.request_json("PUT", build_path("ann", "old"), {"ttl_seconds": None})
    await api.flush_user()
    await advance_time(stack.database, api.tenant, hours=3)
    await api.append_exchange("hello", path=build_path("ann", "new"))

    await open_console(page, api, "deletion")
    cleanup_panel = get_panel(page, "New cleanup")
    await submit_text(page.get_by_label("Idle for"), "99999")
    await expect(cleanup_panel.get_by_role("alert")).to_contain_text("The idle time, in seconds, should be less than")
    await page.get_by_label("Unit").select_option("hours")
    await submit_text(page.get_by_label("Idle for"), "2")
    await expect(cleanup_panel).to_contain_text("Found 2 conversations")
    await expect(cleanup_panel).to_contain_text("set never to expire")
    await cleanup_panel.get_by_label("Tier").select_option("Standard")
    await expect(get_button(cleanup_panel, "Run…")).to_have_count(0)
    await press_button(cleanup_panel, "Preview")
    await press_button(cleanup_panel, "Run…")
    await expect(page.get_by_role("dialog")).to_contain_text("This deletes 1 standard conversation")
    await expect(page.get_by_role("dialog")).to_contain_text("set never to expire")
    assert await api.list_all("/v1/cleanups") == []

    await confirm_dialog(page, "Delete")
    await expect(get_panel(page, "Cleanups")).to_contain_text("1 of 1done")
    assert await list_conversation_ids(api) == ["brief", "new"]


@parametrize_viewports
async def test_click_on_stop_survives_a_poll_between_press_and_release(stack, api, page, running_cleanup_id):
    await open_console(page, api, "deletion")
    stop_button = get_button(page, "Stop")
    await stop_button.hover()
    await page.mouse.down()
    initial_box = await stop_button.bounding_box()

    await stack.database.execute("UPDATE turnkeep.cleanups SET done = 99999 WHERE id = $1", running_cleanup_id)
    await expect(get_panel(page, "Cleanups")).to_contain_text("99,999 of 100,000")
    await expect(stop_button).to_be_focused()
    await expect(stop_button).to_be_in_viewport(ratio=0.9)
    assert await stop_button.bounding_box() == initial_box
    await assert_no_horizontal_overflow(page)

    await page.mouse.up()
    await expect(get_panel(page, "Cleanups")).to_contain_text("cancelled")
    await expect(get_panel(page, "Cleanups")).to_be_focused()
