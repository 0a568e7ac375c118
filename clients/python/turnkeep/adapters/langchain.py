"""A middleware for LangChain's agents.

Memory is added to each model request, never to the agent's state, so it is not stored as conversation history. A run
is stored as one turn when it ends. During the run, its messages are sent to the model unchanged, including any
signatures and reasoning blocks that the provider requires.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, NotRequired, Unpack, cast

from langchain.agents.middleware import AgentMiddleware, AgentState, ExtendedModelResponse, ModelRequest, ModelResponse
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import AnyMessage
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.runtime import Runtime
from langgraph.types import Command

from turnkeep.adapters.langchain_history import find_run_boundaries, list_input_messages, mark_replies, split_messages
from turnkeep.adapters.langchain_memory import RunMemory, RunRead, build_prompt, validate_turn_size
from turnkeep.adapters.langgraph_checkpoints import (
    CallerConfig,
    InputOrigin,
    QuestionOrigin,
    afind_input_origin,
    find_input_origin,
    has_checkpointer,
)
from turnkeep.client import Client
from turnkeep.errors import BadRequest
from turnkeep.models import MemoryOptions

# A node of a new thread has this step only if three other `before_agent` hooks precede it.
_FIRST_STEP_OF_SECOND_RUN = 4


class TurnkeepState(AgentState[Any]):
    """Checkpointers persist these keys, so renaming one would break existing threads."""

    turnkeep_user: NotRequired[Annotated[str, PrivateStateAttr]]
    # The id of the last message that precedes this run's turn.
    turnkeep_before: NotRequired[Annotated[str | None, PrivateStateAttr]]
    # The id of this run's last input message. None after the run is stored.
    turnkeep_input: NotRequired[Annotated[str | None, PrivateStateAttr]]
    # The id of the last message of previous runs.
    turnkeep_past: NotRequired[Annotated[str | None, PrivateStateAttr]]
    # This run's user messages, which `SummarizationMiddleware` may remove from the state.
    turnkeep_questions: NotRequired[Annotated[list[AnyMessage], PrivateStateAttr]]
    turnkeep_origin: NotRequired[Annotated[QuestionOrigin, PrivateStateAttr]]
    # None until the model has replied in this run.
    turnkeep_read: NotRequired[Annotated[RunRead | None, PrivateStateAttr]]
    turnkeep_caller: NotRequired[Annotated[Callable[[], RunnableConfig] | None, PrivateStateAttr, CallerConfig]]


class TurnkeepMiddleware(AgentMiddleware[TurnkeepState, Any]):
    """Each run must specify its ids: `{"configurable": {"user_id": ..., "thread_id": ...}}`."""

    state_schema = TurnkeepState

    def __init__(self, client: Client, **options: Unpack[MemoryOptions]) -> None:
        self._client, self._options = client, options

    def before_agent(self, state: TurnkeepState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return _record_run_start(state, find_input_origin(_get_checkpointed_config(state), state["messages"]))

    async def abefore_agent(self, state: TurnkeepState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return _record_run_start(state, await afind_input_origin(_get_checkpointed_config(state), state["messages"]))

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        read, request = self._add_memory(request)
        return _record_read(read, handler(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ExtendedModelResponse[Any]:
        read, request = await asyncio.to_thread(self._add_memory, request)
        return _record_read(read, await handler(request))

    def after_agent(self, state: TurnkeepState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        memory = self._open_memory(state)
        _, turn = _split_messages(state["messages"], state)
        if not turn:
            return None
        turn = _restore_questions(turn, state)
        # Another middleware may have answered without calling the model.
        read = state.get("turnkeep_read") or memory.start_run(turn, turn, state.get("turnkeep_origin"))[0]
        memory.store_turn(read, turn)
        return {"turnkeep_past": turn[-1].id, "turnkeep_input": None, "turnkeep_questions": []}

    async def aafter_agent(self, state: TurnkeepState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return await asyncio.to_thread(self.after_agent, state, runtime)

    def _open_memory(self, state: TurnkeepState) -> RunMemory:
        memory = RunMemory(self._client, self._options, get_config())
        if state.get("turnkeep_user", memory.user) != memory.user:
            raise BadRequest(
                "thread_id is checkpointed for another user. Use a separate thread_id for each user_id.",
                param="thread_id",
            )
        return memory

    def _add_memory(self, request: ModelRequest[Any]) -> tuple[RunRead, ModelRequest[Any]]:
        state = cast("TurnkeepState", request.state)
        memory, origin = self._open_memory(state), state.get("turnkeep_origin")
        prior_messages, turn = _split_messages(request.messages, state)
        validate_turn_size(turn)
        if read := state.get("turnkeep_read"):
            context = memory.read_context(read["turn_id"], turn, origin)
        else:
            read, context = memory.start_run(request.messages, turn, origin)
        system_message, prompt = build_prompt(
            context, [request.system_message, *request.messages], prior_messages, turn
        )
        return read, request.override(system_message=system_message, messages=prompt)


def _get_checkpointed_config(state: TurnkeepState) -> RunnableConfig:
    """Return the agent's config, or the calling node's if only that has a checkpointer."""
    get_caller_config = state.get("turnkeep_caller")
    return get_caller_config() if get_caller_config and not has_checkpointer(get_config()) else get_config()


def _record_run_start(state: TurnkeepState, origin: InputOrigin) -> dict[str, Any] | None:
    """With a checkpointer this must not fail, or the run's input would become part of the next run."""
    config = get_config()
    is_checkpointed = has_checkpointer(config)
    is_subgraph = "|" in config["configurable"]["checkpoint_ns"]
    step = config["metadata"]["langgraph_step"]
    boundaries = find_run_boundaries(
        state["messages"],
        previous_run_end_id=state.get("turnkeep_past"),
        failed_input_id=state.get("turnkeep_input"),
        has_previous_runs=is_checkpointed and ("turnkeep_input" in state or step >= _FIRST_STEP_OF_SECOND_RUN),
        has_parent_state=is_subgraph if is_checkpointed else state.get("turnkeep_caller") is not None,
        earlier_message_ids=origin.earlier_message_ids,
    )
    if boundaries is None:
        return None
    _, turn = split_messages(state["messages"], boundaries.previous_run_end_id, boundaries.before_turn_id)
    update = {
        "turnkeep_past": boundaries.previous_run_end_id,
        "turnkeep_before": boundaries.before_turn_id,
        "turnkeep_input": boundaries.input_id,
        "turnkeep_questions": list_input_messages(turn),
        "turnkeep_origin": {**origin.question, "received_at": (turn and origin.question["received_at"]) or time.time()},
        "turnkeep_read": None,
    }
    if "turnkeep_user" not in state and (user := config["configurable"].get("user_id")) is not None:
        update["turnkeep_user"] = str(user)
    return update


def _record_read(read: RunRead, response: ModelResponse[Any]) -> ExtendedModelResponse[Any]:
    mark_replies(response.result)
    return ExtendedModelResponse(response, Command(update={"turnkeep_read": read}))


def _split_messages(messages: Sequence[AnyMessage], state: TurnkeepState) -> tuple[list[AnyMessage], list[AnyMessage]]:
    return split_messages(messages, state.get("turnkeep_past"), state.get("turnkeep_before"))


def _restore_questions(turn: list[AnyMessage], state: TurnkeepState) -> list[AnyMessage]:
    """Replace a summary of `SummarizationMiddleware`, which may have erased text, with the questions it removed."""
    if turn[0].additional_kwargs.get("lc_source") != "summarization":
        return turn
    remaining_ids = {message.id for message in turn}
    return [message for message in state.get("turnkeep_questions", []) if message.id not in remaining_ids] + turn[1:]
