"""Drives the console in Chromium."""

from urllib.parse import urlencode

import pytest
from playwright.async_api import expect

from tests.support.waiting import TIMEOUT_SECONDS

expect.set_options(timeout=1000 * TIMEOUT_SECONDS)

DESKTOP_VIEWPORT = {"width": 1360, "height": 900}
PHONE_VIEWPORT = {"width": 390, "height": 844}

parametrize_viewports = pytest.mark.parametrize(
    "viewport", [DESKTOP_VIEWPORT, PHONE_VIEWPORT], ids=["desktop", "phone"]
)


async def open_console(page, api, route, **query):
    """Open `route` with the admin key of `api`, without the sign-in form."""
    await page.add_init_script(f"sessionStorage.setItem('turnkeep-key', '{api.key}')")
    await page.goto(f"{api.url}/console#{route}?{urlencode(query)}")


async def submit_text(field, text):
    await field.fill(text)
    await field.press("Enter")


def get_panel(page, title):
    return page.get_by_role("region", name=title, exact=True)


def get_button(container, name):
    return container.get_by_role("button", name=name, exact=True)


async def press_button(container, name):
    await get_button(container, name).press("Enter")


async def confirm_dialog(page, button_name):
    await press_button(page.get_by_role("dialog"), button_name)
    await expect(page.locator("dialog")).to_have_count(0)


async def fire_timers(page):
    """Run each pending poll, retry and timeout once, without waiting for its delay."""
    await page.clock.fast_forward(11_000)


async def assert_no_horizontal_overflow(page):
    assert await page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
