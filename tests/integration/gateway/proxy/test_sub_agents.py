"""A sub-agent's turns between the rounds of a tool loop neither reject the loop nor separate a call from its result."""

import pytest

from tests.integration.gateway.proxy.chat_client import assert_rejected
from tests.integration.gateway.proxy.responses.responses_client import (
    build_call_output,
    create_response,
    get_last_texts,
    list_output_items,
    list_turn_texts,
)
from tests.integration.gateway.proxy.test_tool_rounds import enqueue_tool_calls
from tests.support.api import build_tool_call_message, build_tool_result, build_user_message, get_contents


@pytest.mark.parametrize("history", ["none", "resent", "previous_response_id", "conversation"])
async def test_loop_continues_after_the_turns_of_a_sub_agent(api, chat, provider, history):
    items, fields = [], {"conversation": "chat"} if history == "conversation" else {}

    async def send_input(item):
        items.append(item)
        response = await create_response(chat, *(items if history in ("resent", "conversation") else [item]), **fields)
        if history == "resent":
            items.extend(list_output_items(response))
        elif history == "previous_response_id":
            fields["previous_response_id"] = response.id

    await send_input("q0")
    enqueue_tool_calls(provider, "a")
    await send_input("q1")
    await create_response(chat, "task a")
    enqueue_tool_calls(provider, "b")
    await send_input(build_call_output("a", "t1"))
    assert get_last_texts(provider)[-3:] == ["q1", None, "t1"]

    await create_response(chat, "task b")
    await send_input(build_call_output("b", "t2"))
    await send_input("q2")
    assert get_last_texts(provider)[-7:] == ["q1", None, "t1", None, "t2", "Noted.", "q2"]
    assert get_last_texts(provider).count("q1") == 1
    assert await list_turn_texts(api) == [
        ["q0", "Noted."],
        ["q1", None],
        ["task a", "Noted."],
        ["t1", None],
        ["task b", "Noted."],
        ["t2", "Noted."],
        ["q2", "Noted."],
    ]


async def test_call_is_sent_even_if_the_sub_agent_fills_the_window(api, chat, provider):
    await api.update_settings(context_tokens=100, summary_every=100)
    enqueue_tool_calls(provider, "a")
    await chat.send_messages("q1")
    for _ in range(3):
        await api.append_exchange("word " * 100)
    await chat.send_messages(build_tool_result("a"))
    assert get_last_texts(provider)[-3:] == ["q1", None, "found"]


async def test_context_keeps_a_call_adjacent_to_its_result(api):
    await api.append_turn(build_user_message("q1"), build_tool_call_message("a"))
    await api.append_exchange("task")
    context = await api.get_context(input=[build_tool_result("a")])
    assert get_contents(context["messages"]) == ["task", "Noted.", "q1", None, "found"]


async def test_second_output_for_a_call_that_later_responses_follow_is_stale(chat, provider):
    enqueue_tool_calls(provider, "a")
    first = await create_response(chat, "q1")
    second = await create_response(chat, build_call_output("a"), previous_response_id=first.id)
    await create_response(chat, "q2", previous_response_id=second.id)
    request = create_response(chat, build_call_output("a"), previous_response_id=first.id)
    await assert_rejected(request, "stale_previous_response")


async def test_new_question_with_the_id_of_an_unanswered_call_is_an_edit(api, chat, provider):
    headers = {"X-Turn-Id": "outer"}
    enqueue_tool_calls(provider, "a")
    await chat.send_messages("q1", headers=headers)
    await chat.send_messages("q2", headers=headers)
    await assert_rejected(chat.send_messages(build_tool_result("a"), headers=headers), "erased_since_read")
    assert await list_turn_texts(api) == [["q2", "Noted."]]
