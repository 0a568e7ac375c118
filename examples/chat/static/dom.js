// Text reaches the page only through `textContent` and `value`, so it is never parsed as HTML.

/** Clones a template. `texts` and `clickHandlers` are keyed by selector. */
export function renderTemplate(templateId, texts = {}, clickHandlers = {}) {
  const element = document.getElementById(templateId).content.firstElementChild.cloneNode(true);
  for (const [selector, text] of Object.entries(texts)) element.querySelector(selector).textContent = text;
  for (const [selector, handler] of Object.entries(clickHandlers)) element.querySelector(selector).onclick = handler;
  return element;
}

export function showError(message) {
  document.getElementById("error").textContent = message;
}

/** Makes Enter click `button`, except with Shift or while an input method is composing. */
export function submitOnEnter(textarea, button) {
  textarea.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    button.click();
  };
}

/** Resolves to a falsy value if the user cancels. Otherwise it resolves to the edited `text`, or to true. */
export function showDialog({ title, note = "", text, action }) {
  const dialog = document.querySelector("dialog");
  const textarea = dialog.querySelector("textarea");
  const button = dialog.querySelector(".primary");
  dialog.querySelector("h2").textContent = title;
  dialog.querySelector("p").textContent = note;
  button.textContent = action;
  textarea.disabled = textarea.hidden = text === undefined;
  textarea.value = text ?? "";
  submitOnEnter(textarea, button);
  dialog.returnValue = "cancel";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "confirm" && (textarea.hidden || textarea.value.trim()));
  });
}
