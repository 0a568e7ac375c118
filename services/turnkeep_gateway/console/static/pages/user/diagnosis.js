// The findings that explain why memory is missing from the user's prompts.

import { renderBadge, renderPanel } from "../../components/elements.js";
import { renderResource } from "../../components/resources.js";
import { encodePath, sendRequest } from "../../lib/api.js";
import { formatCount } from "../../lib/format.js";
import { Resource, refreshAllResources } from "../../lib/resource.js";
import { defineComponent, tags } from "../../lib/view.js";

const { details, div, li, p, summary, ul } = tags;

const POLL_INTERVAL_MS = 5_000;
const BADGE_VARIANTS_BY_LEVEL = /** @type {const} */ ({
  ok: "success",
  note: "",
  warning: "warning",
  failure: "error",
});

/** @param {Api.Page<Api.Finding>} page */
const hasRunningJobs = (page) => page.data.some(({ code }) => code === "under_way");

/**
 * A null `conversationId` diagnoses the newest conversation. Requests count toward the user's rate limit, so this panel
 * polls only while jobs are running. It then refreshes the page, because they can change the memories and the summary.
 */
export const DiagnosisPanel = defineComponent(
  (/** @type {{ userId: string, conversationId: string | null }} */ props, ownerSignal) => {
    let { conversationId } = props;
    /** @type {Resource<Api.Page<Api.Finding>>} */
    const diagnosis = new Resource(
      ownerSignal,
      (signal) =>
        sendRequest("GET", encodePath`users/${props.userId}/diagnosis`, {
          query: { conversation: conversationId },
          signal,
        }),
      (page) => (hasRunningJobs(page) ? POLL_INTERVAL_MS : null),
    );
    let hadRunningJobs = false;

    function refreshAfterJobs() {
      if (!diagnosis.data) return;
      const haveJobsFinished = hadRunningJobs && !hasRunningJobs(diagnosis.data);
      hadRunningJobs = hasRunningJobs(diagnosis.data);
      if (haveJobsFinished) refreshAllResources();
    }

    return () => {
      refreshAfterJobs();
      if (conversationId !== props.conversationId) {
        conversationId = props.conversationId;
        diagnosis.refresh();
      }
      return renderPanel(
        "Diagnosis",
        null,
        renderResource(diagnosis, (page) => renderFindings(page.data)),
      );
    };
  },
);

/**
 * The API lists causes first, then the `ok` finding, then routine notes. If there is a cause, the rest is collapsed.
 * @param {Api.Finding[]} findings
 */
function renderFindings(findings) {
  const okIndex = findings.findIndex(({ level }) => level === "ok");
  const visibleCount = okIndex > 0 ? okIndex : findings.length;
  const collapsedFindings = findings.slice(visibleCount);
  return [
    renderFindingList(findings.slice(0, visibleCount)),
    collapsedFindings.length > 0 &&
      details(
        {},
        summary({}, formatCount(collapsedFindings.length, "more finding")),
        renderFindingList(collapsedFindings),
      ),
  ];
}

/** @param {Api.Finding[]} findings */
const renderFindingList = (findings) =>
  ul(
    { class: "finding-list" },
    findings.map(({ level, text, cure: suggestedFix }) =>
      li(
        {},
        renderBadge(level, BADGE_VARIANTS_BY_LEVEL[level]),
        div({}, text, suggestedFix && p({ class: "muted" }, suggestedFix)),
      ),
    ),
  );
