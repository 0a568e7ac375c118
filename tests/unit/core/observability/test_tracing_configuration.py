"""Which of OpenTelemetry's variables turn tracing on."""

import os
import sys
from unittest.mock import patch

import pytest
from structlog.testing import capture_logs

from turnkeep_core.common.batching import Batcher
from turnkeep_core.observability import tracing
from turnkeep_core.observability.tracing.configuration import create_tracer_provider
from turnkeep_core.postgres.batching import create_query_batcher

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ, clear=True):
        yield os.environ
    tracing.stop_tracing()


@pytest.mark.parametrize(
    ("variables", "expected_state"),
    [
        ({}, False),
        ({"OTEL_SERVICE_NAME": "memory"}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, False),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, False),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, False),
        (ENDPOINT, True),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:4318/v1/traces"}, True),
        ({"OTEL_TRACES_EXPORTER": "console"}, True),
    ],
)
def test_variables_turn_tracing_on(environment, variables, expected_state):
    environment.update(variables)
    tracing.start_tracing("test")
    assert tracing.is_enabled() == expected_state


def test_dotenv_file_turns_tracing_on(tmp_path):
    (tmp_path / ".env").write_text("OTEL_TRACES_EXPORTER=console\n")
    tracing.start_tracing("test")
    assert tracing.is_enabled()


@pytest.mark.parametrize(
    ("variables", "expected_name"),
    [({}, "default"), ({"OTEL_SERVICE_NAME": "a"}, "a"), ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=b"}, "b")],
)
def test_variables_override_the_service_name(environment, variables, expected_name):
    environment.update(ENDPOINT | variables)
    provider = create_tracer_provider("default")
    provider.shutdown()
    assert provider.resource.attributes["service.name"] == expected_name


@pytest.mark.parametrize(
    ("variables", "expected_cause"),
    [
        ({"OTEL_TRACES_EXPORTER": "unknown"}, "No exporter is installed for OTEL_TRACES_EXPORTER=unknown"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "No exporter is installed for the OTLP protocol http/json"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "0"}, "max_queue_size"),
        ({"OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER": "missing_plugin"}, "missing_plugin"),
    ],
)
def test_unusable_variable_is_reported(environment, variables, expected_cause):
    environment.update(ENDPOINT | variables)
    with capture_logs() as entries:
        tracing.start_tracing("test")
    assert not tracing.is_enabled()
    assert expected_cause in entries[0]["cause"]


def test_missing_extra_is_reported(environment, monkeypatch):
    environment.update(ENDPOINT)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk", None)
    with capture_logs() as entries:
        tracing.start_tracing("test")
    assert not tracing.is_enabled()
    assert "Install Turnkeep with the `tracing` extra" in entries[0]["cause"]


def test_batcher_has_no_wrapper_while_tracing_is_off():
    assert type(create_query_batcher("query", list)) is Batcher
