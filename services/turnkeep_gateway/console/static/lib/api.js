// Client for the public API. Requests use the admin key in sessionStorage.

const API_KEY_STORAGE_KEY = "turnkeep-key";
const READ_TIMEOUT_MS = 10_000;
const REQUEST_TIMEOUT_MS = 60_000;
const MAX_PAGE_SIZE = 1_000;

/** The label that the console shows for each request parameter that an error can name. */
const LABELS_BY_PARAM = new Map(
  Object.entries({
    agent: "Agent id",
    conversation: "Conversation id",
    idle_seconds: "The idle time, in seconds,",
    input: "Next message",
    key: "Fact key",
    max_tokens: "Budget",
    query: "The search text",
    text: "Text",
    url: "URL",
    user: "User id",
    value: "Text",
  }),
);

/** @typedef {Record<string, string | number | boolean | null | undefined>} Query */
/** @typedef {{ query?: Query, body?: object, signal?: AbortSignal, apiKey?: string, timeoutMs?: number }} Options */

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if there was no response.
   * @param {string} [code]
   */
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }

  get isTransient() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

/** Emits "unauthorized" when a request with the stored API key returns HTTP 401. */
export const authEvents = new EventTarget();

export const hasApiKey = () => sessionStorage.getItem(API_KEY_STORAGE_KEY) !== null;
export const clearApiKey = () => sessionStorage.removeItem(API_KEY_STORAGE_KEY);

/**
 * Validate `apiKey` against the admin-only GET /v1/tenant, and store it on success.
 * @param {string} apiKey
 */
export async function signIn(apiKey) {
  if (!/^[!-~]+$/.test(apiKey))
    throw new Error("The API key must contain only printable ASCII characters, without spaces.");
  await sendRequest("GET", "tenant", { apiKey });
  sessionStorage.setItem(API_KEY_STORAGE_KEY, apiKey);
}

/**
 * Template tag: encodePath`users/${id}` percent-encodes each interpolated id as one path segment.
 * @param {TemplateStringsArray} literals
 * @param {(string | number)[]} ids
 */
export function encodePath(literals, ...ids) {
  // An empty segment, a dot segment or a slash would address a different resource.
  if (ids.some((id) => /^\.{0,2}$|\//.test(String(id))))
    throw new Error("An id must not be empty, be '.' or '..', or contain '/'.");
  return String.raw(literals, ...ids.map(encodeURIComponent));
}

/** @typedef {{ userId: string, conversationId: string }} ConversationRef */

/** @param {ConversationRef} conversation */
export const buildConversationPath = ({ userId, conversationId }) =>
  encodePath`users/${userId}/conversations/${conversationId}`;

/**
 * `timeoutMs` limits the wait for the response headers. A large body may take until REQUEST_TIMEOUT_MS.
 * @template Result
 * @param {"GET" | "POST" | "PUT" | "PATCH" | "DELETE"} method
 * @param {string} path
 * @param {Options} [options]
 * @returns {Promise<Result>}
 */
export async function sendRequest(method, path, options = {}) {
  const { query = {}, body, signal, apiKey } = options;
  const { timeoutMs = method === "GET" ? READ_TIMEOUT_MS : REQUEST_TIMEOUT_MS } = options;
  const headersTimeout = new AbortController();
  const timerId = setTimeout(() => headersTimeout.abort(), timeoutMs);
  let response, responseText;
  try {
    response = await fetch(`v1/${path}?${encodeQuery(query)}`, {
      method,
      headers: { Authorization: `Bearer ${apiKey ?? sessionStorage.getItem(API_KEY_STORAGE_KEY)}` },
      body: body ? JSON.stringify(body) : null,
      cache: "no-store",
      signal: AbortSignal.any([
        headersTimeout.signal,
        AbortSignal.timeout(REQUEST_TIMEOUT_MS),
        ...(signal ? [signal] : []),
      ]),
    }).finally(() => clearTimeout(timerId));
    responseText = await response.text();
  } catch {
    const reason = headersTimeout.signal.aborted ? `did not respond within ${timeoutMs / 1000} s` : "is unreachable";
    // Only reads pass a `signal`, and some reads use POST.
    const warning = method === "GET" || signal ? "" : " It may have processed the request.";
    throw new ApiError(`The gateway ${reason}.${warning}`, 0);
  }
  if (response.ok) return JSON.parse(responseText);

  const error = parseError(response.status, responseText);
  if (error.status === 401 && !apiKey)
    authEvents.dispatchEvent(new ErrorEvent("unauthorized", { message: error.message }));
  throw error;
}

/**
 * Return the items of every page of a list.
 * @template Item
 * @param {string} path
 * @param {Options} [options]
 * @returns {Promise<Item[]>}
 */
export async function listAll(path, options = {}) {
  const items = [];
  let cursor = null;
  do {
    /** @type {Api.Page<Item>} */
    const page = await sendRequest("GET", path, {
      ...options,
      query: { ...options.query, cursor, limit: MAX_PAGE_SIZE },
    });
    items.push(...page.data);
    cursor = page.next;
  } while (cursor);
  return items;
}

/**
 * Encode `query` without its null and undefined values.
 * @param {Query} query
 */
export const encodeQuery = (query) =>
  new URLSearchParams(
    Object.entries(query).flatMap(([name, value]) =>
      value === null || value === undefined ? [] : [[name, String(value)]],
    ),
  );

/** @param {unknown} error */
export const getErrorMessage = (error) => (error instanceof Error ? error.message : String(error));

/**
 * @param {number} status
 * @param {string} responseText
 */
function parseError(status, responseText) {
  try {
    const { message, param, code } = /** @type {Api.ErrorResponse} */ (JSON.parse(responseText)).error;
    return new ApiError(replaceParamName(message, param ?? ""), status, code);
  } catch {
    // The body is not the API's, for example a load balancer's HTML error page.
    return new ApiError(`The gateway returned HTTP ${status}.`, status);
  }
}

/**
 * Turn "max_tokens: Input should be …" into "Budget should be …".
 * @param {string} message
 * @param {string} param
 */
function replaceParamName(message, param) {
  const label = LABELS_BY_PARAM.get(param);
  if (!label || !message.startsWith(param)) return message;
  return label + message.slice(param.length).replace(/^: (Input|String)/, "");
}
