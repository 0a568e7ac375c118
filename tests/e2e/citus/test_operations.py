"""Distributing and migrating a database, an unavailable node, and a rebalance under load."""

import asyncio
import json

from tests.e2e.deployment.traffic import SimulatedUser, start_deployment
from tests.support import citus
from tests.support.api import build_path, build_user_message
from tests.support.stack import open_stack
from tests.support.waiting import wait_until
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.postgres import migrator

GET_NODE_PORT_SQL = """
SELECT nodeport FROM pg_dist_shard_placement
WHERE shardid = get_shard_id_for_distribution_column('turnkeep.users', $1::bytea)
"""
COUNT_SHARDS_SQL = """
SELECT count(*) FROM pg_dist_shard_placement JOIN pg_dist_shard USING (shardid)
WHERE logicalrelid = 'turnkeep.users'::regclass AND (nodename, nodeport) = ($1, $2)
"""
# The size of the coordinator's own copy of the distributed tables.
MEASURE_LOCAL_COPIES_SQL = "SELECT sum(pg_relation_size(logicalrelid)) FROM pg_dist_partition WHERE partmethod = 'h'"


async def list_doctor_codes(stack):
    result = await stack.run_command("doctor", "--json")
    return [finding["code"] for finding in json.loads(result.stdout)["set_up"]]


async def test_a_full_database_is_distributed_with_its_data_and_can_be_migrated(tmp_path, valkey, monkeypatch):
    async with citus.open_undistributed_database() as database_url:
        async with open_stack(tmp_path, database_url, valkey.url) as stack:
            [api] = await start_deployment(stack)
            users = [SimulatedUser(api) for _ in range(4)]
            for user in users:
                await user.append_and_verify_turns(2)
                await user.flush_and_get_context()
            export_before = (await stack.run_command("export", "--tenant", api.tenant.name)).stdout.splitlines()
            rejected_run = await stack.run_command("distribute")
            assert "Stop all gateways and workers" in rejected_run.stderr
            assert "undistributed" in await list_doctor_codes(stack)

        async def try_distribute():  # the killed processes' sessions end asynchronously
            return (await stack.run_command("distribute", "--shards", "2")).exit_code == 0

        await wait_until(try_distribute)
        assert "already distributed" in (await stack.run_command("distribute")).stdout

        *numbered_migrations, routines = migrator.load_migrations()
        later_migration = migrator.Migration(
            "999_later",
            "CREATE TABLE turnkeep.notes (user_id bytea PRIMARY KEY); ALTER TABLE turnkeep.turns ADD note text",
        )
        async with open_stack(tmp_path, database_url, valkey.url) as stack:
            assert await stack.database.fetchval(MEASURE_LOCAL_COPIES_SQL) == 0
            export_after = (await stack.run_command("export", "--tenant", api.tenant.name)).stdout.splitlines()
            assert export_after[1:] == export_before[1:]  # the first line has the time of the export
            assert "cluster" in await list_doctor_codes(stack)
            [api] = await start_deployment(stack)

            monkeypatch.setattr(migrator, "load_migrations", lambda: (*numbered_migrations, later_migration, routines))
            assert await migrator.apply_migrations(stack.database) == ["999_later"]
            assert await stack.database.fetchval(
                "SELECT count(*) = 2 FROM pg_dist_shard WHERE logicalrelid = 'turnkeep.notes'::regclass"
            )
            await SimulatedUser(api).verify_lifecycle()


async def test_an_unavailable_node_affects_only_its_own_users(new_stack):
    stack = await new_stack()
    [api] = await start_deployment(stack)
    _, node_url, *_ = await citus.list_server_urls(stack.environment["TURNKEEP_DATABASE_URL"])
    users_by_is_affected = {}
    while len(users_by_is_affected) < 2:
        user = SimulatedUser(api)
        user_id = UserRef.from_external_id(api.tenant, user.user_id).id
        users_by_is_affected[await stack.database.fetchval(GET_NODE_PORT_SQL, user_id) == node_url.port] = user
    affected_user, other_user = users_by_is_affected[True], users_by_is_affected[False]
    await affected_user.append_and_verify_turns(1)

    async with citus.disconnect_node(node_url):
        path, turn = build_path(affected_user.user_id, "chat"), {"messages": [build_user_message("Hello.")]}
        for _ in range(3):
            *responses, _ = await asyncio.gather(
                api.post(f"{path}/turns", json=turn),
                api.get(f"{path}/messages"),
                api.post(f"{path}/context", json={}),
                api.delete(path),
                other_user.append_and_verify_turns(2),
            )
            assert {response.status_code for response in responses} == {503}
        assert (await other_user.flush_and_get_context())["facts"]
        assert (await api.get("/readyz")).is_success
        assert "node_down" in await list_doctor_codes(stack)

    await affected_user.append_and_verify_turns(1)


async def test_a_node_is_added_and_filled_under_load_with_nothing_lost(new_stack):
    stack = await new_stack()
    database_url = stack.environment["TURNKEEP_DATABASE_URL"]
    *_, node_url = await citus.list_server_urls(database_url)
    node = node_url.host, node_url.port
    async with citus.connect(database_url) as admin:
        await admin.execute("SELECT citus_drain_node($1, $2, 'block_writes')", *node)
        await admin.execute("CALL citus_cleanup_orphaned_resources()")
        await admin.execute("SELECT citus_remove_node($1, $2)", *node)
        [api] = await start_deployment(stack)
        has_rebalanced = asyncio.Event()

        async def chat_until_rebalanced(user_name):
            path, texts = build_path(user_name, "chat"), []

            async def try_append():  # a shard's writes are blocked while its move completes, which can exceed a timeout
                turn = {"messages": [build_user_message(texts[-1])]}
                response = await api.post(f"{path}/turns", json=turn, headers={"Idempotency-Key": texts[-1]})
                assert response.status_code in (200, 201, 503), response.text
                return response.is_success

            while not has_rebalanced.is_set():
                texts.append(f"Message {len(texts)}")
                await wait_until(try_append)
                await asyncio.sleep(0.2)
            assert [turn["messages"][0]["content"] for turn in await api.list_turns(path)] == texts

        async with asyncio.TaskGroup() as tasks:
            for index in range(12):
                tasks.create_task(chat_until_rebalanced(f"user-{index}"))
            await admin.execute("SELECT citus_add_node($1, $2)", *node)
            await admin.execute("SELECT rebalance_table_shards(rebalance_strategy => 'by_shard_count')")
            has_rebalanced.set()
        assert await admin.fetchval(COUNT_SHARDS_SQL, *node) > 0
    await SimulatedUser(api).verify_lifecycle()
