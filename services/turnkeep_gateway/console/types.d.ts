// The API's response types for the console's JSDoc comments. `make lint` generates them from openapi.json.

import type { components } from "../../../clients/typescript/src/generated/openapi.js";

type Schemas = components["schemas"];

declare global {
  namespace Api {
    type Page<Item> = { data: Item[]; next: string | null };
    type ActivityHistory = Schemas["ActivityHistory"];
    type ActivityPoint = Schemas["ActivityPoint"];
    type Backlog = Schemas["Backlog"];
    type Cleanup = Schemas["Cleanup"];
    type Context = Schemas["Context"];
    type Conversation = Schemas["Conversation"];
    type CreatedWebhook = Schemas["CreatedWebhook"];
    type DeadLetter = Schemas["DeadLetter"];
    type ErrorResponse = Schemas["ErrorResponse"];
    type Finding = Schemas["Finding"];
    type Hit = Schemas["Hit"];
    type Memory = Schemas["Memory"];
    type Receipt = Schemas["Receipt"];
    type RetryResult = Schemas["RetryResult"];
    type Source = Schemas["Source"];
    type Summary = Schemas["Summary"];
    type SummaryResponse = Schemas["SummaryResponse"];
    type TenantResponse = Schemas["TenantResponse"];
    type TokenCounts = Schemas["TokenCounts"];
    type Turn = Schemas["Turn"];
    type User = Schemas["User"];
    type Webhook = Schemas["Webhook"];
    type WebhookDelivery = Schemas["WebhookDelivery"];
  }
}
