// One conversation: its settings, its summary and its turns.

import {
  renderAgentBadge,
  renderBadge,
  renderEmptyState,
  renderId,
  renderMutedText,
  renderPanel,
  renderText,
  renderTime,
  renderWarning,
} from "../../components/elements.js";
import { confirmConversationErasure, confirmTurnErasure } from "../../components/erasure-dialogs.js";
import { renderActionButton } from "../../components/forms.js";
import { renderMessage } from "../../components/message.js";
import { renderResource } from "../../components/resources.js";
import { ApiError, buildConversationPath, sendRequest } from "../../lib/api.js";
import { formatCount, formatDateTime } from "../../lib/format.js";
import { PagedResource, Resource } from "../../lib/resource.js";
import { defineComponent, renderNow, tags } from "../../lib/view.js";

/** @import { ConversationRef } from "../../lib/api.js" */
/** @import { ConversationSelection } from "./selection.js" */

const { a, b, details, div, h3, li, ol, section, small, summary } = tags;

const TURNS_PER_PAGE = 20;

export const ConversationPanel = defineComponent(
  (
    /** @type {{ selection: ConversationSelection, conversationId: string }} */ { selection, conversationId },
    ownerSignal,
  ) => {
    const conversationRef = { userId: selection.userId, conversationId };
    const overview = new Resource(ownerSignal, (signal) => loadOverview(conversationRef, signal));
    return () =>
      renderPanel(
        "Conversation",
        overview.data &&
          renderActionButton("Erase…", () => confirmConversationErasure(conversationRef), {
            class: "link danger",
            "aria-label": "Erase this conversation…",
          }),
        renderResource(overview, (data) =>
          data
            ? [renderSettings(data.conversation), renderSummary(data.summary), TurnList({ selection, conversationId })]
            : renderEmptyState(
                "The conversation “",
                renderId(conversationId),
                "” is not stored. It may have been erased, or have expired.",
              ),
        ),
      );
  },
);

/**
 * Return null if the conversation does not exist.
 * @param {ConversationRef} conversationRef
 * @param {AbortSignal} signal
 */
async function loadOverview(conversationRef, signal) {
  const path = buildConversationPath(conversationRef);
  try {
    /** @type {[Api.Conversation, Api.SummaryResponse]} */
    const [conversation, summaryResponse] = await Promise.all([
      sendRequest("GET", path, { signal }),
      sendRequest("GET", `${path}/summary`, { signal }),
    ]);
    return { conversation, summary: summaryResponse.summary };
  } catch (error) {
    if (error instanceof ApiError && error.status === 404) return null;
    throw error;
  }
}

/** @param {Api.Conversation} conversation */
const renderSettings = ({ id, title, agent, tier, turns: turnCount, expires_at: expiresAt }) =>
  div(
    {},
    title && b({}, renderText(title)),
    div(
      { class: "row muted" },
      renderId(id),
      renderAgentBadge(agent),
      renderBadge(tier),
      small(
        {},
        `${formatCount(turnCount, "turn")} · ${expiresAt ? `expires ${formatDateTime(expiresAt)}` : "never expires"}`,
      ),
    ),
  );

/** @param {Api.Summary | null} conversationSummary */
const renderSummary = (conversationSummary) =>
  conversationSummary &&
  section(
    { class: "summary", "aria-label": "Summary", tabindex: 0 },
    h3({}, `Summary through turn ${conversationSummary.through}`),
    renderText(conversationSummary.text),
  );

/**
 * Opens at the cited turn, or else at the newest, and extends in both directions. Erased turns leave gaps in the seqs,
 * so pages are addressed only by cursors.
 */
const TurnList = defineComponent(
  (
    /** @type {{ selection: ConversationSelection, conversationId: string }} */ { selection, conversationId },
    signal,
  ) => {
    const { userId, citedSeq, isExplicit } = selection;
    const conversationRef = { userId, conversationId };
    /**
     * @param {import("../../lib/api.js").Query} query
     * @returns {PagedResource<Api.Turn>}
     */
    const loadTurns = (query) =>
      new PagedResource(signal, () => ({
        path: `${buildConversationPath(conversationRef)}/turns`,
        query: { ...query, limit: TURNS_PER_PAGE },
      }));
    const earlierTurns = loadTurns({ order: "desc", before: citedSeq && citedSeq + 1 });
    const laterTurns = citedSeq ? loadTurns({ from: citedSeq + 1 }) : undefined;
    /** @type {HTMLElement | undefined} */
    let scrollContainer;

    /** @param {HTMLElement} element */
    function scrollToInitialTurn(element) {
      scrollContainer = element;
      const citedTurn = /** @type {HTMLElement | null} */ (element.querySelector(".cited-turn"));
      element.scrollTop = citedTurn ? citedTurn.offsetTop - element.clientHeight / 4 : element.scrollHeight;
      if (!isExplicit) return;
      element.closest(".panel")?.scrollIntoView({ block: "nearest" });
      citedTurn?.scrollIntoView({ block: "nearest" });
      citedTurn?.focus({ preventScroll: true });
    }

    /** Prepend a page, and keep the displayed turns at their position. */
    async function loadEarlierTurns() {
      if (!scrollContainer) return;
      const distanceFromBottom = scrollContainer.scrollHeight - scrollContainer.scrollTop;
      await earlierTurns.loadNextPage();
      renderNow();
      scrollContainer.scrollTop = scrollContainer.scrollHeight - distanceFromBottom;
    }

    /** @param {Api.Turn} turn */
    const renderTurn = ({ seq, model, usage, messages, previous_replies: previousReplies, ...turn }) =>
      li(
        { key: seq, class: seq === citedSeq ? "turn cited-turn" : "turn", "aria-label": `Turn ${seq}`, tabindex: -1 },
        small(
          { class: "row muted" },
          a(selection.buildLinkAttributes(conversationId, seq), `#${seq}`),
          renderTime(turn.created_at),
          model && renderId(model),
          typeof usage?.total_tokens === "number" && renderMutedText(formatCount(usage.total_tokens, "token")),
          turn.interrupted && renderBadge("interrupted", "warning"),
          renderActionButton("Erase…", () => confirmTurnErasure(conversationRef, seq), {
            class: "link danger align-end",
            "aria-label": `Erase turn ${seq}…`,
          }),
        ),
        messages.map(renderMessage),
        previousReplies.length > 0 &&
          details(
            {},
            summary({}, formatCount(previousReplies.length, "replaced reply", "replaced replies")),
            div({ class: "messages" }, previousReplies.flat().map(renderMessage)),
          ),
      );

    /**
     * @param {Api.Page<Api.Turn>} earlierPages
     * @param {Api.Page<Api.Turn>} [laterPages]
     */
    function renderTurns(earlierPages, laterPages) {
      const turns = [...earlierPages.data.toReversed(), ...(laterPages?.data ?? [])];
      return [
        citedSeq !== null &&
          !turns.some(({ seq }) => seq === citedSeq) &&
          renderWarning(`Turn ${citedSeq} is not stored. It may have been erased, or have expired.`),
        div(
          { class: "turn-list", role: "group", "aria-label": "Turns", tabindex: 0, onmount: scrollToInitialTurn },
          earlierPages.next && renderActionButton("Earlier turns", loadEarlierTurns, { class: "link centered" }),
          turns.length ? ol({}, turns.map(renderTurn)) : renderEmptyState("No turns."),
          laterPages?.next &&
            laterTurns &&
            renderActionButton("Later turns", () => laterTurns.loadNextPage(), { class: "link centered" }),
        ),
      ];
    }

    return () =>
      renderResource(earlierTurns, (earlierPages) =>
        laterTurns
          ? renderResource(laterTurns, (laterPages) => renderTurns(earlierPages, laterPages))
          : renderTurns(earlierPages),
      );
  },
);
