// Bulk cleanups: the form that previews and starts one, and the list with their progress.

import { showDialog } from "../../components/dialog.js";
import { renderBadge, renderButton, renderPanel, renderTable, renderTime } from "../../components/elements.js";
import {
  Form,
  renderActionButton,
  renderField,
  renderInput,
  renderSelect,
  renderSubmitButton,
} from "../../components/forms.js";
import { renderPagedList } from "../../components/resources.js";
import { showToast } from "../../components/toast.js";
import { ApiError, encodePath, sendRequest } from "../../lib/api.js";
import { formatCount, formatDateTime, formatNumber } from "../../lib/format.js";
import { PagedResource, refreshAllResources } from "../../lib/resource.js";
import { defineComponent, tags } from "../../lib/view.js";

/** @typedef {{ filters: { idle_seconds: number, tier?: string }, requestTimeMs: number, result: Api.Cleanup }} Preview */

const { div, p, progress, span } = tags;

const NEVER_EXPIRE_WARNING = "A cleanup ignores TTLs, so it also deletes conversations that are set never to expire.";
const BADGE_VARIANTS_BY_STATUS = /** @type {const} */ ({
  preview: "",
  running: "warning",
  done: "success",
  cancelled: "",
});

export const NewCleanupPanel = defineComponent(() => {
  /** @type {Preview | undefined} */
  let preview;
  let editCount = 0;

  function discardPreview() {
    preview = undefined;
    editCount += 1;
  }

  /** @param {import("../../components/forms.js").FieldReader} readField */
  async function loadPreview(readField) {
    discardPreview();
    const [initialEditCount, requestTimeMs] = [editCount, Date.now()];
    const filters = {
      idle_seconds: Number(readField("duration")) * Number(readField("unit")),
      tier: readField("tier") || undefined,
    };
    /** @type {Api.Cleanup} */
    const result = await sendRequest("POST", "cleanups", { body: filters });
    if (editCount === initialEditCount) preview = { filters, requestTimeMs, result };
  }

  /** @param {Preview} confirmedPreview */
  function confirmCleanup(confirmedPreview) {
    showDialog({
      title: "Run this cleanup?",
      content: [
        p({}, `This deletes ${describeMatches(confirmedPreview.result)}. ${NEVER_EXPIRE_WARNING}`),
        p({ class: "muted" }, "This action cannot be undone."),
      ],
      action: {
        label: "Delete",
        isDestructive: true,
        async run() {
          await startCleanup(confirmedPreview);
          discardPreview();
          return "The cleanup has started.";
        },
      },
    });
  }

  /** @param {Preview} shownPreview */
  function renderPreview(shownPreview) {
    const hasMatches = shownPreview.result.matched > 0;
    return div(
      { class: "notice warning cleanup-preview" },
      span({}, `Found ${describeMatches(shownPreview.result)}. `, hasMatches && NEVER_EXPIRE_WARNING),
      hasMatches && renderButton("Run…", () => confirmCleanup(shownPreview), { class: "danger" }),
    );
  }

  return () =>
    renderPanel(
      "New cleanup",
      null,
      p({ class: "muted" }, "Deletes the idle conversations of all users. A preview is required."),
      Form({
        onSubmit: loadPreview,
        onInput: discardPreview,
        content: [
          renderField("Idle for", renderInput({ type: "number", name: "duration", min: 1, value: 30, required: true })),
          renderField("Unit", renderSelect({ days: 86_400, hours: 3_600, minutes: 60 }, { name: "unit" })),
          renderField(
            "Tier",
            renderSelect({ Both: "", Temporary: "temporary", Standard: "standard" }, { name: "tier" }),
          ),
          renderSubmitButton("Preview"),
        ],
      }),
      div({ "aria-live": "polite" }, preview && renderPreview(preview)),
    );
});

/** @param {Api.Cleanup} cleanup */
const describeMatches = ({ matched: matchCount, tier, idle_since: idleSince }) =>
  `${formatCount(matchCount, tier ? `${tier} conversation` : "conversation")} with no write since ${formatDateTime(idleSince)}`;

/** @param {Preview} preview */
async function startCleanup({ filters, requestTimeMs, result }) {
  // Add the time elapsed since the preview to keep its cutoff. Otherwise, conversations that became idle after the
  // preview would raise the match count above `max_matched`.
  const idleSeconds = filters.idle_seconds + Math.ceil((Date.now() - requestTimeMs) / 1000);
  try {
    await sendRequest("POST", "cleanups", {
      body: { ...filters, idle_seconds: idleSeconds, max_matched: result.matched, dry_run: false },
    });
  } catch (error) {
    if (!(error instanceof ApiError && error.code === "max_matched_exceeded")) throw error;
    throw new Error("More conversations match than in the preview, so nothing was deleted. Preview the cleanup again.");
  }
}

export const CleanupList = defineComponent((_props, signal) => {
  /** @type {PagedResource<Api.Cleanup>} */
  const cleanups = new PagedResource(
    signal,
    () => ({ path: "cleanups", query: { limit: 5 } }),
    (items) => (items.some(({ status }) => status === "running") ? 500 : 10_000),
  );
  return () =>
    renderPanel(
      "Cleanups",
      null,
      renderPagedList(cleanups, "No cleanups.", (items) =>
        renderTable(["Started", "Idle since", "Tier", "Progress", "Status"], items.map(buildCleanupRow)),
      ),
    );
});

/** @param {Api.Cleanup} cleanup */
const buildCleanupRow = ({ id, status, matched: matchCount, done: doneCount, ...cleanup }) => ({
  key: id,
  cells: [
    renderTime(cleanup.requested_at),
    renderTime(cleanup.idle_since),
    cleanup.tier ?? "both",
    div(
      { class: "cleanup-progress" },
      progress({ value: doneCount, max: matchCount || 1, "aria-label": "Progress" }),
      `${formatNumber(doneCount)} of ${formatNumber(matchCount)}`,
    ),
    div(
      { class: "row" },
      renderBadge(status, BADGE_VARIANTS_BY_STATUS[status]),
      status === "running" && renderActionButton("Stop", () => stopCleanup(id), { class: "danger" }),
    ),
  ],
});

/** @param {string} cleanupId */
async function stopCleanup(cleanupId) {
  /** @type {Api.Cleanup} */
  const { status } = await sendRequest("DELETE", encodePath`cleanups/${cleanupId}`);
  showToast(status === "cancelled" ? "The cleanup has stopped." : "The cleanup had already finished.");
  refreshAllResources();
}
