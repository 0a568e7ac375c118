// A preview of the next prompt: the tokens of each part, the memories and recalled messages in it, and its messages.

import { showDialog } from "../../components/dialog.js";
import {
  renderButton,
  renderEmptyState,
  renderJson,
  renderMutedText,
  renderPanel,
  renderText,
  renderWarning,
} from "../../components/elements.js";
import { Form, renderField, renderInput, renderSelect, renderSubmitButton } from "../../components/forms.js";
import { renderMessage } from "../../components/message.js";
import { renderResource } from "../../components/resources.js";
import { buildConversationPath, sendRequest } from "../../lib/api.js";
import { formatCount, formatNumber } from "../../lib/format.js";
import { Resource } from "../../lib/resource.js";
import { defineComponent, tags } from "../../lib/view.js";
import { renderHit } from "./conversations.js";
import { renderMemoryText } from "./memories.js";

/** @import { Child } from "../../lib/view.js" */
/** @import { ConversationSelection } from "./selection.js" */

const { b, details, div, li, ol, rect, small, span, summary, svg, ul } = tags;

// A user without conversations can have memories. Reading this id's context creates nothing.
const PLACEHOLDER_CONVERSATION_ID = "new";

/** @type {{ name: keyof Api.TokenCounts, label: string, color: string }[]} */
const PROMPT_PARTS = [
  { name: "preamble", label: "preamble", color: "gray" },
  { name: "facts", label: "facts", color: "teal" },
  { name: "memories", label: "memories", color: "green" },
  { name: "summary", label: "summary", color: "amber" },
  { name: "window", label: "recent turns", color: "blue" },
  { name: "recall", label: "recall", color: "violet" },
];

export const PromptPanel = defineComponent(
  (/** @type {{ selection: ConversationSelection, conversationId: string | null }} */ props, ownerSignal) => {
    const { selection } = props;
    let { conversationId } = props;
    let fields = { input: "", budget: "", recall: "" };

    const preview = new Resource(ownerSignal, async (signal) => {
      const path = buildConversationPath({
        userId: selection.userId,
        conversationId: conversationId ?? PLACEHOLDER_CONVERSATION_ID,
      });
      const budget = fields.budget ? Number(fields.budget) : await loadDefaultBudget(signal);
      const body = { input: fields.input, max_tokens: budget, recall: fields.recall ? fields.recall === "on" : null };
      /** @type {Api.Context} */
      const context = await sendRequest("POST", `${path}/context`, { body, signal });
      return { budget, context };
    });

    /** @param {import("../../components/forms.js").FieldReader} readField */
    function applyFields(readField) {
      fields = { input: readField("input"), budget: readField("budget"), recall: readField("recall") };
      return preview.refresh();
    }

    return () => {
      if (conversationId !== props.conversationId) {
        conversationId = props.conversationId;
        preview.reload();
      }
      return renderPanel(
        "Next prompt",
        renderMutedText("Nothing is stored or sent to the chat model"),
        Form({
          onSubmit: applyFields,
          content: [
            div(
              { class: "full-width" },
              renderField(
                "Next message",
                renderInput({ name: "input", placeholder: "Type a message to see what it recalls" }),
              ),
            ),
            renderField("Budget", renderInput({ type: "number", name: "budget", min: 0, placeholder: "Default" })),
            renderField("Recall", renderSelect({ Default: "", On: "on", Off: "off" }, { name: "recall" })),
            renderSubmitButton("Show"),
          ],
        }),
        renderResource(preview, ({ budget, context }) => [
          renderTokenUsage(context, budget),
          renderContents(context, selection),
        ]),
      );
    };
  },
);

/** @param {AbortSignal} signal */
async function loadDefaultBudget(signal) {
  /** @type {{ context_tokens: number }} */
  const settings = await sendRequest("GET", "settings", { signal });
  return settings.context_tokens;
}

/**
 * @param {Api.Context} context
 * @param {number} budget
 */
function renderTokenUsage({ tokens: tokenCount, token_counts: tokenCounts, messages, ...context }, budget) {
  if (!tokenCounts) return null;
  let offset = 0;
  const segments = PROMPT_PARTS.map(({ name, color }) => {
    offset += tokenCounts[name];
    return rect({ "data-color": color, x: offset - tokenCounts[name], width: tokenCounts[name], height: 1 });
  });
  return div(
    { class: "token-usage" },
    div(
      { class: "section-header" },
      span({}, b({}, formatNumber(tokenCount)), ` of ${formatNumber(budget)} tokens`),
      renderButton("As JSON", () => showDialog({ title: "Prompt messages", content: renderJson(messages) }), {
        class: "link",
      }),
    ),
    svg({ viewBox: `0 0 ${Math.max(budget, 1)} 1`, preserveAspectRatio: "none", "aria-hidden": "true" }, segments),
    ul(
      { "aria-label": "Tokens of each part" },
      PROMPT_PARTS.map(({ name, label, color }) =>
        li({ class: "legend-item", "data-color": color }, b({}, formatNumber(tokenCounts[name])), ` ${label}`),
      ),
    ),
    context.omitted_turns > 0 &&
      renderWarning(`The prompt omits ${formatCount(context.omitted_turns, "turn")} that the summary does not cover.`),
    context.recall_omitted && renderWarning("Recall was omitted, because the search failed or was too slow."),
  );
}

/**
 * @param {Api.Context} context
 * @param {ConversationSelection} selection
 */
function renderContents({ facts, memories, recalled: hits, recalled_summaries: summaries, messages }, selection) {
  const memoryItems = [...facts.map((fact) => ({ ...fact, text: fact.value })), ...memories].map((memory) => {
    const source = memory.sources.at(-1);
    return li(
      {},
      div(
        {},
        renderMemoryText(memory),
        " ",
        source?.conversation && small({}, selection.renderCitation(source.conversation, source.seq)),
      ),
    );
  });
  const summaryItems = summaries.map(({ conversation: conversationId, text, through }) =>
    li(
      {},
      renderText(text),
      small(
        { class: "row" },
        selection.renderCitation(conversationId, null),
        renderMutedText(`summary through turn ${through}`),
      ),
    ),
  );
  return [
    renderPart("Memories used", memoryItems),
    renderPart("Recalled", [...hits.map((hit) => renderHit(hit, selection)), ...summaryItems]),
    messages.length
      ? details(
          { class: "prompt-part", open: true },
          summary({}, `Messages · ${formatNumber(messages.length)}`),
          div({ class: "messages", tabindex: 0 }, messages.map(renderMessage)),
        )
      : renderEmptyState("The prompt is empty."),
  ];
}

/**
 * @param {string} label
 * @param {Child[]} items
 */
const renderPart = (label, items) =>
  details(
    { class: "prompt-part", open: true },
    summary({}, `${label} · ${formatNumber(items.length)}`),
    ol({ class: "item-list", "aria-label": label }, items),
  );
