"""A conversation's preview: the start of the text of its first user message.

A turn can have megabytes of text or attachments, so a listing reads only a fragment of its stored JSON.
"""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic_core import from_json

from turnkeep_core.domain.messages import StoredMessage, is_text_part

MAX_PREVIEW_LENGTH = 200
# How the JSON of a `StoredMessage` with the role "user" starts.
USER_MESSAGE_PREFIX = '["user",'
FRAGMENT_BYTES = 2_048


def build_preview(messages: Iterable[StoredMessage]) -> str | None:
    """Return None if no message is the user's, or if the first such message has no text."""
    message = next((message for message in messages if message.role == "user"), None)
    return _extract_preview(message.to_dict()["content"]) if message else None


def parse_preview(fragment: bytes) -> str | None:
    """Return the preview, or None if `fragment` is insufficient. It starts at a `USER_MESSAGE_PREFIX`."""
    document = "[" + fragment.decode(errors="ignore")  # the last character may be incomplete
    if preview := _parse_partial_json(document, allow_partial="on"):
        return preview
    preview = _parse_partial_json(document, allow_partial="trailing-strings")
    return preview if preview and len(preview) == MAX_PREVIEW_LENGTH else None


def _parse_partial_json(document: str, allow_partial: Literal["on", "trailing-strings"]) -> str | None:
    """With `allow_partial="on"`, a string that the end of `document` truncates is dropped."""
    try:
        messages = from_json(document, allow_partial=allow_partial, cache_strings=False)
    except ValueError:
        return None
    match messages:
        case [["user", int(), bool(), list(), None, {"content": content}, *_], *_]:
            return _extract_preview(content)
    return None


def _extract_preview(content: Any) -> str | None:
    if isinstance(content, list):
        texts = (part["text"] for part in content if isinstance(part, dict) and is_text_part(part))
        content = next(filter(None, texts), None)
    return content[:MAX_PREVIEW_LENGTH] if content and isinstance(content, str) else None
