"""Conversation settings, and the listings of users, conversations and turns."""

from datetime import datetime
from typing import Any, Literal

from turnkeep import limits
from turnkeep.errors import NotFound
from turnkeep.models import Conversation, Tier, Turn, User
from turnkeep_core.common.json_codec import decode_json
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.domain.new_turn import decode_model_call, encode_metadata
from turnkeep_core.domain.previews import FRAGMENT_BYTES, USER_MESSAGE_PREFIX, build_preview, parse_preview
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.domain.write_conflicts import check_agent
from turnkeep_core.postgres.database import Row, Session
from turnkeep_core.repositories.paging import build_page_sql
from turnkeep_core.repositories.statements import decode_text, encode_text
from turnkeep_core.repositories.turn_attempts import lock_user
from turnkeep_core.repositories.turns import TURN_COLUMNS, decode_messages, decode_turn

ConversationOrder = Literal["created", "recent"]
# `generation` for the order "created", and (`activated_at`, `generation`) for "recent". The user's logical clock makes
# `generation` unique.
SortKey = datetime | tuple[datetime, datetime]

# The number of leading turns in which a preview's user message is searched.
_MAX_PREVIEW_TURNS = 10

CONFIGURE_CONVERSATION_SQL = """
SELECT turnkeep.configure_conversation($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, false)
"""

UPDATE_LABELS_SQL = "UPDATE turnkeep.conversations SET title = $3, metadata = $4 WHERE (user_id, id) = ($1, $2)"

SET_TTL_SQL = "SELECT turnkeep.set_conversation_ttl($1, $2, $3)"

# `{conversations}` selects live rows, with their retention_cutoff. turn_count is computed from the seqs, unless turns
# that precede that cutoff may still be stored. `position` reads all of `messages`, and `substring` only its start.
# It also matches the end of the previous message, because a message can contain an array that starts with "user".
_DESCRIBE_CONVERSATIONS_SQL = f"""
SELECT id, external_id, tier, has_own_ttl, own_ttl_seconds, metadata, title, agent, last_seq,
    generation, written_at, nullif(expires_at, 'infinity') AS expires_at,
    CASE WHEN oldest_at <= retention_cutoff
        THEN (SELECT count(*) FROM turnkeep.live_turns WHERE (user_id, conversation_id) = ($1, c.id))
        ELSE last_seq - (SELECT coalesce(sum(upper(seqs) - lower(seqs)), 0) FROM unnest(erased_seqs) seqs)
    END AS turn_count,
    preview.seq AS preview_seq, preview.fragment AS preview_fragment
FROM ({{conversations}}) c LEFT JOIN LATERAL (
    SELECT seq, substring(messages FROM user_message_start FOR {FRAGMENT_BYTES}) AS fragment FROM (
        SELECT seq, messages, CASE
            WHEN substring(messages FROM 2 FOR {len(USER_MESSAGE_PREFIX)}) = '{USER_MESSAGE_PREFIX}' THEN 2
            ELSE nullif(position('],{USER_MESSAGE_PREFIX}' IN messages), 0) + 2
        END AS user_message_start
        FROM turnkeep.turns
        WHERE (user_id, conversation_id, generation) = ($1, c.id, c.generation)
            AND seq >= lower(int4multirange(int4range(1, NULL)) - c.erased_seqs)
            AND turnkeep.is_turn_live(seq, arrived_at, c.erased_seqs, c.retention_cutoff)
        ORDER BY seq LIMIT {_MAX_PREVIEW_TURNS}
    ) first_turns WHERE user_message_start > 0 ORDER BY seq LIMIT 1
) preview ON true
"""

GET_CONVERSATION_SQL = _DESCRIBE_CONVERSATIONS_SQL.format(
    conversations="SELECT * FROM turnkeep.live_conversations WHERE (user_id, id) = ($1, $2)"
)

LIST_SORT_KEYS_SQL = "SELECT id, activated_at, generation FROM turnkeep.list_conversations($1, $2, $3, $4, $5, $6, $7)"

DESCRIBE_PAGE_SQL = (
    _DESCRIBE_CONVERSATIONS_SQL.format(
        conversations="""
    SELECT live.*, ordinal FROM unnest($2::bytea[]) WITH ORDINALITY AS page (id, ordinal),
    LATERAL (SELECT * FROM turnkeep.live_conversations WHERE (user_id, id) = ($1, page.id) LIMIT 1) live
    """
    )
    + "ORDER BY ordinal"
)

GET_MESSAGES_SQL = """
SELECT messages FROM turnkeep.live_turns WHERE (user_id, conversation_id, generation, seq) = ($1, $2, $3, $4)
"""

_LIST_TURNS_SQL_BY_ORDER = {
    order: build_page_sql(
        f"""
        SELECT {TURN_COLUMNS}, external_id, metadata, previous_replies, model_call FROM turnkeep.live_turns
        WHERE (user_id, conversation_id) = ($1, $2) AND seq >= $3 AND seq < $4
            AND generation = (SELECT generation FROM turnkeep.conversations WHERE (user_id, id) = ($1, $2))
        """,
        order_by=f"seq {order}",
        row_bytes="length(messages) + coalesce(length(previous_replies), 0)",
        max_rows="$5",
        max_bytes=limits.MAX_BODY_BYTES,
    )
    for order in ("asc", "desc")
}

LIST_USERS_SQL = """
SELECT external_id, memory_disabled_at IS NULL AS memory_enabled FROM turnkeep.users u
WHERE tenant_id = $1 AND external_id > $2 AND strpos(external_id, $4) > 0 AND (
    SELECT true FROM turnkeep.live_conversations WHERE user_id = u.id
    UNION ALL SELECT true FROM turnkeep.live_core_facts WHERE user_id = u.id
    UNION ALL SELECT true FROM turnkeep.live_statements WHERE user_id = u.id
    LIMIT 1
)
ORDER BY external_id LIMIT $3
"""


async def configure_conversation(
    session: Session, conversation: ConversationRef, changes: dict[str, Any]
) -> Conversation:
    """Apply `changes`, whose keys are those of `ConversationOptions`. `session` must be a transaction."""
    user, tenant = conversation.user, conversation.user.tenant
    await session.execute(
        CONFIGURE_CONVERSATION_SQL,
        tenant.id,
        user.id,
        user.external_id,
        conversation.id,
        conversation.external_id,
        changes.get("tier"),
        "ttl_seconds" in changes,
        changes.get("ttl_seconds"),
        "metadata" in changes,
        encode_metadata(changes.get("metadata")),
        tenant.settings.temporary_ttl_seconds,
        tenant.settings.standard_ttl_seconds,
        changes.get("agent"),
        "title" in changes,
        encode_text(changes.get("title")),
    )
    configured_conversation = await get_conversation(session, conversation)
    check_agent(changes.get("agent"), configured_conversation.agent)  # an error rolls the transaction back
    return configured_conversation


async def update_conversation(session: Session, conversation: ConversationRef, changes: dict[str, Any]) -> Conversation:
    """Apply `changes`, whose keys are those of `ConversationChanges`. `session` must be a transaction."""
    user = conversation.user
    await lock_user(session, user)
    stored = await get_conversation(session, conversation)
    title, metadata = changes.get("title", stored.title), _merge_metadata(stored.metadata, changes.get("metadata", {}))
    await session.execute(UPDATE_LABELS_SQL, user.id, conversation.id, encode_text(title), encode_metadata(metadata))
    if "ttl_seconds" in changes:
        await session.execute(SET_TTL_SQL, user.id, conversation.id, changes["ttl_seconds"])
    return await get_conversation(session, conversation)


async def get_conversation(session: Session, conversation: ConversationRef) -> Conversation:
    row = await session.fetchrow(GET_CONVERSATION_SQL, conversation.user.id, conversation.id)
    if row is None:
        raise NotFound("This user has no such conversation. It may have expired.", param="conversation")
    return await _build_conversation(session, conversation.user, row)


async def list_conversations(
    session: Session,
    user: UserRef,
    order: ConversationOrder,
    *,
    tier: Tier | None,
    agent: str | None,
    after: SortKey | None,
    limit: int,
) -> tuple[list[Conversation], SortKey | None]:
    """Return the page that follows `after`, and its last item's sort key if a next page exists."""
    activated_at, generation = after if isinstance(after, tuple) else (None, after)
    keys = await session.fetch(
        LIST_SORT_KEYS_SQL, user.id, order == "recent", tier, agent, activated_at, generation, limit + 1
    )
    rows = await session.fetch(DESCRIBE_PAGE_SQL, user.id, [key["id"] for key in keys[:limit]]) if keys else []
    page = [await _build_conversation(session, user, row) for row in rows]
    if len(keys) <= limit:
        return page, None
    activated_at, generation = keys[limit - 1]["activated_at"], keys[limit - 1]["generation"]
    return page, generation if order == "created" else (activated_at, generation)


async def list_turns(
    session: Session, conversation: ConversationRef, seqs: range, order: Literal["asc", "desc"], limit: int
) -> tuple[list[Turn], bool]:
    """Return a page of the turns in `seqs`, and whether a next page exists.

    The page has fewer than `limit` turns if their messages reach `MAX_BODY_BYTES`.
    """
    rows = await session.fetch(
        _LIST_TURNS_SQL_BY_ORDER[order], conversation.user.id, conversation.id, seqs.start, seqs.stop, limit
    )
    return [_decode_api_turn(row) for row in rows], bool(rows) and rows[-1]["has_next"]


async def list_users(session: Session, tenant: Tenant, query: str, after_external_id: str, limit: int) -> list[User]:
    """Return the users who have a conversation or a fact and whose external id contains `query`, ordered by that id."""
    rows = await session.fetch(LIST_USERS_SQL, tenant.id, after_external_id, limit, query)
    return [User(row["external_id"], row["memory_enabled"]) for row in rows]


async def _build_conversation(session: Session, user: UserRef, row: Row) -> Conversation:
    settings = user.tenant.settings
    tier_ttl_seconds = settings.temporary_ttl_seconds if row["tier"] == "temporary" else settings.standard_ttl_seconds
    return Conversation(
        id=row["external_id"],
        tier=row["tier"],
        ttl_seconds=row["own_ttl_seconds"] if row["has_own_ttl"] else tier_ttl_seconds,
        has_own_ttl=row["has_own_ttl"],
        metadata=_decode_metadata(row),
        created_at=row["generation"],
        written_at=row["written_at"],
        expires_at=row["expires_at"],
        turns=row["turn_count"],
        title=decode_text(row["title"]),
        agent=row["agent"],
        last_seq=row["last_seq"],
        preview=await _load_preview(session, user, row) if row["preview_seq"] else None,
    )


async def _load_preview(session: Session, user: UserRef, row: Row) -> str | None:
    """The whole turn is read only if the fragment has no text, as when the message starts with an attachment."""
    if preview := parse_preview(row["preview_fragment"]):
        return preview
    messages = await session.fetchval(GET_MESSAGES_SQL, user.id, row["id"], row["generation"], row["preview_seq"])
    return build_preview(decode_messages(messages)) if messages else None


def _merge_metadata(stored: dict[str, Any] | None, changes: dict[str, Any] | None) -> dict[str, Any] | None:
    if changes is None:
        return None
    merged = (stored or {}) | changes
    return {key: value for key, value in merged.items() if value is not None or key not in changes} or None


def _decode_api_turn(row: Row) -> Turn:
    """The messages remain encoded as `msgspec.Raw`, so the response contains their stored bytes."""
    turn, model_call = decode_turn(row), decode_model_call(row["model_call"])
    return Turn(
        seq=turn.seq,
        id=row["external_id"],
        messages=[message.json for message in turn.messages],
        created_at=turn.created_at,
        interrupted=turn.interrupted,
        metadata=_decode_metadata(row),
        previous_replies=decode_json(row["previous_replies"] or b"[]"),
        model=model_call.model,
        usage=model_call.usage,
    )


def _decode_metadata(row: Row) -> dict[str, Any]:
    return decode_json(row["metadata"]) if row["metadata"] else {}
