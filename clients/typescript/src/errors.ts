export interface ErrorDetails extends ErrorOptions {
  code: string;
  param?: string | undefined;
  status?: number | undefined;
  retryAfterMs?: number | undefined;
}

/** The base class of the client's errors. An aborted call rejects with its signal's reason instead. */
export class TurnkeepError extends Error {
  override name = "TurnkeepError";
  /** A stable identifier of the cause, such as `erased_since_read`. */
  readonly code: string;
  /** The request field that caused the error. */
  readonly param: string | undefined;
  /** The HTTP status, if a response was received. */
  readonly status: number | undefined;
  readonly retryAfterMs: number | undefined;

  constructor(message: string, details: ErrorDetails) {
    super(message, details);
    this.code = details.code;
    this.param = details.param;
    this.status = details.status;
    this.retryAfterMs = details.retryAfterMs;
  }
}

/** Status 400 or 413, or an argument that the client rejected without sending a request. */
export class BadRequestError extends TurnkeepError {
  override name = "BadRequestError";
}

/** Status 401. */
export class UnauthorizedError extends TurnkeepError {
  override name = "UnauthorizedError";
}

/** Status 403: the route requires an admin key. */
export class ForbiddenError extends TurnkeepError {
  override name = "ForbiddenError";
}

/** Status 404. */
export class NotFoundError extends TurnkeepError {
  override name = "NotFoundError";
}

/** Status 409. Nothing was stored, and the same request will fail again. */
export class ConflictError extends TurnkeepError {
  override name = "ConflictError";
}

/** Status 429. */
export class RateLimitedError extends TurnkeepError {
  override name = "RateLimitedError";
}

/** Status 502, 503 or 504. The same request may succeed later. */
export class UnavailableError extends TurnkeepError {
  override name = "UnavailableError";
}

/** No complete response was received, so the outcome of a write is unknown. */
export class UnreachableError extends UnavailableError {
  override name = "UnreachableError";
}
