"""The turns and memories that a request read. Its turn's commit is conditional on this `ReadSet`."""

import base64
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from turnkeep.errors import BadRequest
from turnkeep.limits import MAX_SEQ
from turnkeep_core.domain.identifiers import ConversationRef, UserRef

type _Seq = Annotated[int, msgspec.Meta(ge=1, le=MAX_SEQ)]
type _Timestamp = Annotated[datetime, msgspec.Meta(tz=True)]

MEMORY_ID_PREFIX_LENGTH = 8  # keeps the token short; a collision could only reject a reply that races with an erasure


class ReadSet(msgspec.Struct, array_like=True, frozen=True, gc=False):
    conversation_id: bytes
    logical_clock: _Timestamp  # the user's clock at the read; later writes and erasures have higher values
    started_at: _Timestamp  # the database's time at the read, which orders concurrent attempts
    # The prompt could hold this conversation's turns up to `last_seq`, except the half-open ranges in `erased_seqs`.
    last_seq: int = 0
    erased_seqs: list[tuple[int, int]] = []
    fact_keys: list[str] = []
    # The conversation's external id and the seq of each memory's source and of each recalled message.
    source_turns: list[tuple[str, int]] = []
    # The conversation's external id and `through` of each recalled summary, whose sources are the turns up to there.
    summarized_turns: list[tuple[str, int]] = []
    memory_id_prefixes: list[str] = []
    agent: str | None = None  # the agent whose memories the prompt could hold
    # `hash_names` moves `agent` to `agent_id`, `fact_keys` to `key_ids`, and both lists of turns to `source_ranges`,
    # which are inclusive.
    agent_id: bytes | None = None
    key_ids: list[bytes] = []
    source_ranges: list[tuple[bytes, int, int]] = []
    target_seq: _Seq | None = None  # the stored turn that a context's `turn_id` named, and that its reply replaces

    def hash_names(self, user: UserRef) -> ReadSet:
        """Replace fact keys and external ids with salted hashes, because a stored token outlives their erasure."""
        seq_ranges = [(external_id, seq, seq) for external_id, seq in self.source_turns]
        seq_ranges += [(external_id, 1, seq) for external_id, seq in self.summarized_turns]
        return msgspec.structs.replace(
            self,
            fact_keys=[],
            source_turns=[],
            summarized_turns=[],
            key_ids=self.key_ids + [user.tenant.compute_key_id(user.id, key) for key in self.fact_keys],
            source_ranges=self.source_ranges
            + [(user.compute_conversation_id(external_id), first, last) for external_id, first, last in seq_ranges],
            agent=None,
            agent_id=user.tenant.compute_agent_id(user.id, self.agent) if self.agent else self.agent_id,
        )

    def includes_any_turn(self, first_seq: int, last_seq: int) -> bool:
        """Whether the prompt could hold a turn of its own conversation with `first_seq <= seq <= last_seq`."""
        return self._has_unerased_seq(first_seq, min(last_seq, self.last_seq))

    def precedes_any_turn(self, first_seq: int, last_seq: int) -> bool:
        """Whether a turn with `first_seq <= seq <= last_seq` could have been appended after the read."""
        return self._has_unerased_seq(max(first_seq, self.last_seq + 1), last_seq)

    def _has_unerased_seq(self, first_seq: int, last_seq: int) -> bool:
        return first_seq <= last_seq and not any(
            start <= first_seq and last_seq < end for start, end in self.erased_seqs
        )


_encode_read_set = msgspec.msgpack.Encoder().encode
_decode_read_set = msgspec.msgpack.Decoder(ReadSet).decode


def encode_read_token(read_set: ReadSet) -> str:
    """Encode `read_set`, which has no message text. The token is unsigned, because a caller may omit it anyway."""
    return base64.urlsafe_b64encode(_encode_read_set(read_set)).decode()


def decode_read_token(read_token: str, conversation: ConversationRef) -> ReadSet:
    try:
        read_set: ReadSet = _decode_read_set(base64.urlsafe_b64decode(read_token))
        is_valid = read_set.conversation_id == conversation.id and all(
            timestamp.astimezone(UTC).year > 1 for timestamp in (read_set.logical_clock, read_set.started_at)
        )
    except ValueError, OverflowError, msgspec.DecodeError:
        is_valid = False
    if not is_valid:
        raise BadRequest(
            "read_token must be the `read_token` of a context of the same user and conversation.", param="read_token"
        )
    return read_set
