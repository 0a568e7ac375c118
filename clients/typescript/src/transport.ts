/** Sends requests with `fetch`, and applies the timeout and the retry rules. */

import { setTimeout as sleep } from "node:timers/promises";
import * as errors from "./errors.ts";
import { createArgumentError } from "./routes.ts";

export interface ClientOptions {
  /** The gateway's URL. Default: `TURNKEEP_URL`. */
  url?: string | undefined;
  /** Default: `TURNKEEP_API_KEY`. */
  apiKey?: string | undefined;
  /** The timeout of each attempt. Default: 60,000. */
  timeoutMs?: number | undefined;
  /** Default: 3. */
  maxRetries?: number | undefined;
  /** Replaces the global `fetch`. */
  fetch?: typeof fetch | undefined;
}

export interface HttpRequest {
  method: string;
  /** The encoded path and query. */
  target: string;
  body?: unknown;
  headers?: Record<string, string> | undefined;
  /**
   * Whether the request may be resent when its outcome is unknown. An erasure may not: if the first attempt succeeded,
   * the second would also delete data written between the two.
   */
  isIdempotent: boolean;
  signal?: AbortSignal | undefined;
}

const INITIAL_RETRY_DELAY_MS = 200;
const MAX_RETRY_DELAY_MS = 10_000;
const MAX_TIMEOUT_MS = 2 ** 31 - 1; // `setTimeout` replaces a larger delay with 1 ms
const ERROR_CLASS_BY_STATUS: Record<number, typeof errors.TurnkeepError> = {
  400: errors.BadRequestError,
  401: errors.UnauthorizedError,
  403: errors.ForbiddenError,
  404: errors.NotFoundError,
  409: errors.ConflictError,
  413: errors.BadRequestError,
  429: errors.RateLimitedError,
  502: errors.UnavailableError,
  503: errors.UnavailableError,
  504: errors.UnavailableError,
};

export class Transport {
  readonly url: string;
  readonly #authorization: string;
  readonly #timeoutMs: number;
  readonly #maxRetries: number;
  readonly #fetch: typeof fetch | undefined;

  constructor({ url, apiKey, timeoutMs = 60_000, maxRetries = 3, fetch }: ClientOptions) {
    this.url = resolveSetting("url", url, "TURNKEEP_URL", isBaseUrl, "an http(s) URL without '?', '#' or '@'")
      .replace(/\/+$/, "")
      .replace(/\/v1$/, "");
    const key = resolveSetting("apiKey", apiKey, "TURNKEEP_API_KEY", isApiKey, "printable ASCII without spaces");
    if (!(timeoutMs > 0)) throw createArgumentError("timeoutMs", `must be positive, but is ${timeoutMs}`);
    if (!(maxRetries >= 0)) throw createArgumentError("maxRetries", `must be at least 0, but is ${maxRetries}`);
    this.#authorization = `Bearer ${key}`;
    this.#timeoutMs = Math.min(timeoutMs, MAX_TIMEOUT_MS);
    this.#maxRetries = maxRetries;
    this.#fetch = fetch;
  }

  async fetchJson(request: HttpRequest): Promise<unknown> {
    return this.parseJson(await this.#sendWithRetries(request, (response) => response.text()));
  }

  /** Yields the lines of the response. The timeout and the retries apply only until its headers arrive. */
  async *fetchLines(request: HttpRequest): AsyncGenerator<string> {
    const body = await this.#sendWithRetries(request, async (response) => response.body);
    let partialLine = "";
    try {
      for await (const chunk of body?.pipeThrough(new TextDecoderStream()) ?? []) {
        const lines = chunk.split("\n");
        lines[0] = partialLine + lines[0];
        partialLine = lines.pop() ?? "";
        yield* lines;
      }
    } catch (cause) {
      request.signal?.throwIfAborted();
      throw this.#createUnreachableError(cause);
    }
    if (partialLine) yield partialLine;
  }

  parseJson(text: string): unknown {
    try {
      return text ? JSON.parse(text) : undefined;
    } catch {
      // The parser's error is not attached, because it quotes the response.
      throw new errors.TurnkeepError(`The response from ${this.url} is not JSON.`, { code: "invalid_answer" });
    }
  }

  async #sendWithRetries<Content>(request: HttpRequest, readBody: (response: Response) => Promise<Content>) {
    const { target, signal } = request;
    const init = this.#encodeRequest(request);
    for (let retryCount = 0; ; retryCount++) {
      try {
        return await this.#sendOnce(target, init, signal, readBody);
      } catch (error) {
        if (!(error instanceof errors.TurnkeepError && isRetryable(error, request))) throw error;
        const backoffMs = Math.min(INITIAL_RETRY_DELAY_MS * 2 ** retryCount, MAX_RETRY_DELAY_MS);
        const delayMs = Math.max(backoffMs * (0.5 + Math.random() / 2), error.retryAfterMs ?? 0);
        if (retryCount >= this.#maxRetries || delayMs > MAX_RETRY_DELAY_MS) throw error;
        await waitFor(delayMs, signal);
      }
    }
  }

  async #sendOnce<Content>(
    target: string,
    init: RequestInit,
    signal: AbortSignal | undefined,
    readBody: (response: Response) => Promise<Content>,
  ): Promise<Content> {
    const timeout = new AbortController();
    const timer = setTimeout(() => timeout.abort(new Error(`timeoutMs=${this.#timeoutMs} elapsed`)), this.#timeoutMs);
    let responseError: errors.TurnkeepError;
    try {
      const response = await (this.#fetch ?? fetch)(this.url + target, {
        ...init,
        signal: signal ? AbortSignal.any([signal, timeout.signal]) : timeout.signal,
      });
      if (response.ok) return await readBody(response);
      responseError = this.#parseErrorResponse(response, await response.text());
    } catch (cause) {
      signal?.throwIfAborted();
      throw this.#createUnreachableError(cause);
    } finally {
      clearTimeout(timer);
    }
    throw responseError;
  }

  #encodeRequest({ method, body, headers = {} }: HttpRequest): RequestInit {
    for (const [name, value] of Object.entries(headers)) {
      if (!/^[!-~]([ -~]*[!-~])?$/.test(value)) {
        throw createArgumentError(name, "must be printable ASCII, without leading or trailing spaces");
      }
    }
    return {
      method,
      headers: { ...headers, authorization: this.#authorization, "content-type": "application/json" },
      body: JSON.stringify(body),
      redirect: "manual", // following one could turn a write into a GET that succeeds
    };
  }

  #parseErrorResponse({ status, statusText, headers }: Response, text: string): errors.TurnkeepError {
    const detail = parseErrorDetail(text);
    const retryAfter = headers.get("retry-after") ?? "";
    const ErrorClass = ERROR_CLASS_BY_STATUS[status] ?? errors.TurnkeepError;
    return new ErrorClass(detail?.message ?? `${this.url} returned HTTP ${status} ${statusText}.`, {
      status,
      code: detail?.code ?? "http_error",
      param: detail?.param ?? undefined,
      retryAfterMs: /^\d+$/.test(retryAfter) ? Number(retryAfter) * 1000 : undefined,
    });
  }

  #createUnreachableError(cause: unknown): errors.UnreachableError {
    const reason = cause instanceof Error ? (cause.cause ?? cause) : cause;
    const message = `No complete response from Turnkeep at ${this.url}: ${reason}`;
    return new errors.UnreachableError(message, { code: "unreachable", cause });
  }
}

/** Rejects with the reason of `signal`, as `fetch` does. */
export async function waitFor(delayMs: number, signal: AbortSignal | undefined): Promise<void> {
  await sleep(delayMs, undefined, { signal }).catch(() => signal?.throwIfAborted());
}

function isRetryable(error: errors.TurnkeepError, { isIdempotent }: HttpRequest): boolean {
  return error.status === 429 || (error instanceof errors.UnavailableError && (isIdempotent || isUnsent(error.cause)));
}

/** Whether `fetch` failed before it had a connection. An `AggregateError` has one error for each address. */
function isUnsent(error: unknown): boolean {
  if (error instanceof AggregateError) return error.errors.every(isUnsent);
  if (!(error instanceof Error)) return false;
  const { code, syscall, cause } = error as NodeJS.ErrnoException;
  return syscall === "connect" || syscall === "getaddrinfo" || code === "UND_ERR_CONNECT_TIMEOUT" || isUnsent(cause);
}

/** Returns undefined for a body that is not Turnkeep's, such as a load balancer's error page. */
function parseErrorDetail(text: string): { message: string; code?: string; param?: string | null } | undefined {
  try {
    const { error } = JSON.parse(text);
    return typeof error.message === "string" ? error : undefined;
  } catch {
    return undefined;
  }
}

function isBaseUrl(value: string): boolean {
  return /^https?:\/\/[^\s?#@/][^\s?#@]*$/.test(value) && URL.canParse(value);
}

function isApiKey(value: string): boolean {
  return /^[!-~]+$/.test(value);
}

/** Returns `option`, or else the environment variable. The error omits the value, which may be a secret. */
function resolveSetting(
  name: string,
  option: string | undefined,
  variable: string,
  isValid: (value: string) => boolean,
  expectedFormat: string,
): string {
  const value = (option ?? process.env[variable] ?? "").trim();
  if (isValid(value)) return value;
  const problem = value ? `not valid: expected ${expectedFormat}` : "missing";
  throw new errors.TurnkeepError(
    `${name} is ${problem}. Pass it, or set ${variable}, with the value that \`turnkeep up\` prints.`,
    { code: "misconfigured", param: name },
  );
}
