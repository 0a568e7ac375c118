"""Runs load with faults or injected bugs, waits for the backlog to drain, and checks the recorded history."""

import asyncio
import itertools
import time
from collections import Counter
from dataclasses import dataclass

from tests.chaos.checker import Violation, find_violations
from tests.chaos.cluster import SUMMARY_EVERY
from tests.chaos.faults import FaultInjector
from tests.chaos.injected_bugs import BUG_KINDS, inject_bug, run_bug_workload
from tests.chaos.load import LoadGenerator
from tests.chaos.markers import find_markers, parse_memory
from tests.chaos.rest_client import create_session
from tests.support.waiting import wait_until
from turnkeep.errors import Unavailable
from turnkeep_core.domain.identifiers import UserRef

_TENANT_COUNT = 2
_MIN_FAULT_INTERVAL_SECONDS = 0.2
_TIMEOUT_SECONDS = 180
_MAX_CONCURRENT_BUGS = 4  # on an overloaded machine, timeouts and retries can mask a bug

_COUNT_BACKLOG_SQL = """
SELECT (SELECT count(*) FROM turnkeep.outbox_events)
    + (SELECT count(*) FROM turnkeep.erasures WHERE finished_at IS NULL)
"""
_STORED_TEXT_SQL_BY_SECTION = {
    "window": "SELECT user_id, messages FROM turnkeep.turns WHERE user_id = ANY ($1)",
    "summary": "SELECT user_id, text FROM turnkeep.summaries WHERE user_id = ANY ($1)",
    "facts": "SELECT user_id, value FROM turnkeep.statements WHERE user_id = ANY ($1) AND key IS NOT NULL",
}
_LIST_STORED_MEMORIES_SQL = "SELECT user_id, value FROM turnkeep.statements WHERE user_id = ANY ($1) AND key IS NULL"


@dataclass
class RunResult:
    generators: list[LoadGenerator]
    violations: list[Violation]

    def count_operations(self):
        """Return the number of operations of each type. Turns are counted only if they were acknowledged."""
        counts = Counter(imports=sum(generator.import_count for generator in self.generators))
        for history in (history for generator in self.generators for history in generator.histories):
            counts.update(f"{append.interface} turns" for append in history.appends if append.is_acknowledged)
            counts["regenerations"] += len(history.regenerations)
            counts["erasures"] += len(history.erasures)
            counts["reads"] += len(history.reads) + len(history.searches)
            counts["memory deletions"] += sum(erasure.target == "memory" for erasure in history.erasures)
            counts["reads with memories"] += sum(bool(read.memories) for read in history.memory_reads)
            counts["reads with recall"] += sum(bool(read.recalled_markers) for read in history.memory_reads)
        return counts

    @property
    def status_counts(self):
        return sum((generator.rest_client.status_counts for generator in self.generators), Counter())


async def run_with_faults(
    cluster, *, seed, turn_count, fault_count, client_count, short_only=False, on_fault=lambda fault: None
):
    """Spread `fault_count` faults evenly over `turn_count` turns. The load continues until the last fault has ended."""
    injector = FaultInjector(cluster)
    async with create_session() as session:
        generators = [
            LoadGenerator(cluster, session, await cluster.stack.create_tenant_client(), f"{seed}:{index}")
            for index in range(_TENANT_COUNT)
        ]

        def count_turns():
            return sum(generator.turn_count for generator in generators)

        async def inject_faults():
            async with asyncio.TaskGroup() as fault_group:
                for index, fault in enumerate(injector.build_schedule(fault_count, seed, short_only=short_only)):
                    await asyncio.sleep(_MIN_FAULT_INTERVAL_SECONDS)
                    min_turns = turn_count * index // fault_count
                    await wait_until(lambda min_turns=min_turns: count_turns() >= min_turns, _TIMEOUT_SECONDS)
                    fault_group.create_task(injector.inject_fault(fault, on_fault))

        def should_stop():
            return injection_task.done() and count_turns() >= turn_count

        async with asyncio.TaskGroup() as group:
            injection_task = group.create_task(inject_faults())
            for generator in generators:
                group.create_task(generator.run_imports(should_stop))
                for _ in range(client_count // _TENANT_COUNT):
                    group.create_task(generator.run_client(should_stop))

        violations = await _wait_for_workers(cluster)
        for generator in generators:
            violations += await _check_tenant(cluster, generator)
        return RunResult(generators, violations)


async def run_with_injected_bugs(cluster, *, seed):
    """Return the violations detected for each bug. The bugs stay in the database, so call this last."""
    async with create_session() as session:
        generators = {}
        for kind in BUG_KINDS:
            api = await cluster.stack.create_tenant_client()
            generators[kind] = LoadGenerator(cluster, session, api, seed)
            await inject_bug(cluster.stack.database, kind, api.tenant)

        for kinds in itertools.batched(BUG_KINDS, _MAX_CONCURRENT_BUGS, strict=False):
            async with asyncio.TaskGroup() as group:
                for kind in kinds:
                    group.create_task(run_bug_workload(kind, generators[kind]))
        await _wait_for_workers(cluster)
        return {
            kind: [violation for violation in await _check_tenant(cluster, generator) if violation.kind == kind]
            for kind, generator in generators.items()
        }


async def _wait_for_workers(cluster):
    """Wait for the backlog to drain, and return violations for crashed nodes, unfinished work and dead letters.

    It does not flush, so the workers must discover the due events on their normal schedule.
    """
    database, deadline, backlog = cluster.stack.database, time.monotonic() + _TIMEOUT_SECONDS, "an unknown number of"
    while backlog and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        try:
            backlog = await database.fetchval(_COUNT_BACKLOG_SQL)
        except Unavailable:
            continue  # the pooled connection was opened before the last PostgreSQL restart
    violations = [Violation("crashed", node.name) for node in cluster.nodes if not node.process.is_running]
    if backlog:
        violations.append(Violation("undone", f"{backlog} events and erasures remain after {_TIMEOUT_SECONDS} s"))
    for job, cause in await database.fetch("SELECT job, cause FROM turnkeep.dead_letters"):
        violations.append(Violation("undone", f"job {job} dead-lettered a valid turn: {cause}"))
    return violations


async def _check_tenant(cluster, generator):
    await generator.read_final_state()
    histories = {
        UserRef.from_external_id(generator.tenant, history.external_id).id: history for history in generator.histories
    }
    async with cluster.stack.database.acquire_connection(_TIMEOUT_SECONDS) as connection:
        for user_id, text in await connection.fetch(_LIST_STORED_MEMORIES_SQL, list(histories)):
            histories[user_id].stored_memories.append(parse_memory(text.decode()))
        for section, query in _STORED_TEXT_SQL_BY_SECTION.items():
            for user_id, text in await connection.fetch(query, list(histories)):
                histories[user_id].stored_markers.setdefault(section, set()).update(find_markers(text.decode()))
    return generator.rest_client.errors + [
        violation for history in generator.histories for violation in find_violations(history, SUMMARY_EVERY)
    ]
