"""Reproduces each cause of missing memory, and checks the finding that the diagnosis route returns."""

import json
import re

import pytest

from tests.support.api import (
    CONVERSATION_PATH,
    USER_PATH,
    build_assistant_message,
    build_path,
    build_tool_call_message,
    build_tool_result,
    build_user_message,
)
from tests.support.commands import run_in_process
from tests.support.dead_letters import create_dead_letter
from tests.support.provider import build_facts_reply
from tests.support.stored_rows import open_lock_transaction
from tests.support.time_travel import advance_time
from tests.support.waiting import wait_until


async def fetch_findings(api, user_path=USER_PATH, **query):
    return {finding["code"]: finding for finding in await api.list_all(f"{user_path}/diagnosis", **query)}


async def test_user_with_complete_memory_has_only_the_stored_finding(api, provider):
    provider.extraction.responder = lambda call: build_facts_reply(("name", "Ann", "Call me Ann."))
    await api.update_settings(summary_every=1)
    await api.append_exchange("Call me Ann.")
    await api.flush_user()
    findings = await fetch_findings(api)
    assert list(findings) == ["stored"]
    assert "2 messages, 1 fact, 0 memories and a summary through turn 1" in findings["stored"]["text"]


async def test_nothing_stored_suggests_a_gateway_bypass_or_an_incorrect_id(api):
    assert "bypassing the gateway" in (await fetch_findings(api))["nothing_stored"]["cure"]
    await api.append_exchange("hello")
    assert "the user 'ann' exists" in (await fetch_findings(api, build_path("Ann")))["nothing_stored"]["cure"]
    suggested_fix = (await fetch_findings(api, build_path("bob")))["nothing_stored"]["cure"]
    assert "Other users are stored" in suggested_fix
    assert "bypassing the gateway" in suggested_fix
    assert (
        "The user has other conversations"
        in (await fetch_findings(api, conversation="other"))["nothing_stored"]["cure"]
    )


QUESTION, REPLY = build_user_message("hello"), build_assistant_message("Noted.")


@pytest.mark.parametrize("summary_every", [1, 5])
@pytest.mark.parametrize(
    "turns",
    [
        pytest.param([[QUESTION, REPLY]], id="one request"),
        pytest.param([[QUESTION], [REPLY]], id="two requests"),
        pytest.param([[QUESTION, build_tool_call_message("a")], [build_tool_result("a"), REPLY]], id="tool round"),
    ],
)
async def test_conversations_with_one_question_are_reported_first_as_new_conversation_ids(api, turns, summary_every):
    await api.update_settings(summary_every=summary_every)
    for index in range(3):
        for messages in turns:
            await api.append_turn(*messages, path=build_path("ann", f"chat-{index}"))
    codes = list(await fetch_findings(api))
    assert codes[0] == "new_conversation_ids"
    assert "summary_not_due" not in codes
    await api.append_exchange("hello again", path=build_path("ann", "chat-0"))
    assert "new_conversation_ids" not in await fetch_findings(api)


async def test_user_with_a_new_conversation_id_for_each_turn_is_not_reported_as_shared(stack, api):
    for index in range(20):
        await api.append_exchange("hello", path=build_path("ann", str(index)))
    assert "shared_user_id" not in await fetch_findings(api)

    result = await run_in_process(stack, "doctor", "--tenant", api.tenant.name, "--json", model="", memory_model="")
    tenant_codes = [finding["code"] for finding in json.loads(result.stdout)["set_up"]]
    assert "new_conversation_ids" in tenant_codes
    assert "shared_user_id" not in tenant_codes


async def test_disabled_memory_is_reported_first_and_without_its_symptoms(api):
    await api.request_json("PATCH", USER_PATH, {"memory_enabled": False})
    await api.append_exchange("hello")
    await api.flush_user()
    assert list(await fetch_findings(api)) == ["memory_disabled", "stored", "summary_not_due"]


async def test_jobs_that_are_not_due_are_reported(api):
    await api.append_exchange("hello")
    await api.append_exchange("hello again")
    findings = await fetch_findings(api)
    assert re.search("requires 5 turns .* has 2", findings["summary_not_due"]["text"])
    assert "will be extracted from 2 turns" in findings["facts_not_due"]["text"]
    await api.flush_user()
    assert (await fetch_findings(api)).keys() == {"stored", "summary_not_due", "nothing_learnt"}


async def test_temporary_conversation_is_reported(api):
    await api.append_exchange("Call me Ann.", tier="temporary")
    assert "temporary" in await fetch_findings(api)


async def test_dead_letter_is_reported_instead_of_an_empty_profile(api, provider):
    await create_dead_letter(api, provider)
    findings = await fetch_findings(api)
    assert "extract job skipped turn 1 of 'chat'" in findings["dead_letter"]["text"]
    assert "nothing_learnt" not in findings


async def test_running_job_is_reported_as_in_progress_and_then_as_overdue(stack, api, provider):
    gate = provider.extraction.hold_calls()
    await api.append_exchange("Call me Ann.")
    await gate.wait_for_calls()
    assert "under_way" in await fetch_findings(api)
    await stack.database.execute(
        "UPDATE turnkeep.outbox_events SET due_at = now() - interval '1 hour' WHERE tenant_id = $1", api.tenant.id
    )
    assert "The oldest has been due for 60 minutes" in (await fetch_findings(api))["backlog_late"]["text"]


async def test_erased_finding_identifies_the_receipt(api):
    await api.append_exchange("hello")
    receipt = await api.erase_and_wait(USER_PATH)
    findings = await fetch_findings(api, conversation="chat")
    assert list(findings) == ["erased"]
    assert receipt["id"] in findings["erased"]["text"]


async def test_erasure_of_an_agent_is_reported_only_for_its_conversations(api):
    await api.append_exchange("hello")
    await api.append_exchange("hello", path=build_path("ann", "lesson"), agent="tutor")
    await api.erase_and_wait(f"{USER_PATH}/agents/tutor")
    assert "An agent's conversations" in (await fetch_findings(api, conversation="lesson"))["erased"]["text"]
    assert "erased" not in await fetch_findings(api, conversation="chat")
    assert "expired" not in await fetch_findings(api)


async def test_pending_erasure_of_an_agent_is_reported(stack, api):
    await api.append_exchange("hello", agent="tutor")
    async with open_lock_transaction(stack.database) as session:
        await session.execute("LOCK turnkeep.cleanups IN EXCLUSIVE MODE")  # blocks each deletion step
        await api.request_json("DELETE", f"{USER_PATH}/agents/tutor")
        assert list(await fetch_findings(api, conversation="chat")) == ["erased"]


async def test_a_different_name_for_each_agent_does_not_indicate_a_shared_user_id(api, provider):
    for name in ("Ann", "Merlin", "Zorro"):
        provider.extraction.enqueue(build_facts_reply(("name", name, f"Call me {name}.")))
        await api.append_exchange(f"Call me {name}.", path=build_path("ann", name), agent=f"agent of {name}")
        await api.flush_user()
    assert await api.list_memory_texts() == ["Ann", "Merlin", "Zorro"]
    assert "shared_user_id" not in await fetch_findings(api)


async def test_expiry_is_reported_while_rows_remain_and_is_a_possible_cause_after_the_sweep(stack, api, provider):
    provider.extraction.responder = lambda call: build_facts_reply(("name", "Ann", "Call me Ann."))
    await api.append_exchange("Call me Ann.")
    await api.flush_user()
    await api.append_exchange("hello", path=build_path("ann", "unexpired"))
    await api.append_exchange("hello", path=build_path("bob", "chat"))
    for path in (CONVERSATION_PATH, build_path("bob", "chat")):
        await api.request_json("PUT", path, {"ttl_seconds": 1})
    is_swept_sql = "SELECT NOT EXISTS (SELECT 1 FROM turnkeep.users WHERE tenant_id = $1 AND external_id = 'bob')"
    await wait_until(lambda: stack.database.fetchval(is_swept_sql, api.tenant.id))

    assert list(await fetch_findings(api, conversation="chat")) == ["expired"]
    assert "expired" in await fetch_findings(api)
    assert "expired" not in await fetch_findings(api, conversation="unexpired")
    assert "or the data expired" in (await fetch_findings(api, build_path("bob")))["nothing_stored"]["text"]


async def test_turns_older_than_max_age_are_reported_as_expired(stack, api):
    await api.update_settings(max_age_seconds=7200)
    await api.append_exchange("hello")
    await api.flush_user()
    await advance_time(stack.database, api.tenant, hours=1.5)
    await api.append_exchange("hello again")
    assert "expired" not in await fetch_findings(api)
    await api.flush_user()
    await advance_time(stack.database, api.tenant, hours=1)
    assert "older than 2 hours" in (await fetch_findings(api))["expired"]["text"]


async def test_turns_that_exceed_the_token_budget_are_reported(api):
    for _ in range(3):
        await api.append_exchange("word " * 30)
    assert "cut_by_budget" not in await fetch_findings(api)
    await api.update_settings(context_tokens=50)
    assert "the prompt omits 2 turns." in (await fetch_findings(api))["cut_by_budget"]["text"]


async def test_summary_that_exceeds_the_token_budget_is_reported_and_remains_readable(api, provider):
    provider.summary.responder = lambda call: "Ann said hello."
    assert await api.request_json("GET", f"{CONVERSATION_PATH}/summary") == {"summary": None}
    await api.update_settings(summary_every=1, context_tokens=20)
    await api.append_exchange("hello")
    await api.flush_user()
    assert "the summary" in (await fetch_findings(api))["cut_by_budget"]["text"]
    assert await api.request_json("GET", f"{CONVERSATION_PATH}/summary") == {
        "summary": {"text": "Ann said hello.", "through": 1}
    }
    await api.request_json("DELETE", f"{CONVERSATION_PATH}/turns/1")
    assert await api.request_json("GET", f"{CONVERSATION_PATH}/summary") == {"summary": None}


async def test_each_indicator_of_a_shared_user_id_is_reported(api, provider):
    await api.append_exchange("hello", path=build_path("undefined", "chat"))
    assert "placeholder" in (await fetch_findings(api, build_path("undefined")))["shared_user_id"]["text"]

    for name in ("Ann", "Bob", "Cai"):
        assert "shared_user_id" not in await fetch_findings(api)
        provider.extraction.enqueue(build_facts_reply(("name", name, f"Call me {name}.")))
        await api.append_exchange(f"Call me {name}.")
        await api.flush_user()
    assert "3 different names" in (await fetch_findings(api))["shared_user_id"]["text"]

    for index in range(20):
        await api.append_exchange("hello", path=build_path("web", str(index)))
    await api.append_exchange("hello again", path=build_path("web", "19"))
    finding = (await fetch_findings(api, build_path("web")))["shared_user_id"]
    assert "20 of the newest 22 conversations" in finding["text"]
    assert "erase" not in finding["cure"]
