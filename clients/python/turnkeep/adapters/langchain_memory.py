"""Reads memory for a LangChain model call, and stores its turn. The middleware and `with_memory` share this."""

import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, TypedDict, cast

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    HumanMessage,
    SystemMessage,
    convert_to_messages,
    convert_to_openai_messages,
)
from langchain_core.messages.tool import default_tool_parser
from langchain_core.runnables import RunnableConfig

from turnkeep import limits
from turnkeep.adapters.langchain_history import list_input_messages, merge_history, repeats_last_exchange
from turnkeep.adapters.langgraph_checkpoints import QuestionOrigin
from turnkeep.client import Client, Context, Message
from turnkeep.client.transport import encode_body
from turnkeep.errors import BadRequest, Conflict, TooLarge
from turnkeep.models import MemoryOptions

# A shorter message id, such as "1", may be reused for another message, so it does not identify a turn.
_MIN_UNIQUE_ID_LENGTH = 16


class RunRead(TypedDict):
    """A run's first read. Checkpointers persist it, so renaming a key would break existing threads."""

    token: str  # the run's writes are conditional on it
    turn_id: str | None  # None if the turn has no user message
    is_inferred: bool  # the resent history, not a message id, shows that the run regenerates the turn `turn_id`


class RunMemory:
    """The memory of the user and the conversation that `config` names."""

    def __init__(self, client: Client, options: MemoryOptions, config: RunnableConfig) -> None:
        self._client, self._options = client, options
        self.user, self._conversation = _get_run_id(config, "user_id"), _get_run_id(config, "thread_id")

    def start_run(
        self,
        messages: Sequence[AnyMessage],
        turn: list[AnyMessage],
        origin: QuestionOrigin | None,
        stored_questions: list[AnyMessage] | None = None,
    ) -> tuple[RunRead, Context]:
        """Read memory for a run's first model call. `messages` end with `turn`.

        `stored_questions` are the user messages that will be stored. Default: those that start `turn`.
        """
        turn_id = _compute_turn_id(stored_questions or turn, origin["key"] if origin else None)
        context = self.read_context(turn_id, turn, origin)
        window, _ = _split_context(context, turn)
        if repeats_last_exchange(messages, turn, window) and (last_turn_id := self._find_last_turn_id()):
            context = self.read_context(last_turn_id, turn, None)
            return RunRead(token=context.read_token, turn_id=last_turn_id, is_inferred=True), context
        return RunRead(token=context.read_token, turn_id=turn_id, is_inferred=False), context

    def read_context(self, turn_id: str | None, turn: list[AnyMessage], origin: QuestionOrigin | None) -> Context:
        """Raise `Conflict` if an erasure since the question of `turn` was received covers that question."""
        received_at = origin["received_at"] if origin and not self._has_replaced_turn(origin["replayed_at"]) else None
        return self._client.context(
            self.user,
            self._conversation,
            _get_query(turn),
            turn_id=turn_id,
            input_age_seconds=None if received_at is None else max(time.time() - received_at, 0),
            track_read=False,
            **self._options,
        )

    def store_turn(self, read: RunRead, turn: list[AnyMessage]) -> None:
        messages = _convert_turn(turn)
        self._client.add(
            self.user,
            self._conversation,
            messages,
            # Without an id, the token names the turn to regenerate, and the server keeps the replaced reply.
            id=None if read["is_inferred"] else read["turn_id"],
            agent=self._options.get("agent"),
            read_token=read["token"],
            # A graph that is resumed after a crash repeats this call, so the key must be deterministic.
            idempotency_key=_compute_digest([read["token"], [message.id for message in turn], messages]),
        )

    def store_late_results(self, read: RunRead, results: list[AnyMessage]) -> None:
        """Store the tool results with which the earlier run `read` ended, unless it is erased or another user's."""
        with suppress(Conflict, BadRequest):
            self.store_turn({**read, "turn_id": None}, results)

    def _has_replaced_turn(self, replayed_at: float | None) -> bool:
        """Whether an earlier call of the replay has regenerated its turn, which erased the turns of the later calls."""
        if replayed_at is None or (receipt := next(self._client.receipts(self.user), None)) is None:
            return False
        return receipt.reason == "replaced" and receipt.requested_at.timestamp() > replayed_at

    def _find_last_turn_id(self) -> str | None:
        last_turn = next(self._client.turns(self.user, self._conversation, order="desc", page_size=1), None)
        return last_turn.id if last_turn and last_turn.messages[0]["role"] == "user" else None


def validate_turn_size(turn: list[AnyMessage]) -> None:
    """Raise an error if the server would refuse `turn` with any reply, so that the model is not called in vain."""
    messages = _convert_turn(turn)
    if len(messages) >= limits.MAX_MESSAGES_PER_TURN:
        raise BadRequest(
            f"The turn has {len(messages):,} messages (limit {limits.MAX_MESSAGES_PER_TURN:,}, including the reply).",
            param="messages",
        )
    if (byte_count := len(encode_body(messages))) >= limits.MAX_BODY_BYTES:
        raise TooLarge(
            f"The turn is {byte_count:,} bytes as JSON (limit {limits.MAX_BODY_BYTES:,}, including the reply).",
            param="messages",
        )


def build_prompt(
    context: Context, messages: Sequence[AnyMessage | None], prior_messages: list[AnyMessage], turn: list[AnyMessage]
) -> tuple[SystemMessage | None, list[AnyMessage]]:
    """Return one system message, which joins those in `messages` and the memory, and the messages that follow it."""
    system_parts = [message.content for message in messages if isinstance(message, SystemMessage)]
    system_parts = [part for index, part in enumerate(system_parts) if part not in system_parts[:index]]
    system_parts += [message["content"] for message in context.messages[:1] if message["role"] == "system"]
    window, recalled_text = _split_context(context, turn)
    if recalled_text:
        turn = [turn[0].model_copy(update={"content": _join_contents([recalled_text, turn[0].content])}), *turn[1:]]
    system_message = SystemMessage(_join_contents(system_parts)) if system_parts else None
    return system_message, [*merge_history(prior_messages, window), *turn]


def _split_context(context: Context, turn: list[AnyMessage]) -> tuple[list[AnyMessage], str]:
    """Return the window, and the text that recall put before the question."""
    messages = [message for message in context.messages if message["role"] != "system"]
    query = _get_query(turn)
    recalled_text = messages.pop()["content"].removesuffix(query).rstrip() if query else ""
    return [_convert_to_langchain_message(message) for message in messages], recalled_text


def _get_run_id(config: RunnableConfig, name: str) -> str:
    if (value := config.get("configurable", {}).get(name)) is None:
        raise BadRequest(
            f'{name} is missing. Pass the config {{"configurable": {{"user_id": ..., "thread_id": ...}}}}.', param=name
        )
    return str(value)


def _compute_turn_id(turn: list[AnyMessage], question_key: str | None) -> str | None:
    """A run that answers the same user messages again gets the same id, so its reply replaces the stored one."""
    if not (questions := list_input_messages(turn)):
        return None
    if question_key:
        return _compute_digest([question_key, [str(question.text) for question in questions]])
    if len(questions[-1].id or "") < _MIN_UNIQUE_ID_LENGTH:
        return secrets.token_hex(16)
    return _compute_digest([questions[-1].id, str(questions[-1].text)])


def _compute_digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:32]


def _get_query(turn: list[AnyMessage]) -> str:
    return str(turn[0].text) if turn and turn[0].type == "human" else ""


def _convert_turn(turn: list[AnyMessage]) -> list[Message]:
    return convert_to_openai_messages([_strip_provider_blocks(message) for message in turn])


def _strip_provider_blocks(message: AnyMessage) -> AnyMessage:
    """Remove provider-specific blocks, such as signed reasoning, which other providers reject."""
    return message.model_copy(update={"content": str(message.text)}) if isinstance(message, AIMessage) else message


def _convert_to_langchain_message(message: Message) -> AnyMessage:
    content = message.get("content") or ""
    if message["role"] == "assistant":  # `convert_to_messages` raises on malformed tool call arguments
        tool_calls, invalid_tool_calls = default_tool_parser(message.get("tool_calls") or [])
        return AIMessage(content, tool_calls=tool_calls, invalid_tool_calls=invalid_tool_calls)
    if message["role"] == "user":
        return HumanMessage(content, name=message.get("name"))
    return cast("AnyMessage", convert_to_messages([message | {"content": content}])[0])


def _join_contents(contents: list[str | list[Any]]) -> str | list[Any]:
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(map(str, contents))
    return [
        block
        for content in contents
        for block in ([{"type": "text", "text": content}] if isinstance(content, str) else content)
    ]
