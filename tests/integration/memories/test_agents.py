"""What is learned with an agent reaches only that agent's conversations. What is learned with none reaches all."""

import json
import re

import pytest

from tests.integration.gateway.proxy.chat_client import ChatClient
from tests.integration.memories.helpers import (
    ALLERGY,
    BEES,
    DOG,
    MEMORIES_PATH,
    NEW_TEAM,
    OLD_TEAM,
    build_prompt_text,
    rebuild_memories,
    state_memories,
)
from tests.support.api import USER_PATH, build_path

AGENTS = ["tutor", "tutor 2", None]
CANARIES = {"tutor": "canaryquince", "tutor 2": "canarymedlar", None: "canarysorrel"}
QUESTION = "Where did we leave off with my boat, and what is it named?"


def get_path(agent):
    return build_path("ann", f"chat of {agent}")


async def tell_agent(api, agent, *texts):
    await state_memories(api, *texts, path=get_path(agent), agent=agent)


async def list_prompt_memories(api, agent):
    context = await api.get_context(build_path("ann", "new"), agent=agent)
    return sorted(memory["text"] for memory in context["memories"])


def find_canaries(document):
    return set(re.findall(r"canary[a-z]+", json.dumps(document)))


async def read_everything(api, agent):
    """Return each response that may go into a prompt of `agent`, by name."""
    query, new_path = {"agent": agent} if agent else {}, build_path("ann", "new")
    search_body = {"query": "boat", "agent": agent}
    context = await api.get_context(new_path, input=QUESTION, agent=agent, recall=True)
    return {
        "context": context,
        "memories in the context": context["memories"],
        "facts in the context": context["facts"],
        "recalled messages": (await api.get_context(new_path, input="My boat?", agent=agent, recall=True))["recalled"],
        "existing conversation": await api.get_context(get_path(agent), input=QUESTION, recall=True),
        "facts": await api.list_facts(**query),
        "search": await api.request_json("POST", f"{USER_PATH}/search", search_body),
        "memory search": await api.request_json("POST", f"{MEMORIES_PATH}/search", search_body),
    }


async def test_nothing_crosses_agents(stack, api, script, provider):
    provider.summary.responder = lambda call: f"The boat is named {' '.join(find_canaries(call.text))}."
    script.facts = [("likes", f"{canary} boat", f"I like the {canary} boat") for canary in CANARIES.values()]
    await api.update_settings(summary_every=2)
    for agent, canary in CANARIES.items():
        await tell_agent(api, agent, f"My boat is named {canary}.", f"I like the {canary} boat")

    for is_rebuilt in (False, True):
        if is_rebuilt:
            await rebuild_memories(stack, api)
        for agent in AGENTS * 2:  # the second read comes from the cache
            responses = await read_everything(api, agent)
            canaries_by_response = {name: find_canaries(response) for name, response in responses.items()}
            assert canaries_by_response == {name: {CANARIES[agent], CANARIES[None]} for name in responses}
            assert responses["context"]["recalled_summaries"]
    assert provider.links.calls
    for call in provider.links.calls:
        assert len(find_canaries(call.text) - {CANARIES[None]}) <= 1


async def test_nothing_crosses_agents_through_the_proxy(api, script, provider):
    filler = " ".join(f"I own the {'long ' * 60}ladder number {number}." for number in range(12))
    await tell_agent(api, None, filler)  # more than the cache entry holds, so that recall loads the memories
    for agent, canary in CANARIES.items():
        await tell_agent(api, agent, f"My boat is named {canary}.")
    async with ChatClient(api) as chat:
        for agent in AGENTS:
            headers = {"X-Conversation-Id": f"new chat of {agent}", "X-Turn-Id": "1", "X-Recall": "on"}
            # The second request regenerates the turn, and names no agent.
            for agent_headers in ({"X-Agent-Id": agent} if agent else {}, {}):
                await chat.send_messages("What is my boat named?", headers=headers | agent_headers)
                assert find_canaries(provider.chat.calls[-1].text) == {CANARIES[agent], CANARIES[None]}


async def test_update_with_an_agent_hides_a_shared_memory_only_from_that_agent(api, script):
    script.links = [(NEW_TEAM, OLD_TEAM, "supersedes")]
    script.facts = [("city", city, f"I live in {city}") for city in ("Oslo", "Bergen")]
    await tell_agent(api, None, OLD_TEAM, "I live in Oslo")
    await tell_agent(api, "tutor", NEW_TEAM, "I live in Bergen")
    assert await api.list_memory_texts(agent="tutor") == ["Bergen", NEW_TEAM]
    assert await api.list_memory_texts(agent="coach") == [OLD_TEAM, "Oslo"]
    assert await api.list_memory_texts() == ["Bergen", NEW_TEAM, OLD_TEAM, "Oslo"]


async def test_shared_update_supersedes_the_memory_of_every_agent(api, script):
    script.links = [(NEW_TEAM, OLD_TEAM, "supersedes")]
    for agent in ("tutor", "coach"):
        await tell_agent(api, agent, OLD_TEAM)
    await tell_agent(api, None, NEW_TEAM)
    assert await api.list_memory_texts() == [NEW_TEAM]


@pytest.mark.parametrize("request_text", ["Forget my dog.", "Forget everything you know about me."])
@pytest.mark.parametrize(("agent", "remaining_agents"), [("tutor", ["coach"]), (None, [])])
async def test_request_to_forget_erases_what_its_agent_can_reach(api, script, request_text, agent, remaining_agents):
    script.links = [(request_text, DOG, "forgets")]
    for other_agent in ("tutor", "coach", None):
        await tell_agent(api, other_agent, DOG)
    await tell_agent(api, agent, request_text)
    assert [memory["agent"] for memory in await api.list_memories(history=True)] == remaining_agents
    context = await api.get_context(build_path("ann", "new"), input="What is my dog named?", agent="coach", recall=True)
    assert [hit["conversation"] for hit in context["recalled"]] == [f"chat of {name}" for name in remaining_agents]


async def test_request_to_forget_does_not_cover_the_pending_turn_of_another_agent(api, script):
    script.links = [("Forget my dog.", DOG, "forgets")]
    await api.append_exchange(DOG, path=get_path("coach"), agent="coach")
    await tell_agent(api, "tutor", "Forget my dog.")
    assert await list_prompt_memories(api, "coach") == [DOG]


@pytest.mark.parametrize(("deleted_agent", "remaining_agents"), [("tutor", {"coach", None}), (None, set())])
async def test_deleting_a_shared_memory_deletes_the_duplicates_of_agents(api, script, deleted_agent, remaining_agents):
    for agent in ("tutor", "coach", None):
        await tell_agent(api, agent, BEES)
    assert [memory["agent"] for memory in await api.list_memories(agent="tutor")] == [None]
    ids_by_agent = {memory["agent"]: memory["id"] for memory in await api.list_memories()}
    await api.erase_and_wait(f"{MEMORIES_PATH}/{ids_by_agent[deleted_agent]}")
    assert {memory["agent"] for memory in await api.list_memories()} == remaining_agents


async def test_added_memory_reaches_only_its_agent(api):
    memory = await api.request_json("POST", MEMORIES_PATH, {"text": ALLERGY, "agent": "tutor"})
    assert memory["agent"] == "tutor"
    assert await list_prompt_memories(api, "tutor") == [ALLERGY]
    assert await list_prompt_memories(api, "coach") == []
    assert await build_prompt_text(api) == ""
    await api.request_json("PATCH", f"{MEMORIES_PATH}/{memory['id']}", {"text": DOG})
    assert await list_prompt_memories(api, "tutor") == [DOG]


@pytest.mark.parametrize("conversation_agent", ["tutor", None])
async def test_context_with_another_agent_is_a_conflict(api, conversation_agent):
    await api.append_exchange(DOG, path=get_path(conversation_agent), agent=conversation_agent)
    response = await api.post(f"{get_path(conversation_agent)}/context", json={"agent": "coach"})
    assert response.status_code == 409


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (f"{get_path(None)}/context", {}),
        (f"{USER_PATH}/search", {"query": "dog"}),
        (f"{MEMORIES_PATH}/search", {"query": "dog"}),
        (MEMORIES_PATH, {"text": DOG}),
    ],
)
async def test_empty_agent_is_rejected(api, path, body):
    assert (await api.post(path, json=body | {"agent": ""})).status_code == 400
