import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.e2e.deployment.launcher import Launcher, is_gateway_ready
from tests.e2e.deployment.traffic import SimulatedUser
from tests.support.processes import filter_running, list_descendants
from tests.support.stack import create_database, find_free_port
from tests.support.waiting import wait_until
from turnkeep_cli.embedded.discovery import find_local_server
from turnkeep_core.postgres.database import open_database
from turnkeep_core.settings import Settings


class TestRunningServer:
    @pytest.fixture(scope="class")
    @classmethod
    def launcher(cls, tmp_path_factory):
        return Launcher(tmp_path_factory.mktemp("home"))

    @pytest.fixture(scope="class")
    @classmethod
    async def server(cls, launcher):
        async with launcher.start_server("--data-dir", "my data") as server:
            yield server

    async def test_uses_and_reports_extractive_memory_without_model(self, server):
        assert "extractive (no model" in server.log_path.read_text()
        await SimulatedUser(server.gateway).verify_lifecycle()

    @pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
    def test_printed_curl_command_succeeds(self, server):
        command = re.search(r"curl (\\\n|.)+", server.log_path.read_text())[0]
        response_body = subprocess.check_output(command, shell=True, env={"PATH": os.environ["PATH"]})
        assert b'"seq":1' in response_body

    def test_api_key_file_is_readable_only_by_owner(self, server, launcher):
        key_file = launcher.home_directory / "my data/api-key"
        assert key_file.read_text().strip() == server.api_key
        assert stat.S_IMODE(key_file.stat().st_mode) == 0o600

    def test_only_gateway_listens_on_tcp(self, server, launcher):
        processes = list_descendants(server.process.pid)
        connections = [connection for process in processes for connection in list_connections(process)]
        addresses = {connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN}
        assert addresses == {("127.0.0.1", launcher.port)}

    def test_is_discoverable_by_other_commands(self, server, launcher, monkeypatch):
        monkeypatch.setenv("XDG_STATE_HOME", launcher.env["XDG_STATE_HOME"])
        local_server = find_local_server()
        assert local_server.url == f"http://127.0.0.1:{launcher.port}"
        assert local_server.api_key == server.api_key

    async def test_second_instance_cannot_use_same_data_directory(self, server, launcher):
        result = launcher.run_command("up", "--data-dir", "my data", "--port", find_free_port())
        assert result.returncode == 1
        assert re.search(r"my data is in use.*--data-dir", result.stderr)
        assert await is_gateway_ready(server.gateway)

    async def test_killed_processes_are_restarted(self, server):
        user = SimulatedUser(server.gateway)
        await user.append_and_verify_turns(1)
        for supervisor in psutil.Process(server.process.pid).children():
            [child] = supervisor.children()
            child.kill()
        await wait_until(lambda: server.log_path.read_text().count("was restarted") >= 4)
        await wait_until(lambda: is_gateway_ready(server.gateway))
        assert await user.get_history() == user.sent_texts
        await SimulatedUser(server.gateway).verify_lifecycle()


def list_connections(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


async def test_any_stop_signal_terminates_all_processes_and_preserves_data_and_api_key(launcher):
    api_keys, processes, sent_texts = set(), [], []
    for stop_signal, expected_exit_code in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 0), (signal.SIGTERM, 0)]:
        # Restart immediately: after SIGKILL, the previous instance's child processes are still shutting down.
        async with launcher.start_server() as server:
            assert not filter_running(processes)
            user = SimulatedUser(server.gateway)
            user.user_id, user.sent_texts = "ada", sent_texts
            await user.append_and_verify_turns(1)
            api_keys.add(server.api_key)
            processes = list_descendants(server.process.pid)
            os.killpg(server.process.pid, stop_signal)  # signal the process group, as a terminal does
            assert server.process.wait() == expected_exit_code
            assert "Traceback" not in server.log_path.read_text()
    assert not filter_running(processes)
    assert len(api_keys) == 1
    assert len(sent_texts) == 3


async def test_uses_configured_servers_and_api_key(launcher, postgres, valkey, tmp_path):
    urls = f"TURNKEEP_DATABASE_URL={await create_database(postgres.url)}\nTURNKEEP_REDIS_URL={valkey.url}"
    (tmp_path / ".env").write_text(urls)
    async with launcher.start_server(TURNKEEP_API_KEY="configured-api-key") as server:
        await SimulatedUser(server.gateway).append_and_verify_turns(1)
        assert "configured-api-key" not in server.log_path.read_text()
    assert {file.suffix for file in (tmp_path / "data/turnkeep").iterdir()} == {".lock"}


async def test_gateway_is_restarted_until_database_is_available(launcher, postgres, valkey):
    database_url = await create_database(postgres.url)
    database_name = database_url.rpartition("/")[2]
    async with (
        launcher.start_server(TURNKEEP_DATABASE_URL=database_url, TURNKEEP_REDIS_URL=valkey.url) as server,
        open_database(Settings(database_url=postgres.url)) as database,
    ):
        await database.execute(f"ALTER DATABASE {database_name} ALLOW_CONNECTIONS false")
        [gateway] = [process for process in list_descendants(server.process.pid) if "gateway" in process.cmdline()]
        gateway.kill()
        await wait_until(lambda: server.log_path.read_text().count("gateway` exited and was restarted") >= 2)
        await database.execute(f"ALTER DATABASE {database_name} ALLOW_CONNECTIONS true")
        await wait_until(lambda: is_gateway_ready(server.gateway))


def test_startup_failure_stops_all_processes_and_reports_cause(launcher):
    result = launcher.run_command("up", "--port", launcher.port, TURNKEEP_CACHE_URL="redis://localhost:not-a-port")
    assert result.returncode == 1
    assert re.search(r"(?s)TURNKEEP_CACHE_URL.*Stopped all processes", result.stderr)
    assert not (launcher.home_directory / "data/turnkeep/postgres/data/postmaster.pid").exists()


def test_port_in_use_error_suggests_port_option(launcher):
    with socket.create_server(("127.0.0.1", launcher.port)):
        result = launcher.run_command("up", "--port", launcher.port)
    assert result.returncode == 1
    assert re.search(rf"port {launcher.port}: Address already in use.*--port", result.stderr)


def test_download_error_reports_cause_and_suggests_mirror(launcher, tmp_path):
    # Not in `tmp_path`: under root, XDG_CACHE_HOME is ignored if the server user cannot traverse it.
    with tempfile.TemporaryDirectory(dir="/tmp") as cache_directory:
        Path(cache_directory).chmod(0o755)
        mirror_url = (tmp_path / "empty-mirror").as_uri()
        result = launcher.run_command(
            "up", "--port", launcher.port, XDG_CACHE_HOME=cache_directory, CONDA_CHANNEL_ALIAS=mirror_url
        )
        assert not list(Path(cache_directory).rglob("complete"))
    assert result.returncode == 1
    assert re.search(r"(?s)Downloading.*Could not download.*empty-mirror.*CONDA_CHANNEL_ALIAS", result.stderr)
    assert "Traceback" not in result.stderr
