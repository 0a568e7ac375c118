/** Checks what the server checks only when a turn is stored, to avoid a model call whose reply would be refused. */

import { BadRequestError } from "../errors.ts";
import { createArgumentError } from "../routes.ts";
import type { ChatMessage } from "../types.ts";

const MAX_BODY_BYTES = 32 * 1024 * 1024;
const MAX_MESSAGES_PER_TURN = 1_000;
const MAX_METADATA_BYTES = 16 * 1024;

/** `messages` is the turn with an empty reply. */
export function validateTurn(messages: readonly ChatMessage[], metadata: unknown, timezone: string | undefined): void {
  if (messages.length > MAX_MESSAGES_PER_TURN) {
    const requirement = `must contain at most ${MAX_MESSAGES_PER_TURN} messages with the reply, but has ${messages.length}`;
    throw createArgumentError("messages", requirement);
  }
  validateSize("messages", messages, MAX_BODY_BYTES, "request_too_large");
  validateSize("metadata", metadata ?? null, MAX_METADATA_BYTES, "invalid_request");
  if (timezone && !isTimezoneName(timezone)) {
    throw createArgumentError("timezone", "must be an IANA time zone name, such as Asia/Shanghai or UTC");
  }
}

function validateSize(param: string, value: unknown, maxBytes: number, code: string): void {
  const byteCount = Buffer.byteLength(JSON.stringify(value));
  if (byteCount > maxBytes) {
    throw new BadRequestError(`${param} is ${byteCount} bytes as JSON (limit ${maxBytes}).`, { code, param });
  }
}

/** `Intl` also accepts an offset and another letter case, which the server does not. */
function isTimezoneName(name: string): boolean {
  try {
    const { timeZone } = new Intl.DateTimeFormat("en", { timeZone: name }).resolvedOptions();
    const differsOnlyInCase = timeZone !== name && timeZone.toLowerCase() === name.toLowerCase();
    return /^[A-Z]/.test(name) && !differsOnlyInCase;
  } catch {
    return false;
  }
}
