"""A request that resends questions without their replies does not store the erased ones again."""

import pytest

from tests.integration.gateway.proxy.chat_client import DEFAULT_REPLY_MESSAGE, ChatClient
from tests.integration.gateway.proxy.responses.responses_client import (
    build_call_output,
    create_response,
    get_last_texts,
    list_turn_texts,
)
from tests.integration.gateway.proxy.test_tool_rounds import enqueue_tool_calls
from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path, build_user_message

ERASED_PATHS = [f"{CONVERSATION_PATH}/turns", CONVERSATION_PATH, f"{USER_PATH}/agents/tutor", USER_PATH]


@pytest.fixture(params=["chat", "responses", "responses with conversation"])
def send_inputs(request, chat):
    def send(*texts, **options):
        if request.param == "chat":
            return chat.send_messages(*texts, **options)
        return create_response(chat, *texts, **options, **({"conversation": "chat"} if "with" in request.param else {}))

    return send


@pytest.mark.parametrize("erased_path", ERASED_PATHS)
async def test_history_without_replies_stays_erased(api, provider, send_inputs, erased_path):
    await send_inputs("secret", headers={"X-Agent-Id": "tutor"})
    await api.erase_and_wait(erased_path)
    await send_inputs("secret", "q2")
    assert get_last_texts(provider) == ["secret", "q2"]
    assert await list_turn_texts(api) == [["q2", "Noted."]]

    for inputs in (["secret", "q2"], ["secret", "q2", "q3"]):
        await send_inputs(*inputs)
    assert "secret" not in str(await api.list_turns())


async def test_tool_outputs_of_a_deleted_conversation_do_not_block_it(api, chat, provider):
    enqueue_tool_calls(provider, "a")
    inputs = ["secret", build_call_output("a"), "q2", "q3"]
    for count in range(1, 5):
        await create_response(chat, *inputs[:count], conversation="chat")
        if count == 2:
            await api.request_json("DELETE", CONVERSATION_PATH)
    assert await list_turn_texts(api) == [["q2", "Noted."], ["q3", "Noted."]]


async def test_unanswered_question_in_resent_history_stays_erased(api, chat):
    await api.append_exchange("q1")
    await api.append_turn(build_user_message("secret"), interrupted=True)
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/2")
    await chat.send_messages("q1", DEFAULT_REPLY_MESSAGE, "secret", "q3")
    assert await list_turn_texts(api) == [["q1", "Noted."], ["q3", "Noted."]]


async def test_new_messages_after_an_erased_turn_are_all_stored(api, send_inputs):
    await send_inputs("secret")
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/1")
    await send_inputs("Context.", "q2")
    assert await list_turn_texts(api) == [["Context.", "q2", "Noted."]]


@pytest.mark.parametrize("erased_path", ERASED_PATHS)
@pytest.mark.parametrize("resent_inputs", [[], ["secret"]], ids=["new only", "resent"])
async def test_new_messages_are_stored_after_an_erasure_of_any_scope(api, chat, erased_path, resent_inputs):
    await api.append_exchange("secret", agent="tutor")
    await api.erase_and_wait(erased_path)
    await chat.send_messages(*resent_inputs, "Context.", "q2")
    assert await list_turn_texts(api) == [["Context.", "q2", "Noted."]]


async def test_inputs_are_compared_before_a_worker_has_deleted_their_turns(new_stack):
    stack = await new_stack(scripted=True)
    await stack.start_gateway()
    for erased_path in ERASED_PATHS:
        api = await stack.create_tenant_client()
        await api.append_exchange("secret", agent="tutor")
        await api.request_json("DELETE", erased_path)
        async with ChatClient(api) as chat:
            await chat.send_messages("secret", "Context.", "q2")
        assert await list_turn_texts(api) == [["Context.", "q2", "Noted."]], erased_path


@pytest.mark.parametrize(("resent_count", "new_inputs"), [(3, ["q"]), (11, ["q"]), (12, ["Context.", "q"])])
async def test_any_prefix_of_a_long_history_stays_erased(api, chat, resent_count, new_inputs):
    questions = [f"secret {number}" for number in range(12)]
    for question in questions:
        await api.append_exchange(question)
    await api.erase_and_wait(CONVERSATION_PATH)
    await chat.send_messages(*questions[:resent_count], *new_inputs)
    assert await list_turn_texts(api) == [[*new_inputs, "Noted."]]


@pytest.mark.parametrize("erased_path", [USER_PATH, build_path("ann", "other")])
async def test_erasure_has_no_effect_on_a_conversation_that_it_did_not_cover(api, chat, erased_path):
    await api.append_exchange("secret", path=build_path("ann", "other"))
    await api.erase_and_wait(erased_path)
    await chat.send_messages("Context.", "q1")
    assert await list_turn_texts(api) == [["Context.", "q1", "Noted."]]


async def test_turn_with_several_questions_is_regenerated_after_an_erasure(api, chat):
    for turn_id in ("first", "second"):
        await chat.send_messages("Context.", turn_id, headers={"X-Turn-Id": turn_id})
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/2")
    await chat.send_messages("Context.", "first", headers={"X-Turn-Id": "first"})
    assert await list_turn_texts(api) == [["Context.", "first", "Noted."]]
