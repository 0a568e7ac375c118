"""`python -m bench [NAME ...]`. Without a name, it runs every benchmark except `soak` and `citus`."""

import argparse
import os
import platform
from importlib import import_module

import uvloop

DEFAULT_BENCHMARKS = (
    "pairs",
    "turns",
    "growth",
    "untuned",
    "cost",
    "workers",
    "forgetting",
    "webhooks",
    "proxy",
    "search",
    "listing",
    "client",
    "sdks",
    "mcp_tools",
    "tracing",
    "transfer",
    "limits",
)
ALL_BENCHMARKS = (*DEFAULT_BENCHMARKS, "soak", "citus")

parser = argparse.ArgumentParser(prog="python -m bench", description="Run benchmarks on an otherwise idle machine.")
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ALL_BENCHMARKS))
names = parser.parse_args().names or DEFAULT_BENCHMARKS
if unknown_names := set(names) - set(ALL_BENCHMARKS):
    parser.error(f"unknown benchmark: {', '.join(sorted(unknown_names))} (choose from {', '.join(ALL_BENCHMARKS)})")

print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, fsync on")
for name in names:
    benchmark = import_module(f"bench.{name}")
    print(f"\n{name}: {benchmark.__doc__.splitlines()[0]}", flush=True)
    uvloop.run(benchmark.run_benchmark())
