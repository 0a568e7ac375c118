import pytest

from tests.support.api import build_path
from tests.support.commands import run_in_process
from turnkeep.errors import Unavailable
from turnkeep_core.application import rebuild
from turnkeep_core.repositories import rebuild as rebuild_repository

CONVERSATION_COUNT = 3


@pytest.fixture
def run_rebuild(stack, api):
    return lambda *arguments: run_in_process(stack, "rebuild", *arguments, "--tenant", api.tenant.name)


@pytest.fixture
async def reset_ids(api, run_rebuild, monkeypatch):
    """Stop a rebuild of the index after its first page. The result lists the conversations that have been queued."""
    for number in range(CONVERSATION_COUNT):
        await api.append_exchange("Hello", path=build_path("ann", f"chat-{number}"))
    await api.flush_user()
    conversation_ids, failures = [], [Unavailable("PostgreSQL is unavailable.")]
    reset_watermarks = rebuild_repository.reset_watermarks

    async def record_reset(session, tenant_id, conversation, jobs):
        if conversation_ids and failures:
            raise failures.pop()
        conversation_ids.append(conversation.id)
        await reset_watermarks(session, tenant_id, conversation, jobs)

    monkeypatch.setattr(rebuild, "_PAGE_SIZE", 1)
    monkeypatch.setattr(rebuild_repository, "reset_watermarks", record_reset)
    assert (await run_rebuild("index", "--yes")).exit_code == 1
    return conversation_ids


async def test_stopped_rebuild_resumes_once_and_queues_each_conversation_once(run_rebuild, reset_ids):
    result = await run_rebuild("index", "--yes")
    assert result.exit_code == 0, result.stderr
    assert "Conversations: 2." in result.stdout
    assert len(reset_ids) == len(set(reset_ids)) == CONVERSATION_COUNT
    assert "Conversations: 3." in (await run_rebuild("index")).stdout


@pytest.mark.usefixtures("reset_ids")
async def test_checkpoint_does_not_apply_to_a_restart_or_another_scope(run_rebuild):
    for arguments in (["index", "--restart"], ["summaries"], ["index", "--user", "ann"]):
        assert "Conversations: 3." in (await run_rebuild(*arguments)).stdout
    assert "Conversations: 2." in (await run_rebuild("index")).stdout
