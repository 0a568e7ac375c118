"""`turnkeep receipts`: export erasure receipts separately from backups, and replay them after a restore."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from turnkeep.errors import BadRequest
from turnkeep_cli.connection import run_with_database
from turnkeep_core.application.receipt_replay import (
    ReplayOutcome,
    ReplayRecord,
    iter_records,
    parse_record,
    replay_record,
)
from turnkeep_core.postgres.database import Database
from turnkeep_core.settings import Settings

app = typer.Typer(help="Export erasure receipts, and replay them after a restore.", no_args_is_help=True)


@app.command("export")
def export_receipts() -> None:
    """Print all receipts, cleanups and key revocations as JSON Lines, with no message text and no plaintext ids."""

    async def write_receipts(database: Database, _settings: Settings) -> None:
        async for record in iter_records(database):
            sys.stdout.buffer.write(msgspec.json.encode(record) + b"\n")

    run_with_database(write_receipts)


@app.command("replay")
def replay_receipts(
    file: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="The output of `turnkeep receipts export`.")
    ],
) -> None:
    """Repeat the erasures that the receipts record. Data written after an erasure is preserved."""
    receipt_count = sum(1 for _ in _read_receipts(file))  # validates the whole file before any receipt is replayed
    if not receipt_count:
        raise BadRequest(f"{file} contains no receipts.")

    async def replay_file(database: Database, settings: Settings) -> Counter[ReplayOutcome]:
        return Counter([await replay_record(database, settings, record) for record in _read_receipts(file)])

    outcome_counts = run_with_database(replay_file)
    print(
        f"Replayed {outcome_counts['replayed']:,}. {outcome_counts['already_present']:,} were already in the database, "
        f"and {outcome_counts['unknown_tenant']:,} belong to tenants that are not in it."
    )
    if outcome_counts["key_revoked"]:
        print(f"API keys revoked again: {outcome_counts['key_revoked']:,}.")
    if outcome_counts["replayed"]:
        print("The erased data is now hidden from reads, and the workers will delete it.")


def _read_receipts(path: Path) -> Iterator[ReplayRecord]:
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line_number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield parse_record(line)
            except msgspec.DecodeError as error:
                raise BadRequest(f"{path}, line {line_number}: not a receipt in UTF-8 JSON ({error}).") from None
