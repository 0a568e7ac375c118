"""Encodes a request's chat messages in each format of the proxy, and extracts the text of either API's response."""

from tests.integration.gateway.proxy.chat_client import COMPLETIONS_PATH
from tests.integration.gateway.proxy.model.reference_model import get_inputs
from tests.integration.gateway.proxy.responses.responses_client import RESPONSES_PATH, build_call_output


def encode_request(request_format, messages):
    """Return the path, and the body's fields for `messages`, whose replies are as the gateway lists them."""
    if request_format == "chat":
        return COMPLETIONS_PATH, {"messages": messages}
    inputs = get_inputs(messages)
    earlier_messages = messages[: -len(inputs)]
    previous_id = earlier_messages[-1].get("turnkeep_response_id") if earlier_messages else None
    if request_format == "previous_response_id" and previous_id:
        return RESPONSES_PATH, {"input": _list_items(inputs), "previous_response_id": previous_id}
    items = _list_items(messages)
    if request_format == "item_references":  # as the AI SDK does, function calls are sent whole
        items = [
            {"type": "item_reference", "id": item["id"]} if "id" in item and item["type"] == "message" else item
            for item in items
        ]
    return RESPONSES_PATH, {"input": items}


def list_reply_messages(documents):
    """`documents` are a response's body, or the data of its events."""
    if "choices" in documents[-1]:
        choices = [choice for document in documents for choice in document["choices"]]
        return [choice.get("delta") or choice.get("message") or {} for choice in choices]
    return documents[-1].get("response", documents[-1])["output"]


def _list_items(messages):
    return [item for message in messages for item in message.get("turnkeep_items") or _convert_message(message)]


def _convert_message(message):
    if message["role"] == "tool":
        return [build_call_output(message["tool_call_id"], message["content"])]
    calls = [
        {"type": "function_call", "call_id": call["id"], **call["function"]} for call in message.get("tool_calls", ())
    ]
    return [{"role": message["role"], "content": message["content"]}, *calls]
