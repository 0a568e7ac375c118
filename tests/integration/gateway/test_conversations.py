"""What a chat product's sidebar and history need: order, filters, previews, titles, agents and backward paging."""

import asyncio

import pytest

from tests.support.api import CONVERSATION_PATH, USER_PATH, build_assistant_message, build_path, build_user_message
from tests.support.time_travel import advance_time
from turnkeep import AsyncClient, limits

CONVERSATIONS_PATH = f"{USER_PATH}/conversations"
LARGE_IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 5_000}}


async def append_exchanges(api, conversations, **fields):
    for conversation in conversations:
        await api.append_exchange("Hello.", path=build_path("ann", conversation), **fields)


async def list_ids(api, **query):
    return [conversation["id"] for conversation in await api.list_all(CONVERSATIONS_PATH, **query)]


async def get_conversation(api):
    return await api.request_json("GET", CONVERSATION_PATH)


async def list_previews(api):
    return [conversation["preview"] for conversation in await api.list_all(CONVERSATIONS_PATH, order="recent")]


async def test_every_kind_of_write_moves_a_conversation_to_the_front(api):
    await append_exchanges(api, "abcd", id="first")
    await append_exchanges(api, "ba")
    await append_exchanges(api, "c", id="first")  # a regeneration
    await api.request_json("PUT", build_path("ann", "b"), {})
    assert await list_ids(api, order="recent", limit=1) == list("bcad")
    assert await list_ids(api, limit=3) == list("abcd")


async def test_a_write_that_stores_nothing_keeps_the_order(api):
    await append_exchanges(api, "ab", key="key")
    await append_exchanges(api, "a", key="key")
    await api.request_json("PATCH", build_path("ann", "a"), {"title": "Renamed", "ttl_seconds": 3600})
    assert await list_ids(api, order="recent") == list("ba")

    await append_exchanges(api, "ba")
    assert await list_ids(api, order="recent") == list("ab")


async def test_concurrent_appends_are_listed_by_written_at(api):
    await asyncio.gather(*(append_exchanges(api, conversations) for conversations in ("abca", "ccbd", "daab", "bdc")))
    times = [item["written_at"] for item in await api.list_all(CONVERSATIONS_PATH, order="recent", limit=3)]
    assert len(times) == 4
    assert times == sorted(times, reverse=True)


async def test_consecutive_appends_leave_the_indexed_column_unchanged(stack, api):
    query = "SELECT activated_at FROM turnkeep.conversations WHERE tenant_id = $1"
    await api.append_exchange("One.")
    activated_at = await stack.database.fetchval(query, api.tenant.id)
    await api.flush_user()
    await api.append_exchange("Two.")
    assert await stack.database.fetchval(query, api.tenant.id) == activated_at


async def test_a_cursor_is_stable_while_conversations_change(api):
    await append_exchanges(api, "abcde")
    page = await api.request_json("GET", CONVERSATIONS_PATH, params={"order": "recent", "limit": 2})
    await append_exchanges(api, "ef")
    await api.request_json("DELETE", build_path("ann", "d"))
    assert await list_ids(api, order="recent", cursor=page["next"]) == list("cba")

    response = await api.get(CONVERSATIONS_PATH, params={"cursor": page["next"]})
    assert response.json()["error"]["param"] == "cursor"


@pytest.mark.parametrize("order", ["created", "recent"])
async def test_filters(api, order):
    await append_exchanges(api, "a")
    await append_exchanges(api, "b", agent="tutor")
    await append_exchanges(api, "c", agent="tutor", tier="temporary")
    assert sorted(await list_ids(api, order=order, limit=1, tier="standard")) == list("ab")
    assert sorted(await list_ids(api, order=order, limit=1, agent="tutor")) == list("bc")
    assert await list_ids(api, order=order, agent="tutor", tier="temporary") == ["c"]


@pytest.mark.parametrize(
    ("turns", "expected_preview"),
    [
        ([[build_user_message("陈" * 5_000)]], "陈" * 200),
        ([[{"role": "system", "content": "Be brief. " * 500}, build_user_message("Hi\x00")]], "Hi\x00"),
        ([[build_assistant_message("Welcome.")], [build_user_message("Hi")]], "Hi"),
        ([[build_user_message([LARGE_IMAGE_PART, {"type": "text", "text": "Hi"}])]], "Hi"),
        ([[build_user_message([LARGE_IMAGE_PART])]], None),
        ([[build_assistant_message("Welcome.")]], None),
        ([[build_assistant_message("Welcome.") | {"audience": ["user", "admin"]}], [build_user_message("Hi")]], "Hi"),
        ([[build_user_message([{"type": "text", "text": ""}, {"type": "text", "text": "Hi"}])]], "Hi"),
    ],
    ids=["long text", "system", "greeting", "image first", "only an image", "no user message", "array", "empty part"],
)
async def test_preview_is_the_start_of_the_first_user_message(api, turns, expected_preview):
    for messages in turns:
        await api.append_turn(*messages)
    assert await list_previews(api) == [expected_preview]


async def test_preview_shows_no_erased_or_expired_text(stack, api):
    await api.append_exchange("aged")
    await advance_time(stack.database, api.tenant, hours=2)
    await api.append_exchange("erased")
    await api.append_exchange("cleared")
    await api.update_settings(max_age_seconds=3600)
    assert await list_previews(api) == ["erased"]
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/2")
    assert await list_previews(api) == ["cleared"]
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns")
    assert await list_previews(api) == [None]
    assert (await get_conversation(api))["last_seq"] == 3


async def test_a_reused_id_inherits_no_title_agent_or_preview(api):
    await api.request_json("PUT", CONVERSATION_PATH, {"title": "Old", "agent": "tutor"})
    await api.append_exchange("old")
    await api.request_json("DELETE", CONVERSATION_PATH)
    await api.append_exchange("new", agent="chef")
    assert (await get_conversation(api)).items() >= {"title": None, "agent": "chef", "preview": "new"}.items()


async def test_patch_merges_and_keeps_the_expiry(api):
    metadata = {"starred": True, "project": "x", "color": None}
    conversation = await api.request_json("PUT", CONVERSATION_PATH, {"title": "Old", "metadata": metadata})
    conversation |= {"metadata": {"starred": True, "color": None, "rank": 1}}
    changes = {"metadata": {"project": None, "rank": 1}}
    assert await api.request_json("PATCH", CONVERSATION_PATH, changes) == conversation

    conversation |= {"title": "新\x00"}
    assert await api.request_json("PATCH", CONVERSATION_PATH, {"title": "新\x00"}) == conversation
    await api.request_json("PATCH", CONVERSATION_PATH, {"title": None, "metadata": None})
    assert await get_conversation(api) == conversation | {"title": None, "metadata": {}}


async def test_concurrent_patches_lose_no_key(api):
    await api.append_exchange("Hello.")
    await asyncio.gather(*(api.request_json("PATCH", CONVERSATION_PATH, {"metadata": {key: 1}}) for key in "abcd"))
    assert (await get_conversation(api))["metadata"] == dict.fromkeys("abcd", 1)


async def test_a_patched_ttl_counts_from_the_patch(stack, api):
    await api.append_exchange("Hello.")
    await advance_time(stack.database, api.tenant, hours=5)
    await api.request_json("PATCH", CONVERSATION_PATH, {"ttl_seconds": 3600})
    assert len(await api.get_messages()) == 2
    await advance_time(stack.database, api.tenant, hours=2)
    assert await api.get_messages() == []
    assert (await api.patch(CONVERSATION_PATH, json={"ttl_seconds": None})).status_code == 404


@pytest.mark.parametrize("erased_path", [CONVERSATION_PATH, USER_PATH])
async def test_patch_does_not_recreate_an_erased_conversation(api, erased_path):
    await api.append_exchange("Hello.")
    await api.request_json("DELETE", erased_path)
    assert (await api.patch(CONVERSATION_PATH, json={"title": "Late"})).status_code == 404
    assert await list_ids(api) == []


async def test_patch_checks_the_size_of_the_merged_metadata(api):
    value = "x" * (limits.MAX_METADATA_BYTES // 2)
    await api.request_json("PUT", CONVERSATION_PATH, {"metadata": {"a": value}})
    response = await api.patch(CONVERSATION_PATH, json={"metadata": {"b": value}})
    assert response.json()["error"]["param"] == "metadata"


@pytest.mark.parametrize("stored_agent", ["tutor", None])
async def test_another_agent_is_a_conflict_that_changes_nothing(api, stored_agent):
    await api.append_exchange("Hello.", id="first", agent=stored_agent)
    conversation = await get_conversation(api)
    turn = {"messages": [build_user_message("Hi.")], "agent": "chef"}
    for method, path, body in [
        ("POST", "/turns", turn),
        ("POST", "/turns", turn | {"id": "first"}),
        ("POST", "/turns", turn | {"interrupted": True}),
        ("POST", "/context", {"agent": "chef"}),
        ("PUT", "", {"agent": "chef", "title": "Recipes"}),
    ]:
        response = await api.request(method, CONVERSATION_PATH + path, json=body)
        assert response.status_code == 409
        assert response.json()["error"]["code"] == "agent_conflict"
    assert await get_conversation(api) == conversation

    await api.append_exchange("A turn without an agent is accepted.")
    assert (await get_conversation(api))["agent"] == stored_agent


@pytest.mark.parametrize(
    ("method", "path", "body", "param"),
    [
        ("PUT", CONVERSATION_PATH, {"agent": "a/b"}, "agent"),
        ("POST", f"{CONVERSATION_PATH}/turns", {"messages": [build_user_message("Hi.")], "agent": ""}, "agent"),
        ("GET", f"{CONVERSATIONS_PATH}?agent=%00", None, "agent"),
        ("GET", f"{CONVERSATIONS_PATH}?order=newest", None, "order"),
        ("GET", "/v1/users?query=%00", None, "query"),
        ("PATCH", CONVERSATION_PATH, {"agent": "tutor"}, "agent"),
    ],
)
async def test_invalid_input_is_rejected_by_name(api, method, path, body, param):
    response = await api.request(method, path, json=body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param


async def test_turns_page_backward_across_gaps(api):
    await append_exchanges(api, ["chat"] * 6)
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/4")
    for query, expected_seqs in [
        ({"order": "desc"}, [6, 5, 3, 2, 1]),
        ({"order": "desc", "before": 6, "from": 2}, [5, 3, 2]),
        ({"order": "desc", "before": 1}, []),
        ({"before": 6}, [1, 2, 3, 5]),
    ]:
        turns = await api.list_all(f"{CONVERSATION_PATH}/turns", limit=2, **query)
        assert [turn["seq"] for turn in turns] == expected_seqs


async def test_an_interrupted_append_keeps_a_complete_reply(api):
    await api.append_exchange("Hello.", "Partial", id="first", interrupted=True)
    assert [turn["interrupted"] for turn in await api.list_turns()] == [True]
    await api.append_exchange("Hello.", "Complete.", id="first")
    assert await api.append_exchange("Hello.", "Another", id="first", interrupted=True) == 0
    assert (await api.get_messages())[-1]["content"] == "Complete."


async def test_user_query_is_literal(api):
    for user in ("a_c", "abc", "50%", "老陈", "x\\y"):
        await api.append_exchange("Hello.", path=build_path(user, "chat"))
    for query, expected_ids in {
        "_": ["a_c"],
        "%": ["50%"],
        "陈": ["老陈"],
        "\\": ["x\\y"],
        "c": ["a_c", "abc"],
    }.items():
        assert [user["id"] for user in await api.list_all("/v1/users", query=query, limit=1)] == expected_ids


async def test_python_client(api):
    async with AsyncClient(api.url, api.key) as client:
        for conversation in "abb":
            await client.add("ann", conversation, [build_user_message("Hello.")], agent="tutor")
        await client.update_conversation("ann", "a", title="First")
        conversations = client.conversations("ann", order="recent", tier="standard", agent="tutor", page_size=1)
        assert [conversation.title async for conversation in conversations] == [None, "First"]
        assert [turn.seq async for turn in client.turns("ann", "b", order="desc", before=3, page_size=1)] == [2, 1]
        assert [user.id async for user in client.users("bob")] == []
        assert "chat_prompt_tokens" in (await client.activity(minutes=1))["points"][0]
