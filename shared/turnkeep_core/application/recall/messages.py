"""Loads the messages that may enter a prompt, with their secrets masked."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import msgspec

from turnkeep.models import Hit
from turnkeep_core.application.recall.request import RecallRequest
from turnkeep_core.application.request_limiter import run_in_thread
from turnkeep_core.application.search import SearchService, build_hit, parse_user_query
from turnkeep_core.application.search_offloading import MAX_INLINE_MASKED_CHARACTERS, offload_if
from turnkeep_core.derivation.secret_masking import mask_secrets_across_texts
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.domain.prompt.recall import MessageItem, RecallSelection
from turnkeep_core.repositories.search_index import FoundTurn, SearchScope
from turnkeep_core.search.excerpts import extract_excerpt
from turnkeep_core.search.index_format import MAX_INDEXED_CHARACTERS, extract_searchable_messages
from turnkeep_core.search.query import Query
from turnkeep_core.search.scan import MessageMatch
from turnkeep_core.search.segments import EntryKey

_MAX_TOKENS_PER_MESSAGE = 250
_MAX_NAME_LENGTH = 40
_MAX_LABEL_TURNS = 20


class _LoadedMessage(NamedTuple):
    key: EntryKey
    hit: Hit
    speaker_name: str


class _ExcerptBuilder:
    """Masks each conversation's messages together, because one can repeat a secret that only another one names.

    A conversation is masked when it is first needed, because the token budget usually ends before the messages do.
    """

    def __init__(self, messages: list[_LoadedMessage]) -> None:
        self._hits_by_conversation: defaultdict[str, list[Hit]] = defaultdict(list)
        self._masked_texts: dict[Hit, str] = {}
        self.character_count = sum([len(message.hit.content) for message in messages])
        for message in messages:
            self._hits_by_conversation[message.hit.conversation].append(message.hit)

    def build_excerpt(self, hit: Hit, query: Query) -> Hit:
        if hits := self._hits_by_conversation.pop(hit.conversation, None):
            self._masked_texts.update(zip(hits, mask_secrets_across_texts([hit.content for hit in hits]), strict=True))
        excerpt = extract_excerpt(self._masked_texts[hit], query, _MAX_TOKENS_PER_MESSAGE)
        return msgspec.structs.replace(hit, content=excerpt)


async def search_prompt_messages(
    search: SearchService, user: UserRef, query_text: str, limit: int, *, agent: str | None
) -> list[Hit]:
    """Like `SearchService.search_messages`, but for a prompt: excerpts, with no private turns and no secrets."""
    scope = SearchScope(user.id, b"", agent=agent)  # no conversation has this id, so all hide their private turns
    query = parse_user_query(user, query_text)
    scan = await search.find_matches(user, scope, query, limit)
    messages, excerpts = await _load_messages(search, user, scope, [], scan.top_matches, scan.secret_label_keys)
    return await run_in_thread(lambda: [excerpts.build_excerpt(message.hit, query) for message in messages])


async def add_message_items(
    selection: RecallSelection,
    search: SearchService,
    request: RecallRequest,
    last_turn_keys: Sequence[EntryKey],
    matches: Sequence[MessageMatch],
    secret_label_keys: Collection[EntryKey],
) -> None:
    """Add the messages of the turns `last_turn_keys`, then those of `matches`, without repeating a text."""
    messages, excerpts = await _load_messages(
        search, request.user, request.scope, last_turn_keys, matches, secret_label_keys
    )
    is_large = excerpts.character_count > MAX_INLINE_MASKED_CHARACTERS
    await offload_if(is_large, lambda: selection.add_items(_iter_items(request, messages, excerpts)))


async def _load_messages(
    search: SearchService,
    user: UserRef,
    scope: SearchScope,
    last_turn_keys: Sequence[EntryKey],
    matches: Sequence[MessageMatch],
    secret_label_keys: Collection[EntryKey],
) -> tuple[list[_LoadedMessage], _ExcerptBuilder]:
    selected_keys = list(dict.fromkeys([*last_turn_keys, *(match.key for match in matches)]))
    keys = selected_keys + _select_nearest_keys(set(secret_label_keys).difference(selected_keys), selected_keys)
    scores = {(match.key, match.message_index): match.score for match in matches}

    def read_turn(found: FoundTurn) -> list[_LoadedMessage]:
        """A message without a match is loaded because it may name a secret, up to a limit for each turn."""
        key, messages, character_count = keys[found.key_index], [], 0
        for message in extract_searchable_messages(found.turn):
            score = scores.get((key, message.message_index))
            if score is not None or character_count < MAX_INDEXED_CHARACTERS:
                character_count += len(message.text)
                messages.append(_LoadedMessage(key, build_hit(found, message, score or 0), message.name))
        return messages

    messages = await search.read_turns(user, scope, keys, read_turn)
    messages_by_id = {(message.key, message.hit.index): message for message in messages}
    selected_messages = [message for message in messages if message.key in last_turn_keys]
    selected_messages += [messages_by_id[message_id] for message_id in scores if message_id in messages_by_id]
    return selected_messages, _ExcerptBuilder(messages)


def _select_nearest_keys(keys: Collection[EntryKey], target_keys: Sequence[EntryKey]) -> list[EntryKey]:
    """Return the `keys` in the conversations of `target_keys` that are nearest to one of them."""
    distances = sorted(
        (abs(seq - target_seq), (conversation_id, seq))
        for conversation_id, seq in keys
        for target_id, target_seq in target_keys
        if conversation_id == target_id
    )
    return list(dict.fromkeys(key for _, key in distances))[:_MAX_LABEL_TURNS]


def _iter_items(
    request: RecallRequest, messages: list[_LoadedMessage], excerpts: _ExcerptBuilder
) -> Iterator[MessageItem]:
    """Items are built lazily, because the token budget usually ends before the list does."""
    seen_texts = set()
    for _, hit, speaker_name in messages:
        if hit.content in seen_texts or request.is_in_prompt(hit.content):
            continue
        seen_texts.add(hit.content)
        yield MessageItem(
            excerpts.build_excerpt(hit, request.query),
            speaker_name[:_MAX_NAME_LENGTH],
            request.is_outdated(hit.conversation, hit.seq, hit.seq),
        )
