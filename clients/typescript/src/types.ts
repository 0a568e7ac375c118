/** The API's types. They derive from `openapi.json`, except the chat messages, which it leaves unconstrained. */

import type { components, paths } from "./generated/openapi.ts";

export type { components, paths };

type Schemas = components["schemas"];
type Override<Base, Fields> = Omit<Base, keyof Fields> & Fields;

export interface TextPart {
  type: "text";
  text: string;
}

export type AttachmentPart =
  | { type: "image_url"; image_url: { url: string } }
  | { type: "input_audio"; input_audio: { data: string; format: "wav" | "mp3" } }
  | { type: "file"; file: { file_data?: string; file_id?: string; filename?: string } };

export type ToolCall =
  | { id: string; type: "function"; function: { name: string; arguments: string } }
  | { id: string; type: "custom"; custom: { name: string; input: string } };

export interface AssistantMessage {
  role: "assistant";
  content: string | TextPart[] | null;
  tool_calls?: ToolCall[];
  reasoning_content?: string;
}

/** An OpenAI chat message, as Turnkeep returns it. */
export type ChatMessage =
  | { role: "system"; content: string }
  | { role: "user"; content: string | (TextPart | AttachmentPart)[] }
  | AssistantMessage
  | { role: "tool"; content: string | TextPart[]; tool_call_id: string };

interface MessageFields {
  role: string;
  content?: unknown;
  tool_calls?: readonly unknown[] | null | undefined;
}

/** Any provider's chat message. The first member accepts an SDK's interface, and the second a literal's extra fields. */
export type MessageInput = MessageFields | (MessageFields & Record<string, unknown>);

export type ContextRequest = Override<Schemas["ContextRequest"], { input?: string | readonly MessageInput[] | null }>;
export type AppendTurnRequest = Override<Schemas["AppendTurnRequest"], { messages: readonly MessageInput[] }>;

// The server sends every field of a response, but the schema marks those with a default as optional.
export type Context = Override<Required<Schemas["Context"]>, { messages: ChatMessage[] }>;
export type Turn = Override<Required<Schemas["Turn"]>, { messages: ChatMessage[]; previous_replies: ChatMessage[][] }>;
export type Conversation = Required<Schemas["Conversation"]>;
export type Fact = Required<Schemas["Fact"]>;
export type Hit = Required<Schemas["Hit"]>;
export type Memory = Required<Schemas["Memory"]>;
export type Receipt = Required<Schemas["Receipt"]>;
export type Summary = Required<Schemas["Summary"]>;
export type User = Required<Schemas["User"]>;

export interface Page<Item> {
  data: Item[];
  /** The `cursor` of the following page, or null on the last page. */
  next: string | null;
}

export interface RequestOptions {
  /** Aborts the request and its retries. */
  signal?: AbortSignal | undefined;
}

/** One line of an export, whose other fields depend on `type`. */
export interface ExportRecord {
  type: string;
  [field: string]: unknown;
}
