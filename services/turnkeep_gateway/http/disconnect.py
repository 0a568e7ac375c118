"""Cancels the work for a request whose client has disconnected. The ASGI server does not do that itself."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import Receive

from turnkeep.errors import TurnkeepError


class ClientDisconnectedError(TurnkeepError):
    status = 499
    code = "caller_hung_up"


@asynccontextmanager
async def cancel_on_disconnect(
    receive: Receive, timeout_seconds: float | None = None
) -> AsyncIterator[asyncio.Timeout]:
    """Cancel the block and raise `ClientDisconnectedError` if the client disconnects. The body must have been read.

    Raise `TimeoutError` after `timeout_seconds`. The block may reschedule the yielded timeout.
    """

    async def expire_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not timeout.expired():
            timeout.reschedule(0)

    try:
        async with asyncio.timeout(timeout_seconds) as timeout:
            disconnect_task = asyncio.create_task(expire_on_disconnect())
            try:
                yield timeout
            finally:
                is_disconnected = not disconnect_task.cancel()
    except TimeoutError:
        if is_disconnected:
            raise ClientDisconnectedError("The client disconnected before the response was complete.") from None
        raise
