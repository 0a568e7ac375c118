// The Overview page: job status, activity charts and dead letters.

import {
  renderError,
  renderId,
  renderMutedText,
  renderPanel,
  renderTable,
  renderTime,
  renderWarning,
} from "../../components/elements.js";
import { getEventValue, renderActionButton, renderField, renderSelect } from "../../components/forms.js";
import { renderPagedList, renderResource } from "../../components/resources.js";
import { showToast } from "../../components/toast.js";
import { encodePath, sendRequest } from "../../lib/api.js";
import { formatCount, formatDuration, formatNumber } from "../../lib/format.js";
import { PagedResource, Resource, refreshAllResources } from "../../lib/resource.js";
import { buildUrl } from "../../lib/router.js";
import { defineComponent, tags } from "../../lib/view.js";
import { BarChart, MAX_AGGREGATION, SUM_AGGREGATION } from "./chart.js";

const { a, b, div, h1, h2, section } = tags;

const getPollInterval = () => 5_000;

/** @type {Omit<import("./chart.js").ChartProps, "points">[]} */
const CHARTS = [
  {
    title: "Traffic",
    series: [
      { label: "served", color: "teal", getValue: (point) => point.requests - point.errors },
      { label: "failed (5xx)", color: "red", getValue: (point) => point.errors },
    ],
    aggregation: SUM_AGGREGATION,
  },
  {
    title: "Backlog",
    series: [{ label: "conversations due", color: "amber", getValue: (point) => point.backlog }],
    aggregation: MAX_AGGREGATION,
  },
  {
    title: "Chat model tokens",
    series: [
      { label: "prompt", color: "teal", getValue: (point) => point.chat_prompt_tokens },
      { label: "completion", color: "amber", getValue: (point) => point.chat_completion_tokens },
    ],
    aggregation: SUM_AGGREGATION,
  },
  {
    title: "Memory model tokens",
    series: [
      { label: "prompt", color: "teal", getValue: (point) => point.prompt_tokens },
      { label: "completion", color: "amber", getValue: (point) => point.completion_tokens },
    ],
    aggregation: SUM_AGGREGATION,
  },
];

export const renderOverviewPage = () => OverviewPage({});

const OverviewPage = defineComponent((_props, ownerSignal) => {
  let periodMinutes = "60";
  /** @type {Resource<Api.Backlog>} */
  const backlog = new Resource(ownerSignal, (signal) => sendRequest("GET", "jobs", { signal }), getPollInterval);
  /** @type {Resource<Api.ActivityHistory>} */
  const activity = new Resource(
    ownerSignal,
    (signal) => sendRequest("GET", "activity", { query: { minutes: periodMinutes }, signal }),
    getPollInterval,
  );
  /** @type {PagedResource<Api.DeadLetter>} */
  const deadLetters = new PagedResource(
    ownerSignal,
    () => ({ path: "jobs/dead-letters", query: { limit: 20 } }),
    getPollInterval,
  );

  /** @param {Event} event */
  function changePeriod(event) {
    periodMinutes = getEventValue(event);
    activity.reload();
  }

  return () =>
    div(
      { class: "stack" },
      div(
        { class: "section-header" },
        h1({}, "Overview"),
        renderField(
          "Period",
          renderSelect({ "Last hour": 60, "Last 6 hours": 360, "Last day": 1440 }, { onchange: changePeriod }),
        ),
      ),
      renderResource(backlog, renderBacklog),
      renderResource(activity, renderCharts),
      renderPanel(
        "Dead letter queue",
        Boolean(deadLetters.data?.data.length) && renderRetryButton("Retry all", "jobs/dead-letters/retry"),
        renderPagedList(
          deadLetters,
          "No dead letters. A turn is listed here when a job keeps failing on it.",
          renderDeadLetters,
        ),
      ),
    );
});

/** @param {Api.Backlog} backlog */
function renderBacklog(backlog) {
  const {
    workers: workerCount,
    due: dueCount,
    dead_letters: deadLetterCount,
    pending_erasures: erasureCount,
    failures,
  } = backlog;
  const idleText = backlog.waiting_for_idleness
    ? `${formatNumber(backlog.waiting_for_idleness)} scheduled to run when idle`
    : "Memory is up to date";
  /** @param {number} seconds */
  const formatWait = (seconds) => `Longest wait: ${formatDuration(seconds)}`;
  return [
    div(
      { class: "metric-grid" },
      renderMetric("Workers", workerCount, workerCount ? "Running" : "Start one with: turnkeep worker", !workerCount),
      renderMetric(
        "Conversations due",
        dueCount,
        dueCount ? formatWait(backlog.age_seconds) : idleText,
        failures.length > 0,
      ),
      renderMetric(
        "Dead letters",
        deadLetterCount,
        deadLetterCount ? "Turns skipped after repeated failures" : "No skipped turns",
        deadLetterCount > 0,
      ),
      renderMetric(
        "Pending erasures",
        erasureCount,
        erasureCount ? formatWait(backlog.erasure_age_seconds) : "All erasures are complete",
        false,
      ),
    ),
    failures.map(({ job, conversations: conversationCount, cause, outage: isOutage }) => {
      const text = `The ${job} job is failing for ${formatCount(conversationCount, "conversation")}`;
      return isOutage
        ? renderError(`${text}, and is retried until the model recovers. Cause: ${cause}`)
        : renderWarning(`${text}. A turn that keeps failing becomes a dead letter. Cause: ${cause}`);
    }),
  ];
}

/**
 * @param {string} label
 * @param {number} value
 * @param {string} description
 * @param {boolean} hasError
 */
const renderMetric = (label, value, description, hasError) =>
  section(
    { class: hasError ? "panel metric error" : "panel metric", "aria-label": label },
    h2({}, label),
    b({}, formatNumber(value)),
    renderMutedText(description),
  );

/** @param {Api.ActivityHistory} activity */
const renderCharts = ({ points, step_seconds: stepSeconds }) =>
  div(
    { class: "two-column-grid" },
    CHARTS.map((chart) =>
      renderPanel(
        chart.title,
        renderMutedText(`per ${stepSeconds === 60 ? "minute" : formatDuration(stepSeconds)}`),
        BarChart({ ...chart, points }),
      ),
    ),
  );

/** @param {Api.DeadLetter[]} deadLetters */
const renderDeadLetters = (deadLetters) =>
  renderTable(
    ["User", "Turn", "Job", "Cause", "Failed", "Action"],
    deadLetters.map(({ id, user: userId, conversation, seq, job, cause, failed_at: failedAt }) => ({
      key: id,
      cells: [
        a({ href: buildUrl("user", { id: userId }) }, renderId(userId)),
        a({ href: buildUrl("user", { id: userId, conversation, turn: seq }) }, renderId(conversation), ` #${seq}`),
        job,
        cause,
        renderTime(failedAt),
        renderRetryButton("Retry", encodePath`jobs/dead-letters/${id}/retry`),
      ],
    })),
  );

/**
 * @param {string} text
 * @param {string} path
 */
const renderRetryButton = (text, path) =>
  renderActionButton(text, async () => {
    /** @type {Api.RetryResult} */
    const { retried: retriedCount } = await sendRequest("POST", path);
    showToast(
      retriedCount ? `Retrying ${formatCount(retriedCount, "dead letter")}.` : "No dead letter was left to retry.",
    );
    refreshAllResources();
  });
