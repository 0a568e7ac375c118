"""Each tenant's usage, counted in memory until `repositories.activity` saves it."""

from collections import Counter, defaultdict
from contextvars import ContextVar
from typing import Any

from turnkeep_core.observability.metrics import CHAT_COMPLETION_TOKENS, CHAT_PROMPT_TOKENS

# A larger count is not plausible, and could overflow the sum in the database.
_MAX_TOKEN_COUNT = 2**31

# The tenant to which the running job's model tokens are attributed.
current_tenant_id: ContextVar[int | None] = ContextVar("current_tenant_id", default=None)

unsaved_usage: defaultdict[int, Counter[str]] = defaultdict(Counter)


def record_request(tenant_id: int, status: int) -> None:
    usage = unsaved_usage[tenant_id]
    usage["requests"] += 1
    if status >= 500:
        usage["errors"] += 1


def record_plain_text_retry(tenant_id: int) -> None:
    unsaved_usage[tenant_id].update(plain_text_retries=1)


def record_model_tokens(prompt_tokens: int, completion_tokens: int) -> None:
    if (tenant_id := current_tenant_id.get()) is not None:
        unsaved_usage[tenant_id].update(prompt_tokens=prompt_tokens, completion_tokens=completion_tokens)


def record_chat_tokens(tenant_id: int, usage: dict[str, Any] | None) -> None:
    """Count the provider's `usage` for a proxied request, in the format of Chat Completions or of Responses."""
    if usage:
        prompt_tokens = _validate_token_count(usage.get("prompt_tokens", usage.get("input_tokens")))
        completion_tokens = _validate_token_count(usage.get("completion_tokens", usage.get("output_tokens")))
        unsaved_usage[tenant_id].update(chat_prompt_tokens=prompt_tokens, chat_completion_tokens=completion_tokens)
        CHAT_PROMPT_TOKENS.inc(prompt_tokens)
        CHAT_COMPLETION_TOKENS.inc(completion_tokens)


def record_proposals(*, kept_count: int, dropped_count: int) -> None:
    if (tenant_id := current_tenant_id.get()) is not None:
        unsaved_usage[tenant_id].update(kept_proposals=kept_count, dropped_proposals=dropped_count)


def _validate_token_count(value: object) -> int:
    """An invalid count is 0, so that it cannot fail the request."""
    return value if isinstance(value, int) and 0 <= value <= _MAX_TOKEN_COUNT else 0
