import { fetchJson, streamJson } from "./api.js";
import { renderTemplate, showDialog, showError, submitOnEnter } from "./dom.js";
import { refreshSidebar } from "./sidebar.js";

const WELCOME = { h2: "How can I help?", p: "Tell me about yourself, and I will remember it in your next chat." };
const TEMPORARY_WELCOME = { h2: "Temporary chat", p: "This chat is not listed, uses no memories and creates none." };

export async function renderChatPage(chatId, { temporary }) {
  let abortController = null;
  const page = renderTemplate("chat-page", temporary ? TEMPORARY_WELCOME : WELCOME, {
    ".stop": () => abortController.abort(),
  });
  const log = page.querySelector("[role=log]");
  const textarea = page.querySelector("textarea");

  async function loadTurns() {
    const turns = await fetchJson("GET", ["chats", chatId, "turns"]);
    log.replaceChildren(...turns.map(renderTurn));
  }

  function renderTurn({ id, question, reply }) {
    const element = renderTemplate(
      "turn",
      { ".question": question, ".reply": reply },
      { ".edit": () => editTurn(id, question, element), ".regenerate": () => sendTurn(id, question, element) },
    );
    return element;
  }

  async function editTurn(id, question, element) {
    const note = "Its reply and all later messages will be replaced.";
    const text = await showDialog({ title: "Edit message", note, text: question, action: "Send" });
    if (text) await sendTurn(id, text, element);
  }

  /** Sending, regenerating and editing are one request. The last two reuse the id of `replacedElement`. */
  async function sendTurn(id, question, replacedElement) {
    const isRegeneration = replacedElement?.querySelector(".question").textContent === question;
    const element = renderTurn({ id, question, reply: "" });
    while (replacedElement?.parentNode) log.lastChild.remove();
    log.append(element);
    log.ariaBusy = "true";
    showError("");
    abortController = new AbortController();
    try {
      const body = { text: question, temporary };
      for await (const event of streamJson("PUT", ["chats", chatId, "turns", id], body, abortController.signal)) {
        if (event.error) throw new Error(event.error);
        element.querySelector(".reply").append(event.text);
      }
    } catch (error) {
      if (error.name !== "AbortError") {
        showError(error.message);
        if (!isRegeneration) textarea.value ||= question;
        await loadTurns();
      } else if (isRegeneration) {
        await loadTurns(); // a stopped regeneration leaves the old reply stored
      }
    } finally {
      log.ariaBusy = null;
    }
    await refreshSidebar();
  }

  submitOnEnter(textarea, page.querySelector(".send"));
  page.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    const question = textarea.value.trim();
    if (!question || log.ariaBusy) return;
    textarea.value = "";
    page.querySelector(".scroller").scrollTop = 0; // the column is reversed, so this is the bottom
    if (!temporary) history.replaceState(null, "", `#/chats/${encodeURIComponent(chatId)}`);
    await sendTurn(crypto.randomUUID(), question);
  };
  await loadTurns();
  return page;
}
