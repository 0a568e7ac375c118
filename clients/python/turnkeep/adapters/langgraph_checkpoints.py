"""Finds when a run's input entered a checkpointed thread, and which messages the thread already had.

LangGraph has no public API that gives a node its checkpointer, so this module reads LangGraph's private keys.
"""

import asyncio
import re
import time
from collections.abc import Callable, Container, Generator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple, TypeAlias, TypedDict, TypeVar, cast

from langchain_core.messages import AnyMessage, BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.config import get_config
from langgraph.constants import START
from langgraph.managed.base import ManagedValue

from turnkeep.adapters.langchain_history import list_last_questions

_CHECKPOINTER_KEY = "__pregel_checkpointer"
_DURABILITY_KEY = "__pregel_durability"
_STOP_CHANNELS = ("__error__", "__interrupt__")
_COMMAND_TASK_ID = "00000000-0000-0000-0000-000000000000"  # of the writes of a `Command` that resumes a run
_INPUT_SOURCES = ("input", "update")
_TASK_ID_PATTERN = re.compile(r":[^|]*")  # in a checkpoint namespace
# LangGraph saves a checkpoint in the background, while its nodes run. These delays add up to 2 seconds.
_SAVE_POLL_DELAYS_SECONDS = [0.002 * 2**exponent for exponent in range(10)]

_T = TypeVar("_T")
# Yields the config of each checkpoint to load, or a delay in seconds.
_Search: TypeAlias = Generator[RunnableConfig | float, CheckpointTuple | None, _T]


class QuestionOrigin(TypedDict):
    """Checkpointers persist it, so renaming a key would break existing threads."""

    received_at: float | None  # a Unix time; None if the question is new
    # If a node built the question, its message id changes in a replay. `key`, its position in the run, does not.
    key: str | None
    replayed_at: float | None  # the Unix time at which the replay of such a question's run started


class InputOrigin(NamedTuple):
    question: QuestionOrigin
    earlier_message_ids: Container[str | None] | None  # None if no checkpoint precedes the question
    state_message_ids: Container[str | None] = ()  # of the running step's checkpoint
    is_traced: bool = False  # the checkpoints reach back to the input that the question derives from
    # If a node built the question from that input, the messages that existed when the input arrived.
    input_message_ids: Container[str | None] | None = None


class CallerConfig(ManagedValue[Callable[[], RunnableConfig] | None]):
    """A state value that returns the config of the checkpointed node that called this graph, if there is one.

    A node that passes a `thread_id` hides its config from the graph's nodes. LangGraph evaluates a managed value
    outside those nodes, where that config is still current. The function keeps it out of traces of the state.
    """

    @staticmethod
    def get(scratchpad: object) -> Callable[[], RunnableConfig] | None:
        with suppress(RuntimeError):  # the caller is not a runnable
            if has_checkpointer(config := get_config()):
                return lambda: config
        return None


def has_checkpointer(config: RunnableConfig) -> bool:
    return isinstance(config.get("configurable", {}).get(_CHECKPOINTER_KEY), BaseCheckpointSaver)


def find_input_origin(config: RunnableConfig, messages: Sequence[AnyMessage]) -> InputOrigin:
    """Return the origin of the last user message, in the root graph of the node whose config is `config`."""
    search, saved = _find_origin(config, messages), None
    while True:
        try:
            step = search.send(saved)
        except StopIteration as stop:
            return cast("InputOrigin", stop.value)
        if isinstance(step, float):
            time.sleep(step)
        else:
            saved = config["configurable"][_CHECKPOINTER_KEY].get_tuple(step)


async def afind_input_origin(config: RunnableConfig, messages: Sequence[AnyMessage]) -> InputOrigin:
    search, saved = _find_origin(config, messages), None
    while True:
        try:
            step = search.send(saved)
        except StopIteration as stop:
            return cast("InputOrigin", stop.value)
        if isinstance(step, float):
            await asyncio.sleep(step)
        else:
            saved = await config["configurable"][_CHECKPOINTER_KEY].aget_tuple(step)


def _find_origin(config: RunnableConfig, messages: Sequence[AnyMessage]) -> _Search[InputOrigin]:
    origin = InputOrigin(QuestionOrigin(received_at=None, key=None, replayed_at=None), None)
    if not has_checkpointer(config):
        return origin
    questions = list_last_questions(messages)
    saved = current = yield from _load_current_checkpoint(config)
    if saved is None:
        saved = yield _build_checkpoint_config(config, None)
    # After a failed run, a node that replaces the new question with its own passes that run's question too.
    if saved and (_has_other_question(saved, questions) if current else _has_stopped_task(saved)):
        questions = questions[:1]

    contents = _index_messages(saved) if saved else {}
    question = next((item for item in questions if item.id in contents), None)
    first, forks = current, []  # `first` becomes the first checkpoint that has `question`
    while saved and question and _index_messages(saved).get(question.id) == question.content:
        origin.question["received_at"] = _get_time(saved)
        forks += [saved] if _get_source(saved) == "fork" else []
        first, saved = saved, (yield from _load_parent(saved))
    origin = origin._replace(earlier_message_ids=_index_messages(saved).keys() if saved else None)
    if current is None or first is None:
        return origin
    origin = origin._replace(state_message_ids=contents.keys())
    if question and (_get_source(first) in _INPUT_SOURCES or (saved and _is_resumed(saved))):
        origin.question["key"] = None if question is questions[0] else question.id  # a node has appended a message
        return origin._replace(is_traced=True)
    return (yield from _trace_built_question(origin, first, forks, "" if question else _describe_task(config)))


def _trace_built_question(
    origin: InputOrigin, start: CheckpointTuple, forks: list[CheckpointTuple], task: str
) -> _Search[InputOrigin]:
    """Extend `origin` by walking from `start` to the last input, which is a run's, an update or a resumption.

    `task` describes the running task if that built the question, and is empty if the state has the question.
    """
    saved = child = start
    step_count = 0
    while _get_source(saved) not in _INPUT_SOURCES and not (step_count and _is_resumed(saved)):
        if _get_source(saved) == "fork":
            forks = [*forks, saved]
        else:
            step_count += 1
        parent = yield from _load_parent(saved)
        if parent is None or parent.metadata["step"] != saved.metadata["step"] - 1:
            return origin  # the checkpoints in between were pruned, or never saved
        child, saved = saved, parent

    # A resumed checkpoint has the time of its interrupt, not that of the value that resumed it.
    received_at = _get_time(saved if _get_source(saved) in _INPUT_SOURCES else child)
    may_be_new = bool(task) and _is_resumed(start)
    question = QuestionOrigin(
        received_at=None if may_be_new else received_at,
        key=f"{saved.checkpoint['id']} {step_count} {task}",
        replayed_at=_get_time(forks[0]) if forks else None,
    )
    input_message_ids = None if may_be_new else _index_messages(saved).keys()
    return origin._replace(question=question, is_traced=True, input_message_ids=input_message_ids)


def _load_current_checkpoint(config: RunnableConfig) -> _Search[CheckpointTuple | None]:
    checkpoint_config = _build_checkpoint_config(config, config["configurable"].get("checkpoint_map", {}).get(""))
    saved = yield checkpoint_config
    if config["configurable"].get(_DURABILITY_KEY) != "exit":
        for delay_seconds in _SAVE_POLL_DELAYS_SECONDS:
            if saved:
                break
            yield delay_seconds
            saved = yield checkpoint_config
    return saved


def _load_parent(saved: CheckpointTuple) -> _Search[CheckpointTuple | None]:
    return (yield saved.parent_config) if saved.parent_config else None


def _build_checkpoint_config(config: RunnableConfig, checkpoint_id: str | None) -> RunnableConfig:
    """Without `checkpoint_id`, the config selects the root graph's newest checkpoint."""
    thread_id = config["configurable"]["thread_id"]
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}}


def _describe_task(config: RunnableConfig) -> str:
    """Distinguish the tasks of one step of the root graph, without their ids, which change in a replay."""
    metadata = config.get("metadata", {})
    node_path = _TASK_ID_PATTERN.sub("", metadata.get("langgraph_checkpoint_ns", ""))
    subgraph_step = metadata.get("langgraph_step") if "|" in node_path else None
    return repr([node_path, subgraph_step, metadata.get("langgraph_path")])


def _get_source(saved: CheckpointTuple) -> str | None:
    return saved.metadata.get("source")


def _get_time(saved: CheckpointTuple) -> float:
    return datetime.fromisoformat(saved.checkpoint["ts"]).timestamp()


def _is_resumed(saved: CheckpointTuple) -> bool:
    writes = saved.pending_writes or ()
    return any(task_id == _COMMAND_TASK_ID or channel == "__interrupt__" for task_id, channel, _ in writes)


def _has_stopped_task(saved: CheckpointTuple) -> bool:
    return any(channel in _STOP_CHANNELS for _, channel, _ in saved.pending_writes or ())


def _has_other_question(saved: CheckpointTuple, questions: Sequence[AnyMessage]) -> bool:
    """Whether, in the checkpoint, a user message that is not among `questions` directly follows one that is."""
    ids = {question.id for question in questions if question.id}
    return any(
        message.id in ids and next_message.type == "human" and next_message.id not in ids
        for messages in _list_message_channels(saved)
        for message, next_message in pairwise(messages)
    )


def _index_messages(saved: CheckpointTuple) -> dict[str | None, object]:
    """Return the contents of the checkpoint's messages by id."""
    return {item.id: item.content for messages in _list_message_channels(saved) for item in messages if item.id}


def _list_message_channels(saved: CheckpointTuple) -> list[list[BaseMessage]]:
    """Return the messages of each value in the checkpoint's state and in its pending input."""
    values = saved.checkpoint["channel_values"]
    pending_input = values[START] if isinstance(values.get(START), dict) else {}
    return [
        [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, BaseMessage)]
        for value in (*values.values(), *pending_input.values())
    ]
