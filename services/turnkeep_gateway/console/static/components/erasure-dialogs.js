// Confirmation dialogs for each kind of erasure.
//
// The API returns a receipt even if nothing matches an erasure. Each function therefore looks up its target first, and
// throws instead of opening the dialog if there is none.

import { ApiError, buildConversationPath, encodePath, listAll, sendRequest } from "../lib/api.js";
import { formatCount } from "../lib/format.js";
import { tags } from "../lib/view.js";
import { showDialog } from "./dialog.js";
import { renderId, renderText } from "./elements.js";
import { renderMessage } from "./message.js";

/** @import { ConversationRef } from "../lib/api.js" */
/** @import { Child } from "../lib/view.js" */

const { b, blockquote, div, input, label, p } = tags;

const MAX_COUNTED_CONVERSATIONS = 1_000;

/** @param {string} userId */
export async function confirmUserErasure(userId) {
  const path = encodePath`users/${userId}`;
  const contents = await describeContents(userId, null);
  if (!contents) throw createNoMatchError(`there is no data for the user “${userId}”`);
  showErasureDialog(
    "Erase this user?",
    path,
    p({}, "This erases all data of the user ", renderTargetId(userId), `: ${contents}.`),
  );
}

/**
 * @param {string} userId
 * @param {string} agent
 */
export async function confirmAgentErasure(userId, agent) {
  const path = encodePath`users/${userId}/agents/${agent}`;
  const contents = await describeContents(userId, agent);
  if (!contents) throw createNoMatchError(`the user “${userId}” has no data with the agent “${agent}”`);
  showErasureDialog(
    "Erase this agent's data?",
    path,
    p(
      {},
      "This erases the data of ",
      renderTargetId(userId),
      " with the agent ",
      renderTargetId(agent),
      `: ${contents}.`,
    ),
  );
}

/** @param {ConversationRef} conversation */
export async function confirmConversationErasure(conversation) {
  const { userId, conversationId } = conversation;
  const path = buildConversationPath(conversation);
  /** @type {Api.Conversation} */
  const { turns: turnCount } = await sendRequest("GET", path).catch((error) => {
    if (!(error instanceof ApiError && error.status === 404)) throw error;
    throw createNoMatchError(`the user “${userId}” has no conversation “${conversationId}”`);
  });
  showErasureDialog(
    "Erase this conversation?",
    path,
    p(
      {},
      ["This erases the conversation ", renderTargetId(conversationId), " of ", renderTargetId(userId)],
      `: ${formatCount(turnCount, "turn")}, the summary, and the memories extracted from it, even if they are pinned.`,
    ),
  );
}

/**
 * @param {ConversationRef} conversation
 * @param {number} seq
 */
export async function confirmTurnErasure(conversation, seq) {
  const path = `${buildConversationPath(conversation)}/turns`;
  /** @type {Api.Page<Api.Turn>} */
  const page = await sendRequest("GET", path, { query: { from: seq, limit: 1 } });
  const turn = page.data.find((candidate) => candidate.seq === seq);
  if (!turn) throw createNoMatchError(`turn ${seq} is no longer stored`);
  showErasureDialog(`Erase turn ${seq}?`, `${path}/${seq}`, [
    div({ class: "messages excerpt", tabindex: 0 }, turn.messages.map(renderMessage)),
    p({}, "Its tool rounds and the memories that it stated are erased too. The summary is rebuilt without it."),
  ]);
}

/**
 * @param {string} userId
 * @param {string} key
 */
export async function confirmFactErasure(userId, key) {
  const path = encodePath`users/${userId}/facts/${key}`;
  const valueCount = (await listMemories(userId)).filter((memory) => memory.key === key).length;
  if (!valueCount) throw createNoMatchError(`the user “${userId}” has no fact with the key “${key}”`);
  showErasureDialog(
    "Erase this fact?",
    path,
    p(
      {},
      ["This erases the fact ", renderTargetId(key), " of ", renderTargetId(userId)],
      `: ${formatCount(valueCount, "value")}, including its history. Its source turns are kept.`,
    ),
  );
}

/** @param {string} userId */
export async function confirmAllMemoriesErasure(userId) {
  const { length: memoryCount } = await listMemories(userId);
  if (!memoryCount) throw createNoMatchError(`the user “${userId}” has no memories`);
  showErasureDialog("Erase all memories?", encodePath`users/${userId}/memories`, [
    p(
      {},
      [`This erases ${formatMemoryCount(memoryCount)} of `, renderTargetId(userId)],
      ", including core facts and history. The conversations are kept, but never reach another conversation's prompt.",
    ),
  ]);
}

/**
 * This route returns 404 for an unknown memory, so it needs no lookup.
 * @param {string} userId
 * @param {Api.Memory} memory
 */
export function confirmMemoryErasure(userId, { id, key, text, sources }) {
  const hasSources = sources.length > 0;
  showErasureDialog("Erase this memory?", encodePath`users/${userId}/memories/${id}`, [
    blockquote({ class: "excerpt" }, key && [renderId(key), ": "], renderText(text)),
    key && !hasSources && p({}, "This is a core fact, so the extracted values of its key are erased too."),
    hasSources && [
      p({}, "The turns that stated it will not restore it, or reach another conversation's prompt."),
      label({ class: "row" }, input({ type: "checkbox", name: "sources", value: "true" }), "Also erase those turns"),
    ],
  ]);
}

/**
 * @param {string} title
 * @param {string} path
 * @param {Child} description
 */
function showErasureDialog(title, path, description) {
  showDialog({
    title,
    content: [description, p({ class: "muted" }, "This action cannot be undone.")],
    action: {
      label: "Erase",
      isDestructive: true,
      async run(readField) {
        /** @type {Api.Receipt} */
        const receipt = await sendRequest("DELETE", path, { query: { sources: readField("sources") || null } });
        return `Erased. Receipt ${receipt.id} tracks the deletion.`;
      },
    },
  });
}

/**
 * Return a text such as "2 conversations and 1 memory", or null if there are neither.
 * @param {string} userId
 * @param {string | null} agent If not null, only this agent's data is counted.
 */
async function describeContents(userId, agent) {
  /** @type {[Api.Page<Api.Conversation>, Api.Memory[]]} */
  const [conversationPage, memories] = await Promise.all([
    sendRequest("GET", encodePath`users/${userId}/conversations`, {
      query: { agent, limit: MAX_COUNTED_CONVERSATIONS },
    }),
    listMemories(userId),
  ]);
  const memoryCount = memories.filter((memory) => agent === null || memory.agent === agent).length;
  if (!conversationPage.data.length && !memoryCount) return null;
  const conversationText = formatCount(conversationPage.data.length, "conversation");
  return `${conversationPage.next ? "over " : ""}${conversationText} and ${formatMemoryCount(memoryCount)}`;
}

/**
 * @param {string} userId
 * @returns {Promise<Api.Memory[]>}
 */
const listMemories = (userId) => listAll(encodePath`users/${userId}/memories`, { query: { history: true } });

/** @param {number} count */
const formatMemoryCount = (count) => formatCount(count, "memory", "memories");

/** @param {string} id */
const renderTargetId = (id) => b({ class: "target-id" }, renderId(id));

/** @param {string} reason */
const createNoMatchError = (reason) => new Error(`Nothing matches: ${reason}. Nothing was erased.`);
