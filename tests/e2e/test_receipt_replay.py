"""Replaying receipts repeats erasures in a database that was restored from an earlier backup."""

import asyncio
import secrets

from tests.integration.memories.conftest import MemoryScript
from tests.integration.memories.helpers import (
    ALLERGY,
    DOG,
    build_prompt_text,
    get_memory_path,
    rebuild_memories,
    state_memories,
)
from tests.integration.workers.deletion.test_cleanups import create_cleanup, wait_for_cleanup
from tests.support.api import CONVERSATION_PATH, build_path, get_contents
from tests.support.stack import create_database
from tests.support.traces import find_stores_containing
from tests.support.waiting import wait_until
from turnkeep_cli.embedded.binaries import find_binary
from turnkeep_core.repositories import api_keys, erasures


async def run_binary(name, *arguments):
    process = await asyncio.create_subprocess_exec(find_binary(name), *arguments)
    assert await process.wait() == 0


async def test_replay_erases_restored_data_and_preserves_later_writes(new_stack, postgres, tmp_path):
    marker = f"marker{secrets.randbelow(10**9):09}"
    backup_path, receipts_path = tmp_path / "backup", tmp_path / "receipts.jsonl"
    original_stack = await new_stack()
    original_stack.start_worker()
    await original_stack.start_gateway()
    api = await original_stack.create_tenant_client()
    erased_tenant_api = await original_stack.create_tenant_client()
    for seq in range(1, 6):
        await api.append_exchange(f"Remember that {marker} is mine." if seq == 3 else f"question {seq}")
    for user in (marker, "cy", "returning", "idle"):
        await api.append_exchange(marker, path=build_path(user, "chat"))
    await api.append_exchange("an earlier message", path=build_path("continued", "chat"))
    await api.request_json("PUT", f"{build_path('dee')}/facts/locker", {"value": marker})
    for conversation in ("chat", "continued"):
        await api.append_exchange(marker, path=build_path("eve", conversation), agent="tutor")
    await api.append_exchange("a shared message", path=build_path("eve", "shared"))
    await api.request_json("POST", f"{build_path('eve')}/memories", {"text": marker, "agent": "tutor"})
    revoked_key = await original_stack.create_key(api.tenant)
    await erased_tenant_api.append_exchange(marker)
    await api.flush_user()
    original_url = original_stack.environment["TURNKEEP_DATABASE_URL"]
    await run_binary("pg_dump", "--format=custom", f"--file={backup_path}", original_url)

    for path in (
        f"{CONVERSATION_PATH}/turns/3",
        build_path(marker),
        build_path("cy", "chat"),
        build_path("returning"),
        f"{build_path('dee')}/facts/locker",
        f"{build_path('eve')}/agents/tutor",
    ):
        await api.erase_and_wait(path)
    await wait_for_cleanup(api, await create_cleanup(api, idle_seconds=0, users=["idle", "continued"], dry_run=False))
    await erasures.erase_tenant(original_stack.database, erased_tenant_api.tenant)
    await api_keys.revoke_key(original_stack.database, revoked_key)
    receipts_jsonl = (await original_stack.run_command("receipts", "export")).stdout
    assert marker not in receipts_jsonl
    receipts_path.write_text(receipts_jsonl)

    restored_url = await create_database(postgres.url)
    await run_binary("pg_restore", f"--dbname={restored_url}", backup_path)
    restored_stack = await new_stack(database_url=restored_url)
    await restored_stack.start_gateway()
    api = await restored_stack.create_client(api.key)
    assert marker in str(await api.get_context())
    for user in ("returning", "continued"):
        await api.append_exchange("a later message", path=build_path(user, "chat"))
    await api.append_exchange("a later message", path=build_path("eve", "continued"))

    assert "Replayed 9." in (await restored_stack.run_command("receipts", "replay", receipts_path)).stdout
    assert marker not in str(await api.get_context())
    assert marker not in str(await api.list_facts(build_path("dee")))
    assert marker not in str(await api.list_all("/v1/users"))
    assert marker not in (await api.get(f"{build_path('eve')}/export")).text
    restored_stack.start_worker()

    async def is_marker_deleted():
        return not await find_stores_containing(restored_stack, marker)

    await wait_until(is_marker_deleted)
    assert [turn["seq"] for turn in await api.list_turns()] == [1, 2, 4, 5]
    assert get_contents(await api.get_messages(build_path("returning", "chat"))) == ["a later message", "Noted."]
    assert len(await api.list_turns(build_path("continued", "chat"))) == 2
    for conversation in ("continued", "shared"):
        assert len(await api.list_turns(build_path("eve", conversation))) == 1
    assert all(receipt["requested_by"] for receipt in await api.list_all("/v1/erasures"))
    assert (await (await restored_stack.create_client(revoked_key)).get("/v1/users")).status_code == 401
    second_replay = await restored_stack.run_command("receipts", "replay", receipts_path)
    assert "Replayed 0. 9 were already in the database" in second_replay.stdout


async def test_replay_deletes_restored_memories_permanently(new_stack, postgres, provider, tmp_path):
    backup_path, receipts_path = tmp_path / "backup", tmp_path / "receipts.jsonl"
    bob_path = build_path("bob")
    MemoryScript(provider)
    original_stack = await new_stack(scripted=True)
    original_stack.start_worker()
    await original_stack.start_gateway()
    api = await original_stack.create_tenant_client()
    await state_memories(api, f"{ALLERGY} {DOG}")
    await api.append_exchange(DOG, path=build_path("bob", "chat"))
    await api.request_json("POST", f"{bob_path}/memories", {"text": ALLERGY})
    await api.flush_user(bob_path)
    original_url = original_stack.environment["TURNKEEP_DATABASE_URL"]
    await run_binary("pg_dump", "--format=custom", f"--file={backup_path}", original_url)
    receipts = [await api.erase_and_wait(path) for path in (await get_memory_path(api, DOG), f"{bob_path}/memories")]
    receipts_path.write_text((await original_stack.run_command("receipts", "export")).stdout)

    restored_url = await create_database(postgres.url)
    await run_binary("pg_restore", f"--dbname={restored_url}", backup_path)
    restored_stack = await new_stack(scripted=True, database_url=restored_url)
    restored_stack.start_worker()
    await restored_stack.start_gateway()
    api = await restored_stack.create_client(api.key, api.tenant)

    async def list_stored_texts():
        return [row["value"].decode() for row in await restored_stack.database.fetch("TABLE turnkeep.statements")]

    assert len(await list_stored_texts()) == 4
    assert "Replayed 2." in (await restored_stack.run_command("receipts", "replay", receipts_path)).stdout
    assert await api.list_memory_texts() == [ALLERGY]
    for receipt in receipts:
        await api.wait_for_receipt(receipt)
    assert await list_stored_texts() == [ALLERGY]
    await rebuild_memories(restored_stack, api)
    assert await list_stored_texts() == [ALLERGY]
    for user in ("ann", "bob"):
        assert "Biscuit" not in await build_prompt_text(api, "What is my dog named?", build_path(user, "new"))
