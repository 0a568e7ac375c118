"""Estimates the model calls that the workers will make for the staged turns."""

from collections.abc import Iterable
from typing import NamedTuple

from turnkeep_cli.importer.staging import ConversationSize
from turnkeep_core.derivation.cost import BYTES_PER_TOKEN, estimate_bytes_per_call
from turnkeep_core.derivation.extraction import compute_extraction_input_tokens
from turnkeep_core.derivation.summaries import compute_summary_input_tokens
from turnkeep_core.domain.jobs import MAX_TURNS_PER_BATCH
from turnkeep_core.domain.prompt.shares import compute_summary_threshold
from turnkeep_core.domain.tenant_settings import TenantSettings


class CallEstimate(NamedTuple):
    summary_calls: int
    extraction_calls: int


def estimate_model_calls(
    conversations: Iterable[ConversationSize], tenant_settings: TenantSettings, context_tokens: int
) -> CallEstimate:
    """A conversation's turns are imported together, so each call is assumed to fill its input budget."""
    summary_input_tokens = compute_summary_input_tokens(context_tokens)
    extraction_input_tokens = compute_extraction_input_tokens(context_tokens, tenant_settings)
    summary_due_bytes = BYTES_PER_TOKEN * compute_summary_threshold(tenant_settings.context_tokens)
    summary_calls = extraction_calls = 0
    for conversation in conversations:
        if conversation.exchange_count >= tenant_settings.summary_every or conversation.byte_count >= summary_due_bytes:
            summary_calls += _count_calls(conversation, summary_input_tokens)
        if conversation.exchange_count and not conversation.is_temporary:
            extraction_calls += _count_calls(conversation, extraction_input_tokens)
    return CallEstimate(summary_calls, extraction_calls)


def _count_calls(conversation: ConversationSize, input_tokens: int) -> int:
    bytes_per_call = estimate_bytes_per_call(input_tokens)
    return 1 + max((conversation.turn_count - 1) // MAX_TURNS_PER_BATCH, conversation.byte_count // bytes_per_call)
