// Searches user ids as the operator types. Enter opens the typed id, even if no such user is stored.

import { PagedResource } from "../lib/resource.js";
import { buildUrl, navigateTo } from "../lib/router.js";
import { defineComponent, tags } from "../lib/view.js";
import { renderBadge, renderId } from "./elements.js";
import { Form, getEventValue, renderInput, renderSubmitButton } from "./forms.js";
import { renderPagedList } from "./resources.js";

const { a, div, li, search, ul } = tags;

const DEBOUNCE_DELAY_MS = 150;
const INDEX_OFFSETS_BY_KEY = new Map([
  ["ArrowDown", 1],
  ["ArrowUp", -1],
]);

/** With `isPopup`, the results overlay the page, and only while there is a query. Otherwise all users are listed. */
export const UserSearch = defineComponent((/** @type {{ isPopup: boolean }} */ { isPopup }, signal) => {
  let query = "";
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  let timerId;
  /** @type {PagedResource<Api.User> | undefined} */
  let users;

  function searchUsers() {
    if (users) users.refresh();
    else
      users = new PagedResource(signal, () => ({
        path: "users",
        query: { query: query || null, limit: isPopup ? 8 : 100 },
      }));
  }

  /** @param {Event} event */
  function handleInput(event) {
    query = getEventValue(event);
    clearTimeout(timerId);
    timerId = setTimeout(searchUsers, DEBOUNCE_DELAY_MS);
  }

  /**
   * The arrow keys move between the input and the results, and Escape returns to the input.
   * @param {KeyboardEvent} event
   */
  function handleKeyDown(event) {
    const container = /** @type {HTMLElement} */ (event.currentTarget);
    const targets = /** @type {HTMLElement[]} */ ([...container.querySelectorAll("input, a")]);
    const offset = INDEX_OFFSETS_BY_KEY.get(event.key);
    if (event.key === "Escape") targets[0]?.focus();
    if (!offset || event.isComposing) return;
    event.preventDefault();
    targets[targets.indexOf(/** @type {HTMLElement} */ (event.target)) + offset]?.focus();
  }

  /** @param {MouseEvent} event */
  function handleLinkClick(event) {
    // A link to the current URL emits no hashchange event.
    if (/** @type {HTMLAnchorElement} */ (event.currentTarget).hash === location.hash) navigateTo(location.hash);
  }

  /** @param {Api.User} user */
  const renderUser = ({ id, memory_enabled: isMemoryEnabled }) =>
    li(
      { key: id },
      a(
        { href: buildUrl("user", { id }), onclick: handleLinkClick },
        renderId(id),
        !isMemoryEnabled && renderBadge("memory off"),
      ),
    );

  if (!isPopup) searchUsers();
  return () =>
    search(
      { class: isPopup ? "user-search popup" : "user-search panel", "aria-label": "Users", onkeydown: handleKeyDown },
      Form({
        onSubmit: (readField) => navigateTo(buildUrl("user", { id: readField("id") })),
        content: [
          renderInput({
            type: "search",
            name: "id",
            required: true,
            "aria-label": "User id",
            placeholder: "Search by any part of a user id",
            "data-autofocus": !isPopup,
            oninput: handleInput,
          }),
          renderSubmitButton("Look up"),
        ],
      }),
      users &&
        (query || !isPopup) &&
        div(
          { class: "user-results", tabindex: -1 },
          renderPagedList(
            users,
            query ? "No user id contains this text." : "No users. A user is listed after their first turn is stored.",
            (items) => ul({ class: "user-list" }, items.map(renderUser)),
          ),
        ),
    );
});
