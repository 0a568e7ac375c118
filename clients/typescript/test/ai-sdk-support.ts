/** Helpers for the tests that call the AI SDK. */

import { generateText, isStepCount, type LanguageModel, streamText, tool } from "ai";
import { z } from "zod";
import { scriptModel } from "./support.ts";

export const WEATHER_CALL = { tool: "getWeather", arguments: { city: "Lisbon" } };
export const PAUSED_REPLY = { content: ["Once", " upon"], pause_after: 1 };
export const inputSchema = z.object({ city: z.string() });

export function buildToolOptions(execute: () => unknown = () => "Sunny") {
  return { tools: { getWeather: tool({ inputSchema, execute }) }, stopWhen: isStepCount(5) };
}

type CallOptions = Parameters<typeof generateText<ReturnType<typeof buildToolOptions>["tools"]>>[0];

/** Each function makes one call, and returns its result when it has ended. */
export const CALL_FUNCTIONS = {
  generateText: (options: CallOptions) => generateText(options),
  async streamText(options: CallOptions) {
    const result = streamText({ ...options, onError: () => {} } as Parameters<typeof streamText>[0]);
    const text = (await Array.fromAsync(result.textStream)).join("");
    return { text, responseMessages: await result.responseMessages, response: await result.response };
  },
};

export async function abortAfterFirstChunk(model: LanguageModel): Promise<void> {
  await scriptModel(PAUSED_REPLY);
  const controller = new AbortController();
  for await (const _ of streamText({ model, prompt: "A story", abortSignal: controller.signal }).textStream) {
    controller.abort();
  }
}
