"""Exports a tenant or one user. It reads page by page, because a long-lived snapshot would slow down every write."""

from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

import msgspec

from turnkeep.errors import NotFound
from turnkeep_core.common import json_codec
from turnkeep_core.domain.export_format import (
    ConversationLine,
    ConversationProgress,
    CoreFactLine,
    EndLine,
    FactLine,
    Line,
    MemoryLine,
    SettingsLine,
    StartLine,
    SummaryLine,
    TurnLine,
    UserSettingsLine,
)
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.domain.new_turn import decode_model_call
from turnkeep_core.domain.spans import WHOLE_TURN_OFFSETS, Offsets, convert_to_offsets
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Database, Row
from turnkeep_core.repositories import exports
from turnkeep_core.repositories.multiranges import decode_multirange
from turnkeep_core.repositories.statements import decode_text
from turnkeep_core.repositories.turns import decode_turn

encode_lines = msgspec.json.Encoder().encode_lines


async def iter_export_pages(
    database: Database, tenant: Tenant, user: UserRef | None, *, include_settings: bool
) -> AsyncIterator[Sequence[Line]]:
    """Yield the export of `user`, or of all of `tenant` if `user` is None. No page is empty."""
    start_line = StartLine(version=1, exported_at=await exports.get_export_time(database))
    yield [start_line, SettingsLine(tenant.settings.model_dump())] if include_settings else [start_line]
    async for external_ids in _iter_user_pages(database, tenant, user):
        async for page in _iter_line_pages(database, external_ids):
            if page:
                yield page
    # Deleting the tenant hides its remaining rows, which would make a partial export appear complete.
    if await exports.is_tenant_deleted(database, tenant):
        raise NotFound(f"Tenant {tenant.name!r} was deleted during the export.")
    yield [EndLine()]


async def _iter_user_pages(database: Database, tenant: Tenant, user: UserRef | None) -> AsyncIterator[dict[bytes, str]]:
    if user:
        yield {user.id: user.external_id}
    else:
        async for external_ids in exports.iter_user_pages(database, tenant):
            yield external_ids


async def _iter_line_pages(database: Database, external_ids: dict[bytes, str]) -> AsyncIterator[Sequence[Line]]:
    """Yield all lines of the users in `external_ids`, which maps internal ids to external ids."""
    user_ids = list(external_ids)
    disabled_user_ids = await exports.list_users_without_memory(database, user_ids)
    yield [UserSettingsLine(external_ids[user_id], memory_enabled=False) for user_id in disabled_user_ids]
    async for conversations in exports.iter_conversation_pages(database, user_ids):
        async for turns in exports.iter_turn_pages(database, conversations):
            yield [
                _build_turn_line(external_ids[conversation["user_id"]], conversation, row)
                for conversation, row in turns
            ]
        summaries = await exports.list_summaries(database, conversations)
        yield [_build_summary_line(external_ids[row["user_id"]], row) for row in summaries]
        yield [_build_conversation_line(external_ids[row["user_id"]], row) for row in conversations]
    async for statements in exports.iter_statement_pages(database, user_ids):
        yield [_build_statement_line(external_ids[row["user_id"]], row) for row in statements]
    async for core_facts in exports.iter_core_fact_pages(database, user_ids):
        yield [_build_core_fact_line(external_ids[row["user_id"]], row) for row in core_facts]


def _build_turn_line(user: str, conversation: Row, row: Row) -> TurnLine:
    turn, model_call = decode_turn(row), decode_model_call(row["model_call"])
    deleted_spans = _decode_offsets(conversation["deleted_spans"], turn.seq)
    # The tombstones of the turns that arrive while memory is disabled are stored only when it is enabled again.
    if (disabled_at := conversation["memory_disabled_at"]) and row["arrived_at"] >= disabled_at:
        deleted_spans = [WHOLE_TURN_OFFSETS]
    return TurnLine(
        user=user,
        conversation=conversation["external_id"],
        messages=[message.json for message in turn.messages],
        created_at=turn.created_at,
        seq=turn.seq,
        id=row["external_id"],
        tier="temporary" if conversation["tier"] == "temporary" else None,
        metadata=_decode_metadata(row),
        interrupted=turn.interrupted,
        processed=turn.seq <= conversation["processed_seq"],
        previous_replies=json_codec.decode_json(row["previous_replies"] or b"[]"),
        deleted_spans=deleted_spans,
        forget_spans=_decode_offsets(conversation["forget_spans"], turn.seq),
        agent=conversation["agent"],
        model=model_call.model,
        usage=model_call.usage,
    )


def _build_summary_line(user: str, row: Row) -> SummaryLine:
    return SummaryLine(
        user=user,
        conversation=row["conversation"],
        text=row["text"].decode(),
        through=row["through"],
        sources=_decode_seq_ranges(row["sources"]),
        made_by=row["model"],
    )


def _build_conversation_line(user: str, row: Row) -> ConversationLine:
    return ConversationLine(
        user=user,
        conversation=row["external_id"],
        tier=row["tier"],
        ttl_seconds=row["own_ttl_seconds"] if row["has_own_ttl"] else msgspec.UNSET,
        metadata=_decode_metadata(row),
        progress=ConversationProgress(
            last_seq=row["last_seq"],
            summarised=row["summarized_seq"],
            summary_due=row["summary_due_seq"],
            exchanges=row["exchange_count"],
        ),
        title=decode_text(row["title"]),
        agent=row["agent"],
    )


def _build_statement_line(user: str, row: Row) -> FactLine | MemoryLine:
    quote_spans = _decode_offsets(row["quote_spans"], row["seq"]) if row["seq"] else []
    shared_fields: dict[str, Any] = {
        "user": user,
        "stated_at": row["stated_at"],
        "id": row["public_id"],
        "kind": row["kind"],
        "date": row["event_date"],
        "pinned": row["is_pinned"],
        "agent": row["agent"],
        "duplicate_ids": row["duplicate_ids"],
        "conflict_ids": row["conflict_ids"],
        "conversation": row["conversation"],
        "seq": row["seq"],
        "context_spans": [(span.start, span.stop) for span in decode_multirange(row["context_spans"])],
        "fallback_value": decode_text(row["fallback_value"]),
        "fallback_quote": decode_text(row["fallback_quote"]),
        "fallback_date": row["fallback_date"],
        "made_by": row["model"],
        "quote": decode_text(row["quote"]),
        "quote_spans": [] if quote_spans == [WHOLE_TURN_OFFSETS] else quote_spans,
        "source_expired": row["seq"] is not None and not row["is_source_live"],
    }
    if row["key"] is None:
        return MemoryLine(text=row["value"].decode(), **shared_fields)
    return FactLine(key=row["key"], value=decode_text(row["value"]), retracts=row["retracts"], **shared_fields)


def _build_core_fact_line(user: str, row: Row) -> CoreFactLine:
    return CoreFactLine(
        user=user, key=row["key"], value=row["value"].decode(), stated_at=row["stated_at"], id=row["public_id"]
    )


def _decode_offsets(multirange: Iterable[Any], seq: int) -> Offsets:
    return convert_to_offsets(decode_multirange(multirange), seq)


def _decode_seq_ranges(multirange: Iterable[Any]) -> list[tuple[int, int]]:
    return [(seqs[0], seqs[-1]) for seqs in decode_multirange(multirange)]


def _decode_metadata(row: Row) -> dict[str, Any] | None:
    return json_codec.decode_json(row["metadata"]) if row["metadata"] else None
