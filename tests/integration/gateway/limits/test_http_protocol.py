"""The gateway's HTTP protocol class, serving a minimal ASGI application."""

import asyncio
import re
import socket
from contextlib import suppress

import pytest
import uvicorn

from tests.support.waiting import wait_until
from turnkeep import limits
from turnkeep_gateway.http.protocol import LimitedHttpProtocol
from turnkeep_gateway.http.responses import JsonResponse

DATE_PATTERN = re.compile(rb"date: [^\r]+")


async def handle_request(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    if scope["path"] == "/json":
        response = JsonResponse(scope["query_string"].decode(), 201)
        if not scope["state"]["protocol"].try_write_response(scope, response, (b"x-direct", b"true")):
            await response(scope, receive, send)
        return
    is_delayed = scope["path"] == "/delayed-body"
    await send(
        {"type": "http.response.start", "status": 200, "headers": [] if is_delayed else [(b"content-length", b"2")]}
    )
    if is_delayed:
        await receive()  # blocks until the client disconnects
    await send({"type": "http.response.body", "body": b"ok"})


@pytest.fixture
async def connection(request, monkeypatch):
    timeouts = {"read": 60, "idle": 3600} | getattr(request, "param", {})
    monkeypatch.setattr(limits, "REQUEST_READ_TIMEOUT_SECONDS", timeouts["read"])
    options = {"lifespan": "off", "ws": "none", "log_config": None, "timeout_keep_alive": timeouts["idle"]}
    server = uvicorn.Server(uvicorn.Config(handle_request, http=LimitedHttpProtocol, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server_task = asyncio.create_task(server.serve([listener]))
        await wait_until(lambda: server.started)
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        yield reader, writer
        writer.close()
        server.should_exit = True
        await server_task


@pytest.mark.parametrize("connection", [{"read": 0.1}], indirect=True)
@pytest.mark.parametrize(
    "partial_request",
    [b"", b"\r\n", b"POST / HTTP/1.1\r\nHo", b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{"],
)
async def test_incomplete_request_times_out(connection, partial_request):
    reader, writer = connection
    writer.write(partial_request)
    with suppress(ConnectionResetError):
        assert await reader.read() == b""


@pytest.mark.parametrize("connection", [{"idle": 0.1}], indirect=True)
@pytest.mark.parametrize("suffix", [b"", b"\r\n"])
async def test_idle_connection_is_closed(connection, suffix):
    reader, writer = connection
    writer.write(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n" + suffix)
    assert (await reader.read()).endswith(b"ok")


async def test_response_to_head_is_sent_on_an_open_connection(connection):
    reader, writer = connection
    writer.write(b"HEAD / HTTP/1.1\r\nHost: x\r\n\r\n")
    assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")


async def test_response_headers_are_sent_before_delayed_body(connection):
    reader, writer = connection
    writer.write(b"GET /delayed-body HTTP/1.1\r\nHost: x\r\n\r\n")
    assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")


async def test_pipelined_responses_are_complete_and_ordered(connection):
    reader, writer = connection
    writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b"{}GET / HTTP/1.1\r\nHost: x\r\n\r\nHEAD / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
    responses = (await reader.read()).split(b"HTTP/1.1 200 OK")[1:]
    assert [response.partition(b"\r\n\r\n")[2] for response in responses] == [b"ok", b"ok", b""]


async def test_direct_write_equals_the_response_of_send(connection):
    reader, writer = connection
    writer.write(b"GET /json?a HTTP/1.1\r\nHost: x\r\n\r\n")
    direct_response = await reader.readuntil(b'"a"')
    writer.write(b"GET /json?a HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
    sent_response = await reader.read()
    expected_response = sent_response.replace(b"connection: close", b"x-direct: true")
    assert DATE_PATTERN.sub(b"date", direct_response) == DATE_PATTERN.sub(b"date", expected_response)


async def test_direct_writes_keep_the_order_of_pipelined_requests(connection):
    reader, writer = connection
    writer.write(b"".join(b"GET /json?%d HTTP/1.1\r\nHost: x\r\n\r\n" % index for index in range(5)))
    assert re.findall(rb'"(\d)"', await reader.readuntil(b'"4"')) == [b"0", b"1", b"2", b"3", b"4"]


@pytest.mark.parametrize("connection", [{"idle": 0.1}], indirect=True)
async def test_connection_is_idle_after_a_direct_write(connection):
    reader, writer = connection
    writer.write(b"GET /json?a HTTP/1.1\r\nHost: x\r\n\r\n")
    assert (await reader.read()).endswith(b'"a"')
