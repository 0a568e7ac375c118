"""Rebuilds a Responses API response and its events from a stored reply."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from turnkeep.adapters.items import convert_to_items
from turnkeep_core.domain.messages import RESPONSE_ID_FIELD, ChatMessage
from turnkeep_core.domain.response_items import Item

type Event = dict[str, Any]

_ZERO_USAGE = {
    "input_tokens": 0,
    "input_tokens_details": {"cached_tokens": 0},
    "output_tokens": 0,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": 0,
}


def build_response_object(replies: list[ChatMessage], model: str) -> dict[str, Any]:
    """The ids are the original ones, so that the next request can refer to them."""
    return {
        "id": replies[-1].get(RESPONSE_ID_FIELD) or f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "completed",
        "output": [{"id": f"item_{secrets.token_hex(12)}"} | item for item in convert_to_items(replies)],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": _ZERO_USAGE,
    }


def iter_response_events(response: dict[str, Any]) -> Iterator[Event]:
    """Yield the events without their `sequence_number`. Each text is one delta."""
    yield {"type": "response.created", "response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        empty_item, content_events = _split_item(item)
        yield {"type": "response.output_item.added", "output_index": index, "item": empty_item}
        yield from (event | {"output_index": index, "item_id": item["id"]} for event in content_events)
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": response}


def _split_item(item: Item) -> tuple[Item, list[Event]]:
    """Return `item` without its streamed content, and the events that add that content."""
    match item:
        case {"type": "message", "content": list(parts)}:
            return item | {"content": []}, [
                event | {"content_index": index}
                for index, part in enumerate(parts)
                for event in _iter_part_events(part)
            ]
        case {"type": "reasoning", "summary": list(parts)}:
            return item | {"summary": []}, [
                event | {"summary_index": index}
                for index, part in enumerate(parts)
                for event in _iter_summary_events(part)
            ]
        case {"type": "function_call", "arguments": str(arguments)}:
            return item | {"arguments": ""}, [
                {"type": "response.function_call_arguments.delta", "delta": arguments},
                {"type": "response.function_call_arguments.done", "name": item.get("name"), "arguments": arguments},
            ]
    return item, []


def _iter_part_events(part: dict[str, Any]) -> Iterator[Event]:
    if part["type"] == "output_text":
        yield {"type": "response.content_part.added", "part": part | {"text": ""}}
        yield {"type": "response.output_text.delta", "delta": part["text"], "logprobs": []}
        yield {"type": "response.output_text.done", "text": part["text"], "logprobs": []}
    else:
        yield {"type": "response.content_part.added", "part": part}
    yield {"type": "response.content_part.done", "part": part}


def _iter_summary_events(part: Any) -> Iterator[Event]:
    match part:
        case {"text": str(text)}:
            yield {"type": "response.reasoning_summary_part.added", "part": part | {"text": ""}}
            yield {"type": "response.reasoning_summary_text.delta", "delta": text}
            yield {"type": "response.reasoning_summary_text.done", "text": text}
            yield {"type": "response.reasoning_summary_part.done", "part": part}
