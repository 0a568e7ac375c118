"""Bugs that are injected into a running database, to verify that the checker detects them.

Each bug is a trigger that corrupts one tenant's rows, and a short workload that exposes it. Its key is the kind of
violation that it must cause.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.chaos.chat_script import Stall
from tests.chaos.load import LoadGenerator
from tests.chaos.rest_client import CONVERSATIONS, RETRY_TIMEOUT_SECONDS
from tests.support.waiting import wait_until

_USERS_PER_BUG = 3
_CONVERSATION, _OTHER_CONVERSATION = CONVERSATIONS


class _Bug(NamedTuple):
    event: str
    table: str
    body: str
    run_workload: Callable  # async, called with a `LoadGenerator`


def _run_for_each_user(run_user):
    async def run_workload(generator):
        await asyncio.gather(*(run_user(generator.create_user()) for _ in range(_USERS_PER_BUG)))

    return run_workload


@_run_for_each_user
async def _append_and_read(user):
    for _ in range(12):
        await user.rest_client.append_turn(user.history, _CONVERSATION, request_count=2)
        await user.rest_client.record_read(user.history, _CONVERSATION)


@_run_for_each_user
async def _erase_derived_data(user):
    """Erase a fact, and turns that were summarized and indexed.

    Each erasure is followed immediately by a read, because some bugs are visible only until the cascade runs.
    """
    client, history = user.rest_client, user.history
    await client.append_turn(history, _CONVERSATION, statement="fact")
    await client.flush_user(history)
    await client.erase_scope(history, _CONVERSATION, "user")
    await client.record_read(history, _CONVERSATION)
    for _ in range(12):
        await client.append_turn(history, _CONVERSATION)
    await client.flush_user(history)
    for _ in range(6):
        await client.erase_turns(history, _CONVERSATION, 0.5)
        search, _ = await asyncio.gather(client.search_turns(history), client.record_read(history, _CONVERSATION))
        history.searches.append(search)


@_run_for_each_user
async def _erase_memories_and_turns(user):
    """Delete a memory, then erase a turn that other memories repeat. Each is then recalled in another conversation."""
    client, history = user.rest_client, user.history
    recall_turn = partial(client.record_recall, history, _OTHER_CONVERSATION)
    await asyncio.gather(*(client.append_turn(history, _CONVERSATION, statement="memory") for _ in range(12)))
    await client.flush_user(history)
    if marker := await client.erase_memory(history, 0):
        await wait_until(partial(recall_turn, marker), RETRY_TIMEOUT_SECONDS)
    for _ in range(4):
        await client.erase_turns(history, _CONVERSATION, 0.5)
        await wait_until(partial(recall_turn, *history.erasures[-1].markers), RETRY_TIMEOUT_SECONDS)


@_run_for_each_user
async def _regenerate_reply(user):
    for _ in range(2):
        await user.send_chat(_CONVERSATION, has_turn_id=False, breaks_first_reply=False)
    await user.regenerate_turn(_CONVERSATION, breaks_first_reply=False)


@_run_for_each_user
async def _erase_during_reply(user):
    await user.rest_client.append_turn(user.history, _CONVERSATION)
    erase_turn = partial(user.erase_newest_turn, _CONVERSATION)
    await user.send_chat(
        _CONVERSATION, stall=Stall(), during_stall=erase_turn, quote_position=0, breaks_first_reply=False
    )


@_run_for_each_user
async def _erase_during_regeneration(user):
    erase_turn = partial(user.erase_newest_turn, _CONVERSATION)
    for _ in range(5):
        await user.rest_client.append_turn(user.history, _CONVERSATION)
        await user.regenerate_turn(
            _CONVERSATION, stall=Stall(), during_stall=erase_turn, has_key=False, breaks_first_reply=False
        )


_DISCARD_ERASED_SEQS = _Bug("UPDATE", "conversations", "NEW.erased_seqs := OLD.erased_seqs;", _erase_derived_data)
_CONVERSATION_FILTER = "WHERE (user_id, id) = (NEW.user_id, NEW.conversation_id)"
_BUGS = {
    "lost": _Bug("INSERT", "turns", "IF NEW.seq % 4 = 0 THEN RETURN NULL; END IF;", _append_and_read),
    "doubled": _Bug("INSERT", "idempotency_keys", "RETURN NULL;", _append_and_read),
    "reordered": _Bug("INSERT", "turns", "IF NEW.seq IN (2, 3) THEN NEW.seq := 5 - NEW.seq; END IF;", _append_and_read),
    "stale": _Bug(
        "UPDATE",
        "conversations",
        "IF NEW.last_seq > OLD.last_seq THEN NEW.version := OLD.version; END IF;",
        _append_and_read,
    ),
    "erased in window": _DISCARD_ERASED_SEQS,
    "erased in search": _DISCARD_ERASED_SEQS,
    "erased in summary": _Bug("INSERT", "summaries", "NEW.sources := '{}';", _erase_derived_data),
    "erased in facts": _Bug("INSERT", "statements", "NEW.arrived_at := '3000-01-01';", _erase_derived_data),
    "erased in memories": _Bug("INSERT", "statements", "NEW.context_spans := '{}';", _erase_memories_and_turns),
    # Neither the conversation nor the cascade hides the turn.
    "erased in recall": _Bug(
        "INSERT",
        "erasures",
        f"""UPDATE turnkeep.conversations SET erased_seqs = '{{}}' {_CONVERSATION_FILTER};
        NEW.first_seq := 1000; NEW.last_seq := 1000;""",
        _erase_memories_and_turns,
    ),
    "deleted in memories": _Bug("INSERT", "erasures", "NEW.statement_ids := '{}';", _erase_memories_and_turns),
    "deleted in recall": _Bug("UPDATE", "conversations", "NEW.private_seqs := '{}';", _erase_memories_and_turns),
    # A memory that has copied erased text is deleted, because it has no fallback.
    "memory missing": _Bug(
        "INSERT", "statements", "NEW.fallback_value := NULL; NEW.fallback_quote := NULL;", _erase_memories_and_turns
    ),
    "undone": _Bug("INSERT", "outbox_events", "RETURN NULL;", _append_and_read),
    "reply not stored": _Bug("UPDATE", "turns", "NEW.messages := OLD.messages;", _regenerate_reply),
    "reply discarded": _Bug("UPDATE", "turns", "NEW.previous_replies := NULL;", _regenerate_reply),
    "moved by regeneration": _Bug(
        "UPDATE",
        "turns",
        f"""UPDATE turnkeep.conversations SET last_seq = last_seq + 1 {_CONVERSATION_FILTER}
        RETURNING last_seq INTO NEW.seq;""",
        _regenerate_reply,
    ),
    "receipt of regeneration": _Bug(
        "UPDATE",
        "turns",
        "PERFORM turnkeep.open_erasure(NEW.user_id, 'turns', 'replaced', NEW.conversation_id, p_first_seq => 1000);",
        _regenerate_reply,
    ),
    # The erasure appears to precede the read, so the commit is not fenced.
    "restored by reply": _Bug("INSERT", "erasures", "NEW.requested_at := '2000-01-01';", _erase_during_reply),
    # A rejected regeneration saves a pending attempt, at which point this makes the erased turn visible again.
    "restored by regeneration": _Bug(
        "INSERT",
        "idempotency_keys",
        f"UPDATE turnkeep.conversations SET erased_seqs = '{{}}' {_CONVERSATION_FILTER} AND NEW.is_pending;",
        _erase_during_regeneration,
    ),
    "restored by import": _Bug(
        "INSERT",
        "erasures",
        "NEW.requested_at := '2000-01-01'; NEW.cutoff := '2000-01-01';",
        LoadGenerator.import_users,
    ),
}
BUG_KINDS = tuple(_BUGS)

# An append writes through to the cache, which would mask an unchanged version. A null old_version disables that.
_DISABLE_WRITE_THROUGH_SQL = """
ALTER FUNCTION turnkeep.append_turns SET SCHEMA public;
CREATE FUNCTION turnkeep.append_turns(bytea, turnkeep.new_turn[], boolean, boolean)
RETURNS TABLE (outcome text, seq int, old_version bigint, new_version bigint) LANGUAGE sql
AS 'SELECT outcome, seq, NULL::bigint, new_version FROM public.append_turns($1, $2, $3, $4)';
"""


async def inject_bug(database, kind, tenant):
    bug, name = _BUGS[kind], f"bug_{tenant.id}"
    await database.execute(
        f"""
        CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {bug.body} RETURN NEW; END $$;
        CREATE TRIGGER {name} BEFORE {bug.event} ON turnkeep.{bug.table} FOR EACH ROW
        WHEN (substr(NEW.user_id, 1, 4) = '\\x{tenant.user_id_prefix.hex()}') EXECUTE FUNCTION {name}();
        """
    )
    if kind == "stale":
        await database.execute(_DISABLE_WRITE_THROUGH_SQL)


async def run_bug_workload(kind, generator):
    await _BUGS[kind].run_workload(generator)
