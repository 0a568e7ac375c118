"""Builds the fallback prompt for a provider that has rejected the normal one.

The prompt has the caller's own messages, with the same roles and fields, and memory only as text inside them. A
provider that accepts the caller's request alone therefore has no structural reason to reject it.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from turnkeep_core.common import tokenizer
from turnkeep_core.domain.messages import INSTRUCTION_ROLES, ChatMessage, extract_text, remove_items
from turnkeep_core.domain.prompt.blocks import render_transcript_block
from turnkeep_core.domain.prompt.budget import PromptContext, build_system_message, extend_content
from turnkeep_core.domain.prompt.memory_block import MemoryBlockCandidates
from turnkeep_core.domain.prompt.normalization import describe_call, join_contents, remove_attachments
from turnkeep_core.domain.prompt.recall import insert_recall_block
from turnkeep_core.domain.prompt.truncation import ELLIPSIS
from turnkeep_core.domain.prompt.window import ASSISTANT_PLACEHOLDER, USER_PLACEHOLDER


def build_plain_text_prompt(
    system_message: ChatMessage | None,
    examples: Sequence[ChatMessage],
    context: PromptContext,
    input_messages: Sequence[ChatMessage],
    *,
    max_memory_tokens: int | None = None,
) -> list[ChatMessage]:
    """With `max_memory_tokens`, recall is omitted, and the memory block and the newest messages are fitted to it."""
    window = [message for message in context.window if message not in (USER_PLACEHOLDER, ASSISTANT_PLACEHOLDER)]
    entries = [_describe_message(message.to_dict()) for message in remove_attachments(window)]
    if max_memory_tokens is not None:
        candidates = MemoryBlockCandidates(context.facts, context.memories, context.summary)
        block = candidates.select_block(max_memory_tokens // 2)
        context = replace(context, memory_block=block.text, recall_block="")
        entries = _select_newest_entries(entries, max_memory_tokens - block.token_count)

    messages = insert_recall_block(input_messages, context)
    if window:
        messages = _convert_leading_results(messages)
    memory_text = render_transcript_block(entries)
    if system_message:
        return [*build_system_message(system_message, context), *examples, *_prepend_text(memory_text, messages)]
    if context.memory_block:  # some chat templates reject a system message
        memory_text = f"{context.memory_block}\n\n{memory_text}"
    return [*examples, *_prepend_text(memory_text, messages)]


def _describe_message(message: ChatMessage) -> str:
    calls = [describe_call(call[call["type"]]) for call in message.get("tool_calls", ())]
    author = f"{message['role']} ({message['name']})" if "name" in message else message["role"]
    return f"{author}: " + "\n".join(filter(None, [extract_text(message), *calls]))


def _select_newest_entries(entries: list[str], max_tokens: int) -> list[str]:
    remaining_tokens = max_tokens - tokenizer.count_tokens(render_transcript_block([ELLIPSIS]))
    selected_entries = []
    for entry in reversed(entries):
        if (prefix := tokenizer.truncate_to_tokens(entry, remaining_tokens)) != entry:
            selected_entries += [prefix + ELLIPSIS] if prefix else []
            break
        selected_entries.append(entry)
        remaining_tokens -= tokenizer.count_tokens(entry) + 1
    return selected_entries[::-1]


def _convert_leading_results(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Convert the tool results whose call is now in the transcript to one user message, without changing their text."""
    results = list(takewhile(lambda message: message["role"] == "tool", messages))
    if not results:
        return messages
    contents = [content for result in results for content in ("[Tool result]", result["content"])]
    match messages[len(results) :]:
        case [{"role": "user"} as user_message, *later_messages]:
            content = join_contents([*contents, user_message["content"]])
            return [remove_items(user_message) | {"content": content}, *later_messages]
        case later_messages:
            return [{"role": "user", "content": join_contents(contents)}, *later_messages]


def _prepend_text(text: str, messages: list[ChatMessage]) -> list[ChatMessage]:
    """Prepend `text` to the user message that opens `messages`, or add such a message if there is none."""
    if not text:
        return messages
    index = len(list(takewhile(lambda message: message["role"] in INSTRUCTION_ROLES, messages)))
    if index < len(messages) and messages[index]["role"] == "user":
        return [*messages[:index], extend_content(messages[index], prefix=text), *messages[index + 1 :]]
    return [*messages[:index], {"role": "user", "content": text.rstrip()}, *messages[index:]]
