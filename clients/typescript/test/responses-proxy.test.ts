/** The AI SDK's default OpenAI model through `POST /v1/responses`, without this package's middleware. */

import assert from "node:assert/strict";
import { describe, it } from "node:test";
import { createOpenAI } from "@ai-sdk/openai";
import { type ModelMessage, streamText } from "ai";
import {
  abortAfterFirstChunk,
  buildToolOptions,
  CALL_FUNCTIONS,
  PAUSED_REPLY,
  WEATHER_CALL,
} from "./ai-sdk-support.ts";
import {
  client,
  createUserId,
  createUserWithTurns,
  getPromptContents,
  getStoredContents,
  listPrompts,
  releaseModel,
  scriptModel,
  waitUntil,
} from "./support.ts";

function createModel(user: string, headers: Record<string, string> = { "X-Conversation-Id": "chat" }) {
  const openai = createOpenAI({
    baseURL: `${client.url}/v1`,
    apiKey: process.env.TURNKEEP_API_KEY,
    headers: { "X-User-Id": encodeURIComponent(user), ...headers },
  });
  return openai("gpt-6-luna");
}

for (const [mode, callModel] of Object.entries(CALL_FUNCTIONS)) {
  describe(`the Responses proxy with ${mode}`, () => {
    for (const [history, openai] of Object.entries({ references: {}, "whole items": { store: false } })) {
      it(`stores a tool loop once if the history is resent as ${history}`, async () => {
        const user = createUserId();
        const messages: ModelMessage[] = [];
        const options = { model: createModel(user), messages, providerOptions: { openai }, ...buildToolOptions() };
        await scriptModel("Hello", { ...WEATHER_CALL, reasoning: "Use the tool" }, "It is sunny.", "Goodbye");
        for (const question of ["Hi", "Weather?", "Thanks"]) {
          messages.push({ role: "user", content: question });
          messages.push(...(await callModel(options)).responseMessages);
        }

        const expectedContents = ["Hi", "Hello", "Weather?", null, "Sunny", "It is sunny.", "Thanks"];
        assert.deepEqual(await getPromptContents(), expectedContents);
        assert.deepEqual(await getStoredContents(user), [...expectedContents, "Goodbye"]);
      });
    }

    it("adds the memory of another conversation", async () => {
      const user = await createUserWithTurns("记住我住在杭州。");
      await client.flushUser(user);
      await scriptModel();
      await callModel({ model: createModel(user, { "X-Conversation-Id": "second" }), prompt: "我住哪里？" });

      assert.match(String((await getPromptContents())[0]), /杭州/);
    });

    it("continues from previousResponseId, with a tool loop", async () => {
      const user = createUserId();
      await scriptModel("Hello", WEATHER_CALL, "It is sunny.");
      const { response } = await callModel({ model: createModel(user), prompt: "Hi" });
      const providerOptions = { openai: { previousResponseId: response.id } };
      await callModel({ model: createModel(user), prompt: "Weather?", providerOptions, ...buildToolOptions() });

      assert.deepEqual(await getPromptContents(), ["Hi", "Hello", "Weather?", null, "Sunny"]);
      assert.deepEqual(await getStoredContents(user), ["Hi", "Hello", "Weather?", null, "Sunny", "It is sunny."]);
    });

    it("takes the conversation's id from the conversation option, with a tool loop", async () => {
      const user = await createUserWithTurns("Hi");
      await scriptModel(WEATHER_CALL, "It is sunny.");
      const providerOptions = { openai: { conversation: "chat" } };
      await callModel({ model: createModel(user, {}), prompt: "Weather?", providerOptions, ...buildToolOptions() });

      assert.deepEqual(await getPromptContents(), ["Hi", "Noted.", "Weather?", null, "Sunny"]);
      assert.deepEqual(await getStoredContents(user), ["Hi", "Noted.", "Weather?", null, "Sunny", "It is sunny."]);
    });

    it("replays the reply for a repeated Idempotency-Key", async () => {
      const options = { model: createModel(createUserId()), prompt: "Hi", headers: { "Idempotency-Key": "1" } };
      await scriptModel("Hello");
      await callModel(options);

      assert.equal((await callModel(options)).text, "Hello");
      assert.equal((await listPrompts()).length, 1);
    });
  });
}

describe("an incomplete stream from the Responses proxy", () => {
  it("is stored after an abort", async () => {
    const user = createUserId();
    await abortAfterFirstChunk(createModel(user));
    await waitUntil(async () => (await getStoredContents(user)).length);

    assert.deepEqual(await getStoredContents(user), ["A story", "Once"]);
  });

  it("reports an erasure to onError", async () => {
    const user = await createUserWithTurns("My secret");
    await scriptModel(PAUSED_REPLY);
    const errorCodes: unknown[] = [];
    const onError = ({ error }: { error: unknown }) => void errorCodes.push((error as { code: unknown }).code);
    for await (const text of streamText({ model: createModel(user), prompt: "A story", onError }).textStream) {
      if (text === "Once") await client.deleteUser(user).then(releaseModel);
    }

    assert.deepEqual(errorCodes, ["erased_since_read"]);
    assert.deepEqual(await getStoredContents(user), []);
  });
});
