// The list of one webhook's deliveries.

import { showDialog } from "../../components/dialog.js";
import {
  renderBadge,
  renderButton,
  renderId,
  renderJson,
  renderMutedText,
  renderPanel,
  renderTable,
  renderTime,
  renderWarning,
} from "../../components/elements.js";
import { getEventValue, renderActionButton, renderField, renderSelect } from "../../components/forms.js";
import { renderPagedList } from "../../components/resources.js";
import { showToast } from "../../components/toast.js";
import { encodePath, sendRequest } from "../../lib/api.js";
import { formatCount, formatNumber } from "../../lib/format.js";
import { PagedResource, refreshAllResources } from "../../lib/resource.js";
import { defineComponent, tags } from "../../lib/view.js";

const { code, div } = tags;

const POLL_INTERVAL_MS = 2_000;
const HEADERS = ["Event", "Created", "Attempts", "Last result", "Status"];
const STATUSES_BY_LABEL = { All: "", Pending: "pending", Failed: "failed", Delivered: "delivered" };
const BADGE_VARIANTS_BY_STATUS = /** @type {const} */ ({ pending: "warning", delivered: "success", failed: "error" });

export const DeliveryList = defineComponent((/** @type {{ webhook: Api.Webhook }} */ props, signal) => {
  const path = encodePath`webhooks/${props.webhook.id}/deliveries`;
  let status = "";
  /** @type {PagedResource<Api.WebhookDelivery>} */
  const deliveries = new PagedResource(
    signal,
    () => ({ path, query: { status: status || null, limit: 20 } }),
    () => POLL_INTERVAL_MS,
  );

  /** @param {Event} event */
  function filterDeliveries(event) {
    status = getEventValue(event);
    deliveries.reload();
  }

  return () => {
    const { url, disabled_at: disabledAt, pending_count: pendingCount, failed_count: failedCount } = props.webhook;
    return renderPanel(
      "Deliveries",
      renderField("Status", renderSelect(STATUSES_BY_LABEL, { onchange: filterDeliveries })),
      div(
        { class: "section-header" },
        renderId(url),
        Boolean(disabledAt || pendingCount || failedCount) &&
          renderActionButton("Retry all", () => retryDeliveries(path)),
      ),
      disabledAt && renderWarning("The endpoint responded with 410, so it gets no new events. A retry enables it."),
      renderPagedList(deliveries, "No deliveries.", (items) =>
        renderTable(
          HEADERS,
          items.map((delivery) => buildDeliveryRow(path, delivery)),
        ),
      ),
    );
  };
});

/**
 * @param {string} listPath
 * @param {Api.WebhookDelivery} delivery
 */
function buildDeliveryRow(listPath, delivery) {
  const { id, status, error, response_status: responseStatus, next_attempt_at: nextAttemptAt } = delivery;
  const showDelivery = () => showDialog({ title: "Delivery", content: renderJson(delivery) });
  return {
    key: id,
    cells: [
      renderButton(code({}, delivery.event), showDelivery, { class: "link", title: id }),
      renderTime(delivery.created_at),
      formatNumber(delivery.attempt_count),
      [
        error ?? (responseStatus ? `HTTP ${responseStatus}` : renderMutedText("none yet")),
        error && nextAttemptAt && div({ class: "muted" }, "Next attempt: ", renderTime(nextAttemptAt)),
      ],
      div(
        { class: "row" },
        renderBadge(status, BADGE_VARIANTS_BY_STATUS[status]),
        error && renderActionButton("Retry", () => retryDeliveries(listPath + encodePath`/${id}`)),
      ),
    ],
  };
}

/** @param {string} path The path of one delivery, or of all. */
async function retryDeliveries(path) {
  /** @type {Api.RetryResult} */
  const { retried: retriedCount } = await sendRequest("POST", `${path}/retry`);
  showToast(`Retrying ${formatCount(retriedCount, "event")}.`);
  refreshAllResources();
}
