// The user's memories, with their sources and history, and the controls that change them.

import {
  renderAgentBadge,
  renderBadge,
  renderButton,
  renderEmptyState,
  renderId,
  renderMutedText,
  renderPanel,
  renderText,
} from "../../components/elements.js";
import { confirmMemoryErasure } from "../../components/erasure-dialogs.js";
import { getEventValue, renderActionButton, renderInput, renderSelect } from "../../components/forms.js";
import { renderResource } from "../../components/resources.js";
import { showToast } from "../../components/toast.js";
import { encodePath, listAll, sendRequest } from "../../lib/api.js";
import { formatDate, formatNumber } from "../../lib/format.js";
import { Resource, refreshAllResources } from "../../lib/resource.js";
import { defineComponent, tags } from "../../lib/view.js";
import { isCoreFact, KINDS_BY_LABEL, showAddMemoryDialog, showEditMemoryDialog } from "./memory-dialogs.js";

/** @import { ConversationSelection } from "./selection.js" */

const { blockquote, div, h3, li, ol, p, s, small, span } = tags;

const MEMORIES_PER_PAGE = 50;

export const MemoriesPanel = defineComponent(
  (/** @type {{ selection: ConversationSelection }} */ { selection }, ownerSignal) => {
    const { userId } = selection;
    const filters = { text: "", kind: "" };
    let visibleCount = MEMORIES_PER_PAGE;
    /** @type {Resource<[Api.User, Api.Memory[]]>} */
    const userMemories = new Resource(ownerSignal, (signal) =>
      Promise.all([
        sendRequest("GET", encodePath`users/${userId}`, { signal }),
        listAll(encodePath`users/${userId}/memories`, { query: { history: true }, signal }),
      ]),
    );

    /**
     * @param {keyof typeof filters} name
     * @returns {(event: Event) => void}
     */
    const createFilterListener = (name) => (event) => {
      filters[name] = getEventValue(event).toLowerCase();
    };

    function showNextPage() {
      visibleCount += MEMORIES_PER_PAGE;
    }

    /** @param {Api.Memory} memory */
    const matchesFilters = ({ kind, key, text, agent }) =>
      (!filters.kind || kind === filters.kind) &&
      [key, text, agent].some((value) => value?.toLowerCase().includes(filters.text));

    /** @param {Api.Memory[]} memories */
    function renderMemories(memories) {
      // The sort is stable, so each section stays newest first.
      const matches = memories
        .filter(matchesFilters)
        .sort((left, right) => Number(right.current) - Number(left.current));
      if (!matches.length) return renderEmptyState(memories.length ? "No memory matches the filter." : "No memories.");
      const visibleMemories = matches.slice(0, visibleCount);
      /**
       * @param {string} label
       * @param {boolean} isCurrent
       */
      function renderSection(label, isCurrent) {
        const items = visibleMemories.filter(({ current }) => current === isCurrent);
        const totalCount = matches.filter(({ current }) => current === isCurrent).length;
        return (
          items.length > 0 && [
            h3({}, `${label} · ${formatNumber(totalCount)}`),
            ol(
              { class: "item-list", "aria-label": label },
              items.map((memory) => renderMemory(memory, selection)),
            ),
          ]
        );
      }
      return div(
        { class: "memory-list" },
        renderSection("Current", true),
        renderSection("History", false),
        matches.length > visibleCount && renderButton("Show more", showNextPage, { class: "link centered" }),
      );
    }

    return () =>
      renderPanel(
        "Memories",
        renderButton("Add memory…", () => showAddMemoryDialog(userId)),
        div(
          { class: "filter-bar" },
          renderInput({
            type: "search",
            "aria-label": "Filter memories",
            placeholder: "Filter memories",
            oninput: createFilterListener("text"),
          }),
          renderSelect(
            { "All kinds": "", ...KINDS_BY_LABEL },
            { "aria-label": "Filter by kind", onchange: createFilterListener("kind") },
          ),
        ),
        renderResource(userMemories, ([user, memories]) => [renderMemories(memories), renderMemorySetting(user)]),
      );
  },
);

/** @param {Api.User} user */
const renderMemorySetting = ({ id, memory_enabled: isEnabled }) =>
  p(
    { class: isEnabled ? "memory-setting muted" : "notice warning" },
    isEnabled
      ? "Memory is on for this user. "
      : "Memory is off: nothing is extracted, and nothing crosses conversations. ",
    renderActionButton(
      isEnabled ? "Turn off" : "Turn on",
      () =>
        applyChanges(
          encodePath`users/${id}`,
          { memory_enabled: !isEnabled },
          `Memory is ${isEnabled ? "off" : "on"} for this user.`,
        ),
      { class: "link" },
    ),
  );

/**
 * @param {Api.Memory} memory
 * @param {ConversationSelection} selection
 */
function renderMemory(memory, selection) {
  const { id, kind, date, pinned: isPinned } = memory;
  const { userId } = selection;
  const textId = `memory-${id}`;
  const actionAttributes = { class: "link", "aria-describedby": textId };
  const togglePin = () =>
    applyChanges(
      encodePath`users/${userId}/memories/${id}`,
      { pinned: !isPinned },
      isPinned ? "Unpinned. It can now expire or be superseded." : "Pinned. It will not expire or be superseded.",
    );
  return li(
    { key: id },
    div(
      { id: textId, class: "memory-text" },
      memory.current ? renderMemoryText(memory) : s({}, renderMemoryText(memory)),
    ),
    memory.sources.map((source) => renderSource(source, selection)),
    small(
      { class: "row muted" },
      formatDate(memory.stated_at),
      renderBadge(date ? `${kind} · ${date}` : kind),
      isCoreFact(memory) ? renderBadge("core", "success") : isPinned && renderBadge("pinned", "success"),
      renderAgentBadge(memory.agent),
      span(
        { class: "row actions align-end" },
        renderButton("Edit", () => showEditMemoryDialog(userId, memory), actionAttributes),
        !isCoreFact(memory) && renderActionButton(isPinned ? "Unpin" : "Pin", togglePin, actionAttributes),
        renderButton("Erase…", () => confirmMemoryErasure(userId, memory), {
          ...actionAttributes,
          class: "link danger",
        }),
      ),
    ),
  );
}

/** @param {{ key: string | null, text: string }} memory */
export const renderMemoryText = ({ key, text }) => [key && renderMutedText(renderId(key), ": "), renderText(text)];

/**
 * @param {Api.Source} source
 * @param {ConversationSelection} selection
 */
const renderSource = ({ conversation: conversationId, seq, quote }, selection) =>
  blockquote(
    {},
    quote === null ? "The quote is no longer stored." : renderText(quote),
    conversationId !== null && [" ", selection.renderCitation(conversationId, seq)],
  );

/**
 * @param {string} path
 * @param {object} changes
 * @param {string} successText
 */
async function applyChanges(path, changes, successText) {
  await sendRequest("PATCH", path, { body: changes });
  showToast(successText);
  refreshAllResources();
}
