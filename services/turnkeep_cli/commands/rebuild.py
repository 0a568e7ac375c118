"""`turnkeep rebuild`: regenerate summaries, memories or the search index from the stored turns."""

import sys
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from turnkeep.errors import TurnkeepError
from turnkeep_cli.connection import run_with_database
from turnkeep_cli.output import escape_unprintable
from turnkeep_cli.tenant_selection import TenantOption, select_tenant
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.domain.jobs import JobName
from turnkeep_core.postgres.database import Database
from turnkeep_core.settings import Settings

if TYPE_CHECKING:
    from turnkeep_cli.rebuild_checkpoint import CheckpointFile
    from turnkeep_core.application.rebuild import Rebuild, RebuildCost


class RebuildTarget(StrEnum):
    SUMMARIES = "summaries"
    MEMORIES = "memories"
    FACTS = "facts"  # extracted by the same call as memories
    INDEX = "index"


_JOBS_BY_TARGET: dict[RebuildTarget, JobName] = {
    RebuildTarget.SUMMARIES: "summarise",
    RebuildTarget.MEMORIES: "extract",
    RebuildTarget.FACTS: "extract",
    RebuildTarget.INDEX: "index",
}


def rebuild_memory(
    targets: Annotated[
        list[RebuildTarget],
        typer.Argument(help="One or more of summaries, memories (or facts) and index.", metavar="PART..."),
    ],
    tenant: TenantOption = None,
    user: Annotated[str | None, typer.Option(help="Rebuild only this user. Default: all users of the tenant.")] = None,
    skip_confirmation: Annotated[bool, typer.Option("--yes", "-y", help="Skip the confirmation prompt.")] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Do not resume a rebuild that was stopped.")] = False,
) -> None:
    """Estimate the cost, then regenerate summaries, memories or the search index. Requires a running worker."""
    from turnkeep_cli.rebuild_checkpoint import CheckpointFile
    from turnkeep_core.application.rebuild import Rebuild

    targets = list(dict.fromkeys(targets))

    async def run_rebuild(database: Database, settings: Settings) -> None:
        selected_tenant = await select_tenant(database, settings, tenant)
        user_ref = None if user is None else UserRef.from_external_id(selected_tenant, user, "--user")
        print(f"Tenant: {escape_unprintable(selected_tenant.name)}.")
        operation = Rebuild(
            database, selected_tenant, user_ref, sorted({_JOBS_BY_TARGET[target] for target in targets})
        )
        await operation.check_model_downgrade()
        checkpoint = CheckpointFile(operation, settings.embeddings)
        if not restart and (cursor := checkpoint.load_cursor(await operation.list_worker_models())):
            operation = replace(operation, start_cursor=cursor)
            print("Resuming a stopped rebuild. The estimate is for the rest. Pass --restart to rebuild everything.")
        cost = await operation.estimate_cost(settings.memory_context_tokens)
        if not (cost.turn_count or operation.start_cursor):
            print(f"Nothing to rebuild: this {'user' if user else 'tenant'} has no stored turns.")
            return
        _print_cost(cost, targets)
        if skip_confirmation or (sys.stdin.isatty() and typer.confirm("Start the rebuild?")):
            await _run_with_progress(operation, checkpoint, cost.conversation_count)
        else:
            print("Nothing was changed. Pass --yes to start the rebuild.")

    run_with_database(run_rebuild)


def _print_cost(cost: RebuildCost, targets: list[RebuildTarget]) -> None:
    descriptions: dict[JobName, str] = {
        "summarise": f"about {cost.summary_calls:,} model calls",
        "extract": f"up to about {cost.extraction_calls:,} model calls, and as many to link the memories",
        "index": "no model calls, but every message is embedded again if embeddings are enabled",
    }
    print(f"Conversations: {cost.conversation_count:,}. Turns: {cost.turn_count:,}.")
    for target in targets:
        print(f"Rebuilding {target} costs {descriptions[_JOBS_BY_TARGET[target]]}.")


async def _run_with_progress(operation: Rebuild, checkpoint: CheckpointFile, conversation_count: int) -> None:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    print("The workers rebuild with their configured model. Ctrl-C stops queuing conversations.", flush=True)
    if not operation.start_cursor:
        checkpoint.delete()
    reported_reasons: set[str] = set()
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress_bar:
        task_id = progress_bar.add_task("Conversations", total=conversation_count)
        async for completed_count, delay_reason, cursor in operation.run():
            if cursor:
                checkpoint.save_cursor(cursor, await operation.list_worker_models())
            progress_bar.update(task_id, completed=completed_count)
            if delay_reason and delay_reason not in reported_reasons:
                reported_reasons.add(delay_reason)
                progress_bar.console.print(f"Waiting: {delay_reason}", markup=False)
    checkpoint.delete()
    if dead_letter_count := await operation.count_dead_letters():
        raise TurnkeepError(
            f"The rebuild skipped turns that failed repeatedly (dead letters: {dead_letter_count:,}). "
            "Run `turnkeep jobs` to list them."
        )
    print("Rebuilt.")
