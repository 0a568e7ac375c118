import asyncio
import time
from email.utils import formatdate

import pytest

from tests.support.fake_clock import FakeClock
from tests.support.provider import ConnectionDrop, ErrorResponse, RawResponse, Reply
from turnkeep_core.llm.errors import InputRejectedError, InputTooLongError, InvalidReplyError, ModelOutageError
from turnkeep_core.llm.fallbacks import RAISED_REPLY_TOKENS
from turnkeep_core.llm.reply_schema import ReplySchema

pytest_plugins = ["tests.support.memory_model"]


SCHEMA = ReplySchema("test", {"type": "object"})


def request_reply(model, transcript="a chat", *, json_mode=False):
    instructions = 'Reply in JSON: {"facts": []}' if json_mode else "Summarise."
    return model.request_completion("test", instructions, transcript, schema=SCHEMA if json_mode else None)


@pytest.mark.parametrize(
    "reply",
    [
        "<think>a</think>Done.",
        "the template opened this</think>\nDone.",
        "<thought>a</thought>Done.",
        RawResponse(b'data: {"choices": [{"delta": {"content": "Done."}, "finish_reason": "STOP"}]}\r\n\r\n'),
        Reply("Done.", fields={"reasoning_content": "a"}),
        RawResponse(b'\n\n{"choices": [{"message": {"content": [{"type": "text", "text": "Done."}]}}]}'),
    ],
)
async def test_reasoning_is_stripped_from_the_reply(isolated_provider, memory_model, reply):
    isolated_provider.summary.enqueue(reply)
    assert await request_reply(memory_model) == "Done."


@pytest.mark.parametrize(
    "reply",
    [
        "  \n",
        "<think>and nothing else</think>",
        Reply("Half a sen", finish_reason="length"),
        Reply("Sorry.", finish_reason="content_filter"),
        Reply("Sorry.", finish_reason="content_filter: PROHIBITED_CONTENT"),
        Reply("", fields={"refusal": "I cannot."}),
    ],
)
async def test_blank_truncated_or_refused_reply_is_invalid(isolated_provider, memory_model, reply):
    isolated_provider.summary.responder = lambda call: reply
    with pytest.raises(InvalidReplyError):
        await request_reply(memory_model)


@pytest.mark.parametrize(
    "failure",
    [
        *(ErrorResponse(status, "private words") for status in (400, 401, 403, 404, 429, 500, 503)),
        RawResponse(b'{"error": {"message": "private words"}}'),
        RawResponse(b"<html>private words</html>", content_type="text/html"),
        ConnectionDrop(),
    ],
)
async def test_failure_for_every_input_is_an_outage_and_opens_the_breaker(isolated_provider, create_model, failure):
    memory_model = create_model(clock=FakeClock())
    isolated_provider.start_outage(failure)
    with pytest.raises(ModelOutageError) as outage:
        await request_reply(memory_model)
    assert "private" not in outage.value.cause
    call_count = len(isolated_provider.summary.calls)
    with pytest.raises(ModelOutageError):
        await request_reply(memory_model)
    assert len(isolated_provider.summary.calls) == call_count


@pytest.mark.parametrize(
    "failure", [ErrorResponse(400), ErrorResponse(403), ErrorResponse(500), ErrorResponse(503), ConnectionDrop()]
)
async def test_failure_for_one_input_is_an_invalid_reply_and_does_not_open_the_breaker(
    isolated_provider, memory_model, failure
):
    isolated_provider.summary.responder = lambda call: failure if "poison" in call.text else "Done."
    with pytest.raises(InvalidReplyError):
        await request_reply(memory_model, "poison")
    assert await request_reply(memory_model) == "Done."


async def test_timeout_for_every_input_is_an_outage(isolated_provider, create_model):
    isolated_provider.summary.hold_calls()
    with pytest.raises(ModelOutageError, match="timed out"):
        await request_reply(create_model(memory_timeout_seconds=0.2))


async def test_timeout_for_one_input_is_an_invalid_reply(isolated_provider, create_model):
    gate = isolated_provider.summary.hold_calls()
    request = asyncio.ensure_future(request_reply(create_model(memory_timeout_seconds=2)))
    await gate.wait_for_calls(2)
    gate.release()
    with pytest.raises(InvalidReplyError, match="timed out"):
        await request


@pytest.mark.parametrize("format_header", [str, lambda seconds: formatdate(time.time() + seconds, usegmt=True)])
async def test_retry_after_header_sets_the_retry_delay(isolated_provider, memory_model, format_header):
    isolated_provider.summary.enqueue(
        ErrorResponse(429, "Too many tokens.", headers={"Retry-After": format_header(30)})
    )
    with pytest.raises(ModelOutageError) as outage:
        await request_reply(memory_model)
    assert 20 < outage.value.retry_delay <= 45


async def test_requests_resume_after_the_retry_delay(isolated_provider, create_model):
    clock = FakeClock()
    memory_model = create_model(clock=clock)
    isolated_provider.summary.enqueue(ErrorResponse(429), "One.", "Two.")
    with pytest.raises(ModelOutageError) as outage:
        await request_reply(memory_model)
    clock.advance_time(outage.value.retry_delay)
    assert await request_reply(memory_model) == "One."
    assert await request_reply(memory_model) == "Two."


@pytest.mark.parametrize("field", ["max_tokens", "temperature"])
async def test_rejected_parameter_is_omitted_from_later_requests(isolated_provider, memory_model, field):
    rejection = ErrorResponse(400, f"Unsupported parameter: '{field}'.")
    isolated_provider.extraction.responder = lambda call: rejection if field in call.body else "{}"
    for _ in range(2):
        assert await request_reply(memory_model, json_mode=True) == "{}"
    assert [field in call.body for call in isolated_provider.extraction.calls] == [True, False, False]


@pytest.mark.parametrize(
    ("rejected_types", "expected_types"),
    [
        (["json_schema"], ["json_schema", "json_object", "json_object"]),
        (["json_schema", "json_object"], ["json_schema", "json_object", None, None]),
    ],
)
async def test_rejected_schema_falls_back_to_json_mode_and_then_to_text(
    isolated_provider, memory_model, rejected_types, expected_types
):
    def get_format_type(call):
        return call.body.get("response_format", {}).get("type")

    rejection = ErrorResponse(400, "This response_format type is unavailable.")
    isolated_provider.extraction.responder = lambda call: rejection if get_format_type(call) in rejected_types else "{}"
    for _ in range(2):
        await request_reply(memory_model, json_mode=True)
    await request_reply(memory_model)
    assert list(map(get_format_type, isolated_provider.extraction.calls)) == expected_types
    assert "response_format" not in isolated_provider.summary.calls[0].body


async def test_error_message_that_echoes_the_input_does_not_persist_a_fallback(isolated_provider, memory_model):
    isolated_provider.extraction.responder = lambda call: (
        ErrorResponse(400, call.text) if "poison" in call.text else "{}"
    )
    with pytest.raises(InvalidReplyError):
        await request_reply(memory_model, "poison response_format", json_mode=True)
    await request_reply(memory_model, json_mode=True)
    assert "response_format" in isolated_provider.extraction.calls[-1].body


@pytest.mark.parametrize(
    "failure",
    [
        Reply("", fields={"reasoning": "Hmm"}, finish_reason="length"),
        Reply("User is", finish_reason="length"),
        ErrorResponse(400, "Could not finish the message because max_tokens or model output limit was reached."),
    ],
)
async def test_token_limit_is_raised_once_when_reasoning_exhausts_it(isolated_provider, memory_model, failure):
    isolated_provider.summary.responder = lambda call: failure if call.body["max_tokens"] < 5_000 else "Done."
    for _ in range(2):
        assert await request_reply(memory_model) == "Done."
    assert len(isolated_provider.summary.calls) == 3


async def test_reply_that_exceeds_the_raised_limit_is_not_retried(isolated_provider, memory_model):
    isolated_provider.summary.responder = lambda call: Reply("User is", finish_reason="length")
    with pytest.raises(InputTooLongError):
        await request_reply(memory_model)
    assert [call.body["max_tokens"] for call in isolated_provider.summary.calls] == [800, RAISED_REPLY_TOKENS]


@pytest.mark.parametrize("message", ["Range of max_tokens should be [1, 8192]", "The maximum context length is 8192."])
async def test_token_limit_is_omitted_if_the_raised_limit_is_rejected(isolated_provider, memory_model, message):
    isolated_provider.summary.enqueue(Reply("", finish_reason="length"), ErrorResponse(400, message), "Done.")
    assert await request_reply(memory_model) == "Done."
    assert "max_tokens" not in isolated_provider.summary.calls[-1].body


@pytest.mark.parametrize(
    "failure",
    [
        *(Reply("User is", finish_reason=reason) for reason in ("insufficient_system_resource", "error", "abort")),
        RawResponse(b'{"choices": [{"message": {"content": "User is"}, "error": {"code": 502}}]}'),
        RawResponse(b'data: {"choices": [{"delta": {"content": "User is"}}]}\n\n'),
        RawResponse(b'data: {"choices": [{"delta": {"content": "User is"}}]}\n\ndata: {"error": "failed"}\n\n'),
    ],
)
async def test_incomplete_reply_with_status_200_is_a_transient_failure(isolated_provider, memory_model, failure):
    isolated_provider.summary.enqueue(failure, "Done.")
    assert await request_reply(memory_model) == "Done."
    isolated_provider.start_outage(failure)
    with pytest.raises(ModelOutageError):
        await request_reply(memory_model)


@pytest.mark.parametrize(
    "failure",
    [
        ErrorResponse(429, "Tokens per minute limit exceeded - too many tokens processed."),
        ErrorResponse(400, "Too many tokens, please wait before trying again."),
        RawResponse(b'{"error": {"code": 429, "message": "Too many tokens."}}'),
    ],
)
async def test_token_rate_limit_is_an_outage(isolated_provider, memory_model, failure):
    isolated_provider.summary.enqueue(failure)
    with pytest.raises(ModelOutageError):
        await request_reply(memory_model)
    assert len(isolated_provider.summary.calls) == 1


@pytest.mark.parametrize(
    "failure",
    [
        ErrorResponse(400, "Input data may contain inappropriate content.", "data_inspection_failed"),
        ErrorResponse(400, "The response was filtered.", "content_filter"),
        Reply(finish_reason="content_filter"),
    ],
)
async def test_content_filter_is_not_retried(isolated_provider, memory_model, failure):
    isolated_provider.summary.enqueue(failure)
    with pytest.raises(InputRejectedError):
        await request_reply(memory_model)
    assert len(isolated_provider.summary.calls) == 1


@pytest.mark.parametrize(
    "message",
    [
        "This model only support stream mode, please enable the stream parameter to access the model.",
        "current user api does not support http call",
    ],
)
async def test_model_that_only_streams_is_called_with_a_stream(isolated_provider, memory_model, message):
    reply = Reply("你住在杭州。Done.", fields={"reasoning_content": "Hmm"})
    isolated_provider.summary.responder = lambda call: reply if call.body.get("stream") else ErrorResponse(400, message)
    for _ in range(2):
        assert await request_reply(memory_model) == "你住在杭州。Done."
    assert len(isolated_provider.summary.calls) == 3


async def test_context_overflow_raises_input_too_long(isolated_provider, memory_model):
    isolated_provider.summary.enqueue(ErrorResponse(400, "max_tokens is too large: the maximum context length is 2048"))
    with pytest.raises(InputTooLongError):
        await request_reply(memory_model)


async def test_context_overflow_in_the_trial_request_closes_the_breaker(isolated_provider, create_model):
    clock = FakeClock()
    memory_model = create_model(clock=clock)
    isolated_provider.summary.enqueue(ErrorResponse(429), ErrorResponse(400, "context_length_exceeded"), "Done.")
    with pytest.raises(ModelOutageError) as outage:
        await request_reply(memory_model)
    clock.advance_time(outage.value.retry_delay)
    with pytest.raises(InputTooLongError):
        await request_reply(memory_model)
    assert await request_reply(memory_model) == "Done."


async def test_extra_body_adds_and_removes_parameters(isolated_provider, create_model):
    await request_reply(create_model(memory_extra_body={"enable_thinking": False, "temperature": None}))
    body = isolated_provider.summary.calls[0].body
    assert body["enable_thinking"] is False
    assert "temperature" not in body


async def test_requests_over_the_concurrency_limit_are_queued(isolated_provider, create_model):
    memory_model = create_model(memory_concurrency=2)
    gate = isolated_provider.summary.hold_calls()
    requests = asyncio.gather(*(request_reply(memory_model) for _ in range(6)))
    await gate.wait_for_calls(2)
    assert len(isolated_provider.summary.calls) == 2
    gate.release()
    assert len(await requests) == 6
