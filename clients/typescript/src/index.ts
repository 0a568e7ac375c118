export * from "./client.ts";
export * from "./errors.ts";
export type { ClientOptions } from "./transport.ts";
export type * from "./types.ts";
