"""The retry of a chat request whose prompt the provider has rejected, with stored history as plain text."""

from collections.abc import Callable
from dataclasses import dataclass

from turnkeep_core.application.chat.prompt import Prompt
from turnkeep_core.domain.messages import ChatMessage
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.observability.metrics import ACCEPTED_RETRIES, FAILED_RETRIES
from turnkeep_core.observability.usage import record_plain_text_retry


@dataclass(frozen=True, slots=True)
class PromptRejection:
    """A provider error that stored history may have caused."""

    # Set if the same history as text would be rejected too, because of its length or its content.
    requires_less_memory: bool = False
    excess_tokens: int | None = None  # the prompt's tokens above the provider's limit, if reported


class PlainTextRetry:
    def __init__(self, encode_body: Callable[[list[ChatMessage]], bytes], prompt: Prompt, tenant: Tenant) -> None:
        self.is_reduced = False  # whether the retry omits some or all of the memory
        self._encode_body = encode_body
        self._prompt = prompt
        self._tenant = tenant

    def build_request_body(self, rejection: PromptRejection) -> bytes:
        self.is_reduced = rejection.requires_less_memory
        max_memory_tokens = 0 if rejection.requires_less_memory else None
        if rejection.excess_tokens is not None:
            # Use half of the estimated token budget, because the provider's tokenizer differs and no retry follows.
            max_memory_tokens = max(self._prompt.context.tokens - rejection.excess_tokens, 0) // 2
        return self._encode_body(self._prompt.build_plain_text_messages(max_memory_tokens))

    def record_result(self, *, is_accepted: bool) -> None:
        if is_accepted:
            ACCEPTED_RETRIES.inc()
            record_plain_text_retry(self._tenant.id)
        else:  # the client's own request is the likely cause, so the diagnosis does not report it
            FAILED_RETRIES.inc()
