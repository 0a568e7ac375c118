// The modal dialog. At most one is open, and a navigation closes it.

import { getErrorMessage } from "../lib/api.js";
import { refreshAllResources } from "../lib/resource.js";
import { navigationCount } from "../lib/router.js";
import { scheduleRender, tags } from "../lib/view.js";
import { renderButton } from "./elements.js";
import { Form, renderSubmitButton } from "./forms.js";
import { showToast } from "./toast.js";

/**
 * @typedef {object} DialogAction
 * @property {string} label
 * @property {boolean} [isDestructive] Cancel then has the initial focus, so both Enter and Escape cancel.
 * @property {(readField: import("./forms.js").FieldReader) => Promise<string>} run Returns the text of a toast. If it
 *   throws, the dialog stays open with its input and shows the error.
 */
/** @typedef {{ title: string, content: import("../lib/view.js").Child, action?: DialogAction }} DialogOptions */

const { dialog, div, h2 } = tags;

/** @type {DialogOptions & { id: number, navigationCount: number, element?: HTMLDialogElement } | undefined} */
let activeDialog;
let dialogCount = 0;

/** @param {DialogOptions} options */
export function showDialog(options) {
  dialogCount += 1;
  activeDialog = { ...options, id: dialogCount, navigationCount };
  scheduleRender();
}

export function discardDialog() {
  activeDialog = undefined;
}

export function renderDialog() {
  if (activeDialog?.navigationCount !== navigationCount) return null;
  const state = activeDialog;
  const { id, title, content, action } = state;
  const closeDialog = () => state.element?.close();

  /** @param {HTMLDialogElement} element */
  function openDialog(element) {
    state.element = element;
    element.showModal();
  }

  /** @param {import("./forms.js").FieldReader} readField */
  async function runAction(readField) {
    if (!action) return;
    try {
      showToast(await action.run(readField));
    } catch (error) {
      // If the dialog was closed during the request, its form can no longer show the error.
      if (!state.element?.isConnected) showToast(getErrorMessage(error), { isError: true });
      throw error;
    }
    closeDialog();
    refreshAllResources();
  }

  const footer = div(
    { class: "row justify-end" },
    renderButton(action ? "Cancel" : "Close", closeDialog, { autofocus: !action || action.isDestructive }),
    action && renderSubmitButton(action.label, { class: action.isDestructive ? "danger filled" : "primary" }),
  );
  return dialog(
    { key: id, "aria-label": title, onmount: openDialog, onclose: () => activeDialog === state && discardDialog() },
    h2({}, title),
    Form({ onSubmit: runAction, content, footer }),
  );
}
