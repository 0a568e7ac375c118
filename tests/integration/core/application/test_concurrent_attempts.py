"""Two attempts with one idempotency key, of which the retry looks for a record just before the first saves it."""

import pytest

from tests.support.api import USER_PATH, build_assistant_message, build_user_message, get_contents
from turnkeep_core.application.chat import pending_turn
from turnkeep_core.application.chat.errors import ReplyAlreadyStoredError
from turnkeep_core.application.chat.options import ChatOptions
from turnkeep_core.application.container import open_services
from turnkeep_core.domain.identifiers import ConversationRef, UserRef
from turnkeep_core.domain.prompt.history_matching import RequestMessages
from turnkeep_core.domain.write_conflicts import ErasedSinceReadError
from turnkeep_core.settings import Settings

OPTIONS = ChatOptions(
    stores_turn=True,
    has_tools=False,
    history_mode="auto",
    scope="user",
    recall=False,
    tier=None,
    agent=None,
    turn_external_id=None,
    timezone=None,
    idempotency_key=b"key",
    retry_count=0,
)


@pytest.fixture(scope="module")
async def services(stack):
    urls = {
        "database_url": stack.environment["TURNKEEP_DATABASE_URL"],
        "redis_url": stack.environment["TURNKEEP_REDIS_URL"],
    }
    async with open_services(Settings(_env_file=None, embeddings="off", **urls)) as services:
        yield services


@pytest.fixture
def start_retry(services, api, monkeypatch):
    """Before the retry reads memory, a first attempt starts and is passed to `finish_first_attempt`."""
    conversation = ConversationRef.from_external_id(UserRef.from_external_id(api.tenant, "ann"), "chat")
    build_prompt = pending_turn.build_prompt

    async def start_attempt():
        attempt = pending_turn.PendingTurn(services, conversation, OPTIONS, b"body")
        await attempt.prepare_prompt(RequestMessages.from_messages([build_user_message("Hello.")]))
        return attempt

    async def start_paused_attempt(finish_first_attempt):
        async def build_prompt_after_first_attempt(*arguments, **options):
            monkeypatch.setattr(pending_turn, "build_prompt", build_prompt)
            await finish_first_attempt(await start_attempt())
            return await build_prompt(*arguments, **options)

        monkeypatch.setattr(pending_turn, "build_prompt", build_prompt_after_first_attempt)
        return await start_attempt()

    return start_paused_attempt


@pytest.mark.parametrize(("is_retry_interrupted", "expected_reply"), [(False, "Hi there."), (True, "Hi")])
async def test_retry_continues_the_interrupted_turn(api, start_retry, is_retry_interrupted, expected_reply):
    retry = await start_retry(lambda first: first.store_messages([build_assistant_message("Hi")], interrupted=True))
    await retry.store_messages([build_assistant_message("Hi there.")], interrupted=is_retry_interrupted)
    assert get_contents(await api.get_messages()) == ["Hello.", expected_reply]


async def test_retry_gets_the_complete_reply_without_a_model_call(start_retry):
    with pytest.raises(ReplyAlreadyStoredError):
        await start_retry(lambda first: first.store_messages([build_assistant_message("Hi.")], interrupted=False))


async def test_retry_is_rejected_by_an_erasure_after_the_first_read(api, start_retry):
    await api.append_exchange("An earlier turn.")
    with pytest.raises(ErasedSinceReadError):
        await start_retry(lambda _: api.request_json("DELETE", USER_PATH))
