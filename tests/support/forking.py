"""Runs `turnkeep` commands in processes that are forked from a server with the modules already imported.

A new interpreter spends seconds on imports, and the tests start hundreds of commands. The tests in e2e/deployment, and
the benchmarks, start new interpreters.
"""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from turnkeep_cli.embedded.process import STOP_TIMEOUT_SECONDS
from turnkeep_cli.embedded.supervisor import SIGNAL_EXIT_CODE_BASE
from turnkeep_cli.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


class ForkedProcess:
    """Has the interface of `embedded.process.Process`. Output is appended to the files at the given paths.

    `overrides` maps the qualified names of module constants to the values that they have in the process.
    """

    def __init__(self, arguments, *, env, cwd, stdout_path, stderr_path, stdin_path=os.devnull, overrides=None):
        stream_paths = (stdin_path, stdout_path, stderr_path)
        self._process = _CONTEXT.Process(
            target=_run_command, args=(list(map(str, arguments)), env, cwd, stream_paths, overrides or {})
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def is_running(self):
        return self._process.is_alive()

    def wait(self, timeout=None):
        """Return the exit code, which is as in a shell. The process is killed if it still runs after `timeout`."""
        self._process.join(timeout)
        self._process.kill()
        self._process.join()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # orphaned descendants
        exit_code = self._process.exitcode
        return exit_code if exit_code >= 0 else SIGNAL_EXIT_CODE_BASE - exit_code

    def terminate(self):
        self._process.terminate()

    def stop(self):
        self.terminate()
        self.wait(STOP_TIMEOUT_SECONDS)

    def kill(self):
        self.wait(timeout=0)


def _run_command(arguments, environment, directory, stream_paths, overrides):
    os.setsid()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    for descriptor, (path, mode) in enumerate(zip(stream_paths, ("rb", "ab", "ab"), strict=True)):
        with Path(path).open(mode) as file:
            os.dup2(file.fileno(), descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115 - multiprocessing has replaced it with the null device
    for qualified_name, value in overrides.items():
        _set_constant(qualified_name, value)
    sys.argv = ["turnkeep", *arguments]
    main()


def _set_constant(qualified_name, value):
    module_name, _, name = qualified_name.rpartition(".")
    module = import_module(module_name)
    assert hasattr(module, name), f"{qualified_name} does not exist"
    setattr(module, name, value)


def _exit_with_parent():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)
