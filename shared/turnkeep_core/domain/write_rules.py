"""Decides how a turn is written if it may replace a stored turn, or if data was erased while it was pending.

1. An inferred regeneration never deletes a turn or a reply. A reused turn id deletes only turns that its request read.
2. A regeneration changes only the reply, and only to a complete one.
3. Every commit is conditional on its `ReadSet`. An attempt stores nothing if a later one has already written its turn.
4. If a complete reply is not stored, the caller gets a `Conflict`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from turnkeep import limits
from turnkeep.errors import Conflict
from turnkeep_core.common.json_codec import decode_json, encode_json
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import INSTRUCTION_ROLES, StoredMessage, extract_attachments, extract_text
from turnkeep_core.domain.new_turn import NewTurn
from turnkeep_core.domain.prompt.history_matching import is_same_input
from turnkeep_core.domain.read_set import MEMORY_ID_PREFIX_LENGTH, ReadSet
from turnkeep_core.domain.turn_fingerprints import compute_id_fingerprint, compute_input_fingerprints
from turnkeep_core.domain.turns import Turn, starts_with_user_message
from turnkeep_core.domain.write_conflicts import ContextAgentConflictError, ErasedSinceReadError, TurnOvertakenError

# A regeneration that would make a turn larger than this is appended instead, so that every turn can be imported.
_MAX_REVISED_TURN_BYTES = limits.MAX_BODY_BYTES // 2


class ConcurrentErasure(NamedTuple):
    """An erasure that was requested after a pending turn read memory."""

    scope: str
    reason: str
    conversation_id: bytes | None
    key_id: bytes | None
    first_seq: int
    last_seq: int
    is_truncation: bool
    statement_ids: list[UUID] | None
    private_turns: list[tuple[bytes, range]]  # the conversation id and the seqs of each of its tombstones
    fingerprints: frozenset[bytes] | None  # of the erased turns; None if they were not kept, or have expired

    @property
    def covers_all_memories(self) -> bool:
        return self.scope == "facts" and self.key_id is None and self.statement_ids is None

    def may_cover_any(self, fingerprints: Iterable[bytes]) -> bool:
        """Whether an erased turn may have had one of `fingerprints`."""
        return self.fingerprints is None or not self.fingerprints.isdisjoint(fingerprints)

    def list_hidden_turns(self) -> list[tuple[bytes | None, range]]:
        """Return the turns that no other conversation may use any more."""
        return [(self.conversation_id, range(self.first_seq, self.last_seq + 1)), *self.private_turns]


class AttemptRecord(NamedTuple):
    """The row that an earlier attempt of the same request saved under its idempotency key or request hash."""

    body_hash: bytes
    seq: int  # the turn that the attempt wrote or was regenerating, or 0
    is_pending: bool  # no attempt has stored a complete reply
    read_at: datetime  # while pending, the user's logical clock at the first attempt


@dataclass(frozen=True, slots=True)
class TargetTurn:
    """The stored turn that a pending turn refers to."""

    turn: Turn
    external_id: str | None
    attempted_at: datetime  # the `ReadSet.started_at` of the request that wrote its reply
    previous_replies: bytes | None  # including the previous replies of `tool_rounds`
    tool_rounds: list[Turn]  # the following turns that continue its reply
    detached_round_seq: int | None  # a further tool round, which another request's turn separates from `tool_rounds`

    @property
    def last_seq(self) -> int:
        return self.tool_rounds[-1].seq if self.tool_rounds else self.turn.seq


@dataclass(frozen=True, slots=True)
class WriteState:
    """The state of a conversation, loaded under the user's lock."""

    erasures: list[ConcurrentErasure]
    attempt: AttemptRecord | None
    target: TargetTurn | None  # found by `NewTurn.external_id`, else `NewTurn.target_seq`, else `attempt.seq`
    last_seen_seq: int  # the newest turn that existed at the read
    last_erasable_seq: int  # `last_seen_seq` at the request's first attempt, if that attempt is recorded
    was_revised: bool  # a reply has been regenerated since the read
    is_tool_call_replaced: bool  # the pending turn answers a tool call, which such a regeneration has removed


@dataclass(frozen=True, slots=True)
class Revision:
    """New contents for a stored turn, which keeps its seq, its time and its facts."""

    seq: int
    last_merged_seq: int  # the turns in (`seq`, `last_merged_seq`] were tool rounds of the old reply
    messages: list[StoredMessage]
    previous_replies: bytes | None
    has_new_user_message: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class WritePlan:
    """The changes to commit, in the order of the fields. `error` is raised after the commit."""

    erased_seqs: tuple[int, int] | None = None  # an inclusive seq range
    revision: Revision | None = None
    appended_turn: NewTurn | None = None
    error: Conflict | None = None


def plan_write(turn: NewTurn, state: WriteState) -> WritePlan:
    read_set = turn.read_set
    target = state.target if state.target and _replaces_target(turn, state.target, state) else None
    if covers_pending_turn(state.erasures, turn.conversation, read_set, target.turn.seq if target else None):
        return WritePlan(error=ErasedSinceReadError())
    if turn.crosses_agents:
        return WritePlan(error=ContextAgentConflictError())
    if state.target is None and (turn.target_seq or _retries_pending_turn(turn, state.attempt)):
        return WritePlan(
            error=ErasedSinceReadError() if state.erasures or not state.was_revised else TurnOvertakenError()
        )
    if _is_other_attempt_erased(turn, state) or _is_continued_turn_erased(turn, state):
        return WritePlan(error=ErasedSinceReadError())
    if _is_overtaken(turn, state):
        return WritePlan(error=TurnOvertakenError())

    if read_set and _covers_prompt(state.erasures, turn.conversation, read_set):
        return WritePlan(appended_turn=None if target else _remove_reply(turn, state), error=ErasedSinceReadError())
    if target is None:
        return WritePlan(appended_turn=turn)
    if _has_same_id(turn, target):
        return _plan_explicit_replacement(turn, target, state)
    return _plan_inferred_regeneration(turn, target, state)


def covers_pending_turn(
    erasures: Iterable[ConcurrentErasure],
    conversation: ConversationRef,
    read_set: ReadSet | None,
    target_seq: int | None,
) -> bool:
    """Whether an erasure would have covered the pending turn, had it been stored when its request arrived."""
    for erasure in erasures:
        if erasure.scope == "user":
            return True
        if erasure.conversation_id == conversation.id and (
            erasure.scope == "conversation"
            or (erasure.is_truncation and erasure.first_seq <= (target_seq or limits.MAX_SEQ))
            # An edit of an earlier turn discards the branch that the pending turn continues.
            or (erasure.reason == "replaced" and read_set and read_set.includes_any_turn(*_get_seq_range(erasure)))
        ):
            return True
    return False


def select_recorded_seq(target_seq: int | None, *, is_retry: bool, has_turn_id: bool) -> int:
    """Return the `AttemptRecord.seq` for a request without a record, whose attempt has stored nothing.

    A seq lets a later attempt with a turn id erase the turns that this one saw. A retry may have seen turns that
    followed its first attempt, so it records none.
    """
    return 0 if is_retry and has_turn_id else target_seq or 0


def _covers_prompt(erasures: Sequence[ConcurrentErasure], conversation: ConversationRef, read_set: ReadSet) -> bool:
    """Whether one of `erasures` covers a turn or a memory in `read_set`, whose text the reply could repeat."""
    if not erasures:
        return False
    read_set = read_set.hash_names(conversation.user)
    key_ids, source_ranges = set(read_set.key_ids), read_set.source_ranges
    id_prefixes = set(read_set.memory_id_prefixes)
    return any(
        erasure.key_id in key_ids
        or (erasure.covers_all_memories and (id_prefixes or source_ranges))
        or any(str(erased_id)[:MEMORY_ID_PREFIX_LENGTH] in id_prefixes for erased_id in erasure.statement_ids or ())
        or (erasure.conversation_id == conversation.id and read_set.includes_any_turn(*_get_seq_range(erasure)))
        or any(
            conversation_id == hidden_id and hidden_seqs.start <= last_seq and first_seq < hidden_seqs.stop
            for hidden_id, hidden_seqs in erasure.list_hidden_turns()
            for conversation_id, first_seq, last_seq in source_ranges
        )
        for erasure in erasures
    )


def _is_other_attempt_erased(turn: NewTurn, state: WriteState) -> bool:
    """Whether an edit has erased an earlier attempt's turn, or an erasure may cover a concurrent attempt's turn."""
    attempt_seq = state.attempt.seq if state.attempt else 0
    if state.target:
        return (
            _retries_pending_turn(turn, state.attempt)
            and _has_same_id(turn, state.target)
            and state.target.turn.seq > attempt_seq
        )
    if _list_unseen_erasures(turn, state, attempt_seq, attempt_seq):
        return True
    if turn.external_id is None:
        return False
    fingerprint = compute_id_fingerprint(turn.conversation, turn.external_id)
    return any(erasure.may_cover_any([fingerprint]) for erasure in _list_unseen_erasures(turn, state))


def _is_continued_turn_erased(turn: NewTurn, state: WriteState) -> bool:
    """Whether `turn` may continue a question that its caller appended after the read, and that is now erased.

    Only REST callers store one exchange in several writes that share a read.
    """
    return (
        turn.request_hash is None
        and not starts_with_user_message(turn.messages)
        and any(erasure.fingerprints != frozenset() for erasure in _list_unseen_erasures(turn, state))
    )


def _list_unseen_erasures(
    turn: NewTurn, state: WriteState, first_seq: int = 1, last_seq: int = limits.MAX_SEQ
) -> list[ConcurrentErasure]:
    """Return the erasures of turns with `first_seq <= seq <= last_seq` that were appended after `turn` read memory."""
    return [
        erasure
        for erasure in state.erasures
        if erasure.conversation_id == turn.conversation.id
        and turn.read_set
        and turn.read_set.precedes_any_turn(max(first_seq, erasure.first_seq), min(last_seq, erasure.last_seq))
    ]


def _get_seq_range(erasure: ConcurrentErasure) -> tuple[int, int]:
    return erasure.first_seq, erasure.last_seq


def _has_same_id(turn: NewTurn, target: TargetTurn) -> bool:
    return turn.external_id is not None and turn.external_id == target.external_id


def _retries_pending_turn(turn: NewTurn, attempt: AttemptRecord | None) -> bool:
    return attempt is not None and attempt.is_pending and attempt.seq > 0 and (turn.is_retry or bool(turn.idempotency))


def _is_overtaken(turn: NewTurn, state: WriteState) -> bool:
    target, attempt = state.target, state.attempt
    if turn.read_set is None:
        return False
    if target is None:
        return state.is_tool_call_replaced
    if turn.idempotency and not _has_same_id(turn, target) and _is_question_resent(turn, target):
        return True
    if target.attempted_at <= turn.read_set.started_at or _adds_question(turn, target):
        return False
    if _has_same_id(turn, target) or turn.target_seq or turn.idempotency:
        return True
    if target.turn.seq <= turn.read_set.last_seq:
        return False  # an earlier request with the same body, whose turn is in the prompt
    # Only the request hash matches. An interrupted `turn` may not be a retry, so it must not replace a complete reply.
    return attempt is not None and (not attempt.is_pending or turn.interrupted)


def _replaces_target(turn: NewTurn, target: TargetTurn, state: WriteState) -> bool:
    """Whether `turn` replaces `target`. A retry matched only by request hash replaces only an interrupted turn."""
    if _has_same_id(turn, target) or turn.target_seq or turn.idempotency:
        return not _adds_question(turn, target)
    return turn.is_retry and target.turn.interrupted and target.turn.seq >= state.last_seen_seq


def _is_question_resent(turn: NewTurn, target: TargetTurn) -> bool:
    """Whether another request has stored the unanswered question of `turn` together with a new one."""
    return _extends_messages(_get_input(target.turn), _get_input(turn))


def _adds_question(turn: NewTurn, target: TargetTurn) -> bool:
    """Whether `turn` resends an unanswered question with a new one, and another request has since answered `target`."""
    new_input = _get_input(turn)
    return not (
        _has_same_id(turn, target)
        or _is_same_input(_get_input(target.turn)[: len(new_input)], new_input)
        or _extends_messages(turn.messages, _list_exchange_messages(target))
    )


def _remove_reply(turn: NewTurn, state: WriteState) -> NewTurn | None:
    """Return `turn` with only its last input message. Return None unless it is proxied and starts with a user message.

    That message does not derive from memory. Earlier input is dropped, because it may be a resent, erased question.
    If an erased turn had the same message, the request may be its regeneration, so the result is None too.
    """
    if turn.request_hash is None or not starts_with_user_message(turn.messages):
        return None
    question = _get_input(turn)[-1]
    fingerprints = compute_input_fingerprints(turn.conversation, [question.to_dict()])
    if any(
        erasure.conversation_id == turn.conversation.id and erasure.may_cover_any(fingerprints)
        for erasure in state.erasures
    ):
        return None
    return replace(turn, messages=[question], interrupted=True)


def _plan_explicit_replacement(turn: NewTurn, target: TargetTurn, state: WriteState) -> WritePlan:
    has_reply = bool(_split_input(turn.messages)[1])
    if _describe_question(turn.messages) != _describe_question(target.turn.messages) or not (
        has_reply or turn.interrupted
    ):
        if target.turn.seq > state.last_seen_seq and not target.turn.interrupted:
            return WritePlan(error=TurnOvertakenError())
        return WritePlan(
            erased_seqs=(target.turn.seq, max(target.turn.seq, state.last_erasable_seq)),
            appended_turn=replace(turn, is_edit=True),
        )
    if turn.interrupted and not _extends_messages(turn.messages, _list_exchange_messages(target)):
        return WritePlan()
    # `target` may be the result of this request's own first attempt, which saw none of the later turns.
    is_unrecorded_retry = turn.is_retry and not _retries_pending_turn(turn, state.attempt)
    has_erasable_turns = state.last_erasable_seq > target.last_seq and not is_unrecorded_retry
    if (target.detached_round_seq or 0) > (state.last_erasable_seq if has_erasable_turns else 0):
        return WritePlan(error=TurnOvertakenError())  # that round is not erased, and would lose its call
    return WritePlan(
        erased_seqs=(target.last_seq + 1, state.last_erasable_seq) if has_erasable_turns else None,
        revision=Revision(target.turn.seq, target.last_seq, turn.messages, target.previous_replies, False),
    )


def _plan_inferred_regeneration(turn: NewTurn, target: TargetTurn, state: WriteState) -> WritePlan:
    old_messages = _list_exchange_messages(target)
    old_input, old_reply = _split_input(old_messages)
    old_question = _remove_instructions(old_input)
    if not _is_same_input(old_question, turn.messages[: len(old_question)]):
        return WritePlan(appended_turn=turn)
    new_reply = turn.messages[len(old_question) :]
    messages = old_input + new_reply

    previous_replies = target.previous_replies
    if not _extends_messages(messages, old_messages):
        if turn.interrupted:
            return WritePlan()
        if target.detached_round_seq:  # that round would lose its call
            was_seen = target.detached_round_seq <= state.last_seen_seq
            return WritePlan(appended_turn=turn) if was_seen else WritePlan(error=TurnOvertakenError())
        if old_reply:
            replies = decode_json(previous_replies) if previous_replies else []
            previous_replies = encode_json([*replies, [message.json for message in old_reply]])
    byte_count = len(previous_replies or b"") + sum(len(message.json) for message in messages)
    if byte_count > _MAX_REVISED_TURN_BYTES or len(messages) > limits.MAX_MESSAGES_PER_TURN:
        return WritePlan(appended_turn=turn)
    has_new_user_message = any(message.role == "user" for message in new_reply)
    return WritePlan(
        revision=Revision(target.turn.seq, target.last_seq, messages, previous_replies, has_new_user_message)
    )


def _list_exchange_messages(target: TargetTurn) -> list[StoredMessage]:
    return [message for turn in (target.turn, *target.tool_rounds) for message in turn.messages]


def _get_input(turn: Turn | NewTurn) -> list[StoredMessage]:
    return _remove_instructions(_split_input(turn.messages)[0])


def _remove_instructions(messages: list[StoredMessage]) -> list[StoredMessage]:
    return [message for message in messages if message.role not in INSTRUCTION_ROLES]


def _split_input(messages: list[StoredMessage]) -> tuple[list[StoredMessage], list[StoredMessage]]:
    """Split `messages` before the first assistant message."""
    index = next((index for index, message in enumerate(messages) if message.role == "assistant"), len(messages))
    return messages[:index], messages[index:]


def _describe_question(messages: list[StoredMessage]) -> list[object]:
    """The exact contents of the input and of any later user message. If these are equal, only the reply differs."""
    input_messages, reply = _split_input(messages)
    reply_user_messages = [message for message in reply if message.role == "user"]
    question = [message.to_dict() for message in (*input_messages, *reply_user_messages)]
    return [
        (message["role"], message.get("name"), extract_text(message), extract_attachments(message))
        for message in question
    ]


def _extends_messages(new_messages: list[StoredMessage], old_messages: list[StoredMessage]) -> bool:
    """Whether `new_messages` are `old_messages` followed by more, so that replacing the old ones loses nothing."""
    return len(new_messages) > len(old_messages) and _is_same_input(old_messages, new_messages[: len(old_messages)])


def _is_same_input(left: list[StoredMessage], right: list[StoredMessage]) -> bool:
    def decode_chat_messages(messages: list[StoredMessage]) -> list[dict[str, object]]:
        return [message.to_dict() for message in _remove_instructions(messages)]

    return is_same_input(decode_chat_messages(left), decode_chat_messages(right))
