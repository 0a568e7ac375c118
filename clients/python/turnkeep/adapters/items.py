"""Conversion between Responses API items and the chat messages that Turnkeep stores. The server imports it too.

The chat fields serve summaries, search and the proxy. If they cannot reproduce the items (reasoning, hosted tool calls,
ids), the message also carries the items in `turnkeep_items`. The items of one model response share one message, so a
window never separates a reasoning item from the item that requires it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

Item = Any
Message = dict[str, Any]
Content = str | list[dict[str, Any]]

_ITEMS_FIELD = "turnkeep_items"
_FILE_FIELDS = ("file_data", "file_id", "filename")
# A call is stored as a chat tool call, so that a window keeps or omits it together with its output.
# These are the calls whose output's type is not their own with the suffix "_output".
_IRREGULAR_OUTPUT_TYPES = {"tool_search_call": "tool_search_output", "mcp_approval_request": "mcp_approval_response"}


def convert_to_messages(items: Iterable[Item]) -> list[Message]:
    groups: list[list[Item]] = []
    for item in items:
        if groups and _get_role(item) == _get_role(groups[-1][-1]) == "assistant":
            groups[-1].append(item)
        else:
            groups.append([item])
    return [_build_message(group) for group in groups]


def convert_to_items(messages: Sequence[Message]) -> list[Item]:
    return [item for message in messages for item in _get_items(message)]


def convert_to_last_items(messages: Sequence[Message], limit: int) -> list[Item]:
    """Return the last `limit` items. If a reasoning item is omitted, remove the ids of the items that require it."""
    items: list[Item] = []
    for message in reversed(messages):
        message_items = _get_items(message)
        start = max(len(items) + len(message_items) - limit, 0)
        if any(map(is_reasoning, message_items[:start])):
            message_items = [remove_id(item) for item in message_items]
        items[:0] = message_items[start:]
    return items


def convert_window_to_items(window: Sequence[Message]) -> list[Item]:
    """Convert a context's messages, of which the server may have truncated some and removed their items."""
    items: list[Item] = []
    for group in _group_tool_rounds(window):
        group_items = convert_to_items(group)
        output_types = {get_answered_call_id(item): item.get("type") for item in group_items}
        has_mismatched_output = any(
            output_types.get(call_id) != _IRREGULAR_OUTPUT_TYPES.get(item["type"], f"{item['type']}_output")
            for item in group_items
            if (call_id := get_call_id(item))
        )
        # The Responses API rejects a reasoning item that no other output item follows.
        while group_items and is_reasoning(group_items[-1]):
            group_items.pop()
        if has_mismatched_output or not group_items:
            group_items = [item for message in group for item in _convert_chat_fields(message)]
        items += group_items
    return items


def _group_tool_rounds(messages: Sequence[Message]) -> list[list[Message]]:
    groups: list[list[Message]] = []
    for message in messages:
        if groups and message["role"] == "tool":
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups


def is_message(item: Item) -> bool:
    return "role" in item and item.get("type") in ("message", None)


def get_call_id(item: Item) -> str | None:
    """Return the id with which an output answers `item`. Most hosted tool calls have no output item, and no such id."""
    item_type = item.get("type") or ""
    if item_type == "mcp_approval_request":
        return item.get("id") or None
    return (item.get("call_id") or None) if item_type.endswith("_call") else None


def get_answered_call_id(item: Item) -> str | None:
    item_type = item.get("type") or ""
    if item_type.endswith("_call_output") or item_type in _IRREGULAR_OUTPUT_TYPES.values():
        return item.get("call_id") or item.get("approval_request_id") or None
    return None


def is_reasoning(item: Item) -> bool:
    return bool(item.get("type") == "reasoning")


def _get_role(item: Item) -> str:
    if is_message(item):
        return str(item["role"])
    return "tool" if get_answered_call_id(item) else "assistant"


def remove_id(item: Item) -> Item:
    """Remove `id` from a message or a tool call. Other item types are invalid without an `id`."""
    if is_message(item) or item.get("type") in ("function_call", "custom_tool_call"):
        return {name: value for name, value in item.items() if name != "id"}
    return item


def _build_message(items: list[Item]) -> Message:
    item, role = items[0], _get_role(items[0])
    if role == "assistant":
        message = _build_assistant_message(items)
    elif role == "tool":
        output = item.get("output")
        has_content = isinstance(output, str) or item["type"] in ("function_call_output", "custom_tool_call_output")
        content = _convert_to_chat_content(output or "") if has_content else _build_placeholder(item)
        message = {"role": role, "tool_call_id": get_answered_call_id(item), "content": content}
    else:
        message = {"role": role, "content": _convert_to_chat_content(item["content"])}
    return message if _convert_chat_fields(message) == items else message | {_ITEMS_FIELD: items}


def _build_assistant_message(items: list[Item]) -> Message:
    text = "\n".join(filter(None, (extract_text(item["content"]) for item in items if is_message(item))))
    if tool_calls := [_build_tool_call(item) for item in items if get_call_id(item)]:
        return {"role": "assistant", "content": text or None, "tool_calls": tool_calls}
    # A window omits an empty message, and its items with it.
    return {"role": "assistant", "content": text if text or is_message(items[-1]) else _build_placeholder(items[-1])}


def _build_tool_call(item: Item) -> dict[str, Any]:
    arguments = item.get("arguments") if isinstance(item.get("arguments"), str) else None
    function = {"name": item.get("name") or item["type"], "arguments": arguments or "{}"}
    return {"id": get_call_id(item), "type": "function", "function": function}


def _build_placeholder(item: Item) -> str:
    return f"[{item.get('type', 'item_reference')}]"


def _get_items(message: Message) -> list[Item]:
    items = message.get(_ITEMS_FIELD)
    return list(items) if isinstance(items, list) and items else _convert_chat_fields(message)


def _convert_chat_fields(message: Message) -> list[Item]:
    role, content = message["role"], message.get("content") or ""
    if role == "assistant":
        calls = [_build_function_call_item(tool_call) for tool_call in message.get("tool_calls") or ()]
        if not (text := extract_text(content)):
            return calls
        part = {"type": "output_text", "text": text, "annotations": []}
        return [{"type": "message", "role": role, "status": "completed", "content": [part]}, *calls]
    if role == "tool":
        output = _convert_to_item_content(content)
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": output}]
    return [] if role == "function" else [{"role": role, "content": _convert_to_item_content(content)}]


def _build_function_call_item(tool_call: dict[str, Any]) -> Item:
    tool = tool_call.get("function") or tool_call.get("custom") or {}
    arguments = tool.get("arguments") or "{}"
    return {"type": "function_call", "call_id": tool_call["id"], "name": tool.get("name", ""), "arguments": arguments}


def extract_text(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(filter(None, (part.get("text") or part.get("refusal") for part in content)))


def _convert_to_chat_content(content: Content) -> Content:
    return content if isinstance(content, str) else [_convert_to_chat_part(part) for part in content]


def _convert_to_item_content(content: Content) -> Content:
    return content if isinstance(content, str) else [_convert_to_item_part(part) for part in content]


def _convert_to_chat_part(part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "input_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url, "detail": part.get("detail") or "auto"}}
        case {"type": "input_file"} if not part.get("file_url"):
            return {"type": "file", "file": {name: part[name] for name in _FILE_FIELDS if part.get(name)}}
    return part


def _convert_to_item_part(part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "input_text", "text": text}
        case {"type": "image_url", "image_url": {"url": url} as image}:
            return {"type": "input_image", "image_url": url, "detail": image.get("detail", "auto")}
        case {"type": "file", "file": dict(file)}:
            return {"type": "input_file", **file}
    return part
