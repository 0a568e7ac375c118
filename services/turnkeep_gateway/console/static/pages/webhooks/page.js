// The Webhooks page: the tenant's webhooks, and the deliveries of the selected one.

import { showDialog } from "../../components/dialog.js";
import { renderBadge, renderButton, renderId, renderPanel, renderTable } from "../../components/elements.js";
import { renderField, renderInput } from "../../components/forms.js";
import { renderPagedList } from "../../components/resources.js";
import { encodePath, sendRequest } from "../../lib/api.js";
import { formatNumber } from "../../lib/format.js";
import { PagedResource } from "../../lib/resource.js";
import { buildUrl } from "../../lib/router.js";
import { defineComponent, tags } from "../../lib/view.js";
import { DeliveryList } from "./deliveries.js";

const { a, code, div, h1, input, label, p, pre } = tags;

const POLL_INTERVAL_MS = 2_000;
const HEADERS = ["URL", "Events", "Pending", "Failed", "Status"];
/** @type {Api.Webhook["events"]} */
const EVENTS = ["memory.changed", "erasure.completed", "cleanup.completed"];

/** @param {URLSearchParams} query */
export const renderWebhooksPage = (query) => [
  div({ class: "section-header" }, h1({}, "Webhooks")),
  WebhookPanels({ selectedId: query.get("id") }),
];

const WebhookPanels = defineComponent((/** @type {{ selectedId: string | null }} */ props, signal) => {
  /** @type {PagedResource<Api.Webhook>} */
  const webhooks = new PagedResource(
    signal,
    () => ({ path: "webhooks", query: {} }),
    () => POLL_INTERVAL_MS,
  );
  return () => {
    const items = webhooks.data?.data ?? [];
    const selectedWebhook = items.find(({ id }) => id === props.selectedId) ?? items[0];
    return div(
      { class: "stack" },
      renderPanel(
        "Endpoints",
        renderButton("Add…", showCreateDialog),
        renderPagedList(webhooks, "No webhooks. Add one to be notified when memory changes or is erased.", () =>
          renderTable(HEADERS, items.map(buildWebhookRow)),
        ),
      ),
      selectedWebhook && DeliveryList({ webhook: selectedWebhook }, selectedWebhook.id),
    );
  };
});

/** @param {Api.Webhook} webhook */
const buildWebhookRow = (webhook) => ({
  key: webhook.id,
  cells: [
    a({ href: buildUrl("webhooks", { id: webhook.id }) }, renderId(webhook.url)),
    webhook.events.map((event) => div({}, code({}, event))),
    formatNumber(webhook.pending_count),
    formatNumber(webhook.failed_count),
    div(
      { class: "row" },
      webhook.disabled_at ? renderBadge("disabled", "error") : renderBadge("enabled", "success"),
      renderButton("Delete…", () => showDeleteDialog(webhook), { class: "danger" }),
    ),
  ],
});

function showCreateDialog() {
  showDialog({
    title: "Add a webhook",
    content: [
      renderField("URL", renderInput({ type: "url", name: "url", required: true, placeholder: "https://" })),
      EVENTS.map((event) => label({ class: "row" }, input({ type: "checkbox", name: event, checked: true }), event)),
    ],
    action: {
      label: "Add",
      async run(readField) {
        const body = { url: readField("url"), events: EVENTS.filter(readField) };
        if (body.events.length === 0) throw new Error("Select at least one event.");
        /** @type {Api.CreatedWebhook} */
        const { secret } = await sendRequest("POST", "webhooks", { body });
        showDialog({
          title: "Signing secret",
          content: [
            p({}, "Your endpoint verifies each request with this secret. It is shown only once."),
            pre({}, secret),
          ],
        });
        return "The webhook was added.";
      },
    },
  });
}

/** @param {Api.Webhook} webhook */
function showDeleteDialog({ id, url }) {
  showDialog({
    title: "Delete this webhook?",
    content: p({}, renderId(url), " will receive no more events, including those that are pending or have failed."),
    action: {
      label: "Delete",
      isDestructive: true,
      async run() {
        await sendRequest("DELETE", encodePath`webhooks/${id}`);
        return "The webhook was deleted.";
      },
    },
  });
}
