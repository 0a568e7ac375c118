"""Salted hashes of a turn's id and input, by which a request in flight is compared with turns that are now erased."""

from collections.abc import Iterable
from datetime import timedelta
from hashlib import blake2b

from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import INSTRUCTION_ROLES, ChatMessage, extract_text

# The OpenAI SDKs retry an unresponsive connection after 10 minutes. An erasure keeps its fingerprints for this long.
MAX_RETRY_DELAY = timedelta(minutes=11)


def compute_id_fingerprint(conversation: ConversationRef, external_id: str) -> bytes:
    return conversation.user.tenant.compute_hash(b"turn id\0" + conversation.id + external_id.encode())


def is_input(role: str) -> bool:
    """Whether `role` is that of a user message or a tool result."""
    return role != "assistant" and role not in INSTRUCTION_ROLES


def extract_comparable_text(message: ChatMessage) -> str:
    """Whitespace is removed, because clients change it."""
    return "".join(extract_text(message).split())


def compute_input_fingerprints(conversation: ConversationRef, messages: Iterable[ChatMessage]) -> set[bytes]:
    texts = {extract_comparable_text(message) for message in messages if is_input(message["role"])}
    return {conversation.user.tenant.compute_hash(b"turn input\0" + conversation.id + text.encode()) for text in texts}


def compute_call_hash(conversation_id: bytes, call_id: str) -> bytes:
    """`conversation_id` is a salted hash, so it serves as the salt."""
    return blake2b(call_id.encode(), key=conversation_id, digest_size=16).digest()
