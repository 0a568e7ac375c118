import { fetchJson } from "./api.js";
import { renderTemplate, showDialog, showError } from "./dom.js";

export async function renderMemoriesPage() {
  const page = renderTemplate("memories-page", {}, { ".delete-all": deleteAll });
  const checkbox = page.querySelector("[type=checkbox]");
  const input = page.querySelector("form input");

  async function loadMemories() {
    const { enabled, memories } = await fetchJson("GET", ["memories"]);
    checkbox.checked = enabled;
    page.querySelector("ul").replaceChildren(...memories.map(renderMemory));
  }

  async function applyChange(method, segments, body) {
    showError("");
    await fetchJson(method, ["memories", ...segments], body).finally(loadMemories);
  }

  function renderMemory(memory) {
    const date = new Date(memory.stated_at).toLocaleDateString(undefined, { dateStyle: "medium" });
    const label = memory.key?.replaceAll("_", " ") ?? memory.kind;
    const texts = { ".text": memory.text, small: `${label} · ${date}` };
    return renderTemplate("memory", texts, {
      ".edit": () => editMemory(memory),
      ".delete": () => applyChange("DELETE", [memory.id]),
    });
  }

  async function editMemory(memory) {
    const text = await showDialog({ title: "Edit memory", text: memory.text, action: "Save" });
    if (text) await applyChange("PUT", [memory.id, "text"], { text });
  }

  async function deleteAll() {
    const isConfirmed = await showDialog({ title: "Delete all memories?", note: "Your chats stay.", action: "Delete" });
    if (isConfirmed) await applyChange("DELETE", []);
  }

  checkbox.onchange = () => applyChange("PUT", ["enabled"], { enabled: checkbox.checked });
  input.form.onsubmit = async (event) => {
    event.preventDefault();
    await applyChange("POST", [], { text: input.value });
    input.value = "";
  };
  await loadMemories();
  return page;
}
