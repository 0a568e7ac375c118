"""Distinguishes the turns that two exports of a Spring AI table share from later repetitions of the same text.

A Spring turn's key depends only on its text, because Spring AI 1 rewrites a conversation's timestamps on every save.
The table holds a sliding window, so the shared turns are a prefix of the file and a suffix of the imported turns. Each
turn after that prefix gets a key that is not yet in use.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count, pairwise

from turnkeep_cli.importer.staging import RecordFilter, StagedRecord, StagingStore
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories.imports import existing_data
from turnkeep_core.repositories.imports.existing_data import ImportedTurn

# When Spring AI saves a conversation, consecutive rows are 1 ms or 1 s apart, and a turn can have several rows.
_MAX_TURN_INTERVAL_OF_SAVE_SECONDS = 10


async def assign_keys_to_new_turns(database: Database, staging: StagingStore) -> None:
    for conversations in staging.iter_group_pages(RecordFilter.ALL):
        ids = [(turns[0].user_id, turns[0].conversation_id) for turns in conversations]
        turns_by_conversation = await existing_data.list_imported_turns(database, ids)
        for turns in conversations:
            imported_turns = turns_by_conversation.get(turns[0].conversation_id, [])
            if times := [turn.created_at for turn in imported_turns if turn.created_at]:
                _ConversationOverlap(staging, turns, imported_turns, newest_imported_time=max(times)).assign_keys()


class _ConversationOverlap:
    """Assigns keys to one conversation's `turns`. A text hash is the `key_hash` of the first turn with that text."""

    def __init__(
        self,
        staging: StagingStore,
        turns: list[StagedRecord],
        imported_turns: list[ImportedTurn],
        newest_imported_time: float,
    ) -> None:
        self._staging, self._turns, self._imported_turns = staging, turns, imported_turns
        self._newest_imported_time = newest_imported_time
        self._used_keys = {turn.key_hash for turn in imported_turns}
        # The occurrence numbers not yet tried, by text hash.
        self._occurrences: defaultdict[bytes, Iterator[int]] = defaultdict(lambda: count(1))
        text_hashes = Counter(map(_get_text_hash, turns))
        text_hashes.update(turn.unanswered_key_hash for turn in turns if turn.unanswered_key_hash)
        self._text_hashes_by_key = {
            key: text_hash
            for text_hash, min_count in text_hashes.items()
            for key in self._iter_used_keys(text_hash, min_count)
        }

    def assign_keys(self) -> None:
        old_indexes = [index for index, turn in enumerate(self._turns) if _get_time(turn) <= self._newest_imported_time]
        shared_count = old_indexes[-1] + 1 if old_indexes else self._count_shared_turns()
        shared_turns, new_turns = self._turns[:shared_count], self._turns[shared_count:]
        is_answered = bool(shared_turns) and self._answers_last_imported_turn(shared_turns[-1])
        answered_turn = shared_turns.pop() if is_answered else None
        self._used_keys.update(turn.key_hash for turn in shared_turns)
        if answered_turn:
            self._assign_unused_key(answered_turn, unanswered_key_hash=self._imported_turns[-1].key_hash)
        for turn in new_turns:
            self._assign_unused_key(turn, unanswered_key_hash=None)

    def _count_shared_turns(self) -> int:
        """Find the longest prefix of the file that equals a suffix of the imported turns, without using their times."""
        imported_hashes = self._list_imported_text_hashes()
        known_hashes = set(imported_hashes)
        # An erased turn's key expires, which leaves a gap in the imported seqs where the file still has the turn.
        has_gaps = self._imported_turns[-1].seq > len(self._imported_turns)
        comparable_turns = [
            (position, turn)
            for position, turn in enumerate(self._turns, 1)
            if not turn.is_orphan_reply
            and not (has_gaps and known_hashes.isdisjoint((_get_text_hash(turn), turn.unanswered_key_hash)))
        ]
        hashes = [_get_text_hash(turn) for _, turn in comparable_turns]
        for length in range(min(len(hashes), len(imported_hashes)), 0, -1):
            position, last_turn = comparable_turns[length - 1]
            is_answer = self._answers_last_imported_turn(last_turn)
            if (is_answer or hashes[length - 1] == imported_hashes[-1]) and (
                hashes[: length - 1] == imported_hashes[-length:-1]
            ):
                # One exchange, such as "yes" and "Done.", can recur by chance. It counts as shared only if Spring AI
                # rewrote its timestamp in a save, and a save always adds a message.
                has_new_message = is_answer or position < len(self._turns)
                if len(set(hashes[:length])) > 1 or (has_new_message and self._is_single_save()):
                    return position
        return 0

    def _list_imported_text_hashes(self) -> list[bytes | None]:
        """Return the imported turns' text hashes, with None for a text that the file lacks.

        A turn that was imported before its replies appears once.
        """
        unanswered_hashes = {_get_text_hash(turn): turn.unanswered_key_hash for turn in self._turns}
        hashes: list[bytes | None] = []
        for turn in self._imported_turns:
            text_hash = self._text_hashes_by_key.get(turn.key_hash)
            if text_hash and hashes and hashes[-1] and hashes[-1] == unanswered_hashes.get(text_hash):
                hashes.pop()
            hashes.append(text_hash)
        return hashes

    def _answers_last_imported_turn(self, turn: StagedRecord) -> bool:
        return (
            turn.unanswered_key_hash is not None
            and turn.unanswered_key_hash == self._text_hashes_by_key.get(self._imported_turns[-1].key_hash)
            and _get_time(turn) >= self._newest_imported_time
        )

    def _is_single_save(self) -> bool:
        intervals = (later - earlier for earlier, later in pairwise(map(_get_time, self._turns)))
        return all(interval <= _MAX_TURN_INTERVAL_OF_SAVE_SECONDS for interval in intervals)

    def _iter_used_keys(self, text_hash: bytes, min_count: int) -> Iterator[bytes]:
        """The first `min_count` occurrences are always tried, because the key of one of them may have expired."""
        for occurrence in count(1):
            if (key := self._staging.compute_occurrence_hash(text_hash, occurrence)) in self._used_keys:
                yield key
            elif occurrence > min_count:
                return

    def _assign_unused_key(self, turn: StagedRecord, unanswered_key_hash: bytes | None) -> None:
        text_hash = _get_text_hash(turn)
        keys = (self._staging.compute_occurrence_hash(text_hash, number) for number in self._occurrences[text_hash])
        key_hash = next(key for key in keys if key not in self._used_keys)
        self._staging.update_record(turn.record_index, key_hash=key_hash, unanswered_key_hash=unanswered_key_hash)


def _get_text_hash(turn: StagedRecord) -> bytes:
    return turn.first_key_hash or turn.key_hash


def _get_time(turn: StagedRecord) -> float:
    assert turn.created_at is not None  # every row of the table has a timestamp
    return turn.created_at
