"""Unique markers that identify turns and replies, and model responders that copy them into derived data."""

import itertools
import re

from tests.chaos.history import Memory
from tests.chaos.memory_script import MemoryScript
from tests.support.provider import build_memories_reply, extract_text

MATCH_ALL_QUERY = "matters"  # occurs in every user message

_MARKER_PATTERN = re.compile(r"\bt\d+x\b")
_REPLY_MARKER_PATTERN = re.compile(r"\br\d+x\b")
_FACT_QUOTE_PATTERN = re.compile(r"Remember that (t\d+x)")
_MEMORY_QUOTE_PATTERN = re.compile(r"I own it: (t\d+x)")
_MEMORY_PATTERN = re.compile(r"Owns t\d+x(?: and t\d+x)*|I own it: t\d+x(?! matters)")  # the model's text, or its quote
_QUESTION_TEMPLATES = {
    None: "Perhaps {} matters.",
    "fact": "Remember that {} matters.",
    "memory": "I own it: {} matters.",  # verification lets a model replace the pronoun with text of other turns
}
_MAX_COPY_DISTANCE = 3  # in turns, which keeps a memory within the length of a referent
_marker_counter = itertools.count(1)


def generate_marker():
    return f"t{next(_marker_counter)}x"


def generate_reply_marker():
    return f"r{next(_marker_counter)}x"


def find_markers(text):
    return _MARKER_PATTERN.findall(text)


def find_reply_marker(text):
    match = _REPLY_MARKER_PATTERN.search(text)
    return match and match[0]


def parse_memory(text):
    marker, *copied_markers = find_markers(text)
    return Memory(marker, tuple(copied_markers))


def parse_prompt(messages):
    """Return the memories in a prompt, and the markers of its recalled messages and summaries.

    The memory block is in the first message. The recall block is in the last one, before the question's marker.
    """
    first_text, last_text = extract_text(messages[0]), extract_text(messages[-1])
    memories = tuple(map(parse_memory, dict.fromkeys(_MEMORY_PATTERN.findall(f"{first_text}\n{last_text}"))))
    return memories, frozenset(find_markers(_MEMORY_PATTERN.sub("", last_text))[:-1])


def build_question(marker, statement=None):
    return {"role": "user", "content": _QUESTION_TEMPLATES[statement].format(marker)}


def build_reply_text(reply_marker, quoted_marker=None):
    """`find_markers` ignores the quote, because a reply that was stored first outlives the turn that it quotes."""
    return f"Noted {reply_marker}, see_{quoted_marker}." if quoted_marker else f"Noted {reply_marker}."


def configure_provider(provider):
    provider.summary = MemoryScript(lambda call: " ".join(["Topics:", *find_markers(call.text)]))
    provider.extraction = MemoryScript(_build_extraction_reply)
    provider.links = MemoryScript(provider.links.responder)


def _build_extraction_reply(call):
    """Each memory also repeats the markers of its neighbors in `call`, as a real model may repeat any turn it reads."""
    transcript = extract_text(call.messages[-1])
    markers, memories = list(dict.fromkeys(find_markers(transcript))), []
    for match in _MEMORY_QUOTE_PATTERN.finditer(transcript):
        index = markers.index(match[1])
        neighbors = markers[max(index - _MAX_COPY_DISTANCE, 0) : index + _MAX_COPY_DISTANCE + 1]
        memories.append(("Owns " + " and ".join(dict.fromkeys([match[1], *neighbors])), match[0]))
    facts = [("notes", match[1], match[0]) for match in _FACT_QUOTE_PATTERN.finditer(transcript)]
    return build_memories_reply(*memories, facts=facts)
