"""Replaying erasures and revocations after a restore, because a backup contains what was removed after it was taken."""

from collections.abc import AsyncIterator
from typing import Literal

import msgspec

from turnkeep.models import Receipt
from turnkeep_core.domain.tenant import extract_tenant_id
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories import api_keys, erasures, tenants
from turnkeep_core.repositories.api_keys import KeyRevocation
from turnkeep_core.repositories.erasures import CleanupRecord
from turnkeep_core.settings import Settings

type ReplayRecord = Receipt | CleanupRecord | KeyRevocation
type ReplayOutcome = Literal["replayed", "already_present", "unknown_tenant", "key_revoked", "key_already_invalid"]


class _ReasonField(msgspec.Struct, frozen=True):
    reason: str


async def iter_records(database: Database) -> AsyncIterator[ReplayRecord]:
    async for receipt in erasures.iter_all_receipts(database):
        yield receipt
    async for cleanup_record in erasures.iter_cleanup_records(database):
        yield cleanup_record
    for key in await api_keys.list_keys(database, tenant=None):
        if key.revoked_at:
            yield KeyRevocation(key.id, "revoked", key.revoked_at)


def parse_record(document: str) -> ReplayRecord:
    """Raises `msgspec.DecodeError` unless `document` is the JSON of an item of `iter_records`."""
    reason = msgspec.json.decode(document, type=_ReasonField).reason
    if reason == "revoked":
        return msgspec.json.decode(document, type=KeyRevocation)
    return erasures.parse_receipt(document, CleanupRecord if reason == "cleanup" else Receipt)


async def replay_record(database: Database, settings: Settings, record: ReplayRecord) -> ReplayOutcome:
    if isinstance(record, KeyRevocation):
        return "key_revoked" if await api_keys.replay_revocation(database, record) else "key_already_invalid"
    return await _replay_receipt(database, settings, record)


async def _replay_receipt(database: Database, settings: Settings, receipt: Receipt | CleanupRecord) -> ReplayOutcome:
    if await erasures.has_erasure(database, receipt.id):
        return "already_present"
    user_id = bytes.fromhex(receipt.target["user"])
    tenant = await tenants.find_tenant(database, settings, extract_tenant_id(user_id))
    # After a restore, the tenant id may have been reassigned. The salted sentinel user id distinguishes the tenants.
    if tenant is None or (receipt.scope == "tenant" and tenant.sentinel_user_id != user_id):
        return "unknown_tenant"
    await erasures.replay_erasure(database, tenant, receipt)
    return "replayed"
