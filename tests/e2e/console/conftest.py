import pytest
from playwright.async_api import async_playwright

from tests.support.browser import DESKTOP_VIEWPORT
from tests.support.programs import require_program
from tests.support.waiting import TIMEOUT_SECONDS


@pytest.fixture(scope="session")
async def browser():
    chromium = require_program("chromium", "TURNKEEP_TEST_BROWSER", "The console in a browser")
    async with async_playwright() as playwright, await playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def viewport():
    return DESKTOP_VIEWPORT


@pytest.fixture
async def page(browser, api, viewport):
    """A script error, a CSP violation or a cross-origin request fails the test."""
    violations = []
    async with await browser.new_context(viewport=viewport) as context:
        context.set_default_timeout(1000 * TIMEOUT_SECONDS)
        await context.clock.install()
        page = await context.new_page()
        page.on("pageerror", lambda error: violations.append(error))
        page.on(
            "console", lambda message: "Content Security Policy" in message.text and violations.append(message.text)
        )
        page.on("request", lambda request: request.url.startswith(api.url) or violations.append(request.url))
        yield page
        await page.unroute_all(behavior="ignoreErrors")
    assert violations == []
