"""Tenants and their settings. An erased tenant keeps its row, with a null name."""

import json
import secrets
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec

from turnkeep.errors import Conflict, NotFound
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.domain.tenant_settings import TenantSettings
from turnkeep_core.postgres.database import Database, Row, Session
from turnkeep_core.settings import Settings

DEFAULT_TENANT_NAME = "default"
TENANT_COLUMNS = "tenants.id AS tenant_id, tenants.name AS tenant_name, tenants.salt, tenants.settings"

_INHERITED_SETTING_NAMES = [name for name in TenantSettings.model_fields if name in Settings.model_fields]
_TTL_SETTING_NAMES = ("temporary_ttl_seconds", "standard_ttl_seconds", "fact_extra_seconds")

# NOT EXISTS avoids consuming a sequence value for a duplicate name, and ON CONFLICT handles a concurrent insert.
CREATE_TENANT_SQL = """
INSERT INTO turnkeep.tenants (name, salt)
SELECT $1, $2 WHERE NOT EXISTS (SELECT 1 FROM turnkeep.tenants WHERE name = $1)
ON CONFLICT DO NOTHING RETURNING true
"""

GET_TENANT_BY_NAME_SQL = f"SELECT {TENANT_COLUMNS} FROM turnkeep.tenants WHERE name = $1"

# The id may come from a receipts file, and exceed the range of int.
FIND_TENANT_SQL = f"SELECT {TENANT_COLUMNS} FROM turnkeep.tenants WHERE id = $1::bigint AND name IS NOT NULL"

LIST_TENANTS_SQL = f"SELECT {TENANT_COLUMNS} FROM turnkeep.tenants WHERE name IS NOT NULL ORDER BY id LIMIT $1"

LIST_TENANT_SUMMARIES_SQL = """
SELECT id, name, created_at,
    (SELECT count(*) FROM turnkeep.api_keys WHERE tenant_id = tenants.id AND revoked_at IS NULL) AS key_count
FROM turnkeep.tenants WHERE name IS NOT NULL ORDER BY name
"""
COUNT_USERS_SQL = "SELECT tenant_id, count(*) FROM turnkeep.users WHERE external_id IS NOT NULL GROUP BY tenant_id"

LOCK_CUTOFFS_SQL = """
SELECT turnkeep.get_retention_cutoff(max_age, max_age_cutoff),
    turnkeep.get_fact_expiry_cutoff(fact_extra, fact_expiry_cutoff)
FROM turnkeep.tenants WHERE id = $1 FOR NO KEY UPDATE
"""

# A changed TTL also applies to stored conversations. A worker updates them, starting at ttl_update_cursor.
UPDATE_TENANT_SETTINGS_SQL = """
UPDATE turnkeep.tenants SET
    settings = (settings || $2) - $3::text[], max_age_cutoff = $6, fact_expiry_cutoff = $7,
    ttl_update_cursor = CASE WHEN $4 THEN $5 ELSE ttl_update_cursor END
WHERE id = $1
"""


class TenantSummary(msgspec.Struct, frozen=True):
    """An item of `turnkeep tenant list --json`."""

    tenant: str
    users: int
    keys: int
    created_at: datetime


def decode_tenant(row: Row, settings: Settings) -> Tenant:
    """Build a tenant from a row that has `TENANT_COLUMNS`."""
    inherited_settings = tuple((name, getattr(settings, name)) for name in _INHERITED_SETTING_NAMES)
    tenant_settings = _merge_settings(inherited_settings, row["settings"])
    return Tenant(row["tenant_id"], row["tenant_name"], row["salt"], tenant_settings)


def build_default_settings(settings: Settings) -> TenantSettings:
    """Return the settings of a tenant that overrides nothing."""
    return TenantSettings.model_validate({name: getattr(settings, name) for name in _INHERITED_SETTING_NAMES})


@lru_cache(maxsize=1024)
def _merge_settings(inherited_settings: tuple[tuple[str, Any], ...], overrides_json: str) -> TenantSettings:
    return TenantSettings.model_validate(dict(inherited_settings) | json.loads(overrides_json))


async def create_tenant(session: Session, name: str, *, exist_ok: bool = False) -> None:
    was_created = await session.fetchval(CREATE_TENANT_SQL, name, secrets.token_bytes(32))
    if not was_created and not exist_ok:
        raise Conflict(f"A tenant named {name!r} already exists.", param="name")


async def get_tenant_by_name(session: Session, settings: Settings, name: str) -> Tenant:
    row = await session.fetchrow(GET_TENANT_BY_NAME_SQL, name)
    if row is None:
        raise NotFound(f"No tenant is named {name!r}. Run `turnkeep tenant list` to list the names.", param="tenant")
    return decode_tenant(row, settings)


async def find_tenant(session: Session, settings: Settings, tenant_id: int) -> Tenant | None:
    """Return None if `tenant_id` is unknown or the tenant has been erased."""
    row = await session.fetchrow(FIND_TENANT_SQL, tenant_id)
    return decode_tenant(row, settings) if row else None


async def list_tenants(session: Session, settings: Settings, limit: int) -> list[Tenant]:
    """Return the first `limit` tenants, in order of creation."""
    return [decode_tenant(row, settings) for row in await session.fetch(LIST_TENANTS_SQL, limit)]


async def list_tenant_summaries(session: Session) -> list[TenantSummary]:
    user_counts = {row["tenant_id"]: row["count"] for row in await session.fetch(COUNT_USERS_SQL)}
    return [
        TenantSummary(row["name"], user_counts.get(row["id"], 0), row["key_count"], row["created_at"])
        for row in await session.fetch(LIST_TENANT_SUMMARIES_SQL)
    ]


async def update_tenant_settings(
    database: Database, settings: Settings, tenant: Tenant, changes: dict[str, Any]
) -> Tenant:
    """Apply `changes` and return the updated tenant. Raises pydantic's `ValidationError` for an invalid setting.

    For a setting that is inherited from the deployment, None removes the tenant's override.
    """
    reset_names = [name for name in _INHERITED_SETTING_NAMES if name in changes and changes[name] is None]
    overrides = {name: value for name, value in changes.items() if name not in reset_names}
    tenant_settings = TenantSettings.model_validate(tenant.settings.model_dump() | overrides)
    overrides_json = tenant_settings.model_dump_json(include=set(overrides))
    changes_ttl = any(name in overrides for name in _TTL_SETTING_NAMES)
    async with database.open_transaction() as session:
        [cutoffs] = await session.fetch(LOCK_CUTOFFS_SQL, tenant.id)
        await session.execute(
            UPDATE_TENANT_SETTINGS_SQL,
            tenant.id,
            overrides_json,
            reset_names,
            changes_ttl,
            tenant.user_id_prefix,
            *cutoffs,
        )
        return await get_tenant_by_name(session, settings, tenant.name)
