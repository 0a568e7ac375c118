"""Replaces a request's references to Responses API items with the stored items, because the provider stores none."""

from collections.abc import Collection, Container, Iterable, Sequence
from itertools import groupby, starmap

from turnkeep.adapters.items import (
    convert_to_items,
    get_answered_call_id,
    get_call_id,
    is_message,
    is_reasoning,
    remove_id,
)
from turnkeep_core.domain.messages import ITEMS_FIELD
from turnkeep_core.domain.prompt.window import ASSISTANT_PLACEHOLDER
from turnkeep_core.domain.response_items import Item, is_replayable, list_stored_items
from turnkeep_core.domain.turns import Turn

_ITEMS_KEY = ITEMS_FIELD.encode()


def get_referenced_id(item: Item) -> str | None:
    """Return the id of an `item_reference`, or of an item that a framework has resent without its payload."""
    if item.get("type") == "item_reference" or item.keys() <= {"type", "id"}:
        return item.get("id")
    has_no_payload = is_reasoning(item) and not (item.get("encrypted_content") or item.get("content"))
    return item.get("id") if has_no_payload else None


def find_stored_items(item_ids: Collection[str], newest_first: Iterable[Turn]) -> tuple[dict[str, Item], int]:
    """Return the items that have one of `item_ids`, by id, and the seq of the newest turn that has one, or 0.

    Turns are read only until all items are found.
    """
    stored_items: dict[str, Item] = {}
    last_seq = 0
    for turn in newest_first:
        for message in turn.messages:
            if _ITEMS_KEY in bytes(message.json):
                for item in list_stored_items(message.to_dict()):
                    if item.get("id") in item_ids:
                        stored_items.setdefault(item["id"], item)
                        last_seq = last_seq or turn.seq
        if len(stored_items) == len(item_ids):
            break
    return stored_items, last_seq


def replace_references(items: Iterable[Item], stored_items: dict[str, Item]) -> list[Item]:
    """References to other items are kept."""
    new_items, replaced_ids = [], set()
    for item in items:
        if (item_id := get_referenced_id(item)) not in stored_items:
            new_items.append(item)
        elif item_id not in replaced_ids and is_replayable(stored_items[item_id]):
            new_items.append(stored_items[item_id])
            replaced_ids.add(item_id)
    return new_items


def drop_references(items: Sequence[Item], stored_ids: Collection[str]) -> list[Item]:
    """Remove the references whose id is not in `stored_ids`, and the earlier tool outputs that lose their call.

    A reply that loses all its items leaves a placeholder. Otherwise its question, which may have been erased with it,
    would be adjacent to the new messages, and would be stored again.
    """

    def is_unresolved(item: Item) -> bool:
        return (item_id := get_referenced_id(item)) is not None and item_id not in stored_ids

    if not any(map(is_unresolved, items)):
        return list(items)
    call_ids = {None} | {get_call_id(item) for item in items if not is_unresolved(item)}
    reply_indexes = [index for index, item in enumerate(items) if is_unresolved(item) or _is_reply_item(item)]
    earlier_items, new_items = items[: reply_indexes[-1] + 1], items[reply_indexes[-1] + 1 :]
    earlier_items = [item for item in earlier_items if get_answered_call_id(item) in call_ids]

    kept_items: list[Item] = []
    for _, run in groupby(earlier_items, _is_reply_item):
        run_items = list(run)
        remaining_items = [item for item in run_items if not is_unresolved(item)]
        if len(remaining_items) < len(run_items):
            # An item's id makes the provider look for the reasoning item that preceded it.
            remaining_items = list(map(remove_id, remaining_items))
        if not remaining_items and kept_items and new_items:
            remaining_items = convert_to_items([ASSISTANT_PLACEHOLDER.to_dict()])
        kept_items += remaining_items
    return kept_items + list(new_items)


def simplify_stored_items(items: Iterable[Item], stored_ids: Collection[str]) -> list[Item]:
    """Keep only the messages, calls and outputs of the items with `stored_ids`, for a provider that rejects them."""
    if not stored_ids:
        return list(items)
    return [
        remove_id(item)
        for item in items
        if item.get("id") not in stored_ids or is_message(item) or get_call_id(item) or get_answered_call_id(item)
    ]


def remove_unusable_reasoning(
    items: Sequence[Item], client_reasoning_ids: Container[str | None], *, has_erased_turns: bool
) -> list[Item]:
    """Reduce a reply to its messages and calls if it has stored reasoning that must not be sent.

    The provider rejects reasoning without a payload, because it has not stored it. Reasoning may also restate a turn
    that was erased later, and no search finds that text, so after an erasure only the open exchange keeps its own.
    """
    question_index = max((index for index, item in enumerate(items) if item.get("role") == "user"), default=0)

    def is_unusable(index: int, item: Item) -> bool:
        is_stored_reasoning = is_reasoning(item) and item.get("id") not in client_reasoning_ids
        return is_stored_reasoning and bool(get_referenced_id(item) or (has_erased_turns and index < question_index))

    kept_items: list[Item] = []
    for _, run in groupby(enumerate(items), lambda entry: _is_reply_item(entry[1])):
        entries = list(run)
        run_items = [item for _, item in entries]
        if any(starmap(is_unusable, entries)):
            run_items = [remove_id(item) for item in run_items if is_message(item) or get_call_id(item)]
        kept_items += run_items
    return kept_items


def _is_reply_item(item: Item) -> bool:
    return item["role"] == "assistant" if is_message(item) else not get_answered_call_id(item)
