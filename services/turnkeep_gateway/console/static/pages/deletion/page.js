// The Deletion page: erasure requests, bulk cleanups and receipts.

import { tags } from "../../lib/view.js";
import { CleanupList, NewCleanupPanel } from "./cleanups.js";
import { ErasurePanel } from "./erasure-form.js";
import { ReceiptList } from "./receipts.js";

const { div, h1 } = tags;

/** @param {URLSearchParams} query */
export function renderDeletionPage(query) {
  const userId = query.get("user") ?? "";
  return [
    div({ class: "section-header" }, h1({}, "Deletion")),
    div({ class: "two-column-grid" }, ErasurePanel({ userId }), NewCleanupPanel({})),
    CleanupList({}),
    ReceiptList({ userId }),
  ];
}
