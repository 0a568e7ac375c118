import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, type RequestListener } from "node:http";
import type { AddressInfo } from "node:net";
import { describe, it, type TestContext } from "node:test";
import { type ClientOptions, Turnkeep } from "../src/index.ts";
import { buildExchange, createUserId, getStoredContents } from "./support.ts";

/** Starts a server that runs `listener`, and returns a client of it that retries once. */
async function connectClient(test: TestContext, listener: RequestListener, options?: ClientOptions) {
  const server = createServer(listener).listen(0, "127.0.0.1");
  test.after(() => server.close().closeAllConnections());
  await once(server, "listening");
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  const fetchSpy = test.mock.fn(fetch);
  const client = new Turnkeep({ url, maxRetries: 1, fetch: fetchSpy, ...options });
  return { server, client, countAttempts: () => fetchSpy.mock.callCount() };
}

describe("retries", () => {
  for (const [status, expectedReadCount, expectedErasureCount] of [
    [302, 1, 1],
    [429, 2, 2],
    [500, 1, 1],
    [502, 2, 1],
    [503, 2, 1],
    [504, 2, 1],
  ] as const) {
    it(`sends a read ${expectedReadCount} and an erasure ${expectedErasureCount} times after ${status}`, async (test) => {
      const { client, countAttempts } = await connectClient(test, (_, response) =>
        response.writeHead(status, { location: "/" }).end("<html>"),
      );

      await assert.rejects(client.getUser("ada"), { status, code: "http_error" });
      assert.equal(countAttempts(), expectedReadCount);
      await assert.rejects(client.deleteUser("ada"), { status });
      assert.equal(countAttempts(), expectedReadCount + expectedErasureCount);
    });
  }

  it("stores a turn once if the first response is lost", async (test) => {
    const fetchSpy = test.mock.fn(fetch);
    fetchSpy.mock.mockImplementationOnce(async (url, init) => {
      await (await fetch(url, init)).text();
      throw new TypeError("fetch failed");
    });
    const user = createUserId();

    assert.equal(await new Turnkeep({ fetch: fetchSpy }).addTurn(user, "chat", { messages: buildExchange("Hi") }), 1);
    assert.deepEqual(await getStoredContents(user), ["Hi", "Noted."]);
  });

  it("does not resend an erasure whose response is lost", async (test) => {
    const { client, countAttempts } = await connectClient(test, (request) => request.socket.destroy());

    await assert.rejects(client.deleteUser("ada"), { name: "UnreachableError" });
    assert.equal(countAttempts(), 1);
  });

  it("resends an erasure after a refused connection", async (test) => {
    const { server, client, countAttempts } = await connectClient(test, () => {});
    await once(server.close(), "close");

    await assert.rejects(client.deleteUser("ada"), { name: "UnreachableError", message: /ECONNREFUSED/ });
    assert.equal(countAttempts(), 2);
  });

  it("does not wait for a long Retry-After", async (test) => {
    const { client, countAttempts } = await connectClient(test, (_, response) =>
      response.writeHead(429, { "retry-after": "60" }).end(),
    );

    await assert.rejects(client.getUser("ada"), { name: "RateLimitedError", retryAfterMs: 60_000 });
    assert.equal(countAttempts(), 1);
  });

  it("times out while a response's body is incomplete", async (test) => {
    const { client } = await connectClient(test, (_, response) => response.write("{"), { timeoutMs: 50 });

    await assert.rejects(client.getUser("ada"), { name: "UnreachableError", message: /timeoutMs=50/ });
  });

  it("rejects with the reason of an abort, and does not retry", async (test) => {
    const controller = new AbortController();
    const reason = new Error("The user disconnected");
    const { client, countAttempts } = await connectClient(test, () => controller.abort(reason));

    await assert.rejects(client.getUser("ada", { signal: controller.signal }), reason);
    assert.equal(countAttempts(), 1);
  });

  it("rejects a truncated export, and a response that is not JSON", async (test) => {
    const { client } = await connectClient(test, ({ url }, response) =>
      response.end(url?.endsWith("/export") ? '{"type":"export"}\n' : "<html>"),
    );

    await assert.rejects(Array.fromAsync(client.exportUser("ada")), { name: "UnreachableError" });
    await assert.rejects(client.getUser("ada"), { code: "invalid_answer" });
  });
});

describe("configuration", () => {
  it("accepts the base URL of an OpenAI client", () => {
    assert.equal(new Turnkeep({ url: "http://127.0.0.1:8420/memory/v1/" }).url, "http://127.0.0.1:8420/memory");
  });

  for (const options of [{ url: "" }, { url: "localhost:8420" }, { apiKey: "a secret" }, { timeoutMs: Number.NaN }]) {
    it(`names the invalid option in ${JSON.stringify(options)}`, () => {
      assert.throws(() => new Turnkeep(options), { param: Object.keys(options)[0], message: /^(?!.*secret)/ });
    });
  }
});
