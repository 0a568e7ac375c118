"""Heuristics that detect mistakes in the user ids and conversation ids that an application sends."""

from itertools import islice

from turnkeep.models import Finding
from turnkeep_core.application.memory_reader import MemoryReader
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.domain.prompt.recent_turns import RecentTurns
from turnkeep_core.domain.tenant import Tenant
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories.diagnosis import (
    SharedUserCandidate,
    list_newest_conversation_ids,
    list_shared_user_candidates,
)

_CONVERSATION_SAMPLE_SIZE = 10
_MIN_SINGLE_EXCHANGE_CONVERSATIONS = 3
_EXPECTED_TURNS_PER_EXCHANGE = 2  # an application may append the question and the reply separately
_MIN_NAMES_PER_SHARED_USER = 3
_MIN_CONVERSATIONS_PER_SHARED_USER = 20

_UNSET_VARIABLE_IDS = ("undefined", "null", "None", "nil", "NaN", "[object Object]", "0", "{user_id}", "${userId}")
_EXAMPLE_IDS = ("default", "default_user", "anonymous", "guest", "unknown", "user", "user_id")


async def check_user_ids(database: Database, memory: MemoryReader, user: UserRef) -> list[Finding]:
    """Check the id of `user`, and the ids of their conversations."""
    candidates = await _list_candidates(database, user.tenant, user)
    return await _check_ids(database, memory, user, next(iter(candidates), None))


async def check_tenant_ids(database: Database, memory: MemoryReader, tenant: Tenant) -> list[Finding]:
    """Check the users of `tenant` whose id may be shared by several people."""
    findings = []
    for candidate in await _list_candidates(database, tenant, None):
        user = UserRef.from_external_id(tenant, candidate.external_id)
        findings += await _check_ids(database, memory, user, candidate)
    return findings


async def _list_candidates(database: Database, tenant: Tenant, user: UserRef | None) -> list[SharedUserCandidate]:
    return await list_shared_user_candidates(
        database,
        tenant,
        user,
        placeholder_ids=_UNSET_VARIABLE_IDS + _EXAMPLE_IDS,
        min_name_count=_MIN_NAMES_PER_SHARED_USER,
        min_conversation_count=_MIN_CONVERSATIONS_PER_SHARED_USER,
    )


async def _check_ids(
    database: Database, memory: MemoryReader, user: UserRef, candidate: SharedUserCandidate | None
) -> list[Finding]:
    findings = await _check_conversation_ids(database, memory, user)
    # A new conversation id for each turn makes one person own most conversations, so that share then indicates nothing.
    if candidate and (candidate.has_identity_evidence or not findings):
        findings.append(_build_shared_user_finding(user, candidate))
    return findings


async def _check_conversation_ids(database: Database, memory: MemoryReader, user: UserRef) -> list[Finding]:
    external_ids = await list_newest_conversation_ids(database, user, _CONVERSATION_SAMPLE_SIZE)
    if len(external_ids) < _MIN_SINGLE_EXCHANGE_CONVERSATIONS:
        return []
    for external_id in external_ids:
        conversation = ConversationRef.from_external_id(user, external_id)
        if await memory.read_recent_turns(
            conversation, _has_several_exchanges, expected_turns=2 * _EXPECTED_TURNS_PER_EXCHANGE
        ):
            return []
    text = (
        f"None of the newest {len(external_ids)} conversations of the user {user.external_id!r} of the tenant "
        f"{user.tenant.name!r} has a second question. The application appears to send a new conversation id for each "
        "turn, so the window is always empty."
    )
    fix = "Generate the id once per conversation, and reuse it in every request."
    return [Finding("warning", "new_conversation_ids", text, fix)]


def _has_several_exchanges(recent_turns: RecentTurns) -> bool:
    opening_turns = (turn for turn in recent_turns.iter_turns() if turn.starts_exchange)
    return len(list(islice(opening_turns, 2))) == 2


def _build_shared_user_finding(user: UserRef, candidate: SharedUserCandidate) -> Finding:
    text = (
        f"The user id {user.external_id!r} of the tenant {user.tenant.name!r} may be shared by several people: "
        f"{', and '.join(candidate.reasons)}."
    )
    fix = (
        "Check that the application sends a unique id per person. A shared id exposes each one's memories to the rest."
    )
    if candidate.has_identity_evidence:
        fix += " If the conversations are from different people, correct the application, then erase this user."
    return Finding("warning", "shared_user_id", text, fix)
