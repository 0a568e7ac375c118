"""The form in which stored messages are sent, and the properties that hold for any history."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.api import build_assistant_message, build_tool_call_message, build_tool_result, build_user_message
from tests.support.histories import NOW, build_image_part, build_recent_turns, build_text_part, draw_history
from tests.support.strict_provider import COMMON_RULES, PROFILES, find_error
from turnkeep.models import Fact, Summary
from turnkeep_core.application.chat.plain_text_retry import PlainTextRetry
from turnkeep_core.application.chat.prompt import assemble_prompt
from turnkeep_core.application.memory_reader import MemorySnapshot
from turnkeep_core.common import tokenizer
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.messages import encode_messages, extract_text
from turnkeep_core.domain.prompt.budget import select_context
from turnkeep_core.domain.prompt.history_matching import RequestMessages
from turnkeep_core.domain.prompt.normalization import NormalizationOptions, is_plain_text, normalize_messages
from turnkeep_core.domain.reasoning import _DELIMITERS
from turnkeep_core.domain.tenant_settings import TenantSettings
from turnkeep_core.domain.user_memory import UserMemory
from turnkeep_gateway.proxy.chat_request import ChatRequest
from turnkeep_gateway.proxy.headers import ProxyHeaders
from turnkeep_gateway.proxy.rejections import find_rejection

QUESTION, REPLY = build_user_message("And now?"), build_assistant_message("Noted.")
FACT = Fact("city", "Oslo", False, NOW, True, [])


def build_prompt(turns, messages, *, summary=None, facts=(), budget=4000, overlap=6, has_tools=False):
    return assemble_prompt(
        MemorySnapshot(build_recent_turns(turns, summary), UserMemory(list(facts)), versions=None),
        RequestMessages.from_messages(messages),
        ProxyHeaders().build_chat_options(has_tools=has_tools),
        TenantSettings(
            summary_every=5,
            window_overlap=overlap,
            context_tokens=budget,
            recall=False,
            recall_tokens=0,
            timezone="UTC",
        ),
    )


def decode_prompt(prompt):
    return json.loads(encode_json(prompt.build_messages()))


def select_window(turns, budget=4000, **options):
    context = select_context(
        build_recent_turns(turns), UserMemory(), budget=budget, overlap=6, options=NormalizationOptions(**options)
    )
    return [message.to_dict() for message in context.window]


@settings(max_examples=400)
@given(
    turns=draw_history(),
    budget=st.integers(0, 120) | st.integers(0, 4000),
    overlap=st.integers(0, 6),
    summarized_seq=st.integers(0, 8),
    facts=st.sampled_from([[], [FACT]]),
    has_tools=st.booleans(),
    sends_result=st.booleans(),
)
def test_every_provider_accepts_any_history(turns, budget, overlap, summarized_seq, facts, has_tools, sends_result):
    summary = Summary("So far.", summarized_seq) if 0 < summarized_seq <= len(turns) else None
    message = build_tool_result("pending01", "It <rains>.") if sends_result else QUESTION
    if sends_result:
        turns = [*turns, [build_tool_call_message("pending01")]]
    prompt = build_prompt(
        turns, [message], summary=summary, facts=facts, budget=budget, overlap=overlap, has_tools=has_tools
    )
    body = {"model": "chat", "messages": decode_prompt(prompt), "tools": [{}] if has_tools else []}

    assert body["messages"][-1] == message
    assert find_error(COMMON_RULES, body) is None
    assert prompt.context.tokens <= budget
    for profile in PROFILES.values():
        if error := profile.find_error(body):
            rejection = find_rejection(400, error.encode())
            retry = PlainTextRetry(ChatRequest(body, None).encode_plain_text, prompt, tenant=None)
            retry_body = json.loads(retry.build_request_body(rejection))
            assert profile.find_error(retry_body) is None
            assert extract_text(retry_body["messages"][-1]).endswith(message["content"])


@given(turns=draw_history(), overlap=st.integers(0, 6), summarized_seq=st.integers(0, 8), has_tools=st.booleans())
def test_prefix_is_stable_between_summaries(turns, overlap, summarized_seq, has_tools):
    summary = Summary("So far.", summarized_seq) if 0 < summarized_seq <= len(turns) else None
    options = {"summary": summary, "overlap": overlap, "has_tools": has_tools, "budget": 100_000}
    messages = decode_prompt(build_prompt(turns, [QUESTION], **options))
    for new_turn in ([QUESTION, REPLY], [QUESTION], [QUESTION, build_assistant_message(None)], [QUESTION, REPLY]):
        turns = [*turns, new_turn]
        previous_messages, messages = messages, decode_prompt(build_prompt(turns, [QUESTION], **options))
        assert messages[: len(previous_messages)] == previous_messages


@given(turns=draw_history(), budget=st.integers(0, 400), reasoning=st.sampled_from(["none", "tool_rounds", "all"]))
def test_tokens_count_exactly_what_is_sent(turns, budget, reasoning):
    options = NormalizationOptions(reasoning)
    recent_turns = build_recent_turns(turns)
    context = select_context(
        recent_turns, UserMemory([FACT]), budget=budget, overlap=6, input_messages=[QUESTION], options=options
    )
    window = [message.to_dict() for message in context.window]
    block_tokens = tokenizer.count_tokens(context.memory_block) + tokenizer.TOKENS_PER_MESSAGE if context.facts else 0
    size_tokens = str(window).count("A" * 20_000) * (20_100 // 256)
    assert context.tokens == block_tokens + size_tokens + sum(
        message.token_count for message in encode_messages(window)
    )
    assert context.tokens <= budget


@settings(max_examples=300)
@given(text=st.text('a ",:}\\\n\t\x1f\x85\xa0\u1680\u2003\u2028\u205f\u3000“杭', max_size=5), data=st.data())
def test_byte_test_accepts_only_messages_that_need_no_normalization(text, data):
    extra_fields = data.draw(st.sampled_from([[], [], [("id", 1)], [("cache_control", {})], [("name", "a b")]]))
    fields = data.draw(st.permutations([("role", "assistant"), ("content", text), *extra_fields]))
    messages = encode_messages([dict(fields)])
    assert not is_plain_text(messages) or normalize_messages(messages, NormalizationOptions(), 0) == messages


@pytest.mark.parametrize("text", ["Hi.", "“杭州”", '"a", "b"', "\n\n<p>I think so.</p>"])
def test_plain_chat_is_not_parsed(text):
    assert is_plain_text(encode_messages([build_user_message(text), {"content": text, "role": "assistant"}]))


def test_consecutive_messages_are_merged_within_turn_and_separated_between_turns():
    call_message = build_tool_call_message("a")
    turns = [
        [build_assistant_message("Welcome.")],
        [build_user_message("one"), build_user_message("two")],
        [QUESTION, build_assistant_message("Looking."), call_message, build_tool_result("a", "")],
        [QUESTION | {"name": "ann"}, QUESTION | {"name": "bob"}],
    ]
    assert select_window(turns) == [
        build_user_message("(no message)"),
        build_assistant_message("Welcome."),
        build_user_message("one\n\ntwo"),
        build_assistant_message("(no reply)"),
        QUESTION,
        call_message | {"content": "Looking."},
        build_tool_result("a", "(no output)"),
        build_assistant_message("(no reply)"),
        QUESTION | {"name": "ann"},
        build_assistant_message("(no reply)"),
        QUESTION | {"name": "bob"},
    ]


def test_parallel_calls_with_empty_ids_keep_their_own_results():
    turn = [QUESTION, build_tool_call_message("", ""), build_tool_result("", "first"), build_tool_result("", "second")]
    assert select_window([turn]) == [
        QUESTION,
        build_tool_call_message("call_0", "call_1"),
        build_tool_result("call_0", "first"),
        build_tool_result("call_1", "second"),
    ]


@pytest.mark.parametrize(("reasoning", "expected_indexes"), [("none", []), ("tool_rounds", [3, 5]), ("all", [1, 3, 5])])
def test_reasoning_scope_selects_replies(reasoning, expected_indexes):
    fields = {"reasoning_content": "Hm."}
    turns = [
        [QUESTION, REPLY | fields],
        [QUESTION, build_tool_call_message("a") | fields, build_tool_result("a"), REPLY | fields],
    ]
    window = select_window(turns, reasoning=reasoning)
    assert [index for index, message in enumerate(window) if "reasoning_content" in message] == expected_indexes


def test_older_attachments_are_omitted_before_older_turns():
    turn = [build_user_message([build_text_part("Look."), build_image_part(400_000)]), REPLY]
    window = select_window([turn] * 4)
    assert window[:4] == [build_user_message("Look.\n[Attachment omitted: image]"), REPLY] * 2
    assert window[4:] == turn * 2


def test_items_are_dropped_with_omitted_attachment():
    message = build_user_message([build_image_part(2**20)]) | {"turnkeep_items": [{"type": "message"}]}
    assert select_window([[message, REPLY]], keeps_items=True)[0] == build_user_message("[Attachment omitted: image]")


def test_attachment_of_unanswered_message_is_not_limited():
    message = build_user_message([build_image_part(2**20)])
    assert select_window([[message]]) == [message]
    turns = [[message, REPLY], [message, build_tool_call_message("a")]]
    messages = decode_prompt(build_prompt(turns, [build_tool_result("a")]))
    assert messages[:3] == [build_user_message("[Attachment omitted: image]"), REPLY, message]


@pytest.mark.parametrize("delimiter", _DELIMITERS)
def test_byte_test_detects_every_reasoning_delimiter(delimiter):
    assert not is_plain_text(encode_messages([build_assistant_message(f"Hm.{delimiter}So.")]))


def test_fields_are_restored_on_resent_history_older_than_window():
    exchanges = [
        [build_user_message(f"q{index}"), build_tool_call_message(f"c{index}"), build_tool_result(f"c{index}"), REPLY]
        for index in range(8)
    ]
    turns = [
        [
            message | {"reasoning_content": f"r{index}"} if message["role"] == "assistant" else message
            for message in exchange
        ]
        for index, exchange in enumerate(exchanges)
    ]
    resent_messages = [message for exchange in exchanges for message in exchange]
    prompt = build_prompt(turns, [*resent_messages, QUESTION], summary=Summary("So far.", 8), overlap=0, has_tools=True)
    assert decode_prompt(prompt)[1:-1] == [message for turn in turns for message in turn]
