"""Builds the context for a conversation's next model call."""

from datetime import timedelta

import msgspec

from turnkeep import limits
from turnkeep.errors import BadRequest
from turnkeep.models import Context
from turnkeep_core.application.chat.erasure_fence import check_recorded_attempt
from turnkeep_core.application.container import Services
from turnkeep_core.application.memory_reader import MemoryScope, MemorySnapshot
from turnkeep_core.application.recall import add_recall
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import INSTRUCTION_ROLES, ChatMessage, remove_items, validate_messages
from turnkeep_core.domain.prompt.budget import (
    PromptContext,
    build_system_message,
    select_context,
)
from turnkeep_core.domain.prompt.normalization import NormalizationOptions
from turnkeep_core.domain.prompt.recall import insert_recall_block
from turnkeep_core.domain.read_set import encode_read_token
from turnkeep_core.repositories import turn_attempts
from turnkeep_core.repositories.concurrent_erasures import list_concurrent_erasures


async def build_context(
    services: Services,
    conversation: ConversationRef,
    *,
    agent: str | None,
    raw_input: object,
    system_text: str | None,
    max_tokens: int | None,
    recall: bool | None,
    scope: MemoryScope,
    options: NormalizationOptions,
    turn_external_id: str | None,
    input_age_seconds: float | None,
) -> Context:
    """Combine `system_text`, memory and `raw_input`. `max_tokens` and `recall` default to the tenant's settings.

    If a turn has `turn_external_id`, memory is read without it and the later turns. Otherwise, this raises
    `ErasedSinceReadError` if an erasure of the last `input_age_seconds` may cover `raw_input`.
    """
    tenant_settings = conversation.user.tenant.settings
    input_messages = _parse_input(raw_input)
    if not options.keeps_items:
        input_messages = list(map(remove_items, input_messages))
    target_seq = None
    if turn_external_id is not None:
        target_seq = await turn_attempts.find_seq_by_external_id(services.database, conversation, turn_external_id)

    def select_memory(snapshot: MemorySnapshot) -> tuple[MemorySnapshot, PromptContext]:
        return snapshot, select_context(
            snapshot.recent_turns,
            snapshot.user_memory,
            budget=tenant_settings.context_tokens if max_tokens is None else max_tokens,
            overlap=tenant_settings.window_overlap,
            recall_tokens=tenant_settings.get_recall_tokens(recall),
            input_messages=input_messages,
            options=options,
        )

    snapshot, context = await services.memory.read_snapshot(
        conversation, select_memory, agent=agent, scope=scope, before_seq=target_seq
    )
    if input_age_seconds is not None and target_seq is None:
        received_at = snapshot.versions.read_at - timedelta(seconds=input_age_seconds)
        erasures = await list_concurrent_erasures(services.database, conversation, received_at, agent)
        check_recorded_attempt(
            erasures, conversation, input_messages, target_seq=None, may_carry_any_turn=False, has_turn_id=False
        )
    if tenant_settings.is_recall_on(recall):
        await add_recall(context, services.search, conversation, snapshot, input_messages, scope, before_seq=target_seq)

    read_set = snapshot.build_read_set(conversation, context).hash_names(conversation.user)
    return Context(
        messages=[
            *build_system_message({"role": "system", "content": system_text} if system_text else None, context),
            *[message.json for message in context.window],
            *insert_recall_block(input_messages, context),
        ],
        tokens=context.tokens,
        token_counts=context.token_counts,
        summary=context.summary,
        facts=context.facts,
        memories=context.memories + context.recalled_memories,
        recalled=context.recalled,
        recalled_summaries=context.recalled_summaries,
        omitted_turns=context.omitted_turns,
        recall_omitted=context.is_recall_omitted,
        read_token=encode_read_token(msgspec.structs.replace(read_set, target_seq=target_seq)),
    )


def _parse_input(raw_input: object) -> list[ChatMessage]:
    if raw_input is None or isinstance(raw_input, str):
        return [{"role": "user", "content": raw_input}] if raw_input else []
    if not isinstance(raw_input, list):
        raise BadRequest("input must be a string, a list of messages or null.", param="input")
    if len(raw_input) > limits.MAX_MESSAGES_PER_TURN:
        raise BadRequest(
            f"input has {len(raw_input):,} messages (limit {limits.MAX_MESSAGES_PER_TURN:,}).", param="input"
        )
    validate_messages(raw_input, "input")
    for index, message in enumerate(raw_input):
        if message["role"] in INSTRUCTION_ROLES:
            raise BadRequest(
                f"input[{index}].role must not be {message['role']!r}. Pass instructions in the `system` field.",
                param="input",
            )
    return raw_input
