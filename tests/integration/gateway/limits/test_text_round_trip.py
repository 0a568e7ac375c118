"""Any JSON content round-trips exactly through the cache and PostgreSQL, or is rejected with a specific error."""

import base64
import json
import unicodedata
from decimal import Decimal
from unittest.mock import ANY
from urllib.parse import quote

import httpx2
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.api import (
    CONVERSATION_PATH,
    USER_PATH,
    build_assistant_message,
    build_path,
    build_tool_result,
    build_user_message,
    get_contents,
)
from tests.support.provider import build_facts_reply, build_tool_call
from tests.support.tenants import open_tenant_client

NUL_TEXT = "ab\0cd"

texts = st.text(st.characters() | st.sampled_from("\0/%.?#+ \\\"'\u2028\ufeff\ud83d"), max_size=12)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**30), 10**30)
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(texts, children, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
async def client(stack, shared_provider):
    """A synchronous client, for Hypothesis."""
    async with open_tenant_client(stack, shared_provider) as api:
        await api.update_settings(summary_every=1000, profile_keys={})
        with httpx2.Client(base_url=api.url, headers=api.headers, timeout=40, verify=False) as client:
            yield client


def has_lone_surrogate(value):
    try:
        json.dumps(json.loads(json.dumps(value)), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return True
    return False


@settings(max_examples=80)
@given(text=texts, value=json_values)
def test_arbitrary_content_round_trips_or_is_rejected(client, text, value):
    turn = {
        "messages": [build_user_message(text) | {"extra": value}],
        "metadata": {"extra": value},
        "id": "the only turn",
    }
    response = client.post(f"{CONVERSATION_PATH}/turns", content=json.dumps(turn))

    if has_lone_surrogate(turn):
        assert response.status_code == 400
        assert "surrogate" in response.json()["error"]["message"]
        return
    expected_turn = json.loads(json.dumps(turn))
    (stored_turn,) = client.get(f"{CONVERSATION_PATH}/turns").json()["data"]
    # Compare with repr, because 1, 1.0 and True are equal under ==.
    assert repr({field: stored_turn[field] for field in expected_turn}) == repr(expected_turn)
    for _ in ("cache miss", "cache hit"):
        assert repr(client.get(f"{CONVERSATION_PATH}/messages").json()["messages"]) == repr(expected_turn["messages"])


@pytest.mark.parametrize("digits", ["0.1000000000000000000001", "1e400", "1e-400", "1.10", "9" * 400])
def test_numbers_keep_full_precision(client, digits):
    conversation_path = build_path("numbers", digits[:30])
    client.post(
        f"{conversation_path}/turns", content=f'{{"messages": [{{"role": "user", "content": "", "n": {digits}}}]}}'
    )
    assert client.get(f"{conversation_path}/messages").json(parse_float=Decimal)["messages"][0]["n"] == Decimal(digits)


@settings(max_examples=80)
@given(external_id=texts)
@example(external_id="..")
@example(external_id="a%2Fb")
@example(external_id="chat\n")
@example(external_id="e\u0301")
def test_arbitrary_id_round_trips_or_is_rejected(client, external_id):
    encoded_id = quote(external_id, safe="", errors="surrogatepass").replace(".", "%2E")
    user_path = f"/v1/users/{encoded_id}"
    body = json.dumps({"messages": [build_user_message("Hello.")], "id": external_id})
    response = client.post(f"{user_path}/conversations/{encoded_id}/turns", content=body)

    categories = {unicodedata.category(character) for character in external_id}
    if external_id in ("", ".", "..") or "/" in external_id or categories & {"Cc", "Cs"}:
        assert response.status_code == 400
        assert response.json()["error"]["param"] in ("path", "user", "conversation")
        return
    conversations = client.get(f"{user_path}/conversations").json()["data"]
    assert [conversation["id"] for conversation in conversations] == [external_id]
    turns = client.get(f"{user_path}/conversations/{encoded_id}/turns").json()["data"]
    assert [turn["id"] for turn in turns] == [external_id]
    assert {"id": external_id, "memory_enabled": True} in client.get("/v1/users?limit=1000").json()["data"]
    assert client.put(f"{user_path}/facts/{encoded_id}", json={"value": external_id}).is_success
    facts = client.get(f"{user_path}/facts").json()["data"]
    assert [(fact["key"], fact["value"]) for fact in facts] == [(external_id, external_id)]


async def test_similar_ids_do_not_collide(api):
    id_pairs = [
        ("a:b", "c"),
        ("a", "b:c"),
        ("ab", "c"),
        ("a", "bc"),
        ("A", "bc"),
        ("a ", "bc"),
        ("é", "c"),
        ("e\u0301", "c"),
    ]
    for id_pair in id_pairs:
        await api.append_turn(build_user_message(repr(id_pair)), path=build_path(*id_pair))
    for id_pair in id_pairs * 2:
        assert get_contents(await api.get_messages(build_path(*id_pair))) == [repr(id_pair)]


async def test_nul_character_is_preserved_in_every_field(stack, api, provider):
    await api.update_settings(summary_every=1)
    provider.summary.enqueue(f"They spoke of {NUL_TEXT}.")
    provider.extraction.enqueue(build_facts_reply(("notes", NUL_TEXT, f"my code is {NUL_TEXT}")))
    tool_call_message = {
        "role": "assistant",
        "content": None,
        "tool_calls": [build_tool_call("look_up", id=NUL_TEXT, code=NUL_TEXT)],
    }
    messages = [
        build_user_message(f"Remember: my code is {NUL_TEXT}"),
        tool_call_message,
        build_tool_result(NUL_TEXT, NUL_TEXT),
        build_assistant_message(NUL_TEXT),
    ]
    await api.append_turn(*messages, metadata={NUL_TEXT: NUL_TEXT})
    await api.request_json("PUT", f"{USER_PATH}/facts/code", {"value": NUL_TEXT})
    await api.flush_user()

    await api.get_context()
    cached_context = await api.get_context()
    await stack.clear_cache()
    assert await api.get_context() == cached_context | {"read_token": ANY}  # the token encodes the time of the read
    assert cached_context["messages"][1:] == messages
    assert cached_context["summary"]["text"] == f"They spoke of {NUL_TEXT}."
    assert await api.list_facts() == [("code", NUL_TEXT), ("notes", NUL_TEXT)]
    assert (await api.list_turns())[0]["metadata"] == {NUL_TEXT: NUL_TEXT}
    hits = (await api.request_json("POST", f"{USER_PATH}/search", {"query": NUL_TEXT}))["data"]
    assert {hit["content"] for hit in hits} == {f"Remember: my code is {NUL_TEXT}", NUL_TEXT}
    assert await api.list_all("/v1/jobs/dead-letters") == []


async def test_image_round_trips_and_is_excluded_from_prompts_and_search(api, provider):
    await api.update_settings(summary_every=1)
    image_base64 = base64.b64encode(bytes(range(256)) * 3072).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image_base64}"}}
    message = build_user_message([{"type": "text", "text": "这是我的狗"}, image])
    await api.append_turn(message)
    await api.flush_user()

    context = await api.get_context()
    assert context["messages"][-1] == message
    assert (await api.get_messages())[0] == message
    assert context["tokens"] < 300
    for script in (provider.summary, provider.extraction):
        (call,) = script.calls
        assert "这是我的狗" in call.text
        assert image_base64[:40] not in json.dumps(call.body)
    for query, expected_contents in (("狗", ["这是我的狗"]), (image_base64[:40], []), ("base64", [])):
        hits = (await api.request_json("POST", f"{USER_PATH}/search", {"query": query}))["data"]
        assert get_contents(hits) == expected_contents
