"""The event of an erasure that is replayed after a restore. The stored data represents the backup."""

from datetime import UTC, datetime
from uuid import uuid4

import msgspec
import pytest

from tests.support.api import CONVERSATION_PATH
from tests.support.waiting import wait_until
from turnkeep_core.repositories import erasures

IS_FINISHED_SQL = "SELECT finished_at IS NOT NULL FROM turnkeep.erasures WHERE id = $1"


async def restore_erased_turn(api, path):
    """Return a receipt for `path` that the database lacks, and that covers its only turn."""
    receipt = await api.erase_and_wait(path)
    await api.append_exchange("Hello.")
    return receipt | {"id": str(uuid4()), "target": receipt["target"] | {"cutoff": datetime.now(UTC).isoformat()}}


async def replay_and_wait(stack, api, document, record_type=erasures.Receipt):
    record = msgspec.convert(document, record_type)
    await erasures.replay_erasure(stack.database, api.tenant, record)
    await wait_until(lambda: stack.database.fetchval(IS_FINISHED_SQL, record.id))


@pytest.mark.parametrize("path", [CONVERSATION_PATH, f"{CONVERSATION_PATH}/turns/1"])
async def test_a_replayed_receipt_names_the_stored_conversation(stack, api, endpoint, path):
    receipt = await restore_erased_turn(api, path)
    await endpoint.create_webhook(api)
    await replay_and_wait(stack, api, receipt)
    assert [data["conversation"] for data in await endpoint.collect_data("erasure.completed")] == ["chat"]


async def test_a_replayed_cleanup_does_not_report_a_conversation_that_it_keeps(stack, api, endpoint):
    receipt = await restore_erased_turn(api, CONVERSATION_PATH)
    await api.append_exchange("This turn continues the conversation after the restore.")
    await endpoint.create_webhook(api)
    await replay_and_wait(stack, api, receipt | {"reason": "cleanup"}, erasures.CleanupRecord)
    assert await endpoint.collect_data("erasure.completed") == []
