"""Splits a byte stream into server-sent events without modifying any bytes."""

import re

_BLANK_LINE_PATTERN = re.compile(rb"\n\n|\n\r\n?|\r\r\n?")


class EventSplitter:
    def __init__(self) -> None:
        self.buffer = bytearray()  # the bytes after the last complete event

    def feed_chunk(self, chunk: bytes) -> list[bytes]:
        """Return the events that `chunk` completes, each including its terminating blank line."""
        search_offset = max(len(self.buffer) - 1, 0)
        self.buffer += chunk
        events, event_start = [], 0
        for blank_line in _BLANK_LINE_PATTERN.finditer(self.buffer, search_offset):
            events.append(bytes(self.buffer[event_start : blank_line.end()]))
            event_start = blank_line.end()
        del self.buffer[:event_start]
        return events


def extract_event_data(event: bytes) -> bytes:
    return b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).strip()


def encode_event(data: bytes, name: str | None = None) -> bytes:
    """`data` must be a single line."""
    return (b"event: %b\n" % name.encode() if name else b"") + b"data: %b\n\n" % data


def replace_event_data(event: bytes, data: bytes) -> bytes:
    other_lines = [line + b"\n" for line in event.splitlines() if line and not line.startswith(b"data:")]
    return b"".join(other_lines) + encode_event(data)
