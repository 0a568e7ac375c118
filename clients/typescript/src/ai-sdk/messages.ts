/** Converts between the AI SDK's prompt messages and the OpenAI chat messages that Turnkeep stores. */

import type {
  LanguageModelV4FilePart as FilePart,
  LanguageModelV4Content as GeneratedPart,
  LanguageModelV4Message as PromptMessage,
  LanguageModelV4ToolResultOutput as ToolOutput,
} from "@ai-sdk/provider";
import type { AssistantMessage, AttachmentPart, ChatMessage, TextPart, ToolCall } from "../types.ts";

type PromptPart<Role> = Extract<PromptMessage, { role: Role; content: unknown[] }>["content"][number];

const DATA_URL_PREFIX_PATTERN = /^data:([^;,]+)[^,]*;base64,/;

export function convertToChatMessages(message: PromptMessage): ChatMessage[] {
  switch (message.role) {
    case "system":
      return [];
    case "user": {
      const parts = message.content.map((part) => (part.type === "file" ? convertFile(part) : createText(part.text)));
      const [firstPart] = parts;
      return [{ role: "user", content: parts.length === 1 && firstPart?.type === "text" ? firstPart.text : parts }];
    }
    case "assistant":
      return [convertToAssistantMessage(message.content)];
    case "tool":
      return message.content
        .filter((part) => part.type === "tool-result")
        .map((part) => ({ role: "tool", tool_call_id: part.toolCallId, content: serializeToolOutput(part.output) }));
  }
}

/** Tools that the provider executed are omitted, because no tool message follows their calls. */
export function convertToAssistantMessage(
  parts: readonly (GeneratedPart | PromptPart<"assistant">)[],
): AssistantMessage & { content: string | null } {
  const joinTexts = (type: "text" | "reasoning") => parts.map((part) => (part.type === type ? part.text : "")).join("");
  const reasoning = joinTexts("reasoning");
  const toolCalls = parts
    .filter((part) => part.type === "tool-call")
    .filter((part) => !part.providerExecuted)
    .map(({ toolCallId, toolName, input }): ToolCall => {
      const json = typeof input === "string" ? input : JSON.stringify(input);
      return { id: toolCallId, type: "function", function: { name: toolName, arguments: json } };
    });
  return {
    role: "assistant",
    content: joinTexts("text") || null,
    ...(reasoning && { reasoning_content: reasoning }),
    ...(toolCalls.length > 0 && { tool_calls: toolCalls }),
  };
}

/** `window` is in Turnkeep's normalised form, so each tool result follows its call. */
export function convertToPrompt(window: readonly ChatMessage[]): PromptMessage[] {
  const toolNames = new Map<string, string>();
  const prompt: PromptMessage[] = [];
  for (const message of window) {
    if (message.role === "user") {
      const parts = typeof message.content === "string" ? [createText(message.content)] : message.content;
      prompt.push({ role: "user", content: parts.map(convertUserPart) });
    } else if (message.role === "assistant") {
      const text = extractText(message.content);
      const content: PromptPart<"assistant">[] = text ? [createText(text)] : [];
      if (message.reasoning_content) content.unshift({ type: "reasoning", text: message.reasoning_content });
      for (const call of message.tool_calls ?? []) {
        const [toolName, input] =
          call.type === "custom"
            ? [call.custom.name, call.custom.input]
            : [call.function.name, JSON.parse(call.function.arguments)];
        toolNames.set(call.id, toolName);
        content.push({ type: "tool-call", toolCallId: call.id, toolName, input });
      }
      prompt.push({ role: "assistant", content });
    } else if (message.role === "tool") {
      const result: PromptPart<"tool"> = {
        type: "tool-result",
        toolCallId: message.tool_call_id,
        toolName: toolNames.get(message.tool_call_id) ?? "",
        output: { type: "text", value: extractText(message.content) },
      };
      // Gemini requires the results of parallel calls in one message.
      const previousMessage = prompt.at(-1);
      if (previousMessage?.role === "tool") previousMessage.content.push(result);
      else prompt.push({ role: "tool", content: [result] });
    }
  }
  return prompt;
}

export function extractText(content: string | null | readonly { type: string; text?: string }[]): string {
  if (typeof content === "string") return content;
  return (content ?? []).flatMap((part) => (part.type === "text" ? part.text : [])).join("\n");
}

export function createText(text: string): TextPart {
  return { type: "text", text };
}

/** The same note that Turnkeep puts in a window for an attachment that it cannot send. */
function describeAttachment(label: string): TextPart {
  return createText(`[Attachment omitted: ${label}]`);
}

function convertFile({ data, mediaType, filename }: FilePart): TextPart | AttachmentPart {
  let url: string;
  switch (data.type) {
    case "reference": // valid only at one provider
      return describeAttachment(filename ?? mediaType);
    case "url":
      url = data.url.href;
      break;
    case "text": // stored as a file, so that a document's statements are not extracted as the user's own
      url = `data:${mediaType};base64,${new TextEncoder().encode(data.text).toBase64()}`;
      break;
    case "data":
      url = `data:${mediaType};base64,${typeof data.data === "string" ? data.data : data.data.toBase64()}`;
  }
  if (mediaType.startsWith("image")) return { type: "image_url", image_url: { url } };
  if (!url.startsWith("data:")) return describeAttachment(filename ?? mediaType);
  return { type: "file", file: { file_data: url, filename } };
}

function convertUserPart(part: TextPart | AttachmentPart): PromptPart<"user"> {
  switch (part.type) {
    case "text":
      return part;
    case "image_url": {
      const url = URL.parse(part.image_url.url);
      const linkedImage = url && ({ type: "file", mediaType: "image/*", data: { type: "url", url } } as const);
      return parseDataUrl(part.image_url.url) ?? linkedImage ?? describeAttachment("image");
    }
    case "input_audio": {
      const { data, format } = part.input_audio;
      return { type: "file", mediaType: format === "mp3" ? "audio/mpeg" : "audio/wav", data: { type: "data", data } };
    }
    case "file": {
      const { file_data = "", filename } = part.file;
      const file = parseDataUrl(file_data);
      return file ? { ...file, filename } : describeAttachment(filename ?? "file");
    }
    default: // a provider's own type that another client stored, such as `video_url`
      return describeAttachment("file");
  }
}

function parseDataUrl(url: string): FilePart | undefined {
  const [prefix, mediaType] = DATA_URL_PREFIX_PATTERN.exec(url) ?? [];
  if (!prefix || !mediaType) return undefined;
  return { type: "file", mediaType, data: { type: "data", data: url.slice(prefix.length) } };
}

function serializeToolOutput(output: ToolOutput): string {
  switch (output.type) {
    case "text":
    case "error-text":
      return output.value;
    case "json":
    case "error-json":
      return JSON.stringify(output.value);
    case "execution-denied":
      return output.reason ?? "The user denied this tool call.";
    case "content":
      return extractText(
        output.value.map((part) => (part.type === "file" ? describeAttachment(part.filename ?? part.mediaType) : part)),
      );
  }
}
