"""An export has every turn that was acknowledged before it began, whatever is written between its pages."""

import re

import pytest

from tests.integration.gateway.proxy.chat_client import DEFAULT_REPLY_MESSAGE, ChatClient
from tests.support.api import build_assistant_message, build_tool_call_message, build_tool_result, build_user_message
from turnkeep_core.repositories import exports


@pytest.mark.parametrize("regenerated_after_page", [1, 2, 3])
async def test_regeneration_between_pages_hides_no_tool_round(stack, api, monkeypatch, regenerated_after_page):
    await api.append_exchange("Q1")
    await api.append_turn(build_user_message("Q2"), build_tool_call_message("a"))
    await api.append_turn(build_tool_result("a", "first result"), build_tool_call_message("b"))
    await api.append_turn(build_tool_result("b", "second result"), build_assistant_message("Old reply."))
    monkeypatch.setattr(exports, "LIST_TURNS_SQL", re.sub(r"LIMIT \d+", "LIMIT 1", exports.LIST_TURNS_SQL))
    user_ids = list(await anext(exports.iter_user_pages(stack.database, api.tenant)))
    conversations = await anext(exports.iter_conversation_pages(stack.database, user_ids))

    pages = []
    async for page in exports.iter_turn_pages(stack.database, conversations):
        pages.append(page)
        if len(pages) == regenerated_after_page:
            async with ChatClient(api) as chat:
                await chat.send_messages("Q1", DEFAULT_REPLY_MESSAGE, "Q2")
    rows = [row for page in pages for _, row in page]
    assert [row["seq"] for row in rows] == [1, 2]
    assert b"second result" in rows[1]["previous_replies"]
