import json
import re

import pytest
from redis.asyncio import Redis

from tests.support.api import build_path
from tests.support.commands import run_in_process
from tests.support.provider import ErrorResponse, build_facts_reply
from tests.support.stack import create_database
from tests.support.waiting import wait_until
from turnkeep_cli.embedded import Postgres, Valkey
from turnkeep_core.repositories import jobs


async def run_doctor(stack, *arguments, **options):
    result = await run_in_process(stack, "doctor", "--json", *arguments, **options)
    report = json.loads(result.stdout or "null")
    assert report, result.stderr
    failures = [finding for finding in report["set_up"] + report["user"] if finding["level"] == "failure"]
    assert all(finding["cure"] for finding in failures)
    assert result.exit_code == bool(failures)
    return [{finding["code"]: finding for finding in report[section]} for section in ("set_up", "user")]


def get_failure_codes(findings):
    return {code for code, finding in findings.items() if finding["level"] == "failure"}


async def test_valid_setup_exits_0_even_if_the_user_has_no_data(stack, api):
    result = await run_in_process(stack, "doctor", "--user", "[b]陈\u202e", api=api)
    assert result.exit_code == 0, result.stdout + result.stderr
    for expected_text in (
        "accepts the API key",
        "schema is up to date",
        "1 worker is",
        "Redis is reachable",
        "model memory is reachable",
    ):
        assert expected_text in result.stdout
    assert "cache server" not in result.stdout
    assert "User [b]陈\\u202e\n  WARN  No turn is stored" in result.stdout


async def test_checks_run_with_only_a_gateway_url_and_an_admin_key(stack, api):
    await api.append_exchange("hello")
    unset_settings = dict.fromkeys(("database_url", "redis_url", "model", "memory_model"), "")
    setup_findings, user_findings = await run_doctor(stack, "--user", "ann", "--model", api=api, **unset_settings)
    assert get_failure_codes(setup_findings) == set()
    assert "workers" in setup_findings
    assert "summary_not_due" in user_findings
    assert re.search(
        r"model-labelled conversations: precision \d+%, recall \d+%", setup_findings["model_score"]["text"]
    )


async def test_app_key_diagnoses_a_user_and_reports_the_backlog_as_unchecked(stack, api):
    app_client = await stack.create_client(await stack.create_key(api.tenant, "app"))
    setup_findings, user_findings = await run_doctor(
        stack, "--user", "ann", api=app_client, database_url="", model="", memory_model=""
    )
    assert "backlog_unchecked" in setup_findings
    assert list(user_findings) == ["nothing_stored"]


async def test_shared_user_id_is_reported_without_the_user_option(stack, api):
    await api.append_exchange("hello", path=build_path("undefined", "chat"))
    setup_findings, _ = await run_doctor(stack, "--tenant", api.tenant.name, model="", memory_model="")
    assert "'undefined'" in setup_findings["shared_user_id"]["text"]


async def test_unknown_tenant_is_rejected(stack):
    result = await run_in_process(stack, "doctor", "--tenant", "misspelt")
    assert result.exit_code == 1
    assert "No tenant is named 'misspelt'" in result.stderr


async def test_unknown_api_key_is_reported_as_a_failure(stack):
    _, user_findings = await run_doctor(stack, "--user", "ann", api_key="wrong", model="", memory_model="")
    assert get_failure_codes(user_findings) == {"key_unknown"}


async def test_model_option_scores_the_configured_model(stack, provider):
    provider.extraction.responder = lambda call: build_facts_reply()
    setup_findings, _ = await run_doctor(stack, "--model")
    assert re.search(
        r"Extraction by memory, .* recall \d% \(2 true positives, 0 false positives",  # the rules add 2 requests
        setup_findings["model_score"]["text"],
    )
    assert provider.extraction.calls
    assert "model_missed" in setup_findings


async def test_missing_worker_and_model_outage_are_reported(new_stack, provider):
    stack = await new_stack(scripted=True)
    await stack.start_gateway()
    api = await stack.create_tenant_client()
    await api.append_exchange("Call me Ann.")
    setup_findings, user_findings = await run_doctor(stack, "--user", "ann", api=api, model="", memory_model="")
    assert get_failure_codes(setup_findings) == {"no_worker"}
    assert get_failure_codes(user_findings) == {"no_worker"}

    provider.start_outage(ErrorResponse(401))
    worker = stack.start_worker()

    async def list_job_failures():
        return (await api.request_json("GET", "/v1/jobs"))["failures"]

    await wait_until(list_job_failures)
    setup_findings, user_findings = await run_doctor(stack, "--user", "ann", api=api)
    assert get_failure_codes(setup_findings) == {"model_failing", "job_failing"}
    assert get_failure_codes(user_findings) == {"job_failing"}
    assert "TURNKEEP_MODEL_API_KEY" in user_findings["job_failing"]["text"]

    worker.stop()
    assert await jobs.list_worker_models(stack.database) == []


async def test_misconfigured_servers_are_reported(stack, api, postgres, tmp_path):
    url = await create_database(postgres.url)
    database_name = url.rpartition("/")[2]
    await stack.database.execute(f"ALTER DATABASE {database_name} SET synchronous_commit = off")
    await stack.database.execute(f"ALTER DATABASE {database_name} SET default_transaction_read_only = on")
    invalid_settings = {"database_url": url, "database_connections": 100_000, "cache_url": f"unix://{tmp_path}/none"}
    setup_findings, _ = await run_doctor(
        stack, url=api.url, api_key="wrong", model="", memory_model="", **invalid_settings
    )
    assert get_failure_codes(setup_findings) == {"unmigrated", "not_durable", "read_only", "cache_down", "key_refused"}
    assert "few_connections" in setup_findings


async def test_unreachable_servers_are_reported(stack, provider, tmp_path):
    unreachable_urls = {"database_url": f"postgresql:///none?host={tmp_path}", "redis_url": f"unix://{tmp_path}/none"}
    invalid_gateway_url = f"{stack.url}/elsewhere"
    setup_findings, user_findings = await run_doctor(
        stack, "--user", "ann", url=invalid_gateway_url, model="", memory_model="", **unreachable_urls
    )
    assert get_failure_codes(setup_findings) == {"postgres_down", "redis_down", "gateway_down"}
    assert user_findings == {}


async def test_disabled_fsync_is_a_failure_except_on_neon(stack, tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres"), options={"fsync": "off"}) as server:
        settings = {"model": "", "memory_model": ""}
        non_neon_findings, _ = await run_doctor(stack, database_url=server.url, **settings)
        neon_url = f"{server.url}?options=-c%20neon.timeline_id%3D0123abcd"
        neon_findings, _ = await run_doctor(stack, database_url=neon_url, **settings)
    assert get_failure_codes(non_neon_findings) == {"not_durable", "unmigrated"}
    assert get_failure_codes(neon_findings) == {"unmigrated"}


@pytest.mark.parametrize(
    ("options", "denied_commands", "expected_code", "expected_text"),
    [
        ({"save": "3600 1"}, [], "cache_persistent", "writes RDB snapshots, so"),
        ({"appendonly": "yes"}, [], "cache_persistent", "writes an append-only file, so"),
        ({"appendonly": "yes"}, ["-config"], "cache_persistent", "writes an append-only file, so"),
        ({"save": "3600 1"}, ["-config", "-info"], "persistence_unchecked", "does not report"),
    ],
)
async def test_cache_persistence_is_reported(
    stack, tmp_path_factory, options, denied_commands, expected_code, expected_text
):
    with Valkey(tmp_path_factory.mktemp("valkey"), options=options) as server:
        async with Redis.from_url(server.url) as client:
            await client.execute_command("ACL", "SETUSER", "default", *denied_commands)
        setup_findings, _ = await run_doctor(stack, redis_url=server.url, model="", memory_model="")
    assert "redis" in setup_findings
    assert expected_text in setup_findings[expected_code]["text"]
