"""Importing two exports of one conversation, in either order, gives the memories of the later one."""

import pytest

from tests.integration.memories.conftest import MemoryScript
from tests.integration.memories.helpers import ALLERGY, DOG, MEMORIES_PATH, get_memory_path, state_memories
from tests.support.api import USER_PATH
from tests.support.provider import build_memories_reply

WALK_QUOTE, EDITED_TEXT = "I walk him every morning", "Has a cat."


@pytest.fixture
def import_both_exports(api, other_api, write_lines, import_file):
    """Export `other_api` before and after `change`, and import both files into `api`."""

    async def export_user(name):
        return write_lines(*(await other_api.get(f"{USER_PATH}/export")).text.splitlines(), name=name)

    async def run_imports(change, *, is_reversed):
        paths = [await export_user("earlier.jsonl")]
        await change
        paths.append(await export_user("later.jsonl"))
        return [await import_file(path) for path in (paths[::-1] if is_reversed else paths)]

    return run_imports


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("change", "expected_texts"), [("delete", [ALLERGY]), ("delete all", []), ("edit", [EDITED_TEXT, ALLERGY])]
)
async def test_text_with_a_tombstone_in_either_export_is_not_stored(
    api, other_api, provider, import_both_exports, change, expected_texts, is_reversed
):
    MemoryScript(provider)
    await state_memories(other_api, f"{ALLERGY} {DOG}")
    path = MEMORIES_PATH if change == "delete all" else await get_memory_path(other_api, DOG)
    request = other_api.patch(path, json={"text": EDITED_TEXT}) if change == "edit" else other_api.delete(path)
    await import_both_exports(request, is_reversed=is_reversed)
    assert await api.list_memory_texts(history=True) == sorted(expected_texts)


@pytest.mark.parametrize("is_reversed", [False, True])
async def test_other_memory_stays_without_the_text_that_it_copied(
    api, other_api, provider, import_both_exports, is_reversed
):
    reply = build_memories_reply((DOG, DOG), ("Walks Biscuit every morning", WALK_QUOTE))
    provider.extraction.responder = lambda call: reply
    await state_memories(other_api, DOG, WALK_QUOTE)
    request = other_api.delete(await get_memory_path(other_api, DOG))
    _, second_report = await import_both_exports(request, is_reversed=is_reversed)
    assert second_report["erased_records" if is_reversed else "facts_deleted"] == 1
    assert await api.list_memory_texts(history=True) == [WALK_QUOTE]
