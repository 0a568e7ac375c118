"""The state of a turn from the memory read until the model's reply is stored."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import NoReturn

import msgspec

from turnkeep import limits
from turnkeep.errors import BadRequest, Unavailable
from turnkeep_core.application.chat.erased_inputs import omit_erased_inputs
from turnkeep_core.application.chat.erasure_fence import check_recorded_attempt, check_unrecorded_attempt
from turnkeep_core.application.chat.errors import ProviderFailedError, ReplyAlreadyStoredError
from turnkeep_core.application.chat.options import ChatOptions
from turnkeep_core.application.chat.prompt import Prompt, build_prompt
from turnkeep_core.application.chat.tool_loop import resolve_tool_round
from turnkeep_core.application.container import Services
from turnkeep_core.domain import messages
from turnkeep_core.domain.identifiers import ConversationRef, validate_identifier
from turnkeep_core.domain.messages import INSTRUCTION_ROLES, ChatMessage
from turnkeep_core.domain.new_turn import Idempotency, ModelCall, NewTurn
from turnkeep_core.domain.prompt.history_matching import RequestMessages
from turnkeep_core.domain.read_set import ReadSet
from turnkeep_core.domain.response_items import is_reasoning_only, remove_redundant_items
from turnkeep_core.domain.turn_fingerprints import MAX_RETRY_DELAY
from turnkeep_core.domain.turns import mark_prefill_continuations
from turnkeep_core.domain.write_conflicts import ErasedSinceReadError, IdempotencyKeyReusedError, TierConflictError
from turnkeep_core.domain.write_rules import AttemptRecord, select_recorded_seq
from turnkeep_core.repositories import turn_attempts
from turnkeep_core.repositories.concurrent_erasures import list_concurrent_erasures
from turnkeep_core.repositories.tool_calls import save_tool_calls

# A longer turn is tokenized in a thread, so that it does not block the event loop and every other stream.
_MAX_INLINE_CHARACTERS = 64 * 1024


class PendingTurn:
    """An instance lives for the duration of a stream, so it retains only the new messages of the decoded request."""

    def __init__(
        self, services: Services, conversation: ConversationRef, options: ChatOptions, request_body: bytes
    ) -> None:
        self._services = services
        self._database = services.database
        self._conversation = conversation
        self._options = options
        self._requested_at = conversation.user.tenant.settings.get_local_time(options.timezone)
        external_id, key = options.turn_external_id, options.idempotency_key
        self._external_id = None if external_id is None else validate_identifier(external_id, "X-Turn-Id")
        self._idempotency = None if key is None else Idempotency.from_request(conversation, key, request_body)
        self._request_body = request_body
        self._is_retry = options.retry_count > 0
        self._input_messages: list[ChatMessage] = []
        self._earlier_attempt: AttemptRecord | None = None
        self._target_seq: int | None = None
        self._resends_history = False
        self._read_set: ReadSet

    async def prepare_prompt(self, request: RequestMessages) -> Prompt:
        """Return the model's prompt, and record which memory it contains.

        Conflicts that are already certain are raised here, before the model call is billed. If the idempotency key
        has a complete reply, raises `ReplyAlreadyStoredError`.
        """
        calls_checked_at = None
        request = await omit_erased_inputs(self._services, self._conversation, request, self._options)
        if request.history_holder:  # a tool result must directly follow its stored call
            request = replace(request, new=sorted(request.new, key=lambda message: message["role"] != "tool"))
        if self._options.stores_turn and request.continues_tool_loop:
            request, calls_checked_at = await resolve_tool_round(self._services, self._conversation, request)
        self._input_messages = [
            remove_redundant_items(message) for message in request.new if message["role"] not in INSTRUCTION_ROLES
        ]
        if len(self._input_messages) >= limits.MAX_MESSAGES_PER_TURN:
            param = "input" if request.is_item_format else "messages"
            raise BadRequest(
                f"{param} contains {len(self._input_messages):,} new messages, but a turn is limited to "
                f"{limits.MAX_MESSAGES_PER_TURN:,} messages including the reply.",
                param=param,
            )
        if self._options.stores_turn:
            await self._check_tier()
            await self._load_earlier_attempt()

        before_seq = await self._find_target_seq(request)
        if not self._options.stores_turn and request.previous_seq is not None:
            before_seq = before_seq or request.previous_seq + 1  # a read may branch from any response
        prompt = await build_prompt(self._services, self._conversation, request, self._options, before_seq=before_seq)
        self._target_seq = prompt.target_seq
        self._read_set = prompt.snapshot.build_read_set(self._conversation, prompt.context)
        if request.read_set:
            self._read_set = _merge_read_sets(request.read_set, self._read_set)
        elif calls_checked_at:  # an erasure or a regeneration between that check and the read is concurrent too
            self._read_set = msgspec.structs.replace(self._read_set, logical_clock=calls_checked_at)
        self._resends_history = bool(request.earlier)
        if self._options.stores_turn:
            await self._fence_attempt(request)
        return prompt

    async def store_messages(
        self, replies: list[ChatMessage], *, interrupted: bool, model_call: ModelCall | None = None
    ) -> None:
        """`replies` are the messages of one model response. Raises a `Conflict` if it is complete and not stored."""
        try:
            messages.validate_messages(replies, "choices")
        except BadRequest as error:
            raise ProviderFailedError(f"The provider returned an invalid chat message: {error.message}") from None
        if not (turn_messages := self._input_messages + replies):
            return
        # An empty reply is not a complete one, so it never replaces a stored reply.
        interrupted |= bool(self._target_seq) and not any(map(_has_content, replies))
        if sum(len(messages.extract_text(message)) for message in turn_messages) > _MAX_INLINE_CHARACTERS:
            turn = await asyncio.to_thread(self._build_turn, turn_messages, interrupted)
        else:
            turn = self._build_turn(turn_messages, interrupted)
        turn.model_call = model_call
        seq, is_repeated = await self._services.writer.write_turn(turn)
        if is_repeated and seq:
            await self._raise_stored_reply(seq)
        if replies and seq:
            await save_tool_calls(self._database, self._conversation, turn.messages[-1:], seq)

    async def record_failure(self) -> None:
        """Call this if the attempt has failed in a way that the client may retry.

        Raises `ErasedSinceReadError` if an erasure covers the turn, so that the client does not retry. A retry detects
        later erasures through the `AttemptRecord` that this method saves.
        """
        with suppress(Unavailable):  # a database error must not mask the provider's error
            if not self._earlier_attempt and not self._idempotency:
                await turn_attempts.save_attempt(
                    self._database,
                    self._conversation,
                    self._attempt_key,
                    select_recorded_seq(self._target_seq, is_retry=self._is_retry, has_turn_id=bool(self._external_id)),
                    pending_since=self._read_set.logical_clock,
                )
            await self._raise_if_erased_since(self._read_set.logical_clock)

    @cached_property
    def _request_hash(self) -> bytes:
        """Hash the turn id and the body.

        Computed lazily, because a first attempt needs the hash only after the reply.
        """
        id_prefix = repr(self._options.turn_external_id).encode()
        return self._conversation.user.tenant.compute_hash(b"request" + id_prefix + self._request_body)

    @property
    def _attempt_key(self) -> Idempotency:
        return self._idempotency or Idempotency(self._request_hash, b"")

    async def _check_tier(self) -> None:
        if (
            self._options.tier == "temporary"
            and await turn_attempts.get_tier(self._database, self._conversation) == "standard"
        ):
            raise TierConflictError

    async def _load_earlier_attempt(self) -> None:
        if not (self._idempotency or self._is_retry):
            return
        attempt = await turn_attempts.find_any_attempt(self._database, self._conversation, self._attempt_key)
        if attempt and attempt.is_pending and attempt.body_hash != self._attempt_key.body_hash:
            # The key is still unused, but the new body may repeat the old one's text, for example without `stream`.
            await self._raise_if_erased_since(attempt.read_at, may_carry_any_turn=True)
        elif attempt and attempt.is_pending:
            self._earlier_attempt = attempt
        elif attempt and self._idempotency:
            if attempt.body_hash != self._idempotency.body_hash:
                raise IdempotencyKeyReusedError
            await self._raise_stored_reply(attempt.seq, as_of=attempt.read_at)

    async def _find_target_seq(self, request: RequestMessages) -> int | None:
        """Return the seq of the stored turn that has the request's turn id, or that an earlier attempt left pending."""
        if self._external_id and (
            seq := await turn_attempts.find_seq_by_external_id(self._database, self._conversation, self._external_id)
        ):
            if not request.continues_tool_loop or await self._repeats_question_after_tool_result(request, seq):
                return seq
            # Frameworks send the same turn id in every round of a tool loop. A round must not replace the previous one.
            self._external_id = None
        if not (self._earlier_attempt and (seq := self._earlier_attempt.seq)):
            return None
        turn = await turn_attempts.find_turn(self._database, self._conversation, seq, as_of=None)
        if turn is None:
            raise ErasedSinceReadError
        return seq if self._idempotency or turn.interrupted else None

    async def _repeats_question_after_tool_result(self, request: RequestMessages, seq: int) -> bool:
        """Whether both `request` and the turn `seq` answer the same tool call and then have a user message."""
        if not any(message["role"] == "user" for message in request.new):
            return False
        turn = await turn_attempts.find_turn(self._database, self._conversation, seq, as_of=None)
        return (
            turn is not None
            and turn.messages[0].tool_call_id == request.new[0].get("tool_call_id", "")
            and any(message.role == "user" for message in turn.messages)
        )

    async def _fence_attempt(self, request: RequestMessages) -> None:
        if self._idempotency and not self._earlier_attempt:
            await self._record_first_attempt(self._idempotency)
        if attempt := self._earlier_attempt:
            await self._raise_if_erased_since(attempt.read_at)
        # A record without the target's seq may be that of another retry: see `select_recorded_seq`.
        is_first_attempt_unknown = attempt is None or (not attempt.seq and self._external_id and self._target_seq)
        if self._is_retry and not self._idempotency and is_first_attempt_unknown:
            earliest_attempt_at = self._read_set.started_at - MAX_RETRY_DELAY
            check_unrecorded_attempt(
                await list_concurrent_erasures(
                    self._database, self._conversation, earliest_attempt_at, self._options.agent
                ),
                self._conversation,
                request.earlier + request.new,
                has_turn_id=bool(self._external_id),
            )

    async def _record_first_attempt(self, key: Idempotency) -> None:
        """Call this before the model call, so that a retry is fenced even if this process dies."""
        is_first_attempt = await turn_attempts.save_first_attempt(
            self._database, self._conversation, key, self._target_seq or 0, read_at=self._read_set.logical_clock
        )
        if not is_first_attempt:  # another attempt was recorded while this one read memory
            await self._load_earlier_attempt()

    async def _raise_if_erased_since(self, first_attempt_at: datetime, *, may_carry_any_turn: bool = False) -> None:
        check_recorded_attempt(
            await list_concurrent_erasures(self._database, self._conversation, first_attempt_at, self._options.agent),
            self._conversation,
            self._input_messages,
            target_seq=self._target_seq,
            may_carry_any_turn=may_carry_any_turn or self._resends_history,
            has_turn_id=bool(self._external_id),
        )

    async def _raise_stored_reply(self, seq: int, as_of: datetime | None = None) -> NoReturn:
        turn = await turn_attempts.find_turn(self._database, self._conversation, seq, as_of)
        if turn is None or turn.messages[-1].role != "assistant":
            raise ErasedSinceReadError
        replies = turn.messages[len(self._input_messages) :] or turn.messages[-1:]
        raise ReplyAlreadyStoredError([message.to_dict() for message in replies])

    def _build_turn(self, turn_messages: list[ChatMessage], interrupted: bool) -> NewTurn:
        turn = NewTurn.from_messages(
            self._conversation,
            turn_messages,
            created_at=self._requested_at,
            external_id=self._external_id,
            tier=self._options.tier,
            agent=self._read_set.agent,  # the conversation may have expired since the read
            interrupted=interrupted,
            idempotency=self._idempotency,
            read_set=self._read_set,
            target_seq=self._target_seq,
            request_hash=self._request_hash,
            is_retry=self._is_retry,
        )
        turn.messages = mark_prefill_continuations(turn.messages)
        return turn


def _merge_read_sets(earlier_read_set: ReadSet, read_set: ReadSet) -> ReadSet:
    """Make an erasure between the two reads concurrent, because the request has text from the earlier one."""
    return msgspec.structs.replace(
        read_set,
        logical_clock=earlier_read_set.logical_clock,
        last_seq=max(earlier_read_set.last_seq, read_set.last_seq),
        erased_seqs=earlier_read_set.erased_seqs,
    )


def _has_content(reply: ChatMessage) -> bool:
    return not is_reasoning_only(reply) and (
        bool(messages.extract_text(reply).strip())
        or any(reply.get(field) for field in ("tool_calls", "function_call", "audio", "refusal", "images"))
        or bool(messages.extract_attachments(reply))
    )
