// The Users page: the user list, or one user's diagnosis, conversations, memories and next prompt.

import { renderId } from "../../components/elements.js";
import { confirmUserErasure } from "../../components/erasure-dialogs.js";
import { renderActionButton } from "../../components/forms.js";
import { UserSearch } from "../../components/user-search.js";
import { encodePath } from "../../lib/api.js";
import { PagedResource, refreshAllResources } from "../../lib/resource.js";
import { buildUrl } from "../../lib/router.js";
import { defineComponent, tags } from "../../lib/view.js";
import { ConversationPanel } from "./conversation.js";
import { ConversationsPanel } from "./conversations.js";
import { DiagnosisPanel } from "./diagnosis.js";
import { MemoriesPanel } from "./memories.js";
import { PromptPanel } from "./prompt.js";
import { ConversationSelection } from "./selection.js";

const { a, div, h1 } = tags;

/** @param {URLSearchParams} query */
export function renderUserPage(query) {
  const userId = query.get("id");
  if (!userId) return [div({ class: "section-header" }, h1({}, "Users")), UserSearch({ isPopup: false })];
  const citedSeq = Number(query.get("turn"));
  return UserPage({
    userId,
    conversationId: query.get("conversation"),
    citedSeq: Number.isInteger(citedSeq) && citedSeq > 0 ? citedSeq : null,
  });
}

/** @typedef {{ userId: string, conversationId: string | null, citedSeq: number | null }} UserPageProps */

const UserPage = defineComponent((/** @type {UserPageProps} */ props, signal) => {
  const { userId } = props;
  const selection = new ConversationSelection(userId, props.conversationId, props.citedSeq);
  /** @type {PagedResource<Api.Conversation>} */
  const conversations = new PagedResource(signal, () => ({
    path: encodePath`users/${userId}/conversations`,
    query: { order: "recent", limit: 50 },
  }));

  /** Unless the operator chose a conversation, show the newest, and keep it for as long as it is listed. */
  function selectDefaultConversation() {
    const ids = conversations.data?.data.map(({ id }) => id);
    if (!ids || selection.isExplicit || ids.some((id) => id === selection.conversationId)) return;
    const newestId = ids[0] ?? null;
    if (newestId !== selection.conversationId) selection.selectConversation(newestId, null, false);
  }

  return () => {
    selectDefaultConversation();
    const { conversationId, version } = selection;
    const isSelectionKnown = selection.isExplicit || conversations.data !== undefined;
    return div(
      { class: "stack" },
      div(
        { class: "section-header" },
        h1({}, renderId(userId)),
        div(
          { class: "row user-actions" },
          UserSearch({ isPopup: true }),
          a({ class: "button", href: buildUrl("deletion", { user: userId }) }, "Receipts"),
          renderActionButton("Refresh", refreshAllResources),
          renderActionButton("Erase user…", () => confirmUserErasure(userId), { class: "danger" }),
        ),
      ),
      DiagnosisPanel({ userId, conversationId: selection.isExplicit ? conversationId : null }),
      div(
        { class: "user-columns" },
        div({ class: "stack" }, ConversationsPanel({ selection, conversations }), MemoriesPanel({ selection })),
        conversationId !== null && ConversationPanel({ selection, conversationId }, version),
        isSelectionKnown && PromptPanel({ selection, conversationId }),
      ),
    );
  };
});
