"""Memory for a chat model that a node of a LangGraph graph calls."""

import asyncio
from typing import NamedTuple, Unpack, cast

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessage, AnyMessage, convert_to_messages, convert_to_openai_messages
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda

from turnkeep.adapters.langchain_history import (
    get_marker,
    list_input_messages,
    list_results_before_questions,
    mark_replies,
    split_graph_messages,
)
from turnkeep.adapters.langchain_memory import RunMemory, RunRead, build_prompt, validate_turn_size
from turnkeep.adapters.langgraph_checkpoints import InputOrigin, afind_input_origin, find_input_origin, has_checkpointer
from turnkeep.client import Client, Message
from turnkeep.errors import BadRequest
from turnkeep.models import MemoryOptions

ChatModel = Runnable[LanguageModelInput, AIMessage]


class _ReplyMarker(RunRead):
    """Links a reply to the later calls of its run. Checkpointers persist it."""

    step: int | None
    questions: list[Message] | None  # the stored user messages, unless a checkpoint has them. A node may rebuild them


class _ModelCall(NamedTuple):
    memory: RunMemory
    marker: _ReplyMarker
    turn: list[AnyMessage]  # the messages to store before the reply
    prompt: list[AnyMessage]

    def store_reply(self, reply: object) -> AIMessage:
        """Store the turn so far, because the graph may end after any reply. A later call of the run extends it."""
        if not isinstance(reply, AIMessage):
            raise BadRequest(
                f"model must return an AIMessage, but returned {type(reply).__name__}. Parse the reply after "
                "with_memory, as in `with_memory(model, client) | parser`.",
                param="model",
            )
        mark_replies([reply], self.marker)
        self.memory.store_turn(self.marker, [*self.turn, reply])
        return reply


def with_memory(model: ChatModel, client: Client, **options: Unpack[MemoryOptions]) -> ChatModel:
    """Wrap `model`, so that each call gets the user's memory and stores its turn.

    Each run must specify its ids: `{"configurable": {"user_id": ..., "thread_id": ...}}`.
    """

    def call_model(input: LanguageModelInput, config: RunnableConfig) -> AIMessage:
        memory, messages = RunMemory(client, options, config), _convert_input(input)
        origin = find_input_origin(config, messages)
        if (reply_index := _find_first_reply_index(messages, config, origin)) is not None:
            origin = find_input_origin(config, messages[:reply_index])
        call = _prepare_call(memory, messages, reply_index, config, origin)
        return call.store_reply(model.invoke(call.prompt, config))

    async def acall_model(input: LanguageModelInput, config: RunnableConfig) -> AIMessage:
        memory, messages = RunMemory(client, options, config), _convert_input(input)
        origin = await afind_input_origin(config, messages)
        if (reply_index := _find_first_reply_index(messages, config, origin)) is not None:
            origin = await afind_input_origin(config, messages[:reply_index])
        call = await asyncio.to_thread(_prepare_call, memory, messages, reply_index, config, origin)
        return await asyncio.to_thread(call.store_reply, await model.ainvoke(call.prompt, config))

    return RunnableLambda(call_model, acall_model, name="with_memory")


def _prepare_call(
    memory: RunMemory, messages: list[AnyMessage], reply_index: int | None, config: RunnableConfig, origin: InputOrigin
) -> _ModelCall:
    """`reply_index` is the index of the run's first reply, or None if this is the run's first call."""
    prior_messages, turn = split_graph_messages(
        messages[:reply_index], origin.earlier_message_ids, is_checkpointed=has_checkpointer(config)
    )
    questions = list_input_messages(turn)
    rounds = turn[len(questions) :]
    step = _get_step(config)
    state_questions = [question for question in questions if question.id in origin.state_message_ids]
    if reply_index is None:
        if (results := list_results_before_questions(messages)) and (earlier_marker := _find_last_marker(messages)):
            memory.store_late_results(earlier_marker, results)
        questions = state_questions or questions
        read, context = memory.start_run(messages, turn, origin.question, questions)
        built_questions = None if state_questions else convert_to_openai_messages(questions)
        marker = _ReplyMarker(**read, step=step, questions=built_questions)
    else:
        marker = get_marker(messages[reply_index]) | {"step": step}
        questions = _convert_input(marker["questions"]) if marker["questions"] else state_questions
        later_messages = [message for message in messages[reply_index:] if message.type != "system"]
        turn += later_messages
        rounds += [message for message in later_messages if message.type != "human"]
        context = memory.read_context(marker["turn_id"], turn, origin.question)
    validate_turn_size(questions + rounds)
    system_message, prompt = build_prompt(context, messages, prior_messages, turn)
    return _ModelCall(memory, marker, questions + rounds, [system_message, *prompt] if system_message else prompt)


def _find_first_reply_index(messages: list[AnyMessage], config: RunnableConfig, origin: InputOrigin) -> int | None:
    """Return the index of the first reply of the run that `messages` continue, or None if they start a run."""
    if (marker := _find_last_marker(messages)) is None:
        return None
    indexes = [index for index, message in enumerate(messages) if _has_token(message, marker["token"])]
    has_later_question = any(message.type == "human" for message in messages[indexes[-1] :])
    return None if has_later_question and not _is_added_by_run(messages, marker, config, origin) else indexes[0]


def _is_added_by_run(
    messages: list[AnyMessage], marker: _ReplyMarker, config: RunnableConfig, origin: InputOrigin
) -> bool:
    """Whether the last user messages follow tool results, and a node of the run `marker` has added them."""
    if not (results := list_results_before_questions(messages)):
        return False
    if origin.is_traced:
        return origin.input_message_ids is not None and results[-1].id not in origin.input_message_ids
    if origin.earlier_message_ids is not None:
        return results[-1].id not in origin.earlier_message_ids
    return (_get_step(config) or 0) > (marker["step"] or 0)  # without a checkpoint, each run counts from step 0


def _find_last_marker(messages: list[AnyMessage]) -> _ReplyMarker | None:
    """The replies of `TurnkeepMiddleware` have a marker too, which is not a dict."""
    markers = (marker for marker in map(get_marker, reversed(messages)) if marker)
    return cast("_ReplyMarker", marker) if isinstance(marker := next(markers, None), dict) else None


def _has_token(message: AnyMessage, token: str) -> bool:
    return isinstance(marker := get_marker(message), dict) and marker["token"] == token


def _get_step(config: RunnableConfig) -> int | None:
    """Return None outside a graph."""
    return config.get("metadata", {}).get("langgraph_step")


def _convert_input(input: LanguageModelInput) -> list[AnyMessage]:
    return cast("list[AnyMessage]", convert_to_messages([input] if isinstance(input, str) else input))
