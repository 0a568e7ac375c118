"""A chat app whose history and memory are in Turnkeep. The browser talks only to this server, which holds the key."""

import argparse
import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote
from uuid import uuid4

import msgspec
import openai
import uvicorn
from fastapi import APIRouter, Body, Depends, FastAPI, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from turnkeep import AsyncClient, TurnkeepError
from turnkeep.errors import NotFound, TimedOut

HOST = "127.0.0.1"
SYSTEM_PROMPT = "You are a friendly assistant. Reply in plain text, without Markdown."
FLUSH_TIMEOUT_SECONDS = 3


def get_user_id() -> str:
    """Replace this with your own authentication. Never take the user's id from the request's body or URL."""
    return "example-user"


def get_client(request: Request) -> Any:
    return request.state.client


def get_proxy(request: Request) -> Any:
    return request.state.proxy


UserId = Annotated[str, Depends(get_user_id)]
Client = Annotated[AsyncClient, Depends(get_client)]
Proxy = Annotated[openai.AsyncOpenAI, Depends(get_proxy)]
Text = Annotated[str, Body(embed=True, min_length=1)]
Flag = Annotated[bool, Body(embed=True)]

router = APIRouter(prefix="/api")

# Chats


@router.get("/chats")
async def list_chats(client: Client, user: UserId) -> list[dict[str, str]]:
    chats = client.conversations(user, order="recent", tier="standard")
    return [{"id": chat.id, "title": chat.title or chat.preview or "New chat"} async for chat in chats]


@router.put("/chats/{chat_id}/title")
async def rename_chat(client: Client, user: UserId, chat_id: str, text: Text) -> None:
    await client.update_conversation(user, chat_id, title=text)


@router.delete("/chats/{chat_id}")
async def delete_chat(client: Client, user: UserId, chat_id: str) -> None:
    await client.delete_conversation(user, chat_id)


@router.get("/chats/{chat_id}/turns")
async def list_turns(client: Client, user: UserId, chat_id: str) -> list[dict[str, Any]]:
    turns = []
    with suppress(NotFound):  # a chat is created by its first turn
        async for turn in client.turns(user, chat_id):
            texts = {message["role"]: message.get("content") for message in turn.messages}
            turns.append({"id": turn.id, "question": texts.get("user"), "reply": texts.get("assistant")})
    return turns


@router.put("/chats/{chat_id}/turns/{turn_id}")
async def stream_reply(
    proxy: Proxy, user: UserId, chat_id: str, turn_id: str, text: Text, temporary: Flag
) -> AsyncIterator[dict[str, str]]:
    """Stream the reply as JSON lines. The proxy adds the history and the memories, and stores the turn.

    A new `turn_id` appends a turn. A stored one regenerates its reply, or edits the turn if `text` has changed.
    """
    headers = {
        "X-User-Id": quote(user),
        "X-Conversation-Id": quote(chat_id),
        "X-Turn-Id": quote(turn_id),
        "Idempotency-Key": str(uuid4()),  # the SDK's retries then store one turn
    }
    if temporary:  # the tier keeps this chat out of memory, and the scope keeps memory out of this chat
        headers |= {"X-Memory-Tier": "temporary", "X-Memory-Scope": "conversation"}
    try:
        async with await proxy.chat.completions.create(
            model="",  # Turnkeep then uses TURNKEEP_MODEL
            messages=[{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": text}],
            stream=True,
            extra_headers=headers,
        ) as stream:
            async for chunk in stream:
                if chunk.choices and (delta := chunk.choices[0].delta.content):
                    yield {"text": delta}
    except openai.APIError as error:
        yield {"error": error.body.get("message", error.message) if isinstance(error.body, dict) else error.message}


# Memories


@router.get("/memories")
async def list_memories(client: Client, user: UserId) -> dict[str, Any]:
    with suppress(TimeoutError, TimedOut):  # extraction is deferred, so request it for the newest turns
        await asyncio.wait_for(client.flush(user), FLUSH_TIMEOUT_SECONDS)
    is_enabled = True
    with suppress(NotFound):  # a user is created by their first write
        is_enabled = (await client.user(user)).memory_enabled
    return {"enabled": is_enabled, "memories": [msgspec.to_builtins(item) async for item in client.memories(user)]}


@router.post("/memories")
async def add_memory(client: Client, user: UserId, text: Text) -> None:
    await client.add_memory(user, text)


@router.put("/memories/{memory_id}/text")
async def edit_memory(client: Client, user: UserId, memory_id: str, text: Text) -> None:
    await client.update_memory(user, memory_id, text=text)


@router.delete("/memories/{memory_id}")
async def delete_memory(client: Client, user: UserId, memory_id: str) -> None:
    await client.delete_memory(user, memory_id)


@router.delete("/memories")
async def delete_memories(client: Client, user: UserId) -> None:
    await client.delete_memories(user)


@router.put("/memories/enabled")
async def set_memory_enabled(client: Client, user: UserId, enabled: Flag) -> None:
    await client.configure_user(user, memory_enabled=enabled)


def create_app(url: str, api_key: str) -> FastAPI:
    @asynccontextmanager
    async def open_clients(app: FastAPI) -> AsyncIterator[dict[str, object]]:
        client = AsyncClient(url, api_key)
        async with client, openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key=api_key) as proxy:
            yield {"client": client, "proxy": proxy}

    def report_error(request: Request, error: TurnkeepError) -> JSONResponse:
        return JSONResponse({"error": error.message}, error.status)

    app = FastAPI(lifespan=open_clients, openapi_url=None)
    app.exception_handler(TurnkeepError)(report_error)
    # There is no sign-in, so reject a website whose DNS name resolves to this machine.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
    app.include_router(router)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def main() -> None:
    # This reads TURNKEEP_URL and TURNKEEP_API_KEY, or else finds the running `make up`. Your app needs only the former.
    from turnkeep_cli.server_selection import select_gateway

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8421)
    port = parser.parse_args().port
    try:
        app = create_app(*select_gateway())
    except TurnkeepError as error:
        parser.exit(1, f"{error.message}\n")
    uvicorn.run(app, host=HOST, port=port, access_log=False)  # paths contain ids


if __name__ == "__main__":
    main()
