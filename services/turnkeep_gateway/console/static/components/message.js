// Renders a chat message in any format that the API stores. Attachments are shown by type and are never fetched.

import { tags } from "../lib/view.js";
import { renderBadge, renderId, renderMutedText, renderText } from "./elements.js";

const { code, details, div, span, summary } = tags;

/**
 * Messages are stored unmodified, so any field can have any JSON type.
 * @param {unknown} message
 */
export function renderMessage(message) {
  const fields = getFields(message);
  const { role, name: authorName, content } = fields;
  const reasoning = fields.reasoning_content || fields.reasoning;
  const body = [
    reasoning ? details({}, summary({}, "Reasoning"), renderValue(reasoning)) : null,
    ...(Array.isArray(content) ? content.map(renderContentPart) : [content ? renderValue(content) : null]),
    fields.refusal ? renderRefusal(fields.refusal) : null,
    fields.audio ? [renderBadge("audio"), renderValue(getFields(fields.audio).transcript ?? "")] : null,
    ...(Array.isArray(fields.tool_calls) ? fields.tool_calls.map(renderToolCall) : []),
    fields.function_call ? renderToolCall({ function: fields.function_call }) : null,
  ];
  return div(
    { class: "message", "data-role": String(role) },
    span({ class: "message-role" }, String(role), authorName ? [" · ", renderId(stringifyValue(authorName))] : null),
    body.some(Boolean) ? body : renderMutedText("(empty)"),
  );
}

/** @param {unknown} part */
function renderContentPart(part) {
  const { type, text, refusal } = getFields(part);
  if (typeof text === "string") return text ? renderText(text) : null;
  return type === "refusal" ? renderRefusal(refusal) : renderBadge(stringifyValue(type));
}

/** @param {unknown} toolCall */
function renderToolCall(toolCall) {
  const { function: functionCall, custom: customCall } = getFields(toolCall);
  const { name, arguments: functionArguments, input } = getFields(functionCall ?? customCall);
  return code(
    {},
    renderValue(name ? `${stringifyValue(name)}(${stringifyValue(functionArguments ?? input ?? "")})` : toolCall),
  );
}

/** @param {unknown} refusal */
const renderRefusal = (refusal) => [renderBadge("refusal", "warning"), renderValue(refusal)];

/** @param {unknown} value */
const renderValue = (value) => renderText(stringifyValue(value));

/** @param {unknown} value */
const stringifyValue = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));

/**
 * @param {unknown} value
 * @returns {Record<string, unknown>}
 */
const getFields = (value) => (value && typeof value === "object" ? { ...value } : {});
