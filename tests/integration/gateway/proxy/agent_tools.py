"""What the tests of agent frameworks share."""

from tests.support.provider import extract_text

INSTRUCTIONS = "Be brief."


def get_weather(city: str) -> str:
    """Return the weather in `city`."""
    return f"sunny in {city}"


def extract_texts_or_call_ids(messages):
    """Return the text of each message, or its tool call ids if it has no text."""
    return [extract_text(message) or [call["id"] for call in message["tool_calls"]] for message in messages]
