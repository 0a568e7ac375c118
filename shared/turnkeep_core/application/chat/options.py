"""The per-request options of a proxied chat request."""

from dataclasses import dataclass

from turnkeep.models import Tier
from turnkeep_core.application.memory_reader import MemoryScope
from turnkeep_core.domain.prompt.history_matching import HistoryMode


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatOptions:
    stores_turn: bool
    has_tools: bool  # whether the request's body defines tools
    history_mode: HistoryMode
    scope: MemoryScope
    recall: bool | None  # None selects the tenant's setting
    tier: Tier | None  # the tier of a new conversation
    agent: str | None  # the agent of a new conversation; None accepts that of an existing one
    turn_external_id: str | None  # reusing an id regenerates or edits that turn
    timezone: str | None  # None selects the tenant's setting
    idempotency_key: bytes | None
    retry_count: int  # the number of earlier attempts, as reported by the client's SDK
