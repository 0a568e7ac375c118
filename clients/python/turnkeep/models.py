"""Request and response models of the API, shared by the client and the server.

The client ignores fields that a newer server adds. Docstrings of response models appear in the OpenAPI document.
"""

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, NotRequired, TypedDict, TypeVar
from uuid import UUID

from msgspec import Meta, Struct

from turnkeep.limits import MAX_SEQ

T = TypeVar("T")

# An OpenAI chat message. The type is `Any` so that it is assignable to the message types of any provider's SDK.
Message = Any
Tier = Literal["temporary", "standard"]
MemoryKind = Literal["fact", "preference", "instruction", "event", "plan"]
WebhookEvent = Literal["memory.changed", "erasure.completed", "cleanup.completed"]
DeliveryStatus = Literal["pending", "delivered", "failed"]

_UserHash = Annotated[str, Meta(pattern="^[0-9a-f]{40}$")]
_Hash = Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
_Seq = Annotated[int, Meta(ge=1, le=MAX_SEQ)]
_Uuid = Annotated[str, Meta(pattern="^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")]
_Position = Annotated[int, Meta(ge=0, le=10**17)]
_Timestamp = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]


class TurnOptions(TypedDict, total=False):
    id: str | None
    created_at: datetime | None
    tier: Tier | None
    agent: str | None
    metadata: dict[str, Any] | None
    interrupted: bool


class MemoryOptions(TypedDict, total=False):
    agent: str | None
    max_tokens: int | None
    recall: bool | None
    scope: Literal["user", "conversation"]
    reasoning: Literal["tool_rounds", "all", "none"]


class ConversationChanges(TypedDict, total=False):
    title: str | None
    ttl_seconds: int | None
    metadata: dict[str, Any] | None


class ConversationOptions(ConversationChanges, total=False):
    tier: Tier
    agent: str | None


class MemoryChanges(TypedDict, total=False):
    text: str
    pinned: bool


class CleanupFilters(TypedDict, total=False):
    """Omit a key to disable that filter. None is rejected, so that an unset variable cannot widen a deletion."""

    tier: Tier
    users: list[str]
    max_matched: int


class Page(Struct, Generic[T]):
    data: list[T]
    next: str | None = None


class AppendResult(Struct):
    seq: int


class MessageList(Struct):
    messages: list[Message]


class Turn(Struct, frozen=True):
    seq: int
    id: str | None
    messages: list[Message]
    created_at: datetime
    interrupted: bool
    metadata: dict[str, Any] | None
    previous_replies: list[list[Message]]  # the replies that inferred regenerations replaced, oldest first
    model: str | None = None  # of a proxied turn
    usage: dict[str, Any] | None = None  # of a proxied turn, as the provider reported it


class Conversation(Struct, frozen=True):
    id: str
    tier: Tier
    ttl_seconds: int | None
    has_own_ttl: bool
    metadata: dict[str, Any] | None
    created_at: datetime
    written_at: datetime
    expires_at: datetime | None
    turns: int
    title: str | None = None
    agent: str | None = None
    last_seq: int = 0  # the highest seq that was ever assigned, even if that turn is erased
    preview: str | None = None  # the start of the first user message


class User(Struct, frozen=True):
    id: str
    memory_enabled: bool


class Source(Struct, frozen=True, gc=False):
    conversation: str | None
    seq: int | None
    quote: str | None


class Fact(Struct, frozen=True):
    key: str
    value: str
    core: bool
    stated_at: datetime  # the time of the most recent statement
    current: bool
    sources: list[Source]
    id: str = ""  # of the same fact as a memory
    agent: str | None = None


class Memory(Struct, frozen=True):
    id: str
    text: str
    kind: MemoryKind
    key: str | None  # set if the memory is a profile fact, whose value is then `text`
    date: str | None  # when the event happens: YYYY, YYYY-MM or YYYY-MM-DD
    pinned: bool
    current: bool
    stated_at: datetime  # the time of the most recent statement
    sources: list[Source]
    agent: str | None = None  # None if it reaches every agent's conversations


class Summary(Struct, frozen=True, gc=False):
    text: str
    through: int


class Hit(Struct, frozen=True):
    conversation: str
    seq: int
    index: int
    role: str
    content: str
    created_at: datetime
    score: float


class RecalledSummary(Struct, frozen=True):
    conversation: str
    text: str
    through: int
    created_at: datetime  # of the last summarized turn


class TokenCounts(Struct, frozen=True, gc=False):
    """The tokens of each part of a context's memory. They add up to its `tokens`."""

    preamble: int
    facts: int
    memories: int  # those in the system message
    summary: int
    window: int
    recall: int


class Context(Struct, frozen=True):
    messages: list[Message]
    tokens: int
    summary: Summary | None
    facts: list[Fact]
    memories: list[Memory]  # those without a key that are in the prompt
    recalled: list[Hit]
    recalled_summaries: list[RecalledSummary]
    omitted_turns: int
    recall_omitted: bool  # the search was too slow or failed, so nothing is recalled
    read_token: str  # makes the append of the reply conditional on what this context read
    token_counts: TokenCounts | None = None  # None from an older server


class Tombstone(TypedDict):
    """The position, in a conversation's user messages, of text that stated a deleted memory."""

    conversation: _Hash
    generation: _Timestamp
    start: _Position
    end: _Position


class ErasureTarget(TypedDict):
    """The data that an erasure covers, identified by salted hashes. It is sufficient to replay the erasure."""

    user: _UserHash
    conversation: _Hash | None
    key: _Hash | None
    first_seq: _Seq
    last_seq: _Seq
    since: _Timestamp | None
    cutoff: _Timestamp
    memories: NotRequired[list[_Uuid]]
    tombstones: NotRequired[list[Tombstone]]
    agent: NotRequired[_Hash]


class Receipt(Struct, frozen=True):
    id: UUID
    status: Literal["pending", "done"]
    scope: Literal["tenant", "user", "conversation", "turns", "facts", "agent"]
    reason: Literal["requested", "replaced"]
    removed: dict[str, int]
    remaining: int | None  # None until a worker has counted the remaining rows
    requested_at: datetime
    finished_at: datetime | None
    target: ErasureTarget
    requested_by: str | None = None  # the id of the API key


class Cleanup(Struct, frozen=True):
    id: UUID
    status: Literal["preview", "running", "done", "cancelled"]
    matched: int
    done: int
    idle_since: datetime
    tier: Tier | None
    requested_at: datetime
    finished_at: datetime | None


class Webhook(Struct, frozen=True):
    id: UUID
    url: str
    events: list[WebhookEvent]
    created_at: datetime
    disabled_at: datetime | None  # when the endpoint responded with 410
    pending_count: int
    failed_count: int


class CreatedWebhook(Webhook, frozen=True):
    secret: str


class WebhookDelivery(Struct, frozen=True):
    """One event for one webhook. `id` is the `webhook-id` header of every attempt."""

    id: UUID
    event: WebhookEvent
    status: DeliveryStatus
    data: dict[str, Any] | None  # None once delivered
    created_at: datetime
    attempt_count: int
    attempted_at: datetime | None
    next_attempt_at: datetime | None
    response_status: int | None
    error: str | None
    expires_at: datetime | None  # when this record is deleted; None while it is pending


class DeadLetter(Struct, frozen=True):
    id: UUID
    tenant: str
    user: str
    conversation: str
    seq: int
    job: str
    cause: str
    failed_at: datetime


class RetryResult(Struct):
    retried: int


# A note is informational, a warning recommends an action, and a failure means that the deployment is broken.
FindingLevel = Literal["ok", "note", "warning", "failure"]


class Finding(Struct, frozen=True):
    level: FindingLevel
    code: str
    text: str
    cure: str | None = None
