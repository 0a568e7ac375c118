/** Splits the prompt of one step into the parts that Turnkeep replaces, stores or leaves unchanged. */

import type { LanguageModelV4Message as PromptMessage, SharedV4ProviderMetadata } from "@ai-sdk/provider";
import { createArgumentError } from "../routes.ts";

export interface PromptSections {
  instructions: Extract<PromptMessage, { role: "system" }>[];
  examples: PromptMessage[];
  /** The earlier messages that the caller resent. The window replaces them. */
  history: PromptMessage[];
  /** The tool messages between the history's last reply and `exchange`, which no earlier step has stored. */
  lateResults: PromptMessage[];
  /** The user's new messages, and the tool rounds that have followed them. */
  exchange: PromptMessage[];
}

/** The first step's read. Every step of a tool loop is conditional on it. */
export type LoopRead = {
  readToken: string;
  /** The turn that each step rewrites with the exchange so far. Without it, each step is a turn of its own. */
  turnId?: string;
  /** Whether resent history, not the caller's `turnId`, selected that turn. */
  isInferred?: boolean;
};

export function splitPrompt(
  prompt: readonly PromptMessage[],
  exampleCount: number,
  turnId: string | undefined,
): PromptSections {
  const instructions = prompt.filter((message) => message.role === "system");
  const history = prompt.filter((message) => message.role !== "system");
  if (exampleCount !== 0 && !(exampleCount > 0 && exampleCount < history.length)) {
    const requirement = `must be from 0 to ${history.length - 1}, to leave the user's message, but is ${exampleCount}`;
    throw createArgumentError("exampleCount", requirement);
  }
  const examples = history.splice(0, exampleCount);
  // A user message after the tool results of the turn `turnId`, such as one from `prepareStep`, continues that turn.
  const questionIndex = history.findLastIndex(
    ({ role }, index) => role === "user" && !followsResultsOfTurn(history, index, turnId),
  );
  const lastReplyIndex = history.findLastIndex(({ role }, index) => role === "assistant" && index < questionIndex);
  const exchange = history.splice(lastReplyIndex + 1);
  const resultCount = exchange.findIndex(({ role }) => role !== "tool");
  const lateResults = exchange.splice(0, Math.max(0, resultCount));
  return { instructions, examples, history, lateResults, exchange };
}

function followsResultsOfTurn(messages: readonly PromptMessage[], index: number, turnId: string | undefined): boolean {
  if (turnId === undefined) return false;
  const reply = messages.slice(0, index).findLast(({ role }) => role === "assistant");
  return reply !== undefined && findLoopRead([reply])?.turnId === turnId;
}

/** The AI SDK returns a generated tool call's metadata with the next step, even through a browser. */
export function attachLoopRead<Part extends { type: string; providerMetadata?: SharedV4ProviderMetadata }>(
  part: Part,
  read: LoopRead | undefined,
): Part {
  if (part.type !== "tool-call" || read === undefined) return part;
  return { ...part, providerMetadata: { ...part.providerMetadata, turnkeep: read } };
}

export function findLoopRead(exchange: readonly PromptMessage[]): LoopRead | undefined {
  return exchange
    .flatMap((message) => (message.role === "assistant" ? message.content : []))
    .map((part) => part.providerOptions?.turnkeep)
    .find((read): read is LoopRead => typeof read?.readToken === "string");
}

/** A gateway provider would forward the token with the other provider options. */
export function removeLoopReads(message: PromptMessage): PromptMessage {
  if (message.role === "system") return message;
  const content = message.content.map((part) => {
    const { turnkeep, ...providerOptions } = part.providerOptions ?? {};
    return turnkeep ? { ...part, providerOptions } : part;
  });
  return { ...message, content } as PromptMessage;
}
