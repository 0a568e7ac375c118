import assert from "node:assert/strict";
import { describe, it, type TestContext } from "node:test";
import { setImmediate } from "node:timers/promises";
import { Turnkeep } from "../src/index.ts";
import { buildExchange, client, createUserWithTurns, ERASED_SINCE_READ, getStoredContents } from "./support.ts";

const otherClient = new Turnkeep();

/** Reads in an asynchronous context that the caller does not inherit. */
async function readInOtherContext(user: string, input?: string, reader = client): Promise<void> {
  await setImmediate();
  await reader.getContext(user, "chat", { input });
}

function advanceClock(test: TestContext, durationMs: number): void {
  const now = Date.now() + durationMs;
  test.mock.method(Date, "now", () => now);
}

function addExchange(user: string, question: string): Promise<number> {
  return client.addTurn(user, "chat", { messages: buildExchange(question) });
}

describe("read tokens", () => {
  it("rejects one reply after an erasure", async () => {
    const user = await createUserWithTurns("My secret");
    await client.getContext(user, "chat", { input: "Repeat it" });
    await client.deleteUser(user);

    await assert.rejects(addExchange(user, "Repeat it"), ERASED_SINCE_READ);
    await addExchange(user, "Hello");
    assert.deepEqual(await getStoredContents(user), ["Hello", "Noted."]);
  });

  it("finds another asynchronous context's read by its user message", async () => {
    const user = await createUserWithTurns("My secret");
    await readInOtherContext(user, "Before");
    await otherClient.deleteTurn(user, "chat", 1);
    await readInOtherContext(user, "After");

    await addExchange(user, "After");
    await assert.rejects(addExchange(user, "Before"), ERASED_SINCE_READ);
  });

  it("separates overlapping requests with the same user message", async () => {
    const user = await createUserWithTurns("My secret");
    await readInOtherContext(user, "Go on");
    await otherClient.deleteTurn(user, "chat", 1);
    await client.getContext(user, "chat", { input: "Go on" });

    await addExchange(user, "Go on");
    await assert.rejects(addExchange(user, "Go on"), ERASED_SINCE_READ);
  });

  it("keeps the token for a reply that is added after its question", async () => {
    const user = await createUserWithTurns("My secret");
    const messages = buildExchange("Repeat it");
    await client.getContext(user, "chat", { input: "Repeat it" });
    await client.addTurn(user, "chat", { messages: messages.slice(0, 1) });
    await otherClient.deleteTurn(user, "chat", 1);

    await assert.rejects(client.addTurn(user, "chat", { messages: messages.slice(1) }), ERASED_SINCE_READ);
  });

  it("keeps the token for every part of a reply", async () => {
    const user = await createUserWithTurns("My secret");
    await client.getContext(user, "chat", { input: "Repeat it" });
    await addExchange(user, "Repeat it");
    await otherClient.deleteTurn(user, "chat", 1);

    const messages = [{ role: "assistant", content: "My secret" }];
    await assert.rejects(client.addTurn(user, "chat", { messages }), ERASED_SINCE_READ);
  });

  it("keeps another asynchronous context's token for a day", async (test) => {
    const user = await createUserWithTurns("My secret");
    await readInOtherContext(user, "Repeat it");
    await otherClient.deleteTurn(user, "chat", 1);
    advanceClock(test, 86_400_000);

    await assert.rejects(addExchange(user, "Repeat it"), ERASED_SINCE_READ);
  });

  for (const input of ["Go on", undefined]) {
    it(`rejects every reply that may belong to an erased read with the input ${input}`, async () => {
      const user = await createUserWithTurns("My secret");
      await readInOtherContext(user, input);
      await client.clearConversation(user, "chat");
      await readInOtherContext(user, input);

      await assert.rejects(addExchange(user, "Go on"), ERASED_SINCE_READ);
      await assert.rejects(addExchange(user, "Go on"), ERASED_SINCE_READ);
      await readInOtherContext(user, input);
      await addExchange(user, "Go on");
    });
  }

  it("rejects a reply if only the newer of its possible reads is erased", async () => {
    const user = await createUserWithTurns("Hi");
    await readInOtherContext(user, "Go on");
    await otherClient.addTurn(user, "chat", { messages: buildExchange("My secret") });
    await readInOtherContext(user, "Go on");
    await otherClient.deleteTurn(user, "chat", 2);

    await assert.rejects(addExchange(user, "Go on"), ERASED_SINCE_READ);
  });

  for (const input of ["Go on", undefined]) {
    it(`rejects every reply that may be a slow one with the input ${input}`, async (test) => {
      const user = await createUserWithTurns("My secret");
      await readInOtherContext(user, input);
      await otherClient.deleteTurn(user, "chat", 1);
      advanceClock(test, 3_600_000);
      for (let attempt = 0; attempt < 2; attempt++) {
        await readInOtherContext(user, input);
        await assert.rejects(addExchange(user, "Go on"), ERASED_SINCE_READ);
      }

      await assert.rejects(addExchange(user, "Go on"), ERASED_SINCE_READ);
    });

    it(`stops rejecting replies for an abandoned read with the input ${input}`, async (test) => {
      const user = await createUserWithTurns("My secret");
      await readInOtherContext(user, input);
      await otherClient.deleteTurn(user, "chat", 1);
      await readInOtherContext(user, input);
      await assert.rejects(addExchange(user, "Go on"), ERASED_SINCE_READ);
      advanceClock(test, 660_000);
      await readInOtherContext(user, input);

      await addExchange(user, "Go on");
    });
  }

  it("checks a reply whose token was evicted", async () => {
    const [user, otherUser] = [await createUserWithTurns("My secret"), await createUserWithTurns("Hi")];
    const hugeContext = { read_token: "x".repeat(65 * 1024 * 1024) };
    const evictingClient = new Turnkeep({
      fetch: async (url, init) => (String(url).includes("/huge/") ? Response.json(hugeContext) : fetch(url, init)),
    });
    for (const reader of [user, otherUser, "huge"]) await readInOtherContext(reader, "Repeat it", evictingClient);
    await otherClient.deleteTurn(user, "chat", 1);

    const turn = { messages: buildExchange("Repeat it") };
    await assert.rejects(evictingClient.addTurn(user, "chat", turn), ERASED_SINCE_READ);
    await evictingClient.addTurn(otherUser, "chat", turn);
  });

  it("keeps the first token of a tool loop", async () => {
    const user = await createUserWithTurns("My secret");
    const rounds = [
      { role: "user", content: "Look it up" },
      { role: "assistant", tool_calls: [{ id: "1", type: "function", function: { name: "find", arguments: "{}" } }] },
      { role: "tool", tool_call_id: "1", content: "Found" },
    ];
    await client.getContext(user, "chat", { input: rounds.slice(0, 1) });
    await otherClient.deleteTurn(user, "chat", 1);
    await client.getContext(user, "chat", { input: rounds });

    const messages = [...rounds, { role: "assistant", content: "Done" }];
    await assert.rejects(client.addTurn(user, "chat", { messages }), ERASED_SINCE_READ);
  });

  it("drops only the caller's token when it clears the conversation", async () => {
    const user = await createUserWithTurns("My secret");
    await readInOtherContext(user, "Theirs");
    await client.getContext(user, "chat", { input: "Mine" });
    await client.clearConversation(user, "chat");

    await addExchange(user, "Mine");
    await assert.rejects(addExchange(user, "Theirs"), ERASED_SINCE_READ);
  });

  it("sends no token after a preview, or with a null read_token", async () => {
    const user = await createUserWithTurns("My secret");
    await client.getContext(user, "chat", { input: "Preview" }, { trackRead: false });
    await client.deleteUser(user);
    await addExchange(user, "Preview");

    await client.getContext(user, "chat", { input: "Hello" });
    await client.deleteUser(user);
    await client.addTurn(user, "chat", { messages: buildExchange("Hello"), read_token: null });
    assert.deepEqual(await getStoredContents(user), ["Hello", "Noted."]);
  });
});
