"""Seeded interleavings of chat requests and erasures obey the write rules.

`WRITE_MODEL_SEEDS=100:3000` runs that range of seeds instead of the default one.
"""

import os

import pytest

from tests.integration.gateway.proxy.model.driver import DeferredScript, Driver
from tests.integration.gateway.proxy.model.reference_model import RuleViolationError
from tests.integration.gateway.proxy.model.steps import Erase, Finish, Retry, Send, generate_steps, shrink_steps

SEEDS = range(*map(int, os.environ.get("WRITE_MODEL_SEEDS", "0:30").split(":")))
STEP_COUNT = 24

# Interleavings that few seeds reach.
SCENARIOS = {
    "stalled stream that ends after its retry and another turn": [
        Send(has_turn_id=True, is_stream=True, ending=None),
        Retry(),
        Send(),
        Finish(ending="early_disconnect"),
    ],
    "repeated text whose first attempt is lost": [
        Send(kind="repeated_text"),
        Send(kind="repeated_text", has_retry_header=True),
    ],
    "overlapping regenerations": [Send(), Send(), Send(kind="regeneration", ending=None), Send(kind="regeneration")],
    "turn erased during its regeneration": [Send(), Send(), Send(kind="regeneration", ending=None), Erase()],
    "stalled attempt after its retry was erased": [Send(ending=None), Retry(), Erase()],
    "stalled attempt after its retry by turn id was erased": [Send(has_turn_id=True, ending=None), Retry(), Erase()],
    "resent question that is erased during the reply": [
        Send(ending="tool_call"),
        Send(has_history=True, ending=None),
        Erase(),
    ],
    "repeated text during the regeneration of an equal turn": [
        Send(),
        Send(kind="repeated_text", has_retry_header=True),
        Send(kind="repeated_text", ending=None),
        Send(kind="regeneration"),
    ],
    "retry of an interrupted turn after its edit": [
        Send(has_turn_id=True, is_stream=True, ending="early_disconnect"),
        Send(kind="edit", has_turn_id=True),
        Retry(index=1, has_retry_header=True),
    ],
    "regeneration of a reply whose tool round has previous replies": [
        Send(),
        Send(ending="tool_call"),
        Send(kind="tool_result"),
        Retry(),
        Send(kind="regeneration"),
    ],
    "tool round during the regeneration of an earlier turn": [
        Send(has_turn_id=True),
        Send(kind="regeneration", has_turn_id=True, ending=None),
        Send(ending="tool_call"),
        Send(kind="tool_result", ending=None),
        Finish(index=1),
    ],
    "regeneration of a turn that the tool round of another follows": [
        Send(ending="tool_call"),
        Send(has_turn_id=True),
        Send(kind="regeneration", has_turn_id=True, ending=None),
        Send(kind="tool_result"),
    ],
    "regeneration that a detached tool round overtakes": [
        Send(has_turn_id=True, ending="tool_call"),
        Send(kind="regeneration", has_turn_id=True, ending=None),
        Send(),
        Send(kind="tool_result"),
    ],
    "first turn erased during its regeneration": [Send(), Send(kind="regeneration", ending=None), Erase()],
    "unseen turn erased during a request with a turn id": [Send(has_turn_id=True, ending=None), Send(), Erase()],
    "unrecorded retry after the erasure of another turn": [Send(), Erase(), Send(has_retry_header=True)],
    "two questions after an unanswered one": [
        Send(is_stream=True, ending="early_disconnect"),
        Send(has_history=True, ending=None),
        Send(has_history=True),
    ],
    "retry with a key of an unanswered question that a later request has resent": [
        Send(has_key=True, is_stream=True, ending="early_disconnect"),
        Send(has_history=True),
        Retry(index=1),
    ],
    "question after an unanswered one whose retry completes first": [
        Send(is_stream=True, ending="early_disconnect"),
        Retry(ending=None),
        Send(has_history=True, ending=None),
        Finish(index=1),
    ],
    "tool round after the response to a sub-agent": [
        Send(format="previous_response_id", ending="tool_call"),
        Send(format="previous_response_id"),
        Send(kind="tool_result", format="previous_response_id"),
    ],
    **{
        f"question that is resent without its reply after erasing the {scope}": [
            Send(),
            Erase(scope),
            Send(has_erased_question=True, is_stream=True, ending="early_disconnect"),
            Retry(),
        ]
        for scope in ("turn", "conversation", "user")
    },
}


@pytest.fixture
async def find_violation(api, provider, monkeypatch):
    """Return a function that runs steps, and returns the first violation with a trace of the run, or None."""
    monkeypatch.setattr(provider, "chat", DeferredScript())
    await api.update_settings(summary_every=100)  # so that only a `Summarize` step changes a summary

    async def run_steps(steps):
        driver = Driver(api, provider.chat)
        try:
            await driver.run_steps(steps)
        except RuleViolationError as violation:
            violation.add_note("\n".join(driver.trace))
            return violation
        return None

    return run_steps


@pytest.mark.parametrize("seed", SEEDS)
async def test_interleaving_obeys_write_rules(find_violation, seed):
    steps = generate_steps(seed, STEP_COUNT)
    if violation := await find_violation(steps):
        shortest_steps = await shrink_steps(steps, find_violation)
        violation = await find_violation(shortest_steps) or violation
        violation.add_note(f"Seed {seed}, shrunk to {shortest_steps}")
        raise violation


@pytest.mark.parametrize("name", SCENARIOS)
async def test_scenario_obeys_write_rules(find_violation, name):
    if violation := await find_violation(SCENARIOS[name]):
        raise violation
