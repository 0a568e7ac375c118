/** Infers from resent history that a call without `turnId` regenerates the last stored reply. */

import type { ChatMessage } from "../types.ts";
import { extractText } from "./messages.ts";

/**
 * Whether `history` and `exchange` repeat `window` up to its last question, or up to its last reply, which the call then
 * continues. If they could also be the whole of `window` and a new question, as when "go on" is sent twice, the result
 * is false.
 */
export function repeatsLastExchange(
  history: readonly ChatMessage[],
  exchange: readonly ChatMessage[],
  window: readonly ChatMessage[],
): boolean {
  if (exchange.at(-1)?.role === "assistant") {
    return hasCommonSuffix(buildKeys([...history, ...exchange]), buildKeys(window));
  }
  const questionIndex = window.findLastIndex(({ role }) => role === "user");
  const historyKeys = buildKeys(history);
  return (
    exchange.length === 1 &&
    hasCommonSuffix(buildKeys(exchange), buildKeys(window.slice(0, questionIndex + 1))) &&
    hasCommonSuffix(historyKeys, buildKeys(window.slice(0, questionIndex))) &&
    !hasCommonSuffix(historyKeys, buildKeys(window))
  );
}

/** Omits tool rounds and whitespace, which callers do not resend exactly. */
function buildKeys(messages: readonly ChatMessage[]): string[] {
  return messages
    .filter((message) => message.role === "user" || (message.role === "assistant" && !message.tool_calls?.length))
    .map(({ role, content }) => `${role}:${extractText(content).replaceAll(/\s/g, "")}`);
}

/** Whether the shorter list is a non-empty suffix of the longer one. */
function hasCommonSuffix(left: readonly string[], right: readonly string[]): boolean {
  const overlap = Math.min(left.length, right.length);
  return overlap > 0 && left.slice(-overlap).every((key, index) => key === right.at(index - overlap));
}
