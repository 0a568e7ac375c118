/**
 * Keeps the `read_token` of each context until the reply that was generated from it is stored.
 *
 * One client serves many requests, so a conversation can have several pending reads. A write finds its own through the
 * asynchronous context that made the read, or else through the user message that both contain. If its read is still
 * uncertain, or was evicted, any erasure since the oldest possible read rejects it.
 */

import { AsyncLocalStorage } from "node:async_hooks";
import { hash } from "node:crypto";
import { EvictedReads } from "./evicted-reads.ts";
import type { ContextRequest, MessageInput } from "./types.ts";

const MAX_BYTES = 64 * 1024 * 1024;
const OVERHEAD_BYTES_PER_READ = 500;
// A slow reply looks like an abandoned read, so age alone never excludes a candidate. After it has been a candidate of a
// rejected write, its reply has this long to arrive, which is the timeout of the providers' SDKs.
const REJECTION_PERIOD_MS = 600_000;

export interface PendingRead {
  readonly owner: PendingReads;
  readonly key: string;
  /** Of the last user message in the context's input. The text is not kept, because it would outlive an erasure. */
  readonly inputHash: string | undefined;
  readonly readAt: number;
  /** Undefined until the context's response arrives. */
  token?: string;
  /** Whether a write without its user message has been attributed to it. */
  isUsed?: boolean;
  /** Whether it also stands for a newer read, whose token is no longer pending. */
  isShared?: boolean;
  /** When it was first a candidate of a rejected write. */
  rejectedAt?: number;
  /** Undefined while its reply is awaited, even after an eviction. */
  outcome?: "stored" | "rejected" | "discarded";
}

export interface ReadMatch {
  /** The reads from which the write may derive, oldest first. */
  readonly reads: readonly PendingRead[];
  /** False if the write may be unrelated to `reads`, which then stay pending. */
  readonly isExact: boolean;
  /** If the last read's token may not cover the write, the earliest time at which its context was read. */
  readonly uncertainSince?: number | undefined;
}

// Shared by all clients, because each instance adds a cost to every asynchronous operation of the process.
const currentRead = new AsyncLocalStorage<PendingRead>();

export class PendingReads {
  readonly #readsByKey = new Map<string, Set<PendingRead>>();
  readonly #readsByAge = new Set<PendingRead>();
  readonly #evictedReads = new EvictedReads();
  #byteCount = 0;

  /** Call this before the first `await`, so that the read is attached to the caller's asynchronous context. */
  startRead(key: string, input: ContextRequest["input"]): PendingRead {
    const messages = typeof input === "string" ? [{ role: "user", content: input }] : input;
    const inputHash = hashUserMessages(messages).at(-1);
    const ownRead = this.#findOwnRead(key);
    // A later round of a tool loop keeps the first round's token, which more erasures invalidate.
    const continuesToolLoop = Array.isArray(messages) && messages.at(-1)?.role === "tool";
    if (ownRead && !ownRead.outcome && continuesToolLoop && (!inputHash || inputHash === ownRead.inputHash)) {
      return ownRead;
    }
    const read = { owner: this, key, inputHash, readAt: Date.now() };
    currentRead.enterWith(read);
    return read;
  }

  finishRead(read: PendingRead, token: string): void {
    if (read.token !== undefined) return;
    read.token = token;
    this.#readsByKey.getOrInsertComputed(read.key, () => new Set()).add(read);
    this.#readsByAge.add(read);
    this.#byteCount += countBytes(read);
    for (const oldestRead of this.#readsByAge) {
      if (this.#byteCount <= MAX_BYTES) break;
      this.#removeRead(oldestRead);
      const { key, inputHash = "", readAt } = oldestRead;
      this.#evictedReads.addRead([key, `${key}/${inputHash}`], readAt);
    }
  }

  findReads(key: string, messages: readonly MessageInput[]): ReadMatch {
    const hashes = hashUserMessages(messages);
    const hasSameInput = ({ inputHash }: PendingRead) => inputHash !== undefined && hashes.includes(inputHash);
    const ownRead = this.#findOwnRead(key);
    const isOwnReadPending = ownRead && !ownRead.outcome;
    const isOwnExchange = isOwnReadPending
      ? hasSameInput(ownRead) || !ownRead.inputHash || !hashes.length
      : ownRead?.outcome === "stored" && !hashes.length;
    if (ownRead && isOwnExchange) return { reads: [ownRead], isExact: true };

    const reads = [...(this.#readsByKey.get(key) ?? [])];
    if (reads.some(hasSameInput)) return matchAny(reads.filter(hasSameInput), true);
    if (isOwnReadPending) return { reads: [ownRead], isExact: true };
    if (ownRead?.outcome === "discarded") return { reads: [], isExact: false };

    const unusedReads = reads.filter(({ isUsed }) => !isUsed);
    const match = matchAny(unusedReads, false);
    const fingerprints = hashes.length ? ["", ...hashes].map((inputHash) => `${key}/${inputHash}`) : [key];
    return { ...match, uncertainSince: this.#evictedReads.findReadTime(fingerprints) ?? match.uncertainSince };
  }

  findReadByToken(key: string, token: string | null): ReadMatch {
    const reads = [this.#findOwnRead(key), ...(this.#readsByKey.get(key) ?? [])];
    const read = reads.find((candidate) => candidate?.token === token);
    return { reads: read ? [read] : [], isExact: true };
  }

  /** Settles the newest possible read, so that the other replies remain conditional on the oldest. */
  recordWrite({ reads, isExact }: ReadMatch, messages: readonly MessageInput[], outcome: "stored" | "rejected"): void {
    const lastMessage = messages.at(-1);
    if (lastMessage?.role !== "assistant" || lastMessage.tool_calls?.length) return;
    const openReads = reads.filter((read) => !read.outcome && (isExact || !read.isUsed));
    const newestRead = openReads.pop();
    for (const read of openReads) {
      read.isShared = true;
      if (outcome === "rejected") read.rejectedAt ??= Date.now();
    }
    if (!newestRead) return;
    newestRead.isUsed = true;
    if (isExact) this.#closeRead(newestRead, openReads.length ? undefined : outcome);
  }

  /** Discards the caller's read after its own erasure. The replies that other callers await are still rejected. */
  discardOwnRead(key: string): void {
    const ownRead = this.#findOwnRead(key);
    if (ownRead) this.#closeRead(ownRead, "discarded");
  }

  /** The caller's asynchronous context holds its read, so eviction does not affect it. */
  #findOwnRead(key: string): PendingRead | undefined {
    const read = currentRead.getStore();
    return read?.owner === this && read.key === key && read.token !== undefined ? read : undefined;
  }

  /** Without `outcome`, the asynchronous context that made `read` may still await its reply. */
  #closeRead(read: PendingRead, outcome: PendingRead["outcome"]): void {
    if (outcome) read.outcome = outcome;
    this.#removeRead(read);
  }

  #removeRead(read: PendingRead): void {
    if (!this.#readsByAge.delete(read)) return;
    this.#byteCount -= countBytes(read);
    const reads = this.#readsByKey.get(read.key);
    reads?.delete(read);
    if (!reads?.size) this.#readsByKey.delete(read.key);
  }
}

/** Neither id can contain a slash. */
export function buildConversationKey(user: string, conversation: string): string {
  return `${user}/${conversation}`;
}

function matchAny(candidates: readonly PendingRead[], isExact: boolean): ReadMatch {
  const minRejectedAt = (candidates.at(-1)?.readAt ?? 0) - REJECTION_PERIOD_MS;
  const reads = candidates.filter(({ rejectedAt = Infinity }) => rejectedAt >= minRejectedAt);
  const [oldestRead] = reads;
  const isUncertain = reads.length > 1 || oldestRead?.isShared;
  return { reads, isExact, uncertainSince: isUncertain ? oldestRead?.readAt : undefined };
}

function countBytes(read: PendingRead): number {
  return (read.token?.length ?? 0) + OVERHEAD_BYTES_PER_READ;
}

/** `messages` has not been validated yet. */
function hashUserMessages(messages: unknown): string[] {
  return (Array.isArray(messages) ? messages : [])
    .filter((message) => message?.role === "user" && message.content)
    .map(({ content }) => hash("sha256", JSON.stringify(content), "base64"));
}
