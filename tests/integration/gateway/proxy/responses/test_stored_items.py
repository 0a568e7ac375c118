"""How far a reference is searched for, and where stored reasoning can go."""

import json

from tests.integration.gateway.proxy.responses.responses_client import (
    build_references,
    create_response,
    get_last_texts,
)
from tests.support.api import USER_PATH, build_path
from tests.support.commands import run_in_process
from tests.support.import_records import build_turn_record
from tests.support.provider import Reply, build_memories_reply

# Skipping seqs gives the same distance as appending that many turns.
SKIP_SEQS_SQL = "UPDATE turnkeep.conversations SET last_seq = last_seq + 1000 WHERE tenant_id = $1"


async def test_search_for_references_is_bounded_by_the_number_of_items(api, stack, chat, provider, tmp_path):
    await api.update_settings(context_tokens=1, summary_every=100)
    provider.chat.enqueue("oldest")
    first = await create_response(chat, "q1")
    path = tmp_path / "history.jsonl"
    path.write_text(f"{json.dumps(build_turn_record('ok'))}\n" * 250)
    await run_in_process(stack, "import", str(path), "--skip-models", api=api)
    for unknown_count, is_resolved in [(1, False), (260, True)]:
        unknown_references = [{"type": "item_reference", "id": f"msg_{index}"} for index in range(unknown_count)]
        await create_response(chat, *unknown_references, *build_references(first), "q2", headers={"X-Recall": "off"})
        assert ("oldest" in get_last_texts(provider)) is is_resolved


async def test_previous_response_id_is_unknown_after_a_thousand_turns(api, stack, chat):
    first = await create_response(chat, "q1")
    await stack.database.execute(SKIP_SEQS_SQL, api.tenant.id)
    await create_response(chat, "q2")
    await create_response(chat, "q3", previous_response_id=first.id)
    assert len(await api.list_turns()) == 3


async def test_reasoning_neither_restores_a_deleted_memory_nor_leaves_its_conversation(api, chat, provider):
    statement = "My boat is called Quince"
    provider.extraction.responder = lambda call: build_memories_reply((statement, statement))
    await api.append_exchange(statement, path=build_path("ann", "source"))
    await api.flush_user()
    provider.chat.enqueue(Reply("Fair winds.", fields={"reasoning_content": statement}))
    await create_response(chat, "Any advice for my boat?")
    (memory,) = await api.list_memories()
    await api.erase_and_wait(f"{USER_PATH}/memories/{memory['id']}")
    await api.flush_user()

    await create_response(chat, "What is my boat called?", headers={"X-Conversation-Id": "other", "X-Recall": "on"})
    assert "Quince" not in str(provider.chat.calls[-1].body)
    assert await api.list_memories() == []
