// Small presentational elements that all pages share.

import { formatDateTime, formatNumber } from "../lib/format.js";
import { defineComponent, tags } from "../lib/view.js";

/** @import { Attributes, Child, Key } from "../lib/view.js" */

const { bdi, button, div, h2, p, pre, section, span, table, tbody, td, th, thead, time, tr } = tags;

const MAX_COLLAPSED_TEXT_LENGTH = 2_000;

/**
 * @param {string} title
 * @param {Child} toolbar
 * @param {Child[]} children
 */
export const renderPanel = (title, toolbar, ...children) =>
  section(
    { class: "panel", "aria-label": title, tabindex: -1 },
    div({ class: "section-header" }, h2({}, title), toolbar),
    children,
  );

/** @param {Child[]} children */
export const renderEmptyState = (...children) => p({ class: "empty-state" }, children);

/** @param {Child[]} children */
export const renderMutedText = (...children) => span({ class: "muted" }, children);

/** @param {Child[]} children */
export const renderError = (...children) => p({ class: "notice error", role: "alert" }, children);

/** @param {Child[]} children */
export const renderWarning = (...children) => p({ class: "notice warning" }, children);

/**
 * @param {Child} content
 * @param {"" | "success" | "warning" | "error"} [variant]
 */
export const renderBadge = (content, variant = "") => span({ class: `badge ${variant}` }, content);

/**
 * <bdi> stops right-to-left characters in `id` from reordering the surrounding text.
 * @param {string} id
 */
export const renderId = (id) => bdi({}, id);

/** @param {string | null | undefined} agent */
export const renderAgentBadge = (agent) => agent && renderBadge(["agent ", renderId(agent)]);

/** @param {string} timestamp */
export const renderTime = (timestamp) => time({ datetime: timestamp, title: timestamp }, formatDateTime(timestamp));

/**
 * @param {Child} label
 * @param {() => unknown} onClick
 * @param {Attributes} [attributes]
 */
export const renderButton = (label, onClick, attributes) =>
  button({ type: "button", onclick: onClick, ...attributes }, label);

/**
 * On a narrow screen, each row becomes a card whose cells are labelled with `data-label`.
 * @param {string[]} headers
 * @param {{ key: Key, cells: Child[] }[]} rows
 */
export const renderTable = (headers, rows) =>
  table(
    {},
    thead(
      {},
      tr(
        {},
        headers.map((header) => th({ scope: "col" }, header)),
      ),
    ),
    tbody(
      {},
      rows.map(({ key, cells }) =>
        tr(
          { key },
          cells.map((cell, index) => td({ "data-label": headers[index] }, div({}, cell))),
        ),
      ),
    ),
  );

// Layout of megabytes of text would block the main thread, so long text is truncated until the user expands it.
const ExpandableText = defineComponent((/** @type {{ text: string }} */ props) => {
  let isExpanded = false;
  function expandText() {
    isExpanded = true;
  }
  return () =>
    span(
      { class: "text", dir: "auto", tabindex: -1 },
      isExpanded
        ? props.text
        : [
            `${props.text.slice(0, MAX_COLLAPSED_TEXT_LENGTH)}… `,
            renderButton(`Show all ${formatNumber(props.text.length)} characters`, expandText, { class: "link" }),
          ],
    );
});

/**
 * Render text that a user or a model wrote.
 * @param {string} text
 */
export const renderText = (text) =>
  text.length > MAX_COLLAPSED_TEXT_LENGTH ? ExpandableText({ text }) : span({ class: "text", dir: "auto" }, text);

/** @param {unknown} value */
export const renderJson = (value) => pre({ tabindex: 0 }, renderText(JSON.stringify(value, null, 2)));
