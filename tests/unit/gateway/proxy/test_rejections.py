"""Which provider errors permit a retry with stored history as plain text."""

import json

import pytest

from turnkeep_core.application.chat.plain_text_retry import PromptRejection
from turnkeep_gateway.proxy.rejections import find_rejection


def encode_error(message, code=None):
    return json.dumps({"error": {"message": message, "code": code}}).encode()


@pytest.mark.parametrize(
    ("status", "payload"),
    [
        *[(status, encode_error("No.")) for status in (401, 402, 403, 408, 409, 429, 502, 503, 504, 529)],
        (429, encode_error("Too many tokens, please wait before trying again.")),
        (400, encode_error("API key not valid. Please pass a valid API key.")),
        (413, encode_error("Request too large on tokens per minute.", "rate_limit_exceeded")),
        (404, encode_error("The model does not exist.", "model_not_found")),
        (200, encode_error("Slow down.", 429)),
        (200, encode_error("No.", "401")),
        (200, encode_error("Overloaded")),
        (200, b'{"choices": [{"message": {"content": "error"}}], "error": null}'),
        (200, b'["error"]'),
        (200, b""),
    ],
)
def test_unrelated_error_is_not_a_rejection(status, payload):
    assert find_rejection(status, payload) is None


@pytest.mark.parametrize(
    ("status", "payload", "expected"),
    [
        (500, b"Internal Server Error", PromptRejection()),
        (200, encode_error("Roles must alternate."), PromptRejection()),
        (404, encode_error("No endpoints found that support image input."), PromptRejection()),
        (400, encode_error("prompt is too long: 210000 tokens > 200000 maximum"), PromptRejection(True, 10_000)),
        (400, encode_error("Range of input length should be [1, 6000]"), PromptRejection(True)),
        (400, encode_error("Inappropriate content.", "data_inspection_failed"), PromptRejection(True)),
        (400, encode_error("Invalid prompt: your prompt was flagged.", "invalid_prompt"), PromptRejection(True)),
        (200, encode_error("输入可能包含敏感内容"), PromptRejection(True)),
    ],
)
def test_rejection_is_classified(status, payload, expected):
    assert find_rejection(status, payload) == expected
