"""The Prometheus scrape endpoint, and the deployment-wide gauges that it reads from PostgreSQL."""

import asyncio
import time
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from turnkeep.errors import Unavailable
from turnkeep_core.observability.metrics import render_metrics
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories import jobs, webhook_deliveries
from turnkeep_core.repositories.jobs import Backlog
from turnkeep_core.repositories.webhook_deliveries import DeliveryBacklog

# The endpoint is unauthenticated, so the backlog is cached to limit the load that scrapes put on PostgreSQL.
_BACKLOG_CACHE_TTL_SECONDS = 1

# Metric name: (`Backlog` field, help text)
_BACKLOG_GAUGES = {
    "turnkeep_workers": ("workers", "Workers with a recent heartbeat."),
    "turnkeep_backlog_conversations": ("due", "Conversations with jobs due."),
    "turnkeep_backlog_age_seconds": ("age_seconds", "Seconds since the oldest due job became due."),
    "turnkeep_dead_letters": ("dead_letters", "Turns for which a job failed permanently."),
    "turnkeep_pending_erasures": ("pending_erasures", "Erasures that have not finished."),
    "turnkeep_pending_erasure_age_seconds": ("erasure_age_seconds", "Age of the oldest pending erasure in seconds."),
}
# Metric name: (`DeliveryBacklog` field, help text)
_DELIVERY_GAUGES = {
    "turnkeep_webhook_pending_deliveries": ("pending_count", "Webhook deliveries that await an attempt."),
    "turnkeep_webhook_pending_age_seconds": ("pending_age_seconds", "Age of the oldest pending delivery in seconds."),
    "turnkeep_webhook_failed_deliveries": ("failed_count", "Webhook deliveries that only a manual retry will send."),
}

router = APIRouter(tags=["Health"])


@router.get("/metrics", response_class=PlainTextResponse)
async def read_metrics(request: Request) -> Response:
    """Returns Prometheus metrics. It requires no API key, and no label identifies a user or a tenant."""
    collector: BacklogCollector = request.state.backlog_collector
    await collector.refresh_backlog()
    return Response(render_metrics(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class BacklogCollector(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = asyncio.Lock()
        self._backlog: Backlog | None = None  # None if the last query failed
        self._delivery_backlog: DeliveryBacklog | None = None
        self._expires_at = 0.0

    async def refresh_backlog(self) -> None:
        async with self._lock:
            if time.monotonic() > self._expires_at:
                try:
                    self._delivery_backlog = await webhook_deliveries.measure_backlog(self._database)
                    self._backlog = await jobs.measure_backlog(self._database, None)
                except Unavailable:
                    self._backlog = None
                self._expires_at = time.monotonic() + _BACKLOG_CACHE_TTL_SECONDS

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """While PostgreSQL is unavailable, the backlog gauges are omitted, because 0 would mean an empty backlog."""
        yield GaugeMetricFamily("turnkeep_database_up", "1 if PostgreSQL responded.", int(self._backlog is not None))
        if self._backlog is not None:
            for gauges, backlog in ((_BACKLOG_GAUGES, self._backlog), (_DELIVERY_GAUGES, self._delivery_backlog)):
                for name, (field_name, help_text) in gauges.items():
                    yield GaugeMetricFamily(name, help_text, getattr(backlog, field_name))
