"""A file never restores what was erased or has expired since, whatever its timestamps and however late it comes."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.api import CONVERSATION_PATH, USER_PATH
from tests.support.import_records import SPRING_HEADER, build_turn_record, delete_expiring_keys, get_user_texts
from tests.support.time_travel import advance_time
from tests.support.waiting import wait_until
from turnkeep_core.repositories import erasures

SPRING_OPTIONS = ("--id-format", "user:session", "--timezone", "UTC")
HAS_ROWS_SQL = "SELECT EXISTS (SELECT 1 FROM turnkeep.{table} WHERE {column} > $1 AND {column} < $2)"


def build_spring_rows(texts, last_time, interval):
    """Each text is a user's row, which two tool rows and a reply follow."""
    cells = [cell for text in texts for cell in (f"{text},USER", ",ASSISTANT", ",TOOL", "Done.,ASSISTANT")]
    return [
        f"ann:chat,{cell},{(last_time - interval * (len(cells) - number)).isoformat()}"
        for number, cell in enumerate(cells, 1)
    ]


@pytest.fixture
def has_rows(stack, api):
    def query_table(table, column="user_id"):
        return stack.database.fetchval(HAS_ROWS_SQL.format(table=table, column=column), *api.tenant.user_id_bounds)

    return query_table


@pytest.fixture
def expire_user(stack, api, has_rows):
    async def is_user_deleted():
        return not await has_rows("users", "id")

    async def expire_and_sweep():
        await advance_time(stack.database, api.tenant, days=40)
        await wait_until(is_user_deleted)
        await delete_expiring_keys(stack.database, api.tenant)

    return expire_and_sweep


@pytest.mark.parametrize("interval", [timedelta(milliseconds=1), timedelta(seconds=1)])
@pytest.mark.parametrize(
    ("erased_path", "expected_texts"),
    [(USER_PATH, []), (CONVERSATION_PATH, []), (f"{CONVERSATION_PATH}/turns/2", ["a"])],
)
async def test_rewritten_timestamps_do_not_override_an_erasure(
    stack, api, write_lines, import_file, erased_path, expected_texts, interval
):
    rows = build_spring_rows("ab", datetime(2024, 3, 1, tzinfo=UTC), interval)
    await import_file(write_lines(SPRING_HEADER, *rows), *SPRING_OPTIONS)
    await api.erase_and_wait(erased_path)
    await advance_time(stack.database, api.tenant, days=8)
    await delete_expiring_keys(stack.database, api.tenant)

    rows = build_spring_rows("abc", datetime.now(UTC), interval)
    await import_file(write_lines(SPRING_HEADER, *rows), *SPRING_OPTIONS)
    assert get_user_texts(await api.list_turns()) == expected_texts


async def test_preserved_timestamps_prove_that_a_turn_follows_an_erasure(stack, api, write_lines, import_file):
    await api.erase_and_wait(USER_PATH)
    await advance_time(stack.database, api.tenant, hours=5)
    rows = build_spring_rows("ab", datetime.now(UTC), timedelta(hours=1))
    await import_file(write_lines(SPRING_HEADER, *rows), *SPRING_OPTIONS)
    assert get_user_texts(await api.list_turns()) == ["b"]


async def test_repeated_import_does_not_restore_expired_turns(api, write_lines, import_file, expire_user):
    memory = {"type": "memory", "user": "ann", "text": "Has a cat", "stated_at": "2024-03-01T09:30:00Z"}
    await import_file(write_lines(*map(build_turn_record, "ab"), memory))
    await expire_user()
    path = write_lines(*map(build_turn_record, "abc"), memory)
    assert (await import_file(path))["held_turns"] == 2
    assert get_user_texts(await api.list_turns()) == ["c"]
    assert await api.list_memories() == []

    await api.erase_and_wait(CONVERSATION_PATH)
    await import_file(path, "--restore-erased")
    assert get_user_texts(await api.list_turns()) == ["a", "b", "c"]


@pytest.mark.parametrize("scope", ["user", "tenant"])
async def test_erasure_deletes_the_keys_of_expired_turns(
    stack, api, write_lines, import_file, expire_user, has_rows, scope
):
    async def has_no_keys():
        return not await has_rows("idempotency_keys")

    await import_file(write_lines(build_turn_record("a")))
    await expire_user()
    assert not await has_no_keys()
    await (api.erase_and_wait(USER_PATH) if scope == "user" else erasures.erase_tenant(stack.database, api.tenant))
    await wait_until(has_no_keys)
