"""The steps of an interleaving, their seeded generation, and the shrinking of a list that fails.

A step selects its subject by an index modulo the number of candidates, and does nothing if there is none. Any sublist
of a step list is therefore valid.
"""

import random
from dataclasses import dataclass, fields, replace
from typing import Literal

CONVERSATIONS = ("a", "b")

type Ending = Literal["reply", "tool_call", "provider_error", "provider_break", "early_disconnect", "late_disconnect"]
# Chat Completions, or one of the Responses API's ways to send history.
type RequestFormat = Literal["chat", "items", "item_references", "previous_response_id"]

_FORMAT_MIXES = (
    ["chat"],
    ["chat"],
    ["items"],
    ["item_references"],
    ["previous_response_id"],
    ["chat", "items", "item_references", "previous_response_id"],
)


class _Step:
    def get_options(self):
        """Return the fields that differ from their defaults."""
        return [field for field in fields(self) if getattr(self, field.name) != field.default]

    def __repr__(self):
        arguments = ", ".join(f"{field.name}={getattr(self, field.name)!r}" for field in self.get_options())
        return f"{type(self).__name__}({arguments})"


@dataclass(frozen=True, repr=False)
class Send(_Step):
    """Send a new request. If `ending` is None, it stalls at the provider until a `Finish` step."""

    kind: Literal["question", "repeated_text", "tool_result", "regeneration", "edit"] = "question"
    conversation: str = "a"
    index: int = 0  # of the turn or tool call, from the newest
    format: RequestFormat = "chat"
    has_history: bool = False
    has_erased_question: bool = False  # a question follows the last erased one, which is resent without its reply
    has_turn_id: bool = False
    has_key: bool = False
    is_stream: bool = False
    has_retry_header: bool = False  # the first attempt never reached the gateway
    ending: Ending | None = "reply"


@dataclass(frozen=True, repr=False)
class Retry(_Step):
    """Send an earlier request again, whether it stalled, failed, or succeeded with a response that was lost."""

    index: int = 0  # from the newest
    has_retry_header: bool = False
    ending: Ending | None = "reply"


@dataclass(frozen=True, repr=False)
class Finish(_Step):
    index: int = 0  # of the stalled attempt, from the newest
    ending: Ending = "reply"


@dataclass(frozen=True, repr=False)
class Erase(_Step):
    scope: Literal["turn", "erased_turn", "later_turns", "all_turns", "conversation", "user"] = "turn"
    conversation: str = "a"
    index: int = 0  # of the turn, from the newest


@dataclass(frozen=True, repr=False)
class Summarize(_Step):
    """Wait for the user's summaries, so that later prompts contain them."""


def generate_steps(seed, step_count):
    generator = random.Random(seed)
    # Each seed has its own mix, so that some runs use a header on every request and others never do.
    history_rate, turn_id_rate, key_rate = (generator.choice([0, 0.5, 0.5, 1]) for _ in range(3))
    erasure_weight, repeated_text_weight = generator.choice([0, 2, 5]), generator.choice([0, 0, 3, 12])
    formats = _FORMAT_MIXES[seed % len(_FORMAT_MIXES)]

    def choose_weighted_option(**weights):
        return generator.choices(list(weights), list(weights.values()))[0]

    def choose_flag(probability):
        return generator.random() < probability

    def choose_index():
        return generator.choices(range(4), [12, 4, 2, 1])[0]

    def choose_ending(stall_rate):
        ending = choose_weighted_option(
            reply=10, tool_call=3, provider_error=1, provider_break=2, early_disconnect=1, late_disconnect=1
        )
        return None if choose_flag(stall_rate) else ending

    def generate_step():
        conversation = choose_weighted_option(a=5, b=1)
        match choose_weighted_option(send=20, retry=6, finish=8, erase=erasure_weight, summarize=0.2):
            case "send":
                return Send(
                    kind=choose_weighted_option(
                        question=6, repeated_text=repeated_text_weight, tool_result=4, regeneration=5, edit=2
                    ),
                    conversation=conversation,
                    index=choose_index(),
                    format=generator.choice(formats),
                    has_history=choose_flag(history_rate),
                    has_turn_id=choose_flag(turn_id_rate),
                    has_key=choose_flag(key_rate),
                    is_stream=choose_flag(0.7),
                    has_retry_header=choose_flag(0.1),
                    ending=choose_ending(0.4),
                )
            case "retry":
                return Retry(choose_index(), choose_flag(0.5), choose_ending(0.3))
            case "finish":
                return Finish(choose_index(), choose_ending(0))
            case "erase":
                scope = choose_weighted_option(
                    turn=8, erased_turn=2, later_turns=2, all_turns=1, conversation=1, user=1
                )
                return Erase(scope, conversation, choose_index())
        return Summarize()

    return [generate_step() for _ in range(step_count)]


async def shrink_steps(steps, is_failing):
    """Remove steps and options from `steps` for as long as `await is_failing(steps)` stays true."""
    previous_steps = None
    while steps != previous_steps:
        previous_steps = steps
        for index in reversed(range(len(steps))):
            if await is_failing(candidate := steps[:index] + steps[index + 1 :]):
                steps = candidate
        for index in range(len(steps)):
            for field in steps[index].get_options():
                simpler_step = replace(steps[index], **{field.name: field.default})
                if await is_failing(candidate := [*steps[:index], simpler_step, *steps[index + 1 :]]):
                    steps = candidate
    return steps
