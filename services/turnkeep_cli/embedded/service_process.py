"""A `turnkeep` subcommand (`gateway`, `worker` or `migrate`) as a restartable child process of `turnkeep up`."""

import sys
import time
from collections.abc import Mapping
from typing import IO

from turnkeep.errors import Misconfigured
from turnkeep_cli.embedded.process import Process
from turnkeep_cli.embedded.supervisor import SIGNAL_EXIT_CODE_BASE

_STARTUP_PERIOD_SECONDS = 10


class ServiceProcess:
    def __init__(self, command: str, *options: str, env: Mapping[str, str], lock: IO[bytes]) -> None:
        self.name = f"`turnkeep {command}`"
        # -P prevents a module in the working directory from shadowing a library.
        self._command = [sys.executable, "-P", "-m", "turnkeep_cli", command, *options]
        self._env = env
        self._lock = lock
        self._process: Process | None = None
        self._startup_deadline = 0.0

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.is_running

    def run(self) -> None:
        with self._spawn_process() as process:
            if exit_code := process.wait():
                raise self._build_exit_error(exit_code)

    def start(self) -> None:
        """Start or restart the process. Raise if its first start failed, which indicates an invalid setting.

        A restart that fails is repeated, because the cause may be that PostgreSQL is restarting too.
        """
        if self._process is None:
            self._startup_deadline = time.monotonic() + _STARTUP_PERIOD_SECONDS
        else:
            exit_code = self._process.wait()
            if 0 < exit_code < SIGNAL_EXIT_CODE_BASE and time.monotonic() < self._startup_deadline:
                raise self._build_exit_error(exit_code)
            self._startup_deadline = 0.0
        self._process = self._spawn_process()

    def stop(self) -> None:
        if self._process:
            self._process.stop()

    def _spawn_process(self) -> Process:
        return Process(self._command, env=self._env, lock=self._lock)

    def _build_exit_error(self, exit_code: int) -> Misconfigured:
        return Misconfigured(f"{self.name} exited with code {exit_code} (see its output above). Stopped all processes.")
