// The conversation that the User page shows. It is mirrored in the URL, so that a link opens the same turn.

import { renderId } from "../../components/elements.js";
import { buildUrl } from "../../lib/router.js";
import { tags } from "../../lib/view.js";

const { a } = tags;

export class ConversationSelection {
  /** Increases with each selection, so that following the same link again scrolls to its turn again. */
  version = 0;

  /**
   * @param {string} userId
   * @param {string | null} conversationId null until the list of conversations has selected the newest.
   * @param {number | null} citedSeq The turn to highlight.
   */
  constructor(userId, conversationId, citedSeq) {
    this.userId = userId;
    this.conversationId = conversationId;
    this.citedSeq = citedSeq;
    /** Whether the operator asked for this conversation, in which case the page scrolls to it. */
    this.isExplicit = conversationId !== null;
  }

  /**
   * @param {string | null} conversationId
   * @param {number | null} citedSeq
   * @param {boolean} isExplicit
   */
  selectConversation(conversationId, citedSeq, isExplicit) {
    Object.assign(this, { conversationId, citedSeq, isExplicit, version: this.version + 1 });
    history.replaceState(null, "", this.#buildUrl(isExplicit ? conversationId : null, citedSeq));
  }

  /**
   * Return the attributes of a link that opens a conversation without reloading the other panels.
   * @param {string} conversationId
   * @param {number | null} seq
   */
  buildLinkAttributes(conversationId, seq) {
    return {
      href: this.#buildUrl(conversationId, seq),
      onclick: (/** @type {MouseEvent} */ event) => {
        if (event.ctrlKey || event.metaKey || event.shiftKey) return; // the browser opens a new tab
        event.preventDefault();
        this.selectConversation(conversationId, seq, true);
      },
    };
  }

  /**
   * @param {string} conversationId
   * @param {number | null} seq
   */
  renderCitation(conversationId, seq) {
    return a(this.buildLinkAttributes(conversationId, seq), renderId(conversationId), seq !== null && ` #${seq}`);
  }

  /**
   * @param {string | null} conversationId
   * @param {number | null} seq
   */
  #buildUrl(conversationId, seq) {
    return buildUrl("user", { id: this.userId, conversation: conversationId, turn: seq });
  }
}
