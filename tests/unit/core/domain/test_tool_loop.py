"""The later turns that are erased with a turn."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.api import build_assistant_message, build_tool_call_message, build_tool_result, build_user_message
from turnkeep_core.domain.messages import encode_messages
from turnkeep_core.domain.tool_rounds import ToolLoop
from turnkeep_core.domain.turns import Turn

QUESTION, REPLY = build_user_message("Question"), build_assistant_message("Reply")
CALL_A, CALL_B, CALLS_A_B = (build_tool_call_message(*call_ids) for call_ids in ("a", "b", "ab"))
RESULT_A, RESULT_B = build_tool_result("a"), build_tool_result("b")
CLEARED_RESULT_A = build_tool_result("a", "[…]")
FUNCTION_RESULT = {"role": "function", "name": "look_up", "content": "found"}


def build_turns(turn_messages, interval_seconds):
    return [
        Turn(seq, datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=seq * interval_seconds), False, messages)
        for seq, messages in enumerate(map(encode_messages, turn_messages), 1)
    ]


def list_round_seqs(turn_messages, interval_seconds):
    first_turn, *later_turns = build_turns(turn_messages, interval_seconds)
    tool_loop = ToolLoop(first_turn)
    return [turn.seq for turn in later_turns if tool_loop.add_turn(turn)]


@pytest.mark.parametrize("interval_seconds", [0, 1])
@pytest.mark.parametrize(
    ("turn_messages", "expected_seqs"),
    [
        pytest.param([[QUESTION, CALL_A], [RESULT_A, CALL_B], [RESULT_B, REPLY], [REPLY]], [2, 3], id="proxy"),
        pytest.param([[QUESTION], [CALL_A, RESULT_A], [CALL_B, RESULT_B], [REPLY], [REPLY]], [2, 3, 4], id="agent"),
        pytest.param([[QUESTION], [CALLS_A_B], [RESULT_A], [RESULT_B], [REPLY]], [2, 3, 4, 5], id="single messages"),
        pytest.param([[QUESTION, REPLY], [FUNCTION_RESULT, REPLY]], [2], id="deprecated function"),
        pytest.param([[QUESTION], [REPLY]], [], id="no tool"),
        pytest.param([[QUESTION, REPLY], [CALL_A, RESULT_A]], [], id="call after a complete reply"),
        pytest.param([[QUESTION, CALL_A], [QUESTION, CALL_B], [RESULT_B], [RESULT_A, REPLY]], [4], id="interleaved"),
        pytest.param([[QUESTION, CALL_A], [QUESTION, CALL_A], [RESULT_A, REPLY]], [], id="reused call id"),
        pytest.param([[QUESTION, CALL_A], [RESULT_A, QUESTION, CALL_B], [RESULT_B]], [], id="next question"),
    ],
)
def test_rounds_are_the_turns_that_continue_the_loop(turn_messages, expected_seqs, interval_seconds):
    assert list_round_seqs(turn_messages, interval_seconds) == expected_seqs


@pytest.mark.parametrize("messages", [[CALL_A, RESULT_A], [RESULT_A, CALL_A], [CALLS_A_B, RESULT_A, RESULT_B]])
def test_copy_without_the_last_message_is_not_a_round(messages):
    assert list_round_seqs([messages, messages[:-1]], interval_seconds=0) == []


@pytest.mark.parametrize(
    ("messages", "expected_messages"),
    [
        pytest.param([RESULT_A, RESULT_B, QUESTION, REPLY], [CLEARED_RESULT_A, QUESTION, REPLY], id="reminder"),
        pytest.param([build_tool_result("a", "Final result processed."), QUESTION], [QUESTION], id="structured output"),
        pytest.param([RESULT_A, REPLY, QUESTION, REPLY], [QUESTION, REPLY], id="final reply"),
        pytest.param([QUESTION, RESULT_A, REPLY], [QUESTION, REPLY], id="result after the user message"),
        pytest.param([QUESTION, CALL_A, RESULT_A], [QUESTION, CALL_A, RESULT_A], id="reused call id"),
        pytest.param([build_tool_result("c"), QUESTION], [build_tool_result("c"), QUESTION], id="another loop"),
    ],
)
def test_turn_with_a_user_message_loses_only_the_messages_of_the_loop(messages, expected_messages):
    first_turn, turn = build_turns([[QUESTION, CALLS_A_B], messages], interval_seconds=1)
    assert [message.to_dict() for message in ToolLoop(first_turn).remove_loop_messages(turn)] == expected_messages
