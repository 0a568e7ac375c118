"""Truncates a turn that exceeds the token budget."""

from turnkeep_core.common import tokenizer
from turnkeep_core.domain.messages import ChatMessage, StoredMessage, encode_messages, extract_text, remove_items
from turnkeep_core.domain.prompt.window import group_messages, sum_tokens

ELLIPSIS = "…"
# Far above the average token length. Text is sliced with this bound first, so a huge text is never fully tokenized.
MAX_CHARACTERS_PER_TOKEN = 16


def truncate_turn(turn_messages: list[StoredMessage], budget: int) -> list[StoredMessage]:
    """Fit the normalized `turn_messages`, which have no attachments, into `budget` tokens.

    The longest texts are truncated first. Tool arguments cannot be truncated, so a tool round that still does not fit
    is omitted.
    """
    if sum_tokens(turn_messages) <= budget:
        return turn_messages
    groups = [[_remove_reasoning(message.to_dict()) for message in group] for group in group_messages(turn_messages)]
    min_tokens = [
        sum_tokens(encode_messages([_replace_content(message, ELLIPSIS) for message in group])) for group in groups
    ]
    remaining_tokens = budget - sum(min_tokens)
    omitted_indexes = set()
    for index in sorted(range(len(groups)), key=lambda index: -min_tokens[index]):
        if remaining_tokens >= 0:
            break
        omitted_indexes.add(index)
        remaining_tokens += min_tokens[index]
    messages = [message for index, group in enumerate(groups) if index not in omitted_indexes for message in group]
    texts = [extract_text(message)[: MAX_CHARACTERS_PER_TOKEN * (remaining_tokens + 1)] for message in messages]

    # Token counts are not additive across a truncation point, so the result is counted and the cap lowered if needed.
    token_cap = _compute_token_cap([tokenizer.count_tokens(text) for text in texts], remaining_tokens)
    while True:
        truncated_messages = encode_messages(
            [_truncate_message(message, text, token_cap) for message, text in zip(messages, texts, strict=True)]
        )
        if sum_tokens(truncated_messages) <= budget:
            return truncated_messages
        token_cap -= 1


def _compute_token_cap(token_counts: list[int], budget: int) -> int:
    """Return the largest per-text limit at which all texts fit in `budget` (max-min fair allocation)."""
    for index, token_count in enumerate(sorted(token_counts)):
        if token_count > (token_cap := budget // (len(token_counts) - index)):
            return token_cap
        budget -= token_count
    return max(token_counts, default=0)


def _truncate_message(message: ChatMessage, text: str, token_cap: int) -> ChatMessage:
    prefix = tokenizer.truncate_to_tokens(text, token_cap)
    is_complete = prefix == extract_text(message) and token_cap >= 0
    return message if is_complete else _replace_content(message, prefix + ELLIPSIS)


def _replace_content(message: ChatMessage, text: str) -> ChatMessage:
    return remove_items(message) | {"content": text} if message.get("content") else message


def _remove_reasoning(message: ChatMessage) -> ChatMessage:
    """A message with tool calls is returned unchanged, because providers require its reasoning to be resent."""
    if message.get("tool_calls"):
        return message
    return {name: value for name, value in message.items() if name != "reasoning_content"}
