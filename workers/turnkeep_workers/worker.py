"""The worker process: the memory and deletion queues, the loops that feed them, webhooks, and graceful shutdown."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack
from functools import partial

import prometheus_client

from turnkeep.errors import Misconfigured, Unavailable
from turnkeep_core.common import gc_tuning
from turnkeep_core.llm.chat_client import create_memory_model
from turnkeep_core.observability.logging import log
from turnkeep_core.postgres import migrator
from turnkeep_core.postgres.database import Database, open_database
from turnkeep_core.redis.cache import open_cache
from turnkeep_core.repositories.workers import get_schema_creation_time
from turnkeep_core.settings import EXTRACTIVE, Settings
from turnkeep_workers.deletion.runner import DeletionRunner
from turnkeep_workers.heartbeat import Heartbeat
from turnkeep_workers.jobs.extract import ExtractJob
from turnkeep_workers.jobs.index import open_index_jobs
from turnkeep_workers.jobs.summarize import SummarizeJob
from turnkeep_workers.runtime.arq_queue import ArqQueue, PeriodicTask
from turnkeep_workers.runtime.outbox_relay import OutboxRelay
from turnkeep_workers.runtime.polling import poll_for_work
from turnkeep_workers.webhooks.dispatcher import WebhookDispatcher
from turnkeep_workers.webhooks.sender import WebhookSender

_RESTART_DELAY_SECONDS = 0.5
_DRAIN_TIMEOUT_SECONDS = 8


async def run_worker(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT."""
    stop_requested = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_requested.set)

    async with AsyncExitStack() as stack:
        model = create_memory_model(settings)
        if model:
            stack.push_async_callback(model.close)
        model_name = model.name if model else EXTRACTIVE
        cache = await stack.enter_async_context(open_cache(settings))
        database = await stack.enter_async_context(open_database(settings))
        await migrator.require_migrated(database)
        index_jobs = await stack.enter_async_context(open_index_jobs(settings))
        queue_prefix = await _build_queue_prefix(database)

        relay = OutboxRelay(database, settings, [SummarizeJob(model), ExtractJob(database, model), *index_jobs])
        memory_queue = ArqQueue(settings, f"{queue_prefix}:memory", relay.process_batch)
        stack.push_async_callback(memory_queue.close)

        deletion_runner = DeletionRunner(database, cache, settings, stop_requested)
        sweep = PeriodicTask(deletion_runner.run_sweep, settings.sweep_seconds)
        deletion_queue = ArqQueue(settings, f"{queue_prefix}:erasing", deletion_runner.run_deletion, sweep)
        stack.push_async_callback(deletion_queue.close)

        webhook_sender = WebhookSender(settings.webhook_allowed_hosts)
        stack.push_async_callback(webhook_sender.close)
        webhook_dispatcher = WebhookDispatcher(database, webhook_sender, stop_requested)

        def get_running_tasks() -> set[asyncio.Task[None]]:
            return memory_queue.running_tasks | deletion_queue.running_tasks | webhook_dispatcher.running_tasks

        async def enqueue_event_batch() -> bool:
            if await memory_queue.can_enqueue() and (batch := await relay.claim_batch()):
                try:
                    await memory_queue.enqueue_job(batch)
                except Unavailable:
                    await relay.release_batch(batch)
                    raise
                return True
            return bool(memory_queue.running_tasks)

        async def enqueue_deletion() -> bool:
            if await deletion_runner.needs_job() and await deletion_queue.can_enqueue():
                await deletion_queue.enqueue_job()
                return True
            return False

        heartbeat = Heartbeat(database, model_name)
        stack.push_async_callback(heartbeat.deregister_worker)
        _serve_metrics(settings)
        gc_tuning.freeze_gc()
        loops = (
            memory_queue.consume_jobs,
            deletion_queue.consume_jobs,
            partial(poll_for_work, enqueue_event_batch),
            partial(poll_for_work, enqueue_deletion),
            webhook_dispatcher.poll_deliveries,
            heartbeat.run,
        )
        async with asyncio.TaskGroup() as group:
            renewal_task = group.create_task(_run_with_restart(relay.renew_leases_periodically))
            loop_tasks = [group.create_task(_run_with_restart(loop)) for loop in loops]
            log.info("worker started", model=model_name)
            await stop_requested.wait()
            await _cancel_tasks(loop_tasks)
            if running_tasks := get_running_tasks():
                await asyncio.wait(running_tasks, timeout=_DRAIN_TIMEOUT_SECONDS)
            await _cancel_tasks([renewal_task])
            await relay.release_leases()
            await _cancel_tasks(get_running_tasks())


async def _run_with_restart(function: Callable[[], Awaitable[None]]) -> None:
    """Call `function`, which runs until it is cancelled, again each time that it raises."""
    while True:
        try:
            await function()
        except Unavailable as error:
            log.warning("dependency unavailable, retrying", cause=error.message)
            await asyncio.sleep(_RESTART_DELAY_SECONDS)
        except Exception:  # noqa: BLE001 - a failover or a restore can cause a transient error of almost any type
            log.exception("loop failed, restarting")
            await asyncio.sleep(_RESTART_DELAY_SECONDS)


async def _cancel_tasks(tasks: Collection[asyncio.Task[None]]) -> None:
    # redis-py can suppress a cancellation that coincides with one of its timeouts, so cancellation is repeated.
    while unfinished_tasks := [task for task in tasks if task.cancel()]:
        await asyncio.wait(unfinished_tasks, timeout=0.1)


async def _build_queue_prefix(database: Database) -> str:
    """The prefix is unique to the database, so several deployments can share one Redis."""
    return f"turnkeep:queue:{await get_schema_creation_time(database):%Y%m%d%H%M%S%f}"


def _serve_metrics(settings: Settings) -> None:
    if address := settings.worker_address:
        host, _, port = address.rpartition(":")
        try:
            prometheus_client.start_http_server(int(port), host.strip("[]"))
        except (OSError, OverflowError) as error:
            raise Misconfigured(f"TURNKEEP_WORKER_ADDRESS: cannot listen on {address}: {error}") from None
