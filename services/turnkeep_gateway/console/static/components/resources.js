// Renders the loading, error and content states of a resource.

import { tags } from "../lib/view.js";
import { renderButton, renderEmptyState, renderError } from "./elements.js";
import { renderActionButton } from "./forms.js";

/** @import { PagedResource, Resource } from "../lib/resource.js" */
/** @import { Child } from "../lib/view.js" */

const { div, p } = tags;

/**
 * After a transient error, the last data stays displayed and is marked as stale.
 * @template Data
 * @param {Resource<Data>} resource
 * @param {(data: Data) => Child} renderData
 */
export function renderResource(resource, renderData) {
  const { data, errorMessage } = resource;
  const hasData = data !== undefined;
  return div(
    { class: errorMessage && hasData ? "resource stale" : "resource" },
    errorMessage &&
      renderError(
        errorMessage,
        " ",
        renderButton("Retry", () => resource.refresh(), { class: "link" }),
      ),
    hasData ? renderData(data) : !errorMessage && p({ class: "empty-state" }, "Loading…"),
  );
}

/**
 * @template Item
 * @param {PagedResource<Item>} resource
 * @param {string} emptyText
 * @param {(items: Item[]) => Child} renderItems
 */
export const renderPagedList = (resource, emptyText, renderItems) =>
  renderResource(resource, ({ data: items, next: nextCursor }) => [
    items.length ? renderItems(items) : !nextCursor && renderEmptyState(emptyText),
    nextCursor && renderActionButton("Show more", () => resource.loadNextPage(), { class: "link centered" }),
  ]);
