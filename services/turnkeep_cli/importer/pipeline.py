"""Runs an import in two phases: `build_plan`, which writes nothing to PostgreSQL, and `execute_plan`."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from turnkeep.errors import BadRequest, Conflict, TurnkeepError, Unavailable
from turnkeep_cli.importer import conflicts, deduplication, renumbering, spring_overlap, time_inference
from turnkeep_cli.importer.cost_estimate import estimate_model_calls
from turnkeep_cli.importer.erasure_filter import ErasureFilter
from turnkeep_cli.importer.id_format import IdFormat
from turnkeep_cli.importer.jsonl_reader import JsonLinesReader
from turnkeep_cli.importer.spring_reader import SpringCsvReader
from turnkeep_cli.importer.staging import StagingStore
from turnkeep_cli.importer.tombstone_merge import TombstoneMerge
from turnkeep_cli.importer.writer import ImportWriter
from turnkeep_cli.parsing.dialects import Dialect
from turnkeep_cli.parsing.tables import ErrorCallback, open_text, read_lines
from turnkeep_cli.parsing.timestamps import TimestampParser
from turnkeep_cli.progress import ProgressCallback, track_progress
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.domain.tenant_settings import TenantSettings
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories import clock, tenants
from turnkeep_core.repositories.imports import existing_data
from turnkeep_core.settings import Settings

_LINES_PER_PROGRESS_UPDATE = 1_000


@dataclass(frozen=True)
class ImportSource:
    path: Path
    encoding: str
    timestamp_parser: TimestampParser
    id_format: IdFormat | None  # set for a Spring AI CSV, and None for JSON Lines
    dialect: Dialect | None


@dataclass
class ImportReport:
    """The output of `turnkeep import --json`. The field names are public."""

    tenant: str
    new_turns: int = 0
    conversations: int = 0
    users: int = 0
    held_turns: int = 0  # duplicates of turns that are stored, or have expired
    erased_records: int = 0  # skipped because an erasure covers them
    erased_turns: int = 0  # the turns among `erased_records`
    erased_during_import: int = 0  # those of `erased_records` that the plan counted as new
    restored_records: int = 0  # imported although an erasure covers them
    erased_users: int = 0  # erased users who have restored records
    bad_records: int = 0
    tool_rows: int = 0
    tied_rows: int = 0
    settings_taken: list[str] = field(default_factory=list)  # applied from the file
    settings_kept: list[str] = field(default_factory=list)  # different in the file, but not applied
    summary_calls: int = 0
    extraction_calls: int = 0
    lifetime_seconds: int | None = None  # the tenant's `standard_ttl_seconds` after the import
    turns_added: int = 0
    facts_added: int = 0  # statements of facts and of other memories, and core facts
    facts_deleted: int = 0  # stored statements for which the file has a tombstone


class ImportPipeline:
    def __init__(self, database: Database, settings: Settings, tenant: Tenant, *, skips_models: bool) -> None:
        self._database, self._settings, self._tenant, self._skips_models = database, settings, tenant, skips_models
        self._staging = StagingStore(tenant)
        self._tombstone_merge = TombstoneMerge(database, self._staging)
        self._settings_changes: dict[str, Any] = {}
        self.report = ImportReport(tenant.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        self._staging.close()
        if isinstance(error, sqlite3.OperationalError):
            raise TurnkeepError(
                f"The temporary staging database failed: {error}. "
                "Set TMPDIR to a directory with free space of three times the input size."
            ) from error

    async def build_plan(self, source: ImportSource, print_error: ErrorCallback, *, restores_erased: bool) -> None:
        """Stage the records of `source` and fill in `report`. Call `print_error` for each invalid record."""
        report, database, staging = self.report, self._database, self._staging

        def report_error(line_number: int, message: str) -> None:
            report.bad_records += 1
            print_error(line_number, message)

        staging.restore_before = await clock.get_database_time(database) if restores_erased else None
        file_settings = self._stage_file(source, report_error)
        time_inference.infer_missing_times(staging)
        if await self._has_stored_data():
            if source.id_format:
                await spring_overlap.assign_keys_to_new_turns(database, staging)
            await deduplication.match_stored_records(database, staging)
        await self._filter_erased_records()
        await self._tombstone_merge.compare_records()
        report.erased_records += self._tombstone_merge.skipped_record_count
        await conflicts.remove_agent_conflicts(database, staging, report_error)
        await conflicts.remove_conflicting_conversations(database, staging, report_error)
        await renumbering.update_seq_references(database, staging)
        report.held_turns = deduplication.remove_duplicates(staging)
        await conflicts.remove_excess_core_facts(database, staging, report_error)
        await conflicts.remove_excess_pins(database, staging, report_error)

        report.new_turns = staging.count_turns()
        report.conversations, report.users = staging.count_conversations_and_users()
        tenant_settings = await self._plan_settings_changes(file_settings)
        report.lifetime_seconds = tenant_settings.standard_ttl_seconds
        if not self._skips_models:
            report.summary_calls, report.extraction_calls = estimate_model_calls(
                staging.iter_conversation_sizes(), tenant_settings, self._settings.memory_context_tokens
            )

    async def execute_plan(self) -> None:
        if self._settings_changes:
            self._tenant = await tenants.update_tenant_settings(
                self._database, self._settings, self._tenant, self._settings_changes
            )
            self._staging.update_tenant(self._tenant)
        with track_progress("Records written", self._staging.count_records()) as advance_progress:
            writer = ImportWriter(self._database, self._settings.idle_seconds, self._skips_models, advance_progress)
            try:
                await writer.write_records(self._staging, self._tombstone_merge.new_spans)
            except (Conflict, Unavailable) as error:
                error.message += " Run the same command again to resume the import."
                raise
        report = self.report
        report.turns_added, report.facts_added = writer.added_turn_count, writer.added_memory_count
        report.facts_deleted = writer.deleted_memory_count
        report.held_turns += writer.repeated_turn_count
        report.erased_turns += writer.erased_turn_count
        report.erased_records += writer.erased_record_count
        report.erased_during_import = writer.erased_record_count

    async def _has_stored_data(self) -> bool:
        database, tenant = self._database, self._tenant
        return await existing_data.has_idempotency_keys(database, tenant) or await existing_data.has_users(
            database, tenant
        )

    async def _filter_erased_records(self) -> None:
        erasure_filter = ErasureFilter(self._database, self._staging)
        await erasure_filter.filter_records()
        self.report.erased_turns = erasure_filter.skipped_turn_count
        self.report.erased_records = erasure_filter.skipped_record_count
        self.report.restored_records = erasure_filter.restored_record_count
        self.report.erased_users = len(erasure_filter.restored_user_ids)

    def _stage_file(self, source: ImportSource, report_error: ErrorCallback) -> dict[str, Any]:
        """Return the tenant settings that the file contains."""
        with open_text(source.path, source.encoding) as file, track_progress("Lines validated") as advance_progress:
            lines = _track_lines(source.path, read_lines(file, report_error), advance_progress)
            if source.id_format:
                csv_reader = SpringCsvReader(source.id_format, source.timestamp_parser, report_error, source.dialect)
                self._staging.load_records(csv_reader.read_records(lines), report_error)
                self.report.tool_rows, self.report.tied_rows = csv_reader.tool_row_count, csv_reader.tied_row_count
                return {}
            json_reader = JsonLinesReader(source.timestamp_parser, self._tenant.settings, report_error)
            self._staging.load_records(json_reader.read_records(lines), report_error)
            return json_reader.file_settings

    async def _plan_settings_changes(self, file_settings: dict[str, Any]) -> TenantSettings:
        """Select which of `file_settings` to apply, and return the resulting settings.

        No setting is applied to a tenant that has users, because an export must not shorten the TTLs of existing data.
        """
        current_settings = self._tenant.settings.model_dump()
        differences = {name: value for name, value in file_settings.items() if value != current_settings[name]}
        if not await existing_data.has_users(self._database, self._tenant):
            overridden_names = await existing_data.list_overridden_settings(self._database, self._tenant)
            self._settings_changes = {name: differences[name] for name in differences if name not in overridden_names}
        self.report.settings_taken = list(self._settings_changes)
        self.report.settings_kept = [name for name in differences if name not in self._settings_changes]
        return TenantSettings.model_validate(current_settings | self._settings_changes)


def _track_lines(path: Path, lines: Iterator[str], advance_progress: ProgressCallback) -> Iterator[str]:
    line_count = 0
    for line_count, line in enumerate(lines, 1):
        if not line_count % _LINES_PER_PROGRESS_UPDATE:
            advance_progress(_LINES_PER_PROGRESS_UPDATE)
        yield line
    if not line_count:  # for example, the previous command of a shell pipeline failed
        raise BadRequest(f"{path} is empty.")
