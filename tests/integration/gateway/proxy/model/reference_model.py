"""The write rules, stated as the changes that a client may observe between two listings of a user's turns.

Each message holds a unique marker: `q1` in a question, `t2` in a tool result and `r3` in a reply. Only the question
`REPEATED_TEXT` has none. A reply counts as quoting every marker in its prompt.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

from tests.integration.gateway.proxy.model.steps import CONVERSATIONS

REPEATED_TEXT = "continue"
OVERTAKEN, ERASED = "turn_overtaken", "erased_since_read"


def find_markers(messages):
    return [marker for message in messages for marker in re.findall(r"\b[qrt]\d+\b", str(message.get("content")))]


def get_inputs(messages):
    """Return the messages that a request adds: those after its last assistant message."""
    reply_indexes = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[max(reply_indexes, default=-1) + 1 :]


@dataclass
class Turn:
    seq: int
    id: str | None
    messages: list[dict]
    interrupted: bool
    previous_messages: list[dict]

    @property
    def inputs(self):
        return [message for message in self.messages if message["role"] != "assistant"]

    @property
    def call_marker(self):
        """The marker of the reply whose tool call this turn answers, or None if the turn is not a tool round."""
        return self.messages[0].get("tool_call_id")

    def __repr__(self):
        text = " ".join(str(message["content"]).split()[0] for message in self.messages)
        previous = f" previous={find_markers(self.previous_messages)}" if self.previous_messages else ""
        return f"<{self.seq} id={self.id} {text}{' interrupted' * self.interrupted}{previous}>"


def list_current_markers(turns):
    return [marker for turn in turns for marker in find_markers(turn.messages)]


def list_stored_markers(turns):
    return [marker for turn in turns for marker in find_markers(turn.messages + turn.previous_messages)]


@dataclass
class Snapshot:
    turns: dict[str, list[Turn]] = field(default_factory=lambda: {name: [] for name in CONVERSATIONS})
    newest_receipt_id: str | None = None


@dataclass(eq=False)
class Request:
    """A body and its headers. Each time that it is sent is an `Attempt`."""

    kind: str
    conversation: str
    messages: list[dict]
    turn_id: str | None
    key: str | None
    is_stream: bool
    parent: Request | None = None  # the request whose turn this one regenerates, edits or continues with a tool result
    target_seq: int | None = None  # the seq of `parent`'s turn
    is_regeneration: bool = False  # True only if the gateway cannot mistake the first attempt for a new turn
    call_marker: str | None = None  # the marker of the reply whose tool call this request answers
    erased_question: dict | None = None  # an input that was already erased when the request was built
    dependent_seqs: set[int] = field(default_factory=set)  # the turns that an attempt could quote, replace or store
    is_affected_by_erasure: bool = False
    is_rejected: bool = False

    @property
    def root(self):
        return self.parent.root if self.parent else self

    @property
    def inputs(self):
        return get_inputs(self.messages)


@dataclass(eq=False)
class Attempt:
    request: Request
    reply_marker: str
    has_retry_header: bool
    seen_turns: list[Turn] = field(default_factory=list)
    prompt_markers: set[str] = field(default_factory=set)
    is_regeneration: bool = False  # True only if the gateway cannot mistake this attempt for a new turn
    is_new_data: bool = False  # the rules let its inputs be stored even if an equal turn has been erased
    may_be_erased: bool = False  # an erased turn may have been stored by another attempt of its request
    is_committed: bool = False  # its complete reply was stored
    is_finished: bool = False

    @property
    def continues_interrupted_turn(self):
        return any(turn.interrupted and turn.inputs == self.request.inputs for turn in self.seen_turns)


@dataclass
class Response:
    """What the client received: a complete reply, an error, or neither if it disconnected."""

    reply_marker: str | None = None
    error_code: str | None = None


class RuleViolationError(AssertionError):
    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


class ReferenceModel:
    def __init__(self):
        self.snapshot = Snapshot()
        self.attempts = []  # in the order of their start
        self.erased_markers = set()
        self.erased_seqs = {name: [] for name in CONVERSATIONS}
        self.requests_by_turn = {}  # (conversation, seq) -> the request that created the turn
        self._replaced_markers = set()  # of the replies and tool rounds that a regeneration replaced
        self._erased_conversations = set()
        self.erased_inputs = {name: [] for name in CONVERSATIONS}

    def assert_rule(self, condition, rule, detail=""):
        if not condition:
            raise RuleViolationError(rule, detail)

    def start_attempt(self, attempt, prompt_messages):
        request = attempt.request
        attempt.seen_turns = self.snapshot.turns[request.conversation]
        # Text that the client sends although it is already erased is the client's own, not memory.
        attempt.prompt_markers = set(find_markers(prompt_messages))
        attempt.prompt_markers -= self.erased_markers.intersection(find_markers(request.messages))
        # Without a key, only a failed attempt leaves a record that its retry can find.
        equal_attempts = [other for other in self.attempts if _have_same_body(other.request, request)]
        is_repeated = any(other.is_committed or not other.is_finished for other in equal_attempts)
        attempt.is_new_data = is_repeated and not request.key
        # A retry may repeat an erased turn that had the same text. Without a key it may also recreate a conversation.
        is_retry = attempt.has_retry_header or (request.key and equal_attempts)
        attempt.may_be_erased = bool(is_retry) and (
            (request.conversation in self._erased_conversations and not request.key)
            or any(message in self.erased_inputs[request.conversation] for message in request.messages)
        )
        is_first_attempt = all(other.request is not request for other in self.attempts)
        attempt.is_regeneration = request.is_regeneration and (is_first_attempt or bool(request.turn_id))
        self.attempts.append(attempt)
        _, later_turns = _split_at_turn_id(attempt.seen_turns, request)
        unused_turns = [] if request.call_marker else later_turns
        request.dependent_seqs |= {turn.seq for turn in attempt.seen_turns if turn not in unused_turns}

        added_markers = attempt.prompt_markers - set(find_markers(request.messages))
        self._assert_no_markers(added_markers & self.erased_markers, "erased text is in a prompt")
        self._assert_no_markers(added_markers & self._replaced_markers, "a replaced reply is in a prompt")
        if prompt_messages and self.is_call_unanswered(request):
            call_markers = find_markers(prompt_messages[-2:-1])
            self.assert_rule(call_markers == [request.call_marker], "a tool result does not follow its call")

    def is_call_unanswered(self, request):
        """Return whether `request` has the result of a stored call that has none yet."""
        turns = self.snapshot.turns[request.conversation]
        return request.call_marker in set(list_current_markers(turns)) - {turn.call_marker for turn in turns}

    def check_unchanged(self, snapshot):
        self.assert_rule(snapshot == self.snapshot, "a step that writes nothing changed the listing")

    def apply_erasure(self, scope, conversations, seqs, snapshot):
        """Check a DELETE of the turns `seqs` and their later tool rounds, or of all turns if it is None."""
        for conversation, turns in self.snapshot.turns.items():
            erased_turns = []
            for turn in turns if conversation in conversations else ():
                if seqs is None or turn.seq in seqs or turn.call_marker in list_current_markers(erased_turns):
                    erased_turns.append(turn)
            expected_turns = [turn for turn in turns if turn not in erased_turns]
            self.assert_rule(snapshot.turns[conversation] == expected_turns, "a DELETE erased the wrong turns")
            self._record_erasure(conversation, erased_turns, expected_turns)
        if scope in ("user", "conversation"):
            self._erased_conversations.update(conversations)
        for request in {attempt.request for attempt in self.attempts if attempt.request.conversation in conversations}:
            request.is_affected_by_erasure |= scope not in ("turn", "erased_turn")
            if seqs is None:  # such an erasure also covers the inputs of requests that have not stored a turn
                self.erased_markers.update(find_markers(request.inputs))
        self.snapshot = snapshot

    def finish_attempt(self, attempt, response, snapshot):
        request, conversation = attempt.request, attempt.request.conversation
        old_turns, turns = self.snapshot.turns[conversation], snapshot.turns[conversation]
        attempt.is_committed = response.reply_marker == attempt.reply_marker
        self.assert_rule(
            snapshot.turns | {conversation: old_turns} == self.snapshot.turns, "another conversation was changed"
        )

        self._check_rejection(attempt, response, old_turns)
        erased_turns = self._check_removals(attempt, old_turns, turns)
        self._check_additions(attempt, old_turns, turns)
        self._record_erasure(conversation, erased_turns, turns)
        if attempt.reply_marker in list_stored_markers(turns):
            self._assert_no_markers(attempt.prompt_markers & self.erased_markers, "a stored reply quotes erased text")
        self._check_order(attempt, [turn for turn in old_turns if turn not in erased_turns], turns)
        self._check_tool_rounds(turns)
        self._check_response(attempt, response, turns)
        if response.error_code == OVERTAKEN or self._is_overtaken(attempt):
            self.assert_rule(turns == old_turns, "an overtaken attempt changed the listing")
        has_new_receipt = snapshot.newest_receipt_id != self.snapshot.newest_receipt_id
        self.assert_rule(has_new_receipt == bool(erased_turns), "receipts do not match erasures", erased_turns)

        for seq in {turn.seq for turn in turns} - {turn.seq for turn in old_turns}:
            self.requests_by_turn[conversation, seq] = request
        request.dependent_seqs |= {turn.seq for turn in turns if turn not in old_turns}
        request.is_rejected |= response.error_code in (OVERTAKEN, ERASED)
        attempt.is_finished = True
        self.snapshot = snapshot

    def _assert_no_markers(self, markers, rule):
        self.assert_rule(not markers, rule, sorted(markers))

    def _record_erasure(self, conversation, turns, remaining_turns):
        self.erased_markers.update(list_stored_markers(turns))
        self.erased_markers.difference_update(list_stored_markers(remaining_turns))
        self.erased_seqs[conversation] += [turn.seq for turn in turns]
        inputs = [message for turn in turns for message in turn.inputs]
        self.erased_inputs[conversation] += inputs
        seqs = {turn.seq for turn in turns}
        for attempt in self.attempts:
            if (request := attempt.request).conversation == conversation:
                request.is_affected_by_erasure |= bool(seqs & request.dependent_seqs)
                attempt.may_be_erased |= any(turn.id and turn.id == request.turn_id for turn in turns)
                attempt.may_be_erased |= any(message in inputs for message in request.inputs)

    def _list_later_attempts(self, attempt):
        return self.attempts[self.attempts.index(attempt) + 1 :]

    def _is_overtaken(self, attempt):
        """Return whether a later attempt, which the gateway can attribute to the same turn, has stored its reply."""
        request = attempt.request
        # Without a key, the gateway has one record for all requests with the same body, which each failure replaces.
        has_own_record = all(
            other.request is request and (other is attempt or other.is_committed or not other.is_finished)
            for other in self.attempts
            if _have_same_body(other.request, request)
        )
        return any(
            later.is_committed
            and (
                (later.request is request and (request.key or (has_own_record and later.has_retry_header)))
                or (request.turn_id and later.request.turn_id == request.turn_id and not later.request.call_marker)
                or (
                    attempt.is_regeneration and later.is_regeneration and later.request.target_seq == request.target_seq
                )
            )
            for later in self._list_later_attempts(attempt)
            if later.request.root is request.root
        )

    def _check_rejection(self, attempt, response, old_turns):
        """A 409 needs a cause: an erasure of something that the attempt depends on, or another write to its turn."""
        request = attempt.request
        if response.error_code not in (OVERTAKEN, ERASED):
            return
        is_key_used = request.key and any(other.request is request and other.is_committed for other in self.attempts)
        is_call_replaced = request.call_marker and request.call_marker not in list_current_markers(old_turns)
        self.assert_rule(
            is_key_used
            or is_call_replaced
            or self._depends_on_erasure(attempt)
            or (response.error_code == OVERTAKEN and self._has_competing_write(attempt, old_turns)),
            "a reply was rejected without cause",
            response.error_code,
        )

    def _depends_on_erasure(self, attempt):
        request = attempt.request
        return (
            attempt.may_be_erased
            or self.erased_markers & (attempt.prompt_markers | set(find_markers(request.messages)))
            or any(
                other.request.is_affected_by_erasure
                for other in self.attempts
                if other.request is request or (attempt.has_retry_header and _have_same_body(other.request, request))
            )
        )

    def _has_competing_write(self, attempt, turns):
        request, seen_seqs = attempt.request, {turn.seq for turn in attempt.seen_turns}
        has_later_attempt = any(
            later.request.root is request.root
            or (later.has_retry_header and _have_same_body(later.request, request))
            or (attempt.has_retry_header and _have_same_body(later.request.root, request))
            or (attempt.continues_interrupted_turn and later.request.inputs == request.inputs)
            for later in self._list_later_attempts(attempt)
            if later.is_finished
        )
        # An edit cannot erase a turn that it did not see.
        is_id_taken = request.turn_id and any(
            turn.id == request.turn_id and turn.seq not in seen_seqs for turn in turns
        )
        is_question_resent = any(request.inputs[-1] in turn.inputs[:-1] for turn in turns)
        return has_later_attempt or is_id_taken or is_question_resent

    def _check_removals(self, attempt, old_turns, turns):
        """Check the turns that are no longer listed, and return those that a reused turn id erased."""
        request = attempt.request
        stored_markers, seqs = set(list_stored_markers(turns)), {turn.seq for turn in turns}
        own_turns, _ = _split_at_turn_id(old_turns, request)
        _, seen_later_turns = _split_at_turn_id(attempt.seen_turns, request)
        is_edit = bool(own_turns) and not request.call_marker and own_turns[0].inputs != request.inputs
        erasable_seqs = {turn.seq for turn in seen_later_turns + (own_turns if is_edit else [])}
        erased_turns = [turn for turn in old_turns if turn.seq in erasable_seqs - seqs]
        is_retry = attempt.has_retry_header or sum(other.request is request for other in self.attempts) > 1
        if attempt.is_committed and not request.call_marker and not is_retry:
            self.assert_rule(not erasable_seqs & seqs, "a reused turn id left turns that it saw", erasable_seqs & seqs)

        removable_markers = set(list_stored_markers(erased_turns))
        removable_markers.update(
            marker
            for turn in old_turns
            if turn.interrupted
            for marker in find_markers(turn.messages[len(turn.inputs) :])
        )
        if attempt.is_committed:
            removable_markers.update(marker for marker in list_current_markers(own_turns) if marker[0] != "q")
        self._assert_no_markers(
            set(list_stored_markers(old_turns)) - stored_markers - removable_markers, "a message was lost"
        )

        kept_turns = [turn for turn in old_turns if turn not in erased_turns]
        replaced_markers = set(list_current_markers(kept_turns)) - set(list_current_markers(turns))
        self._replaced_markers |= replaced_markers
        has_history = request.messages != request.inputs
        is_same_question = any(turn.inputs == request.inputs for turn in kept_turns if turn not in turns)
        has_target = own_turns or has_history or request.key or attempt.continues_interrupted_turn
        if not (attempt.is_committed and is_same_question and has_target):
            complete_markers = set(list_current_markers(turn for turn in kept_turns if not turn.interrupted))
            self._assert_no_markers(
                replaced_markers & complete_markers, "only a complete regeneration replaces a reply"
            )
        return erased_turns

    def _check_additions(self, attempt, old_turns, turns):
        request = attempt.request
        added_markers = set(Counter(list_stored_markers(turns)) - Counter(list_stored_markers(old_turns)))
        own_markers = {*find_markers(request.inputs), attempt.reply_marker}
        self._assert_no_markers(added_markers - own_markers, "a message of another request was stored")
        if request.erased_question:
            restored_markers = added_markers.intersection(find_markers([request.erased_question]))
            self._assert_no_markers(restored_markers, "a resent question was stored after its erasure")
        if not attempt.is_new_data:
            last_input_markers = added_markers.intersection(find_markers(request.inputs[-1:]))
            restored_markers = (last_input_markers | (added_markers & attempt.prompt_markers)) & self.erased_markers
            self._assert_no_markers(restored_markers, "erased text was stored again")

        for marker in added_markers.intersection(find_markers(request.inputs[-1:])):
            copies = [turn for turn in old_turns if marker in find_markers(turn.inputs[-1:])]
            is_retry = any(self.requests_by_turn[request.conversation, turn.seq] is request for turn in copies)
            is_unique = (
                (request.turn_id and not request.call_marker)
                or attempt.is_regeneration
                or (is_retry and (request.key or (attempt.has_retry_header and copies[-1].interrupted)))
            )
            self.assert_rule(not (copies and is_unique), "a turn was duplicated", marker)
        if request.key:
            commit_count = sum(other.is_committed for other in self.attempts if other.request is request)
            self.assert_rule(commit_count <= 1, "two replies were acknowledged for one Idempotency-Key")

    def _check_order(self, attempt, old_turns, turns):
        """Replies keep their order, and so do questions, except the unanswered ones that a request resends."""
        old_markers, markers = list_current_markers(old_turns), list_current_markers(turns)
        kept_markers = {marker for marker in old_markers if old_markers.count(marker) == markers.count(marker)}
        unanswered_turns = [turn for turn in old_turns if turn.interrupted]
        kept_markers -= set(find_markers(attempt.request.inputs)) & set(list_current_markers(unanswered_turns))
        self.assert_rule(
            [marker for marker in markers if marker in kept_markers]
            == [marker for marker in old_markers if marker in kept_markers],
            "turns were reordered",
        )

    def _check_tool_rounds(self, turns):
        replaced_call_markers = {turn.call_marker for turn in turns} & self._replaced_markers
        self._assert_no_markers(replaced_call_markers, "a replaced reply has a tool round")

    def _check_response(self, attempt, response, turns):
        request = attempt.request
        turn = next((turn for turn in turns if attempt.reply_marker in find_markers(turn.messages)), None)
        if attempt.is_committed:
            self.assert_rule(turn and not turn.interrupted, "an acknowledged reply is not stored", attempt.reply_marker)
            self.assert_rule(turn and turn.inputs[-1] == request.inputs[-1], "a reply is stored under another question")
        elif response.reply_marker:
            turn = next((turn for turn in turns if response.reply_marker in find_markers(turn.messages)), None)
            self.assert_rule(
                request.key and turn and turn.inputs[-1] == request.inputs[-1] and not turn.interrupted,
                "a repeated Idempotency-Key did not return the stored reply",
                response.reply_marker,
            )
        elif response.error_code in (OVERTAKEN, ERASED):
            self.assert_rule(attempt.reply_marker not in list_stored_markers(turns), "a rejected reply is stored")
        elif turn:
            self.assert_rule(turn.interrupted, "a fragment is not marked as interrupted", turn)


def _split_at_turn_id(turns, request):
    """Return the turn that has the request's turn id with its tool rounds, and the other turns that follow it."""
    first_turn = next((turn for turn in turns if request.turn_id and turn.id == request.turn_id), None)
    if first_turn is None:
        return [], []
    own_turns, later_turns = [first_turn], []
    for turn in turns[turns.index(first_turn) + 1 :]:
        is_own_round = not later_turns and turn.call_marker in list_current_markers(own_turns)
        (own_turns if is_own_round else later_turns).append(turn)
    return own_turns, later_turns


def _have_same_body(request, other_request):
    return request.conversation == other_request.conversation and request.messages == other_request.messages
