"""Turnkeep holds the Responses API's state: `previous_response_id`, `conversation` and `item_reference`."""

import openai
import pytest

from tests.integration.gateway.proxy.chat_client import REPLY_CHUNKS, assert_rejected
from tests.integration.gateway.proxy.responses.responses_client import (
    REASONING_FIELDS,
    TOOLS,
    WEB_SEARCH_ITEM,
    build_call_output,
    build_references,
    create_response,
    get_last_body,
    get_last_texts,
    list_output_items,
    list_turn_texts,
)
from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path, build_user_message, get_contents
from tests.support.provider import Reply, build_tool_call
from tests.support.waiting import wait_until

READ_HEADERS = {"X-Memory": "read"}
WITHOUT_CONVERSATION_HEADER = {"X-Conversation-Id": openai.omit}


async def create_chain(chat, provider, turn_count):
    """Send `q1` to `qN`, each with the previous response's id and its own turn id. Return the responses."""
    responses = []
    for number in range(1, turn_count + 1):
        provider.chat.enqueue(f"r{number}")
        fields = {"previous_response_id": responses[-1].id} if responses else {}
        responses.append(await create_response(chat, f"q{number}", headers={"X-Turn-Id": f"t{number}"}, **fields))
    return responses


async def test_previous_response_id_is_resolved_and_provider_stores_nothing(api, chat, provider, stream):
    provider.chat.enqueue(Reply("r1", fields=REASONING_FIELDS, items=[WEB_SEARCH_ITEM]), "r2")
    first = await create_response(chat, "q1", stream=stream, store=True)
    second = await create_response(chat, "q2", stream=stream, previous_response_id=first.id)

    first_turn, _ = await api.list_turns()
    output = first_turn["messages"][1]["turnkeep_items"]
    assert [item["id"] for item in output] == [item.id for item in first.output]
    assert get_last_body(provider)["input"] == [build_user_message("q1"), *output, build_user_message("q2")]
    assert "previous_response_id" not in get_last_body(provider)
    assert [call.body["store"] for call in provider.chat.calls] == [False, False]
    assert second.previous_response_id == first.id


async def test_previous_response_id_adds_window_despite_client_history_mode(chat, provider):
    (first,) = await create_chain(chat, provider, 1)
    await create_response(chat, "q2", previous_response_id=first.id, headers={"X-History": "client"})
    assert get_last_texts(provider) == ["q1", "r1", "q2"]


async def test_lone_call_output_follows_its_stored_call(api, chat, provider, stream):
    provider.chat.enqueue(Reply(None, [build_tool_call("look_up", id="a")], REASONING_FIELDS), "r1")
    first = await create_response(chat, "q1", tools=TOOLS)
    await create_response(chat, build_call_output("a"), stream=stream, previous_response_id=first.id, tools=TOOLS)

    expected_input = [build_user_message("q1"), *list_output_items(first), build_call_output("a")]
    assert get_last_body(provider)["input"] == expected_input
    assert await list_turn_texts(api) == [["q1", None], ["found", "r1"]]


async def test_previous_response_id_of_earlier_turn_regenerates_latest_turn(api, chat, provider, stream):
    first, _ = await create_chain(chat, provider, 2)
    provider.chat.enqueue("again")
    await create_response(chat, "q2", stream=stream, previous_response_id=first.id)

    assert get_last_texts(provider) == ["q1", "r1", "q2"]
    assert await list_turn_texts(api) == [["q1", "r1"], ["q2", "again"]]
    assert list(map(get_contents, (await api.list_turns())[1]["previous_replies"])) == [["r2"]]


async def test_same_text_with_latest_response_id_is_a_new_turn(api, chat, provider):
    _, second = await create_chain(chat, provider, 2)
    await create_response(chat, "q2", previous_response_id=second.id)
    assert await list_turn_texts(api) == [["q1", "r1"], ["q2", "r2"], ["q2", "Noted."]]


@pytest.mark.parametrize(("index", "text"), [(1, "other"), (0, "q2"), (0, "q3")])
async def test_branch_from_older_response_is_rejected(api, chat, provider, index, text):
    responses = await create_chain(chat, provider, 3)
    with pytest.raises(openai.ConflictError, match="X-Turn-Id") as error_info:
        await create_response(chat, text, previous_response_id=responses[index].id)

    assert error_info.value.code == "stale_previous_response"
    assert len(provider.chat.calls) == 3
    assert await list_turn_texts(api) == [["q1", "r1"], ["q2", "r2"], ["q3", "r3"]]


async def test_branch_from_response_before_window_is_rejected(api, chat, provider):
    first, *_ = await create_chain(chat, provider, 5)
    await api.update_settings(context_tokens=1)
    await assert_rejected(create_response(chat, "other", previous_response_id=first.id), "stale_previous_response")


async def test_branch_from_replaced_response_is_rejected(chat, provider):
    first, second = await create_chain(chat, provider, 2)
    await create_response(chat, "q2", previous_response_id=first.id)
    await assert_rejected(create_response(chat, "q3", previous_response_id=second.id), "stale_previous_response")


async def test_turn_id_edits_from_older_response(api, chat, provider):
    first, *_ = await create_chain(chat, provider, 3)
    await create_response(chat, "edited", previous_response_id=first.id, headers={"X-Turn-Id": "t2"})
    assert get_last_texts(provider) == ["q1", "r1", "edited"]
    assert await list_turn_texts(api) == [["q1", "r1"], ["edited", "Noted."]]


async def test_turns_without_a_finished_response_do_not_make_id_stale(api, chat, provider):
    (first,) = await create_chain(chat, provider, 1)
    await chat.send_messages("through chat")
    provider.chat.enqueue(Reply(None, [build_tool_call("look_up")]), Reply(REPLY_CHUNKS, disconnect_after=1))
    await create_response(chat, "abandoned run", previous_response_id=first.id)
    with pytest.raises(openai.APIError):
        await create_response(chat, "interrupted", stream=True, previous_response_id=first.id)

    await create_response(chat, "next", previous_response_id=first.id)
    assert (await list_turn_texts(api))[-1] == ["next", "Noted."]


@pytest.mark.parametrize("erased_path", [f"{CONVERSATION_PATH}/turns/1", CONVERSATION_PATH, USER_PATH])
async def test_erased_previous_response_is_dropped(api, chat, provider, erased_path):
    (first,) = await create_chain(chat, provider, 1)
    await api.request_json("DELETE", erased_path)
    await create_response(chat, "q2", previous_response_id=first.id)
    assert get_last_body(provider)["input"] == [build_user_message("q2")]


@pytest.mark.parametrize("other_ids", [{"X-User-Id": "bob"}, {"X-Conversation-Id": "other"}])
async def test_ids_are_resolved_only_within_their_conversation(chat, provider, other_ids):
    (first,) = await create_chain(chat, provider, 1)
    headers = other_ids | {"X-Recall": "off"}
    await create_response(chat, *build_references(first), "q2", previous_response_id=first.id, headers=headers)
    assert get_last_body(provider)["input"] == [build_user_message("q2")]


async def test_item_references_are_replaced_even_before_window(api, chat, provider):
    await api.update_settings(context_tokens=1)
    provider.chat.responder = lambda call: Reply("Noted.", fields=REASONING_FIELDS, items=[WEB_SEARCH_ITEM])
    history, expected_input = [], []
    for text in ("q1", "q2", "q3", "q4"):
        response = await create_response(chat, *history, text)
        expected_input.append(build_user_message(text))
        assert get_last_body(provider)["input"] == expected_input
        history += [text, *build_references(response)]
        expected_input += list_output_items(response)
    assert await list_turn_texts(api) == [[text, "Noted."] for text in ("q1", "q2", "q3", "q4")]


async def test_history_of_references_is_regenerated(api, chat, provider):
    first, _ = await create_chain(chat, provider, 2)
    await create_response(chat, "q1", *build_references(first), "q2")
    assert await list_turn_texts(api) == [["q1", "r1"], ["q2", "Noted."]]


async def test_question_of_erased_reference_is_not_stored_again(api, chat, provider):
    first, second = await create_chain(chat, provider, 2)
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/2")
    await create_response(chat, "q1", *build_references(first), "q2", *build_references(second), "q3")

    assert get_last_texts(provider) == ["q1", "r1", "q2", "(no reply)", "q3"]
    assert await list_turn_texts(api) == [["q1", "r1"], ["q3", "Noted."]]


async def test_erased_tool_loop_in_history_does_not_block_chat(api, chat, provider):
    custom_call = {"type": "custom_tool_call", "call_id": "b", "name": "run", "input": "ls"}
    provider.chat.enqueue(Reply(None, [build_tool_call("look_up", id="a")], REASONING_FIELDS, items=[custom_call]))
    first = await create_response(chat, "q1")
    outputs = [build_call_output("b") | {"type": "custom_tool_call_output"}, build_call_output("a")]
    # As the AI SDK does, send the function call whole and refer to the other items.
    history = ["q1", *build_references(first)[:2], list_output_items(first)[2], *outputs]
    second = await create_response(chat, *history)
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns")

    await create_response(chat, *history, *build_references(second), "q2")
    assert get_last_texts(provider) == ["q1", None, "found", "(no reply)", "q2"]
    assert await list_turn_texts(api) == [["q2", "Noted."]]


async def test_output_for_erased_call_is_rejected_and_next_message_is_not(api, chat, provider):
    provider.chat.enqueue(Reply(None, [build_tool_call("look_up", id="a")]))
    first = await create_response(chat, "q1")
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/1")

    tool_round = create_response(chat, build_call_output("a"), previous_response_id=first.id)
    await assert_rejected(tool_round, "erased_since_read")
    await create_response(chat, "q2", previous_response_id=first.id)
    assert await list_turn_texts(api) == [["q2", "Noted."]]


async def test_reference_to_stopped_reply_gives_its_partial_text(api, chat, provider):
    provider.chat.enqueue(Reply(REPLY_CHUNKS, fields=REASONING_FIELDS, pause_after=2))
    item_ids = []
    async with await chat.responses.create(model="chat", input="q1", stream=True) as events:
        while (event := await anext(events)).type != "response.output_text.delta":
            item_ids += [event.item.id] if event.type == "response.output_item.added" else []
    await wait_until(api.list_turns)

    await create_response(chat, "q1", *({"type": "item_reference", "id": item_id} for item_id in item_ids), "q2")
    assert get_last_texts(provider) == ["q1", "0 ", "q2"]


async def test_reasoning_that_framework_dropped_is_restored(chat, provider):
    provider.chat.enqueue(Reply(None, [build_tool_call("look_up", id="a")], REASONING_FIELDS))
    reasoning, call = list_output_items(await create_response(chat, "q1", tools=TOOLS))
    for resent_items in ([call], [reasoning | {"encrypted_content": None}, call]):
        await create_response(chat, "q1", *resent_items, build_call_output("a"), tools=TOOLS)
        assert get_last_body(provider)["input"] == [build_user_message("q1"), reasoning, call, build_call_output("a")]


@pytest.mark.parametrize("conversation", ["旅行", {"id": "旅行"}])
async def test_conversation_stands_for_header(api, chat, provider, conversation):
    for text in ("q1", "q2"):
        response = await create_response(chat, text, conversation=conversation, headers=WITHOUT_CONVERSATION_HEADER)
    assert response.conversation.id == "旅行"
    assert get_last_texts(provider) == ["q1", "Noted.", "q2"]
    assert await list_turn_texts(api, path=build_path("ann", "旅行")) == [["q1", "Noted."], ["q2", "Noted."]]


async def test_history_without_replies_is_recognized_with_conversation(api, chat, provider):
    provider.chat.enqueue(*(Reply(None, [build_tool_call("look_up", id=call_id)]) for call_id in "ab"), "r1", "r2")
    inputs = ["q1", build_call_output("a", "t1"), build_call_output("b", "t2"), "q2"]
    for count in range(1, 5):
        await create_response(chat, *inputs[:count], conversation="chat")

    assert get_last_texts(provider) == ["q1", None, "t1", None, "t2", "r1", "q2"]
    assert await list_turn_texts(api) == [["q1", None], ["t1", None], ["t2", "r1"], ["q2", "r2"]]


async def test_erased_question_before_call_output_is_rejected_with_conversation(api, chat, provider):
    provider.chat.enqueue(Reply(None, [build_tool_call("look_up", id="a")]))
    await create_response(chat, "q1", conversation="chat")
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/1")
    await assert_rejected(create_response(chat, "q1", build_call_output("a"), conversation="chat"), "erased_since_read")


async def test_read_mode_resolves_known_ids_and_stores_nothing(api, chat, provider):
    first, _ = await create_chain(chat, provider, 2)
    await create_response(chat, "title?", previous_response_id=first.id, headers=READ_HEADERS)
    assert get_last_texts(provider) == ["q1", "r1", "title?"]
    assert not get_last_body(provider).keys() & {"store", "previous_response_id"}

    await create_response(chat, "q1", *build_references(first), "title?", headers=READ_HEADERS)
    assert "r1" in get_last_texts(provider)
    assert len(await api.list_turns()) == 2


@pytest.mark.parametrize("memory_mode", ["read", "off"])
async def test_store_and_unknown_ids_pass_through(chat, provider, memory_mode):
    await create_chain(chat, provider, 1)
    headers = {"X-Memory": memory_mode}
    first = await create_response(chat, "side question", store=True, headers=headers)
    references = build_references(first)
    await create_response(chat, *references, "more", store=True, previous_response_id=first.id, headers=headers)

    expected_input = [*references, build_user_message("more")]  # the provider already holds the window
    expected_body = {"model": "chat", "input": expected_input, "store": True, "previous_response_id": first.id}
    assert get_last_body(provider) == expected_body
