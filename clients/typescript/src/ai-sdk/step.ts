/** One model call: its prompt with memory, and the turn that stores its reply. */

import type {
  LanguageModelV4Content as GeneratedPart,
  LanguageModelV4CallOptions,
  LanguageModelV4Message as PromptMessage,
} from "@ai-sdk/provider";
import type { Turnkeep } from "../client.ts";
import type { AppendTurnRequest, ChatMessage, ContextRequest } from "../types.ts";
import {
  convertToAssistantMessage,
  convertToChatMessages,
  convertToPrompt,
  createText,
  extractText,
} from "./messages.ts";
import { findLoopRead, type LoopRead, type PromptSections, removeLoopReads, splitPrompt } from "./prompt.ts";
import { repeatsLastExchange } from "./regeneration.ts";
import { validateTurn } from "./validation.ts";

export interface MiddlewareOptions {
  client: Turnkeep;
  user: string;
  conversation: string;
  /** The agent that the conversation belongs to. */
  agent?: string | undefined;
  /** Your id for the user's message. Reusing an id regenerates or edits that turn, and erases the later ones. */
  turnId?: string | undefined;
  /** The number of leading messages that are few-shot examples. They are sent, and never stored. Default: 0. */
  exampleCount?: number | undefined;
  /** Adds memory but stores nothing, for a title, a guardrail or a sub-agent. */
  readOnly?: boolean | undefined;
  /** The user's IANA time zone. Default: the tenant's `timezone`. */
  timezone?: string | undefined;
  /** Options for reading memory. `reasoning` defaults to `none`. */
  context?: Pick<ContextRequest, "max_tokens" | "recall" | "scope" | "reasoning"> | undefined;
  /** Options for each stored turn. */
  turn?: Pick<AppendTurnRequest, "tier" | "metadata"> | undefined;
}

export interface Step {
  prompt: PromptMessage[];
  /** What the next step of a tool loop needs. Undefined with `readOnly`. */
  read: LoopRead | undefined;
  storeReply(content: readonly GeneratedPart[], options?: { interrupted: boolean }): Promise<void>;
}

interface StepMemory {
  block: string | undefined;
  window: ChatMessage[];
  /** What recall found, which goes before the user's text. */
  recalledText: string;
  read: LoopRead;
}

/** Keeps no state between steps, so a tool loop can continue in another request or process. */
export async function prepareStep(options: MiddlewareOptions, params: LanguageModelV4CallOptions): Promise<Step> {
  const sections = splitPrompt(params.prompt, options.exampleCount ?? 0, options.turnId);
  const { exchange } = sections;
  const firstRead = options.readOnly ? undefined : findLoopRead(exchange);
  const turnId = firstRead ? firstRead.turnId : options.turnId;
  // Memory is read without the turn `turnId`, so each of its steps sends and stores the whole exchange.
  const startsTurn = turnId !== undefined || !exchange.some(({ role }) => role === "tool");
  const lastReplyIndex = exchange.findLastIndex(({ role }) => role === "assistant");
  const newResults = startsTurn ? sections.lateResults : exchange.slice(lastReplyIndex + 1);
  const resultIds = newResults
    .flatMap(convertToChatMessages)
    .flatMap((message) => (message.role === "tool" ? message.tool_call_id : []));

  let memory = await readMemory(options, exchange, resultIds, turnId, params.abortSignal);
  if (startsTurn && turnId === undefined && !options.readOnly) {
    const regeneratedId = await findRegeneratedTurnId(options, sections, memory.window, params.abortSignal);
    if (regeneratedId) {
      memory = await readMemory(options, exchange, resultIds, regeneratedId, params.abortSignal);
      memory.read.isInferred = true;
    }
  }
  const read = firstRead ?? memory.read;
  const callIndex = memory.window.findLastIndex((message) => hasAnyCall(message, resultIds));
  let { window } = memory;
  let newMessages = exchange;
  let unstoredMessages = exchange;
  if (startsTurn && callIndex >= 0) {
    newMessages = unstoredMessages = [...newResults, ...exchange];
  } else if (!startsTurn && (firstRead || callIndex >= 0)) {
    // The window ends with the earlier rounds. The caller's copy is sent instead, because it has their signatures.
    const precedingMessages = callIndex >= 0 ? window.slice(0, callIndex) : window;
    const questionIndex = precedingMessages.findLastIndex(({ role }) => role === "user");
    window = window.slice(0, Math.max(0, questionIndex));
    unstoredMessages = newResults;
  }
  if (!options.readOnly)
    validateTurn(buildTurnMessages(unstoredMessages, []), options.turn?.metadata, options.timezone);

  return {
    prompt: [
      ...buildInstructions(sections.instructions, memory.block),
      ...sections.examples,
      ...convertToPrompt(window),
      ...insertRecalledText(newMessages, memory.recalledText).map(removeLoopReads),
    ],
    read: options.readOnly ? undefined : read,
    async storeReply(content, replyOptions) {
      if (options.readOnly) return;
      const { client, user, conversation, agent, timezone } = options;
      const messages = buildTurnMessages(unstoredMessages, content);
      // Without an id, the token names the turn to regenerate, and the server keeps the replaced reply. A random id
      // lets a later call name this turn.
      const id = read.isInferred ? undefined : (turnId ?? crypto.randomUUID());
      const turn = { ...options.turn, ...replyOptions, messages, id, agent, read_token: read.readToken };
      await client.addTurn(user, conversation, turn, { timezone });
    },
  };
}

async function findRegeneratedTurnId(
  { client, user, conversation }: MiddlewareOptions,
  { history, exchange }: PromptSections,
  window: readonly ChatMessage[],
  signal: AbortSignal | undefined,
): Promise<string | undefined> {
  const newMessages = exchange.flatMap(convertToChatMessages);
  if (!repeatsLastExchange(history.flatMap(convertToChatMessages), newMessages, window)) return undefined;
  for await (const turn of client.listTurns(user, conversation, { order: "desc", limit: 5 }, { signal })) {
    if (turn.messages.some(({ role }) => role === "user")) return turn.id ?? undefined;
  }
  return undefined;
}

/**
 * Sends only what selects memory: `resultIds`, which keep their stored call in the window, and the user's text, which
 * is the query for recall.
 */
async function readMemory(
  { client, user, conversation, agent, context: contextOptions }: MiddlewareOptions,
  exchange: readonly PromptMessage[],
  resultIds: readonly string[],
  turnId: string | undefined,
  signal: AbortSignal | undefined,
): Promise<StepMemory> {
  const question = extractText(exchange[findQuestionIndex(exchange)]?.content ?? "");
  const input = [
    ...resultIds.map((id) => ({ role: "tool", tool_call_id: id, content: "" })),
    { role: "user", content: question },
  ];
  const request = { reasoning: "none" as const, ...contextOptions, input, agent, turn_id: turnId };
  const { messages, read_token } = await client.getContext(user, conversation, request, { trackRead: false, signal });
  const block = messages[0]?.role === "system" ? messages[0].content : undefined;
  const extendedQuestion = extractText(messages.at(-1)?.content ?? "");
  return {
    block,
    window: messages.slice(block === undefined ? 0 : 1, -input.length),
    recalledText: extendedQuestion.slice(0, extendedQuestion.length - question.length),
    read: { readToken: read_token, ...(turnId !== undefined && { turnId }) },
  };
}

/** Returns the index of the last user message that precedes every reply. */
function findQuestionIndex(messages: readonly PromptMessage[]): number {
  const replyIndex = messages.findIndex(({ role }) => role === "assistant");
  return messages.slice(0, replyIndex < 0 ? undefined : replyIndex).findLastIndex(({ role }) => role === "user");
}

function hasAnyCall(message: ChatMessage, callIds: readonly string[]): boolean {
  return message.role === "assistant" && (message.tool_calls ?? []).some(({ id }) => callIds.includes(id));
}

/** Extends the last system message, because many providers reject an additional one. */
function buildInstructions(instructions: PromptSections["instructions"], block: string | undefined): PromptMessage[] {
  if (block === undefined) return instructions;
  const lastMessage = instructions.at(-1);
  if (!lastMessage) return [{ role: "system", content: block }];
  return instructions.with(-1, { ...lastMessage, content: `${lastMessage.content}\n\n${block}` });
}

function insertRecalledText(messages: readonly PromptMessage[], recalledText: string): readonly PromptMessage[] {
  const index = findQuestionIndex(messages);
  const message = messages[index];
  if (!recalledText || message?.role !== "user") return messages;
  const [firstPart] = message.content;
  const content =
    firstPart?.type === "text"
      ? message.content.with(0, { ...firstPart, text: recalledText + firstPart.text })
      : [createText(recalledText), ...message.content];
  return messages.with(index, { ...message, content });
}

/** Omits the user messages that the application inserted between the steps. */
function buildTurnMessages(messages: readonly PromptMessage[], content: readonly GeneratedPart[]): ChatMessage[] {
  const questionIndex = findQuestionIndex(messages);
  const newMessages = messages.filter(({ role }, index) => role !== "user" || index <= questionIndex);
  const lastMessage = newMessages.at(-1);
  const isPrefill = lastMessage?.role === "assistant";
  const reply = convertToAssistantMessage(isPrefill ? [...lastMessage.content, ...content] : content);
  return [...(isPrefill ? newMessages.slice(0, -1) : newMessages).flatMap(convertToChatMessages), reply];
}
