"""Rebuilds summaries, facts or the search index by resetting watermarks.

This module deletes nothing. Each job replaces its earlier results for a turn when it reprocesses that turn, so memory
stays readable during the rebuild, and facts whose source turns have expired are preserved.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import NamedTuple

from turnkeep.errors import Conflict
from turnkeep_core.derivation.cost import estimate_bytes_per_call
from turnkeep_core.derivation.extraction import compute_extraction_input_tokens
from turnkeep_core.derivation.summaries import compute_summary_input_tokens
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.domain.jobs import MAX_TURNS_PER_BATCH, JobName
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories import rebuild
from turnkeep_core.repositories.jobs import list_worker_models
from turnkeep_core.settings import EXTRACTIVE

# Only one page of conversations is queued at a time, so that an interrupted rebuild causes few further model calls.
_PAGE_SIZE = 100
_POLL_INTERVAL_SECONDS = 0.1

_UNCLAIMED_MESSAGE = "No worker has claimed the queued jobs. Run `turnkeep doctor` to check that a worker is running."


@dataclass
class RebuildCost:
    conversation_count: int = 0
    turn_count: int = 0
    summary_calls: int = 0
    extraction_calls: int = 0  # an upper estimate, which counts every message as a user message


class RebuildProgress(NamedTuple):
    completed_conversations: int
    delay_reason: str | None = None
    cursor: rebuild.ConversationCursor | None = None  # set when a page is complete


@dataclass(frozen=True)
class Rebuild:
    database: Database
    tenant: Tenant
    user: UserRef | None  # None selects every user of the tenant
    jobs: list[JobName]
    start_cursor: rebuild.ConversationCursor | None = None  # from the `RebuildProgress` of a stopped rebuild

    async def estimate_cost(self, context_tokens: int) -> RebuildCost:
        summary_tokens = compute_summary_input_tokens(context_tokens)
        extraction_tokens = compute_extraction_input_tokens(context_tokens, self.tenant.settings)
        cost = RebuildCost()
        async for page in self._iterate_pages():
            estimate = await rebuild.estimate_calls(
                self.database,
                page,
                max_turns_per_call=MAX_TURNS_PER_BATCH,
                summary_bytes_per_call=estimate_bytes_per_call(summary_tokens),
                extraction_bytes_per_call=estimate_bytes_per_call(extraction_tokens),
            )
            cost.conversation_count += len(page)
            cost.turn_count += estimate.turn_count
            cost.summary_calls += estimate.summary_calls if "summarise" in self.jobs else 0
            cost.extraction_calls += estimate.extraction_calls if "extract" in self.jobs else 0
        return cost

    async def run(self) -> AsyncIterator[RebuildProgress]:
        """Queue one page of conversations at a time, and yield progress until the workers have processed it."""
        queued_count = 0
        async for page in self._iterate_pages():
            for conversation in page:
                await rebuild.reset_watermarks(self.database, self.tenant.id, conversation, self.jobs)
            queued_count += len(page)
            while pending := await rebuild.list_pending_conversations(self.database, page, self.jobs):
                yield RebuildProgress(queued_count - len(pending), _find_delay_reason(pending))
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            yield RebuildProgress(queued_count, cursor=(page[-1].user_id, page[-1].id))

    async def check_model_downgrade(self) -> None:
        """Raise `Conflict` if a worker in `extractive` mode could replace the results of a language model."""
        if EXTRACTIVE in await self.list_worker_models() and (
            model_name := await rebuild.find_language_model(self.database, self._user_id_range, self.jobs)
        ):
            raise Conflict(
                f"The rebuild would replace results of the model {model_name!r}, but a worker is running without a "
                f"model ({EXTRACTIVE}). Set TURNKEEP_MEMORY_MODEL for every worker first."
            )

    async def count_dead_letters(self) -> int:
        return await rebuild.count_dead_letters(self.database, self._user_id_range, self.jobs)

    async def list_worker_models(self) -> set[str]:
        return set(await list_worker_models(self.database))

    def _iterate_pages(self) -> AsyncIterator[list[rebuild.ConversationSnapshot]]:
        return rebuild.iterate_conversation_pages(self.database, self._user_id_range, _PAGE_SIZE, self.start_cursor)

    @property
    def _user_id_range(self) -> rebuild.UserIdRange:
        return (self.user.id, self.user.id) if self.user else self.tenant.user_id_bounds


def _find_delay_reason(pending: list[rebuild.PendingConversation]) -> str | None:
    # A worker claims only a part of the page at a time.
    if all(conversation.is_unclaimed for conversation in pending):
        return _UNCLAIMED_MESSAGE
    return next(filter(None, (conversation.failure_cause for conversation in pending)), None)
