"""The script for the calls of the memory model."""

import asyncio

from tests.support.provider import Reply, Script


class MemoryScript(Script):
    """Unlike `Script`, it keeps no calls, which would take gigabytes. Calls block while `is_responsive` is clear."""

    def __init__(self, responder):
        super().__init__(responder)
        self.is_responsive = asyncio.Event()
        self.is_responsive.set()

    async def _get_reply(self, call, override):
        await self.is_responsive.wait()
        return override or Reply(self.responder(call))
