"""A tool's result enters a conversation, so MCP withholds whatever a prompt would."""

import pytest

from tests.integration.memories.helpers import (
    ALLERGY,
    BEES,
    DOG,
    MEMORIES_PATH,
    NEW_TEAM,
    OLD_TEAM,
    get_memory_path,
    state_memories,
)
from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path
from tests.support.mcp_client import connect_mcp

QUERY = "peanuts Biscuit bees"


async def read_everything(client):
    """Return the texts that each of the reading tools returns."""
    matches = (await client.get_result("search_memories", query=QUERY))["memories"]
    return {
        "list": set(await client.list_memory_texts()),
        "memories": {memory["text"] for memory in matches},
        "messages": set(await client.search_message_texts(QUERY)) - {"Noted."},
    }


def build_expected_texts(*texts):
    return {name: set(texts) for name in ("list", "memories", "messages")}


async def get_memory_id(api, text):
    return (await get_memory_path(api, text)).rpartition("/")[2]


async def assert_memory_is_not_found(client, memory_id):
    assert "has no memory" in await client.get_error("update_memory", id=memory_id, text="Changed")
    assert "has no memory" in await client.get_error("delete_memory", id=memory_id)


async def test_other_users_and_tenants_cannot_read_or_change_a_memory(stack, api, script):
    await state_memories(api, DOG)

    for other_api, user in ((api, "bob"), (await stack.create_tenant_client(), "ann")):
        async with connect_mcp(other_api, user) as client:
            assert await read_everything(client) == build_expected_texts()
            await assert_memory_is_not_found(client, await get_memory_id(api, DOG))


@pytest.mark.parametrize(("agent", "own_texts"), [("tutor", [DOG]), ("coach", []), (None, [])])
async def test_agent_has_only_its_own_and_the_shared_data(api, script, agent, own_texts):
    await state_memories(api, ALLERGY)
    await state_memories(api, DOG, path=build_path("ann", "lesson"), agent="tutor")
    await state_memories(api, BEES, path=build_path("ann", "story"), agent="narrator")

    async with connect_mcp(api, agent=agent) as client:
        assert await read_everything(client) == build_expected_texts(ALLERGY, *own_texts)
        await assert_memory_is_not_found(client, await get_memory_id(api, BEES))
        memory_id = (await client.get_result("add_memory", text="Likes tea"))["id"]
        await client.get_result("update_memory", id=memory_id, text="Likes green tea")

    assert [memory["agent"] for memory in await api.list_memories() if memory["id"] == memory_id] == [agent]


async def test_agent_can_erase_a_shared_memory_but_cannot_write_into_it(api):
    memory = await api.request_json("POST", MEMORIES_PATH, {"text": DOG})

    async with connect_mcp(api, agent="tutor") as client:
        assert "shared with other agents" in await client.get_error("update_memory", id=memory["id"], text=BEES)
        await client.get_result("delete_memory", id=memory["id"])

    assert await api.list_memories() == []


@pytest.mark.parametrize(("agent", "expected_texts"), [("tutor", [DOG]), (None, [])])
async def test_erasing_a_shared_memory_follows_the_rule_of_a_request_to_forget(api, script, agent, expected_texts):
    await state_memories(api, DOG, path=build_path("ann", "training"), agent="coach")
    memory = await api.request_json("POST", MEMORIES_PATH, {"text": DOG})
    await api.request_json("POST", MEMORIES_PATH, {"text": DOG, "agent": "tutor"})

    async with connect_mcp(api, agent=agent) as client:
        await client.get_result("delete_memory", id=memory["id"])
        assert await read_everything(client) == build_expected_texts()
    async with connect_mcp(api, agent="coach") as client:
        assert await read_everything(client) == build_expected_texts(*expected_texts)


async def test_core_fact_is_read_only(api):
    fact = await api.request_json("PUT", f"{USER_PATH}/facts/plan", {"value": "free"})

    async with connect_mcp(api) as client:
        assert "core fact" in await client.get_error("update_memory", id=fact["id"], text="premium")
        assert "core fact" in await client.get_error("delete_memory", id=fact["id"])
        (memory,) = (await client.get_result("list_memories"))["memories"]

    assert memory["key"] == "plan"
    assert memory["text"] == "free"


async def test_deleted_memory_does_not_return_through_its_source_turn(api, script):
    await state_memories(api, ALLERGY, DOG)

    async with connect_mcp(api) as client:
        await client.get_result("delete_memory", id=await get_memory_id(api, DOG))
        assert await read_everything(client) == build_expected_texts(ALLERGY)


@pytest.mark.parametrize("path", [USER_PATH, CONVERSATION_PATH, f"{CONVERSATION_PATH}/turns/1"])
async def test_erased_data_is_hidden_immediately(api, script, path):
    await state_memories(api, DOG)

    async with connect_mcp(api) as client:
        assert await read_everything(client) == build_expected_texts(DOG)
        await api.request_json("DELETE", path)
        assert await read_everything(client) == build_expected_texts()


async def test_temporary_conversation_is_not_searched(api, script):
    await state_memories(api, DOG, tier="temporary")

    async with connect_mcp(api) as client:
        assert await read_everything(client) == build_expected_texts()


async def test_disabled_memory_permits_only_erasure_and_its_turns_stay_private(api, script):
    await state_memories(api, ALLERGY, BEES)
    memory_id = await get_memory_id(api, BEES)
    await api.request_json("PATCH", USER_PATH, {"memory_enabled": False})
    await state_memories(api, DOG)

    async with connect_mcp(api) as client:
        for name, arguments in {
            "add_memory": {"text": DOG},
            "update_memory": {"id": memory_id, "text": DOG},
            "list_memories": {},
            "search_memories": {"query": QUERY},
            "search_conversations": {"query": QUERY},
        }.items():
            assert "Memory is turned off" in await client.get_error(name, **arguments)
        await client.get_result("delete_memory", id=memory_id)

        await api.request_json("PATCH", USER_PATH, {"memory_enabled": True})
        assert await read_everything(client) == build_expected_texts(ALLERGY)


async def test_secrets_are_masked_in_results_and_never_saved(api):
    statement = "My router password is xK29fjq7"
    memory = await api.request_json("POST", MEMORIES_PATH, {"text": statement})
    await api.append_exchange(statement)
    await api.append_exchange("The printer rejects xK29fjq7 too")

    async with connect_mcp(api) as client:
        assert await client.list_memory_texts() == ["My router password is [secret]"]
        assert "xK29fjq7" not in str(await client.get_result("search_memories", query="router"))
        assert "The printer rejects [secret] too" in await client.search_message_texts("printer")
        assert "never saved" in await client.get_error("add_memory", text=statement)
        assert "never saved" in await client.get_error("update_memory", id=memory["id"], text=statement)


async def test_value_is_masked_if_only_its_key_names_a_secret(api):
    await api.request_json("PUT", f"{USER_PATH}/facts/router_password", {"value": "xK29fjq7"})

    async with connect_mcp(api) as client:
        assert await client.list_memory_texts() == ["[secret]"]
        assert "xK29fjq7" not in str(await client.get_result("search_memories", query="router password"))


async def test_superseded_statement_is_marked_as_outdated(api, script):
    script.links = [(NEW_TEAM, OLD_TEAM, "supersedes")]
    await state_memories(api, OLD_TEAM)
    await state_memories(api, NEW_TEAM)

    async with connect_mcp(api) as client:
        assert await client.list_memory_texts() == [NEW_TEAM]
        messages = (await client.get_result("search_conversations", query="rowing"))["messages"]

    outdated_by_text = {message["text"]: "outdated" in message for message in messages if message["role"] == "user"}
    assert outdated_by_text == {OLD_TEAM: True, NEW_TEAM: False}
