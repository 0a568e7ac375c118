"""`turnkeep import`: loads history from JSON Lines, or from a CSV of Spring AI's chat-memory table."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from turnkeep.errors import TurnkeepError
from turnkeep_cli.connection import run_with_database
from turnkeep_cli.output import JsonOption, escape_unprintable, print_json
from turnkeep_cli.parsing.dialects import Dialect
from turnkeep_cli.parsing.tables import UTF_8, EncodingOption
from turnkeep_cli.parsing.timestamps import DateOrder, TimestampParser, parse_timezone
from turnkeep_cli.tenant_selection import TenantOption, select_tenant
from turnkeep_core.common.formatting import format_count
from turnkeep_core.domain.tenant_settings import SECONDS_PER_DAY
from turnkeep_core.postgres.database import Database
from turnkeep_core.settings import Settings

if TYPE_CHECKING:
    from turnkeep_cli.importer.pipeline import ImportReport

_EXIT_RECORDS_SKIPPED = 3


def import_history(
    file: Annotated[Path, typer.Argument(help="A JSON Lines file, a Spring AI CSV file, or - for standard input.")],
    tenant: TenantOption = None,
    id_format: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="The format of the CSV's conversation_id, such as user:session."),
    ] = None,
    timezone: Annotated[
        str | None,
        typer.Option(metavar="ZONE", help="The time zone of timestamps without an offset: UTC, Asia/Shanghai, +08:00."),
    ] = None,
    date_order: Annotated[DateOrder | None, typer.Option(help="The field order of dates such as 01/02/2024.")] = None,
    dialect: Annotated[
        Dialect | None, typer.Option(help="Whether a tab-separated table is quoted, or escaped as by mysql --batch.")
    ] = None,
    encoding: EncodingOption = UTF_8,
    verbatim: Annotated[bool, typer.Option("--verbatim", help="Use the CSV's ids unchanged.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Validate and count the records without writing.")] = False,
    skip_models: Annotated[
        bool, typer.Option("--skip-models", help="Generate no summaries or memories from the imported turns.")
    ] = False,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Skip invalid records and import the rest.")] = False,
    restore_erased: Annotated[
        bool, typer.Option("--restore-erased", help="Also import the records that an earlier erasure covers.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Import history. The entire file is validated first, and a repeated import adds only the missing records.

    Exits with 0 on success, 1 on failure, 2 on a usage error, and 3 if --skip-bad skipped records.
    """
    # Imported here, so that `turnkeep --help` does not load the importer and its dependencies.
    from turnkeep_cli.importer.id_format import IdFormat
    from turnkeep_cli.importer.pipeline import ImportPipeline, ImportSource

    async def run_import(database: Database, settings: Settings) -> ImportReport:
        source = ImportSource(
            path=file,
            encoding=encoding,
            dialect=dialect,
            id_format=None if id_format is None else IdFormat(id_format, verbatim=verbatim),
            timestamp_parser=TimestampParser(None if timezone is None else parse_timezone(timezone), date_order),
        )
        target_tenant = await select_tenant(database, settings, tenant)
        with ImportPipeline(database, settings, target_tenant, skips_models=skip_models) as pipeline:
            await pipeline.build_plan(source, _print_record_error, restores_erased=restore_erased)
            if (invalid_count := pipeline.report.bad_records) and not skip_bad:
                raise TurnkeepError(
                    f"Found {format_count(invalid_count, 'invalid record')}, so nothing was imported. "
                    "Correct the file, or pass --skip-bad to import only the valid records.",
                    code="bad_records",
                )
            print(_format_plan(pipeline.report), file=sys.stderr if as_json else sys.stdout, flush=True)
            if not dry_run:
                await pipeline.execute_plan()
            return pipeline.report

    try:
        report = run_with_database(run_import)
    except TurnkeepError as error:
        if as_json:
            print_json({"error": {"message": error.message, "code": error.code}})
        raise
    if as_json:
        print_json(report)
    elif dry_run:
        print("Dry run: nothing was written.")
    else:
        if report.erased_during_import:
            print(f"Records skipped because they were erased during the import: {report.erased_during_import:,}.")
        if report.facts_deleted:
            print(f"Stored memory records deleted because the file has their tombstones: {report.facts_deleted:,}.")
        memories_suffix = f" and {format_count(report.facts_added, 'memory record')}" if report.facts_added else ""
        print(f"Imported {format_count(report.turns_added, 'turn')}{memories_suffix}.")
    if report.bad_records:
        raise typer.Exit(_EXIT_RECORDS_SKIPPED)


def _print_record_error(line_number: int, message: str) -> None:
    print(f"line {line_number}: {escape_unprintable(message)}", file=sys.stderr)


def _format_plan(report: ImportReport) -> str:
    lines = [
        f"To import into tenant {escape_unprintable(report.tenant)}: {format_count(report.new_turns, 'turn')}, "
        f"in {format_count(report.conversations, 'conversation')} of {format_count(report.users, 'user')}."
    ]
    counts_by_label = {
        "Turns skipped as already stored or expired": report.held_turns,
        "Records skipped because an erasure covers them (--restore-erased imports them)": report.erased_records,
        "Erased records that this file restores": report.restored_records,
        "Erased users whose data this file restores": report.erased_users,
        "Invalid records skipped": report.bad_records,
        "Tool rows skipped, because Spring AI stores them without content": report.tool_rows,
        "Rows with an equal sequence_id and timestamp, imported in file order": report.tied_rows,
    }
    lines += [f"{label}: {count:,}." for label, count in counts_by_label.items() if count]
    if report.settings_taken:
        lines.append(f"Settings applied from the file: {', '.join(report.settings_taken)}.")
    if report.settings_kept:
        lines.append(f"Settings that differ in the file but are not applied: {', '.join(report.settings_kept)}.")
    if call_count := report.summary_calls + report.extraction_calls:
        lines.append(
            f"Model calls, if a model is configured: about {call_count:,} ({report.summary_calls:,} for summaries, "
            f"{report.extraction_calls:,} for memories). Pass --skip-models to avoid them."
        )
    else:
        lines.append("Model calls: none.")
    if report.new_turns and report.lifetime_seconds:
        lines.append(
            f"A standard conversation expires {report.lifetime_seconds / SECONDS_PER_DAY:g} days after its last write. "
            "The import counts as a write."
        )
    return "\n".join(lines)
