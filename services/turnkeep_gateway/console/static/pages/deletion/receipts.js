// The list of erasure receipts.

import { showDialog } from "../../components/dialog.js";
import {
  renderBadge,
  renderButton,
  renderJson,
  renderMutedText,
  renderPanel,
  renderTable,
  renderTime,
} from "../../components/elements.js";
import { Form, renderInput, renderSubmitButton } from "../../components/forms.js";
import { renderPagedList } from "../../components/resources.js";
import { formatNumber } from "../../lib/format.js";
import { PagedResource } from "../../lib/resource.js";
import { defineComponent, tags } from "../../lib/view.js";

const { code } = tags;

const SHORT_ID_LENGTH = 8;
const HEADERS = ["Receipt", "Requested", "By key", "Scope", "Removed", "Remaining", "Status"];

export const ReceiptList = defineComponent((/** @type {{ userId: string }} */ props, signal) => {
  let userId = props.userId;
  /** @type {PagedResource<Api.Receipt>} */
  const receipts = new PagedResource(
    signal,
    () => ({ path: "erasures", query: { user: userId || null, limit: 20 } }),
    (items) => (items.some(({ status }) => status === "pending") ? 500 : 10_000),
  );

  /** @param {import("../../components/forms.js").FieldReader} readField */
  function filterReceipts(readField) {
    userId = readField("user");
    return receipts.reload();
  }

  return () =>
    renderPanel(
      "Receipts",
      Form({
        onSubmit: filterReceipts,
        content: [
          renderInput({
            type: "search",
            name: "user",
            value: props.userId,
            "aria-label": "Filter receipts by user id",
            placeholder: "User id",
          }),
          renderSubmitButton("Filter"),
        ],
      }),
      renderPagedList(
        receipts,
        userId
          ? "No receipts for this user."
          : "No receipts. Each erasure creates one. It contains no plaintext id or message.",
        (items) => renderTable(HEADERS, items.map(buildReceiptRow)),
      ),
    );
});

/** @param {Api.Receipt} receipt */
function buildReceiptRow(receipt) {
  const { id, scope, reason, status, remaining: remainingCount, requested_by: keyId } = receipt;
  const removedText = Object.entries(receipt.removed)
    .filter(([, count]) => count)
    .map(([recordType, count]) => `${recordType.replaceAll("_", " ")}: ${formatNumber(count)}`)
    .join(", ");
  const showReceipt = () => showDialog({ title: "Receipt", content: renderJson(receipt) });
  return {
    key: id,
    cells: [
      renderButton(code({}, id.slice(0, SHORT_ID_LENGTH)), showReceipt, { class: "link", title: id }),
      renderTime(receipt.requested_at),
      keyId ? code({}, keyId) : renderMutedText("none"),
      [scope === "facts" ? "memories" : scope, reason !== "requested" && renderMutedText(` (${reason})`)],
      removedText || renderMutedText(status === "done" ? "no records" : "none yet"),
      remainingCount === null ? renderMutedText("not counted yet") : formatNumber(remainingCount),
      renderBadge(status, status === "done" ? "success" : "warning"),
    ],
  };
}
