"""Finds a Responses API response in a conversation, by the id that its last message carries."""

from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import RESPONSE_ID_FIELD
from turnkeep_core.postgres.database import Session

_MAX_SEARCHED_TURNS = 1_000

# The scan starts at the newest turn, which is almost always the match, so response ids need no index.
FIND_RESPONSE_SEQ_SQL = f"""
SELECT CASE WHEN position($3 IN messages) > 0 THEN seq ELSE seq - 1 END FROM turnkeep.live_turns
WHERE (user_id, conversation_id) = ($1, $2)
    AND generation = (SELECT generation FROM turnkeep.conversations WHERE (user_id, id) = ($1, $2))
    AND seq > (SELECT last_seq - {_MAX_SEARCHED_TURNS} FROM turnkeep.conversations WHERE (user_id, id) = ($1, $2))
    AND (position($3 IN messages) > 0 OR position($3 IN previous_replies) > 0)
ORDER BY seq DESC LIMIT 1
"""


async def find_response_seq(session: Session, conversation: ConversationRef, response_id: str) -> int | None:
    """Return the seq of the last turn that is unchanged since the response, or None if the response is not stored.

    That is the response's own turn, or the one before it if a regeneration has replaced the response.
    """
    encoded_field = encode_json({RESPONSE_ID_FIELD: response_id})[1:-1]
    seq: int | None = await session.fetchval(
        FIND_RESPONSE_SEQ_SQL, conversation.user.id, conversation.id, encoded_field
    )
    return seq
