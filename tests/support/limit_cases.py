"""A request of configurable size for each limit in `turnkeep.limits`, and a memory limit for the server under test."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import psutil

from tests.support.api import CONVERSATION_PATH, USER_PATH, build_path, build_user_message

MIB = 2**20
MEMORY_HEADROOM_BYTES = 768 * MIB


class LimitCase(NamedTuple):
    send_request: Callable  # takes an ApiClient and a size in the limit's unit, and returns the response
    expected_message: str  # a substring of the error message for a size above the limit


def limit_memory(pid):
    """On Linux, limit process `pid` to its current data size plus `MEMORY_HEADROOM_BYTES`."""
    if sys.platform == "linux":
        process = psutil.Process(pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + MEMORY_HEADROOM_BYTES,) * 2)


def build_turn_body(extra_json):
    """Return an append body with `extra_json` as a message field, nested three levels deep."""
    return b'{"messages":[{"role":"user","content":"Hi.","extra":%b}]}' % extra_json


def post_turn(api, body, **options):
    return api.post(f"{CONVERSATION_PATH}/turns", content=body, **options)


def _patch_profile_keys(api, keys):
    return api.patch("/v1/settings", json={"profile_keys": {key: {"description": "a"} for key in keys}})


async def _stream_body(size):
    """Yield a body of `size` bytes. It is sent without Content-Length, so the gateway must count the bytes."""
    prefix, suffix = build_turn_body(b'"|"').split(b"|")
    yield prefix
    for offset in range(len(prefix) + len(suffix), size, MIB):
        yield b"a" * min(MIB, size - offset)
    yield suffix


async def _add_core_facts(api, fact_count):
    """Add facts until there are `fact_count`. Return the first error response, or else the last response."""
    for index in range(len(await api.list_facts()), fact_count):
        response = await api.put(f"{USER_PATH}/facts/key-{index}", json={"value": "yes"})
        if not response.is_success:
            break
    return response


LIMIT_CASES = {
    "MAX_BODY_BYTES": LimitCase(lambda api, size: post_turn(api, _stream_body(size)), "32 MiB"),
    "MAX_JSON_DEPTH": LimitCase(
        lambda api, depth: post_turn(api, build_turn_body(b"[" * (depth - 3) + b"]" * (depth - 3))), "64 levels"
    ),
    "MAX_JSON_VALUES": LimitCase(
        lambda api, count: post_turn(api, build_turn_body(b"[%b0]" % (b"0," * (count - 7)))), "250,000 values"
    ),
    "MAX_MESSAGES_PER_TURN": LimitCase(
        lambda api, count: api.post(
            f"{CONVERSATION_PATH}/turns", json={"messages": [build_user_message("Hi.")] * count}
        ),
        "1,000",
    ),
    "MAX_ID_LENGTH": LimitCase(
        lambda api, length: api.post(
            f"{build_path('😀' * length, '😁' * length)}/turns",
            json={"messages": [build_user_message("Hi.")], "id": "😂" * length},
        ),
        "256 characters",
    ),
    "MAX_IDEMPOTENCY_KEY_LENGTH": LimitCase(
        lambda api, length: post_turn(api, build_turn_body(b"0"), headers={"Idempotency-Key": "k" * length}),
        "4,096 characters",
    ),
    "MAX_METADATA_BYTES": LimitCase(
        lambda api, size: api.put(CONVERSATION_PATH, json={"metadata": {"a": "m" * (size - len('{"a":""}'))}}), "16,384"
    ),
    "MAX_TITLE_LENGTH": LimitCase(
        lambda api, length: api.put(CONVERSATION_PATH, json={"title": "😀" * length}), "500 characters"
    ),
    "MAX_FACT_KEY_LENGTH": LimitCase(lambda api, length: _patch_profile_keys(api, ["k" * length]), "64 characters"),
    "MAX_FACT_VALUE_LENGTH": LimitCase(
        lambda api, length: api.put(f"{USER_PATH}/facts/plan", json={"value": "😀" * length}), "2000 characters"
    ),
    "MAX_MEMORY_LENGTH": LimitCase(
        lambda api, length: api.post(f"{USER_PATH}/memories", json={"text": "😀" * length}), "500 characters"
    ),
    "MAX_CORE_FACTS": LimitCase(_add_core_facts, "200 core facts"),
    "MAX_PROFILE_KEYS": LimitCase(
        lambda api, count: _patch_profile_keys(api, [f"k{index}" for index in range(count)]), "50 items"
    ),
    "MAX_PAGE_SIZE": LimitCase(lambda api, count: api.get(f"{CONVERSATION_PATH}/turns?limit={count}"), "1000"),
    "MAX_LAST_MESSAGES": LimitCase(lambda api, count: api.get(f"{CONVERSATION_PATH}/messages?last={count}"), "10000"),
    "MAX_CONTEXT_TOKENS": LimitCase(
        lambda api, count: api.post(f"{CONVERSATION_PATH}/context", json={"max_tokens": count}), "2000000"
    ),
    "MAX_USERS_PER_REQUEST": LimitCase(
        lambda api, count: api.post("/v1/cleanups", json={"idle_seconds": 0, "users": list(map(str, range(count)))}),
        "10000 items",
    ),
    "MAX_TTL_SECONDS": LimitCase(
        lambda api, seconds: api.put(CONVERSATION_PATH, json={"ttl_seconds": seconds}), "3153600000"
    ),
}
