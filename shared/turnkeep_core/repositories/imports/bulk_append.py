"""Appending a batch of imported turns."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from turnkeep.errors import Conflict
from turnkeep_core.domain.new_turn import NewTurn
from turnkeep_core.postgres.database import Database, Session
from turnkeep_core.repositories.exports import list_users_without_memory
from turnkeep_core.repositories.imports.erasure_fence import EPOCH, ErasureProbe, find_covering_erasures
from turnkeep_core.repositories.imports.records import BATCH_TIMEOUT_SECONDS, BatchCounts, ImportRecord
from turnkeep_core.repositories.imports.tombstones import restore_turn_spans
from turnkeep_core.repositories.statements import set_memory_enabled
from turnkeep_core.repositories.tool_calls import save_tool_calls
from turnkeep_core.repositories.turn_attempts import lock_user
from turnkeep_core.repositories.turns import AppendOutcome, append_turns

_CONFLICT_CAUSES = {
    "tier_conflict": "changed to tier 'standard' during the import, so a 'temporary' turn cannot be appended",
    "agent_conflict": "was created with another agent during the import",
    "key_conflict": "has a turn that another request stored under the idempotency key of an imported turn",
}


class ImportedTurn(NamedTuple):
    record: ImportRecord
    turn: NewTurn


async def append_imported_turns(database: Database, turns: list[ImportedTurn], idle_seconds: float) -> BatchCounts:
    """Append `turns`, except duplicates and those erased after their `read_set`. On a `Conflict`, none is stored.

    Each turn commits together with its tombstones, so no job or recall reads it without them.
    """
    # `append_turns` updates a conversation's row once for consecutive turns, so they are grouped. The sort is stable.
    turns = sorted(turns, key=lambda imported: imported.record.conversation_id)
    async with (
        database.open_transaction(BATCH_TIMEOUT_SECONDS) as session,
        _suspend_disabled_periods(session, (imported.record for imported in turns)),
    ):
        append = partial(_append_turns, session, idle_seconds=idle_seconds)
        results = await append(turns, is_reviewed=False)

        # `append_turns` has locked the users, so no further erasure can commit before this transaction does.
        fenced_turns = [imported for imported, result in results if result.outcome == "needs_review"]
        probes = [_build_probe(imported.turn) for imported in fenced_turns]
        covered_indexes = await find_covering_erasures(session, probes)
        if reviewed_turns := [imported for index, imported in enumerate(fenced_turns) if index not in covered_indexes]:
            results += await append(reviewed_turns, is_reviewed=True)
        stored_turns = [(imported, result.seq) for imported, result in results if result.outcome == "stored"]
        await restore_turn_spans(session, [(imported.record, seq) for imported, seq in stored_turns])
        for (_, turn), seq in stored_turns:
            await save_tool_calls(session, turn.conversation, turn.messages, seq)
    counts = Counter(result.outcome for _, result in results)
    return BatchCounts(
        added_count=counts["stored"], erased_count=len(covered_indexes), duplicate_count=counts["repeated"]
    )


@asynccontextmanager
async def _suspend_disabled_periods(session: Session, records: Iterable[ImportRecord]) -> AsyncIterator[None]:
    """Enable memory inside the transaction for the users whose file disabled it.

    The file has tombstones for the turns that were written while memory was disabled. Its other turns must not arrive
    in that period, or enabling memory would give them tombstones too.
    """
    users_by_id = {record.user.id: record.user for record in records if record.is_memory_disabled}
    for _, user in sorted(users_by_id.items()):
        await lock_user(session, user)
    disabled_ids = await list_users_without_memory(session, list(users_by_id)) if users_by_id else []
    disabled_users = [users_by_id[user_id] for user_id in disabled_ids]
    for user in disabled_users:
        await set_memory_enabled(session, user, is_enabled=True)
    yield
    for user in disabled_users:
        await set_memory_enabled(session, user, is_enabled=False)


async def _append_turns(
    session: Session, turns: list[ImportedTurn], *, idle_seconds: float, is_reviewed: bool
) -> list[tuple[ImportedTurn, AppendOutcome]]:
    outcomes = await append_turns(
        session,
        [imported.turn for imported in turns],
        idle_seconds=idle_seconds,
        wait_for_lock=True,
        is_reviewed=is_reviewed,
    )
    results = list(zip(turns, outcomes, strict=True))
    for imported, result in results:
        if cause := _CONFLICT_CAUSES.get(result.outcome):
            conversation = imported.turn.conversation
            raise Conflict(
                f"Conversation {conversation.external_id!r} of user {conversation.user.external_id!r} {cause}.",
                code=result.outcome,
            )
    return results


def _build_probe(turn: NewTurn) -> ErasureProbe:
    probe = ErasureProbe.from_turn(turn.conversation.user.id, turn.conversation.id, turn.seq)
    probe = probe.with_agent(turn.conversation.user.tenant, turn.agent)
    return probe._replace(checked_through=turn.read_set.logical_clock if turn.read_set else EPOCH)
