"""An OTLP/HTTP trace collector on loopback."""

from dataclasses import dataclass

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tests.support.waiting import wait_until


@dataclass(frozen=True)
class CollectedSpan:
    service: str
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    attributes: dict
    linked_span_ids: list[str]
    is_error: bool


class Collector:
    def __init__(self, *, decodes_spans=True):
        self._decodes_spans = decodes_spans
        self.request_bodies = []
        self.spans = []

    @property
    def environment(self):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_BSP_SCHEDULE_DELAY": "20"}

    async def wait_for_span(self, condition):
        return await wait_until(lambda: next(filter(condition, self.spans), None))

    async def wait_for_request(self, response):
        """Return the span of the request that `response` answers. Its children have ended, and so arrived, earlier."""
        request_id = response.headers["X-Turnkeep-Request-Id"]
        return await self.wait_for_span(lambda span: span.attributes.get("turnkeep.request_id") == request_id)

    def list_children(self, parent):
        return [span for span in self.spans if span.parent_id == parent.span_id]

    async def __aenter__(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/{signal}", self._handle_export)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _handle_export(self, request):
        self.request_bodies.append(body := await request.read())
        if self._decodes_spans and request.match_info["signal"] == "traces":
            self.spans += _decode_spans(body)
        return web.Response(content_type="application/x-protobuf")


def _decode_spans(body):
    return [
        CollectedSpan(
            service=_decode_attributes(resource_spans.resource.attributes)["service.name"],
            name=span.name,
            trace_id=span.trace_id.hex(),
            span_id=span.span_id.hex(),
            parent_id=span.parent_span_id.hex(),
            attributes=_decode_attributes(span.attributes),
            linked_span_ids=[link.span_id.hex() for link in span.links],
            is_error=span.status.code == Status.STATUS_CODE_ERROR,
        )
        for resource_spans in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope_spans in resource_spans.scope_spans
        for span in scope_spans.spans
    ]


def _decode_attributes(attributes):
    return {attribute.key: getattr(attribute.value, attribute.value.WhichOneof("value")) for attribute in attributes}
