"""Adding, editing and deleting a user's memories. Each change reads and writes under the user's lock."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from uuid import UUID

import msgspec

from turnkeep import limits
from turnkeep.errors import BadRequest, NotFound
from turnkeep.models import Memory, MemoryKind, Receipt
from turnkeep_core.application.memory_repeats import find_repeat_spans
from turnkeep_core.derivation.repeats import find_siblings
from turnkeep_core.domain.identifiers import UserRef, validate_identifier
from turnkeep_core.domain.memories import (
    collect_erased_ids,
    find_memory,
    group_by_agent,
    group_statements,
    select_visible,
)
from turnkeep_core.domain.statements import Statement, StatementGroup
from turnkeep_core.postgres.database import Database, Session
from turnkeep_core.repositories import erasures, repeats, statements
from turnkeep_core.repositories.turn_attempts import lock_user

_CHANGE_TIMEOUT_SECONDS = 30  # a deletion reads or updates each of the user's conversations


async def list_memories(database: Database, user: UserRef, agent: str | None, *, history: bool) -> list[Memory]:
    """Return what `agent` sees or, if it is None, the memories of every agent and the shared ones."""
    keys = user.tenant.settings.profile_keys
    if agent is None:
        groups = group_by_agent((await statements.load_statements(database, user.id)).statements, keys)
    else:
        groups = group_statements((await statements.load_visible_statements(database, user.id, agent)).statements, keys)
    return [group.to_memory() for group in groups if history or group.is_current]


async def add_memory(
    database: Database, user: UserRef, text: str, kind: MemoryKind, *, agent: str | None = None
) -> Memory:
    async with database.open_transaction() as session:
        statement_id = await statements.insert_pinned_memory(session, user, text, kind, agent)
        return await _load_changed_memory(session, user, statement_id)


async def update_memory(
    database: Database, user: UserRef, memory_id: UUID, *, text: str | None, pinned: bool | None
) -> Memory:
    """An edit pins the memory, unless `pinned` is False."""
    async with _lock_statements(database, user) as (session, stored_statements):
        group = require_group(user, stored_statements, memory_id)
        if group.statements[0].core:
            raise BadRequest(f"Memory {memory_id} is a core fact. Change it with PUT on its key.", param="id")
        is_pinned = (group.is_pinned or text is not None) if pinned is None else pinned
        if text == group.statements[0].value:
            text = None  # an edit would drop the date, and exclude the source turns from recall
        if text is not None:
            keys = user.tenant.settings.profile_keys
            repeat_spans = await find_repeat_spans(session, user.id, keys, stored_statements, group.statement_ids)
            await repeats.add_repeat_tombstones(session, repeat_spans, receipt_id=None)
        await statements.update_statements(session, user.id, group.statement_ids, is_pinned=is_pinned, text=text)
        if is_pinned:
            return await _load_changed_memory(session, user, memory_id)
        # Without its pin the memory may have expired, so it cannot be loaded again.
        memory = msgspec.structs.replace(group.to_memory(), pinned=False)
        return memory if text is None else msgspec.structs.replace(memory, text=text, date=None)


async def erase_memory(
    database: Database, user: UserRef, memory_id: UUID, *, erases_sources: bool, agent: str | None = None
) -> Receipt:
    """With `agent`, the other agents keep their own duplicates and turns, as after a request to forget."""
    async with _lock_statements(database, user) as (session, all_statements):
        stored_statements = all_statements if agent is None else select_visible(all_statements, agent)
        group = require_group(user, stored_statements, memory_id)
        key = group.key if group.statements[0].core else None
        return await _erase_statements(
            session,
            user,
            stored_statements,
            targets=group.statements,
            key=key,
            erases_sources=erases_sources,
            agent=agent,
        )


async def erase_fact(database: Database, user: UserRef, key: str) -> Receipt:
    validate_identifier(key, "key")
    async with _lock_statements(database, user) as (session, stored_statements):
        return await _erase_statements(session, user, stored_statements, key=key, erases_sources=False)


async def erase_all_memories(database: Database, user: UserRef, *, erases_sources: bool) -> Receipt:
    async with database.open_transaction(_CHANGE_TIMEOUT_SECONDS) as session:
        return await erasures.erase_memories(
            session,
            user.tenant,
            user.id,
            key=None,
            statement_ids=None,
            erases_sources=erases_sources,
            user_external_id=user.external_id,
        )


@asynccontextmanager
async def _lock_statements(database: Database, user: UserRef) -> AsyncIterator[tuple[Session, list[Statement]]]:
    async with database.open_transaction(_CHANGE_TIMEOUT_SECONDS) as session:
        await lock_user(session, user)
        yield session, (await statements.load_statements(session, user.id)).statements


async def _erase_statements(
    session: Session,
    user: UserRef,
    stored_statements: Sequence[Statement],
    *,
    targets: Sequence[Statement] = (),
    key: str | None,
    erases_sources: bool,
    agent: str | None = None,
) -> Receipt:
    """Erase `targets` or, with `key`, all of its facts, and whatever else would keep their text."""
    if key:
        targets = [statement for statement in stored_statements if statement.key == key]
    statement_ids = collect_erased_ids(targets, stored_statements)
    statement_ids |= {sibling.id for sibling in find_siblings(targets, stored_statements)}
    keys = user.tenant.settings.profile_keys
    repeat_spans = await find_repeat_spans(session, user.id, keys, stored_statements, statement_ids, agent=agent)
    receipt = await erasures.erase_memories(
        session,
        user.tenant,
        user.id,
        key=key,
        statement_ids=statement_ids,
        erases_sources=erases_sources,
        user_external_id=user.external_id,
    )
    await repeats.add_repeat_tombstones(session, repeat_spans, receipt.id)
    return await erasures.reload_receipt(session, user, receipt)


async def _load_changed_memory(session: Session, user: UserRef, memory_id: UUID) -> Memory:
    """Raising here rolls the change back."""
    stored_statements = (await statements.load_statements(session, user.id)).statements
    groups = group_by_agent(stored_statements, user.tenant.settings.profile_keys)
    if sum(group.is_pinned and not group.statements[0].core for group in groups) > limits.MAX_PINNED_MEMORIES:
        raise BadRequest(
            f"The user has reached the limit of {limits.MAX_PINNED_MEMORIES:,} pinned memories. Delete or unpin one."
        )
    return next(group for group in groups if memory_id in group.statement_ids).to_memory()


def require_group(user: UserRef, stored_statements: Sequence[Statement], memory_id: UUID) -> StatementGroup:
    group = find_memory(stored_statements, user.tenant.settings.profile_keys, memory_id)
    if group is None:
        raise NotFound(f"The user has no memory with the id {memory_id}.", param="id")
    return group
