"""Read-only queries that explain why a user's memory is missing.

A `conversation` parameter restricts a query to that conversation. None selects all conversations of the user.
"""

from collections.abc import Sequence
from uuid import UUID

import msgspec

from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Session
from turnkeep_core.repositories.deletion.agent_erasure import build_covers_conversation_sql

FIND_LATEST_CONVERSATION_SQL = """
SELECT c.external_id, tier, exchange_count, summary_due_seq,
    last_seq - extracted_seq AS unextracted_turn_count,
    extract(epoch FROM now() - written_at)::float8 AS idle_seconds,
    coalesce(due_at > now(), false) AS is_waiting_for_idleness,
    EXISTS (SELECT 1 FROM turnkeep.dead_letters WHERE user_id = $1 AND job = 'extract') AS has_extraction_dead_letter
FROM turnkeep.live_conversations c
LEFT JOIN turnkeep.outbox_events e ON (e.user_id, e.conversation_id) = (c.user_id, c.id)
WHERE c.user_id = $1 AND c.id = coalesce($2, c.id) AND last_seq > 0 ORDER BY written_at DESC LIMIT 1
"""

FIND_LATEST_ERASURE_SQL = f"""
SELECT id, scope, extract(epoch FROM now() - requested_at)::float8 AS age_seconds FROM turnkeep.erasures e
WHERE user_id = $1 AND is_receipt AND reason = 'requested' AND coalesce(conversation_id = $2, true)
    AND (scope <> 'facts' OR $3)
    AND (scope <> 'agent' OR $2 IS NULL OR {build_covers_conversation_sql("$1", "$2")})
ORDER BY requested_at DESC LIMIT 1
"""

GET_STORAGE_STATE_SQL = """
SELECT EXISTS (
        -- A conversation would be live without its expiry time, and has not been swept yet.
        SELECT 1 FROM turnkeep.conversations c JOIN turnkeep.live_users u ON u.id = c.user_id
        WHERE c.user_id = $1 AND c.id = coalesce($2, c.id) AND c.expires_at <= now()
            AND turnkeep.is_conversation_live(
                c.generation, 'infinity', turnkeep.get_erased_at(u.erased_at, u.erased_agents, c.agent), now()
            )
    ) OR EXISTS (
        -- A fact statement has lost its quote, because its conversation expired.
        SELECT 1 FROM turnkeep.live_statements
        WHERE user_id = $1 AND conversation_id = coalesce($2, conversation_id) AND quote IS NULL
    ) OR EXISTS (
        -- A standard conversation has been deleted, and the user has no receipt for a conversation or an agent.
        SELECT 1 FROM turnkeep.users WHERE id = $1 AND $2 IS NULL AND isfinite(active_until) AND NOT EXISTS (
            SELECT 1 FROM turnkeep.erasures WHERE user_id = $1 AND is_receipt AND scope IN ('conversation', 'agent')
        )
    ) AS has_expired_conversation,
    EXISTS (
        SELECT 1 FROM turnkeep.live_conversations
        WHERE user_id = $1 AND id = coalesce($2, id) AND generation <= retention_cutoff AND last_seq > 0
    ) AS exceeds_max_age,
    EXISTS (SELECT 1 FROM turnkeep.live_conversations WHERE user_id = $1) AS has_conversations,
    EXISTS (SELECT 1 FROM turnkeep.live_core_facts WHERE user_id = $1) AS has_core_facts,
    EXISTS (
        SELECT 1 FROM turnkeep.users WHERE tenant_id = $3 AND external_id IS NOT NULL AND id <> $1
    ) AS tenant_has_other_users,
    (
        SELECT external_id FROM turnkeep.users WHERE tenant_id = $3 AND external_id = ANY ($4) AND id <> $1 LIMIT 1
    ) AS similar_external_id
"""

LIST_NEWEST_CONVERSATION_IDS_SQL = """
SELECT external_id FROM turnkeep.live_conversations WHERE user_id = $1 AND isfinite(generation) AND last_seq > 0
ORDER BY generation DESC LIMIT $2
"""

# Samples only the tenant's newest rows, so the cost does not depend on the size of the tenant.
LIST_SHARED_USER_CANDIDATES_SQL = """
WITH recent_conversations AS (
    SELECT user_id FROM turnkeep.conversations WHERE tenant_id = $1 AND oldest_at IS NOT NULL
    ORDER BY oldest_at DESC LIMIT 200
), recent_statements AS (
    SELECT user_id, agent, key, value FROM turnkeep.statements WHERE tenant_id = $1 AND NOT is_pinned
    ORDER BY arrived_at DESC LIMIT 2000
), indicators AS (
    SELECT id AS user_id, 'it is a common placeholder' AS reason, true AS is_identity_evidence
    FROM turnkeep.users WHERE tenant_id = $1 AND external_id = ANY ($3)
    UNION ALL
    -- One person may use a different name with each agent.
    SELECT user_id, format('it has stated %s different names', max(name_count)), true FROM (
        SELECT user_id, count(DISTINCT value) AS name_count FROM recent_statements
        WHERE key = 'name' GROUP BY user_id, agent
    ) name_counts WHERE name_count >= $4 GROUP BY user_id
    UNION ALL
    SELECT user_id,
        format('it owns %s of the newest %s conversations', count(*), (SELECT count(*) FROM recent_conversations)),
        false
    FROM recent_conversations GROUP BY user_id
    HAVING count(*) >= greatest($5::int, 0.9 * (SELECT count(*) FROM recent_conversations))
)
SELECT external_id, array_agg(reason ORDER BY reason) AS reasons,
    bool_or(is_identity_evidence) AS has_identity_evidence
FROM indicators JOIN turnkeep.users ON users.id = indicators.user_id
WHERE external_id IS NOT NULL AND users.id = coalesce($2, users.id)
GROUP BY external_id ORDER BY count(*) DESC, external_id LIMIT 3
"""


class ConversationProgress(msgspec.Struct, frozen=True):
    """A conversation and the state of its jobs. `has_extraction_dead_letter` covers all conversations of the user."""

    external_id: str
    tier: str
    exchange_count: int
    summary_due_seq: int
    unextracted_turn_count: int
    idle_seconds: float
    is_waiting_for_idleness: bool
    has_extraction_dead_letter: bool


class RequestedErasure(msgspec.Struct, frozen=True):
    id: UUID
    scope: str
    age_seconds: float


class StorageState(msgspec.Struct, frozen=True):
    """`similar_external_id` identifies another user whose id differs only in case or surrounding whitespace."""

    has_expired_conversation: bool
    exceeds_max_age: bool
    has_conversations: bool
    has_core_facts: bool
    tenant_has_other_users: bool
    similar_external_id: str | None


class SharedUserCandidate(msgspec.Struct, frozen=True):
    """`has_identity_evidence` is false if the only reason is the user's share of the newest conversations."""

    external_id: str
    reasons: list[str]
    has_identity_evidence: bool


async def find_latest_conversation(
    session: Session, user: UserRef, conversation: ConversationRef | None
) -> ConversationProgress | None:
    """Return the most recently written conversation that has at least one turn."""
    row = await session.fetchrow(FIND_LATEST_CONVERSATION_SQL, user.id, conversation and conversation.id)
    return ConversationProgress(**row) if row else None


async def find_latest_erasure(
    session: Session, user: UserRef, conversation: ConversationRef | None, *, include_facts: bool
) -> RequestedErasure | None:
    row = await session.fetchrow(FIND_LATEST_ERASURE_SQL, user.id, conversation and conversation.id, include_facts)
    return RequestedErasure(**row) if row else None


async def get_storage_state(session: Session, user: UserRef, conversation: ConversationRef | None) -> StorageState:
    id_variants = [transform_id(user.external_id) for transform_id in (str.lower, str.upper, str.title, str.strip)]
    conversation_id = conversation and conversation.id
    row = await session.fetchrow(GET_STORAGE_STATE_SQL, user.id, conversation_id, user.tenant.id, id_variants)
    assert row
    return StorageState(**row)


async def list_newest_conversation_ids(session: Session, user: UserRef, limit: int) -> list[str]:
    """Return the external ids of the user's `limit` newest non-empty conversations."""
    return [row["external_id"] for row in await session.fetch(LIST_NEWEST_CONVERSATION_IDS_SQL, user.id, limit)]


async def list_shared_user_candidates(
    session: Session,
    tenant: Tenant,
    user: UserRef | None,
    *,
    placeholder_ids: Sequence[str],
    min_name_count: int,
    min_conversation_count: int,
) -> list[SharedUserCandidate]:
    """Return up to three users whose id may be shared by several people. If `user` is given, test only that user."""
    rows = await session.fetch(
        LIST_SHARED_USER_CANDIDATES_SQL,
        tenant.id,
        user and user.id,
        placeholder_ids,
        min_name_count,
        min_conversation_count,
    )
    return [SharedUserCandidate(**row) for row in rows]
