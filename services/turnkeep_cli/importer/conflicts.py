"""Reports and removes the staged records that conflict with each other or with the tenant's stored data."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from uuid import UUID, uuid4

from turnkeep import limits
from turnkeep_cli.importer.staging import RecordFilter, StagedRecord, StagingStore
from turnkeep_cli.parsing.tables import ErrorCallback
from turnkeep_core.domain.export_format import ConversationLine, CoreFactLine, FactLine, MemoryLine, TurnLine
from turnkeep_core.domain.memories import group_statements
from turnkeep_core.domain.statements import Statement
from turnkeep_core.domain.tenant_settings import ProfileKey
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories.imports import existing_data
from turnkeep_core.repositories.imports.existing_data import StoredConversation
from turnkeep_core.repositories.statements import load_statements

_RESOLUTION_HINT = (
    "Rename the conversation in the file, delete it from the tenant and pass --restore-erased, or pass --skip-bad to "
    "skip all of its records."
)


async def remove_conflicting_conversations(
    database: Database, staging: StagingStore, report_error: ErrorCallback
) -> None:
    """Each conversation is reported once. Its duplicates stay staged, so that they are counted."""
    for conversations in staging.iter_group_pages(RecordFilter.CONVERSATIONS_WITH_NEW_TURNS):
        ids = [(records[0].user_id, records[0].conversation_id) for records in conversations]
        stored_conversations = await existing_data.get_conversations(database, ids)
        for records in conversations:
            turns = [record for record in records if record.is_turn]
            if conflict := next(_iter_conflicts(turns, stored_conversations.get(turns[0].conversation_id)), None):
                turn, cause = conflict
                line = staging.get_line(turn.record_index)
                report_error(turn.line_number, f"Conversation {line.conversation!r} of user {line.user!r} {cause}")
                staging.delete_records(record.record_index for record in records if record.match_kind != "duplicate")


async def remove_agent_conflicts(database: Database, staging: StagingStore, report_error: ErrorCallback) -> None:
    """Remove each conversation for which a line names another agent than the one that it has or is created with."""
    for conversations in staging.iter_group_pages(RecordFilter.CONVERSATIONS_WITH_AGENTS):
        ids = [(records[0].user_id, records[0].conversation_id) for records in conversations]
        stored_conversations = await existing_data.get_conversations(database, ids)
        for records in conversations:
            new_records = [record for record in records if record.match_kind != "duplicate"]
            stored_conversation = stored_conversations.get(records[0].conversation_id)
            if conflict := _find_agent_conflict(staging, new_records, stored_conversation):
                report_error(*conflict)
                staging.delete_records(record.record_index for record in new_records)


async def remove_excess_core_facts(database: Database, staging: StagingStore, report_error: ErrorCallback) -> None:
    for users in staging.iter_group_pages(RecordFilter.WITHOUT_CONVERSATION):
        stored_keys = await existing_data.list_core_fact_keys(database, [records[0].user_id for records in users])
        for records in users:
            keys = stored_keys.get(records[0].user_id, set())
            for record in records:
                line = staging.get_line(record.record_index)
                if not isinstance(line, CoreFactLine):
                    continue
                if line.key in keys or len(keys) < limits.MAX_CORE_FACTS:
                    keys.add(line.key)
                    continue
                report_error(
                    record.line_number,
                    f"Core fact {line.key!r} would exceed the limit of {limits.MAX_CORE_FACTS} core facts for user "
                    f"{line.user!r}, including those that are already stored.",
                )
                staging.delete_records([record.record_index])


async def remove_excess_pins(database: Database, staging: StagingStore, report_error: ErrorCallback) -> None:
    for users in staging.iter_group_pages(RecordFilter.PINNED_STATEMENTS, group_by="user_id"):
        stored_counts = await existing_data.count_pinned_statements(database, [records[0].user_id for records in users])
        for records in users:
            if stored_counts.get(records[0].user_id, 0) + len(records) <= limits.MAX_PINNED_MEMORIES:
                continue
            snapshot = await load_statements(database, records[0].user_id)
            lines = {record: staging.get_line(record.record_index) for record in records}
            for record in _find_excess_pins(lines, snapshot.statements, staging.tenant.settings.profile_keys):
                report_error(
                    record.line_number,
                    f"The memory would exceed the limit of {limits.MAX_PINNED_MEMORIES:,} pinned memories for user "
                    f"{lines[record].user!r}, including those that are already stored.",
                )
                staging.delete_records([record.record_index])


def _find_agent_conflict(
    staging: StagingStore, records: list[StagedRecord], stored_conversation: StoredConversation | None
) -> tuple[int, str] | None:
    """Return the number of the first conflicting line, and the error message."""
    creator: StoredConversation | TurnLine | ConversationLine | None = stored_conversation
    for record in sorted(records, key=lambda record: not record.is_turn):  # turns are written first
        if isinstance(line := staging.get_line(record.record_index), TurnLine | ConversationLine):
            creator = creator or line
            if line.agent not in (None, creator.agent):
                agent_text = f"agent {creator.agent!r}" if creator.agent else "no agent"
                return record.line_number, (
                    f"Conversation {line.conversation!r} of user {line.user!r} has {agent_text}, set by its first "
                    f"turn or by the tenant's data, so it cannot have agent {line.agent!r}."
                )
    return None


def _find_excess_pins(
    lines: Mapping[StagedRecord, FactLine | MemoryLine], stored: list[Statement], keys: Mapping[str, ProfileKey]
) -> list[StagedRecord]:
    """The limit counts memories, and several of `lines` can be statements of one memory."""
    stored = [statement for statement in stored if not statement.core]
    stored_ids = {statement.id for statement in stored}
    records_by_id: defaultdict[UUID, list[StagedRecord]] = defaultdict(list)
    new_statements = []
    for record, line in lines.items():
        statement = _build_statement(line)
        if line.pinned and statement.id not in stored_ids:
            records_by_id[statement.id].append(record)
            new_statements.append(statement)
    stored_pinned_ids = {statement.id for statement in stored if statement.is_pinned}
    groups = [group for group in group_statements(stored + new_statements, keys) if group.is_pinned]
    new_groups = [group for group in groups if stored_pinned_ids.isdisjoint(group.statement_ids)]
    available_count = max(limits.MAX_PINNED_MEMORIES - (len(groups) - len(new_groups)), 0)
    return [
        record
        for group in new_groups[available_count:]
        for statement_id in group.statement_ids
        for record in records_by_id[statement_id]
    ]


def _build_statement(line: FactLine | MemoryLine) -> Statement:
    """Set only the fields that group statements into memories."""
    key, value = (line.key, line.value) if isinstance(line, FactLine) else (None, line.text)
    return Statement(
        key=key,
        value=value,
        retracts=isinstance(line, FactLine) and line.retracts,
        core=False,
        stated_at=line.stated_at,
        id=line.id or uuid4(),
        event_date=line.date,
        is_pinned=True,
        duplicate_ids=tuple(line.duplicate_ids),
    )


def _iter_conflicts(
    turns: list[StagedRecord], stored_conversation: StoredConversation | None
) -> Iterator[tuple[StagedRecord, str]]:
    """Yield each of one conversation's `turns` that cannot be appended, with the cause."""
    first_new_turn = next(turn for turn in turns if turn.match_kind != "duplicate")
    tier, last_seq, last_time, *_ = stored_conversation or (
        "temporary" if first_new_turn.is_temporary else "standard",
        None,
        None,
    )
    for turn in turns:
        if turn.match_kind == "conflict":
            yield turn, f"already exists in the tenant, with a different turn at this seq or id. {_RESOLUTION_HINT}"
        elif turn.match_kind:
            if turn.stored_seq == last_seq:
                last_time = None  # the file continues the conversation, so its order applies regardless of timestamps
        elif turn.is_temporary and tier == "standard":
            yield turn, "has tier 'standard', set by its first turn, so a 'temporary' turn cannot be appended."
        elif last_time and turn.created_at and turn.created_at < last_time and turn.restored_scope != "turns":
            yield (
                turn,
                f"already has a turn from {_format_time(last_time)}, and this older turn from "
                f"{_format_time(turn.created_at)} would be appended after it. {_RESOLUTION_HINT}",
            )


def _format_time(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%dT%H:%M:%SZ}"
