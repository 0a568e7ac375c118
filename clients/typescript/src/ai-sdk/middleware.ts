import type { LanguageModelV4Middleware } from "@ai-sdk/provider";
import { attachLoopRead } from "./prompt.ts";
import { type MiddlewareOptions, prepareStep } from "./step.ts";
import { recordStream } from "./stream.ts";

export type { MiddlewareOptions };

/** Adds the user's memory to each model call, and stores its reply. Pass it to `wrapLanguageModel`. */
export function createTurnkeepMiddleware(options: MiddlewareOptions): LanguageModelV4Middleware {
  return {
    specificationVersion: "v4",

    async wrapGenerate({ model, params }) {
      const step = await prepareStep(options, params);
      const result = await model.doGenerate({ ...params, prompt: step.prompt });
      if (result.finishReason.unified === "error") return result;
      await step.storeReply(result.content);
      return { ...result, content: result.content.map((part) => attachLoopRead(part, step.read)) };
    },

    async wrapStream({ model, params }) {
      const step = await prepareStep(options, params);
      const result = await model.doStream({ ...params, prompt: step.prompt });
      return { ...result, stream: recordStream(result.stream, step, params.abortSignal) };
    },
  };
}
