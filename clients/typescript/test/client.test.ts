import assert from "node:assert/strict";
import { describe, it } from "node:test";
import { Turnkeep } from "../src/index.ts";
import { buildExchange, client, createUserId, createUserWithTurns, getContents, getStoredContents } from "./support.ts";

describe("Turnkeep", () => {
  it("builds a context from extracted facts, the window and the input", async () => {
    const user = await createUserWithTurns("记住我住在杭州。");
    await client.flushUser(user);

    const { messages } = await client.getContext(user, "chat", { system: "Be brief.", input: "我住哪里？" });
    assert.match(String(messages[0]?.content), /^Be brief\..*杭州/s);
    assert.deepEqual(getContents(messages.slice(1)), ["记住我住在杭州。", "Noted.", "我住哪里？"]);
    assert.equal(await client.getSummary(user, "chat"), null);
    assert.equal((await client.searchMessages(user, { query: "杭州" }))[0]?.content, "记住我住在杭州。");
  });

  it("encodes ids with reserved characters", async () => {
    const [user, conversation] = [`${createUserId()}?#%2F+&`, "$& {user} 😀"];
    await client.addTurn(user, conversation, { messages: buildExchange("Hello") });

    assert.equal((await client.getConversation(user, conversation)).id, conversation);
    assert.deepEqual((await client.listUsers({ query: user }).getPage()).data[0]?.id, user);
  });

  for (const id of ["", ".", "..", "a/b", "\ud800", undefined]) {
    it(`rejects the id ${JSON.stringify(id)} without a request`, async () => {
      const expectedError = { name: "BadRequestError", param: "conversation", status: undefined };
      await assert.rejects(client.deleteConversation("ada", id as string), expectedError);
    });
  }

  it("pages through turns in both directions", async () => {
    const user = await createUserWithTurns("1", "2", "3");
    const listSeqs = (query: Parameters<Turnkeep["listTurns"]>[2]) =>
      Array.fromAsync(client.listTurns(user, "chat", query), ({ seq }) => seq);

    assert.deepEqual(await listSeqs({ limit: 2 }), [1, 2, 3]);
    assert.deepEqual(await listSeqs({ order: "desc", before: 3, limit: 1 }), [2, 1]);
    const { next } = await client.listTurns(user, "chat", { limit: 2 }).getPage();
    assert.deepEqual(await listSeqs({ cursor: next }), [3]);
  });

  it("lists conversations by last write, with their titles", async () => {
    const user = await createUserWithTurns("Hello");
    await client.configureConversation(user, "empty", { metadata: { pinned: true } });
    await client.addTurn(user, "chat", { messages: buildExchange("Again") });
    await client.updateConversation(user, "chat", { title: "Greetings" });

    const titles = await Array.fromAsync(client.listConversations(user, { order: "recent" }), ({ title }) => title);
    assert.deepEqual(titles, ["Greetings", null]);
  });

  it("manages memories, facts and the user's settings", async () => {
    const user = createUserId();
    const { id } = await client.addMemory(user, { text: "Likes tea" });
    await client.updateMemory(user, id, { text: "Likes coffee" });
    assert.equal((await client.searchMemories(user, { query: "coffee" }))[0]?.id, id);

    await client.setFact(user, "plan", "premium");
    await client.deleteMemory(user, id);
    assert.deepEqual(await Array.fromAsync(client.listMemories(user), ({ text }) => text), ["premium"]);
    await client.deleteFact(user, "plan");
    assert.deepEqual(await Array.fromAsync(client.listFacts(user)), []);

    await client.addMemory(user, { text: "Likes milk" });
    await client.deleteMemories(user);
    assert.deepEqual(await Array.fromAsync(client.listMemories(user)), []);

    await client.updateUser(user, { memory_enabled: false });
    assert.equal((await client.getUser(user)).memory_enabled, false);
  });

  it("erases one agent's conversations", async () => {
    const user = await createUserWithTurns("Hello");
    await client.addTurn(user, "lesson", { messages: buildExchange("Teach me"), agent: "tutor" });
    await client.deleteAgent(user, "tutor");

    assert.deepEqual(await Array.fromAsync(client.listConversations(user), ({ id }) => id), ["chat"]);
  });

  it("erases turns, and waits for a receipt", async () => {
    const user = await createUserWithTurns("1", "2", "3", "4");
    await assert.rejects(client.rewindConversation(user, "chat", undefined as never), { param: "seq" });
    await client.rewindConversation(user, "chat", 3);
    const receipt = await client.deleteTurn(user, "chat", 1);

    assert.deepEqual(await getStoredContents(user), ["2", "Noted."]);
    assert.equal((await client.waitForErasure(receipt)).status, "done");
    assert.equal((await client.listReceipts({ user }).getPage()).data.length, 2);
  });

  it("exports a record that spans several chunks", async () => {
    const question = "杭州 ".repeat(30_000);
    const records = await Array.fromAsync(client.exportUser(await createUserWithTurns(question)));

    assert.deepEqual(records.find(({ type }) => type === "turn")?.messages, buildExchange(question));
  });

  it("sends the user's time zone", async () => {
    const turn = { messages: buildExchange("Hello") };
    await client.addTurn(createUserId(), "chat", turn, { timezone: "Asia/Shanghai" });
    await assert.rejects(client.addTurn(createUserId(), "chat", turn, { timezone: "Mars/Olympus" }), { status: 400 });
  });

  it("throws the server's error with its class, code and parameter", async () => {
    const expectedError = { name: "NotFoundError", status: 404, code: "not_found", param: "conversation" };
    await assert.rejects(client.getConversation(createUserId(), "missing"), expectedError);
    await assert.rejects(new Turnkeep({ apiKey: "wrong" }).getUser("ada"), { name: "UnauthorizedError" });
  });

  it("types a route's parameters and result", async () => {
    const { name } = await client.request("GET /v1/tenant");
    assert.match(name, /^tenant-/);
    // @ts-expect-error The route has no such parameter.
    await assert.rejects(client.request("GET /v1/users", { query: { offset: 1 } }), { status: 400 });
  });
});
