/** Times the client beside bare `fetch`, and prints the medians as JSON. `python -m bench sdks` runs it. */

import assert from "node:assert/strict";
import { Turnkeep } from "../src/index.ts";

const ROUND_COUNT = Number(process.argv[2]);
const MESSAGES = [
  { role: "user", content: "What should I pack?" },
  { role: "assistant", content: "Light boots and a hat." },
];
const client = new Turnkeep();
const headers = { authorization: `Bearer ${process.env.TURNKEEP_API_KEY}`, "content-type": "application/json" };

async function postWithFetch(path: string, body: object, extraHeaders?: object): Promise<unknown> {
  const init = { method: "POST", body: JSON.stringify(body), headers: { ...headers, ...extraHeaders } };
  const response = await fetch(`${client.url}/v1/users/typescript/conversations/${path}`, init);
  assert(response.ok);
  return response.json();
}

/** The calls are interleaved, so that drift affects them equally. The first `ROUND_COUNT` rounds are a warm-up. */
async function measureMediansMs(...calls: (() => Promise<unknown>)[]): Promise<unknown[]> {
  const samples = calls.map((call) => ({ call, durations: [] as number[] }));
  for (let round = -ROUND_COUNT; round < ROUND_COUNT; round++) {
    for (const { call, durations } of samples) {
      const startTime = performance.now();
      await call();
      if (round >= 0) durations.push(performance.now() - startTime);
    }
  }
  return samples.map(({ durations }) => durations.toSorted((left, right) => left - right)[ROUND_COUNT >> 1]);
}

for (let index = 0; index < 10; index++) await client.addTurn("typescript", "read", { messages: MESSAGES });
const request = { input: "And for rain?", recall: false };
const medians = {
  "append a turn": await measureMediansMs(
    () => client.addTurn("typescript", "write", { messages: MESSAGES }),
    () => postWithFetch("write/turns", { messages: MESSAGES }, { "idempotency-key": crypto.randomUUID() }),
  ),
  "read a context of 20 messages": await measureMediansMs(
    () => client.getContext("typescript", "read", request),
    () => postWithFetch("read/context", request),
  ),
};
console.log(JSON.stringify(medians));
