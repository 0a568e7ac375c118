// The dialogs that add and edit a memory.

import { showDialog } from "../../components/dialog.js";
import { renderField, renderInput, renderSelect } from "../../components/forms.js";
import { encodePath, sendRequest } from "../../lib/api.js";
import { tags } from "../../lib/view.js";

const { div, p, textarea } = tags;

/** @type {Record<string, Api.Memory["kind"]>} */
export const KINDS_BY_LABEL = {
  Fact: "fact",
  Preference: "preference",
  Instruction: "instruction",
  Event: "event",
  Plan: "plan",
};

/**
 * An extracted fact always has a source turn, even after that turn has expired.
 * @param {Api.Memory} memory
 */
export const isCoreFact = ({ key, sources }) => key !== null && sources.length === 0;

/** @param {string} userId */
export function showAddMemoryDialog(userId) {
  showDialog({
    title: "Add a memory",
    content: [
      renderTextField(""),
      div(
        { class: "field-row" },
        renderField("Kind", renderSelect(KINDS_BY_LABEL, { name: "kind" })),
        renderField("Agent id", renderInput({ name: "agent", placeholder: "All agents" })),
      ),
      p({ class: "muted" }, "It is pinned, so it is kept until it is erased."),
    ],
    action: {
      label: "Add",
      async run(readField) {
        const body = { text: readField("text"), kind: readField("kind"), agent: readField("agent") || undefined };
        await sendRequest("POST", encodePath`users/${userId}/memories`, { body });
        return "The memory was added.";
      },
    },
  });
}

/**
 * @param {string} userId
 * @param {Api.Memory} memory
 */
export function showEditMemoryDialog(userId, memory) {
  const coreKey = isCoreFact(memory) ? memory.key : null;
  showDialog({
    title: memory.key ? `Edit the fact “${memory.key}”` : "Edit this memory",
    content: [
      renderTextField(memory.text),
      !coreKey &&
        p({ class: "muted" }, "An edit pins the memory. Its source turns no longer reach other conversations."),
    ],
    action: {
      label: "Save",
      async run(readField) {
        const text = readField("text");
        if (coreKey) await sendRequest("PUT", encodePath`users/${userId}/facts/${coreKey}`, { body: { value: text } });
        else await sendRequest("PATCH", encodePath`users/${userId}/memories/${memory.id}`, { body: { text } });
        return "The memory was saved.";
      },
    },
  });
}

/** @param {string} text */
const renderTextField = (text) =>
  renderField("Text", textarea({ name: "text", rows: 3, required: true, dir: "auto", onkeydown: submitOnEnter }, text));

/**
 * A memory is one sentence, so Enter submits it, unless it ends an input method's composition.
 * @param {KeyboardEvent} event
 */
function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  /** @type {HTMLTextAreaElement} */ (event.target).form?.requestSubmit();
}
