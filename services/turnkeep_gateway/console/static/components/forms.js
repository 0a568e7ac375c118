// Form controls, and the forms and buttons that run a request.

import { getErrorMessage } from "../lib/api.js";
import { defineComponent, tags } from "../lib/view.js";
import { renderError } from "./elements.js";
import { showToast } from "./toast.js";

/** @import { Attributes, Child } from "../lib/view.js" */
/** @typedef {(name: string) => string} FieldReader Returns a field's value, or "" if the form has no such field. */

const { button, form, input, label, option, select, span } = tags;

/**
 * @param {string} text
 * @param {Child} control
 */
export const renderField = (text, control) => label({ class: "field" }, span({}, text), control);

/** @param {Attributes} attributes */
export const renderInput = (attributes) => input({ autocomplete: "off", spellcheck: "false", ...attributes });

/**
 * @param {Record<string, string | number>} valuesByLabel
 * @param {Attributes} attributes
 */
export const renderSelect = (valuesByLabel, attributes) =>
  select(
    attributes,
    Object.entries(valuesByLabel).map(([text, value]) => option({ value }, text)),
  );

/**
 * @param {string} text
 * @param {Attributes} [attributes]
 */
export const renderSubmitButton = (text, attributes) => button({ type: "submit", ...attributes }, text);

/**
 * Return the value of the control that emitted `event`.
 * @param {Event} event
 */
export const getEventValue = (event) => /** @type {HTMLInputElement} */ (event.target).value;

/**
 * @typedef {object} FormProps
 * @property {(readField: FieldReader) => unknown} onSubmit An error that it throws is displayed in the form.
 * @property {() => void} [onInput]
 * @property {Child} content
 * @property {Child} [footer] Displayed after the error.
 */

/** A form that ignores submit events while its last one is pending. */
export const Form = defineComponent((/** @type {FormProps} */ props) => {
  let isBusy = false;
  let errorMessage = "";

  /** @param {SubmitEvent} event */
  async function handleSubmit(event) {
    event.preventDefault();
    if (isBusy) return;
    const formData = new FormData(/** @type {HTMLFormElement} */ (event.target));
    [isBusy, errorMessage] = [true, ""];
    try {
      await props.onSubmit((name) => String(formData.get(name) ?? ""));
    } catch (error) {
      errorMessage = getErrorMessage(error);
    }
    isBusy = false;
  }

  function handleInput() {
    errorMessage = "";
    props.onInput?.();
  }

  return () =>
    form(
      { "aria-busy": String(isBusy), onsubmit: handleSubmit, oninput: handleInput },
      props.content,
      errorMessage && renderError(errorMessage),
      props.footer,
    );
});

/** @typedef {{ text: string, action: () => Promise<unknown>, attributes?: Attributes }} ActionButtonProps */

const ActionButton = defineComponent((/** @type {ActionButtonProps} */ props) => {
  let isBusy = false;

  async function runAction() {
    if (isBusy) return;
    isBusy = true;
    try {
      await props.action();
    } catch (error) {
      showToast(getErrorMessage(error), { isError: true });
    }
    isBusy = false;
  }

  // `disabled` would remove the focus.
  return () =>
    button({ type: "button", "aria-busy": String(isBusy), onclick: runAction, ...props.attributes }, props.text);
});

/**
 * Render a button that runs one `action` at a time, and shows its error as a toast.
 * @param {string} text
 * @param {() => Promise<unknown>} action
 * @param {Attributes} [attributes]
 */
export const renderActionButton = (text, action, attributes) => ActionButton({ text, action, attributes });
