import assert from "node:assert/strict";
import { describe, it } from "node:test";
import { openai } from "@ai-sdk/openai";
import type { LanguageModelV4 } from "@ai-sdk/provider";
import {
  convertToModelMessages,
  generateText,
  type ModelMessage,
  readUIMessageStream,
  streamText,
  tool,
  wrapLanguageModel,
} from "ai";
import { z } from "zod";
import { createTurnkeepMiddleware, type MiddlewareOptions } from "../src/ai-sdk/middleware.ts";
import { Turnkeep } from "../src/index.ts";
import {
  abortAfterFirstChunk,
  buildToolOptions,
  CALL_FUNCTIONS,
  inputSchema,
  PAUSED_REPLY,
  WEATHER_CALL,
} from "./ai-sdk-support.ts";
import {
  buildExchange,
  client,
  createUserId,
  createUserWithTurns,
  ERASED_SINCE_READ,
  getContents,
  getPromptContents,
  getStoredContents,
  listPrompts,
  releaseModel,
  scriptModel,
  waitUntil,
} from "./support.ts";

function createModel(user: string, options?: Partial<MiddlewareOptions>, model: LanguageModelV4 = openai.chat("chat")) {
  const middleware = createTurnkeepMiddleware({ client, user, conversation: "chat", ...options });
  return wrapLanguageModel({ model, middleware });
}

for (const [mode, callModel] of Object.entries(CALL_FUNCTIONS)) {
  describe(`the middleware with ${mode}`, () => {
    it("adds a user's memory to their other conversations, and to no other user's", async () => {
      const user = createUserId();
      await scriptModel();
      await callModel({ model: createModel(user), prompt: "记住我住在杭州。" });
      await client.flushUser(user);

      const question = { instructions: "Be brief.", prompt: "我住哪里？" };
      await callModel({ model: createModel(user, { conversation: "second" }), ...question });
      assert.match(String((await getPromptContents())[0]), /^Be brief\.\n\n.*杭州/s);
      await callModel({ model: createModel(createUserId()), ...question });
      assert.deepEqual(await getPromptContents(), ["Be brief.", "我住哪里？"]);
    });

    for (const providerModel of [openai.chat("chat"), openai.responses("chat")]) {
      it(`stores each message of a tool loop once, with ${providerModel.provider}`, async () => {
        const user = await createUserWithTurns("Hi");
        const model = createModel(user, {}, providerModel);
        await scriptModel(WEATHER_CALL, WEATHER_CALL, "It is sunny.");

        const { text } = await callModel({ model, prompt: "Weather?", ...buildToolOptions() });
        const loopContents = ["Hi", "Noted.", "Weather?", null, "Sunny", null, "Sunny"];
        assert.equal(text, "It is sunny.");
        assert.deepEqual(await getPromptContents(), loopContents);
        assert.deepEqual(await getStoredContents(user), [...loopContents, text]);

        await callModel({ model, prompt: "Thanks" });
        assert.deepEqual(await getPromptContents(), [...loopContents, text, "Thanks"]);
      });
    }

    it("rejects a tool loop if its first step's memory is erased", async () => {
      const user = await createUserWithTurns("My secret");
      await scriptModel(WEATHER_CALL);

      const options = { model: createModel(user), ...buildToolOptions(() => client.deleteUser(user)) };
      await assert.rejects(callModel({ ...options, prompt: "Weather?" }), ERASED_SINCE_READ);
      assert.deepEqual(await getStoredContents(user), []);
    });

    for (const question of ["Weather?", "Weather in Lisbon?"]) {
      it(`replaces a turn that has a tool loop with "${question}", and erases the later turns`, async () => {
        const user = createUserId();
        const options = { model: createModel(user, { turnId: "1" }), ...buildToolOptions() };
        await scriptModel(WEATHER_CALL, "First", "Later", WEATHER_CALL, "Second");
        await callModel({ ...options, prompt: "Weather?" });
        await callModel({ model: createModel(user, { turnId: "2" }), prompt: "Thanks" });
        await callModel({ ...options, prompt: question });

        assert.deepEqual(await getPromptContents(-2), [question]);
        assert.deepEqual(await getStoredContents(user), [question, null, "Sunny", "Second"]);
      });
    }

    it("rejects a regenerated tool loop if its memory is erased directly after the first step", async () => {
      const user = await createUserWithTurns("My secret");
      await client.addTurn(user, "chat", { id: "1", messages: buildExchange("Weather?") });
      await scriptModel(WEATHER_CALL, "My secret");
      let erasure: Promise<unknown> | undefined;
      const erasingClient = new Turnkeep({
        async fetch(url, init) {
          const response = await fetch(url, init);
          if (String(url).endsWith("/turns")) erasure ??= client.deleteTurn(user, "chat", 1);
          await erasure;
          return response;
        },
      });

      const model = createModel(user, { turnId: "1", client: erasingClient });
      await assert.rejects(callModel({ model, prompt: "Weather?", ...buildToolOptions() }), ERASED_SINCE_READ);
    });

    it("regenerates the last reply if the resent history ends before it", async () => {
      const user = await createUserWithTurns("Hi");
      const options = { model: createModel(user), ...buildToolOptions() };
      const question = { role: "user", content: "Weather?" } as const;
      const messages = [...buildExchange("Hi"), question];
      await scriptModel(WEATHER_CALL, "First", WEATHER_CALL, "Second", "Third");
      await callModel({ ...options, messages });
      await callModel({ ...options, messages });

      const expectedContents = ["Hi", "Noted.", "Weather?", null, "Sunny"];
      assert.deepEqual(await getPromptContents(), expectedContents);
      await callModel({ ...options, messages: [...messages, { role: "assistant", content: "Second" }, question] });
      assert.deepEqual(await getStoredContents(user), [...expectedContents, "Second", "Weather?", "Third"]);
    });

    it("extends the last reply if the resent history ends with it", async () => {
      const user = createUserId();
      await scriptModel("Once", " upon");
      await callModel({ model: createModel(user), prompt: "A story" });
      await callModel({ model: createModel(user), messages: buildExchange("A story", "Once") });

      assert.deepEqual(await getStoredContents(user), ["A story", "Once upon"]);
    });

    it("keeps the question of a turn if prepareStep appends a user message", async () => {
      const user = createUserId();
      await scriptModel(WEATHER_CALL, "It is sunny.");
      await callModel({
        model: createModel(user, { turnId: "1" }),
        prompt: "Weather?",
        ...buildToolOptions(),
        prepareStep: ({ messages, stepNumber }) =>
          stepNumber ? { messages: [...messages, { role: "user", content: "Be brief." }] } : {},
      });

      assert.deepEqual(await getPromptContents(), ["Weather?", null, "Sunny", "Be brief."]);
      assert.deepEqual(await getStoredContents(user), ["Weather?", null, "Sunny", "It is sunny."]);
    });

    it("stores nothing if the provider fails", async () => {
      const user = createUserId();
      await scriptModel({ status: 400 });

      await assert.rejects(callModel({ model: createModel(user), prompt: "Hi" }));
      assert.deepEqual(await getStoredContents(user), []);
    });
  });
}

describe("the middleware's prompt", () => {
  it("has the window instead of resent history, after the examples", async () => {
    const user = await createUserWithTurns("Stored");
    await scriptModel();
    const history = [...buildExchange("Example", "Answer"), ...buildExchange("Erased")];
    const messages: ModelMessage[] = [...history, { role: "user", content: "New" }];
    await generateText({ model: createModel(user, { exampleCount: 2 }), messages });

    assert.deepEqual(await getPromptContents(), ["Example", "Answer", "Stored", "Noted.", "New"]);
    assert.deepEqual(await getStoredContents(user), ["Stored", "Noted.", "New", "Noted."]);
  });

  it("has recalled text in every step, which is not stored", async () => {
    const user = await createUserWithTurns("The umbrella from Lisbon is in the blue suitcase.");
    await client.flushUser(user);
    await scriptModel(WEATHER_CALL);
    const prompt = "Where is the umbrella from Lisbon?";
    await generateText({ model: createModel(user, { conversation: "second" }), prompt, ...buildToolOptions() });

    for (const messages of await listPrompts()) {
      assert.match(String(messages.find(({ role }) => role === "user")?.content), /blue suitcase.*Lisbon\?$/s);
    }
    assert.equal((await getStoredContents(user, "second"))[0], prompt);
  });

  it("has only the memories of its own agent", async () => {
    const user = createUserId();
    await client.addMemory(user, { text: "Studies Latin", agent: "tutor" });
    await client.addMemory(user, { text: "Runs marathons", agent: "coach" });
    await scriptModel();
    await generateText({ model: createModel(user, { agent: "tutor" }), prompt: "Hi" });

    assert.match(JSON.stringify(await getPromptContents()), /^(?!.*marathons).*Latin/);
    assert.equal((await client.getConversation(user, "chat")).agent, "tutor");
  });

  it("has the attachments of earlier turns", async () => {
    const model = createModel(createUserId());
    await scriptModel();
    const content = [
      { type: "text", text: "Look" },
      { type: "file", mediaType: "image/png", data: Uint8Array.of(1, 2, 3) },
      { type: "file", mediaType: "application/pdf", data: "JVBERi0=", filename: "a.pdf" },
    ] as const;
    await generateText({ model, messages: [{ role: "user", content: [...content] }] });
    await generateText({ model, prompt: "Again" });

    assert.deepEqual((await getPromptContents(1))[0], (await getPromptContents(0))[0]);
  });

  it("is not stored with readOnly", async () => {
    const user = await createUserWithTurns("Hi");
    await scriptModel(WEATHER_CALL);
    await generateText({ model: createModel(user, { readOnly: true }), prompt: "Title?", ...buildToolOptions() });

    assert.deepEqual(await getPromptContents(), ["Hi", "Noted.", "Title?", null, "Sunny"]);
    assert.deepEqual(await getStoredContents(user), ["Hi", "Noted."]);
  });
});

describe("a turn's validation", () => {
  const question = { role: "user", content: "Hi" } as const;
  const image = { type: "file", mediaType: "image/png", data: new Uint8Array(24 * 1024 * 1024) } as const;
  const cases: [string, string, Partial<MiddlewareOptions>, ModelMessage[]][] = [
    ["a large attachment", "messages", {}, [{ role: "user", content: [image] }]],
    ["too many messages", "messages", {}, Array(1_000).fill(question)],
    ["only examples", "exampleCount", { exampleCount: 1 }, [question]],
    ["large metadata", "metadata", { turn: { metadata: { note: "x".repeat(16 * 1024) } } }, [question]],
    ["an offset as its time zone", "timezone", { timezone: "+08:00" }, [question]],
    ["a misspelled time zone", "timezone", { timezone: "Asia/shanghai" }, [question]],
  ];

  for (const [description, param, options, messages] of cases) {
    it(`refuses ${description} before the model call`, async () => {
      await scriptModel();
      const call = generateText({ model: createModel(createUserId(), options), messages });

      await assert.rejects(call, { name: "BadRequestError", param });
      assert.deepEqual(await listPrompts(), []);
    });
  }

  it("accepts an IANA time zone", async () => {
    const user = createUserId();
    await scriptModel();
    await generateText({ model: createModel(user, { timezone: "Asia/Kolkata" }), prompt: "Hi" });

    assert.deepEqual(await getStoredContents(user), ["Hi", "Noted."]);
  });
});

describe("a tool loop that spans requests", () => {
  const tools = { getWeather: tool({ inputSchema, outputSchema: z.string() }) };
  const question = { role: "user", parts: [{ type: "text", text: "Weather?" }] } as const;

  /** Returns the messages that `useChat` sends after the browser has executed the tool. */
  async function executeToolInBrowser(user: string): Promise<ModelMessage[]> {
    await scriptModel(WEATHER_CALL);
    const stream = streamText({ model: createModel(user), prompt: "Weather?", tools }).toUIMessageStream();
    const reply = (await Array.fromAsync(readUIMessageStream({ stream }))).at(-1);
    Object.assign(reply?.parts.at(-1) ?? {}, { state: "output-available", output: "Sunny" });
    return convertToModelMessages(JSON.parse(JSON.stringify([question, reply])));
  }

  it("is stored once", async () => {
    const user = createUserId();
    await generateText({ model: createModel(user), messages: await executeToolInBrowser(user), tools });

    assert.deepEqual(await getPromptContents(), ["Weather?", null, "Sunny"]);
    assert.deepEqual(await getStoredContents(user), ["Weather?", null, "Sunny", "Noted."]);
  });

  it("is stored once if another exchange precedes its last step", async () => {
    const user = createUserId();
    const messages = await executeToolInBrowser(user);
    await client.addTurn(user, "chat", { messages: buildExchange("Other") });
    await generateText({ model: createModel(user), messages, tools });

    assert.deepEqual((await getPromptContents()).slice(-3), ["Weather?", null, "Sunny"]);
    assert.deepEqual(await getStoredContents(user), ["Weather?", null, "Other", "Noted.", "Sunny", "Noted."]);
  });

  it("is rejected after an erasure between the requests", async () => {
    const user = createUserId();
    const messages = await executeToolInBrowser(user);
    await client.clearConversation(user, "chat");

    await assert.rejects(generateText({ model: createModel(user), messages, tools }), ERASED_SINCE_READ);
  });

  it("keeps a result that a new user message follows", async () => {
    const user = createUserId();
    const messages: ModelMessage[] = [...(await executeToolInBrowser(user)), { role: "user", content: "And?" }];
    await generateText({ model: createModel(user), messages, tools });

    assert.deepEqual(await getPromptContents(), ["Weather?", null, "Sunny", "And?"]);
    assert.deepEqual(await getStoredContents(user), ["Weather?", null, "Sunny", "And?", "Noted."]);
  });

  it("is stored whole if the application made the call", async () => {
    const user = createUserId();
    const call = { toolCallId: "own", toolName: "getWeather" };
    const messages: ModelMessage[] = [
      { role: "user", content: "Weather?" },
      { role: "assistant", content: [{ type: "tool-call", ...call, input: { city: "Lisbon" } }] },
      { role: "tool", content: [{ type: "tool-result", ...call, output: { type: "json", value: { sky: "clear" } } }] },
    ];
    await scriptModel();
    await generateText({ model: createModel(user), messages, tools });

    assert.deepEqual(await getStoredContents(user), ["Weather?", null, '{"sky":"clear"}', "Noted."]);
  });
});

describe("an incomplete stream", () => {
  it("is stored as interrupted after an abort", async () => {
    const user = createUserId();
    await abortAfterFirstChunk(createModel(user));
    await waitUntil(async () => (await getStoredContents(user)).length);

    const [turn] = await Array.fromAsync(client.listTurns(user, "chat"));
    assert.deepEqual(getContents(turn?.messages), ["A story", "Once"]);
    assert.equal(turn?.interrupted, true);
  });

  it("does not replace a complete reply", async (test) => {
    const user = createUserId();
    await client.addTurn(user, "chat", { id: "1", messages: buildExchange("A story", "The end") });
    const addTurnSpy = test.mock.method(client, "addTurn");
    await abortAfterFirstChunk(createModel(user, { turnId: "1" }));
    await addTurnSpy.mock.calls[0]?.result;

    assert.equal(addTurnSpy.mock.callCount(), 1);
    assert.deepEqual(await getStoredContents(user), ["A story", "The end"]);
  });

  it("is not stored if the provider disconnects", async () => {
    const user = createUserId();
    await scriptModel({ content: ["Once", " upon"], disconnect_after: 1 });
    await streamText({ model: createModel(user), prompt: "A story", onError: () => {} }).consumeStream();

    assert.deepEqual(await getStoredContents(user), []);
  });

  it("fails if the user is erased before it ends", async () => {
    const user = await createUserWithTurns("My secret");
    await scriptModel(PAUSED_REPLY);
    const chunks = streamText({ model: createModel(user), prompt: "A story" }).textStream[Symbol.asyncIterator]();
    await chunks.next();
    await client.deleteUser(user);
    await releaseModel();

    await assert.rejects(Array.fromAsync({ [Symbol.asyncIterator]: () => chunks }), ERASED_SINCE_READ);
    assert.deepEqual(await getStoredContents(user), []);
  });
});
