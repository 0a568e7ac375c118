"""OpenAI chat messages, which are validated, token-counted and serialized once, when they are written.

A message is stored whole, including unknown fields. The few attributes that reads need are stored beside its JSON, so a
read copies bytes into the response without parsing any message.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from turnkeep.errors import BadRequest
from turnkeep_core.common.json_codec import decode_json, encode_json
from turnkeep_core.common.tokenizer import TOKENS_PER_MESSAGE, count_tokens
from turnkeep_core.domain.reasoning import REASONING_PART_TYPES, strip_reasoning

ChatMessage = dict[str, Any]

INSTRUCTION_ROLES = frozenset({"system", "developer"})
ROLES = ("system", "developer", "user", "assistant", "tool", "function")
REASONING_FIELDS = ("reasoning_content", "reasoning")
_BILLED_FIELDS = (*REASONING_FIELDS, "name", "refusal")

# The Responses API items from which a message was converted. They are valid only while its content is unchanged.
ITEMS_FIELD = "turnkeep_items"
# The id of the Responses API response that ends with this message.
RESPONSE_ID_FIELD = "turnkeep_response_id"

# OpenAI's token cost for a low-detail image. An attachment's bytes are never counted as text.
TOKENS_PER_ATTACHMENT = 85

_DATA_URL_PATTERN = re.compile(r"data:[\w.+/-]{1,100};base64,[A-Za-z0-9+/=]+")


class StoredMessage(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Stored as a JSON array, so the order of the fields is part of the storage format."""

    role: str
    token_count: int
    is_plain: bool  # a user or assistant message that is valid in a prompt unchanged, without any other message
    tool_call_ids: tuple[str, ...]  # of an assistant message: the calls that it makes
    tool_call_id: str | None  # of a tool message: the call whose result it is
    json: msgspec.Raw
    continues_prefill: bool = False  # of an assistant message: its text continues the previous message's

    def to_dict(self) -> ChatMessage:
        message: ChatMessage = decode_json(self.json)
        return message


class ValidationProblem(NamedTuple):
    field_path: str
    requirement: str

    def build_error(self, parent_path: str) -> BadRequest:
        field = parent_path + self.field_path
        return BadRequest(f"{field} {self.requirement}.", param=field)


def encode_messages(messages: Sequence[Any]) -> list[StoredMessage]:
    """Validate untrusted `messages` and convert them to their stored form."""
    validate_messages(messages)
    return [
        StoredMessage(
            role=message["role"],
            token_count=_count_message_tokens(message),
            is_plain=_is_plain(message),
            tool_call_ids=tuple([call["id"] for call in message.get("tool_calls") or ()]),
            tool_call_id=message["tool_call_id"] if message["role"] == "tool" else None,
            json=msgspec.Raw(encode_json(message)),
        )
        for message in messages
    ]


def validate_messages(messages: Sequence[Any], param: str = "messages") -> None:
    for index, message in enumerate(messages):
        if problem := _find_validation_problem(message):
            raise problem.build_error(f"{param}[{index}]")


def remove_items(message: ChatMessage) -> ChatMessage:
    """Return `message` without the fields that only the Responses API uses."""
    if ITEMS_FIELD not in message and RESPONSE_ID_FIELD not in message:
        return message
    return {name: value for name, value in message.items() if name not in (ITEMS_FIELD, RESPONSE_ID_FIELD)}


def extract_text(message: ChatMessage) -> str:
    """Return the message's content as text, without attachments."""
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if is_text_part(part))
    return content or ""


def extract_indexable_text(message: ChatMessage) -> str:
    """Return the text that summaries, facts and the index may use: no base64 data, and no assistant reasoning."""
    if isinstance(content := message.get("content"), list):
        message = message | {"content": [part for part in content if part["type"] not in REASONING_PART_TYPES]}
    text = _DATA_URL_PATTERN.sub("[attachment]", extract_text(message))
    return (strip_reasoning(text) if message["role"] == "assistant" else text).strip()


def extract_attachments(message: ChatMessage) -> list[dict[str, Any]]:
    content = message.get("content")
    return [part for part in content if not is_text_part(part)] if isinstance(content, list) else []


def is_text_part(part: dict[str, Any]) -> bool:
    return isinstance(part.get("text"), str)


def _is_plain(message: ChatMessage) -> bool:
    return (
        message["role"] in ("user", "assistant")
        and message.get("content") is not None
        and message.get("tool_calls") is None
    )


def _count_message_tokens(message: ChatMessage) -> int:
    attachment_count = len(extract_attachments(message))
    return count_tokens(_extract_billed_text(message)) + TOKENS_PER_MESSAGE + TOKENS_PER_ATTACHMENT * attachment_count


def _extract_billed_text(message: ChatMessage) -> str:
    if len(message) == 2 and "content" in message:
        return extract_text(message)
    values = [extract_text(message), *map(message.get, _BILLED_FIELDS)]
    functions = [call.get("function") or call.get("custom") for call in message.get("tool_calls") or ()]
    for function in (*functions, message.get("function_call")):
        if isinstance(function, dict):
            values += function.values()
    return "".join([value for value in values if isinstance(value, str)])


def _find_validation_problem(message: Any) -> ValidationProblem | None:
    if not isinstance(message, dict):
        return ValidationProblem("", "must be an object with a role and content")
    role, content, tool_calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if role not in ROLES:
        return ValidationProblem(".role", "must be one of " + ", ".join(ROLES))
    if isinstance(content, list):
        for index, part in enumerate(content):
            if not isinstance(part, dict) or not isinstance(part.get("type"), str):
                return ValidationProblem(f".content[{index}]", "must be an object with a type")
            if part["type"] == "text" and not is_text_part(part):
                return ValidationProblem(f".content[{index}].text", "must be a string")
    elif not isinstance(content, str) and not (content is None and role in ("assistant", "function")):
        return ValidationProblem(".content", "must be a string or a list of parts")
    if role == "tool" and not isinstance(message.get("tool_call_id"), str):
        return ValidationProblem(".tool_call_id", "must be a string: the id of the tool call")
    if tool_calls is not None:
        if not isinstance(tool_calls, list) or (tool_calls and role != "assistant"):
            return ValidationProblem(".tool_calls", "must be a list, and is valid only in an assistant message")
        for index, call in enumerate(tool_calls):
            if not isinstance(call, dict) or not isinstance(call.get("id"), str):
                return ValidationProblem(f".tool_calls[{index}].id", "must be a string")
    return None
