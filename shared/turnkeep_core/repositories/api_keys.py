"""API keys. Only the hash of a key's secret is stored, so the secret can be shown only at creation."""

import secrets
from dataclasses import dataclass, replace
from datetime import datetime
from hashlib import sha256
from typing import Annotated, Literal

import msgspec

from turnkeep.errors import Misconfigured
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Database, Session, parse_row_count
from turnkeep_core.repositories import tenants
from turnkeep_core.settings import Settings

Role = Literal["app", "admin"]

CONFIGURED_KEY_LABEL = "TURNKEEP_API_KEY"
MIN_CONFIGURED_KEY_LENGTH = 16

REGISTER_API_KEY_SQL = """
INSERT INTO turnkeep.api_keys (id, tenant_id, hash, role, label) VALUES ($1, $2, $3, $4, $5)
ON CONFLICT (hash) DO NOTHING RETURNING id
"""

FIND_CALLERS_SQL = f"""
SELECT hash, role, api_keys.id AS api_key_id, {tenants.TENANT_COLUMNS}
FROM turnkeep.api_keys JOIN turnkeep.tenants ON tenants.id = api_keys.tenant_id
WHERE hash = ANY ($1) AND revoked_at IS NULL AND tenants.name IS NOT NULL AND (label IS DISTINCT FROM $2 OR hash = $3)
"""

_API_KEY_COLUMNS = "api_keys.id, tenants.name AS tenant, role, label, api_keys.created_at, revoked_at"

LIST_API_KEYS_SQL = f"""
SELECT {_API_KEY_COLUMNS} FROM turnkeep.api_keys JOIN turnkeep.tenants ON tenants.id = api_keys.tenant_id
WHERE tenants.id = coalesce($1, tenants.id) ORDER BY tenants.name, api_keys.created_at
"""

REVOKE_API_KEY_SQL = f"""
UPDATE turnkeep.api_keys SET revoked_at = least(revoked_at, now())
FROM turnkeep.tenants WHERE tenants.id = api_keys.tenant_id AND (api_keys.id = $1 OR hash = $2)
RETURNING {_API_KEY_COLUMNS}
"""

REPLAY_REVOCATION_SQL = "UPDATE turnkeep.api_keys SET revoked_at = $2 WHERE id = $1 AND revoked_at IS NULL"


@dataclass(frozen=True)
class Caller:
    tenant: Tenant
    role: Role


class ApiKey(msgspec.Struct, frozen=True):
    """An item of `turnkeep key list --json`."""

    id: str
    tenant: str
    role: Role
    label: str | None
    created_at: datetime
    revoked_at: datetime | None


class KeyRevocation(msgspec.Struct, frozen=True):
    """A line of `turnkeep receipts export`."""

    id: Annotated[str, msgspec.Meta(pattern=r"^[\w-]+$")]
    reason: Literal["revoked"]
    requested_at: Annotated[datetime, msgspec.Meta(tz=True)]


def generate_secret() -> str:
    return "tk_" + secrets.token_urlsafe(32)


def hash_secret(secret: bytes) -> bytes:
    # A secret has 256 bits of entropy, so a slow password hash would add no protection.
    return sha256(secret).digest()


async def register_key(session: Session, tenant: Tenant, secret: str, role: Role, label: str | None) -> str | None:
    """Return the id of the new key, or None if `secret` is already registered."""
    key_id = "key_" + secrets.token_hex(6)
    inserted_id: str | None = await session.fetchval(
        REGISTER_API_KEY_SQL, key_id, tenant.id, hash_secret(secret.encode()), role, label
    )
    return inserted_id


async def find_callers(session: Session, settings: Settings, secret_hashes: list[bytes]) -> list[Caller | None]:
    """Return the caller for each of `secret_hashes`, or None for an invalid key.

    A key that was registered from `TURNKEEP_API_KEY` is valid only while it equals `settings.api_key`, so changing
    the setting disables the previous key.
    """
    configured_hash = hash_secret(settings.api_key.encode()) if settings.api_key else None
    rows = await session.fetch(FIND_CALLERS_SQL, secret_hashes, CONFIGURED_KEY_LABEL, configured_hash)
    callers_by_hash = {
        row["hash"]: Caller(replace(tenants.decode_tenant(row, settings), api_key_id=row["api_key_id"]), row["role"])
        for row in rows
    }
    return [callers_by_hash.get(secret_hash) for secret_hash in secret_hashes]


async def register_configured_key(database: Database, settings: Settings) -> None:
    """Register `settings.api_key` as an admin key of the default tenant, unless it already belongs to a tenant."""
    if settings.api_key is None:
        return
    if len(settings.api_key) < MIN_CONFIGURED_KEY_LENGTH:
        raise Misconfigured(
            f"{CONFIGURED_KEY_LABEL} is too short for an admin key: its length is {len(settings.api_key)}, and the "
            f"minimum is {MIN_CONFIGURED_KEY_LENGTH} characters. Generate one with: openssl rand -hex 24"
        )
    async with database.open_transaction() as session:
        await tenants.create_tenant(session, tenants.DEFAULT_TENANT_NAME, exist_ok=True)
        default_tenant = await tenants.get_tenant_by_name(session, settings, tenants.DEFAULT_TENANT_NAME)
        await register_key(session, default_tenant, settings.api_key, "admin", CONFIGURED_KEY_LABEL)
        if await find_callers(session, settings, [hash_secret(settings.api_key.encode())]) == [None]:
            raise Misconfigured(f"{CONFIGURED_KEY_LABEL} has been revoked. Set a new key.")


async def list_keys(session: Session, tenant: Tenant | None) -> list[ApiKey]:
    """Return the keys of `tenant`, or of all tenants if it is None. Revoked keys are included."""
    return [ApiKey(**row) for row in await session.fetch(LIST_API_KEYS_SQL, tenant and tenant.id)]


async def revoke_key(session: Session, id_or_secret: str) -> ApiKey | None:
    """Return the revoked key, or None if no key matches `id_or_secret`."""
    row = await session.fetchrow(REVOKE_API_KEY_SQL, id_or_secret, hash_secret(id_or_secret.encode()))
    return ApiKey(**row) if row else None


async def replay_revocation(session: Session, revocation: KeyRevocation) -> bool:
    """Return whether the key was valid until now."""
    return parse_row_count(await session.execute(REPLAY_REVOCATION_SQL, revocation.id, revocation.requested_at)) > 0
