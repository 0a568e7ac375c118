"""Parses docker-compose.yml with Compose, and runs its commands as local processes, without a Docker engine."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.e2e.deployment.traffic import SimulatedUser
from tests.support.api import ApiClient
from tests.support.processes import build_clean_environment, run_psql
from tests.support.stack import find_free_port
from tests.support.waiting import wait_until
from turnkeep_cli.embedded.binaries import find_binary
from turnkeep_cli.embedded.process import Process

REPOSITORY_ROOT = Path(__file__).parents[3]
SECRETS = {
    "POSTGRES_PASSWORD": "p@ss:w/rd?#%41 $HOME",
    "REDIS_PASSWORD": 'r@d:i/s?#%41 "$HOME"',
    "TURNKEEP_API_KEY": "a-configured-api-key",
}


def run_compose_config(directory, variables, override_file=None):
    """Run `docker-compose config` with a .env file made from .env.example and `variables`."""
    shutil.copy(REPOSITORY_ROOT / "docker-compose.yml", directory)
    if override_file:
        shutil.copy(REPOSITORY_ROOT / override_file, directory / "docker-compose.override.yml")
    env = (REPOSITORY_ROOT / ".env.example").read_text()
    for name, value in variables.items():
        env = env.replace(f"\n{name}=\n", f"\n{name}='{value}'\n")
    (directory / ".env").write_text(env)
    command = [find_binary("docker-compose", {"docker-compose": "5.5.1"}), "config", "--format", "json"]
    return subprocess.run(command, cwd=directory, env={"HOME": str(directory)}, capture_output=True, text=True)


@pytest.fixture
def services(tmp_path):
    result = run_compose_config(tmp_path, SECRETS | {"TURNKEEP_MEMORY_MODEL": "extractive"})
    assert result.returncode == 0, result.stderr
    assert result.stderr == ""
    return json.loads(result.stdout.replace("$$", "$"))["services"]


@pytest.mark.parametrize("secret_name", SECRETS)
def test_no_secret_has_a_default(tmp_path, secret_name):
    result = run_compose_config(tmp_path, SECRETS | {secret_name: ""})
    assert result.returncode != 0
    assert f"{secret_name} is missing a value" in result.stderr


def test_only_gateway_port_is_published_on_loopback(services):
    published_ports = [(name, port["host_ip"]) for name in services for port in services[name].get("ports", [])]
    assert published_ports == [("gateway", "127.0.0.1")]


@pytest.mark.parametrize("name", ["gateway", "worker"])
def test_service_can_resolve_the_host_for_a_local_model(services, name):
    assert services[name]["extra_hosts"] == ["host.docker.internal=host-gateway"]


def test_citus_override_registers_each_node_before_it_distributes(tmp_path):
    result = run_compose_config(tmp_path, SECRETS, "docker-compose.citus.yml")
    assert result.stderr == ""
    services = json.loads(result.stdout)["services"]
    node_names = set(re.findall(r"citus_add_node\('([\w-]+)'", " ".join(services["register-nodes"]["command"])))
    assert set(services["register-nodes"]["depends_on"]) == {"postgres", *node_names}
    assert {services[name]["image"] for name in node_names} == {services["postgres"]["image"]}
    assert "register-nodes" in services["migrate"]["depends_on"]
    assert [name for name in services if "ports" in services[name]] == ["gateway"]


async def test_service_commands_and_health_checks_form_working_deployment(services, dedicated_postgres, tmp_path):
    ports = {"5432": dedicated_postgres.port} | {port: find_free_port() for port in ("6379", "8420", "8421")}

    def rewrite_addresses(text):
        text = re.sub(r"\b(postgres|redis)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        return re.sub("|".join(ports), lambda match: str(ports[match[0]]), text)

    search_path = f"{Path(sys.executable).parent}:{find_binary('postgres').parent}"

    def build_environment(service):
        variables = {name: rewrite_addresses(value) for name, value in service["environment"].items()}
        return build_clean_environment() | variables | {"PATH": search_path}

    def run_command(service, command):
        return subprocess.run(map(rewrite_addresses, command), env=build_environment(service)).returncode

    async def wait_until_healthy(service):
        await wait_until(lambda: run_command(service, service["healthcheck"]["test"][1:]) == 0)

    def start_service(service, *options):
        command = [*map(rewrite_addresses, service["command"]), *options]
        stack.enter_context(Process(command, env=build_environment(service), cwd=working_directory))

    working_directory = tmp_path / "container"
    working_directory.mkdir()
    emulate_postgres_image_setup(dedicated_postgres, services["postgres"])
    with ExitStack() as stack:
        start_service(services["redis"], "--bind", "127.0.0.1", "--port", str(ports["6379"]))
        await wait_until_healthy(services["postgres"])
        await wait_until_healthy(services["redis"])
        assert run_command(services["migrate"], services["migrate"]["command"]) == 0
        start_service(services["gateway"])
        start_service(services["worker"])
        async with ApiClient(f"http://127.0.0.1:{ports['8420']}", SECRETS["TURNKEEP_API_KEY"]) as gateway:
            await wait_until_healthy(services["gateway"])
            await SimulatedUser(gateway).verify_lifecycle()
        await wait_until_healthy(services["worker"])


def emulate_postgres_image_setup(postgres, service):
    user, password = (service["environment"][name] for name in ("POSTGRES_USER", "POSTGRES_PASSWORD"))
    run_psql(postgres, f"CREATE ROLE {user} LOGIN PASSWORD '{password}'")
    run_psql(postgres, f"CREATE DATABASE {user} OWNER {user}")
    postgres.stop()
    (postgres.data_directory / "pg_hba.conf").write_text("host all all all scram-sha-256\n")
    postgres.options = dict(flag.removeprefix("--").split("=") for flag in service["command"][1:])
    postgres.start()
