"""Responses API items in a proxied request: their validation, and their conversion to and from chat messages.

The proxy matches, stores and budgets chat messages only. `turnkeep.adapters.items` defines the mapping, in which a
message carries the items that its chat fields cannot reproduce.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile
from typing import Any

from turnkeep.adapters.items import (
    convert_to_items,
    convert_to_messages,
    convert_window_to_items,
    get_call_id,
    is_message,
    is_reasoning,
)
from turnkeep.errors import BadRequest
from turnkeep_core.domain.messages import ITEMS_FIELD, RESPONSE_ID_FIELD, ChatMessage, ValidationProblem, remove_items

type Item = dict[str, Any]

_MESSAGE_ROLES = ("user", "assistant", "system", "developer")
_STRING_FIELDS = ("type", "id", "call_id", "approval_request_id", "name")
_OUTPUT_TYPES_WITH_CONTENT = ("function_call_output", "custom_tool_call_output")
# These items configure one request. Like system messages, they are forwarded and not stored.
_DIRECTIVE_TYPES = frozenset({"additional_tools", "configuration_update", "compaction_trigger"})


def validate_items(items: Sequence[Any], param: str) -> None:
    """Check the fields that the conversion reads. Unknown item types and fields are left to the provider."""
    for index, item in enumerate(items):
        if problem := _find_validation_problem(item):
            raise problem.build_error(f"{param}[{index}]")


def convert_input_to_messages(items: Iterable[Item]) -> list[ChatMessage]:
    """A run of directives becomes a developer message without content."""
    messages: list[ChatMessage] = []
    for is_directive_run, run in groupby(items, lambda item: item.get("type") in _DIRECTIVE_TYPES):
        run_items = list(run)
        messages += [_build_directive(run_items)] if is_directive_run else convert_to_messages(run_items)
    # Trailing items of an unknown type are the caller's, and must not be mistaken for a prefill.
    last_items = messages[-1].get(ITEMS_FIELD) if messages and messages[-1]["role"] == "assistant" else None
    if last_items and not any(map(_is_model_output, last_items)):
        messages[-1] = _build_directive(last_items)
    return messages


def convert_output_to_messages(items: Sequence[Any], response_id: object, *, is_complete: bool) -> list[ChatMessage]:
    """There are several messages if a hosted tool's output is an item of its own.

    Of an incomplete response, only the items up to its last message before any tool call are kept.
    """
    validate_items(items, "output")
    if any(is_message(item) and item["role"] != "assistant" for item in items):
        raise BadRequest("output must contain only messages with the role assistant.", param="output")
    if not is_complete:
        items = list(takewhile(lambda item: not get_call_id(item), items))
        while items and not is_message(items[-1]):
            items.pop()
        if not items:
            return []
    messages = convert_to_messages(items) or [{"role": "assistant", "content": ""}]
    if isinstance(response_id, str) and response_id:
        messages[-1][RESPONSE_ID_FIELD] = response_id
    return messages


def convert_prompt_to_items(
    leading_messages: Sequence[ChatMessage], window: Sequence[ChatMessage], input_messages: Sequence[ChatMessage]
) -> list[Item]:
    """`input_messages` may start with the results of the last tool calls in `window`."""
    results = list(takewhile(lambda message: message["role"] == "tool", input_messages)) if window else []
    leading_items, input_items = convert_to_items(leading_messages), convert_to_items(input_messages[len(results) :])
    sent_ids = {item.get("id") for item in (*leading_items, *input_items)}
    reversed_window = []
    for message in reversed(window):
        reversed_window.append(_select_replayable_items(message, sent_ids))
        sent_ids.update(item.get("id") for item in reversed_window[-1].get(ITEMS_FIELD, ()))
    return leading_items + convert_window_to_items([*reversed(reversed_window), *results]) + input_items


def list_stored_items(message: ChatMessage) -> list[Item]:
    """Return the items that `message` carries, unless they are invalid: the REST API stores any field unchecked."""
    items = message.get(ITEMS_FIELD)
    return items if isinstance(items, list) and not any(map(_find_validation_problem, items)) else []


def remove_redundant_items(message: ChatMessage) -> ChatMessage:
    """Remove a user message's item if it only repeats the content, which would double the size of an attachment."""
    match message.get(ITEMS_FIELD):
        case [{"role": "user"} as item] if item.keys() <= {"type", "role", "content"}:
            return remove_items(message)
    return message


def restore_reasoning_items(resent_reply: ChatMessage, stored_reply: ChatMessage) -> ChatMessage:
    """Return `stored_reply` if `resent_reply` is the same tool calls and text without their reasoning items."""
    is_reasoning_missing = _has_reasoning(stored_reply) and not _has_reasoning(resent_reply)
    is_same_call = resent_reply.get("tool_calls") and all(
        resent_reply.get(name) == stored_reply.get(name) for name in ("content", "tool_calls")
    )
    return _select_replayable_items(stored_reply, set()) if is_reasoning_missing and is_same_call else resent_reply


def is_reasoning_only(reply: ChatMessage) -> bool:
    items = list_stored_items(reply)
    return bool(items) and all(map(is_reasoning, items))


def is_directive(message: ChatMessage) -> bool:
    return message["role"] == "developer" and not all(map(is_message, message.get(ITEMS_FIELD, ())))


def is_replayable(item: Item) -> bool:
    """A compaction item is an opaque summary of the whole prompt, so it would carry turns that are erased later."""
    return item.get("type") != "compaction"


def _is_model_output(item: Item) -> bool:
    return (
        is_message(item) or is_reasoning(item) or bool(get_call_id(item)) or (item.get("type") or "").endswith("_call")
    )


def _has_reasoning(message: ChatMessage) -> bool:
    return any(map(is_reasoning, list_stored_items(message)))


def _build_directive(items: list[Item]) -> ChatMessage:
    return {"role": "developer", "content": "", ITEMS_FIELD: items}


def _select_replayable_items(message: ChatMessage, sent_ids: set[str | None]) -> ChatMessage:
    """Providers reject a repeated item id, so a message that has one of `sent_ids` is sent without its items."""
    if ITEMS_FIELD not in message:
        return message
    items = list(filter(is_replayable, list_stored_items(message)))
    is_repeated = any(item["id"] in sent_ids for item in items if item.get("id"))
    return message | {ITEMS_FIELD: [] if is_repeated else items}


def _find_validation_problem(item: Any) -> ValidationProblem | None:
    if not isinstance(item, dict):
        return ValidationProblem("", "must be an object")
    for name in _STRING_FIELDS:
        if not isinstance(item.get(name), str | None):
            return ValidationProblem(f".{name}", "must be a string")
    if is_message(item) or item.get("type") == "message":
        if item.get("role") not in _MESSAGE_ROLES:
            return ValidationProblem(".role", "must be one of " + ", ".join(_MESSAGE_ROLES))
        return _find_content_problem(item.get("content"), ".content")
    if item.get("type") in _OUTPUT_TYPES_WITH_CONTENT:
        return _find_content_problem(item.get("output"), ".output")
    if item.get("type") == "item_reference" and not item.get("id"):
        return ValidationProblem(".id", "must be a non-empty string")
    if not item.get("type") and not item.get("id"):
        return ValidationProblem("", "must have a role or a type")
    return None


def _find_content_problem(content: object, field_path: str) -> ValidationProblem | None:
    if not isinstance(content, str | list):
        return ValidationProblem(field_path, "must be a string or a list of parts")
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if not isinstance(part, dict) or not isinstance(part.get("type"), str):
            return ValidationProblem(f"{field_path}[{index}]", "must be an object with a type")
        has_text = part["type"] in ("input_text", "output_text", "text") or part.get("text") is not None
        if has_text and not isinstance(part.get("text"), str):
            return ValidationProblem(f"{field_path}[{index}].text", "must be a string")
        if not isinstance(part.get("refusal"), str | None):
            return ValidationProblem(f"{field_path}[{index}].refusal", "must be a string")
    return None
