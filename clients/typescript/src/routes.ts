/** Derives the parameter and response types of each route from the generated `paths`, and builds a route's URL. */

import { BadRequestError } from "./errors.ts";
import type { paths } from "./generated/openapi.ts";

type Method = "get" | "post" | "put" | "patch" | "delete";

/** A method and a path template, such as `GET /v1/users/{user}`. */
export type Route = {
  [Path in keyof paths]: {
    [M in Method]: paths[Path][M] extends object ? `${Uppercase<M>} ${Path}` : never;
  }[Method];
}[keyof paths];

type Operation<R extends Route> = R extends `${infer M} ${infer Path extends keyof paths}`
  ? paths[Path][Lowercase<M> & Method]
  : never;
type Field<Parent, Key extends PropertyKey> = Parent extends { [K in Key]?: infer Value } ? NonNullable<Value> : never;
type JsonContent<Parent> = Field<Field<Parent, "content">, "application/json">;
type Responses<R extends Route> = Field<Operation<R>, "responses">;

export type PathParameters<R extends Route> = Field<Field<Operation<R>, "parameters">, "path">;
export type Query<R extends Route> = Field<Field<Operation<R>, "parameters">, "query">;
export type Body<R extends Route> = JsonContent<Field<Operation<R>, "requestBody">>;
export type Result<R extends Route> = Required<JsonContent<Responses<R>[keyof Responses<R> & (200 | 201 | 202)]>>;

export function createArgumentError(param: string, requirement: string): BadRequestError {
  return new BadRequestError(`${param} ${requirement}.`, { code: "invalid_request", param });
}

/** Fills in the path template. Query parameters that are null or undefined are omitted. */
export function buildTarget(template: string, pathParameters: object = {}, query: object = {}): string {
  const path = template.replaceAll(/\{(\w+)\}/g, (_, name: string) =>
    encodePathSegment(name, Reflect.get(pathParameters, name)),
  );
  const entries = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
  return entries.length ? `${path}?${new URLSearchParams(entries)}` : path;
}

/** Rejects the values that would change the path's structure, and so match another route. */
function encodePathSegment(name: string, value: unknown): string {
  const text = Number.isSafeInteger(value) ? String(value) : value;
  if (typeof text !== "string" || /^\.{0,2}$|\//.test(text) || !text.isWellFormed()) {
    throw createArgumentError(name, "must be a non-empty, well-formed string without '/', and must not be '.' or '..'");
  }
  return encodeURIComponent(text);
}
