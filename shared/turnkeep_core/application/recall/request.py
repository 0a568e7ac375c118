"""What one prompt's recall may search, and what the prompt already contains."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from turnkeep_core.application.memory_reader import MemorySnapshot
from turnkeep_core.application.search import parse_user_query
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.domain.messages import ChatMessage, extract_indexable_text
from turnkeep_core.domain.prompt.budget import PromptContext
from turnkeep_core.repositories.search_index import SearchScope
from turnkeep_core.search.query import Query


@dataclass(frozen=True, kw_only=True)
class RecallRequest:
    conversation: ConversationRef
    snapshot: MemorySnapshot
    context: PromptContext
    query_text: str
    is_current_only: bool
    resent_messages: Sequence[ChatMessage]
    before_seq: int | None  # the conversation's turns from this seq on are being replaced

    @property
    def user(self) -> UserRef:
        return self.conversation.user

    @property
    def scope(self) -> SearchScope:
        return SearchScope(
            self.user.id, self.conversation.id, self.is_current_only, self.context.window_start_seq, self.snapshot.agent
        )

    @cached_property
    def query(self) -> Query:
        return parse_user_query(self.user, self.query_text)

    @property
    def has_other_conversations(self) -> bool:
        return self.snapshot.versions.has_other_conversations and not self.is_current_only

    @property
    def has_other_messages(self) -> bool:
        """Whether a message in scope may be missing from the prompt."""
        older_turn_count = self.snapshot.recent_turns.count_turns_between(0, self.context.window_start_seq)
        if not self.context.window:  # the request may have resent the whole conversation
            older_turn_count -= sum(message["role"] == "user" for message in self.resent_messages)
        return self.has_other_conversations or older_turn_count > 0

    @property
    def has_other_memories(self) -> bool:
        """Whether a current memory is missing from the system block."""
        user_memory = self.snapshot.user_memory
        return user_memory.has_more_memories or len(user_memory.memories) > len(self.context.memories)

    def is_in_prompt(self, text: str) -> bool:
        return text in self._input_texts or encode_json(text) in self._window_json

    def is_outdated(self, conversation: str, first_seq: int, last_seq: int) -> bool:
        """Whether a turn with `first_seq <= seq <= last_seq` is the source of a superseded memory."""
        return any(
            conversation == source_conversation and first_seq <= seq <= last_seq
            for source_conversation, seq in self.snapshot.user_memory.outdated_turns
        )

    @cached_property
    def _input_texts(self) -> set[str]:
        return {self.query_text.strip(), *map(extract_indexable_text, self.resent_messages)}

    @cached_property
    def _window_json(self) -> bytes:
        return b"".join(message.json for message in self.context.window)
