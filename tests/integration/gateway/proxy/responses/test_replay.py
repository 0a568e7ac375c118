"""Resent and stored items neither duplicate a turn, nor restore erased text, nor make the provider reject a prompt."""

import json

import openai
import pytest

from tests.integration.gateway.proxy.responses.responses_client import (
    REASONING_FIELDS,
    WEB_SEARCH_ITEM,
    build_call_output,
    build_references,
    create_response,
    get_last_body,
    get_last_texts,
    list_output_items,
    list_turn_texts,
)
from tests.support.api import CONVERSATION_PATH, build_user_message
from tests.support.provider import Reply, build_tool_call


async def send_growing_history(chat, inputs):
    """Send each prefix of `inputs` without replies, as the AI SDK does with `conversation`."""
    for count in range(1, len(inputs) + 1):
        await create_response(chat, *inputs[:count], conversation="chat")


async def list_stored_inputs(api):
    return [texts[:-1] for texts in await list_turn_texts(api)]


@pytest.mark.parametrize(
    ("last_question", "expected_inputs"), [("q2", [["q1"], ["q2"]]), ("edited", [["q1"], ["q2"], ["edited"]])]
)
async def test_history_without_replies_is_regenerated_or_edited(api, chat, provider, last_question, expected_inputs):
    provider.chat.enqueue("r1", Reply(None, [build_tool_call("look_up", id="a")]))
    await send_growing_history(chat, ["q1", "q2", build_call_output("a")])
    await create_response(chat, "q1", last_question, conversation="chat")
    assert [texts for texts in await list_stored_inputs(api) if texts != ["found"]] == expected_inputs


@pytest.mark.parametrize(
    ("erased_path", "expected_texts"),
    [("turns/1", ["q2", "q3"]), ("turns/2", ["q1", "q3"]), ("turns/3", ["q1", "q2"]), ("turns", [])],
)
async def test_history_without_replies_does_not_restore_erased_turns(api, chat, erased_path, expected_texts):
    await send_growing_history(chat, ["q1", "q2", "q3"])
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/{erased_path}")
    await create_response(chat, "q1", "q2", "q3", "q4", conversation="chat")
    await create_response(chat, "q1", "q2", "q3", "q4", "q5", conversation="chat")
    assert await list_stored_inputs(api) == [[text] for text in (*expected_texts, "q4", "q5")]


async def test_repeated_preamble_is_not_resent_history(api, chat):
    for question in ("q1", "q2", "q2"):
        await create_response(chat, "preamble", question, conversation="chat")
    assert await list_stored_inputs(api) == [["preamble", question] for question in ("q1", "q2", "q2")]


@pytest.mark.parametrize("refers_to_items", [False, True])
async def test_reasoning_that_may_restate_an_erased_turn_is_not_replayed(api, chat, provider, refers_to_items):
    await create_response(chat, "zebra")
    provider.chat.enqueue(Reply("r2", fields={"reasoning_content": "They said zebra."}, items=[WEB_SEARCH_ITEM]))
    second = await create_response(chat, "q2")
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/1")

    history = ["q2", *build_references(second)] if refers_to_items else []
    await create_response(chat, *history, "q3")
    assert get_last_texts(provider) == ["q2", "r2", "q3"]
    assert "zebra" not in json.dumps(get_last_body(provider))
    assert len(provider.chat.calls) == 3


async def test_reasoning_of_client_and_of_open_tool_loop_is_kept_after_erasure(api, chat, provider):
    await create_response(chat, "q1")
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/1")
    provider.chat.enqueue(Reply(None, [build_tool_call("look_up", id="a")], REASONING_FIELDS))
    call_items = list_output_items(await create_response(chat, "q2"))
    tool_loop = [build_user_message("q2"), *call_items, build_call_output("a")]

    reply = await create_response(chat, build_call_output("a"))
    assert get_last_body(provider)["input"] == tool_loop
    await create_response(chat, *tool_loop, *list_output_items(reply), "q3")
    assert get_last_body(provider)["input"][: len(tool_loop)] == tool_loop


@pytest.mark.parametrize("refers_to_items", [False, True])
async def test_reasoning_without_payload_is_not_replayed(chat, provider, refers_to_items):
    provider.chat.enqueue(Reply("r1", items=[{"type": "reasoning", "summary": []}]))
    first = await create_response(chat, "q1")
    await create_response(chat, *(["q1", *build_references(first)] if refers_to_items else []), "q2")
    assert get_last_texts(provider) == ["q1", "r1", "q2"]
    assert len(provider.chat.calls) == 2


async def test_item_id_of_two_stored_replies_is_sent_once(chat, provider):
    provider.chat.responder = lambda call: Reply("Noted.", items=[WEB_SEARCH_ITEM | {"id": "ws_0"}])
    for text in ("q1", "q2", "q3"):
        await create_response(chat, text)
    assert len(provider.chat.calls) == 3


async def test_resent_reply_without_message_continues_its_turn(api, chat, provider):
    provider.chat.enqueue(Reply(None, fields=REASONING_FIELDS, items=[WEB_SEARCH_ITEM]), "r1")
    first = await create_response(chat, "q1")
    await create_response(chat, "q1", *list_output_items(first))
    assert get_last_body(provider)["input"] == [build_user_message("q1"), *list_output_items(first)]
    assert await list_turn_texts(api) == [["q1", "[web_search_call]", "r1"]]


async def test_call_output_after_user_message_follows_its_stored_call(chat, provider):
    provider.chat.enqueue(Reply(None, [build_tool_call("look_up", id="a")]))
    first = await create_response(chat, "q1")
    await create_response(chat, "q2", build_call_output("a"), previous_response_id=first.id)
    assert get_last_texts(provider) == ["q1", None, "found", "q2"]


async def test_reference_without_id_is_rejected(chat):
    with pytest.raises(openai.BadRequestError, match=r"input\[0\]\.id must be a non-empty string"):
        await create_response(chat, {"type": "item_reference"}, "q1")


async def test_message_with_null_type_is_a_message(api, chat, provider):
    provider.chat.enqueue("r1")
    await create_response(chat, build_user_message("q1") | {"type": None})
    assert await list_turn_texts(api) == [["q1", "r1"]]
