// A transient message about the result of an action.

import { scheduleRender, tags } from "../lib/view.js";

const { div, span } = tags;

const TOAST_DURATION_MS = 8_000;

/** @type {{ text: string, isError: boolean } | undefined} */
let toast;
/** @type {ReturnType<typeof setTimeout> | undefined} */
let timerId;

/** @param {string} text */
export function showToast(text, { isError = false } = {}) {
  toast = { text, isError };
  clearTimeout(timerId);
  timerId = setTimeout(() => {
    toast = undefined;
    scheduleRender();
  }, TOAST_DURATION_MS);
  scheduleRender();
}

export const renderToast = () =>
  div({ class: "toast", role: "status" }, toast && span({ class: toast.isError && "error" }, toast.text));
