"""Erasing an agent's conversations, one page at a time. `users.erased_agents` hides them until then."""

from turnkeep_core.postgres.database import Session
from turnkeep_core.repositories.deletion.user_locks import lock_users

_MAX_USERS = 10
_PAGE_SIZE = 50

_IS_COVERED = "c.agent = e.agent AND c.generation <= e.cutoff"


def build_remaining_conversations_sql(user_id: str) -> str:
    """Return the remaining conversations `c` of the pending agent erasure `e`. `user_id` is an SQL expression."""
    # `isfinite` selects the index that has `agent`.
    return f"turnkeep.conversations c WHERE c.user_id = {user_id} AND {_IS_COVERED} AND isfinite(c.generation)"


# An erasure is skipped until its previous page has been deleted, which bounds the number of pending erasures.
LIST_AGENT_ERASURES_SQL = f"""
SELECT e.user_id, e.id FROM turnkeep.erasures e
WHERE e.finished_at IS NULL AND e.is_receipt AND e.scope = 'agent'
    AND NOT EXISTS (SELECT 1 FROM turnkeep.erasures WHERE user_id = e.user_id AND parent = e.id AND finished_at IS NULL)
    AND EXISTS (SELECT 1 FROM {build_remaining_conversations_sql("e.user_id")})
ORDER BY e.requested_at LIMIT {_MAX_USERS}
"""

LIST_NEXT_CONVERSATIONS_SQL = f"""
SELECT e.tenant_id, e.user_id, page.id AS conversation_id, e.id
FROM turnkeep.erasures e, LATERAL (SELECT c.id FROM {build_remaining_conversations_sql("$1")} LIMIT {_PAGE_SIZE}) page
WHERE (e.user_id, e.id) = ($1, $2)
"""

ERASE_CONVERSATION_SQL = "SELECT turnkeep.erase_conversation($1, $2, $3, 'requested', $4)"


def build_covers_conversation_sql(user_id: str, conversation_id: str) -> str:
    """Return the condition that the agent erasure `e` covers a conversation, whether or not its row is deleted yet.

    The arguments are SQL expressions. `turnkeep.erase_conversation` inserts the row in `idempotency_keys`.
    """
    return f"""(
        EXISTS (
            SELECT 1 FROM turnkeep.conversations c
            WHERE (c.user_id, c.id) = ({user_id}, {conversation_id}) AND {_IS_COVERED}
        ) OR EXISTS (
            SELECT 1 FROM turnkeep.idempotency_keys k
            WHERE (k.user_id, k.conversation_id, k.key_hash) = ({user_id}, {conversation_id}, uuid_send(e.id))
        )
    )"""


async def erase_next_conversations(session: Session) -> bool:
    """Open a child erasure for the next conversations of some erased agents. Return whether there were any."""
    erasures = await session.fetch(LIST_AGENT_ERASURES_SQL)
    locked_user_ids = await lock_users(session, [user_id for user_id, _ in erasures], wait_for_lock=False)
    for user_id, erasure_id in erasures:
        if user_id in locked_user_ids:
            page = await session.fetch(LIST_NEXT_CONVERSATIONS_SQL, user_id, erasure_id)
            await session.executemany(ERASE_CONVERSATION_SQL, page)
    return bool(locked_user_ids)
