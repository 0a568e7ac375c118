"""Lets the TypeScript and Java tests script the chat model, and read the requests that it received, over HTTP."""

from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.provider import ErrorResponse, Reply, build_tool_call


@asynccontextmanager
async def open_control_server(provider):
    """Yield the URL of a server with three routes.

    - `POST /script` forgets the earlier calls, and queues a list of replies in the format of `_parse_reply`.
    - `POST /release` resumes the replies that have `pause_after`.
    - `GET /prompts` returns the `messages` of each call.
    """
    replies = []

    async def release_replies(request):
        for reply in replies:
            if isinstance(reply, Reply):
                reply.gate.release()
        return web.json_response({})

    async def replace_script(request):
        response = await release_replies(request)
        replies[:] = map(_parse_reply, await request.json())
        provider.chat.reset()
        provider.chat.enqueue(*replies)
        return response

    async def list_prompts(request):
        return web.json_response([call.messages for call in provider.chat.calls])

    app = web.Application()
    app.add_routes(
        [web.post("/script", replace_script), web.post("/release", release_replies), web.get("/prompts", list_prompts)]
    )
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def _parse_reply(description):
    """`description` is a text, `{"status"}`, `{"tool", "arguments", "reasoning"?}`, or the fields of a `Reply`."""
    match description:
        case str():
            return description
        case {"status": status}:
            return ErrorResponse(status)
        case {"tool": name, "arguments": arguments}:
            fields = {"reasoning_content": description["reasoning"]} if "reasoning" in description else {}
            return Reply(tool_calls=[build_tool_call(name, **arguments)], fields=fields)
    return Reply(**description)
