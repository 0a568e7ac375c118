"""Determines whether missing data was erased, has expired, or was never written.

An erasure has a permanent receipt. Expiry has none, so it is detectable only from an unswept row, a fact statement
whose conversation has expired, or `users.active_until`. Without any of these, the finding reports both possible causes.
"""

from turnkeep.models import Finding
from turnkeep_core.common.formatting import format_duration
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories.diagnosis import StorageState, find_latest_erasure, get_storage_state

_ERASURE_DESCRIPTIONS_BY_SCOPE = {
    "user": "This user was erased",
    "agent": "An agent's conversations and memories were erased",
    "conversation": "A conversation and the memories extracted from it were erased",
    "turns": "Turns and the memories extracted from them were erased",
    "facts": "A memory was erased",
}

_BYPASS_FIX = (
    "The application may be bypassing the gateway. Set its base_url to the gateway and send X-User-Id and "
    "X-Conversation-Id, or POST each turn. Check that its API key belongs to this tenant."
)


async def explain_missing_data(
    database: Database, user: UserRef, conversation: ConversationRef | None, *, has_turns: bool
) -> list[Finding]:
    """`has_turns` is whether `conversation`, or any conversation of `user` if it is None, has a stored turn."""
    storage = await get_storage_state(database, user, conversation)
    findings = []
    if erasure := await find_latest_erasure(database, user, conversation, include_facts=has_turns):
        description = _ERASURE_DESCRIPTIONS_BY_SCOPE[erasure.scope]
        text = f"{description} on request {format_duration(erasure.age_seconds)} ago (receipt {erasure.id})."
        fix = "If this was unintended, check the application's DELETE requests."
        findings.append(Finding("note", "erased", text, fix))
    if storage.has_expired_conversation:
        subject = "An earlier conversation with this id" if has_turns else "This conversation"
        text = f"{subject if conversation else 'A conversation'} has expired: its TTL elapsed, or a cleanup deleted it."
        fix = "Increase the tier's TTL with PATCH /v1/settings, or set ttl_seconds on the conversation."
        findings.append(Finding("note", "expired", text, fix))
    if storage.exceeds_max_age and (max_age_seconds := user.tenant.settings.max_age_seconds):
        text = f"Turns and facts older than {format_duration(max_age_seconds)} (max_age_seconds) have expired."
        findings.append(Finding("note", "expired", text, "Increase max_age_seconds with PATCH /v1/settings."))
    return findings if findings or has_turns else [_build_nothing_stored_finding(user, conversation, storage)]


def _build_nothing_stored_finding(
    user: UserRef, conversation: ConversationRef | None, storage: StorageState
) -> Finding:
    subject = "this user"
    if conversation and storage.has_conversations:
        subject = "this conversation"
        fix = "The user has other conversations. Check the conversation id, which is case-sensitive."
    elif storage.similar_external_id:
        fix = f"User ids are case-sensitive, and the user {storage.similar_external_id!r} exists."
    elif storage.tenant_has_other_users:
        fix = f"Other users are stored, so check the user id and the X-Memory header. {_BYPASS_FIX}"
    else:
        fix = _BYPASS_FIX
        if not storage.has_core_facts:
            subject = "any user of this tenant"
    tenant_settings = user.tenant.settings
    standard_ttl_seconds = tenant_settings.standard_ttl_seconds
    standard_ttl = format_duration(standard_ttl_seconds) if standard_ttl_seconds else "unlimited"
    text = (
        f"No turn is stored for {subject}, and there is no erasure receipt. Either no turn was written, or the data "
        f"expired, which leaves no record. The TTL is {standard_ttl} for standard conversations and "
        f"{format_duration(tenant_settings.temporary_ttl_seconds)} for temporary ones."
    )
    return Finding("warning", "nothing_stored", text, fix)
