"""Stored history never makes a provider reject a request that it would accept alone."""

import json
import re
import secrets

import openai
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.integration.gateway.proxy.chat_client import (
    COMPLETIONS_PATH,
    DEFAULT_REPLY_MESSAGE,
    ID_HEADERS,
    get_last_prompt,
    list_turn_messages,
)
from tests.support.api import (
    USER_PATH,
    build_assistant_message,
    build_path,
    build_tool_call_message,
    build_tool_result,
    build_user_message,
    get_contents,
)
from tests.support.histories import CACHE_MARKER, build_image_part, build_text_part, draw_history
from tests.support.provider import DEFAULT_REPLY, ErrorResponse, Reply
from tests.support.strict_provider import COMMON_RULES, PROFILES, find_error
from tests.support.waiting import wait_until

TOOLS = [{"type": "function", "function": {"name": "look_up"}}]
IMAGE_MESSAGE = build_user_message([build_text_part("This is my dog Rex."), build_image_part()])


def use_profile(provider, name):
    provider.chat.responder = PROFILES[name].build_reply


async def assert_accepted_without_retry(api, chat, provider):
    """Send a message through the proxy, and return the prompt, which must equal that of a context."""
    context = await api.get_context(input="And now?")
    call_count = len(provider.chat.calls)
    use_profile(provider, "openai")
    assert await chat.send_messages("And now?") == DEFAULT_REPLY
    assert len(provider.chat.calls) == call_count + 1
    assert get_last_prompt(provider) == context["messages"]
    return context["messages"]


async def test_window_after_summary_opens_on_user_message(api, chat, provider):
    tool_exchange = [
        build_user_message("three"),
        build_tool_call_message("a"),
        build_tool_result("a"),
        DEFAULT_REPLY_MESSAGE,
    ]
    for text in ("one", "two"):
        await api.append_exchange(text)
    await api.append_turn(*tool_exchange[:2])
    await api.append_turn(*tool_exchange[2:])
    for text in ("four", "five"):
        await api.append_exchange(text)
    await api.flush_user()
    assert (await assert_accepted_without_retry(api, chat, provider))[1:5] == tool_exchange


@pytest.mark.parametrize("replies", [[], [build_assistant_message(None)], [build_assistant_message("")]])
async def test_roles_alternate_after_missing_or_empty_reply(api, chat, provider, replies):
    await api.append_turn(build_user_message("one"), *replies)
    assert get_contents(await assert_accepted_without_retry(api, chat, provider)) == ["one", "(no reply)", "And now?"]


async def test_truncated_arguments_are_replaced_only_in_prompt(api, chat, provider):
    call = {"id": "a", "type": "function", "function": {"name": "look_up", "arguments": '{"q": "Hang'}}
    provider.chat.enqueue(Reply(None, [call], finish_reason="length"))
    await chat.send_messages("Look it up.")
    assert await chat.send_messages(build_tool_result("a", "Invalid JSON.")) == DEFAULT_REPLY
    assert get_last_prompt(provider)[1]["tool_calls"][0]["function"]["arguments"] == "{}"
    await assert_accepted_without_retry(api, chat, provider)
    assert (await api.get_messages())[1]["tool_calls"] == [call]


async def test_only_cache_markers_of_request_are_sent(chat, provider):
    use_profile(provider, "anthropic")
    message = build_user_message([build_text_part("a") | CACHE_MARKER, build_text_part("b") | CACHE_MARKER])
    for _ in range(4):
        await chat.send_messages(message)
    assert len(provider.chat.calls) == 4
    assert get_last_prompt(provider) == [*[build_user_message("a\nb"), DEFAULT_REPLY_MESSAGE] * 3, message]


async def test_reasoning_of_plain_reply_is_sent_only_with_tools(api, chat, provider):
    await api.append_turn(build_user_message("one"), DEFAULT_REPLY_MESSAGE | {"reasoning_content": "Hm."})
    assert (await assert_accepted_without_retry(api, chat, provider))[1] == DEFAULT_REPLY_MESSAGE
    await chat.send_messages("two", tools=TOOLS)
    assert get_last_prompt(provider)[1]["reasoning_content"] == "Hm."
    assert (await api.get_context(reasoning="all"))["messages"][1]["reasoning_content"] == "Hm."

    use_profile(provider, "mistral")
    assert await chat.send_messages("three", tools=TOOLS) == DEFAULT_REPLY


async def test_audio_reply_is_sent_as_its_transcript(api, chat, provider):
    audio = {"id": "audio_1", "data": "A" * 10_000, "transcript": "Woof."}
    await api.append_turn(build_user_message("Bark."), build_assistant_message(None) | {"audio": audio})
    assert (await assert_accepted_without_retry(api, chat, provider))[1] == build_assistant_message("Woof.")


async def test_large_attachment_is_replaced_only_in_prompt(api, chat, provider):
    file_part = {"type": "file", "file": {"filename": "report.pdf", "file_data": "A" * 4_000_000}}
    message = build_user_message([build_text_part("Read this."), file_part])
    await chat.send_messages(message)
    prompt = await assert_accepted_without_retry(api, chat, provider)
    assert prompt[0] == build_user_message("Read this.\n[Attachment omitted: report.pdf]")
    assert (await api.get_messages())[0] == message
    assert (await api.get_context(max_tokens=40_000))["messages"][0] == message


@pytest.mark.parametrize(
    "reply",
    [
        DEFAULT_REPLY_MESSAGE | {"reasoning_content": "think " * 1500},
        build_assistant_message(f"<think>{'think ' * 1500}</think>\n\nNoted."),
    ],
    ids=["field", "inline"],
)
async def test_reasoning_that_is_not_sent_is_not_counted(api, chat, provider, reply):
    await api.update_settings(summary_every=100)
    for index in range(8):
        await api.append_turn(build_user_message(f"q{index}"), reply)
    assert (await api.get_context())["tokens"] < 120
    prompt = await assert_accepted_without_retry(api, chat, provider)
    assert get_contents(prompt)[:2] == ["q0", "Noted."]


@pytest.mark.parametrize("profile_name", ["deepseek", "gemini", "openrouter"])
@pytest.mark.parametrize("history_mode", ["auto", "client"])
async def test_provider_fields_are_restored_on_resent_call(api, chat, provider, profile_name, history_mode):
    question, resent_message = build_user_message("Weather?"), build_tool_call_message("a")
    stored_message = resent_message | {
        "reasoning_content": "Hm.",
        "reasoning_details": [{"type": "reasoning.encrypted", "data": "abc"}],
        "tool_calls": [resent_message["tool_calls"][0] | {"extra_content": {"google": {"thought_signature": "abc"}}}],
    }
    await api.append_turn(question, stored_message)
    use_profile(provider, profile_name)
    await chat.send_messages(
        question, resent_message, build_tool_result("a"), tools=TOOLS, headers={"X-History": history_mode}
    )
    (call,) = provider.chat.calls
    assert call.messages == [question, stored_message, build_tool_result("a")]


async def test_retry_omits_restored_fields(api, chat, provider):
    messages = [build_user_message("Weather?"), build_tool_call_message("a"), build_tool_result("a")]
    await api.append_turn(messages[0], messages[1] | {"reasoning_content": "Hm."})
    use_profile(provider, "groq")
    assert await chat.send_messages(*messages, tools=TOOLS) == DEFAULT_REPLY
    assert get_last_prompt(provider) == messages


async def test_items_never_reach_provider(api, chat, provider):
    items = {"turnkeep_items": [{"type": "message"}]}
    await api.append_turn(build_user_message("one") | items, DEFAULT_REPLY_MESSAGE | items)
    await chat.send_messages(build_user_message("two") | items)
    assert get_last_prompt(provider) == [build_user_message("one"), DEFAULT_REPLY_MESSAGE, build_user_message("two")]


@pytest.mark.parametrize("memory_mode", ["on", "read"])
async def test_text_only_model_gets_history_as_text(api, chat, provider, stream, memory_mode):
    await chat.send_messages(IMAGE_MESSAGE)
    use_profile(provider, "dashscope")
    headers = {"X-Memory": memory_mode, "Idempotency-Key": "k"}
    assert await chat.send_messages("His name?", stream=stream, headers=headers) == DEFAULT_REPLY

    assert provider.chat.calls[1].messages[0] == IMAGE_MESSAGE
    assert get_last_prompt(provider) == [
        build_user_message(
            "<conversation_history>\nThe conversation so far. It continues after this block.\n"
            "user: This is my dog Rex.\n  [Attachment omitted: image]\nassistant: Noted.\n"
            "</conversation_history>\n\nHis name?"
        )
    ]
    new_turns = [[build_user_message("His name?"), DEFAULT_REPLY_MESSAGE]] if memory_mode == "on" else []
    assert await list_turn_messages(api) == [[IMAGE_MESSAGE, DEFAULT_REPLY_MESSAGE], *new_turns]


@pytest.mark.parametrize("profile_name", ["mistral", "openrouter", "llama.cpp"], ids=["422", "200", "500"])
async def test_rejection_with_any_status_is_retried(api, chat, provider, stream, profile_name):
    await api.append_turn(build_user_message("Weather?"), build_tool_call_message("a"))
    use_profile(provider, profile_name)
    assert await chat.send_messages(build_tool_result("a", "<rain>"), stream=stream) == DEFAULT_REPLY
    assert len(provider.chat.calls) == 2
    assert provider.chat.calls[1].text.endswith("<rain>")
    assert (await list_turn_messages(api))[1] == [build_tool_result("a", "<rain>"), DEFAULT_REPLY_MESSAGE]


async def test_profile_reaches_template_without_system_role(api, provider):
    await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": "gold"})
    use_profile(provider, "vllm-gemma")
    response = await api.post(COMPLETIONS_PATH, json={"messages": [build_user_message("Hi.")]}, headers=ID_HEADERS)
    assert response.headers["x-turnkeep-history"] == "text"
    assert "plan: gold" in provider.chat.calls[1].text


async def test_retry_is_counted_and_reported_by_doctor(stack, api, chat, provider):
    async def get_metric():
        return float(re.search(r'retries_total\{result="accepted"\} (\S+)', (await api.get("/metrics")).text)[1])

    async def is_diagnosed():
        return any(finding["code"] == "history_rejected" for finding in await api.list_all(f"{USER_PATH}/diagnosis"))

    await api.append_turn(IMAGE_MESSAGE, DEFAULT_REPLY_MESSAGE)
    use_profile(provider, "dashscope")
    previous_count = await get_metric()
    await chat.send_messages("His name?")

    assert await get_metric() == previous_count + 1
    await wait_until(is_diagnosed)
    assert "history_rejected" in (await stack.run_command("doctor", "--user", "ann", "--json", api=api)).stdout


async def test_history_that_overflows_context_is_reduced(api, provider):
    for index in range(4):
        await api.append_exchange(f"{'word ' * 150}end {index}")
    use_profile(provider, "llama.cpp-small-context")
    response = await api.post(COMPLETIONS_PATH, json={"messages": [build_user_message("Hi.")]}, headers=ID_HEADERS)
    assert response.headers["x-turnkeep-history"] == "reduced"
    assert "end 3" in provider.chat.calls[1].text


async def test_overflow_that_only_the_retry_reveals_removes_the_memory(api, provider):
    await api.append_exchange("one")
    provider.chat.enqueue(ErrorResponse(400, "Invalid role."), ErrorResponse(400, "The prompt is too long."))
    response = await api.post(COMPLETIONS_PATH, json={"messages": [build_user_message("Hi.")]}, headers=ID_HEADERS)
    assert response.headers["x-turnkeep-history"] == "reduced"
    assert provider.chat.calls[2].messages == [build_user_message("Hi.")]


@pytest.mark.parametrize(("has_history", "status"), [(False, 400), (True, 401), (True, 429), (True, 503)])
async def test_other_errors_are_not_retried(api, chat, provider, stream, has_history, status):
    if has_history:
        await api.append_exchange("one")
    provider.chat.enqueue(ErrorResponse(status))
    with pytest.raises(openai.APIStatusError):
        await chat.send_messages("two", stream=stream, stream_options={"include_usage": True})
    assert len(provider.chat.calls) == 1


@pytest.mark.parametrize(("retry_status", "expected_message"), [(400, "Second"), (429, "Second"), (500, "First")])
async def test_failed_retry_returns_more_useful_error(api, chat, provider, stream, retry_status, expected_message):
    await api.append_exchange("one")
    provider.chat.enqueue(ErrorResponse(400, "First"), ErrorResponse(retry_status, "Second"))
    with pytest.raises(openai.APIStatusError, match=expected_message):
        await chat.send_messages("two", stream=stream, stream_options={"include_usage": True})
    assert len(provider.chat.calls) == 2
    assert len(await api.list_turns()) == 1


async def test_every_provider_replies_after_generated_histories(api, provider):
    examples = []

    @settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(turns=draw_history().filter(lambda turns: len(turns) > 2), has_tools=st.booleans())
    def collect_examples(turns, has_tools):
        examples.append((turns, has_tools))

    collect_examples()
    await api.update_settings(context_tokens=400, summary_every=100)
    for turns, has_tools in examples:
        conversation_id = secrets.token_hex(4)
        for turn in turns:
            await api.append_turn(*turn, path=build_path("ann", conversation_id))
        headers = ID_HEADERS | {"X-Conversation-Id": conversation_id, "X-Memory": "read"}
        body = {"messages": [build_user_message("And now?")], "tools": TOOLS if has_tools else []}
        for profile in PROFILES.values():
            provider.chat.reset()
            provider.chat.responder = profile.build_reply
            response = await api.post(COMPLETIONS_PATH, json=body, headers=headers)
            assert "choices" in response.json(), json.dumps(turns)
            assert find_error(COMMON_RULES, provider.chat.calls[0].body) is None
