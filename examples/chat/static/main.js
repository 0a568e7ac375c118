// Shows the page that the URL's fragment names: #/, #/chats/ID, #/temporary or #/memories.

import { renderChatPage } from "./chat.js";
import { showError } from "./dom.js";
import { renderMemoriesPage } from "./memories.js";
import { markCurrentPage, refreshSidebar } from "./sidebar.js";

async function showPage() {
  const [, section, chatId] = location.hash.split("/").map(decodeURIComponent);
  // If the user navigates again while this page loads, it is rendered into a detached element.
  const container = Object.assign(document.createElement("div"), { id: "page" });
  document.getElementById("page").replaceWith(container);
  showError("");
  markCurrentPage();
  const page =
    section === "memories"
      ? await renderMemoriesPage()
      : await renderChatPage(chatId ?? crypto.randomUUID(), { temporary: section === "temporary" });
  container.append(page);
}

const sidebar = document.getElementById("sidebar");
sidebar.onclick = (event) => {
  const link = event.target.closest("a");
  if (link) sidebar.hidePopover();
  if (link?.hash === "#/temporary" && link.ariaCurrent) showPage(); // starts another one
};
window.onhashchange = showPage;
window.onunhandledrejection = (event) => {
  event.preventDefault();
  showError(event.reason.message);
};
showPage();
refreshSidebar();
