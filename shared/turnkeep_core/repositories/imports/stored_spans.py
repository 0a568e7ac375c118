"""Adds the spans of a later export to stored turns, and deletes the memories that its tombstones stand for."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.postgres.database import Database, Session
from turnkeep_core.postgres.user_rows import build_rows_sql, fetch_with_rows
from turnkeep_core.repositories.erasures import erase_memories
from turnkeep_core.repositories.forget_requests import ADD_FORGET_SPANS_SQL
from turnkeep_core.repositories.imports.records import BATCH_TIMEOUT_SECONDS
from turnkeep_core.repositories.multiranges import decode_multirange, encode_multirange
from turnkeep_core.repositories.statements import ADD_TOMBSTONES_SQL, decode_text, delete_statements, invalidate_profile
from turnkeep_core.repositories.turn_attempts import lock_user

LIST_STORED_SPANS_SQL = f"""
SELECT c.id, c.generation, c.deleted_spans
FROM {build_rows_sql("user_id bytea, id bytea")} r,
LATERAL (SELECT * FROM turnkeep.live_conversations WHERE (user_id, id) = (r.user_id, r.id) LIMIT 1) c
"""

LIST_COVERED_STATEMENTS_SQL = """
SELECT public_id, value FROM turnkeep.live_statements
WHERE (user_id, conversation_id, generation) = ($1, $2, $3) AND quote_spans && $4::text::int8multirange
"""


class StoredSpans(NamedTuple):
    generation: datetime
    deleted_spans: list[range]


class NewSpans(NamedTuple):
    conversation: ConversationRef
    generation: datetime
    deleted_spans: list[range]  # the file's tombstones that the conversation lacks
    forget_spans: list[range]
    values_by_id: Mapping[UUID | None, str | None]  # of the file's statements in the conversation


async def load_stored_spans(session: Session, ids: Sequence[tuple[bytes, bytes]]) -> dict[bytes, StoredSpans]:
    """`ids` are pairs of a user id and a conversation id. Conversations that are not live are omitted."""
    rows = await fetch_with_rows(session, LIST_STORED_SPANS_SQL, rows=ids)
    return {row["id"]: StoredSpans(row["generation"], decode_multirange(row["deleted_spans"])) for row in rows}


async def add_new_spans(database: Database, spans: NewSpans) -> int:
    """Return the number of erased statements.

    A statement that shares a deleted quote stays if the file has it too. If the file has another text for it, the
    stored row is deleted without a receipt, so that the import can insert the file's version.
    """
    user = spans.conversation.user
    conversation_key = user.id, spans.conversation.id, spans.generation
    deleted_spans = encode_multirange(spans.deleted_spans)
    async with database.open_transaction(BATCH_TIMEOUT_SECONDS) as session:
        await lock_user(session, user)
        erased_ids, edited_ids = [], []
        for statement_id, value in await session.fetch(LIST_COVERED_STATEMENTS_SQL, *conversation_key, deleted_spans):
            if statement_id not in spans.values_by_id:
                erased_ids.append(statement_id)
            elif decode_text(value) != spans.values_by_id[statement_id]:
                edited_ids.append(statement_id)
        if erased_ids:
            await erase_memories(session, user.tenant, user.id, key=None, statement_ids=erased_ids)
        await delete_statements(session, user.id, edited_ids)
        await session.execute(ADD_TOMBSTONES_SQL, *conversation_key, deleted_spans)
        await session.execute(ADD_FORGET_SPANS_SQL, *conversation_key, encode_multirange(spans.forget_spans))
        await invalidate_profile(session, user.id, cause="import" if spans.deleted_spans else None)
    return len(erased_ids)
