"""Signing in, outages, and the API reference."""

from playwright.async_api import expect

from tests.support.browser import fire_timers, get_panel, open_console, press_button, submit_text
from tests.support.waiting import wait_until


async def test_sign_in_requires_an_admin_key_and_a_revoked_key_signs_out(stack, api, page):
    await page.goto(f"{api.url}/console#user")
    errors_by_key = {
        "tk_wrong": "unknown or revoked",
        "密钥": "only printable ASCII",
        await stack.create_key(api.tenant, "app"): "admin key",
    }
    for key, expected_error in errors_by_key.items():
        await submit_text(page.get_by_label("Admin key"), key)
        await expect(page.get_by_role("alert")).to_contain_text(expected_error)
    assert await page.evaluate("sessionStorage.length") == 0

    await submit_text(page.get_by_label("Admin key"), api.key)
    await expect(page.locator("#tenant")).to_have_text(api.tenant.name)
    await expect(page.get_by_text("No users.")).to_be_visible()
    await page.evaluate("sessionStorage.setItem(sessionStorage.key(0), 'tk_revoked')")
    await expect(page.get_by_role("alert").filter(has_text="unknown or revoked")).to_be_visible()
    await expect(page.get_by_label("Admin key")).to_be_focused()

    await submit_text(page.get_by_label("Admin key"), api.key)
    await press_button(page, "Sign out")
    await expect(page.get_by_role("alert")).to_have_count(0)
    assert await page.evaluate("sessionStorage.length + localStorage.length + document.cookie.length") == 0


async def test_failed_request_shows_an_error_instead_of_an_empty_state_and_is_retried(api, page):
    await page.route("**/memories?*", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
    await open_console(page, api, "user", id="ann")
    await expect(get_panel(page, "Memories").get_by_role("alert")).to_contain_text("The gateway returned HTTP 502.")
    await expect(get_panel(page, "Memories")).not_to_contain_text("No memories")
    await page.unroute_all()
    await fire_timers(page)
    await expect(get_panel(page, "Memories")).to_contain_text("No memories")


async def test_user_page_that_opens_during_an_outage_recovers_by_itself(api, page):
    await api.append_exchange("hello")
    await page.route("**/v1/**", lambda route: route.abort())
    await open_console(page, api, "user", id="ann")
    await expect(get_panel(page, "Conversations")).to_contain_text("The gateway is unreachable.")
    await page.unroute_all()
    await fire_timers(page)
    for title in ("Conversations", "Conversation", "Next prompt"):
        await expect(get_panel(page, title)).to_contain_text("hello")
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_hung_gateway_is_reported_within_seconds_and_data_is_reloaded_afterwards(api, page):
    await api.append_exchange("hello")
    await open_console(page, api, "user", id="ann")
    await expect(get_panel(page, "Conversation")).to_contain_text("hello")
    hung_routes = []
    await page.route("**/v1/tenant?*", lambda route: hung_routes.append(route))
    await page.clock.fast_forward(2_000)
    await wait_until(lambda: hung_routes)
    await page.clock.fast_forward(4_000)
    await expect(page.locator(".outage-banner")).to_contain_text("The gateway did not respond within 4 s.")
    await expect(get_panel(page, "Conversation")).to_contain_text("hello")

    await api.append_exchange("written during the outage")
    await page.unroute_all(behavior="ignoreErrors")
    await fire_timers(page)
    await expect(get_panel(page, "Conversation")).to_contain_text("written during the outage")
    await expect(page.locator(".outage-banner")).to_have_count(0)


async def test_api_reference_sends_a_request_without_a_third_party_resource(api, page):
    await page.goto(f"{api.url}/docs")
    operation = page.locator(".opblock", has_text="/healthz")
    await operation.get_by_role("button").first.click()
    await operation.get_by_role("button", name="Try it out").click()
    await operation.get_by_role("button", name="Execute").click()
    await expect(operation.locator(".live-responses-table")).to_contain_text('"status": "ok"')
