"""Search and recall over HTTP, with vectors from a scripted embeddings endpoint."""

import asyncio

import pytest

from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path, build_user_message
from tests.support.provider import ErrorResponse
from tests.support.search import (
    count_index_entries,
    embed_by_topic,
    recall_contents,
    search_contents,
    search_memory_texts,
)
from tests.support.timeouts import REAL_TIMEOUTS
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
async def stack(open_running_stack):
    async with open_running_stack(embeddings="first") as stack:
        yield stack


@pytest.fixture(autouse=True)
def topic_embeddings(provider):
    provider.embeddings.responder = embed_by_topic


async def test_vectors_from_different_models_are_not_compared(api, stack):
    await api.append_turn(build_user_message("I play the violin"))
    await api.append_turn(build_user_message("I cook noodles"), path=build_path("ann", "other"))
    await api.flush_user()
    assert (await search_contents(api, "music"))[0] == "I play the violin"
    assert await recall_contents(api, build_path("ann", "new"), "food") == ["I cook noodles"]

    second_model_api = await stack.create_client(api.key, url=(await stack.start_gateway(embeddings="second")).url)
    assert await search_contents(second_model_api, "music") == []
    assert await search_contents(second_model_api, "violin") == ["I play the violin"]


async def test_keywords_are_indexed_during_embedder_outage_and_vectors_after_recovery(api, stack, provider):
    provider.embeddings.responder = lambda call: ErrorResponse(503)
    for text in ["I play the violin", *["filler"] * 4]:
        await api.append_turn(build_user_message(text))
    is_indexed_sql = "SELECT indexed_seq = 5 FROM turnkeep.conversations WHERE tenant_id = $1"
    await wait_until(lambda: stack.database.fetchval(is_indexed_sql, api.tenant.id))
    assert (await search_contents(api, "violin"))[0] == "I play the violin"
    assert await search_contents(api, "music") == []

    provider.embeddings.responder = embed_by_topic
    await api.flush_user()
    assert (await search_contents(api, "music"))[0] == "I play the violin"


async def test_vector_computed_during_erasure_is_not_stored(api, stack, provider):
    gate = provider.embeddings.hold_calls()
    await api.append_turn(build_user_message("I play the violin"))
    flush_task = asyncio.create_task(api.flush_user())
    await gate.wait_for_calls()
    await api.erase_and_wait(USER_PATH)
    await api.append_turn(build_user_message("I cook noodles"), path=CONVERSATION_PATH)
    gate.release()
    await flush_task
    await api.flush_user()
    await api.append_turn(build_user_message("I hum music"), path=build_path("ann", "other"))
    await api.flush_user()
    assert await count_index_entries(stack, api) == 2
    assert await recall_contents(api, build_path("ann", "new"), "violin") == ["I hum music"]


async def test_recall_falls_back_to_keywords_if_the_embedder_hangs(api, stack, provider):
    await api.append_turn(build_user_message("I play the violin"))
    await api.flush_user()
    gateway = await stack.start_gateway(timeouts=REAL_TIMEOUTS)
    provider.embeddings.hold_calls()
    client = await stack.create_client(api.key, url=gateway.url)

    async def recall_violin():
        return await recall_contents(client, build_path("ann", "new"), "Where is my violin?")

    assert await wait_until(recall_violin) == ["I play the violin"]


async def test_memory_is_embedded_once_and_again_after_an_edit(api, provider):
    memory = await api.request_json("POST", f"{USER_PATH}/memories", {"text": "Plays the violin"})
    await api.request_json("POST", f"{USER_PATH}/memories", {"text": "Has a bicycle"})
    for _ in range(2):
        assert (await search_memory_texts(api, "music"))[0] == "Plays the violin"
    assert sum("Plays the violin" in call.body["input"] for call in provider.embeddings.calls) == 1

    await api.request_json("PATCH", f"{USER_PATH}/memories/{memory['id']}", {"text": "Cooks noodles"})
    assert (await search_memory_texts(api, "food"))[0] == "Cooks noodles"


async def test_memories_are_searched_by_keyword_during_an_embedder_outage(api, provider):
    provider.embeddings.responder = lambda call: ErrorResponse(503)
    await api.request_json("POST", f"{USER_PATH}/memories", {"text": "Plays the violin"})
    assert await search_memory_texts(api, "violin") == ["Plays the violin"]
