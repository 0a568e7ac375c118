"""The `turnkeep` command. Subcommands are imported lazily to reduce startup time."""

import io
import os
import sys
from pkgutil import resolve_name

import typer

from turnkeep.errors import TurnkeepError
from turnkeep_core.common import gc_tuning

# Maps each subcommand to its function or Typer app, as "module:attribute".
_COMMANDS = {
    "up": "turnkeep_cli.commands.up:run_local_server",
    "demo": "turnkeep_cli.commands.demo:run_demo",
    "gateway": "turnkeep_cli.commands.serve:serve_gateway",
    "worker": "turnkeep_cli.commands.serve:serve_worker",
    "migrate": "turnkeep_cli.commands.serve:migrate_database",
    "distribute": "turnkeep_cli.commands.distribute:distribute_database",
    "doctor": "turnkeep_cli.commands.doctor:run_doctor",
    "tenant": "turnkeep_cli.commands.tenant:app",
    "key": "turnkeep_cli.commands.key:app",
    "jobs": "turnkeep_cli.commands.jobs:app",
    "erase": "turnkeep_cli.commands.erase:erase_users",
    "cleanup": "turnkeep_cli.commands.cleanup:run_cleanup",
    "receipts": "turnkeep_cli.commands.receipts:app",
    "webhook": "turnkeep_cli.commands.webhook:app",
    "rebuild": "turnkeep_cli.commands.rebuild:rebuild_memory",
    "import": "turnkeep_cli.commands.import_:import_history",
    "export": "turnkeep_cli.commands.export:export_history",
    "evaluate": "turnkeep_cli.commands.evaluate:evaluate_search",
}


def main() -> None:
    gc_tuning.configure_gc()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's default is one thread per core in every process
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # ids can be non-ASCII even under the C locale, as in cron
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Turnkeep: the memory backend for high-traffic chat products.")(lambda: None)
    requested_names = [name for name in sys.argv[1:2] if name in _COMMANDS]
    for name in requested_names or _COMMANDS:
        command = resolve_name(_COMMANDS[name])
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    try:
        app(prog_name="turnkeep")
    except TurnkeepError as error:
        print(f"turnkeep: {error.message}", file=sys.stderr)
        sys.exit(1)
