"""Erasures and their receipts.

A request only opens an erasure, which hides its scope from every later read. The workers' cascade then deletes the
rows and completes the receipt.
"""

from collections.abc import AsyncIterator, Collection, Sequence
from datetime import datetime
from itertools import batched
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

import msgspec

from turnkeep.errors import NotFound
from turnkeep.models import ErasureTarget, Receipt
from turnkeep_core.domain.identifiers import ConversationRef, UserRef, validate_identifier
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Database, Row, Session
from turnkeep_core.repositories.turn_attempts import LOCK_USER_SQL
from turnkeep_core.repositories.turn_erasures import (
    open_tool_loop_erasures,
    open_turn_erasure,
    replay_tool_loop_redaction,
    set_external_ids,
)

_REMOVED_COUNT_NAMES = ("conversations", "turns", "summaries", "facts", "memories", "index_entries")
_MAX_USERS_PER_TRANSACTION = 100
_REPLAY_TIMEOUT_SECONDS = 60

ERASE_USERS_SQL = """
SELECT erasure.*
FROM unnest($2::bytea[]) erased_user_id, turnkeep.erase_user($1, erased_user_id, p_requested_by => $3) erasure
"""
ERASE_AGENT_SQL = "SELECT * FROM turnkeep.erase_agent($1, $2, $3, $4, $5)"
ERASE_CONVERSATION_SQL = "SELECT * FROM turnkeep.erase_conversation($1, $2, $3, 'requested', p_requested_by => $4)"
ERASE_MEMORIES_SQL = "SELECT * FROM turnkeep.open_memory_erasure($1, $2, $3, $4, $5)"

LIST_SOURCE_TURNS_SQL = """
SELECT DISTINCT u.external_id AS user, s.conversation, s.seq
FROM turnkeep.live_statements s JOIN turnkeep.users u ON u.id = s.user_id
WHERE s.user_id = $1 AND s.is_source_live
    AND (($2::bytea IS NULL AND $3::uuid[] IS NULL) OR s.key_id = $2 OR s.public_id = ANY ($3))
"""

AWAIT_ERASURES_SQL = "UPDATE turnkeep.erasures SET awaited_ids = $3 WHERE (user_id, id) = ($1, $2)"

ERASE_TENANT_SQL = """
WITH deleted_keys AS (DELETE FROM turnkeep.api_keys WHERE tenant_id = $1),
deleted_cleanups AS (DELETE FROM turnkeep.cleanups WHERE tenant_id = $1),
erased_tenant AS (UPDATE turnkeep.tenants SET name = NULL, settings = '{}' WHERE id = $1)
INSERT INTO turnkeep.erasures (tenant_id, scope, reason, user_id, id, cutoff, requested_at)
VALUES ($1, 'tenant', 'requested', $2, $3, now(), now()) RETURNING *
"""

REPLAY_ERASURE_SQL = """
SELECT turnkeep.replay_erasure(
    $1, $2, $3, $4, $5, $6, $7, $8, $9, coalesce($10::timestamptz, '-infinity'), $11, $12, $13, $14, $15, $16
)
"""

LIST_AGENTS_SQL = """
SELECT agent FROM turnkeep.conversations WHERE user_id = $1 AND agent IS NOT NULL
UNION SELECT agent FROM turnkeep.statements WHERE user_id = $1 AND agent IS NOT NULL
UNION SELECT convert_from(body_hash, 'UTF8') FROM turnkeep.idempotency_keys
WHERE user_id = $1 AND key_hash = turnkeep.get_expired_agent_key()
"""

HAS_ERASURE_SQL = "SELECT EXISTS (SELECT 1 FROM turnkeep.erasures WHERE id = $1)"

GET_RECEIPT_SQL = "SELECT * FROM turnkeep.erasures WHERE id = $1 AND is_receipt AND tenant_id = coalesce($2, tenant_id)"
GET_USER_RECEIPT_SQL = "SELECT * FROM turnkeep.erasures WHERE (user_id, id) = ($1, $2)"

LIST_RECEIPTS_SQL = """
SELECT * FROM turnkeep.erasures
WHERE {owner_column} = $1 AND is_receipt AND (requested_at, id) < (coalesce($2::timestamptz, 'infinity'), $3)
ORDER BY requested_at DESC, id DESC LIMIT $4
"""

LIST_ALL_RECEIPTS_SQL = """
SELECT * FROM turnkeep.erasures
WHERE is_receipt AND (tenant_id, requested_at, id) > ($1, coalesce($2::timestamptz, '-infinity'), $3)
ORDER BY tenant_id, requested_at, id LIMIT 1000
"""

LIST_CLEANUP_ERASURES_SQL = """
SELECT * FROM turnkeep.erasures WHERE reason = 'cleanup' AND (user_id, id) > ($1, $2) ORDER BY user_id, id LIMIT 1000
"""

_AwareDatetime = Annotated[datetime, msgspec.Meta(tz=True)]


class _TimeRange(msgspec.Struct, frozen=True):
    """The parsed timestamps of an `ErasureTarget`, which holds them as strings."""

    since: _AwareDatetime | None
    cutoff: _AwareDatetime


class CleanupRecord(msgspec.Struct, frozen=True):
    """A conversation that a cleanup deleted. It is replayed like a receipt, but fences no write and no import."""

    id: UUID
    scope: Literal["conversation"]
    reason: Literal["cleanup"]
    requested_at: datetime
    target: ErasureTarget


async def erase_users(database: Database, users: Sequence[UserRef]) -> list[Receipt]:
    """Return one receipt for each of `users`, in the same order. All users must belong to one tenant."""
    external_ids = {user.id: user.external_id for user in users}
    user_ids = sorted(external_ids)  # every writer locks users in this order, to avoid deadlocks
    tenant = users[0].tenant
    receipts_by_user_id: dict[bytes, Receipt] = {}
    for batch in batched(user_ids, _MAX_USERS_PER_TRANSACTION, strict=False):
        async with database.open_transaction() as session:
            rows = await session.fetch(ERASE_USERS_SQL, tenant.id, batch, tenant.api_key_id)
            for row in rows:
                await set_external_ids(session, row, external_ids[row["user_id"]])
        receipts_by_user_id |= {row["user_id"]: _decode_receipt(row) for row in rows}
    return [receipts_by_user_id[user.id] for user in users]


async def erase_agent(database: Database, user: UserRef, agent: str) -> Receipt:
    agent_id = user.tenant.compute_agent_id(user.id, validate_identifier(agent, "agent"))
    return await _open_erasure(database, ERASE_AGENT_SQL, user, agent_id, agent)


async def erase_conversation(database: Database, conversation: ConversationRef) -> Receipt:
    return await _open_erasure(
        database, ERASE_CONVERSATION_SQL, conversation.user, conversation.id, conversation=conversation.external_id
    )


async def erase_turns(database: Database, conversation: ConversationRef, first_seq: int) -> Receipt:
    """Erase the turn `first_seq` and all later turns."""
    async with database.open_transaction() as session:
        return _decode_receipt(await open_turn_erasure(session, conversation, first_seq, None, "requested"))


async def erase_turn(database: Database, conversation: ConversationRef, seq: int) -> Receipt:
    """Erase the turn `seq` and its later tool rounds."""
    async with database.open_transaction() as session:
        erasure, *detached_erasures = await open_tool_loop_erasures(session, conversation, seq)
        await _await_erasures(session, erasure, detached_erasures)
    return _decode_receipt(erasure)


async def erase_memories(
    session: Session,
    tenant: Tenant,
    user_id: bytes,
    *,
    key: str | None,
    statement_ids: Collection[UUID] | None,
    erases_sources: bool = False,
    user_external_id: str | None = None,
) -> Receipt:
    """Erase the facts of `key` and the statements `statement_ids`. If both are None, erase every memory.

    With `erases_sources`, each turn that one of them cites is erased too, with a receipt of its own.
    `user_external_id` is needed if the user may have no stored data.
    """
    key_id = None if key is None else tenant.compute_key_id(user_id, key)
    await session.execute(LOCK_USER_SQL, tenant.id, user_id)
    sources = await session.fetch(LIST_SOURCE_TURNS_SQL, user_id, key_id, statement_ids) if erases_sources else []
    erasure = await session.fetchrow(ERASE_MEMORIES_SQL, tenant.id, user_id, key_id, statement_ids, tenant.api_key_id)
    assert erasure
    if user_external_id:
        await set_external_ids(session, erasure, user_external_id)
    source_erasures = []
    for source in sources:
        user = UserRef(tenant, source["user"], user_id)
        conversation = ConversationRef.from_external_id(user, source["conversation"])
        source_erasures += await open_tool_loop_erasures(session, conversation, source["seq"])
    await _await_erasures(session, erasure, source_erasures)
    return _decode_receipt(erasure)


async def erase_tenant(database: Database, tenant: Tenant, receipt_id: UUID | None = None) -> Receipt:
    """Delete the tenant's API keys and release its name immediately. The cascade then erases its users."""
    row = await database.fetchrow(ERASE_TENANT_SQL, tenant.id, tenant.sentinel_user_id, receipt_id or uuid4())
    assert row
    return _decode_receipt(row)


async def replay_erasure(database: Database, tenant: Tenant, receipt: Receipt | CleanupRecord) -> None:
    """Reopen the erasure of `receipt` with its original id."""
    if receipt.scope == "tenant":
        await erase_tenant(database, tenant, receipt.id)
        return
    target = receipt.target
    time_range = msgspec.convert(target, _TimeRange)
    user_id = bytes.fromhex(target["user"])
    agent_id = bytes.fromhex(target["agent"]) if "agent" in target else None
    conversation_id = bytes.fromhex(target["conversation"]) if target["conversation"] else None
    async with database.open_transaction(timeout=_REPLAY_TIMEOUT_SECONDS) as session:
        if conversation_id and (receipt.scope, receipt.reason) == ("turns", "requested"):
            conversation = ConversationRef(UserRef(tenant, "", user_id), "", conversation_id)  # receipts have no names
            await replay_tool_loop_redaction(session, conversation, target["first_seq"], time_range.cutoff)
        await session.execute(
            REPLAY_ERASURE_SQL,
            tenant.id,
            user_id,
            receipt.id,
            receipt.scope,
            receipt.reason,
            conversation_id,
            target["key"] and bytes.fromhex(target["key"]),
            target["first_seq"],
            target["last_seq"],
            time_range.since,
            time_range.cutoff,
            target.get("memories"),
            msgspec.json.encode(target["tombstones"]).decode() if "tombstones" in target else None,
            agent_id,
            await _find_agent(session, tenant, user_id, agent_id) if agent_id else None,
            receipt.requested_by if isinstance(receipt, Receipt) else None,
        )


async def has_erasure(session: Session, erasure_id: UUID) -> bool:
    return bool(await session.fetchval(HAS_ERASURE_SQL, erasure_id))


async def get_receipt(session: Session, tenant: Tenant | None, receipt_id: UUID) -> Receipt:
    """If `tenant` is None, the receipt may belong to any tenant."""
    row = await session.fetchrow(GET_RECEIPT_SQL, receipt_id, tenant and tenant.id)
    if row is None:
        raise NotFound(f"No erasure has the id {receipt_id}.", param="id")
    return _decode_receipt(row)


async def reload_receipt(session: Session, user: UserRef, receipt: Receipt) -> Receipt:
    [row] = await session.fetch(GET_USER_RECEIPT_SQL, user.id, receipt.id)
    return _decode_receipt(row)


async def list_receipts(
    session: Session, tenant: Tenant, user: UserRef | None, before: tuple[datetime, UUID] | None, limit: int
) -> list[Receipt]:
    """Return the receipts of `user`, or of the whole tenant if it is None, newest first."""
    owner_column, owner_id = ("user_id", user.id) if user else ("tenant_id", tenant.id)
    before_time, before_id = before or (None, UUID(int=0))
    query = LIST_RECEIPTS_SQL.format(owner_column=owner_column)
    return [_decode_receipt(row) for row in await session.fetch(query, owner_id, before_time, before_id, limit)]


async def iter_all_receipts(session: Session) -> AsyncIterator[Receipt]:
    """Yield the receipts of all tenants, including erased tenants, ordered by tenant and then by request time."""
    cursor: tuple[int, datetime | None, UUID] = (0, None, UUID(int=0))
    while rows := await session.fetch(LIST_ALL_RECEIPTS_SQL, *cursor):
        for row in rows:
            yield _decode_receipt(row)
        cursor = rows[-1]["tenant_id"], rows[-1]["requested_at"], rows[-1]["id"]


async def iter_cleanup_records(session: Session) -> AsyncIterator[CleanupRecord]:
    cursor = b"", UUID(int=0)
    while rows := await session.fetch(LIST_CLEANUP_ERASURES_SQL, *cursor):
        for row in rows:
            yield CleanupRecord(row["id"], row["scope"], row["reason"], row["requested_at"], _decode_target(row))
        cursor = rows[-1]["user_id"], rows[-1]["id"]


def parse_receipt(document: str, receipt_type: type[Receipt | CleanupRecord] = Receipt) -> Receipt | CleanupRecord:
    """Raises `msgspec.DecodeError` unless `document` is the JSON of a receipt that `replay_erasure` accepts."""
    receipt = msgspec.json.decode(document, type=receipt_type)
    msgspec.convert(receipt.target, _TimeRange)
    return receipt


async def _open_erasure(
    database: Database, query: str, user: UserRef, *arguments: Any, conversation: str | None = None
) -> Receipt:
    async with database.open_transaction() as session:
        row = await session.fetchrow(query, user.tenant.id, user.id, *arguments, user.tenant.api_key_id)
        assert row
        await set_external_ids(session, row, user.external_id, conversation)
    return _decode_receipt(row)


async def _find_agent(session: Session, tenant: Tenant, user_id: bytes, agent_id: bytes) -> str | None:
    agents = (row["agent"] for row in await session.fetch(LIST_AGENTS_SQL, user_id))
    return next((agent for agent in agents if tenant.compute_agent_id(user_id, agent) == agent_id), None)


async def _await_erasures(session: Session, erasure: Row, awaited_erasures: Sequence[Row]) -> None:
    """Keep `erasure` pending until `awaited_erasures` have finished."""
    if awaited_erasures:
        awaited_ids = [row["id"] for row in awaited_erasures]
        await session.execute(AWAIT_ERASURES_SQL, erasure["user_id"], erasure["id"], awaited_ids)


def _decode_receipt(row: Row) -> Receipt:
    return Receipt(
        id=row["id"],
        status="done" if row["finished_at"] else "pending",
        scope=row["scope"],
        reason=row["reason"],
        removed=dict.fromkeys(_REMOVED_COUNT_NAMES, 0) | msgspec.json.decode(row["removed"]),
        remaining=row["remaining"],
        requested_at=row["requested_at"],
        finished_at=row["finished_at"],
        target=_decode_target(row),
        requested_by=row["requested_by"],
    )


def _decode_target(row: Row) -> ErasureTarget:
    since = row["since"] if row["since"].tzinfo else None  # asyncpg decodes -infinity as a naive datetime
    target = ErasureTarget(
        user=row["user_id"].hex(),
        conversation=row["conversation_id"] and row["conversation_id"].hex(),
        key=row["key_id"] and row["key_id"].hex(),
        first_seq=row["first_seq"],
        last_seq=row["last_seq"],
        since=msgspec.to_builtins(since),
        cutoff=msgspec.to_builtins(row["cutoff"]),
    )
    if row["agent_id"]:
        target["agent"] = row["agent_id"].hex()
    if row["tombstones"] is not None:
        target["memories"] = list(map(str, row["statement_ids"]))
        target["tombstones"] = msgspec.json.decode(row["tombstones"])
    return target
