"""The Responses API's conversions, on generated histories and on arbitrary JSON."""

import json
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.api import build_user_message
from tests.support.histories import build_recent_turns, draw_history
from tests.support.responses_endpoint import ResponsesEndpoint
from turnkeep.errors import BadRequest
from turnkeep_core.application.chat.errors import ProviderFailedError
from turnkeep_core.application.chat.prompt import assemble_prompt
from turnkeep_core.application.memory_reader import MemorySnapshot
from turnkeep_core.domain.messages import encode_messages, extract_text
from turnkeep_core.domain.prompt.history_matching import RequestMessages
from turnkeep_core.domain.prompt.item_references import drop_references
from turnkeep_core.domain.response_items import convert_input_to_messages, convert_prompt_to_items, validate_items
from turnkeep_core.domain.tenant_settings import TenantSettings
from turnkeep_core.domain.user_memory import UserMemory
from turnkeep_gateway.proxy.headers import ProxyHeaders
from turnkeep_gateway.proxy.rejections import is_unknown_endpoint
from turnkeep_gateway.proxy.responses_reader import ResponsesReplyReader
from turnkeep_gateway.proxy.responses_request import ResponsesRequest
from turnkeep_gateway.proxy.sse import encode_event

ITEM_TYPES = ["message", "reasoning", "item_reference", "additional_tools", "web_search_call", "shell_call_output"]
ITEM_TYPES += ["function_call", "function_call_output", "mcp_approval_request", "mcp_approval_response"]
PART_TYPES = ["input_text", "output_text", "refusal", "text", "input_image", "input_file", "image_url", "file"]

values = st.sampled_from(["a", "a", "b", "", None, 1, [], [1], {}, {"url": 1}])
parts = st.fixed_dictionaries(
    {"type": st.sampled_from(PART_TYPES)}, optional=dict.fromkeys(("text", "refusal", "image_url", "file"), values)
)
contents = values | st.lists(parts, max_size=2)


def build_item_strategy(required_fields):
    optional_fields = dict.fromkeys(("id", "call_id", "approval_request_id", "name", "arguments"), values)
    return st.fixed_dictionaries(required_fields, optional=optional_fields)


item_lists = st.lists(
    build_item_strategy({"role": st.sampled_from(["user", "assistant", "system"]), "content": contents})
    | build_item_strategy({"type": st.sampled_from(ITEM_TYPES), "output": contents}),
    max_size=4,
)


def assemble_item_prompt(turns, items, budget=4000):
    return assemble_prompt(
        MemorySnapshot(build_recent_turns(turns), UserMemory(), versions=None),
        replace(RequestMessages.from_messages(convert_input_to_messages(items)), is_item_format=True),
        ProxyHeaders().build_chat_options(has_tools=True),
        TenantSettings(
            summary_every=5, window_overlap=6, context_tokens=budget, recall=False, recall_tokens=0, timezone="UTC"
        ),
    )


def create_reader():
    return ResponsesReplyReader("chat", is_stream_requested=True, original_fields={})


def read_events(*events):
    reader = create_reader()
    for event in events:
        reader.read_event(encode_event(json.dumps(event).encode()))
    return reader


@settings(max_examples=150)
@given(turns=draw_history(), budget=st.integers(0, 120) | st.just(4000))
def test_provider_accepts_any_chat_history_as_items(turns, budget):
    question = build_user_message("And now?")
    prompt = assemble_item_prompt(turns, [question], budget)
    body = json.loads(ResponsesRequest({}, "chat").encode_prompt(prompt))
    assert body["input"][-1] == question
    assert ResponsesEndpoint().find_validation_error(body) is None


@settings(max_examples=300)
@given(item_lists)
def test_valid_input_is_forwarded_unchanged_and_can_be_stored(items):
    try:
        validate_items(items, "input")
    except BadRequest:
        return
    messages = convert_input_to_messages(items)
    assert convert_prompt_to_items([], [], messages) == items
    assert len(encode_messages(convert_input_to_messages(drop_references(items, ())))) <= len(items)


@settings(max_examples=300)
@given(item_lists, st.booleans())
def test_any_output_is_rejected_or_can_be_replayed(items, is_complete):
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    reader = read_events(*events, *[{"type": "response.completed"}] * is_complete)
    with suppress(ProviderFailedError):
        if replies := reader.build_replies():
            prompt = assemble_item_prompt([[build_user_message("Hi."), *replies]], [build_user_message("More.")])
            assert b"More." in ResponsesRequest({}, "chat").encode_prompt(prompt)
            assert b"response.completed" in reader.build_stored_response(replies).body


def test_text_is_kept_if_provider_sends_no_items():
    deltas = [{"type": "response.output_text.delta", "delta": text} for text in ("Hi \ud83d", "\ude00")]
    (reply,) = read_events(*deltas, {"type": "response.completed", "response": {"output": []}}).build_replies()
    assert extract_text(reply) == "Hi 😀"


def test_completed_event_with_failed_status_is_an_error():
    reader = read_events({"type": "response.completed", "response": {"status": "failed"}})
    assert reader.has_error
    assert not reader.is_complete


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", True),
        (b"404 page not found", True),
        (b'{"detail": "Not Found"}', True),
        (b'{"error": {"message": "File Not Found", "type": "not_found_error"}}', True),
        (b'{"error": {"message": "Invalid URL (POST /v1/responses)"}}', True),
        (b'{"error": {"code": "DeploymentNotFound"}}', False),
        (b'{"error": {"message": "Vector store with id \'vs_1\' not found."}}', False),
    ],
)
def test_missing_endpoint_is_distinguished_from_missing_resource(body, expected):
    assert is_unknown_endpoint(404, body) == expected
