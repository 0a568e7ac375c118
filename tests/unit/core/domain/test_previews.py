import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.api import build_assistant_message, build_user_message
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.messages import encode_messages
from turnkeep_core.domain.previews import (
    FRAGMENT_BYTES,
    MAX_PREVIEW_LENGTH,
    USER_MESSAGE_PREFIX,
    build_preview,
    parse_preview,
)

IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 40}}


def extract_fragment(messages):
    document = encode_json(messages)
    return document[document.index(USER_MESSAGE_PREFIX.encode()) :]


@given(text=st.text('a 陈😀"\\\n\x00', max_size=260), has_image=st.booleans(), byte_count=st.integers(0, 900))
def test_a_truncated_fragment_gives_the_complete_preview_or_none(text, has_image, byte_count):
    content = [IMAGE_PART, {"type": "text", "text": text}] if has_image else text
    messages = encode_messages([build_user_message(content), build_assistant_message("Noted.")])
    assert parse_preview(extract_fragment(messages)[:byte_count]) in (None, build_preview(messages))


@pytest.mark.parametrize("character", ["a", "陈", "😀", "\x00"])
def test_a_fragment_is_sufficient_for_a_long_text(character):
    messages = encode_messages([build_user_message(character * 3_000)])
    assert parse_preview(extract_fragment(messages)[:FRAGMENT_BYTES]) == character * MAX_PREVIEW_LENGTH


def test_a_custom_field_is_not_parsed_as_a_message():
    messages = encode_messages([build_assistant_message("Hello.") | {"audience": ["user", "admin"]}])
    assert parse_preview(extract_fragment(messages)) is None
