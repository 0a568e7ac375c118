"""Latency of the TypeScript and Java clients, compared with the same request sent with the platform's HTTP client.

It needs Node.js and Maven. Each client's program makes the measurements, and prints them as JSON.
"""

import json

from bench.harness import open_deployment, open_servers, report_result
from tests.clients.toolchain import CLIENTS_DIRECTORY, run_program


async def run_benchmark(round_count: int = 500) -> None:
    java_directory = CLIENTS_DIRECTORY / "java"
    goals = ["test-compile", "dependency:build-classpath", "-Dmdep.outputFile=target/classpath"]
    await run_program("mvn", "--batch-mode", *goals, cwd=java_directory)
    classpath = f"target/classes:target/test-classes:{(java_directory / 'target/classpath').read_text()}"

    async with open_servers() as servers, open_deployment(servers) as deployment:
        environment = {"TURNKEEP_URL": deployment.api.url, "TURNKEEP_API_KEY": deployment.api.key}
        for language, baseline, command in (
            ("TypeScript", "fetch", ["node", "bench/latency.ts"]),
            ("Java", "HttpClient", ["java", "-cp", classpath, "dev.turnkeep.spring.LatencyBenchmark"]),
        ):
            directory = CLIENTS_DIRECTORY / language.lower()
            output = await run_program(*command, str(round_count), cwd=directory, environment=environment)
            for name, (client_ms, baseline_ms) in json.loads(output).items():
                report_result(
                    f"{language}: {name}, median", f"client {client_ms:.2f} ms, bare {baseline} {baseline_ms:.2f}"
                )
