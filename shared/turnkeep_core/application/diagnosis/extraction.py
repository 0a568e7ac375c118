"""Checks whether extraction can produce memories: it may be disabled, or the model's proposals may be unusable."""

from turnkeep.models import Finding
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories import activity, statements

_MIN_PROPOSALS = 10  # fewer do not show how a model performs


async def check_dropped_proposals(database: Database, tenant: Tenant) -> list[Finding]:
    kept_count, dropped_count = await activity.count_proposals(database, tenant)
    if dropped_count <= kept_count or kept_count + dropped_count < _MIN_PROPOSALS:
        return []
    text = (
        f"In the last day, {dropped_count:,} of the {kept_count + dropped_count:,} memories that the model proposed "
        f"for tenant {tenant.name!r} failed verification and were dropped."
    )
    fix = (
        "Run `turnkeep doctor --model`, and consider a stronger TURNKEEP_MEMORY_MODEL. "
        "The workers' metric turnkeep_proposals_total has the reasons."
    )
    return [Finding("warning", "proposals_dropped", text, fix)]


async def check_memory_enabled(database: Database, user: UserRef) -> list[Finding]:
    if await statements.is_memory_enabled(database, user):
        return []
    text = "Memory is disabled for this user, so nothing is extracted and nothing crosses conversations."
    fix = 'Turn it on in the console, or PATCH the user with {"memory_enabled": true}.'
    return [Finding("note", "memory_disabled", text, fix)]
