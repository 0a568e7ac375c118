/** Stores the reply of a streamed step while it passes through. */

import type {
  LanguageModelV4Content as GeneratedPart,
  LanguageModelV4ToolCall,
  LanguageModelV4StreamPart as StreamPart,
} from "@ai-sdk/provider";
import { ConflictError } from "../errors.ts";
import { attachLoopRead } from "./prompt.ts";
import type { Step } from "./step.ts";

/**
 * A complete reply is stored before its `finish` part is emitted, and the stream fails if it cannot be stored. After an
 * abort, the partial text is stored as `interrupted`. After a provider's error nothing is stored, so a retry is not a
 * duplicate.
 */
export function recordStream(
  source: ReadableStream<StreamPart>,
  step: Step,
  signal: AbortSignal | undefined,
): ReadableStream<StreamPart> {
  const reader = source.getReader();
  const content: GeneratedPart[] = [];
  const toolCalls: LanguageModelV4ToolCall[] = [];
  let isRecording = true;
  let partialWrite: Promise<unknown> | undefined;

  function stopRecording(): void {
    isRecording = false;
    signal?.removeEventListener("abort", storePartialReply);
  }

  function storePartialReply(): void {
    const textParts = content.filter((part) => part.type === "text" && part.text);
    if (isRecording && textParts.length)
      partialWrite = step.storeReply(textParts, { interrupted: true }).catch(reportError);
    stopRecording();
  }

  /** Returns the parts to emit. Tool calls wait for the write, so that no tool runs for a rejected reply. */
  async function recordPart(part: StreamPart): Promise<StreamPart[]> {
    if (part.type === "text-delta" || part.type === "reasoning-delta") {
      content.push({ type: part.type === "text-delta" ? "text" : "reasoning", text: part.delta });
    } else if (part.type === "tool-call" && !part.providerExecuted) {
      toolCalls.push(part);
      return [];
    } else if (part.type === "finish" && part.finishReason.unified !== "error") {
      stopRecording();
      await step.storeReply([...content, ...toolCalls]);
      return [...toolCalls.splice(0).map((call) => attachLoopRead(call, step.read)), part];
    } else if (part.type === "finish" || part.type === "error") {
      stopRecording();
      return [...toolCalls.splice(0), part];
    }
    return [part];
  }

  signal?.addEventListener("abort", storePartialReply);
  return new ReadableStream({
    async pull(controller) {
      try {
        let parts: StreamPart[] = [];
        while (!parts.length) {
          const { done, value: part } = await reader.read();
          if (done) {
            stopRecording();
            for (const call of toolCalls) controller.enqueue(call);
            return controller.close();
          }
          parts = isRecording ? await recordPart(part) : [part];
        }
        for (const part of parts) controller.enqueue(part);
      } catch (error) {
        stopRecording();
        await Promise.allSettled([partialWrite, reader.cancel(error)]);
        throw error;
      }
    },
    async cancel(reason) {
      storePartialReply();
      await Promise.allSettled([partialWrite, reader.cancel(reason)]);
    },
  });
}

/** The caller has aborted, so no one receives this error. A conflict is expected after an erasure. */
function reportError(error: unknown): void {
  if (error instanceof ConflictError) return;
  process.emitWarning(`The partial reply of an aborted stream was not stored: ${error}`, "TurnkeepWarning");
}
