"""Stores validated records in a private temporary SQLite database, so memory use is independent of the file's size.

A record's `key_hash` is its idempotency key: a salted hash of its content and of the number of identical records before
it. The key does not depend on the record's position, so it is stable when the file is extended, edited or re-saved.
"""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from enum import StrEnum
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import msgspec

from turnkeep.errors import BadRequest
from turnkeep_cli.importer.validation import validate_line
from turnkeep_cli.parsing.tables import ErrorCallback
from turnkeep_core.common import json_codec
from turnkeep_core.domain.export_format import CoreFactLine, StatementLine, TurnLine, UserLine, UserSettingsLine
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.repositories.imports.erasure_fence import EPOCH
from turnkeep_core.repositories.imports.existing_data import MatchKind, RecordKeys, RecordMatch
from turnkeep_core.repositories.imports.records import ImportRecord

MAX_BATCH_RECORDS = 500  # a batch locks its users, so it must be short enough not to delay their live requests
_MAX_BATCH_BYTES = 1024 * 1024
LOOKUP_PAGE_SIZE = 2_000

_encode_canonical = msgspec.json.Encoder(order="sorted").encode
_decode_line = msgspec.json.Decoder(UserLine, float_hook=json_codec.decode_json).decode

_PRAGMAS_SQL = "PRAGMA page_size = 16384; PRAGMA cache_size = 1024; PRAGMA journal_mode = OFF"

_SCHEMA_SQL = """
CREATE TABLE bodies (record_index INTEGER PRIMARY KEY, body);
CREATE TABLE records (
    record_index INTEGER PRIMARY KEY, line_number, user_id, conversation_id, key_hash, byte_count, known_at,
    is_orphan_reply, is_turn, seq, external_id, created_at, unanswered_key_hash, has_user_message, needs_models,
    is_temporary, first_key_hash, match_kind, stored_seq, stored_at, restored_scope
);
CREATE TABLE last_erasures (user_id PRIMARY KEY, requested_at);
"""

_INSERT_BODY_SQL = "INSERT INTO bodies VALUES (?, ?)"
_INSERT_RECORD_SQL = """
INSERT INTO records VALUES (
    ?, ?, ?, ?, ?, ?, nullif(?, ''), ?, ?, nullif(?, 0), nullif(?, ''), nullif(?, ''), nullif(?, ''), ?, ?, ?,
    NULL, NULL, NULL, NULL, NULL
)
"""
_INSERT_LAST_ERASURE_SQL = "INSERT INTO last_erasures VALUES (?, ?)"

# Identical turns without a seq are separate turns, and get distinct keys. Other identical records are duplicates.
_RESOLVE_IDENTICAL_RECORDS_SQL = """
CREATE TABLE repeats AS SELECT * FROM (
    SELECT record_index, is_turn AND seq IS NULL AS is_separate_turn,
        row_number() OVER (PARTITION BY key_hash ORDER BY record_index) AS occurrence
    FROM records WHERE key_hash IN (SELECT key_hash FROM records GROUP BY key_hash HAVING count(*) > 1)
) WHERE occurrence > 1;
UPDATE records SET first_key_hash = key_hash, key_hash = hash_occurrence(key_hash, occurrence)
FROM repeats WHERE repeats.record_index = records.record_index;
DELETE FROM records WHERE record_index IN (SELECT record_index FROM repeats WHERE NOT is_separate_turn);
"""

_LIST_REUSED_IDS_SQL = """
SELECT * FROM (
    SELECT record_index, line_number, external_id,
        min(line_number) OVER (PARTITION BY conversation_id, external_id) AS first_line_number
    FROM records WHERE external_id NOT NULL
) WHERE line_number > first_line_number ORDER BY line_number
"""

_LIST_RECORD_KEYS_SQL = f"""
SELECT {", ".join(RecordKeys._fields)} FROM records WHERE record_index > ?
ORDER BY record_index LIMIT {LOOKUP_PAGE_SIZE}
"""

_LIST_PARTIAL_MATCHES_SQL = (
    "SELECT min(record_index) FROM records WHERE match_kind = 'partial' GROUP BY conversation_id"
)

_LIST_USER_IDS_SQL = "SELECT DISTINCT user_id FROM records"

_LIST_CONVERSATION_SIZES_SQL = """
SELECT count(*), sum(byte_count), sum(has_user_message), max(is_temporary)
FROM records WHERE needs_models GROUP BY conversation_id
"""

_COUNT_RECORDS_SQL = "SELECT count(*) FROM records"
_COUNT_TURNS_SQL = "SELECT count(*) FROM records WHERE is_turn"
_COUNT_TURN_OWNERS_SQL = "SELECT count(DISTINCT conversation_id), count(DISTINCT user_id) FROM records WHERE is_turn"

_SAVE_MATCH_SQL = "UPDATE records SET match_kind = ?2, stored_seq = ?3, stored_at = ?4 WHERE record_index = ?1"
_MATCH_ORPHAN_REPLIES_SQL = """
UPDATE records SET (match_kind, stored_at) = ('duplicate', next_turn.stored_at) FROM records next_turn
WHERE records.is_orphan_reply AND records.match_kind IS NULL
    AND next_turn.record_index = records.record_index + 1 AND next_turn.match_kind = 'duplicate'
"""

_DELETE_RECORD_SQL = "DELETE FROM records WHERE record_index = ?"
_DELETE_DUPLICATES_SQL = "DELETE FROM records WHERE match_kind = 'duplicate'"
# A body omits its empty lists, so this finds the turns with `deleted_spans` or `forget_spans` without decoding any.
_LIST_STORED_TURNS_WITH_SPANS_SQL = """
SELECT record_index FROM records JOIN bodies USING (record_index)
WHERE match_kind = 'duplicate' AND is_turn AND instr(body, CAST('_spans":' AS BLOB))
"""

_GET_BODY_SQL = "SELECT body FROM bodies WHERE record_index = ?"
_UPDATE_BODY_SQL = "UPDATE bodies SET body = ? WHERE record_index = ?"

_CREATE_USER_INDEX_SQL = "CREATE INDEX IF NOT EXISTS records_by_user ON records (user_id, record_index, key_hash)"
_LIST_PARTITION_SQL = """
SELECT key_hash, body, created_at, requested_at, restored_scope, coalesce(stored_at, known_at)
FROM records JOIN bodies USING (record_index) LEFT JOIN last_erasures USING (user_id)
WHERE user_id >= ? AND user_id < ? ORDER BY user_id, record_index
"""


class RecordFilter(StrEnum):
    """SQL conditions on `records`, with which a planning step skips the records that it cannot affect."""

    ALL = "true"
    WITHOUT_CONVERSATION = "conversation_id = x''"
    EXPORTED_CONVERSATIONS = """conversation_id IN (
        SELECT conversation_id FROM records WHERE NOT is_turn AND conversation_id <> x''
    )"""
    PINNED_STATEMENTS = """NOT is_turn AND (
        SELECT instr(body, CAST('"pinned":true' AS BLOB)) FROM bodies WHERE bodies.record_index = records.record_index
    )"""
    USERS_WITH_ERASURES = "user_id IN (SELECT user_id FROM last_erasures)"
    CONVERSATIONS_WITH_NEW_TURNS = """conversation_id IN (
        SELECT conversation_id FROM records WHERE is_turn AND match_kind IS NOT 'duplicate'
    )"""
    CONVERSATIONS_WITH_STORED_TURNS = """conversation_id IN (
        SELECT conversation_id FROM records WHERE is_turn AND match_kind = 'duplicate'
    )"""
    CONVERSATIONS_WITH_AGENTS = """conversation_id IN (
        SELECT conversation_id FROM records JOIN bodies USING (record_index)
        WHERE conversation_id <> x'' AND instr(body, CAST('"agent":' AS BLOB))
    )"""
    TURNS_OF_PARTLY_DATED_USERS = """is_turn AND user_id IN (
        SELECT user_id FROM records WHERE is_turn GROUP BY user_id HAVING count(created_at) BETWEEN 1 AND count(*) - 1
    )"""


class ParsedRecord(NamedTuple):
    line_number: int
    line: UserLine
    identity: object  # the content from which `key_hash` is computed
    unanswered_identity: object = None  # the turn's `identity` without its replies
    is_orphan_reply: bool = False  # the turn's user message is missing, and the next record is the next turn
    exported_at: datetime | None = None
    may_be_redated: bool = False  # the turn can be older than its `created_at`


class StagedRecord(NamedTuple):
    """The columns of `records` that the planning steps read. Times are Unix times."""

    record_index: int
    line_number: int
    user_id: bytes
    conversation_id: bytes  # empty if the record belongs to no conversation
    key_hash: bytes
    first_key_hash: bytes | None  # for a repetition, the `key_hash` of the first identical turn
    known_at: float | None  # the time of the record's export, otherwise its own time if that is reliable
    is_turn: bool
    is_orphan_reply: bool
    is_temporary: bool
    seq: int | None
    external_id: str | None
    created_at: float | None
    unanswered_key_hash: bytes | None
    match_kind: MatchKind | None  # this field and the next two are from the record's `RecordMatch`
    stored_seq: int | None
    stored_at: float | None
    restored_scope: str | None  # the scope of the erasure that `--restore-erased` overrides


class ConversationSize(NamedTuple):
    """Totals over those of a conversation's staged turns that the model jobs have not processed."""

    turn_count: int
    byte_count: int
    exchange_count: int
    is_temporary: bool


class _RecordRow(NamedTuple):
    """A row of `records`. It uses 0 and "" for NULL, because `sqlite3` binds None and bool much more slowly."""

    record_index: int
    line_number: int
    user_id: bytes
    conversation_id: bytes
    key_hash: bytes
    byte_count: int
    known_at: float | Literal[""]
    is_orphan_reply: int = 0
    is_turn: int = 0
    seq: int = 0
    external_id: str = ""
    created_at: float | Literal[""] = ""
    unanswered_key_hash: bytes | Literal[""] = ""
    has_user_message: int = 0
    needs_models: int = 0
    is_temporary: int = 0


def open_temporary_database() -> sqlite3.Connection:
    """Open an on-disk database that SQLite deletes when the connection closes or the process exits."""
    connection = sqlite3.connect("")
    connection.executescript(_PRAGMAS_SQL)
    return connection


class StagingStore:
    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self._connection = open_temporary_database()
        self._connection.executescript(_SCHEMA_SQL)
        self._connection.create_function("hash_occurrence", 2, self.compute_occurrence_hash)
        self._get_cached_refs = lru_cache(4096)(self._build_refs)
        self._disabled_user_ids: set[bytes] = set()  # the users for whom the file disables memory
        self.restore_before: datetime | None = None  # the erasures that were requested earlier are overridden

    def close(self) -> None:
        self._connection.close()

    def update_tenant(self, tenant: Tenant) -> None:
        """Use `tenant`, which is the same tenant with changed settings, in the records that are read from now on."""
        self.tenant = tenant
        self._get_cached_refs.cache_clear()

    def load_records(self, records: Iterable[ParsedRecord], report_error: ErrorCallback) -> None:
        bodies: list[tuple[int, bytes]] = []
        rows: list[_RecordRow] = []
        batch_bytes = 0
        for record_index, record in enumerate(records):
            try:
                validate_line(record.line)
                body = json_codec.encode_json(record.line)
                rows.append(self._build_row(record_index, record, len(body)))
            except BadRequest as error:
                report_error(record.line_number, error.message)
                continue
            if isinstance(record.line, UserSettingsLine) and not record.line.memory_enabled:
                self._disabled_user_ids.add(rows[-1].user_id)
            bodies.append((record_index, body))
            batch_bytes += len(body)
            if batch_bytes > _MAX_BATCH_BYTES:
                self._insert_rows(bodies, rows)
                bodies, rows, batch_bytes = [], [], 0
        self._insert_rows(bodies, rows)
        self._connection.executescript(_RESOLVE_IDENTICAL_RECORDS_SQL)
        for record_index, line_number, external_id, first_line_number in self._connection.execute(_LIST_REUSED_IDS_SQL):
            report_error(
                line_number,
                f"id {external_id!r} is already used on line {first_line_number}, by another turn of the conversation.",
            )
            self.delete_records([record_index])

    def delete_records(self, record_indexes: Iterable[int]) -> None:
        self._connection.executemany(_DELETE_RECORD_SQL, ((index,) for index in record_indexes))

    def delete_duplicates(self) -> None:
        self._connection.execute(_DELETE_DUPLICATES_SQL)

    def update_record(self, record_index: int, **columns: object) -> None:
        assignments = ", ".join(f"{name} = ?" for name in columns)
        self._connection.execute(
            f"UPDATE records SET {assignments} WHERE record_index = ?", (*columns.values(), record_index)
        )

    def save_matches(self, matches: Iterable[RecordMatch]) -> None:
        self._connection.executemany(_SAVE_MATCH_SQL, matches)

    def match_orphan_replies(self) -> None:
        """An orphan reply is a duplicate if its next turn is, because an earlier import stored its complete turn."""
        self._connection.execute(_MATCH_ORPHAN_REPLIES_SQL)

    def save_last_erasure_times(self, times_by_user_id: dict[bytes, datetime]) -> None:
        rows = [(user_id, requested_at.isoformat()) for user_id, requested_at in times_by_user_id.items()]
        self._connection.executemany(_INSERT_LAST_ERASURE_SQL, rows)

    def get_line(self, record_index: int) -> Any:
        """Return the record's `UserLine`, whose type the caller usually knows."""
        return _decode_line(self._connection.execute(_GET_BODY_SQL, (record_index,)).fetchone()[0])

    def update_line(self, record_index: int, line: UserLine) -> None:
        self._connection.execute(_UPDATE_BODY_SQL, (json_codec.encode_json(line), record_index))

    def compute_occurrence_hash(self, first_key_hash: bytes, occurrence: int) -> bytes:
        """Return the key of a turn that follows `occurrence - 1` identical turns."""
        return first_key_hash if occurrence == 1 else self.tenant.compute_hash(b"%b%d" % (first_key_hash, occurrence))

    def count_records(self) -> int:
        return int(self._connection.execute(_COUNT_RECORDS_SQL).fetchone()[0])

    def count_turns(self) -> int:
        return int(self._connection.execute(_COUNT_TURNS_SQL).fetchone()[0])

    def count_conversations_and_users(self) -> tuple[int, int]:
        """Count the conversations and the users that have at least one staged turn."""
        conversation_count, user_count = self._connection.execute(_COUNT_TURN_OWNERS_SQL).fetchone()
        return conversation_count, user_count

    def list_partial_matches(self) -> list[int]:
        """Return the index of each conversation's first turn that continues a stored turn."""
        return [record_index for (record_index,) in self._connection.execute(_LIST_PARTIAL_MATCHES_SQL)]

    def iter_conversation_sizes(self) -> Iterator[ConversationSize]:
        return map(ConversationSize._make, self._connection.execute(_LIST_CONVERSATION_SIZES_SQL))

    def iter_user_id_pages(self) -> Iterator[list[bytes]]:
        cursor = self._connection.execute(_LIST_USER_IDS_SQL)
        while rows := cursor.fetchmany(LOOKUP_PAGE_SIZE):
            yield [user_id for (user_id,) in rows]

    def iter_record_key_pages(self) -> Iterator[list[RecordKeys]]:
        """Each page is a separate query, so the caller can modify records between pages."""
        after_index = -1
        while page := list(map(RecordKeys._make, self._connection.execute(_LIST_RECORD_KEYS_SQL, (after_index,)))):
            yield page
            after_index = page[-1].record_index

    def iter_group_pages(
        self, record_filter: RecordFilter, group_by: Literal["user_id", "conversation_id"] = "conversation_id"
    ) -> Iterator[list[list[StagedRecord]]]:
        """Yield pages of whole groups, each of one user and in file order. The caller may modify yielded records."""
        cursor = self._connection.execute(
            f"SELECT {', '.join(StagedRecord._fields)} FROM records WHERE {record_filter} "
            f"ORDER BY user_id, {group_by}, record_index"
        )
        page: list[list[StagedRecord]] = []
        record_count = 0
        for _, group in groupby(map(StagedRecord._make, cursor), attrgetter("user_id", group_by)):
            page.append(list(group))
            record_count += len(page[-1])
            if record_count >= LOOKUP_PAGE_SIZE:
                yield page
                page, record_count = [], 0
        if page:
            yield page

    def iter_batches(self, partition_index: int, partition_count: int) -> Iterator[list[ImportRecord]]:
        """Yield the records of one partition of the user ids, ordered by user and then by position in the file."""
        self._connection.execute(_CREATE_USER_INDEX_SQL)
        prefix, end_id = self.tenant.user_id_bounds
        boundaries = [*(prefix + bytes([256 * index // partition_count]) for index in range(partition_count)), end_id]
        user_id_range = boundaries[partition_index : partition_index + 2]
        batch: list[ImportRecord] = []
        batch_bytes = 0
        timezone = ZoneInfo(self.tenant.settings.timezone)
        rows = self._connection.execute(_LIST_PARTITION_SQL, user_id_range)
        for key_hash, body, inferred_time, last_erasure_time, restored_scope, known_at in rows:
            line = _decode_line(body)
            if isinstance(line, TurnLine) and line.created_at is None:
                line.created_at = datetime.fromtimestamp(inferred_time or time.time(), timezone)
            user, conversation = self.get_refs(line)
            checked_through = datetime.fromisoformat(last_erasure_time) if last_erasure_time else EPOCH
            batch.append(
                ImportRecord(
                    line,
                    key_hash,
                    user,
                    conversation,
                    checked_through,
                    is_restored=bool(restored_scope),
                    known_at=self.restore_before.timestamp() if self.restore_before else known_at,
                    is_memory_disabled=user.id in self._disabled_user_ids,
                )
            )
            batch_bytes += len(body)
            if len(batch) == MAX_BATCH_RECORDS or batch_bytes > _MAX_BATCH_BYTES:
                yield batch
                batch, batch_bytes = [], 0
        if batch:
            yield batch

    def find_stored_turns_with_spans(self) -> set[int]:
        """Return the indexes of the duplicate turns for which the file has spans."""
        return {record_index for (record_index,) in self._connection.execute(_LIST_STORED_TURNS_WITH_SPANS_SQL)}

    def _insert_rows(self, bodies: list[tuple[int, bytes]], rows: list[_RecordRow]) -> None:
        self._connection.executemany(_INSERT_BODY_SQL, bodies)
        self._connection.executemany(_INSERT_RECORD_SQL, rows)

    def _build_row(self, record_index: int, record: ParsedRecord, byte_count: int) -> _RecordRow:
        line_number, line, identity, unanswered_identity, is_orphan_reply, exported_at, may_be_redated = record
        user, conversation = self.get_refs(line)
        conversation_id = conversation.id if conversation else b""
        key_prefix = b"import" + (conversation or user).id
        key_hash = self._hash_identity(key_prefix, identity)
        if not isinstance(line, TurnLine):
            known_at = exported_at or (line.stated_at if isinstance(line, StatementLine | CoreFactLine) else None)
            return _RecordRow(
                record_index, line_number, user.id, conversation_id, key_hash, byte_count, _encode_time(known_at)
            )
        return _RecordRow(
            record_index,
            line_number,
            user.id,
            conversation_id,
            key_hash,
            byte_count,
            known_at=_encode_time(None if may_be_redated else exported_at or line.created_at),
            is_orphan_reply=int(is_orphan_reply),
            is_turn=1,
            seq=line.seq or 0,
            external_id=line.id or "",
            created_at=_encode_time(line.created_at),
            unanswered_key_hash=self._hash_identity(key_prefix, unanswered_identity) if unanswered_identity else "",
            has_user_message=int("user" in [message["role"] for message in line.messages]),
            needs_models=int(not line.processed),
            is_temporary=int(line.tier == "temporary"),
        )

    def _hash_identity(self, key_prefix: bytes, identity: object) -> bytes:
        return self.tenant.compute_hash(key_prefix + _encode_canonical(identity))

    def get_refs(self, line: UserLine) -> tuple[UserRef, ConversationRef | None]:
        return self._get_cached_refs(
            line.user, None if isinstance(line, UserSettingsLine | CoreFactLine) else line.conversation
        )

    def _build_refs(
        self, user_external_id: str, conversation_external_id: str | None
    ) -> tuple[UserRef, ConversationRef | None]:
        user = UserRef.from_external_id(self.tenant, user_external_id)
        if conversation_external_id is None:
            return user, None
        return user, ConversationRef.from_external_id(user, conversation_external_id)


def _encode_time(timestamp: datetime | None) -> float | Literal[""]:
    return timestamp.timestamp() if timestamp else ""
