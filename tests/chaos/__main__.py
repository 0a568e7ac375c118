"""`make chaos`. Exits with 1 if the checker finds a violation or fails to detect an injected bug."""

import argparse
import asyncio
import gc
import logging
import pickle
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import uvloop

from tests.chaos.cluster import open_cluster
from tests.chaos.runner import run_with_faults, run_with_injected_bugs

_MAX_EXAMPLES_PER_KIND = 5
_BASE_TIMEOUT_SECONDS, _TIMEOUT_SECONDS_PER_TURN = 900, 0.05


async def run_chaos_test(directory, options):
    """Return whether the test passed."""
    start_time = time.monotonic()

    def print_fault(fault):
        print(f"{time.monotonic():12.3f}  {fault.component}: {fault.name}, {fault.seconds:.1f} s", flush=True)

    timeout = options.seconds or _BASE_TIMEOUT_SECONDS + _TIMEOUT_SECONDS_PER_TURN * options.turns
    async with asyncio.timeout(timeout), open_cluster(directory) as cluster:
        result = await run_with_faults(
            cluster,
            seed=options.seed,
            turn_count=options.turns,
            fault_count=options.faults,
            client_count=options.clients,
            on_fault=print_fault,
        )
        print(f"\nSeed {options.seed}: {options.faults} faults in {time.monotonic() - start_time:.0f} s")
        print("Operations:", format_counts(result.count_operations()))
        print("Responses:", format_counts(result.status_counts))
        print_violations(result.violations)
        if result.violations:
            histories = {generator.tenant.name: generator.histories for generator in result.generators}
            (directory / "histories.pickle").write_bytes(pickle.dumps(histories))
            return False
        if options.skip_injected_bugs:
            return True

        print("\nInjected bugs, each of which must be detected:")
        violations_by_kind = await run_with_injected_bugs(cluster, seed=options.seed)
        for kind, violations in violations_by_kind.items():
            print(f"  {kind:24} {f'detected {len(violations):,} times' if violations else 'NOT DETECTED'}")
        return all(violations_by_kind.values())


def format_counts(counts):
    return ", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items()))


def print_violations(violations):
    details_by_kind = defaultdict(list)
    for violation in violations:
        details_by_kind[violation.kind].append(violation.detail)
    print(f"Violations: {len(violations):,}")
    for kind, details in details_by_kind.items():
        print(f"  {kind}: {len(details):,}", *details[:_MAX_EXAMPLES_PER_KIND], sep="\n    ")


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=1, help="random seed for the fault schedule and the requests")
    parser.add_argument("--turns", type=int, default=100_000, help="minimum number of turns to append")
    parser.add_argument("--faults", type=int, default=100, help="number of faults to inject")
    parser.add_argument("--clients", type=int, default=64, help="number of concurrent users")
    parser.add_argument("--seconds", type=int, help="timeout for the whole run; by default it grows with --turns")
    parser.add_argument("--skip-injected-bugs", action="store_true", help="do not test the checker after the run")
    options = parser.parse_args()

    logging.getLogger("asyncpg").setLevel(logging.ERROR)  # faults also break this process's database connections
    gc.set_threshold(100_000)  # the history grows to millions of objects, which frequent collections would rescan
    directory = Path(tempfile.mkdtemp(prefix="turnkeep-chaos-"))
    print(f"Logs and data are in {directory}, which is kept if the run fails.")
    if not uvloop.run(run_chaos_test(directory, options)):
        sys.exit(1)
    shutil.rmtree(directory)


main()
