"""Responses API calls through the unmodified openai client, and builders of input items."""

from tests.support.api import build_user_message

RESPONSES_PATH = "/v1/responses"
REASONING_FIELDS = {"reasoning_content": "Thinking."}
WEB_SEARCH_ITEM = {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "Porto"}}
TOOLS = [{"type": "function", "name": "look_up", "parameters": {"type": "object"}}]


async def create_response(chat, *items, stream=False, headers=None, **fields):
    """Return the final response. A string in `items` is shorthand for a user message.

    A stream passes through the SDK's accumulator, which checks the order of its events.
    """
    items = [build_user_message(item) if isinstance(item, str) else item for item in items]
    arguments = {"model": "chat", "input": items, "extra_headers": headers, **fields}
    if not stream:
        return await chat.responses.create(**arguments)
    async with chat.responses.stream(**arguments) as events:
        return await events.get_final_response()


def list_output_items(response):
    return [item.to_dict() for item in response.output]


def build_references(response):
    return [{"type": "item_reference", "id": item.id} for item in response.output]


def build_call_output(call_id, text="found"):
    return {"type": "function_call_output", "call_id": call_id, "output": text}


def get_last_body(provider):
    return provider.chat.calls[-1].body


def get_last_texts(provider):
    """Return the content of each message in the last prompt, which is None for a tool call without text."""
    return [message["content"] for message in provider.chat.calls[-1].messages]


async def list_turn_texts(api, **options):
    return [[message["content"] for message in turn["messages"]] for turn in await api.list_turns(**options)]
