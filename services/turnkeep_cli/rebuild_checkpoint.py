"""The file from which a stopped `turnkeep rebuild` resumes. It contains only model names and salted hashes of ids."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from turnkeep_cli.embedded import xdg
from turnkeep_core.repositories.rebuild import ConversationCursor

if TYPE_CHECKING:
    from turnkeep_core.application.rebuild import Rebuild


class _Checkpoint(msgspec.Struct):
    cursor: ConversationCursor
    worker_models: set[str]


class CheckpointFile:
    """Each combination of the tenant, its settings, the user, the jobs and `embeddings` has a separate file."""

    def __init__(self, operation: Rebuild, embeddings: str) -> None:
        tenant, user_id = operation.tenant, operation.user and operation.user.id
        scope = msgspec.json.encode(["rebuild", user_id, operation.jobs, tenant.settings.model_dump_json(), embeddings])
        self._path = xdg.get_directory("XDG_STATE_HOME") / "rebuilds" / f"{tenant.compute_hash(scope).hex()}.json"
        self._is_writable = True

    def load_cursor(self, worker_models: set[str]) -> ConversationCursor | None:
        """Return None if there is no checkpoint, or if one of `worker_models` is new since it was saved."""
        try:
            checkpoint = msgspec.json.decode(self._path.read_bytes(), type=_Checkpoint)
        except OSError, msgspec.DecodeError:
            return None
        return checkpoint.cursor if worker_models <= checkpoint.worker_models else None

    def save_cursor(self, cursor: ConversationCursor, worker_models: set[str]) -> None:
        if not self._is_writable:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            staging_path = self._path.with_suffix(".new")
            staging_path.write_bytes(msgspec.json.encode(_Checkpoint(cursor, worker_models)))
            staging_path.replace(self._path)
        except OSError as error:
            self._is_writable = False
            print(f"This rebuild cannot be resumed: {error}. Set XDG_STATE_HOME.", file=sys.stderr)

    def delete(self) -> None:
        with suppress(OSError):
            self._path.unlink()
