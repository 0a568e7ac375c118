"""The client's API methods, one for each route."""

import secrets
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeVar, Unpack
from uuid import UUID

from msgspec import UNSET, UnsetType

from turnkeep.client.binding import bind_operation, bind_paginated_operation
from turnkeep.client.pending_reads import ConversationKey, PendingReads, ReadMatch
from turnkeep.client.transport import ApiRequest, PageFetcher, Steps, Transport, encode_path_segment
from turnkeep.errors import BadRequest, Conflict, TimedOut
from turnkeep.models import (
    AppendResult,
    Cleanup,
    CleanupFilters,
    Context,
    Conversation,
    ConversationChanges,
    ConversationOptions,
    CreatedWebhook,
    DeadLetter,
    DeliveryStatus,
    Fact,
    Finding,
    Hit,
    Memory,
    MemoryChanges,
    MemoryKind,
    MemoryOptions,
    Message,
    MessageList,
    Page,
    Receipt,
    RetryResult,
    Tier,
    Turn,
    TurnOptions,
    User,
    Webhook,
    WebhookDelivery,
    WebhookEvent,
)

T = TypeVar("T")

_STALE_READ_CODES = ("erased_since_read", "turn_overtaken")
_MAX_CLOCK_SKEW = timedelta(minutes=1)  # between this process and the database


class Operations:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._pending_reads = PendingReads()

    @property
    def url(self) -> str:
        """The gateway's base URL, without `/v1`."""
        return self._transport.url

    # Chat

    @bind_operation
    def add(
        self,
        user: str,
        conversation: str,
        messages: Sequence[Message],
        *,
        idempotency_key: str | None = None,
        read_token: str | UnsetType | None = UNSET,
        **options: Unpack[TurnOptions],
    ) -> Steps[int]:
        """Store `messages` as one turn and return its `seq`. An idempotency key prevents duplicates on retry.

        Raise `Conflict` if memory was erased after the `context` that returned `read_token`. The default is the token
        of the preceding `context` call. With None, the write is unconditional.
        """
        path, key = f"{_build_conversation_path(user, conversation)}/turns", ConversationKey(user, conversation)
        if read_token is UNSET:
            match = self._pending_reads.find_read(key, messages)
        else:
            match = self._pending_reads.find_read_by_token(key, read_token) if read_token else None

        headers = {"Idempotency-Key": secrets.token_hex(16) if idempotency_key is None else idempotency_key}
        try:
            if read_token is UNSET:
                read_token = yield from self._resolve_read_token(key, messages, match)
            body = {"messages": messages, "read_token": read_token, **options}
            request = ApiRequest("POST", path, AppendResult, body, headers=headers, idempotent=True)
            result = yield from self._transport.fetch_json(request)
        except Conflict as error:
            # After any other failure the read stays pending, because the caller may retry.
            if error.code in _STALE_READ_CODES:
                self._pending_reads.record_write(key, messages, match, is_stored=False)
            raise
        self._pending_reads.record_write(key, messages, match, is_stored=True)
        return result.seq

    @bind_operation
    def messages(self, user: str, conversation: str, last: int = 20) -> Steps[list[Message]]:
        """Return the `last` newest messages, oldest first. The list never starts between a tool call and its result."""
        path = f"{_build_conversation_path(user, conversation)}/messages"
        return (yield from self._get_json(path, MessageList, last=last)).messages

    @bind_operation
    def context(
        self,
        user: str,
        conversation: str,
        input: str | Sequence[Message] | None = None,
        *,
        system: str | None = None,
        format: Literal["chat", "items"] | None = None,
        turn_id: str | None = None,
        input_age_seconds: float | None = None,
        track_read: bool = True,
        **options: Unpack[MemoryOptions],
    ) -> Steps[Context]:
        """Build the next prompt: `system` with the profile and the summary, the window, then `input`.

        To regenerate or edit a turn, pass its id as `turn_id`, which excludes it and the later turns. To replay an old
        `input`, pass `input_age_seconds`, which raises `Conflict` if an erasure since then covers it.

        With `track_read`, the `add` that stores the reply sends this context's `read_token`. Disable it for a preview.
        """
        path = f"{_build_conversation_path(user, conversation)}/context"
        body = {"input": input, "system": system, **options}
        body |= _omit_none(format=format, turn_id=turn_id, input_age_seconds=input_age_seconds)
        context = yield from self._transport.fetch_json(ApiRequest("POST", path, Context, body, idempotent=True))
        if track_read:
            self._pending_reads.record_read(ConversationKey(user, conversation), context.read_token, input)
        return context

    @bind_operation
    def search(
        self, user: str, query: str, *, limit: int = 10, conversation: str | None = None, agent: str | None = None
    ) -> Steps[list[Hit]]:
        """Return up to `limit` of the user's messages that match `query`, in descending order of score."""
        body = _omit_none(query=query, limit=limit, conversation=conversation, agent=agent)
        request = ApiRequest("POST", f"{_build_user_path(user)}/search", Page[Hit], body, idempotent=True)
        return (yield from self._transport.fetch_json(request)).data

    @bind_operation
    def search_memories(
        self, user: str, query: str, *, limit: int = 10, agent: str | None = None
    ) -> Steps[list[Memory]]:
        """Return up to `limit` of the user's current memories that match `query`, best first."""
        path, body = f"{_build_user_path(user)}/memories/search", _omit_none(query=query, limit=limit, agent=agent)
        return (
            yield from self._transport.fetch_json(ApiRequest("POST", path, Page[Memory], body, idempotent=True))
        ).data

    @bind_operation
    def flush(self, user: str) -> Steps[None]:
        """Wait until the workers have finished all pending jobs for `user`."""
        yield from self._transport.fetch_json(ApiRequest("POST", f"{_build_user_path(user)}/flush", object))

    # Stored data

    @bind_paginated_operation
    def users(self, query: str | None = None) -> PageFetcher[User]:
        """List the tenant's users, or those whose id contains `query`. Requires an admin key."""
        return self._build_page_fetcher("/v1/users", Page[User], query=query)

    @bind_paginated_operation
    def conversations(
        self,
        user: str,
        *,
        order: Literal["created", "recent"] | None = None,
        tier: Tier | None = None,
        agent: str | None = None,
        page_size: int | None = None,
    ) -> PageFetcher[Conversation]:
        """List the user's conversations, oldest first. With `order="recent"`, the last written one comes first."""
        path = f"{_build_user_path(user)}/conversations"
        return self._build_page_fetcher(path, Page[Conversation], order=order, tier=tier, agent=agent, limit=page_size)

    @bind_operation
    def conversation(self, user: str, conversation: str) -> Steps[Conversation]:
        return self._get_json(_build_conversation_path(user, conversation), Conversation)

    @bind_operation
    def configure(self, user: str, conversation: str, **changes: Unpack[ConversationOptions]) -> Steps[Conversation]:
        """Update the fields in `changes` and restart the conversation's TTL. `ttl_seconds=None` disables expiry."""
        return self._transport.fetch_json(
            ApiRequest("PUT", _build_conversation_path(user, conversation), Conversation, changes)
        )

    @bind_operation
    def update_conversation(
        self, user: str, conversation: str, **changes: Unpack[ConversationChanges]
    ) -> Steps[Conversation]:
        """Update an existing conversation, or raise `NotFound`. `metadata` is merged, and None removes a key."""
        path = _build_conversation_path(user, conversation)
        return self._transport.fetch_json(ApiRequest("PATCH", path, Conversation, changes))

    @bind_paginated_operation
    def turns(
        self,
        user: str,
        conversation: str,
        *,
        order: Literal["asc", "desc"] | None = None,
        before: int | None = None,
        page_size: int | None = None,
    ) -> PageFetcher[Turn]:
        """List the turns whose seq is below `before`, oldest first. With `order="desc"`, the newest comes first."""
        path = f"{_build_conversation_path(user, conversation)}/turns"
        return self._build_page_fetcher(path, Page[Turn], order=order, before=before, limit=page_size)

    @bind_paginated_operation
    def facts(self, user: str, *, history: bool = False, agent: str | None = None) -> PageFetcher[Fact]:
        return self._build_page_fetcher(f"{_build_user_path(user)}/facts", Page[Fact], history=history, agent=agent)

    @bind_operation
    def set_fact(self, user: str, key: str, value: str) -> Steps[Fact]:
        """Set a core fact. It does not expire, and extraction never overwrites it."""
        return self._transport.fetch_json(ApiRequest("PUT", _build_fact_path(user, key), Fact, {"value": value}))

    @bind_paginated_operation
    def memories(
        self, user: str, *, history: bool = False, kind: MemoryKind | None = None, agent: str | None = None
    ) -> PageFetcher[Memory]:
        """List the user's memories, newest first, including the facts. `history` adds the superseded ones."""
        path = f"{_build_user_path(user)}/memories"
        return self._build_page_fetcher(path, Page[Memory], history=history, kind=kind, agent=agent)

    @bind_operation
    def add_memory(self, user: str, text: str, *, kind: MemoryKind = "fact", agent: str | None = None) -> Steps[Memory]:
        """Add a pinned memory. Adding the same text again returns the same memory."""
        path, body = f"{_build_user_path(user)}/memories", _omit_none(text=text, kind=kind, agent=agent)
        return self._transport.fetch_json(ApiRequest("POST", path, Memory, body))

    @bind_operation
    def update_memory(self, user: str, id: str, **changes: Unpack[MemoryChanges]) -> Steps[Memory]:
        """Edit, pin or unpin a memory. An edit pins it, unless `pinned` is False."""
        return self._transport.fetch_json(ApiRequest("PATCH", _build_memory_path(user, id), Memory, changes))

    @bind_operation
    def user(self, user: str) -> Steps[User]:
        return self._get_json(_build_user_path(user), User)

    @bind_operation
    def configure_user(self, user: str, *, memory_enabled: bool) -> Steps[User]:
        """While `memory_enabled` is False, nothing is extracted and nothing crosses the user's conversations."""
        body = {"memory_enabled": memory_enabled}
        return self._transport.fetch_json(ApiRequest("PATCH", _build_user_path(user), User, body))

    # Deletion

    @bind_operation
    def clear(self, user: str, conversation: str) -> Steps[Receipt]:
        """Erase the conversation's turns and keep its settings."""
        return self._erase_turns(user, conversation, "turns")

    @bind_operation
    def rewind(self, user: str, conversation: str, seq: int) -> Steps[Receipt]:
        """Erase turn `seq` and all later turns."""
        return self._erase_turns(user, conversation, "turns", {"from": seq})

    @bind_operation
    def delete_turn(self, user: str, conversation: str, seq: int) -> Steps[Receipt]:
        seq_segment = encode_path_segment(str(seq), "seq")
        return self._erase_turns(user, conversation, f"turns/{seq_segment}")

    @bind_operation
    def delete_conversation(self, user: str, conversation: str) -> Steps[Receipt]:
        return self._request_erasure(_build_conversation_path(user, conversation))

    @bind_operation
    def delete_fact(self, user: str, key: str) -> Steps[Receipt]:
        return self._request_erasure(_build_fact_path(user, key))

    @bind_operation
    def delete_memory(self, user: str, id: str, *, sources: bool = False) -> Steps[Receipt]:
        """Erase one memory. With `sources`, also erase the turns that stated it."""
        return self._request_erasure(_build_memory_path(user, id), {"sources": sources})

    @bind_operation
    def delete_memories(self, user: str) -> Steps[Receipt]:
        """Erase all of the user's memories and facts. The conversations stay."""
        return self._request_erasure(f"{_build_user_path(user)}/memories")

    @bind_operation
    def delete_agent(self, user: str, agent: str) -> Steps[Receipt]:
        """Erase the user's conversations with `agent`, and that agent's memories."""
        return self._request_erasure(f"{_build_user_path(user)}/agents/{encode_path_segment(agent, 'agent')}")

    @bind_operation
    def delete_user(self, user: str) -> Steps[Receipt]:
        return self._request_erasure(_build_user_path(user))

    @bind_operation
    def delete_users(self, users: list[str]) -> Steps[list[Receipt]]:
        """Erase `users` and return one receipt per user, in the same order. Requires an admin key."""
        request = ApiRequest("POST", "/v1/erasures", Page[Receipt], {"users": users})
        return (yield from self._transport.fetch_json(request)).data

    @bind_operation
    def receipt(self, id: UUID | str) -> Steps[Receipt]:
        return self._get_json(_build_resource_path("erasures", id), Receipt)

    @bind_paginated_operation
    def receipts(self, user: str | None = None) -> PageFetcher[Receipt]:
        """List erasure receipts, newest first. Requires an admin key if `user` is None."""
        return self._build_page_fetcher("/v1/erasures", Page[Receipt], user=user)

    @bind_operation
    def wait(self, receipt: Receipt, timeout: float = 60) -> Steps[Receipt]:
        """Poll until the erased rows are deleted, and return the final receipt. Reads exclude them immediately."""
        started_at = time.monotonic()
        while receipt.status == "pending":
            elapsed_seconds = time.monotonic() - started_at
            if elapsed_seconds > timeout:
                raise TimedOut(
                    f"Erasure {receipt.id} is still pending after timeout={timeout:g} s. Check that a worker is up."
                )
            yield min(0.02 + elapsed_seconds / 10, 1)
            receipt = yield from self._get_json(_build_resource_path("erasures", receipt.id), Receipt)
        return receipt

    # Administration and operations (admin key)

    @bind_operation
    def start_cleanup(
        self, idle_seconds: float, *, dry_run: bool = True, **filters: Unpack[CleanupFilters]
    ) -> Steps[Cleanup]:
        """Expire the conversations that match every filter. With `dry_run` (the default), only count them."""
        body = {"idle_seconds": idle_seconds, "dry_run": dry_run, **filters}
        return self._transport.fetch_json(ApiRequest("POST", "/v1/cleanups", Cleanup, body, idempotent=dry_run))

    @bind_operation
    def cleanup(self, id: UUID | str) -> Steps[Cleanup]:
        return self._get_json(_build_resource_path("cleanups", id), Cleanup)

    @bind_paginated_operation
    def cleanups(self) -> PageFetcher[Cleanup]:
        """List cleanups, newest first. Dry runs are excluded."""
        return self._build_page_fetcher("/v1/cleanups", Page[Cleanup])

    @bind_operation
    def cancel_cleanup(self, id: UUID | str) -> Steps[Cleanup]:
        # This is the only DELETE that is safe to retry, because it erases no data.
        return self._transport.fetch_json(
            ApiRequest("DELETE", _build_resource_path("cleanups", id), Cleanup, idempotent=True)
        )

    @bind_operation
    def create_webhook(self, url: str, events: Sequence[WebhookEvent]) -> Steps[CreatedWebhook]:
        """Subscribe `url` to `events`. Only this result has the signing `secret`."""
        body = {"url": url, "events": events}
        return self._transport.fetch_json(ApiRequest("POST", "/v1/webhooks", CreatedWebhook, body))

    @bind_operation
    def webhook(self, id: UUID | str) -> Steps[Webhook]:
        return self._get_json(_build_resource_path("webhooks", id), Webhook)

    @bind_paginated_operation
    def webhooks(self) -> PageFetcher[Webhook]:
        return self._build_page_fetcher("/v1/webhooks", Page[Webhook])

    @bind_operation
    def delete_webhook(self, id: UUID | str) -> Steps[Webhook]:
        """Delete the webhook and its deliveries, including those that are pending."""
        return self._transport.fetch_json(ApiRequest("DELETE", _build_resource_path("webhooks", id), Webhook))

    @bind_paginated_operation
    def deliveries(self, webhook: UUID | str, *, status: DeliveryStatus | None = None) -> PageFetcher[WebhookDelivery]:
        """List the deliveries of `webhook`, newest first."""
        path = f"{_build_resource_path('webhooks', webhook)}/deliveries"
        return self._build_page_fetcher(path, Page[WebhookDelivery], status=status)

    @bind_operation
    def retry_deliveries(self, webhook: UUID | str, id: UUID | str | None = None) -> Steps[int]:
        """Enable `webhook`, and send the delivery `id` now, or all undelivered ones. Return their number."""
        path = f"{_build_resource_path('webhooks', webhook)}/deliveries"
        if id is not None:
            path += f"/{encode_path_segment(str(id), 'id')}"
        return (yield from self._transport.fetch_json(ApiRequest("POST", f"{path}/retry", RetryResult))).retried

    @bind_paginated_operation
    def diagnose(self, user: str, conversation: str | None = None) -> PageFetcher[Finding]:
        """List the causes of missing memory for `user`, each with its remedy."""
        return self._build_page_fetcher(f"{_build_user_path(user)}/diagnosis", Page[Finding], conversation=conversation)

    @bind_operation
    def activity(self, minutes: int = 60) -> Steps[dict[str, Any]]:
        """Return a time series of the tenant's requests, backlog, chat tokens and memory model tokens."""
        return self._get_json("/v1/activity", dict[str, Any], minutes=minutes)

    @bind_operation
    def backlog(self) -> Steps[dict[str, Any]]:
        """Return the size and age of the job backlog, and the reasons that jobs are waiting."""
        return self._get_json("/v1/jobs", dict[str, Any])

    @bind_paginated_operation
    def dead_letters(self) -> PageFetcher[DeadLetter]:
        """List the turns for which a job failed permanently, newest first."""
        return self._build_page_fetcher("/v1/jobs/dead-letters", Page[DeadLetter])

    @bind_operation
    def retry_dead_letters(self, id: UUID | str | None = None) -> Steps[int]:
        """Requeue the dead letter `id`, or all dead letters if `id` is None. Return the number requeued."""
        path = "/v1/jobs/dead-letters" if id is None else _build_resource_path("jobs/dead-letters", id)
        return (yield from self._transport.fetch_json(ApiRequest("POST", f"{path}/retry", RetryResult))).retried

    @bind_operation
    def settings(self) -> Steps[dict[str, Any]]:
        return self._get_json("/v1/settings", dict[str, Any])

    @bind_operation
    def change_settings(self, /, **changes: object) -> Steps[dict[str, Any]]:
        return self._transport.fetch_json(ApiRequest("PATCH", "/v1/settings", dict[str, Any], changes))

    @bind_operation
    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Steps[Any]:
        """Call any route and return its JSON response. `path` is absolute, as in `/v1/models`, and is not encoded."""
        if not path.startswith("/") or not {"", ".", ".."}.isdisjoint(path.partition("?")[0].split("/")[1:]):
            raise BadRequest("path must start with '/', and must have no empty, '.' or '..' segment.", param="path")
        request = ApiRequest(method, path, object, body, query, headers, idempotent=method.upper() == "GET")
        return (yield from self._transport.fetch_json(request))

    def _resolve_read_token(
        self, key: ConversationKey, messages: Sequence[Message], match: ReadMatch | None
    ) -> Steps[str | None]:
        """If the context of `messages` is uncertain, so are its contents, and any erasure since then conflicts."""
        token, uncertain_since = (match.read.token, match.uncertain_since) if match else (None, None)
        if not (match and match.is_exact):
            uncertain_since = self._pending_reads.find_evicted_read_time(key, messages) or uncertain_since
        if uncertain_since is None:
            return token
        if token is None:
            request = ApiRequest("POST", f"{_build_conversation_path(*key)}/context", Context, {}, idempotent=True)
            token = (yield from self._transport.fetch_json(request)).read_token
        receipts = yield from self._get_json("/v1/erasures", Page[Receipt], user=key.user, limit=1)
        if any(receipt.requested_at > uncertain_since - _MAX_CLOCK_SKEW for receipt in receipts.data):
            raise Conflict(
                "The turn was not stored, because its context is ambiguous or evicted, and data of this user has been "
                "erased since it may have been read. Pass the context's read_token to add(), or track_read=False to a "
                "context() that no add() follows.",
                code="erased_since_read",
            )
        return token

    def _request_export(self, user: str) -> Steps[Any]:
        return self._transport.fetch_response(
            ApiRequest("GET", f"{_build_user_path(user)}/export", object, idempotent=True)
        )

    def _get_json(self, path: str, response_type: type[T], **query: object) -> Steps[T]:
        return self._transport.fetch_json(ApiRequest("GET", path, response_type, query=query, idempotent=True))

    def _build_page_fetcher(self, path: str, response_type: type[Page[T]], **query: object) -> PageFetcher[T]:
        """The parameters in `query` that are None are not sent."""
        return lambda cursor: self._get_json(path, response_type, **_omit_none(**query, cursor=cursor))

    def _request_erasure(self, path: str, query: Mapping[str, object] | None = None) -> Steps[Receipt]:
        return self._transport.fetch_json(ApiRequest("DELETE", path, Receipt, query=query))

    def _erase_turns(
        self, user: str, conversation: str, subpath: str, query: Mapping[str, object] | None = None
    ) -> Steps[Receipt]:
        """The caller is editing the conversation, so its next `add` is not conditional on an earlier read."""
        receipt = yield from self._request_erasure(f"{_build_conversation_path(user, conversation)}/{subpath}", query)
        self._pending_reads.discard_reads(ConversationKey(user, conversation))
        return receipt


def _omit_none(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _build_user_path(user: str) -> str:
    return f"/v1/users/{encode_path_segment(user, 'user')}"


def _build_conversation_path(user: str, conversation: str) -> str:
    return f"{_build_user_path(user)}/conversations/{encode_path_segment(conversation, 'conversation')}"


def _build_memory_path(user: str, id: str) -> str:
    return f"{_build_user_path(user)}/memories/{encode_path_segment(id, 'id')}"


def _build_fact_path(user: str, key: str) -> str:
    return f"{_build_user_path(user)}/facts/{encode_path_segment(key, 'key')}"


def _build_resource_path(collection: str, id: UUID | str) -> str:
    return f"/v1/{collection}/{encode_path_segment(str(id), 'id')}"
