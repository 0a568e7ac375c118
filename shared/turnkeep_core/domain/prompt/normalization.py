"""Converts the messages of a stored turn to the form in which they are sent.

A message is rebuilt from the fields that every provider accepts, so cache markers and unknown fields are never sent.
The result depends only on the turn and the options, which keeps the prefix of successive prompts stable.
`window` applies the rules that span turns.
"""

import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.messages import (
    INSTRUCTION_ROLES,
    ITEMS_FIELD,
    REASONING_FIELDS,
    TOKENS_PER_ATTACHMENT,
    ChatMessage,
    StoredMessage,
    encode_messages,
    extract_attachments,
    extract_text,
    is_text_part,
    remove_items,
)
from turnkeep_core.domain.prompt.provider_fields import ReasoningScope, extract_provider_fields, select_required_fields
from turnkeep_core.domain.reasoning import REASONING_PART_TYPES, strip_reasoning

type ContentPart = dict[str, Any]

# An attachment costs 1 token per _ATTACHMENT_BYTES_PER_TOKEN bytes, plus TOKENS_PER_ATTACHMENT, so that a token budget
# also bounds a prompt's size.
_ATTACHMENT_BYTES_PER_TOKEN = 256
_ATTACHMENT_TYPES = ("image_url", "video_url", "audio_url", "input_audio", "file")
_RESPONSES_ATTACHMENT_TYPES = ("input_image", "input_file")
_INVALID_NAME_CHARACTER_PATTERN = re.compile(r"[\s<|\\/>]")
_COUNTED_FIELDS = ("content", "name", "refusal", "tool_calls", "function_call", *REASONING_FIELDS)
_EMPTY_RESULT_TEXT = "(no output)"

# Matches the JSON of a message up to its first visible character, if `content` is a string and either the first field
# or the first after `role`. The byte sequences are the UTF-8 of the non-ASCII characters that `str.strip` removes.
_match_text_start = re.compile(
    rb'\{(?:"role":"\w++",)?+"content":"(?: |\\n)*+'
    rb'(?!"|\\[^"\\]|\xc2[\x85\xa0]|\xe1\x9a\x80|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]|\xe2\x81\x9f|\xe3\x80\x80)'
).match
_search_reasoning_tag = re.compile(rb"<[\w/|:]{0,16}?(?:think|THINK|thought|reasoning|channel)").search
# Integers, because a search for one byte is much faster than a search for a string.
_QUOTE, _LESS_THAN, _BRACKET, _PIPE = b'"<]|'
_TRIANGLE = "◁".encode()


class NormalizationOptions(msgspec.Struct, frozen=True, gc=False):
    reasoning: ReasoningScope = "tool_rounds"
    keeps_items: bool = False  # whether ITEMS_FIELD is sent


def is_plain_text(messages: list[StoredMessage]) -> bool:
    """Whether `messages` are alternating user and assistant texts, for which `normalize_messages` changes nothing.

    This runs for every turn of every read, so it tests the JSON bytes without parsing them. `is_plain` does not
    suffice, because it is also set for empty content, attachments and extra fields.
    """
    previous_role = None
    for message in messages:
        document = bytes(message.json)
        if not message.is_plain or message.role == previous_role or not (text_start := _match_text_start(document)):
            return False
        # Another field requires a quote before the final `"}`, and a second `,"`. The first search is much faster.
        if document.find(_QUOTE, text_start.end()) != len(document) - 2 and document.count(b',"') != 1:
            return False
        if message.role == "assistant" and (
            (_LESS_THAN in document and _search_reasoning_tag(document))
            or (_BRACKET in document and b"THINK]" in document)
            or (_PIPE in document and b"think|" in document)
            or (_TRIANGLE[1] in document and _TRIANGLE in document)
        ):
            return False
        previous_role = message.role
    return True


def normalize_messages(
    messages: list[StoredMessage], options: NormalizationOptions, max_attachment_tokens: int | None
) -> list[StoredMessage]:
    """Return user, assistant and tool messages, none of them empty. `token_count` covers only what they contain.

    An attachment that costs `max_attachment_tokens` or more is replaced with a note. With None, the size of an
    attachment is neither limited nor counted.
    """
    drafts: list[_Draft] = []
    for stored_message in messages:
        if stored_message.role not in INSTRUCTION_ROLES:
            original = stored_message.to_dict()
            follows_result = bool(drafts) and drafts[-1].message["role"] == "tool"
            if message := _normalize_message(original, options, max_attachment_tokens, follows_result=follows_result):
                drafts.append(_Draft(message, original, stored_message))
    merged_drafts = []
    for _, run in groupby(drafts, _Draft.get_merge_key):
        merged_drafts += _merge_run(list(run))
    return [_encode_draft(draft, counts_size=max_attachment_tokens is not None) for draft in merged_drafts]


def remove_attachments(messages: list[StoredMessage]) -> list[StoredMessage]:
    """Replace each attachment in the normalized `messages` with a note, and remove items that cost as much as one."""
    text_messages = []
    for stored_message in messages:
        message = stored_message.to_dict()
        if extract_attachments(message) or _count_item_tokens(message) > TOKENS_PER_ATTACHMENT:
            (stored_message,) = encode_messages([remove_items(message) | {"content": _normalize_content(message, 0)}])
        text_messages.append(stored_message)
    return text_messages


def has_items(message: StoredMessage) -> bool:
    return ITEMS_FIELD in message.to_dict()


def join_contents(contents: list[Any]) -> str | list[ContentPart]:
    """Join the `content` values of several messages. The result is a string unless one of them is a list."""
    contents = [content for content in contents if content]
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    part_lists = [[{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents]
    return [part for parts in part_lists for part in parts]


def describe_call(function: dict[str, Any]) -> str:
    return f"[Called {function.get('name')} with {function.get('arguments', function.get('input'))}]"


@dataclass(frozen=True, slots=True)
class _Draft:
    """A normalized `message` before encoding, with its source decoded (`original`) and as stored (`stored_message`)."""

    message: ChatMessage
    original: ChatMessage
    stored_message: StoredMessage

    def get_merge_key(self) -> object:
        """Consecutive messages with equal keys have the same author, and may be merged."""
        if self.message["role"] == "tool" or ITEMS_FIELD in self.message:
            return id(self)
        return self.message["role"], self.message.get("name")


def _normalize_message(
    original: ChatMessage, options: NormalizationOptions, max_attachment_tokens: int | None, *, follows_result: bool
) -> ChatMessage | None:
    """Return None if the message is empty."""
    role = original["role"]
    keeps_items = options.keeps_items and bool(original.get(ITEMS_FIELD))
    if keeps_items and role != "user" and max_attachment_tokens is not None:
        keeps_items = _count_item_tokens(original) < max_attachment_tokens
    # Only a user message may have attachments, except in the Responses API.
    max_tokens = max_attachment_tokens if role == "user" or options.keeps_items else 0
    content = _normalize_content(original, max_tokens, accepts_responses_parts=options.keeps_items)
    message: ChatMessage = {"role": role, "content": content}
    if isinstance(name := original.get("name"), str) and name:
        message["name"] = _INVALID_NAME_CHARACTER_PATTERN.sub("_", name[:64])

    if role == "assistant":
        message |= _normalize_reply(original, content, options.reasoning)
        message |= select_required_fields(
            original | {"tool_calls": message.get("tool_calls")}, options.reasoning, follows_result=follows_result
        )
    elif role == "tool":
        message["tool_call_id"] = original["tool_call_id"]
    elif role == "function":  # deprecated, and rejected by most providers
        message = {"role": "user", "content": f"[Result of {name or 'the function'}] {extract_text(message)}"}

    if keeps_items and _describe_content(message) == _describe_content(original):
        return message | {"content": message["content"] or original.get("content"), ITEMS_FIELD: original[ITEMS_FIELD]}
    if role == "tool":
        return message | {"content": content or _EMPTY_RESULT_TEXT}
    return message if message["content"] or "tool_calls" in message else None


def _normalize_content(
    message: ChatMessage, max_attachment_tokens: int | None, *, accepts_responses_parts: bool = False
) -> str | list[ContentPart] | None:
    """Return None if the content is blank, and a list only if it has an attachment."""
    if isinstance(content := message.get("content"), list):
        parts = list(
            filter(None, [_normalize_part(part, max_attachment_tokens, accepts_responses_parts) for part in content])
        )
        if not all(map(is_text_part, parts)):
            return parts
        content = extract_text({"content": parts})
    return content if _has_text(content) else None


def _normalize_part(
    part: ContentPart, max_attachment_tokens: int | None, accepts_responses_parts: bool
) -> ContentPart | None:
    part_type = part["type"]
    if part_type in REASONING_PART_TYPES or part_type == "redacted_thinking":
        return None
    if is_text_part(part) or part_type == "refusal":
        text = part.get("text") or part.get("refusal")
        return {"type": "text", "text": text} if _has_text(text) else None
    attachment = None
    if part_type in _ATTACHMENT_TYPES and isinstance(payload := part.get(part_type), dict) and payload:
        attachment = {"type": part_type, part_type: payload}
    elif accepts_responses_parts and part_type in _RESPONSES_ATTACHMENT_TYPES:
        attachment = part
    if attachment and (max_attachment_tokens is None or _count_size_tokens(attachment) < max_attachment_tokens):
        return attachment
    return {"type": "text", "text": _describe_attachment(part)}


def _describe_attachment(part: ContentPart) -> str:
    file = part.get("file")
    filename = file.get("filename") if isinstance(file, dict) else None
    label = filename if isinstance(filename, str) and filename else part["type"].removesuffix("_url")
    return f"[Attachment omitted: {label[:100]}]"


def _normalize_reply(original: ChatMessage, content: object, scope: ReasoningScope) -> ChatMessage:
    """Return the `content` and `tool_calls` fields of an assistant message."""
    calls = [new_call for call in original.get("tool_calls") or () if (new_call := _normalize_call(call, scope))]
    if isinstance(content, str) and (not calls or scope == "none") and (text := strip_reasoning(content)) != content:
        content = text.strip()
    audio, function_call = original.get("audio"), original.get("function_call")
    # The id of an audio reply expires, so its transcript is sent instead.
    alternative_texts = (original.get("refusal"), audio.get("transcript") if isinstance(audio, dict) else None)
    content = content or next(filter(_has_text, alternative_texts), None)
    if isinstance(function_call, dict) and not isinstance(content, list):
        content = f"{content or ''}\n{describe_call(function_call)}".lstrip()
    return {"content": content, "tool_calls": calls} if calls else {"content": content}


def _normalize_call(call: dict[str, Any], scope: ReasoningScope) -> dict[str, Any] | None:
    """Return None if the call names no tool."""
    call_type = "custom" if call.get("type") == "custom" else "function"
    if not isinstance(tool := call.get(call_type), dict) or not _has_text(tool.get("name")):
        return None
    new_tool = {"name": tool["name"]}
    if call_type == "custom":
        new_tool["input"] = tool["input"] if isinstance(tool.get("input"), str) else ""
    else:
        new_tool["arguments"] = _normalize_arguments(tool.get("arguments"))
    new_call = {"id": call["id"], "type": call_type, call_type: new_tool}
    if scope != "none":
        new_call |= extract_provider_fields(call)
        new_tool |= extract_provider_fields(tool)
    return new_call


def _normalize_arguments(arguments: object) -> str:
    """Return the JSON of an object. Invalid arguments are not repaired, because the tool never received a repair."""
    if isinstance(arguments, dict):
        return encode_json(arguments).decode()
    if not isinstance(arguments, str):
        return "{}"
    try:
        msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except msgspec.DecodeError, RecursionError:
        return "{}"
    return arguments


def _describe_content(message: ChatMessage) -> object:
    """Return a value that is equal for two messages if the same Responses API items represent both."""
    functions = [call.get("function") for call in message.get("tool_calls") or ()]
    arguments = [function.get("arguments") if isinstance(function, dict) else None for function in functions]
    return extract_text(message).split(), len(extract_attachments(message)), arguments


def _merge_run(run: list[_Draft]) -> list[_Draft]:
    """Merge the consecutive messages of one author. A tool call ends a merged message, because results follow it."""
    merged_drafts, start_index = [], 0
    for end_index, draft in enumerate(run, 1):
        if end_index == len(run) or "tool_calls" in draft.message:
            if end_index - start_index > 1:
                content = _join_drafts(run[start_index:end_index])
                draft = _Draft(draft.message | {"content": content}, draft.original, draft.stored_message)
            merged_drafts.append(draft)
            start_index = end_index
    return merged_drafts


def _join_drafts(drafts: list[_Draft]) -> str | list[ContentPart]:
    """A prefill can end inside a word or a JSON string, so its continuation is appended without a separator."""
    contents: list[Any] = []
    for draft in drafts:
        content = draft.message["content"] or ""
        if draft.stored_message.continues_prefill and contents and type(contents[-1]) is type(content) is str:
            contents[-1] += content
        else:
            contents.append(content)
    return join_contents(contents)


def _encode_draft(draft: _Draft, *, counts_size: bool) -> StoredMessage:
    message, original = draft.message, draft.original
    if message == original:
        encoded_message = draft.stored_message
    elif all(message.get(name) == original.get(name) for name in ("role", *_COUNTED_FIELDS)):  # avoids tokenizing
        encoded_message = replace(draft.stored_message, json=msgspec.Raw(encode_json(message)))
    else:
        (encoded_message,) = encode_messages([message])
    if counts_size and (
        size_tokens := _count_item_tokens(message) + sum(map(_count_size_tokens, extract_attachments(message)))
    ):
        return replace(encoded_message, token_count=encoded_message.token_count + size_tokens)
    return encoded_message


def _count_item_tokens(message: ChatMessage) -> int:
    """The items of a reply or a tool result can hold an image that the message's content does not."""
    return _count_size_tokens(message[ITEMS_FIELD]) if ITEMS_FIELD in message and message["role"] != "user" else 0


def _count_size_tokens(payload: object) -> int:
    return len(encode_json(payload)) // _ATTACHMENT_BYTES_PER_TOKEN


def _has_text(value: object) -> bool:
    return isinstance(value, str) and bool(value) and not value.isspace()
