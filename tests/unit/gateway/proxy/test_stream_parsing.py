import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.provider import Reply, build_tool_call
from turnkeep_gateway.proxy.chat_reader import ChatReplyReader
from turnkeep_gateway.proxy.sse import EventSplitter, encode_event, extract_event_data


def build_chunk(delta, index=0, **choice_fields):
    return {"choices": [{"index": index, "delta": delta, **choice_fields}]}


def read_chunks(*chunks):
    reader = ChatReplyReader()
    for chunk in chunks:
        reader.read_event(encode_event(chunk if isinstance(chunk, bytes) else json.dumps(chunk).encode()))
    return reader


def merge_chunks(*chunks):
    return next(iter(read_chunks(*chunks).build_replies()), None)


def parse_completion_message(body):
    reader = ChatReplyReader()
    reader.read_body(body)
    return reader.build_replies()[0] if reader.is_complete else None


def merge_tool_call_deltas(*deltas):
    calls = merge_chunks(*(build_chunk({"tool_calls": [delta]}) for delta in deltas), b"[DONE]")["tool_calls"]
    return [(call["id"], call["function"]["name"], call["function"]["arguments"]) for call in calls]


replies = st.builds(
    Reply,
    content=st.text(min_size=1),
    tool_calls=st.lists(st.text(), max_size=3).map(
        lambda texts: [build_tool_call("look", id=f"call-{index}", at=text) for index, text in enumerate(texts)]
    ),
    fields=st.dictionaries(st.sampled_from(["reasoning", "reasoning_content"]), st.text(min_size=1)),
)


@given(replies, st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["data: ", "data:"]), st.data())
def test_stream_split_at_any_offset_yields_same_bytes_and_message(reply, newline, data_prefix, data):
    chunks = [
        chunk for delta in reply.iter_deltas() for chunk in (build_chunk(delta), build_chunk({"content": "other"}, 1))
    ]
    chunks += [build_chunk({}, finish_reason="stop"), {"choices": [], "usage": {"total_tokens": 2}}]
    lines = [data_prefix + json.dumps(chunk, ensure_ascii=False) for chunk in chunks]
    stream = "".join(line + 2 * newline for line in [": keep-alive", "", *lines, data_prefix + "[DONE]"]).encode()
    split_offsets = [0, *sorted(data.draw(st.lists(st.integers(0, len(stream))))), len(stream)]

    for offsets in (split_offsets, range(len(stream) + 1)):
        splitter = EventSplitter()
        events = [event for start, end in pairwise(offsets) for event in splitter.feed_chunk(stream[start:end])]
        assert b"".join(events) + splitter.buffer == stream
        assert merge_chunks(*map(extract_event_data, events)) == reply.build_message()


field_names = st.sampled_from(["content", "tool_calls", "function", "index", "id", "name", "role"])
arbitrary_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(field_names, children, max_size=3),
    max_leaves=8,
)


@given(
    st.lists(
        st.binary() | arbitrary_json | st.builds(build_chunk, st.dictionaries(field_names, arbitrary_json)), max_size=5
    ),
    arbitrary_json,
)
def test_arbitrary_provider_output_is_parsed_without_error(chunks, message):
    assert merge_chunks(*chunks, b"[DONE]")["role"] == "assistant"
    parsed_message = parse_completion_message(json.dumps({"choices": [{"message": message}]}).encode())
    assert (parsed_message is not None) == isinstance(message, dict)


def test_event_data_can_span_multiple_lines():
    assert json.loads(extract_event_data(b'event: chunk\ndata: {"a":\ndata: 1}\n\n')) == {"a": 1}


def test_interleaved_tool_calls_merge_by_index_despite_empty_fields():
    assert merge_tool_call_deltas(
        {"index": 0, "id": "a", "type": "function", "function": {"name": "look", "arguments": None}},
        {"index": 1, "id": "b", "function": {"name": "listen", "arguments": "["}},
        {"index": 0, "id": "", "function": {"name": None, "arguments": "{"}},
        {"index": 1, "id": "b", "function": {"name": "listen", "arguments": "]"}},
        {"index": 0, "id": None, "type": "function", "function": {"name": "", "arguments": "}"}},
    ) == [("a", "look", "{}"), ("b", "listen", "[]")]


@pytest.mark.parametrize("index_field", [{}, {"index": 0}])
def test_tool_calls_with_same_index_are_distinguished_by_id(index_field):
    assert merge_tool_call_deltas(
        {**index_field, "id": "a", "function": {"name": "look", "arguments": "{"}},
        {**index_field, "function": {"arguments": "}"}},
        {**index_field, "id": "b", "function": {"name": "listen", "arguments": "[]"}},
    ) == [("a", "look", "{}"), ("b", "listen", "[]")]


def test_incomplete_message_contains_only_text():
    partial_call_chunk = build_chunk(
        {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "look", "arguments": "{"}}]}
    )
    assert merge_chunks(partial_call_chunk) is None
    assert merge_chunks(build_chunk({"content": "Let me"}), partial_call_chunk) == Reply("Let me").build_message()


def test_error_event_terminates_stream_as_incomplete():
    reader = read_chunks(build_chunk({"content": "So"}), {"error": {"message": "overloaded"}})
    assert reader.has_error
    assert reader.is_terminated
    assert not reader.is_complete


def test_split_surrogate_pair_is_joined_and_unpaired_surrogate_is_replaced():
    reader = read_chunks(
        *(build_chunk({"content": surrogate}) for surrogate in ("\ud83d", "\ude00", "\ud83d")), b"[DONE]"
    )
    assert reader.build_replies()[0]["content"] == "😀\ufffd"


def test_normalization_removes_only_values_that_providers_reject():
    message = {"role": "assistant", "content": None, "tool_calls": [], "reasoning": "hm", "mood": "calm"}
    completion = {"choices": [{"index": 0, "message": message, "logprobs": float("-inf")}]}
    assert parse_completion_message(json.dumps(completion).encode()) == {
        "role": "assistant",
        "content": "",
        "reasoning": "hm",
        "mood": "calm",
    }


def test_content_that_switches_from_parts_to_strings_keeps_every_character():
    thinking_part = {"type": "thinking", "thinking": [{"type": "text", "text": "Add."}]}
    deltas = ["", [thinking_part, {"type": "text", "text": "1"}], "350", " euros."]
    message = merge_chunks(*(build_chunk({"content": delta}) for delta in deltas), b"[DONE]")
    assert message["content"] == [thinking_part, {"type": "text", "text": "1350 euros."}]


@pytest.mark.parametrize("index_field", [{}, {"index": 0}, {"index": 1}])
def test_signature_streamed_alone_joins_its_tool_call(index_field):
    call, signature = build_tool_call("look", id="a"), {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    chunks = [build_chunk({"tool_calls": [delta]}) for delta in (call | {"index": 0}, index_field | signature)]
    assert merge_chunks(*chunks, b"[DONE]")["tool_calls"] == [call | signature]


@pytest.mark.parametrize("finish_reason", ["error", "insufficient_system_resource"])
def test_failure_reported_as_finish_reason_is_not_a_complete_reply(finish_reason):
    assert not read_chunks(build_chunk({"content": "So"}, finish_reason=finish_reason), b"[DONE]").is_complete
    completion = {"choices": [{"message": {"content": "So"}, "finish_reason": finish_reason}]}
    assert parse_completion_message(json.dumps(completion).encode()) is None


texts = st.text(min_size=1, max_size=12)


@st.composite
def draw_fragments(draw, text):
    offsets = sorted(draw(st.sets(st.integers(1, len(text)), max_size=4)) | {0, len(text)})
    return [text[start:end] for start, end in pairwise(offsets)]


@st.composite
def draw_reply_and_deltas(draw):
    """A message with the fields of several providers, and one way in which they could stream it."""
    message, deltas = {"role": "assistant"}, [{"role": "assistant", "content": draw(st.sampled_from(["", None]))}]

    message["reasoning_details"] = []
    for position, field in enumerate(draw(st.lists(st.sampled_from(["text", "summary", "data"]), unique=True))):
        item_type = "reasoning.encrypted" if field == "data" else f"reasoning.{field}"
        header, text = {"type": item_type, "index": draw(st.sampled_from([0, position]))}, draw(texts)
        signature = {"signature": draw(texts)} if field == "text" else {}
        message["reasoning_details"].append(header | {field: text} | signature)
        fragments = [text] if field == "data" else draw(draw_fragments(text))
        item_deltas = [{field: fragment} for fragment in fragments] + ([signature] if signature else [])
        deltas += [{"reasoning_details": [header | item_delta]} for item_delta in item_deltas]

    text, thinking = draw(texts), draw(st.none() | texts)
    message["content"] = text
    if thinking:
        thinking_part = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
        message["content"] = [thinking_part, {"type": "text", "text": text}]
        for fragment in draw(draw_fragments(thinking)):
            deltas.append({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": fragment}]}]})
    for fragment in draw(draw_fragments(text)):
        deltas.append({"content": draw(st.sampled_from([fragment, [{"type": "text", "text": fragment}]]))})

    message["tool_calls"], index_style = [], draw(st.sampled_from(["distinct", "zero", "absent"]))
    for position, arguments in enumerate(draw(st.lists(texts, max_size=3))):
        index_field = {"distinct": {"index": position}, "zero": {"index": 0}, "absent": {}}[index_style]
        header = {"id": f"call-{position}", "type": "function"}
        signature = draw(st.sampled_from([{}, {"extra_content": {"google": {"thought_signature": "c2ln"}}}]))
        message["tool_calls"].append(header | {"function": {"name": "look_up", "arguments": arguments}} | signature)
        first_name, *other_names = draw(st.sampled_from([["look_up"], ["look", "_up"], ["look_up", "look_up"]]))
        call_deltas = [
            header | {"function": {"name": first_name}},
            *({"function": {"name": name}} for name in other_names),
        ]
        call_deltas += [{"function": {"arguments": fragment}} for fragment in draw(draw_fragments(arguments))]
        call_deltas += [signature] * draw(st.integers(1, 2))
        deltas += [{"tool_calls": [index_field | call_delta]} for call_delta in call_deltas]
    return message, deltas


@given(draw_reply_and_deltas())
def test_any_division_into_deltas_yields_the_non_streaming_message(reply_and_deltas):
    message, deltas = reply_and_deltas
    expected_message = parse_completion_message(json.dumps({"choices": [{"message": message}]}).encode())
    assert expected_message == {name: value for name, value in message.items() if value}
    assert merge_chunks(*map(build_chunk, deltas), b"[DONE]") == expected_message
