"""`turnkeep webhook`: manage webhooks, and list and retry their deliveries."""

from itertools import islice
from typing import Annotated, cast, get_args
from uuid import UUID

import typer

from turnkeep.models import DeliveryStatus, RetryResult, Webhook, WebhookDelivery, WebhookEvent
from turnkeep_cli.output import JsonOption, print_json, print_table
from turnkeep_cli.server_selection import create_gateway_client
from turnkeep_core.common.formatting import format_count

app = typer.Typer(no_args_is_help=True, help="Manage webhooks, and list and retry their deliveries.")

_EVENTS = get_args(WebhookEvent)

WebhookArgument = Annotated[UUID, typer.Argument(metavar="WEBHOOK", help="The webhook's id.")]


@app.command("create")
def create_webhook(
    url: Annotated[str, typer.Argument(help="The endpoint that receives the events.")],
    events: Annotated[
        list[str] | None,
        typer.Option("--event", metavar="EVENT", help=f"Repeatable. By default, all of: {', '.join(_EVENTS)}."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Create a webhook and print its signing secret. The secret cannot be shown again."""
    with create_gateway_client() as client:
        webhook = client.create_webhook(url, cast("list[WebhookEvent]", events or _EVENTS))
    if as_json:
        print_json(webhook)
    else:
        print(f"Created {webhook.id} for {', '.join(webhook.events)}.")
        print(f"Its secret is shown only once:\n\n  {webhook.secret}")


@app.command("list")
def list_webhooks(as_json: JsonOption = False) -> None:
    """List the webhooks, with their counts of pending and failed deliveries."""
    with create_gateway_client() as client:
        webhooks = list(client.webhooks())
    if as_json:
        print_json(webhooks)
    elif webhooks:
        print_table(["id", "status", "pending", "failed", "events", "url"], map(_build_webhook_row, webhooks))
    else:
        print("There are no webhooks. Run `turnkeep webhook create URL` to create one.")


@app.command("delete")
def delete_webhook(webhook_id: WebhookArgument) -> None:
    """Delete a webhook and its deliveries, including those that are pending."""
    with create_gateway_client() as client:
        webhook = client.delete_webhook(webhook_id)
    undelivered_count = webhook.pending_count + webhook.failed_count
    print(f"Deleted {webhook.id}, with {format_count(undelivered_count, 'undelivered event')}.")


@app.command("deliveries")
def list_deliveries(
    webhook_id: WebhookArgument,
    status: Annotated[DeliveryStatus | None, typer.Option(help="List only the deliveries with this status.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The maximum number of deliveries.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """List a webhook's deliveries, newest first."""
    with create_gateway_client() as client:
        deliveries = list(islice(client.deliveries(webhook_id, status=status), limit))
    if as_json:
        print_json(deliveries)
    elif deliveries:
        headings = ["id", "event", "created", "status", "attempts", "next attempt", "error"]
        print_table(headings, map(_build_delivery_row, deliveries))
    else:
        print(f"The webhook has no {status} deliveries." if status else "The webhook has no deliveries.")


@app.command("retry")
def retry_deliveries(
    webhook_id: WebhookArgument,
    delivery_id: Annotated[
        UUID | None,
        typer.Argument(metavar="[DELIVERY]", help="One delivery's id. By default, all failed and pending ones."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Send undelivered events now. This also enables a webhook that a 410 has disabled."""
    with create_gateway_client() as client:
        retried_count = client.retry_deliveries(webhook_id, delivery_id)
    if as_json:
        print_json(RetryResult(retried_count))
    else:
        print(f"Retrying {format_count(retried_count, 'event')}.")


def _build_webhook_row(webhook: Webhook) -> tuple[object, ...]:
    status = "disabled" if webhook.disabled_at else "enabled"
    return webhook.id, status, webhook.pending_count, webhook.failed_count, ",".join(webhook.events), webhook.url


def _build_delivery_row(delivery: WebhookDelivery) -> tuple[object, ...]:
    return (
        delivery.id,
        delivery.event,
        delivery.created_at,
        delivery.status,
        delivery.attempt_count,
        delivery.next_attempt_at,
        delivery.error,
    )
