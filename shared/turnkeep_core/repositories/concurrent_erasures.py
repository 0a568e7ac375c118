"""The erasures that `domain.write_rules` compares with a pending turn."""

from datetime import datetime

import msgspec

from turnkeep.models import Tombstone
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.read_set import ReadSet
from turnkeep_core.domain.spans import get_span_seqs
from turnkeep_core.domain.write_rules import ConcurrentErasure
from turnkeep_core.postgres.database import Row, Session
from turnkeep_core.repositories.deletion.agent_erasure import build_covers_conversation_sql

# `turn_erasures` saves the fingerprints.
LIST_CONCURRENT_ERASURES_SQL = f"""
SELECT CASE scope WHEN 'agent' THEN 'conversation' ELSE scope END AS scope,
    CASE scope WHEN 'agent' THEN $3 ELSE conversation_id END AS conversation_id,
    reason, key_id, first_seq, last_seq, is_truncation, statement_ids || redacted_ids AS statement_ids, tombstones, (
        SELECT body_hash FROM turnkeep.idempotency_keys
        WHERE (user_id, conversation_id, key_hash) = ($1, e.conversation_id, uuid_send(e.id))
    ) AS fingerprints
FROM turnkeep.erasures e WHERE user_id = $1 AND is_receipt AND requested_at > $2
    AND (scope <> 'agent' OR agent_id = ANY ($4::bytea[]) OR {build_covers_conversation_sql("$1", "$3")})
"""


async def list_concurrent_erasures(
    session: Session, conversation: ConversationRef, since: datetime, agent: str | None, read_set: ReadSet | None = None
) -> list[ConcurrentErasure]:
    """Return the user's erasures after `since`. `agent` is the one that the request names.

    An agent's erasure is returned as one of `conversation`, if it covers that conversation, `agent` or the agent of
    `read_set`. Any other is omitted, because an agent's data reaches only its own conversations.
    """
    user = conversation.user
    agent_ids = [
        user.tenant.compute_agent_id(user.id, agent) if agent else None,
        read_set.hash_names(user).agent_id if read_set else None,
    ]
    rows = await session.fetch(LIST_CONCURRENT_ERASURES_SQL, user.id, since, conversation.id, agent_ids)
    return list(map(_decode_erasure, rows))


def _decode_erasure(row: Row) -> ConcurrentErasure:
    fields = dict(row)
    tombstones = msgspec.json.decode(fields.pop("tombstones") or "[]", type=list[Tombstone])
    private_turns = [
        (bytes.fromhex(tombstone["conversation"]), get_span_seqs(range(tombstone["start"], tombstone["end"])))
        for tombstone in tombstones
    ]
    if fields["fingerprints"] is not None:
        fields["fingerprints"] = msgspec.msgpack.decode(fields["fingerprints"], type=frozenset[bytes])
    return ConcurrentErasure(**fields, private_turns=private_turns)
