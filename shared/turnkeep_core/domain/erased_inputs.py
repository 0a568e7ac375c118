"""Recognizes the inputs of erased turns in a request that resends them, without keeping their text or a full hash."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Self

import msgspec

from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.messages import ChatMessage, StoredMessage, extract_attachments
from turnkeep_core.domain.turn_fingerprints import extract_comparable_text, is_input

MAX_LAST_INPUTS = 8
# One in 65,536 of all texts has a given checksum, so a checksum does not identify its text.
_CHECKSUM_BYTES = 2


class ErasedInputs(msgspec.Struct, array_like=True, frozen=True):
    """The checksums of the first and last inputs that one erasure removed from one conversation."""

    first_checksum: bytes | None
    last_checksums: list[bytes]

    @classmethod
    def from_messages(
        cls, conversation_id: bytes, first_messages: Iterable[StoredMessage], last_messages: Iterable[StoredMessage]
    ) -> Self:
        first_inputs, last_inputs = (
            [message for message in messages if is_input(message.role)] for messages in (first_messages, last_messages)
        )
        return cls(
            compute_checksum(conversation_id, first_inputs[0].to_dict()) if first_inputs else None,
            [compute_checksum(conversation_id, message.to_dict()) for message in last_inputs[-MAX_LAST_INPUTS:]],
        )

    def count_resent(self, checksums: Sequence[bytes]) -> int:
        """Return how many leading `checksums` of a request are resent history: those up to the last erased input."""
        if (
            self.first_checksum in checksums
            and self.first_checksum not in self.last_checksums
            and not any(checksum in checksums for checksum in self.last_checksums[-1:])
        ):
            return len(checksums)  # the request starts a longer erased history, whose middle has no checksums
        return max((index for index, checksum in enumerate(checksums, 1) if checksum in self.last_checksums), default=0)


def compute_checksum(conversation_id: bytes, message: ChatMessage) -> bytes:
    """`conversation_id` is a salted hash, so it serves as the salt."""
    content = extract_comparable_text(message).encode() or encode_json(extract_attachments(message))
    return blake2b(content, key=conversation_id, digest_size=_CHECKSUM_BYTES).digest()
