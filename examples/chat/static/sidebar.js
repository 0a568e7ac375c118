import { fetchJson } from "./api.js";
import { renderTemplate, showDialog } from "./dom.js";

const getChatUrl = (chat) => `#/chats/${encodeURIComponent(chat.id)}`;

export async function refreshSidebar() {
  const chats = await fetchJson("GET", ["chats"]);
  document.getElementById("chats").replaceChildren(...chats.map(renderChat));
  markCurrentPage();
}

/** Highlights the current page's link, and shows its text as the heading. */
export function markCurrentPage() {
  const links = [...document.querySelectorAll("nav a")];
  const currentLink = links.find((link) => link.hash === location.hash);
  for (const link of links) link.ariaCurrent = link === currentLink ? "page" : null;
  document.querySelector("h1").textContent = currentLink?.textContent ?? "New chat";
}

function renderChat(chat) {
  const handlers = { ".rename": () => renameChat(chat), ".delete": () => deleteChat(chat) };
  const item = renderTemplate("chat-item", { a: chat.title }, handlers);
  item.querySelector("a").href = getChatUrl(chat);
  return item;
}

async function renameChat(chat) {
  const text = await showDialog({ title: "Rename chat", text: chat.title, action: "Save" });
  if (!text) return;
  await fetchJson("PUT", ["chats", chat.id, "title"], { text });
  await refreshSidebar();
}

async function deleteChat(chat) {
  const note = `“${chat.title}” and the memories from it will be erased.`;
  if (!(await showDialog({ title: "Delete chat?", note, action: "Delete" }))) return;
  await fetchJson("DELETE", ["chats", chat.id]);
  if (location.hash === getChatUrl(chat)) location.hash = "#/";
  await refreshSidebar();
}
