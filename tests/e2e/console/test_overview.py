"""The Overview page: charts, failing jobs and dead letters."""

import re

from playwright.async_api import expect

from tests.support.api import build_user_message
from tests.support.browser import (
    assert_no_horizontal_overflow,
    fire_timers,
    get_panel,
    open_console,
    parametrize_viewports,
    press_button,
)
from tests.support.dead_letters import create_dead_letter
from tests.support.provider import CHAT_MODEL
from tests.support.waiting import wait_until


async def list_failures(api):
    return (await api.request_json("GET", "/v1/jobs"))["failures"]


@parametrize_viewports
async def test_overview_plots_traffic_and_retries_a_dead_letter(stack, api, provider, page):
    await create_dead_letter(api, provider)
    await stack.database.execute(
        "INSERT INTO turnkeep.activity VALUES ($1, now() - interval '3 hours', 1500, 300, 0, 0, 7)", api.tenant.id
    )
    await open_console(page, api, "overview")
    await expect(get_panel(page, "Traffic")).to_contain_text("served0 failed")
    await page.get_by_label("Period").select_option("Last 6 hours")
    await expect(get_panel(page, "Traffic")).to_contain_text("300 failed")
    await expect(get_panel(page, "Backlog")).to_contain_text("7 conversations due")
    await get_panel(page, "Backlog").get_by_role("img").press("Home")
    await expect(get_panel(page, "Backlog")).to_contain_text(re.compile(r"\d\d:\d\d0 conversations due"))
    await expect(get_panel(page, "Dead letter queue")).to_contain_text("chat #1")
    await assert_no_horizontal_overflow(page)

    await press_button(get_panel(page, "Dead letter queue"), "Retry")
    await expect(page.get_by_role("status")).to_have_text("Retrying 1 dead letter.")
    await api.flush_user()
    assert await api.list_facts() == [("city", "Lisbon")]


async def test_token_charts_show_the_usage_that_the_provider_reported(api, provider, page):
    """The scripted provider reports one prompt token and one completion token for each call."""
    for text in ("I live in Lisbon.", "Call me Ann.", "I like tea."):
        body = {"model": CHAT_MODEL, "messages": [build_user_message(text)]}
        headers = {"X-User-Id": "ann", "X-Conversation-Id": "chat"}
        await api.request_json("POST", "/v1/chat/completions", body, headers=headers)
    await api.flush_user()
    memory_call_count = len(provider.extraction.calls)
    assert memory_call_count > 0

    await open_console(page, api, "overview")
    for title, token_count in {"Chat model tokens": 3, "Memory model tokens": memory_call_count}.items():
        chart = get_panel(page, title)
        await expect(chart).to_contain_text(f"Total{token_count} prompt{token_count} completion")
        await expect(chart.locator("rect[data-color]").first).to_be_visible()


async def test_model_outage_shows_a_banner_until_the_model_recovers(api, provider, page):
    provider.start_outage()
    await api.append_exchange("Call me Ann.")
    (failure,) = await wait_until(lambda: list_failures(api))
    await open_console(page, api, "overview")
    banner = page.get_by_role("alert").filter(has_text="The extract job is failing for 1 conversation")
    await expect(banner).to_contain_text(failure["cause"])
    await expect(banner).to_contain_text("retried until the model recovers")

    provider.end_outage()
    await api.flush_user()
    await fire_timers(page)
    await expect(get_panel(page, "Conversations due")).to_contain_text("Memory is up to date")
    await expect(banner).to_have_count(0)


async def test_input_that_the_model_fails_on_shows_a_warning(api, provider, page):
    provider.extraction.responder = lambda call: "no JSON here"
    gate = provider.extraction.hold_calls()
    await api.append_exchange("Call me Ann.")
    # Admit one call at a time, so that the turn cannot become a dead letter before the page has loaded.
    while await gate.wait_for_calls() and all(failure["outage"] for failure in await list_failures(api)):
        previous_gate, gate = gate, provider.extraction.hold_calls()
        previous_gate.release()

    await open_console(page, api, "overview")
    await expect(page.get_by_text("The extract job is failing")).to_contain_text("becomes a dead letter")
