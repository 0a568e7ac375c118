"""A tool loop cannot continue after the erasure of its question, whichever interface stored it."""

import json

import pytest

from tests.integration.gateway.proxy.chat_client import assert_rejected
from tests.integration.gateway.proxy.responses.responses_client import list_turn_texts
from tests.integration.gateway.proxy.test_tool_rounds import build_round, enqueue_tool_calls
from tests.support.api import CONVERSATION_PATH, USER_PATH, build_tool_result, build_user_message
from tests.support.commands import run_in_process

ERASED_PATHS = [USER_PATH, CONVERSATION_PATH, f"{CONVERSATION_PATH}/turns/1"]
LOOP = [build_user_message("secret"), *build_round("a")]


@pytest.mark.parametrize("erased_path", ERASED_PATHS)
@pytest.mark.parametrize("stored_count", [2, 3], ids=["call", "call and result"])
async def test_round_is_rejected_if_its_appended_call_was_erased(api, chat, erased_path, stored_count):
    await api.append_turn(*LOOP[:stored_count])
    await api.request_json("DELETE", erased_path)
    await assert_rejected(chat.send_messages(*LOOP), "erased_since_read")
    assert await api.list_turns() == []


async def test_round_is_rejected_if_its_imported_call_was_erased(api, stack, chat, tmp_path):
    path = tmp_path / "history.jsonl"
    path.write_text(json.dumps({"user": "ann", "conversation": "chat", "messages": LOOP[:2]}))
    await run_in_process(stack, "import", str(path), api=api)
    await api.request_json("DELETE", CONVERSATION_PATH)
    await assert_rejected(chat.send_messages(*LOOP), "erased_since_read")


async def test_round_continues_an_appended_call(api, chat):
    await api.append_turn(*LOOP[:2])
    await chat.send_messages(*LOOP)
    assert await list_turn_texts(api) == [["secret", None], ["found", "Noted."]]


@pytest.mark.parametrize("turns", [[LOOP], [LOOP[:2], LOOP[2:]]], ids=["one turn", "two turns"])
async def test_loop_that_reuses_the_id_of_an_answered_call_keeps_its_question(api, chat, turns):
    for messages in turns:
        await api.append_turn(*messages)
    await chat.send_messages("Another question?", *build_round("a"))
    assert (await list_turn_texts(api))[-1] == ["Another question?", None, "found", "Noted."]


@pytest.mark.parametrize("resends_history", [False, True])
@pytest.mark.parametrize("round_count", [1, 2])
async def test_round_after_an_inserted_user_message_is_rejected(api, chat, provider, resends_history, round_count):
    async def send_round(call_id, *inserted_messages):
        history.extend([*build_round(call_id), *inserted_messages])
        await chat.send_messages(*(history if resends_history else [build_tool_result(call_id), *inserted_messages]))

    history = ["secret"]
    enqueue_tool_calls(provider, "a", *"bc"[:round_count])
    await chat.send_messages("secret")
    await send_round("a", "Reminder.")
    if round_count == 2:
        await send_round("b")
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/1")
    await assert_rejected(send_round("bc"[round_count - 1]), "erased_since_read")


async def test_question_after_a_structured_output_starts_its_own_loop(api, chat, provider):
    enqueue_tool_calls(provider, "a", "b")
    await chat.send_messages("secret")
    await chat.send_messages(build_tool_result("a", "Final result processed."), "Next question?")
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/1")
    await chat.send_messages(build_tool_result("b"))
    assert (await list_turn_texts(api))[-1] == ["found", "Noted."]


@pytest.mark.parametrize("resends_history", [False, True])
async def test_question_after_an_erased_structured_output_is_stored_alone(api, chat, provider, resends_history):
    enqueue_tool_calls(provider, "a")
    await chat.send_messages("secret")
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/1")
    history = LOOP[:2] if resends_history else []
    await chat.send_messages(*history, build_tool_result("a", "Final result processed."), "Next question?")
    assert await list_turn_texts(api) == [["Next question?", "Noted."]]
