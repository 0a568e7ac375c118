"""The input, the locks and the result of writing one batch of an import."""

from datetime import datetime
from typing import NamedTuple

from turnkeep_core.domain.export_format import UserLine
from turnkeep_core.domain.identifiers import ConversationRef, UserRef

BATCH_TIMEOUT_SECONDS = 60

LOCK_USERS_SQL = "SELECT turnkeep.lock_user($1, user_id) FROM unnest($2::bytea[]) user_id"


class ImportRecord(NamedTuple):
    line: UserLine
    key_hash: bytes  # the idempotency key
    user: UserRef
    conversation: ConversationRef | None  # None for the user's settings, a core fact, or a memory without a source
    checked_through: datetime  # the record was checked against the user's erasures up to this logical clock
    # An erasure up to `checked_through` covers the record, and the operator chose to import the record.
    is_restored: bool
    known_at: float | None  # a Unix time up to which erasures do not apply to the record
    is_memory_disabled: bool  # the file disables memory for `user`

    @property
    def conversation_id(self) -> bytes:
        return self.conversation.id if self.conversation else b""


class BatchCounts(NamedTuple):
    added_count: int  # turns, or memories and facts
    erased_count: int  # records that were skipped, because an erasure was requested after they were checked
    duplicate_count: int = 0  # turns that a concurrent import stored first
