"""Large data sets, inserted with SQL because appending them through the API would be too slow."""

from tests.support.stack import Stack

_EXTEND_CONVERSATIONS_SQL = """
INSERT INTO turnkeep.turns (
    user_id, conversation_id, generation, arrived_at, created_at, seq, utc_offset, interrupted, messages
)
SELECT c.user_id, c.id, c.generation, c.written_at, t.created_at, new_seq, 0, false, t.messages
FROM turnkeep.conversations c
    JOIN turnkeep.turns t ON (t.user_id, t.conversation_id, t.seq) = (c.user_id, c.id, 1),
    generate_series(c.last_seq + 1, {turn_count}) new_seq;
UPDATE turnkeep.conversations
SET last_seq = {turn_count}, summarized_seq = {turn_count}, extracted_seq = {turn_count}, indexed_seq = {turn_count},
    version = version + 1
"""

_INSERT_USERS_SQL = """
CREATE TEMP TABLE new_users ON COMMIT DROP AS
SELECT int4send(tenants.id) || uuid_send(gen_random_uuid()) AS id, tenants.id AS tenant_id,
    gen_random_uuid()::text AS external_id, now() - interval '{idle_days} days' AS written_at
FROM turnkeep.tenants, generate_series(1, {user_count}) ORDER BY 1;
INSERT INTO turnkeep.users (id, tenant_id, external_id, sweep_at)
SELECT id, tenant_id, external_id, NULL FROM new_users;
INSERT INTO turnkeep.conversations (
    user_id, id, tenant_id, external_id, generation, last_seq, extracted_seq, indexed_seq, tier,
    written_at, expires_at, sweep_at, oldest_at, activated_at
)
SELECT id, substr(id, 5), tenant_id, 'chat', written_at, {turn_count}, {turn_count}, {turn_count}, 'standard',
    written_at, written_at + '30 days', written_at + '30 days', written_at, written_at
FROM new_users;
INSERT INTO turnkeep.turns (
    user_id, conversation_id, generation, arrived_at, created_at, seq, utc_offset, interrupted, messages
)
SELECT id, substr(id, 5), written_at, written_at, written_at, new_seq, 0, false,
    (SELECT messages FROM turnkeep.turns LIMIT 1)
FROM new_users, generate_series(1, {turn_count}) new_seq
"""


async def extend_conversations(stack: Stack, turn_count: int) -> None:
    """Extend every conversation to `turn_count` turns with copies of its first turn, and advance its watermarks."""
    await _run_script(stack, _EXTEND_CONVERSATIONS_SQL.format(turn_count=turn_count))


async def insert_users(stack: Stack, user_count: int, *, turn_count: int = 1, idle_days: int = 0) -> None:
    """Insert `user_count` users, each with one conversation of `turn_count` copies of an existing turn."""
    script = _INSERT_USERS_SQL.format(user_count=user_count, turn_count=turn_count, idle_days=idle_days)
    await _run_script(stack, script)


async def _run_script(stack: Stack, script: str) -> None:
    async with stack.database.acquire_connection(timeout=1800) as connection:
        await connection.execute(script)
        # Otherwise autovacuum and the next checkpoint would run during the measurement.
        await connection.execute("VACUUM ANALYZE")
        await connection.execute("CHECKPOINT")
