"""Reads OpenTelemetry's environment variables, and creates the tracer provider that they describe."""

import os
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from typing import TYPE_CHECKING

from dotenv import dotenv_values

from turnkeep.errors import Misconfigured

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

_ENABLING_VARIABLES = ("OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_OTLP_ENTRY_POINTS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def create_tracer_provider(service_name: str) -> TracerProvider | None:
    """Return None if no variable turns tracing on. Raises `Misconfigured` if one does, but tracing cannot start."""
    _load_dotenv_variables()
    variable = next(filter(os.environ.get, _ENABLING_VARIABLES), None)
    exporter_names = [name.strip().lower() for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(",")]
    if not variable or "none" in exporter_names or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    if find_spec("opentelemetry.sdk") is None:
        raise Misconfigured(
            f"{variable} is set, but the OpenTelemetry SDK is not installed. Install Turnkeep with the `tracing` "
            "extra, or set OTEL_SDK_DISABLED=true."
        )
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # `Resource.create` lets its argument override the variables, so they are merged again.
    resource = Resource.create({"service.name": service_name, "service.version": version("turnkeep")})
    try:
        provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        for name in exporter_names:
            provider.add_span_processor(BatchSpanProcessor(_create_exporter(name)))
    except Misconfigured:
        raise
    except Exception as error:  # noqa: BLE001 - exporters are plug-ins, whose errors share no base class
        raise Misconfigured(f"An OTEL_ variable is invalid: {error}") from None
    return provider


def _load_dotenv_variables() -> None:
    """The SDK reads only the environment, whereas Turnkeep's other settings can also be in `.env`."""
    for name, value in dotenv_values(".env").items():
        if name.startswith("OTEL_") and value:
            os.environ.setdefault(name, value)


def _create_exporter(name: str) -> SpanExporter:
    description = f"OTEL_TRACES_EXPORTER={name}"
    if name == "otlp":
        protocol = (
            os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
            or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
            or "http/protobuf"
        )
        name, description = _OTLP_ENTRY_POINTS.get(protocol, protocol), f"the OTLP protocol {protocol}"
    for entry_point in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry_point.load()()
        return exporter
    raise Misconfigured(
        f"No exporter is installed for {description}. The `tracing` extra has the one for OTLP over http/protobuf. "
        "For grpc, install opentelemetry-exporter-otlp-proto-grpc."
    )
