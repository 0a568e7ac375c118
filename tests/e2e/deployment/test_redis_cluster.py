import asyncio
from contextlib import ExitStack

import pytest
import redis

from tests.e2e.deployment.traffic import SimulatedUser, start_deployment
from tests.support.stack import find_free_port
from tests.support.waiting import wait_until
from turnkeep.errors import Unavailable
from turnkeep_cli.embedded import Valkey
from turnkeep_core.redis.cache import open_cache
from turnkeep_core.settings import Settings

SLOT_RANGES = [(0, 5460), (5461, 10922), (10923, 16383)]
KEYS = [b"b", b"c", b"a"]  # one for each of SLOT_RANGES


def execute_command(node, *command):
    with redis.from_url(node.url) as client:
        return client.execute_command(*command)


def is_cluster_healthy(nodes):
    return all(execute_command(node, "CLUSTER INFO")["cluster_state"] == "ok" for node in nodes)


@pytest.fixture
def nodes(tmp_path):
    with ExitStack() as stack:
        nodes = []
        for first_slot, last_slot in SLOT_RANGES:
            options = {
                "cluster-enabled": "yes",
                "cluster-port": str(find_free_port()),
                "cluster-require-full-coverage": "no",
            }
            node = stack.enter_context(Valkey(tmp_path / f"node-{first_slot}", find_free_port(), options))
            execute_command(node, "CLUSTER ADDSLOTSRANGE", first_slot, last_slot)
            for peer in nodes:
                execute_command(node, "CLUSTER MEET", "127.0.0.1", peer.port, peer.options["cluster-port"])
            nodes.append(node)
        yield nodes


@pytest.fixture
async def cache(nodes):
    await wait_until(lambda: is_cluster_healthy(nodes))
    async with open_cache(Settings(_env_file=None, cache_url=nodes[0].url)) as cache:
        yield cache


async def wait_for_replies(cache, expected_replies):
    """Each of KEYS is set. The reply is "OK" if its node is reachable, and None if it is not."""

    async def has_expected_replies():
        return [await cache.send_command(key, ("SET", key, 1)) for key in KEYS] == expected_replies

    await wait_until(has_expected_replies)


async def test_node_failure_affects_only_the_keys_of_that_node(nodes, cache):
    await wait_for_replies(cache, [b"OK", b"OK", b"OK"])
    await asyncio.to_thread(nodes[0].kill)  # the node in the URL
    await wait_for_replies(cache, [None, b"OK", b"OK"])

    await cache.purge_keys(set(KEYS[1:]))
    assert [execute_command(node, "DBSIZE") for node in nodes[1:]] == [0, 0]
    with pytest.raises(Unavailable):
        await cache.purge_keys(set(KEYS))

    await asyncio.to_thread(nodes[0].start)
    await wait_for_replies(cache, [b"OK", b"OK", b"OK"])


async def test_purge_and_commands_follow_a_slot_to_another_node(nodes, cache):
    await cache.purge_keys(set(KEYS))  # loads the slot map
    slot, target_id = execute_command(nodes[0], "CLUSTER KEYSLOT", KEYS[1]), execute_command(nodes[2], "CLUSTER MYID")
    execute_command(nodes[2], "CLUSTER SETSLOT", slot, "IMPORTING", execute_command(nodes[1], "CLUSTER MYID"))
    execute_command(nodes[1], "CLUSTER SETSLOT", slot, "MIGRATING", target_id)
    with pytest.raises(Unavailable):  # either node may have the key
        await cache.purge_keys({KEYS[1]})

    for node in reversed(nodes):
        execute_command(node, "CLUSTER SETSLOT", slot, "NODE", target_id)
    execute_command(nodes[2], "SET", KEYS[1], 1)
    await cache.purge_keys({KEYS[1]})
    assert execute_command(nodes[2], "DBSIZE") == 0
    await wait_for_replies(cache, [b"OK", b"OK", b"OK"])


async def test_cache_node_failure_under_load_fails_no_request_and_loses_no_turn(nodes, new_stack):
    gateways = await start_deployment(await new_stack(cache_url=nodes[0].url))
    await wait_until(lambda: is_cluster_healthy(nodes))
    users = [SimulatedUser(*gateways) for _ in range(6)]

    async def generate_load(user):
        while not should_stop:
            await user.append_and_verify_turns(1)

    async def all_nodes_have_keys():
        await SimulatedUser(*gateways).append_and_verify_turns(1)
        return all(execute_command(node, "DBSIZE") for node in nodes)

    should_stop = False
    async with asyncio.TaskGroup() as task_group:
        for user in users:
            task_group.create_task(generate_load(user))
        await wait_until(all_nodes_have_keys)
        await asyncio.to_thread(nodes[1].kill)
        target_counts = [(user, len(user.sent_texts) + 10) for user in users]
        await wait_until(lambda: all(len(user.sent_texts) >= target_count for user, target_count in target_counts))
        await asyncio.to_thread(nodes[1].start)
        await wait_until(all_nodes_have_keys)
        should_stop = True

    for user in users:
        assert await user.get_history(last=10_000) == user.sent_texts
    await asyncio.gather(*(user.erase_and_verify() for user in users))
