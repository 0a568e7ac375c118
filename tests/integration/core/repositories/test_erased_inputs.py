"""The cascade reads a bounded number of bytes in each step, and deletes no turn before its inputs are saved."""

from datetime import timedelta

from tests.support.api import USER_PATH, build_path
from turnkeep_core.repositories import erased_inputs
from turnkeep_core.repositories.deletion.cascade import claim_erasures


async def test_erasure_is_deferred_until_all_its_samples_are_saved(new_stack, monkeypatch):
    monkeypatch.setattr(erased_inputs, "_MAX_BYTES", 1)
    stack = await new_stack()
    await stack.start_gateway()
    api = await stack.create_tenant_client()
    for conversation in "abc":
        await api.append_exchange("secret", path=build_path("ann", conversation))
    await api.request_json("DELETE", USER_PATH)

    async with stack.database.open_transaction() as session:
        erasures = await claim_erasures(session, max_erasures=1, cache_lifetime=timedelta())
        ready_counts = [len(await erased_inputs.save_erased_inputs(session, erasures, 100)) for _ in range(3)]
    assert ready_counts == [0, 0, 1]
