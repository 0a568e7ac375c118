"""`turnkeep erase`: erases one user or a list of users, and waits for the receipts."""

import sys
import time
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from turnkeep.client import Client, Receipt
from turnkeep.errors import TimedOut, TurnkeepError
from turnkeep_cli.output import JsonOption, escape_unprintable, print_json, print_table
from turnkeep_cli.parsing.tables import UTF_8, EncodingOption
from turnkeep_cli.parsing.user_ids import ColumnOption, VerbatimOption, read_user_ids
from turnkeep_cli.progress import track_progress
from turnkeep_cli.server_selection import create_gateway_client
from turnkeep_core.common.formatting import format_count
from turnkeep_core.domain.identifiers import validate_identifier

MAX_USERS_PER_REQUEST = 500
_MAX_IDS_IN_PROMPT = 5


class ExitCode(IntEnum):
    FAILED = 1
    PENDING = 3


# --user and --users-from are declared as lists, so that a repeated option is rejected instead of overriding the first.
def erase_users(
    user_argument: Annotated[
        str | None, typer.Argument(metavar="[USER]", help="The user's id.", show_default=False)
    ] = None,
    user: Annotated[list[str] | None, typer.Option(metavar="ID", help="Equivalent to USER.")] = None,
    users_from: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A file with one id per line or a table of ids, or - for standard input."),
    ] = None,
    column: ColumnOption = None,
    encoding: EncodingOption = UTF_8,
    verbatim: VerbatimOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the parsed ids without erasing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Skip the confirmation prompt for --users-from.")] = False,
    timeout: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for receipts.")] = 600,
    as_json: JsonOption = False,
) -> None:
    """Erase all data of one user, or of each user in a file, and wait for the receipts.

    Exits with 0 if all receipts are done, 1 on failure, 2 on a usage error, and 3 if some are pending after --timeout.
    """
    explicit_ids = (user or []) if user_argument is None else [user_argument, *(user or [])]
    if (source_count := len(explicit_ids) + len(users_from or ())) != 1:
        raise typer.BadParameter(f"Expected exactly one of USER, --user and --users-from, but got {source_count}.")
    user_ids: list[str] = []
    receipts: dict[str, Receipt] = {}
    try:
        if users_from:
            user_ids = read_user_ids(users_from[0], column, encoding=encoding, verbatim=verbatim)
        else:
            user_ids = [validate_identifier(explicit_ids[0], "user")]
        if dry_run:
            _print_user_ids(user_ids, as_json)
            return
        with create_gateway_client() as client:
            if users_from and not yes and sys.stdin.isatty():
                _confirm_erasure(client, user_ids)
            _request_erasures(client, user_ids, receipts)
            _wait_for_receipts(client, receipts, timeout)
    except TurnkeepError as error:
        _print_results(user_ids, receipts, as_json, error)
        raise typer.Exit(ExitCode.FAILED) from None
    _print_results(user_ids, receipts, as_json)
    if pending_count := sum(receipt.status != "done" for receipt in receipts.values()):
        print(
            f"{format_count(pending_count, 'erasure')} still pending. The data is hidden from reads, and a worker will "
            "delete it. Run `turnkeep doctor` to check that a worker is running.",
            file=sys.stderr,
        )
        raise typer.Exit(ExitCode.PENDING)


def _confirm_erasure(client: Client, user_ids: list[str]) -> None:
    preview = ", ".join(map(escape_unprintable, user_ids[:_MAX_IDS_IN_PROMPT]))
    if len(user_ids) > _MAX_IDS_IN_PROMPT:
        preview += ", …"
    typer.confirm(f"Erase {format_count(len(user_ids), 'user')} ({preview}) at {client.url}?", abort=True, err=True)


def _request_erasures(client: Client, user_ids: list[str], receipts: dict[str, Receipt]) -> None:
    """Add to `receipts` after each request, so that the caller can report partial results after a failure."""
    if len(user_ids) == 1:
        receipts[user_ids[0]] = client.delete_user(user_ids[0])  # unlike `delete_users`, it needs no admin key
        return
    for start_index in range(0, len(user_ids), MAX_USERS_PER_REQUEST):
        batch = user_ids[start_index : start_index + MAX_USERS_PER_REQUEST]
        receipts.update(zip(batch, client.delete_users(batch), strict=True))


def _wait_for_receipts(client: Client, receipts: dict[str, Receipt], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    with track_progress("Receipts", len(receipts)) as advance_progress:
        for user_id, receipt in receipts.items():
            if timeout:  # after the deadline, each remaining receipt is still polled once
                with suppress(TimedOut):
                    receipts[user_id] = client.wait(client.receipt(receipt.id), deadline - time.monotonic())
            advance_progress(1)


def _print_user_ids(user_ids: list[str], as_json: bool) -> None:
    if as_json:
        print_json({"users": user_ids})
    else:
        print("\n".join(map(escape_unprintable, user_ids)))
    print(f"Dry run: parsed {format_count(len(user_ids), 'id')} and erased nothing.", file=sys.stderr)


def _print_results(
    user_ids: list[str], receipts: dict[str, Receipt], as_json: bool, error: TurnkeepError | None = None
) -> None:
    ids_without_data = {
        user_id
        for user_id, receipt in receipts.items()
        if receipt.status == "done" and not any(receipt.removed.values())
    }
    if as_json:
        receipt_objects = [
            {"user": user_id, "held_nothing": user_id in ids_without_data, **msgspec.structs.asdict(receipt)}
            for user_id, receipt in receipts.items()
        ]
        error_object = {"message": error.message, "code": error.code} if error else None
        print_json({"receipts": receipt_objects, "no_receipt": user_ids[len(receipts) :], "error": error_object})
    elif receipts:
        print_table(
            ("user", "receipt", "status", "removed", "requested by"),
            (
                (user_id, receipt.id, receipt.status, _format_counts(receipt), receipt.requested_by)
                for user_id, receipt in receipts.items()
            ),
        )
    if ids_without_data:
        print(
            f"Ids that had no data: {len(ids_without_data):,}. Ids are matched exactly, within the API key's tenant.",
            file=sys.stderr,
        )
    if error:
        print(f"turnkeep: {escape_unprintable(error.message)}", file=sys.stderr)
        if receipts and len(receipts) < len(user_ids):
            print(f"Users without a receipt: {len(user_ids) - len(receipts):,}.", file=sys.stderr)


def _format_counts(receipt: Receipt) -> str | None:
    counts = ", ".join(f"{kind.replace('_', ' ')} {count:,}" for kind, count in receipt.removed.items() if count)
    return counts or ("no data" if receipt.status == "done" else None)
