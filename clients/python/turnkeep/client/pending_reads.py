"""Keeps the `read_token` of each context for the `add` calls that store its exchange.

One client serves many callers, so a conversation can have several pending reads. An `add` finds its own by the user
message that both calls contain, and by the `contextvars` context (the thread or task) that made the read. An
exchange may take several calls, so a read also applies to later calls that bring no other user message.
If several reads could be its own, any erasure since the oldest rejects the `add`.

A read never expires. Beyond `_MAX_BYTES`, the oldest are evicted to a Bloom filter, so their `add` is still checked.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from turnkeep.models import Message

_MAX_BYTES = 32 * 1024 * 1024
_OVERHEAD_BYTES_PER_READ = 700
# A slow reply looks like an abandoned read, so age alone never excludes a candidate. After it has been a candidate of a
# rejected `add`, its reply has this long to arrive, which is the timeout of the providers' SDKs.
_REJECTION_PERIOD = timedelta(minutes=10)
_FILTER_BIT_COUNT = 2**25  # 4 MiB. After half a million evictions, about 1 lookup in 6,000 is a false positive.
_FILTER_HASH_COUNT = 4


class ConversationKey(NamedTuple):
    user: str
    conversation: str


class _Owner:
    """Referenced only by `_current_owner`, so it is freed when its thread or task ends, or makes another read."""

    answered_read: "PendingRead | None" = None  # its reply is stored, but the caller may add more to that reply


_current_owner: ContextVar[_Owner | None] = ContextVar("turnkeep_read_owner", default=None)


@dataclass(eq=False, slots=True)
class PendingRead:
    key: ConversationKey
    token: str
    input_hash: int | None  # of the last user message in the context's input
    owner: weakref.ref[_Owner]
    read_at: datetime
    is_used: bool = False  # an `add` that may be unrelated has sent the token
    has_reply: bool = False  # such an `add` has ended with a reply
    is_started: bool = False  # a part of its exchange is stored, so only a continuation may send the token
    uncertain_since: datetime | None = None  # the time of the oldest read that it may have been confused with
    rejected_at: datetime | None = None  # when it was first a candidate of a rejected `add`

    @property
    def byte_count(self) -> int:
        return len(self.token) + _OVERHEAD_BYTES_PER_READ

    @property
    def is_answered(self) -> bool:
        owner = self.owner()
        return owner is not None and owner.answered_read is self

    @property
    def is_owned_by_caller(self) -> bool:
        owner = self.owner()
        return owner is not None and owner is _current_owner.get()

    @property
    def is_owned_by_other_caller(self) -> bool:
        return self.owner() not in (None, _current_owner.get())


class ReadMatch(NamedTuple):
    read: PendingRead
    is_exact: bool  # False if the `add` may be unrelated to `read`, which then stays pending
    candidates: Sequence[PendingRead] = ()  # the reads that could be the caller's, unless `read` is certain

    @property
    def uncertain_since(self) -> datetime | None:
        """If the token of `read` may not cover the `add`, the earliest time at which its context was read."""
        if len(self.candidates) <= 1:
            return self.read.uncertain_since
        return min(read.uncertain_since or read.read_at for read in self.candidates)


class _EvictedReads:
    """A Bloom filter of the reads that `PendingReads` has evicted."""

    def __init__(self) -> None:
        self._bits = bytearray()
        self._oldest_read_at: datetime | None = None

    def add_read(self, fingerprint: Hashable, read_at: datetime) -> None:
        self._bits = self._bits or bytearray(_FILTER_BIT_COUNT // 8)
        self._oldest_read_at = min(self._oldest_read_at or read_at, read_at)
        for byte_index, mask in _locate_bits(fingerprint):
            self._bits[byte_index] |= mask

    def find_read_time(self, fingerprint: Hashable) -> datetime | None:
        """Return a lower bound on the time of the evicted read with `fingerprint`, or None if there is none."""
        if self._bits and all(self._bits[byte_index] & mask for byte_index, mask in _locate_bits(fingerprint)):
            return self._oldest_read_at
        return None


class PendingReads:
    """Thread-safe. No method blocks on I/O, so the asynchronous client uses it too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reads_by_key: dict[ConversationKey, list[PendingRead]] = {}
        self._reads_by_age: OrderedDict[PendingRead, None] = OrderedDict()
        self._evicted_reads = _EvictedReads()
        self._byte_count = 0

    def record_read(self, key: ConversationKey, token: str, input: str | Sequence[Message] | None) -> None:
        """Add a read. It supersedes the caller's previous preview or attempt.

        If `input` continues a tool loop, the exchange keeps the token of its first read.
        """
        input_hashes = _hash_user_messages([{"role": "user", "content": input}] if isinstance(input, str) else input)
        input_hash = input_hashes[-1] if input_hashes else None
        owner = _Owner()
        read = PendingRead(key, token, input_hash, weakref.ref(owner), datetime.now(UTC))
        match = self.find_read(key, input or ()) if _ends_with_tool_result(input) else None
        with self._lock:
            if match and match.is_exact:
                read.token, read.read_at = match.read.token, match.read.read_at
                read.uncertain_since = match.uncertain_since
                if not match.read.is_owned_by_other_caller:
                    self._remove_read(match.read)
            for own_read in self._list_reads(key):
                if own_read.is_owned_by_caller and (own_read.is_started or own_read.input_hash in (None, input_hash)):
                    self._remove_read(own_read)
            _current_owner.set(owner)
            self._reads_by_key.setdefault(key, []).append(read)
            self._reads_by_age[read] = None
            self._byte_count += read.byte_count
            while self._byte_count > _MAX_BYTES:
                self._evict_read(next(iter(self._reads_by_age)))

    def find_read(self, key: ConversationKey, messages: Sequence[Message]) -> ReadMatch | None:
        """Return the read from which `messages` most likely derive.

        Ties select the newest read, so that the other replies remain conditional on the oldest.
        """
        with self._lock:
            reads = self._list_reads(key)
        owner = _current_owner.get()
        if owner and (read := owner.answered_read) and read.key == key:
            reads.append(read)
        if not reads:
            return None
        hashes = _hash_user_messages(messages)
        matches = [match for read in reads if (match := _match_read(read, messages, hashes))]
        own_match = next((match for match in matches if match.read.is_owned_by_caller), None)
        matches_by_input = [match for match in matches if match.read.input_hash in hashes]
        if own_match and (own_match.is_exact or not matches_by_input):
            return own_match
        if not (matches := _omit_abandoned(matches_by_input or matches)):
            return None
        best_match = max(reversed(matches), key=lambda match: match.is_exact)
        return best_match._replace(candidates=[match.read for match in matches])

    def find_evicted_read_time(self, key: ConversationKey, messages: Sequence[Message]) -> datetime | None:
        """If `messages` may derive from an evicted read, return a lower bound on the time of that read."""
        hashes = _hash_user_messages(messages)
        fingerprints = [(key, input_hash) for input_hash in (None, *hashes)] if hashes else [key]
        with self._lock:
            return next(filter(None, map(self._evicted_reads.find_read_time, fingerprints)), None)

    def find_read_by_token(self, key: ConversationKey, token: str) -> ReadMatch | None:
        with self._lock:
            return next((ReadMatch(read, True) for read in self._list_reads(key) if read.token == token), None)

    def record_write(
        self, key: ConversationKey, messages: Sequence[Message], match: ReadMatch | None, *, is_stored: bool
    ) -> None:
        """Update the reads of `key` after the server has stored `messages`, or has rejected the token of `match`."""
        with self._lock:
            if _hash_user_messages(messages) and not (match and match.is_exact):  # the caller starts another exchange
                _clear_answered_read(key)
                for read in self._list_reads(key):
                    if read.is_started and read.is_owned_by_caller:
                        self._remove_read(read)
            if match is None:
                return
            read, uncertain_since = match.read, match.uncertain_since
            for candidate in match.candidates:
                candidate.uncertain_since = uncertain_since
                if not is_stored:
                    candidate.rejected_at = candidate.rejected_at or datetime.now(UTC)
            read.is_used = True
            read.has_reply |= _ends_with_reply(messages)
            read.is_started |= match.is_exact
            if match.is_exact and _ends_with_reply(messages):
                self._remove_read(read)
                if owner := read.owner():
                    owner.answered_read = read if is_stored else None

    def discard_reads(self, key: ConversationKey) -> None:
        """Discard the caller's read of `key` after an erasure. The other reads are kept, and marked `is_used`."""
        _clear_answered_read(key)
        with self._lock:
            for read in self._list_reads(key):
                if read.is_owned_by_caller:
                    self._remove_read(read)
                else:
                    read.is_used = True

    def _list_reads(self, key: ConversationKey) -> list[PendingRead]:
        """Return a copy of the reads of `key`, oldest first."""
        return list(self._reads_by_key.get(key, ()))

    def _evict_read(self, read: PendingRead) -> None:
        self._remove_read(read)
        self._evicted_reads.add_read((read.key, read.input_hash), read.read_at)
        self._evicted_reads.add_read(read.key, read.read_at)  # for an `add` that has no user message

    def _remove_read(self, read: PendingRead) -> None:
        if read not in self._reads_by_age:
            return
        del self._reads_by_age[read]
        self._byte_count -= read.byte_count
        self._reads_by_key[read.key].remove(read)
        if not self._reads_by_key[read.key]:
            del self._reads_by_key[read.key]


def _locate_bits(fingerprint: Hashable) -> list[tuple[int, int]]:
    bit_indexes = (hash(f"{seed} {hash(fingerprint)}") % _FILTER_BIT_COUNT for seed in range(_FILTER_HASH_COUNT))
    return [(bit_index // 8, 1 << bit_index % 8) for bit_index in bit_indexes]


def _omit_abandoned(matches: list[ReadMatch]) -> list[ReadMatch]:
    return [
        match
        for match in matches
        if not match.read.rejected_at or matches[-1].read.read_at - match.read.rejected_at <= _REJECTION_PERIOD
    ]


def _match_read(read: PendingRead, messages: Sequence[Message], hashes: list[int]) -> ReadMatch | None:
    """Return None if `messages`, whose user messages have `hashes`, cannot derive from `read`."""
    is_foreign = read.is_owned_by_other_caller
    if read.is_started:
        completes_question = read.input_hash in hashes and _ends_with_reply(messages) and not read.is_answered
        return ReadMatch(read, True) if completes_question or not (hashes or is_foreign) else None
    if read.input_hash in hashes or not (read.input_hash or is_foreign):
        return ReadMatch(read, True)
    may_continue_exchange = not hashes and (read.is_owned_by_caller or not read.has_reply)
    return ReadMatch(read, False) if may_continue_exchange or not read.is_used else None


def _clear_answered_read(key: ConversationKey) -> None:
    if (owner := _current_owner.get()) and owner.answered_read and owner.answered_read.key == key:
        owner.answered_read = None


def _ends_with_reply(messages: Sequence[Message]) -> bool:
    fields = _get_last_message_fields(messages)
    return fields.get("role") == "assistant" and not fields.get("tool_calls")


def _ends_with_tool_result(messages: Sequence[Message] | None) -> bool:
    return _get_last_message_fields(messages).get("role") == "tool"


def _get_last_message_fields(messages: Sequence[Message] | None) -> dict[str, object]:
    """The message may be an SDK's object, not a dict."""
    message = messages[-1] if isinstance(messages, (list, tuple)) and messages else None
    return message if isinstance(message, dict) else getattr(message, "__dict__", {})


def _hash_user_messages(messages: Sequence[Message] | None) -> list[int]:
    """Hashes are kept instead of text, which would outlive an erasure. `messages` may be invalid."""
    contents = [
        message.get("content")
        for message in (messages if isinstance(messages, (list, tuple)) else ())
        if isinstance(message, dict) and message.get("role") == "user"
    ]
    return [hash(str(content)) for content in contents if content]
