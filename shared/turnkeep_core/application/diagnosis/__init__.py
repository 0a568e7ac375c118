"""Diagnoses missing memory, for `turnkeep doctor` and the console."""

from turnkeep.models import Finding
from turnkeep_core.application.diagnosis import backlog, extraction, identifiers, missing_data, prompt, ranking
from turnkeep_core.application.memory_reader import MemoryReader
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories.diagnosis import find_latest_conversation


async def diagnose_user(
    database: Database, memory: MemoryReader, user: UserRef, conversation_external_id: str | None
) -> list[Finding]:
    """Return the findings, the most likely cause first. Modifies no stored data.

    If `conversation_external_id` is None, check the most recently written conversation.
    """
    conversation = (
        None if conversation_external_id is None else ConversationRef.from_external_id(user, conversation_external_id)
    )
    progress = await find_latest_conversation(database, user, conversation)
    # Among findings of equal rank, those about this user precede those about the tenant.
    findings = [
        *await extraction.check_memory_enabled(database, user),
        *await identifiers.check_user_ids(database, memory, user),
        *(await prompt.check_next_prompt(database, memory, user, progress) if progress else ()),
        *await missing_data.explain_missing_data(database, user, conversation, has_turns=progress is not None),
        *await backlog.check_user_backlog(database, user),
        *await prompt.check_plain_text_retries(database, user.tenant),
        *await extraction.check_dropped_proposals(database, user.tenant),
    ]
    return ranking.rank_findings(findings)
