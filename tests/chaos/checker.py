"""Finds consistency violations in a recorded history. It performs no I/O."""

from collections import Counter, defaultdict
from itertools import pairwise
from math import inf
from typing import NamedTuple

from tests.chaos.expectations import Expectations
from tests.chaos.history import MemoryRead

_SECTIONS = ("window", "summary", "facts")


class Violation(NamedTuple):
    kind: str
    detail: str


def find_violations(history, summary_every):
    """Return the violations in one user's `history`."""
    return list(_Checker(history, summary_every).iter_violations())


class _Checker:
    def __init__(self, history, summary_every):
        self._history, self._summary_every = history, summary_every
        self._expectations = Expectations(history)
        self._turns = self._expectations.turns

    def iter_violations(self):
        history = self._history
        for append in history.appends:
            if len(set(append.seqs)) > 1:
                yield self._build_violation("doubled", append.marker, f"was acknowledged with seqs {append.seqs}")
        for read in (*history.reads, *history.final_turn_lists.values(), *history.final_contexts.values()):
            if isolation_violations := list(self._check_isolation(read)):
                yield from isolation_violations  # the other checks require every marker to belong to this user
                continue
            yield from (*self._check_order(read), *self._check_completeness(read), *self._check_erasures(read))
            if read.turns:
                yield from self._check_listing(read)
        for read in history.final_contexts.values():
            yield from self._check_derived_data(read)
        for search in filter(None, (*history.searches, history.final_search)):
            yield from self._check_search(search)
        for section, markers in history.stored_markers.items():
            for marker in markers & self._turns.keys():
                if self._get_visibility(marker, section).erased_by < inf:
                    yield self._build_erasure_violation(section, marker, "is still in PostgreSQL")
        yield from self._check_memories()
        yield from (*self._check_generated_replies(), *self._check_conflicts(), *self._check_receipts())

    def _check_isolation(self, read):
        for marker in {*read.window, *read.summary, *read.facts}:
            turn = self._turns.get(marker)
            is_turn = marker in read.window or marker in read.summary
            if turn is None or (is_turn and turn.append.conversation != read.conversation):
                yield self._build_violation("crossed", marker, "belongs to another user or conversation", read)
            elif self._is_hidden_by_agent(turn, read.conversation):
                yield self._build_violation("crossed", marker, "belongs to an agent", read)

    def _check_order(self, read):
        counts = Counter(read.window)
        for marker, count in counts.items():
            if count > 1 and not self._turns[marker].may_be_duplicated:
                yield self._build_violation("doubled", marker, f"occurs {count} times", read)
        for previous, current in pairwise(map(self._turns.get, counts)):
            has_same_seq = bool(current.append.seqs) and current.append.seqs[0] in previous.append.seqs
            is_earlier = current.is_before(previous) or current.last_insert_time < previous.append.start_time
            if is_earlier or (has_same_seq and not (current.may_be_duplicated or previous.may_be_duplicated)):
                detail = f"precedes {current.append.marker}"
                yield self._build_violation("reordered", previous.append.marker, detail, read)

    def _check_completeness(self, read):
        returned_markers = {*read.window, *read.summary}
        oldest_turn = None if read.is_complete or not read.window else self._turns[read.window[0]]
        final_read = self._history.final_turn_lists.get(read.conversation)
        for turn in self._list_required_turns(read):
            marker = turn.append.marker
            if marker not in returned_markers and (oldest_turn is None or oldest_turn.is_before(turn)):
                is_never_erased = turn.visibility.required_until == inf
                kind = "lost" if final_read and is_never_erased and marker not in final_read.window else "stale"
                yield self._build_violation(kind, marker, "is missing", read)

    def _check_erasures(self, read):
        for section in _SECTIONS:
            for marker in getattr(read, section):
                if (erased_by := self._get_visibility(marker, section).erased_by) < read.start_time:
                    yield self._build_erasure_violation(section, marker, f"was erased by {erased_by:.3f}", read)

    def _check_listing(self, read):
        copies_by_marker = defaultdict(list)
        for stored_turn in read.turns:
            copies_by_marker[stored_turn.marker].append(stored_turn)
        for marker, copies in copies_by_marker.items():
            turn = self._turns[marker]
            if turn.regenerations and not turn.may_be_duplicated:
                yield from self._check_position(turn, copies, read)
            if read.end_time < turn.visibility.required_until:
                for write in turn.writes:
                    if write.received_reply and write.end_time < read.start_time:
                        yield from self._check_received_reply(turn, write, copies, read)

    def _check_position(self, turn, copies, read):
        marker, listing = turn.append.marker, turn.regenerations[0].listing
        expected_seqs, seqs = [listing.turns[listing.window.index(marker)].seq], [copy.seq for copy in copies]
        # A retry that read after an erasure of its turn is new data, with a new seq.
        is_seq_final = turn.append.fence_time < listing.start_time or read.end_time < turn.visibility.required_until
        if is_seq_final and listing.end_time < read.start_time < turn.visibility.erased_by and seqs != expected_seqs:
            detail = f"has seqs {seqs} instead of {expected_seqs}"
            yield self._build_violation("moved by regeneration", marker, detail, read)

    def _check_received_reply(self, turn, write, copies, read):
        """The reply must be current, unless an attempt that may have read later has replaced it with a complete one."""
        reply, current_replies = write.received_reply, {copy.reply for copy in copies if not copy.is_interrupted}
        if reply in current_replies:
            return
        read_after = write.start_time if write.has_key else write.last_attempt_time
        is_replaced = any(
            other_reply.marker in current_replies and other_reply.call_time > read_after
            for other_write in turn.writes
            if other_write is not write or not write.has_key
            for other_reply in other_write.generated_replies
        )
        if not is_replaced:
            detail = f"has the replies {current_replies} instead of {reply}"
            yield self._build_violation("reply not stored", write.marker, detail, read)
        elif not write.has_turn_id and not any(reply in copy.previous_replies for copy in copies):
            detail = f"lacks {reply} in previous_replies"
            yield self._build_violation("reply discarded", write.marker, detail, read)

    def _check_generated_replies(self):
        """A reply that was sent after the erasure of its own turn, or of a turn that it quotes, must be rejected."""
        stored_replies = {
            reply
            for read in self._history.listings
            for stored_turn in read.turns
            for reply in (stored_turn.reply, *stored_turn.previous_replies)
        }
        for turn in self._turns.values():
            for write in turn.writes:
                for reply in write.generated_replies:
                    is_received = reply.marker == write.received_reply
                    if is_received and turn.visibility.erased_by < reply.send_time:
                        detail = f"was erased, but its later reply {reply.marker} was acknowledged"
                        yield self._build_violation("reply not stored", write.marker, detail)
                    if reply.quoted_marker is None:
                        continue
                    if (quoted_turn := self._turns.get(reply.quoted_marker)) is None:
                        detail = f"belongs to another user, but was in the prompt of {write.marker}"
                        yield self._build_violation("crossed", reply.quoted_marker, detail)
                    elif quoted_turn.visibility.erased_by < reply.send_time and (
                        is_received or reply.marker in stored_replies
                    ):
                        detail = f"was erased, but the later reply {reply.marker} to {write.marker} quotes it"
                        yield self._build_violation("restored by reply", reply.quoted_marker, detail)

    def _check_conflicts(self):
        """A 409 requires a concurrent erasure, or a concurrent attempt of the same turn."""
        for write in self._history.writes:
            if write.outcome != "conflict" or write.attempt_count > 1:
                continue
            intervals = [(erasure.start_time, erasure.end_time) for erasure in self._history.erasures] + [
                (other.start_time, other.close_time)
                for other in (*self._expectations.id_reusing_writes, *self._history.regenerations)
                if other is not write and (other.has_turn_id or other.marker == write.marker)
            ]
            if not any(start < write.end_time and end > write.start_time for start, end in intervals):
                yield self._build_violation("error", write.marker, "got a 409 without a concurrent request")

    def _check_receipts(self):
        """Only a reused turn id leaves a receipt, and only if it erases later turns."""
        if receipt_count := self._history.replacement_receipt_count:
            max_count = sum(
                write.attempt_count
                for write in self._expectations.id_reusing_writes
                if self._expectations.list_possibly_later_turns(write)
            )
            if receipt_count > max_count:
                detail = f"has {receipt_count} receipts for replaced turns, but at most {max_count} are expected"
                yield self._build_violation("receipt of regeneration", "the user", detail)

    def _check_search(self, search):
        label = f"the search from {search.start_time:.3f} to {search.end_time:.3f}"
        for marker in search.hits:
            if marker not in self._turns:
                yield self._build_violation("crossed", marker, f"belongs to another user, but is in {label}")
            elif (erased_by := self._turns[marker].visibility.erased_by) < search.start_time:
                detail = f"was erased by {erased_by:.3f}, but is in {label}"
                yield self._build_violation("erased in search", marker, detail)
        if search is self._history.final_search:
            for marker, turn in self._turns.items():
                if turn.visibility.required_until == inf and marker not in search.hits:
                    yield self._build_violation("undone", marker, f"is missing from {label}")

    def _check_memories(self):
        history = self._history
        for read in filter(None, (*history.memory_reads, history.final_memories)):
            name = f"prompt of {read.conversation}" if read.conversation else "listing of memories"
            yield from self._check_memory_read(read, f"the {name} from {read.start_time:.3f} to {read.end_time:.3f}")
        yield from self._check_memory_read(MemoryRead(inf, inf, tuple(history.stored_memories)), "PostgreSQL")
        yield from self._check_memory_continuity()
        if history.final_memories:
            listed_markers = {memory.marker for memory in history.final_memories.memories}
            for marker, turn in self._turns.items():
                is_required = turn.append.statement == "memory" and turn.statement_visibility.required_until == inf
                if is_required and marker not in listed_markers:
                    yield self._build_violation("memory missing", marker, "has no memory in the final listing")

    def _check_memory_continuity(self):
        """A memory that has been listed must be in every later listing, until it or its turn may have been erased."""
        listings = [read for read in self._history.memory_reads if read.conversation is None]
        first_listed_times = {}
        for read in sorted(listings, key=lambda read: read.end_time):
            listed_markers = {memory.marker for memory in read.memories} & self._turns.keys()
            for marker, listed_time in first_listed_times.items():
                required_until = self._turns[marker].statement_visibility.required_until
                if marker not in listed_markers and listed_time < read.start_time and read.end_time < required_until:
                    detail = f"was listed by {listed_time:.3f}, but not from {read.start_time:.3f}"
                    yield self._build_violation("memory missing", marker, detail)
            first_listed_times = dict.fromkeys(listed_markers, read.end_time) | first_listed_times

    def _check_memory_read(self, read, label):
        """Deleting a memory erases no turn, so the turn's own conversation may still recall its marker."""
        memory_markers = {marker for memory in read.memories for marker in (memory.marker, *memory.copied_markers)}
        for section, markers in (("memories", memory_markers), ("recall", read.recalled_markers)):
            for marker in markers:
                if (turn := self._turns.get(marker)) is None:
                    yield self._build_violation("crossed", marker, f"belongs to another user, but is in {label}")
                elif read.conversation and self._is_hidden_by_agent(turn, read.conversation):
                    yield self._build_violation("crossed", marker, f"belongs to an agent, but is in {label}")
                elif (erased_by := turn.visibility.erased_by) < read.start_time:
                    detail = f"was erased by {erased_by:.3f}, but is in {label}"
                    yield self._build_violation(f"erased in {section}", marker, detail)
                elif turn.statement_visibility.erased_by < read.start_time and (
                    section == "memories"
                    or (turn.append.statement == "memory" and turn.append.conversation != read.conversation)
                ):
                    detail = f"had its {turn.append.statement} deleted by {turn.statement_visibility.erased_by:.3f}"
                    yield self._build_violation(f"deleted in {section}", marker, f"{detail}, but is in {label}")

    def _check_derived_data(self, read):
        required_turns = self._list_required_turns(read)
        unsummarized_markers = [turn.append.marker for turn in required_turns if turn.append.marker not in read.summary]
        if len(unsummarized_markers) >= self._summary_every:
            detail = f"and {len(unsummarized_markers) - 1} more turns are missing from the summary"
            yield self._build_violation("undone", unsummarized_markers[0], detail, read)
        for turn in required_turns:
            append = turn.append
            is_fact_required = append.statement == "fact" and turn.statement_visibility.required_until == inf
            if is_fact_required and append.marker not in read.facts:
                yield self._build_violation("undone", append.marker, "has a fact missing from the profile", read)

    def _list_required_turns(self, read):
        """Return the turns that must have been visible for the whole duration of `read`."""
        return [
            turn
            for turn in self._turns.values()
            if turn.append.conversation == read.conversation
            and turn.append.end_time < read.start_time
            and read.end_time < turn.visibility.required_until
        ]

    def _is_hidden_by_agent(self, turn, conversation):
        agents = self._history.agents
        return agents.get(turn.append.conversation) not in (None, agents.get(conversation))

    def _get_visibility(self, marker, section):
        turn = self._turns[marker]
        return turn.statement_visibility if section == "facts" else turn.visibility

    def _build_erasure_violation(self, section, marker, detail, read=None):
        """Attribute the erased text to an import or a regeneration, if one ended after the erasure."""
        turn, erased_by = self._turns[marker], self._get_visibility(marker, section).erased_by
        if turn.append.interface == "import" and turn.append.end_time > erased_by:
            kind = "restored by import"
        elif any(regeneration.close_time > erased_by for regeneration in turn.regenerations):
            kind = "restored by regeneration"
        else:
            kind = f"erased in {section}"
        return self._build_violation(kind, marker, detail, read)

    def _build_violation(self, kind, marker, detail, read=None):
        if read:
            detail += f", in the read of {read.conversation} from {read.start_time:.3f} to {read.end_time:.3f}"
        return Violation(kind, f"{self._history.external_id}: {marker} {detail}")
