// The user's conversations, newest first, and the search over their messages.

import {
  renderAgentBadge,
  renderBadge,
  renderEmptyState,
  renderId,
  renderMutedText,
  renderPanel,
  renderText,
} from "../../components/elements.js";
import { Form, getEventValue, renderInput, renderSubmitButton } from "../../components/forms.js";
import { renderPagedList, renderResource } from "../../components/resources.js";
import { encodePath, sendRequest } from "../../lib/api.js";
import { formatCount, formatDate, formatDateTime } from "../../lib/format.js";
import { Resource } from "../../lib/resource.js";
import { defineComponent, tags } from "../../lib/view.js";

/** @import { ConversationSelection } from "./selection.js" */
/** @typedef {import("../../lib/resource.js").PagedResource<Api.Conversation>} ConversationList */

const { a, div, li, ol, small, span } = tags;

export const ConversationsPanel = defineComponent(
  (
    /** @type {{ selection: ConversationSelection, conversations: ConversationList }} */ { selection, conversations },
  ) => {
    /** @type {{ query: string, agent: string | null } | undefined} */
    let search;

    /** @param {import("../../components/forms.js").FieldReader} readField */
    function searchMessages(readField) {
      const selectedConversation = conversations.data?.data.find(({ id }) => id === selection.conversationId);
      search = { query: readField("query"), agent: selectedConversation?.agent ?? null };
    }

    /** @param {Event} event */
    function handleInput(event) {
      if (!getEventValue(event)) search = undefined;
    }

    /** @param {Api.Conversation} conversation */
    const renderConversation = ({ id, title, preview, tier, agent, turns: turnCount, written_at: writtenAt }) =>
      li(
        { key: id },
        a(
          { ...selection.buildLinkAttributes(id, null), "aria-current": String(id === selection.conversationId) },
          span({ class: "truncated", dir: "auto" }, title || preview || id),
          small(
            { class: "row muted" },
            span({ class: "truncated conversation-id" }, renderId(id)),
            tier === "temporary" && renderBadge("temporary"),
            renderAgentBadge(agent),
            span({ class: "align-end" }, `${formatCount(turnCount, "turn")} · ${formatDateTime(writtenAt)}`),
          ),
        ),
      );

    return () =>
      renderPanel(
        "Conversations",
        null,
        Form({
          onSubmit: searchMessages,
          content: [
            renderInput({
              type: "search",
              name: "query",
              required: true,
              "aria-label": "Search messages",
              placeholder: "Search messages",
              oninput: handleInput,
            }),
            renderSubmitButton("Search"),
          ],
        }),
        div(
          { class: "conversation-list" },
          search
            ? SearchResults({ selection, ...search }, JSON.stringify(search))
            : renderPagedList(conversations, "No conversations.", (items) => ol({}, items.map(renderConversation))),
        ),
      );
  },
);

/** A search covers the conversations without an agent, and those of `agent`. */
const SearchResults = defineComponent(
  (/** @type {{ selection: ConversationSelection, query: string, agent: string | null }} */ props, ownerSignal) => {
    const { selection, query, agent } = props;
    /** @type {Resource<Api.Page<Api.Hit>>} */
    const results = new Resource(ownerSignal, (signal) =>
      sendRequest("POST", encodePath`users/${selection.userId}/search`, {
        body: { query, agent: agent ?? undefined },
        signal,
      }),
    );
    return () =>
      renderResource(results, ({ data: hits }) => [
        hits.length
          ? ol(
              { class: "item-list" },
              hits.map((hit) => renderHit(hit, selection)),
            )
          : renderEmptyState("No matching messages."),
        small({ class: "muted" }, "To search an agent's conversations too, open one of them first."),
      ]);
  },
);

/**
 * @param {Api.Hit} hit
 * @param {ConversationSelection} selection
 */
export const renderHit = ({ conversation: conversationId, seq, role, content, created_at: createdAt }, selection) =>
  li(
    {},
    renderText(content),
    small(
      { class: "row" },
      selection.renderCitation(conversationId, seq),
      renderMutedText(`${role} · ${formatDate(createdAt)}`),
    ),
  );
