"""The scripted provider's Responses API: its validation, which follows OpenAI's, and its output.

It shares no code with Turnkeep's conversion of items, so that a fault there cannot cancel itself out.
"""

import itertools
from collections import Counter

USAGE = {
    "input_tokens": 1,
    "input_tokens_details": {"cached_tokens": 0},
    "output_tokens": 1,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": 2,
}

_MESSAGE_FIELDS = {"type", "id", "role", "content", "status", "phase"}
_INPUT_PART_TYPES = {"input_text", "input_image", "input_file"}
_OUTPUT_PART_TYPES = {"output_text", "refusal"}
_EMPTY_FIELDS_BY_TYPE = {"message": {"content": []}, "function_call": {"arguments": ""}, "reasoning": {"summary": []}}
_OUTPUT_TYPES_BY_CALL_TYPE = {
    "function_call": "function_call_output",
    "custom_tool_call": "custom_tool_call_output",
    "mcp_approval_request": "mcp_approval_response",
}


def list_input_items(body):
    items = body.get("input") or []
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


def convert_request_to_messages(body):
    """Return the instructions, messages, function calls and their outputs of a request, as chat messages."""
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    for item in list_input_items(body):
        if item.get("type", "message") == "message" and "role" in item:
            messages.append({"role": item["role"], "content": _extract_text(item["content"])})
        elif item.get("type") == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _extract_text(item["output"])})
        elif item.get("type") == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
    return messages


class ResponsesEndpoint:
    def __init__(self):
        self._numbers = itertools.count(1)
        self._stored_ids = set()  # of the responses and items that were created without `store: false`
        self._reasoning_ids = {}  # an item's id -> the id of the reasoning item before it

    def find_validation_error(self, body):
        return next(self._iter_validation_errors(body), None)

    def build_response(self, body, reply):
        """`reply.fields["reasoning_content"]` becomes a reasoning item, and `reply.items` follow it."""
        output = [{"id": self._create_id("item"), **item} for item in reply.items]
        if (reasoning := reply.fields.get("reasoning_content")) is not None:
            summary = [{"type": "summary_text", "text": reasoning}]
            item_id = self._create_id("rs")
            output.insert(0, {"type": "reasoning", "id": item_id, "summary": summary, "encrypted_content": item_id})
        if text := reply.build_message()["content"]:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            output.append(self._build_item("message", "msg", role="assistant", content=content))
        output += [
            self._build_item("function_call", "fc", call_id=call["id"], **call["function"]) for call in reply.tool_calls
        ]
        for previous_item, item in itertools.pairwise(output):
            if previous_item["type"] == "reasoning":
                self._reasoning_ids[item["id"]] = previous_item["id"]

        is_truncated, has_failed = reply.finish_reason == "length", reply.finish_reason == "error"
        response = {
            "id": self._create_id("resp"),
            "object": "response",
            "created_at": 1,
            "model": body["model"],
            "status": "failed" if has_failed else "incomplete" if is_truncated else "completed",
            "error": {"code": "server_error", "message": "The scripted response failed."} if has_failed else None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "instructions": body.get("instructions"),
            "previous_response_id": body.get("previous_response_id"),
            "store": body.get("store") is not False,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": body.get("tools", []),
            "usage": USAGE,
        }
        if response["store"]:
            self._stored_ids.update(document["id"] for document in (response, *output))
        return response

    def _create_id(self, prefix):
        return f"{prefix}_{next(self._numbers)}"

    def _build_item(self, item_type, id_prefix, **fields):
        return {"type": item_type, "id": self._create_id(id_prefix), "status": "completed", **fields}

    def _iter_validation_errors(self, body):
        items = list_input_items(body)
        if not body.get("model") or not items:
            yield "model and input are required."
        if "stream_options" in body and "include_usage" in body["stream_options"]:
            yield "Unknown parameter: 'stream_options.include_usage'."
        if "conversation" in body:
            yield "No conversation with that id exists."
        if (previous_id := body.get("previous_response_id")) and previous_id not in self._stored_ids:
            yield f"Previous response with id {previous_id!r} not found."
        for item_id, count in Counter(item["id"] for item in items if item.get("id")).items():
            if count > 1:
                yield f"Duplicate item found with id {item_id!r}."
        for index, item in enumerate(items):
            yield from self._iter_item_errors(item, is_first=index == 0)
        for previous_item, item in itertools.pairwise([{}, *items, {}]):
            is_after_reasoning = previous_item.get("type") == "reasoning"
            if is_after_reasoning and (not item or item.get("role") == "user"):
                yield f"Reasoning item {previous_item['id']!r} lacks its required following item."
            if self._reasoning_ids.get(item.get("id")) not in (None, previous_item.get("id")):
                yield f"Item {item['id']!r} lacks its required reasoning item."
        if not previous_id:
            yield from _iter_pairing_errors(items)

    def _iter_item_errors(self, item, *, is_first):
        item_type = item.get("type") or ("message" if "role" in item else "item_reference")
        needs_state = item_type == "item_reference" or (item_type == "reasoning" and not item.get("encrypted_content"))
        if needs_state and item["id"] not in self._stored_ids:
            yield f"Item with id {item['id']!r} not found."
        if item_type != "message":
            return
        if unknown_fields := item.keys() - _MESSAGE_FIELDS:
            yield f"Unknown message fields: {sorted(unknown_fields)}."
        if item["role"] in ("system", "developer") and not is_first:
            yield "A system message is allowed only at index 0."
        if not item["content"]:
            yield "A message must have content."
        allowed_types = _OUTPUT_PART_TYPES if item["role"] == "assistant" else _INPUT_PART_TYPES
        for part in item["content"] if isinstance(item["content"], list) else ():
            if part["type"] not in allowed_types:
                yield f"Invalid content part of type {part['type']!r} for role {item['role']!r}."


def iter_events(response, split_text):
    """Yield the events of a stream. `split_text(text)` returns the deltas of a text."""
    pending_response = response | {"status": "in_progress", "output": [], "usage": None, "error": None}
    yield {"type": "response.created", "response": pending_response}
    yield {"type": "response.in_progress", "response": pending_response}
    for index, item in enumerate(response["output"]):
        position = {"output_index": index, "item_id": item["id"]}
        empty_fields = _EMPTY_FIELDS_BY_TYPE.get(item["type"], {})
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty_fields}
        if item["type"] == "message":
            (part,), position = item["content"], position | {"content_index": 0}
            yield {"type": "response.content_part.added", **position, "part": part | {"text": ""}}
            for delta in split_text(part["text"]):
                yield {"type": "response.output_text.delta", **position, "delta": delta, "logprobs": []}
            yield {"type": "response.output_text.done", **position, "text": part["text"], "logprobs": []}
            yield {"type": "response.content_part.done", **position, "part": part}
        elif item["type"] == "reasoning":
            (part,), position = item["summary"], position | {"summary_index": 0}
            yield {"type": "response.reasoning_summary_part.added", **position, "part": part | {"text": ""}}
            yield {"type": "response.reasoning_summary_text.delta", **position, "delta": part["text"]}
            yield {"type": "response.reasoning_summary_part.done", **position, "part": part}
        elif item["type"] == "function_call":
            for delta in split_text(item["arguments"]):
                yield {"type": "response.function_call_arguments.delta", **position, "delta": delta}
            yield {"type": "response.function_call_arguments.done", **position, "arguments": item["arguments"]}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def _iter_pairing_errors(items):
    pending_outputs = set()  # (type, call id)
    for item in items:
        item_type = item.get("type")
        if item_type in _OUTPUT_TYPES_BY_CALL_TYPE:
            pending_outputs.add((_OUTPUT_TYPES_BY_CALL_TYPE[item_type], item.get("call_id") or item["id"]))
        elif item_type in _OUTPUT_TYPES_BY_CALL_TYPE.values():
            output = item_type, item.get("call_id") or item["approval_request_id"]
            if output not in pending_outputs:
                yield f"No tool call found for the output {output}."
            pending_outputs.discard(output)
    if pending_outputs:
        yield f"No tool output found for the calls {sorted(pending_outputs)}."


def _extract_text(content):
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
