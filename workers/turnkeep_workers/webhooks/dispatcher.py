"""Polls PostgreSQL for due deliveries, and sends them.

A delivery is leased before its attempt, and becomes due again unless a result is saved, so a crash can repeat an event
but cannot lose one. Each webhook has its own tasks, which hold no database connection during a request.
"""

import asyncio
from dataclasses import dataclass, field
from datetime import timedelta
from http import HTTPStatus
from uuid import UUID

from prometheus_client import Counter

from turnkeep.errors import Unavailable
from turnkeep_core.domain.webhooks import compute_retry_delay
from turnkeep_core.observability.logging import log
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories import webhook_deliveries, webhooks
from turnkeep_core.repositories.webhook_deliveries import ClaimedDelivery
from turnkeep_workers.webhooks.sender import REQUEST_TIMEOUT_SECONDS, AttemptResult, WebhookSender

MAX_REQUESTS_PER_WEBHOOK = 8
# Above this total, a webhook starts a request only if it has none in flight.
_SOFT_MAX_REQUESTS = 256
_POLL_INTERVAL_SECONDS = 0.2
_LEASE = timedelta(seconds=REQUEST_TIMEOUT_SECONDS + 5)

_ATTEMPTS = Counter("turnkeep_webhook_attempts", "Attempts to deliver a webhook event, by result.", ["result"])
_DELIVERED_ATTEMPTS = _ATTEMPTS.labels("delivered")
_FAILED_ATTEMPTS = _ATTEMPTS.labels("failed")


@dataclass
class WebhookDispatcher:
    database: Database
    sender: WebhookSender
    stop_requested: asyncio.Event
    _tasks_by_webhook: dict[UUID, set[asyncio.Task[None]]] = field(default_factory=dict)

    @property
    def running_tasks(self) -> set[asyncio.Task[None]]:
        return set().union(*self._tasks_by_webhook.values())

    async def poll_deliveries(self) -> None:
        while True:
            self._tasks_by_webhook = {
                webhook_id: tasks for webhook_id, tasks in self._tasks_by_webhook.items() if tasks
            }
            for webhook_id in await webhook_deliveries.list_due_webhooks(self.database):
                self._start_task(webhook_id)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    def _start_task(self, webhook_id: UUID) -> None:
        """Do nothing if the webhook is at its concurrency limit."""
        tasks = self._tasks_by_webhook.setdefault(webhook_id, set())
        is_saturated = sum(map(len, self._tasks_by_webhook.values())) >= _SOFT_MAX_REQUESTS
        if len(tasks) < (1 if is_saturated else MAX_REQUESTS_PER_WEBHOOK):
            task = asyncio.create_task(self._send_due_deliveries(webhook_id))
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    async def _send_due_deliveries(self, webhook_id: UUID) -> None:
        try:
            while not self.stop_requested.is_set() and await self._send_next_delivery(webhook_id):
                pass
        except Unavailable as error:
            log.warning("webhook delivery interrupted", webhook=str(webhook_id), cause=error.message)
        except Exception:  # noqa: BLE001 - the lease expires, and the next poll starts a new task
            log.exception("webhook delivery interrupted", webhook=str(webhook_id))

    async def _send_next_delivery(self, webhook_id: UUID) -> bool:
        """Return whether a delivery was claimed."""
        endpoint = await webhooks.find_endpoint(self.database, webhook_id)
        # An event can be committed concurrently with the deletion or the disabling of its webhook.
        if endpoint is None:
            await webhook_deliveries.delete_deliveries(self.database, webhook_id)
        elif not endpoint.is_enabled:
            await webhook_deliveries.fail_pending_deliveries(self.database, webhook_id)
        elif delivery := await webhook_deliveries.claim_delivery(self.database, webhook_id, _LEASE):
            self._start_task(webhook_id)  # more deliveries may be due
            await self._save_result(webhook_id, delivery, await self.sender.send_delivery(endpoint, delivery))
            return True
        return False

    async def _save_result(self, webhook_id: UUID, delivery: ClaimedDelivery, result: AttemptResult) -> None:
        if result.error is None:
            _DELIVERED_ATTEMPTS.inc()
            await webhook_deliveries.save_success(self.database, delivery, result.response_status)
            return
        _FAILED_ATTEMPTS.inc()
        log.warning(
            "webhook attempt failed", webhook=str(webhook_id), attempt=delivery.attempt_count, cause=result.error
        )
        if result.response_status != HTTPStatus.GONE:
            await webhook_deliveries.save_failure(
                self.database,
                delivery,
                result.response_status,
                result.error,
                compute_retry_delay(delivery.attempt_count),
            )
            return
        async with self.database.open_transaction() as session:
            await webhooks.disable_webhook(session, webhook_id)
            await webhook_deliveries.save_failure(session, delivery, HTTPStatus.GONE, result.error, retry_delay=None)
        await webhook_deliveries.fail_pending_deliveries(self.database, webhook_id)
