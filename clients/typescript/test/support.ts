/** Helpers for tests against the Turnkeep and the scripted model that `make test-clients` starts. */

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { type ChatMessage, Turnkeep } from "../src/index.ts";

assert(process.env.MODEL_CONTROL_URL, "These tests need a server. Run `make test-clients` in the repository's root.");

export const client = new Turnkeep();
export const ERASED_SINCE_READ = { name: "ConflictError", code: "erased_since_read" };

/** All tests share one tenant. */
export function createUserId(): string {
  return `用户 ${crypto.randomUUID()}`;
}

/** Returns a new user, whose conversation `chat` has one turn for each question. */
export async function createUserWithTurns(...questions: string[]): Promise<string> {
  const user = createUserId();
  for (const question of questions) await client.addTurn(user, "chat", { messages: buildExchange(question) });
  return user;
}

export function buildExchange(question: string, reply = "Noted.") {
  return [
    { role: "user" as const, content: question },
    { role: "assistant" as const, content: reply },
  ];
}

/** A content that is one text part is returned as its text. */
export function getContents(messages: readonly ChatMessage[] = []): unknown[] {
  return messages.map(({ content }) =>
    Array.isArray(content) && content.length === 1 && content[0]?.type === "text" ? content[0].text : content,
  );
}

export async function getStoredContents(user: string, conversation = "chat"): Promise<unknown[]> {
  return getContents(await client.getMessages(user, conversation));
}

export async function waitUntil(condition: () => Promise<unknown>): Promise<void> {
  const deadline = performance.now() + 60_000;
  while (!(await condition())) {
    assert(performance.now() < deadline, `${condition} was still false after 60 s`);
    await sleep(20);
  }
}

/** Queues the model's replies, in the format of tests/clients/control_server.py. */
export async function scriptModel(...replies: (string | object)[]): Promise<void> {
  await callControlServer("/script", { method: "POST", body: JSON.stringify(replies) });
}

export async function releaseModel(): Promise<void> {
  await callControlServer("/release", { method: "POST" });
}

/** Returns the prompts that the model has received since `scriptModel`. */
export async function listPrompts(): Promise<ChatMessage[][]> {
  return (await callControlServer("/prompts")) as ChatMessage[][];
}

export async function getPromptContents(index = -1): Promise<unknown[]> {
  return getContents((await listPrompts()).at(index));
}

async function callControlServer(path: string, init?: RequestInit): Promise<unknown> {
  const response = await fetch(process.env.MODEL_CONTROL_URL + path, init);
  assert.equal(response.status, 200);
  return response.json();
}
