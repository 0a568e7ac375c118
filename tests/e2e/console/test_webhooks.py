"""The Webhooks page. The shared stack allows no non-public host, so every attempt is refused."""

from playwright.async_api import expect

from tests.support.api import USER_PATH
from tests.support.browser import (
    assert_no_horizontal_overflow,
    confirm_dialog,
    get_button,
    get_panel,
    open_console,
    parametrize_viewports,
)
from tests.support.webhook_endpoint import WebhookEndpoint


@parametrize_viewports
async def test_a_webhook_is_added_retried_and_deleted(page, api):
    async with WebhookEndpoint() as endpoint:
        await open_console(page, api, "webhooks")
        await get_button(page, "Add…").click()
        await page.get_by_label("URL").fill(f"{endpoint.url}/{'long' * 40}?name=<b>")
        await page.get_by_label("cleanup.completed").uncheck()
        await get_button(page.get_by_role("dialog"), "Add").click()
        await expect(page.get_by_role("dialog", name="Signing secret")).to_contain_text("whsec_")
        await get_button(page, "Close").click()
        (webhook,) = await api.list_all("/v1/webhooks")
        assert webhook["events"] == ["memory.changed", "erasure.completed"]

        await api.request_json("POST", f"{USER_PATH}/memories", {"text": "Has a cat"})
        deliveries = get_panel(page, "Deliveries")
        await expect(deliveries).to_contain_text("TURNKEEP_WEBHOOK_ALLOWED_HOSTS")
        await assert_no_horizontal_overflow(page)
        await get_button(deliveries, "Retry").click()
        await expect(page.get_by_role("status")).to_have_text("Retrying 1 event.")

        await get_button(page, "Delete…").click()
        await confirm_dialog(page, "Delete")
        await expect(get_panel(page, "Endpoints")).to_contain_text("No webhooks")
