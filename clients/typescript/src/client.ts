import { ConflictError, TurnkeepError, UnreachableError } from "./errors.ts";
import { buildConversationKey, PendingReads, type ReadMatch } from "./pending-reads.ts";
import type { Body, PathParameters, Query, Result, Route } from "./routes.ts";
import { buildTarget, createArgumentError } from "./routes.ts";
import { type ClientOptions, type HttpRequest, Transport, waitFor } from "./transport.ts";
import type * as api from "./types.ts";

const USER = "/v1/users/{user}";
const CONVERSATION = `${USER}/conversations/{conversation}` as const;
const STALE_READ_CODES = ["erased_since_read", "turn_overtaken"];
const MAX_CLOCK_SKEW_MS = 60_000; // between this process and the database

type UserRoute = typeof USER;
type ConversationRoute = typeof CONVERSATION;

export interface RouteOptions<R extends Route> extends api.RequestOptions {
  path?: PathParameters<R>;
  query?: Query<R> | undefined;
  body?: Body<R>;
  headers?: Record<string, string>;
  /** Whether to resend the request when its outcome is unknown. Default: true only for GET. */
  isIdempotent?: boolean;
}

export interface ContextOptions extends api.RequestOptions {
  /** Whether `addTurn` sends this context's `read_token`. Default: true. Disable it for a preview. */
  trackRead?: boolean;
}

export interface AddTurnOptions extends api.RequestOptions {
  /** Default: a random key, which covers this call's own retries. */
  idempotencyKey?: string;
  /** The user's IANA time zone, in which "tomorrow" is resolved. Default: the tenant's `timezone`. */
  timezone?: string | undefined;
}

/** Iterating over it yields every item, and fetches each page when it is needed. */
export interface PagedList<Item> extends AsyncIterable<Item> {
  /** Fetches one page: the first, or the one at the query's `cursor`. */
  getPage(): Promise<api.Page<Item>>;
}

/** A client for one tenant. Create one, and share it among all requests. */
export class Turnkeep {
  readonly #transport: Transport;
  readonly #pendingReads = new PendingReads();

  constructor(options: ClientOptions = {}) {
    this.#transport = new Transport(options);
  }

  /** The gateway's URL, without `/v1`. */
  get url(): string {
    return this.#transport.url;
  }

  /** Calls any JSON route, such as `GET /v1/jobs`. The parameters and the result are typed by the route. */
  async request<R extends Route>(route: R, options: RouteOptions<R> = {}): Promise<Result<R>> {
    return (await this.#transport.fetchJson(buildHttpRequest(route, options))) as Result<R>;
  }

  // Chat

  /** Builds the next prompt: `system` with the memories and the summary, the window, then `input`. */
  async getContext(
    user: string,
    conversation: string,
    request: api.ContextRequest = {},
    { trackRead = true, signal }: ContextOptions = {},
  ): Promise<api.Context> {
    const read = trackRead && this.#pendingReads.startRead(buildConversationKey(user, conversation), request.input);
    const context = await this.request(`POST ${CONVERSATION}/context`, {
      path: { user, conversation },
      body: request as Body<`POST ${ConversationRoute}/context`>,
      isIdempotent: true,
      signal,
    });
    if (read) this.#pendingReads.finishRead(read, context.read_token);
    return context as api.Context;
  }

  /**
   * Stores one turn and returns its `seq`. `read_token` defaults to that of the preceding `getContext`, and null makes
   * the write unconditional.
   *
   * @throws {ConflictError} With the code `erased_since_read`, if memory that the context held has been erased.
   */
  async addTurn(
    user: string,
    conversation: string,
    turn: api.AppendTurnRequest,
    { idempotencyKey = crypto.randomUUID(), timezone, signal }: AddTurnOptions = {},
  ): Promise<number> {
    const key = buildConversationKey(user, conversation);
    const match =
      turn.read_token === undefined
        ? this.#pendingReads.findReads(key, turn.messages)
        : this.#pendingReads.findReadByToken(key, turn.read_token);
    try {
      const read_token = turn.read_token ?? (await this.#resolveReadToken(user, conversation, match, signal));
      const { seq } = await this.request(`POST ${CONVERSATION}/turns`, {
        path: { user, conversation },
        body: { ...turn, messages: turn.messages as unknown[], read_token },
        headers: { "Idempotency-Key": idempotencyKey, ...(timezone && { "X-Timezone": timezone }) },
        isIdempotent: true,
        signal,
      });
      this.#pendingReads.recordWrite(match, turn.messages, "stored");
      return seq;
    } catch (error) {
      // After any other failure the read stays pending, because the caller may retry.
      if (error instanceof ConflictError && STALE_READ_CODES.includes(error.code)) {
        this.#pendingReads.recordWrite(match, turn.messages, "rejected");
      }
      throw error;
    }
  }

  /** Returns the `last` newest messages (default 20), oldest first. */
  async getMessages(
    user: string,
    conversation: string,
    query?: Query<`GET ${ConversationRoute}/messages`>,
    options?: api.RequestOptions,
  ): Promise<api.ChatMessage[]> {
    const list = await this.request(`GET ${CONVERSATION}/messages`, {
      ...options,
      path: { user, conversation },
      query,
    });
    return list.messages as api.ChatMessage[];
  }

  async getSummary(user: string, conversation: string, options?: api.RequestOptions): Promise<api.Summary | null> {
    return (await this.request(`GET ${CONVERSATION}/summary`, { ...options, path: { user, conversation } })).summary;
  }

  /** Returns the user's messages that match `query`, best first. */
  async searchMessages(
    user: string,
    body: Body<`POST ${UserRoute}/search`>,
    options?: api.RequestOptions,
  ): Promise<api.Hit[]> {
    const page = await this.request(`POST ${USER}/search`, { ...options, path: { user }, body, isIdempotent: true });
    return page.data as api.Hit[];
  }

  /** Waits until the workers have finished all pending jobs for `user`. */
  async flushUser(user: string, options?: api.RequestOptions): Promise<void> {
    await this.request(`POST ${USER}/flush`, { ...options, path: { user } });
  }

  // Conversations

  /** Lists the conversations, oldest first. With `order: "recent"`, the last written one comes first. */
  listConversations(
    user: string,
    query?: Query<`GET ${UserRoute}/conversations`>,
    options?: api.RequestOptions,
  ): PagedList<api.Conversation> {
    return this.#createList(`GET ${USER}/conversations`, { ...options, path: { user }, query });
  }

  getConversation(user: string, conversation: string, options?: api.RequestOptions): Promise<api.Conversation> {
    return this.request(`GET ${CONVERSATION}`, { ...options, path: { user, conversation } });
  }

  /** Sets the given fields, creates the conversation if necessary, and restarts its TTL. */
  configureConversation(
    user: string,
    conversation: string,
    body: Body<`PUT ${ConversationRoute}`>,
    options?: api.RequestOptions,
  ): Promise<api.Conversation> {
    return this.request(`PUT ${CONVERSATION}`, { ...options, path: { user, conversation }, body });
  }

  /** Updates an existing conversation. `metadata` is merged, and null removes a key. */
  updateConversation(
    user: string,
    conversation: string,
    body: Body<`PATCH ${ConversationRoute}`>,
    options?: api.RequestOptions,
  ): Promise<api.Conversation> {
    return this.request(`PATCH ${CONVERSATION}`, { ...options, path: { user, conversation }, body });
  }

  /** Lists the turns, oldest first. With `order: "desc"`, the newest comes first. */
  listTurns(
    user: string,
    conversation: string,
    query?: Query<`GET ${ConversationRoute}/turns`>,
    options?: api.RequestOptions,
  ): PagedList<api.Turn> {
    return this.#createList(`GET ${CONVERSATION}/turns`, { ...options, path: { user, conversation }, query });
  }

  // Memories

  /** Lists the memories, newest first, including the facts. */
  listMemories(
    user: string,
    query?: Query<`GET ${UserRoute}/memories`>,
    options?: api.RequestOptions,
  ): PagedList<api.Memory> {
    return this.#createList(`GET ${USER}/memories`, { ...options, path: { user }, query });
  }

  /** Returns the current memories that match `query`, best first. */
  async searchMemories(
    user: string,
    body: Body<`POST ${UserRoute}/memories/search`>,
    options?: api.RequestOptions,
  ): Promise<api.Memory[]> {
    const route = `POST ${USER}/memories/search` as const;
    return (await this.request(route, { ...options, path: { user }, body, isIdempotent: true })).data as api.Memory[];
  }

  /** Adds a pinned memory, which lives until it is deleted. */
  addMemory(user: string, body: Body<`POST ${UserRoute}/memories`>, options?: api.RequestOptions): Promise<api.Memory> {
    return this.request(`POST ${USER}/memories`, { ...options, path: { user }, body });
  }

  updateMemory(
    user: string,
    id: string,
    body: Body<`PATCH ${UserRoute}/memories/{id}`>,
    options?: api.RequestOptions,
  ): Promise<api.Memory> {
    return this.request(`PATCH ${USER}/memories/{id}`, { ...options, path: { user, id }, body });
  }

  listFacts(user: string, query?: Query<`GET ${UserRoute}/facts`>, options?: api.RequestOptions): PagedList<api.Fact> {
    return this.#createList(`GET ${USER}/facts`, { ...options, path: { user }, query });
  }

  /** Sets a core fact. It does not expire, and extraction never overwrites it. */
  setFact(user: string, key: string, value: string, options?: api.RequestOptions): Promise<api.Fact> {
    return this.request(`PUT ${USER}/facts/{key}`, { ...options, path: { user, key }, body: { value } });
  }

  // Users

  getUser(user: string, options?: api.RequestOptions): Promise<api.User> {
    return this.request(`GET ${USER}`, { ...options, path: { user } });
  }

  updateUser(user: string, body: Body<`PATCH ${UserRoute}`>, options?: api.RequestOptions): Promise<api.User> {
    return this.request(`PATCH ${USER}`, { ...options, path: { user }, body });
  }

  /** Requires an admin key. */
  listUsers(query?: Query<"GET /v1/users">, options?: api.RequestOptions): PagedList<api.User> {
    return this.#createList("GET /v1/users", { ...options, query });
  }

  /** Yields the records of the user's export, and throws if the stream ends before its `end` record. */
  async *exportUser(user: string, options?: api.RequestOptions): AsyncGenerator<api.ExportRecord> {
    const request = buildHttpRequest(`GET ${USER}/export`, { ...options, path: { user } });
    let record: api.ExportRecord | undefined;
    for await (const line of this.#transport.fetchLines(request)) {
      record = this.#transport.parseJson(line) as api.ExportRecord;
      yield record;
    }
    if (record?.type !== "end") {
      throw new UnreachableError(`The export from ${this.url} has no "end" record.`, { code: "unreachable" });
    }
  }

  // Deletion

  /** Erases the conversation's turns and keeps its settings. */
  clearConversation(user: string, conversation: string, options?: api.RequestOptions): Promise<api.Receipt> {
    const path = { user, conversation };
    return this.#finishEdit(path, this.request(`DELETE ${CONVERSATION}/turns`, { ...options, path }));
  }

  /** Erases turn `seq` and all later turns. */
  async rewindConversation(
    user: string,
    conversation: string,
    seq: number,
    options?: api.RequestOptions,
  ): Promise<api.Receipt> {
    // Without `from`, this route erases every turn.
    if (!Number.isInteger(seq)) throw createArgumentError("seq", `must be an integer, but is ${seq}`);
    const path = { user, conversation };
    const query = { from: seq };
    return this.#finishEdit(path, this.request(`DELETE ${CONVERSATION}/turns`, { ...options, path, query }));
  }

  deleteTurn(user: string, conversation: string, seq: number, options?: api.RequestOptions): Promise<api.Receipt> {
    const path = { user, conversation, seq };
    return this.#finishEdit(path, this.request(`DELETE ${CONVERSATION}/turns/{seq}`, { ...options, path }));
  }

  deleteConversation(user: string, conversation: string, options?: api.RequestOptions): Promise<api.Receipt> {
    return this.request(`DELETE ${CONVERSATION}`, { ...options, path: { user, conversation } });
  }

  /** With `sources: true`, also erases the turns that stated the memory. */
  deleteMemory(
    user: string,
    id: string,
    query?: Query<`DELETE ${UserRoute}/memories/{id}`>,
    options?: api.RequestOptions,
  ): Promise<api.Receipt> {
    return this.request(`DELETE ${USER}/memories/{id}`, { ...options, path: { user, id }, query });
  }

  /** Erases all of the user's memories and facts, and keeps the conversations. */
  deleteMemories(
    user: string,
    query?: Query<`DELETE ${UserRoute}/memories`>,
    options?: api.RequestOptions,
  ): Promise<api.Receipt> {
    return this.request(`DELETE ${USER}/memories`, { ...options, path: { user }, query });
  }

  deleteFact(user: string, key: string, options?: api.RequestOptions): Promise<api.Receipt> {
    return this.request(`DELETE ${USER}/facts/{key}`, { ...options, path: { user, key } });
  }

  /** Erases the user's conversations with `agent`, and that agent's memories. */
  deleteAgent(user: string, agent: string, options?: api.RequestOptions): Promise<api.Receipt> {
    return this.request(`DELETE ${USER}/agents/{agent}`, { ...options, path: { user, agent } });
  }

  deleteUser(user: string, options?: api.RequestOptions): Promise<api.Receipt> {
    return this.request(`DELETE ${USER}`, { ...options, path: { user } });
  }

  getReceipt(id: string, options?: api.RequestOptions): Promise<api.Receipt> {
    return this.request("GET /v1/erasures/{id}", { ...options, path: { id } });
  }

  /** Lists receipts, newest first. Requires an admin key if `query` has no `user`. */
  listReceipts(query?: Query<"GET /v1/erasures">, options?: api.RequestOptions): PagedList<api.Receipt> {
    return this.#createList("GET /v1/erasures", { ...options, query });
  }

  /** Polls until the erased rows are deleted, and returns the final receipt. Reads exclude them immediately. */
  async waitForErasure(
    receipt: api.Receipt,
    { timeoutMs = 60_000, signal }: api.RequestOptions & { timeoutMs?: number } = {},
  ): Promise<api.Receipt> {
    const startTime = performance.now();
    let currentReceipt = receipt;
    while (currentReceipt.status === "pending") {
      const elapsedMs = performance.now() - startTime;
      if (elapsedMs > timeoutMs) {
        const message = `Erasure ${receipt.id} is still pending after timeoutMs=${timeoutMs}. Check that a worker is up.`;
        throw new TurnkeepError(message, { code: "timed_out" });
      }
      await waitFor(Math.min(20 + elapsedMs / 10, 1000), signal);
      currentReceipt = await this.getReceipt(receipt.id, { signal });
    }
    return currentReceipt;
  }

  /** If the write's context is uncertain, so are its contents, and any erasure of the user's data conflicts. */
  async #resolveReadToken(
    user: string,
    conversation: string,
    { reads, uncertainSince }: ReadMatch,
    signal: AbortSignal | undefined,
  ): Promise<string | undefined> {
    let token = reads.at(-1)?.token;
    if (uncertainSince === undefined) return token;
    token ??= (await this.getContext(user, conversation, {}, { trackRead: false, signal })).read_token;
    const [receipt] = (await this.request("GET /v1/erasures", { query: { user, limit: 1 }, signal })).data;
    if (receipt && Date.parse(receipt.requested_at) > uncertainSince - MAX_CLOCK_SKEW_MS) {
      const message =
        "The turn was not stored, because its context is unknown, and data of this user has been erased since it may " +
        "have been read. Pass the context's read_token to addTurn, or trackRead: false to a getContext that no addTurn follows.";
      throw new ConflictError(message, { code: "erased_since_read" });
    }
    return token;
  }

  /** The caller is editing the conversation, so its next `addTurn` is not conditional on its earlier read. */
  async #finishEdit(path: { user: string; conversation: string }, erasure: Promise<api.Receipt>): Promise<api.Receipt> {
    const receipt = await erasure;
    this.#pendingReads.discardOwnRead(buildConversationKey(path.user, path.conversation));
    return receipt;
  }

  #createList<Item, R extends Route>(route: R, options: RouteOptions<R>): PagedList<Item> {
    const fetchPage = async (position?: { cursor: string }) => {
      const query = { ...options.query, ...position } as Query<R>;
      return (await this.#transport.fetchJson(buildHttpRequest(route, { ...options, query }))) as api.Page<Item>;
    };
    return {
      getPage: () => fetchPage(),
      async *[Symbol.asyncIterator]() {
        let page = await fetchPage();
        yield* page.data;
        while (page.next !== null) {
          page = await fetchPage({ cursor: page.next });
          yield* page.data;
        }
      },
    };
  }
}

function buildHttpRequest<R extends Route>(route: R, options: RouteOptions<R>): HttpRequest {
  const [method, template] = route.split(" ") as [string, string];
  const { path, query, body, headers, signal, isIdempotent = method === "GET" } = options;
  return { method, target: buildTarget(template, path, query), body, headers, isIdempotent, signal };
}
