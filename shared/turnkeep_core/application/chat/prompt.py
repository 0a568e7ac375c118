"""Builds the model's prompt from the request's messages and the stored memory that they do not already contain."""

from collections.abc import Iterable
from dataclasses import dataclass

from turnkeep.limits import MAX_SEQ
from turnkeep_core.application.chat.errors import StalePreviousResponseError
from turnkeep_core.application.chat.options import ChatOptions
from turnkeep_core.application.container import Services
from turnkeep_core.application.memory_reader import MemorySnapshot
from turnkeep_core.application.recall import add_recall
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import ChatMessage, remove_items
from turnkeep_core.domain.prompt.budget import (
    PromptContext,
    build_system_message,
    select_context,
)
from turnkeep_core.domain.prompt.history_matching import (
    RequestMessages,
    find_regenerated_seq,
    is_finished_response,
    match_history,
    restore_provider_fields,
)
from turnkeep_core.domain.prompt.normalization import (
    NormalizationOptions,
    is_plain_text,
    join_contents,
    normalize_messages,
)
from turnkeep_core.domain.prompt.plain_text import build_plain_text_prompt
from turnkeep_core.domain.prompt.provider_fields import has_provider_fields
from turnkeep_core.domain.prompt.recall import insert_recall_block
from turnkeep_core.domain.prompt.recent_turns import ConversationHeader
from turnkeep_core.domain.prompt.window import sum_tokens
from turnkeep_core.domain.prompt.window_selection import MAX_OVERLAP_EXTENSION
from turnkeep_core.domain.tenant_settings import TenantSettings
from turnkeep_core.domain.tool_rounds import has_unanswered_call, iter_joined_turns
from turnkeep_core.domain.turns import Turn

# The maximum number of turns to scan for the user message that started a tool loop.
_MAX_TOOL_LOOP_TURNS = 100


@dataclass(slots=True)
class Prompt:
    instructions: list[ChatMessage]
    examples: list[ChatMessage]  # few-shot examples, or resent history that is older than the window
    context: PromptContext
    trailing_messages: list[ChatMessage]  # the resent history, then the new messages
    # `examples + trailing_messages`, with the provider fields that a framework dropped. None if it dropped none.
    restored_messages: list[ChatMessage] | None
    snapshot: MemorySnapshot
    target_seq: int | None  # the stored turn that the request regenerates, edits or continues
    has_referenced_items: bool

    @property
    def has_stored_history(self) -> bool:
        return (
            bool(self.context.tokens or self.context.window)
            or self.restored_messages is not None
            or self.has_referenced_items
        )

    def build_messages(self) -> list[object]:
        leading_messages, trailing_messages = self.build_messages_around_window()
        return [*leading_messages, *[message.json for message in self.context.window], *trailing_messages]

    def build_messages_around_window(self) -> tuple[list[ChatMessage], list[ChatMessage]]:
        messages, example_count = self.restored_messages or self.examples + self.trailing_messages, len(self.examples)
        return (
            build_system_message(_merge_instructions(self.instructions), self.context) + messages[:example_count],
            insert_recall_block(messages[example_count:], self.context),
        )

    def build_plain_text_messages(self, max_memory_tokens: int | None = None) -> list[ChatMessage]:
        return build_plain_text_prompt(
            _merge_instructions(self.instructions),
            self.examples,
            self.context,
            self.trailing_messages,
            max_memory_tokens=max_memory_tokens,
        )


async def build_prompt(
    services: Services,
    conversation: ConversationRef,
    request: RequestMessages,
    options: ChatOptions,
    *,
    before_seq: int | None,
) -> Prompt:
    """If `before_seq` is set, the request repeats that turn, and memory is read without it and later turns."""
    tenant_settings = conversation.user.tenant.settings

    def assemble_from_snapshot(snapshot: MemorySnapshot) -> Prompt:
        return assemble_prompt(snapshot, request, options, tenant_settings, before_seq=before_seq)

    prompt = await services.memory.read_snapshot(
        conversation, assemble_from_snapshot, agent=options.agent, scope=options.scope, before_seq=before_seq
    )
    if prompt.target_seq != before_seq:
        # The summary and the profile may be derived from the turns being replaced, so read again without those turns.
        # The first read's versions are kept, so that an erasure between the two reads counts as concurrent.
        first_versions, before_seq = prompt.snapshot.versions, prompt.target_seq
        prompt = await services.memory.read_snapshot(
            conversation, assemble_from_snapshot, agent=options.agent, scope=options.scope, before_seq=before_seq
        )
        prompt.snapshot = prompt.snapshot._replace(versions=first_versions)

    if tenant_settings.is_recall_on(options.recall):
        await add_recall(
            prompt.context,
            services.search,
            conversation,
            prompt.snapshot,
            prompt.trailing_messages,
            options.scope,
            resent_messages=request.earlier,
            before_seq=before_seq,
        )
    return prompt


def assemble_prompt(
    snapshot: MemorySnapshot,
    request: RequestMessages,
    options: ChatOptions,
    tenant_settings: TenantSettings,
    *,
    before_seq: int | None = None,
) -> Prompt:
    """The pure part of `build_prompt`: everything except recall."""
    needs_reasoning = options.has_tools or request.continues_tool_loop
    if request.is_item_format:  # its reasoning is in the items
        normalization = NormalizationOptions("none", keeps_items=True)
    else:
        normalization = NormalizationOptions(
            "all" if options.has_tools else "tool_rounds" if needs_reasoning else "none"
        )
    history_mode = request.resolve_history_mode(options.history_mode)
    recent_turns, call_id = snapshot.recent_turns, request.answered_call_id

    def select_turns(newest_first: Iterable[Turn]) -> list[Turn]:
        resent_count = len(request.earlier)
        return _select_candidate_turns(newest_first, recent_turns.header, resent_count, tenant_settings, normalization)

    turns = select_turns(recent_turns.iter_turns())
    target_seq = before_seq or find_regenerated_seq(request, turns, history_mode)
    # The responses between a call and its result are not a branch, but those of a sub-agent that the tool ran.
    if (
        before_seq is None
        and _skips_finished_response(request, turns, target_seq)
        and not (call_id and (target_seq or has_unanswered_call(recent_turns.iter_turns(), call_id)))
    ):
        raise StalePreviousResponseError
    if _has_split_loop(turns, call_id):
        turns = select_turns(iter_joined_turns(recent_turns.iter_turns(), call_id))

    history_match = match_history(request, turns, history_mode)
    examples, trailing_messages = history_match.examples, history_match.resent_messages + request.new
    if not request.is_item_format:
        examples, trailing_messages = list(map(remove_items, examples)), list(map(remove_items, trailing_messages))
    restored_messages = None
    if history_match.resent_messages and needs_reasoning and (request.is_item_format or _has_provider_fields(turns)):
        joined_turns = iter_joined_turns(recent_turns.iter_turns(), call_id)
        restored_messages = _restore_messages(examples + trailing_messages, joined_turns, normalization)
    context = select_context(
        recent_turns,
        snapshot.user_memory,
        budget=tenant_settings.context_tokens,
        overlap=tenant_settings.window_overlap,
        recall_tokens=tenant_settings.get_recall_tokens(options.recall),
        input_messages=trailing_messages,
        turns=reversed(history_match.missing_turns),
        options=normalization,
    )
    return Prompt(
        instructions=request.instructions,
        examples=examples,
        context=context,
        trailing_messages=trailing_messages,
        restored_messages=restored_messages,
        snapshot=snapshot,
        target_seq=target_seq,
        has_referenced_items=request.read_set is not None,
    )


def _skips_finished_response(request: RequestMessages, turns: list[Turn], target_seq: int | None) -> bool:
    return request.previous_seq is not None and any(
        is_finished_response(turn) for turn in turns if request.previous_seq < turn.seq < (target_seq or MAX_SEQ)
    )


def _has_split_loop(turns: list[Turn], call_id: str | None) -> bool:
    """Whether a result in `turns`, or the request's result for `call_id`, does not directly follow its call."""
    answered_ids = [turn.messages[0].tool_call_id for turn in turns[1:]] + [call_id]
    return any(
        answered_id and answered_id not in turn.messages[-1].tool_call_ids
        for turn, answered_id in zip(turns, answered_ids, strict=False)
    )


def _select_candidate_turns(
    newest_first: Iterable[Turn],
    header: ConversationHeader,
    resent_message_count: int,
    tenant_settings: TenantSettings,
    options: NormalizationOptions,
) -> list[Turn]:
    """Return, oldest first, the turns of the last `resent_message_count` messages and those that can fit the window.

    The result includes the newest exchange, which a regeneration replaces. It also includes one extra, older
    turn, which may contain the tool call for a result in the next turn.
    """
    summarized_seq = header.summary.through if header.summary else 0
    remaining_tokens, remaining_overlap = tenant_settings.context_tokens, tenant_settings.window_overlap
    turns: list[Turn] = []
    has_exchange = is_window_full = False
    for turn in newest_first:
        turns.append(turn)
        if is_window_full:
            break
        # Attachments are not counted, because the window omits them before it omits a turn.
        messages = turn.messages if is_plain_text(turn.messages) else normalize_messages(turn.messages, options, 0)
        resent_message_count -= len(turn.messages)
        if resent_message_count < 0:
            remaining_tokens -= sum_tokens(messages)
        is_overlap_full = False
        if turn.seq <= summarized_seq:
            remaining_overlap -= len(messages)
            is_overlap_full = remaining_overlap <= (0 if turn.starts_exchange else -MAX_OVERLAP_EXTENSION)
        has_exchange = has_exchange or turn.starts_exchange or len(turns) >= _MAX_TOOL_LOOP_TURNS
        is_window_full = has_exchange and (remaining_tokens < 0 or is_overlap_full)
    return turns[::-1]


def _has_provider_fields(turns: list[Turn]) -> bool:
    return any(has_provider_fields(message) for turn in turns for message in turn.messages)


def _restore_messages(
    messages: list[ChatMessage], newest_first: Iterable[Turn], options: NormalizationOptions
) -> list[ChatMessage] | None:
    """Return `messages` with their stored provider fields restored, or None if no field is missing."""
    remaining_exchanges = sum(message["role"] == "user" for message in messages)
    turns = []
    for turn in newest_first:
        turns.append(turn)
        if turn.starts_exchange and (remaining_exchanges := remaining_exchanges - 1) <= 0:
            break
    # The last message is not an earlier reply, even if it is an assistant message.
    restored_messages = restore_provider_fields(messages[:-1], turns[::-1], options) + messages[-1:]
    return None if restored_messages == messages else restored_messages


def _merge_instructions(instructions: list[ChatMessage]) -> ChatMessage | None:
    """Merge `instructions` into one message, because many chat templates accept only one system message."""
    if len(instructions) < 2:
        return instructions[0] if instructions else None
    contents = [message["content"] for message in instructions]
    return remove_items(instructions[0]) | {"content": join_contents(contents)}
