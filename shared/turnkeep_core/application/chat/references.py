"""Resolves a Responses API request's references to earlier responses and items, within its own conversation."""

from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import msgspec

from turnkeep_core.application.container import Services
from turnkeep_core.application.memory_reader import MemorySnapshot
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.prompt.budget import PromptContext
from turnkeep_core.domain.prompt.history_matching import RequestMessages
from turnkeep_core.domain.prompt.item_references import (
    drop_references,
    find_stored_items,
    get_referenced_id,
    replace_references,
)
from turnkeep_core.domain.prompt.resent_inputs import remove_resent_inputs
from turnkeep_core.domain.read_set import ReadSet
from turnkeep_core.domain.response_items import Item, convert_input_to_messages
from turnkeep_core.repositories.responses import find_response_seq

# A request that resends its history has at least one item for each turn, so its references are always within reach.
_MIN_SEARCHED_TURNS = 250


class ResolvedInput(NamedTuple):
    request: RequestMessages
    stored_item_ids: Collection[str]  # of the items in `request` that were read from the conversation


async def resolve_references(
    services: Services,
    conversation: ConversationRef,
    items: list[Item],
    previous_response_id: str | None,
    *,
    names_conversation: bool,
    keeps_unknown_ids: bool,
) -> ResolvedInput:
    """An erased item is indistinguishable from an unknown one, or from one of another conversation."""
    stored_items: dict[str, Item] = {}
    read_set = previous_seq = None
    if item_ids := set(filter(None, map(get_referenced_id, items))):

        def read_items(snapshot: MemorySnapshot) -> tuple[dict[str, Item], ReadSet]:
            turns = islice(snapshot.recent_turns.iter_turns(), max(len(items), _MIN_SEARCHED_TURNS))
            found_items, last_seq = find_stored_items(item_ids, turns)
            snapshot_read_set = snapshot.build_read_set(conversation, PromptContext(budget=0))
            return found_items, msgspec.structs.replace(snapshot_read_set, last_seq=last_seq)

        stored_items, read_set = await services.memory.read_snapshot(conversation, read_items)
        items = replace_references(items, stored_items)
        items = items if keeps_unknown_ids else drop_references(items, stored_items)
    if previous_response_id:
        previous_seq = await find_response_seq(services.database, conversation, previous_response_id)
    request = replace(
        RequestMessages.from_messages(convert_input_to_messages(items)),
        is_item_format=True,
        previous_seq=previous_seq,
        read_set=read_set,
    )
    if names_conversation and not request.earlier and len(request.new) > 1:
        request = await services.memory.read_snapshot(
            conversation, lambda snapshot: remove_resent_inputs(request, snapshot.recent_turns)
        )
    return ResolvedInput(request, stored_items.keys())
