"""Imported once by the fork server, so that a forked `turnkeep` command does not repeat the slow imports."""

import gc
import os
from importlib import import_module

from turnkeep_core.common import gc_tuning

_MODULE_NAMES = (
    "turnkeep_cli.commands.doctor",
    "turnkeep_cli.commands.import_",
    "turnkeep_cli.main",
    "turnkeep_core.llm.provider_session",
    "turnkeep_gateway.app",
    "turnkeep_gateway.server",
    "turnkeep_workers.worker",
)

gc_tuning.configure_gc()
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # a process that has threads cannot be forked safely
for module_name in _MODULE_NAMES:
    import_module(module_name)
gc.freeze()
