"""A validated turn that is ready to be appended."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

import msgspec

from turnkeep import limits
from turnkeep.errors import BadRequest
from turnkeep.models import Tier
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.fact_triggers import has_fact_trigger
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import ChatMessage, StoredMessage, encode_messages, extract_text
from turnkeep_core.domain.read_set import ReadSet


class Idempotency(NamedTuple):
    key_hash: bytes
    body_hash: bytes

    @property
    def is_request_hash(self) -> bool:
        """Whether `key_hash` is a request hash, which separate requests with the same body share."""
        return not self.body_hash

    @classmethod
    def from_request(cls, conversation: ConversationRef, key: bytes, body: bytes) -> Self:
        if not 1 <= len(key) <= limits.MAX_IDEMPOTENCY_KEY_LENGTH:
            raise BadRequest(
                f"Idempotency-Key must be 1 to {limits.MAX_IDEMPOTENCY_KEY_LENGTH:,} characters long, "
                f"but has {len(key):,}.",
                param="Idempotency-Key",
            )
        # `body_hash` outlives an erasure. It includes the key, so it cannot confirm a guess of the erased text.
        tenant = conversation.user.tenant
        return cls(tenant.compute_hash(key), tenant.compute_hash(key + body))


class ModelCall(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the provider reported about the call that produced a proxied turn's reply."""

    model: str | None = None
    usage: dict[str, Any] | None = None


@dataclass(slots=True)
class NewTurn:
    conversation: ConversationRef
    messages: list[StoredMessage]
    is_urgent: bool  # a user message has a fact trigger, so extraction runs immediately
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    external_id: str | None = None  # reusing it replaces that turn and the later turns that the request saw
    tier: Tier | None = None
    agent: str | None = None  # None accepts the conversation's agent, whichever it is
    metadata: bytes | None = None
    interrupted: bool = False
    idempotency: Idempotency | None = None
    read_set: ReadSet | None = None  # what the reply's prompt was built from; None for an unconditional write
    is_edit: bool = False  # this turn replaces an erased turn, and does not count toward the next summary
    trace_context: bytes | None = None  # the span of the request, to which the spans of its jobs link

    # For the proxy.
    target_seq: int | None = None  # the stored turn that the request regenerates, edits or continues
    request_hash: bytes | None = None  # identifies the attempts of a request that has no idempotency key
    is_retry: bool = False  # the client's SDK marked the request as a retry
    model_call: ModelCall | None = None

    # For an import.
    is_imported: bool = False  # an imported turn never replaces another, even if its `external_id` is in use
    seq: int | None = None  # the seq in the source, which is kept if it is above the conversation's last seq
    skips_models: bool = False
    previous_replies: bytes | None = None  # a JSON array of arrays of messages

    @property
    def attempt_key(self) -> Idempotency | None:
        return self.idempotency or (Idempotency(self.request_hash, b"") if self.request_hash else None)

    @property
    def continues_tool_loop(self) -> bool:
        return self.messages[0].role in ("tool", "function")

    @property
    def crosses_agents(self) -> bool:
        """Whether the turn's `read_token` is that of an agent other than `agent`."""
        if self.read_set is None or self.read_set.agent_id is None:
            return False
        user = self.conversation.user
        return self.agent is None or user.tenant.compute_agent_id(user.id, self.agent) != self.read_set.agent_id

    @classmethod
    def from_messages(cls, conversation: ConversationRef, messages: list[ChatMessage], **fields: Any) -> Self:
        if not 1 <= len(messages) <= limits.MAX_MESSAGES_PER_TURN:
            raise BadRequest(
                f"messages must contain 1 to {limits.MAX_MESSAGES_PER_TURN:,} messages, but has {len(messages):,}.",
                param="messages",
            )
        stored_messages = encode_messages(messages)
        is_urgent = any(has_fact_trigger(extract_text(message)) for message in messages if message["role"] == "user")
        return cls(conversation, stored_messages, is_urgent, **fields)


def decode_model_call(document: bytes | None) -> ModelCall:
    return msgspec.json.decode(document, type=ModelCall) if document else ModelCall()


def encode_metadata(metadata: dict[str, Any] | None) -> bytes | None:
    document = None if metadata is None else encode_json(metadata)
    if document and len(document) > limits.MAX_METADATA_BYTES:
        raise BadRequest(
            f"metadata is {len(document):,} bytes as JSON. The limit is {limits.MAX_METADATA_BYTES:,} bytes.",
            param="metadata",
        )
    return document
