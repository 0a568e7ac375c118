"""An import skips the records of an erased agent."""

import pytest

from tests.integration.cli.transfer.test_import_erasures import erase_before_second_batch
from tests.support.api import USER_PATH, build_path
from tests.support.import_records import build_turn_record, get_user_texts

AGENT_PATH = f"{USER_PATH}/agents/tutor"


@pytest.mark.parametrize("is_erased_during_import", [False, True])
async def test_only_the_erased_agent_is_skipped(
    api, other_api, export_user, import_file, monkeypatch, is_erased_during_import
):
    for agent in ("tutor", "coach"):
        for text in "abc":
            await other_api.append_exchange(text, path=build_path("ann", agent), agent=agent)
        await other_api.request_json("POST", f"{USER_PATH}/memories", {"text": f"Has a {agent}", "agent": agent})
    path = await export_user(other_api)
    if is_erased_during_import:
        erase_before_second_batch(monkeypatch, api, AGENT_PATH)
    else:
        await api.erase_and_wait(AGENT_PATH)

    await import_file(path)
    assert [conversation["id"] for conversation in await api.list_all(f"{USER_PATH}/conversations")] == ["coach"]
    assert await api.list_memory_texts() == ["Has a coach"]
    await import_file(path, "--restore-erased")
    assert get_user_texts(await api.list_turns(build_path("ann", "tutor"))) == ["a", "b", "c"]
    assert await api.list_memory_texts() == ["Has a coach", "Has a tutor"]


async def test_file_without_agents_does_not_restore_a_conversation_of_the_agent(api, write_lines, import_file):
    await api.append_exchange("secret", agent="tutor")
    await api.erase_and_wait(AGENT_PATH)
    assert (await import_file(write_lines(build_turn_record("secret"))))["erased_turns"] == 1
