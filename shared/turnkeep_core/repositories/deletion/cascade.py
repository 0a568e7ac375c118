"""The rows that an erasure covers in each table, and the statements that delete and count them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import timedelta
from uuid import UUID

import msgspec

from turnkeep_core.postgres.database import Session
from turnkeep_core.postgres.user_rows import build_rows_sql, execute_with_rows, fetch_with_rows
from turnkeep_core.repositories.deletion.agent_erasure import build_remaining_conversations_sql
from turnkeep_core.repositories.tool_calls import CALL_RECORD_BODY_HASH

_MAX_COUNTED_ROWS = 100_000
_MAX_COUNTED_CONVERSATIONS = 1_000  # of an agent, which are counted again after each page

_HAS_TURNS = "e.scope IN ('user', 'conversation', 'turns')"
TURN_IN_RANGE = """turnkeep.is_turn_covered(
    r.conversation_id, r.seq, r.arrived_at, e.conversation_id, e.first_seq, e.last_seq, e.since, e.cutoff
)"""
_TURN_COVERED = f"{_HAS_TURNS} AND {TURN_IN_RANGE}"
_STATEMENT_PRESERVED = "turnkeep.is_statement_preserved(r.is_pinned, e.reason, e.preserves_facts)"
_STATEMENT_ERASED = f"""NOT {_STATEMENT_PRESERVED} AND (
    (r.agent = e.agent AND r.arrived_at <= e.cutoff) OR turnkeep.is_statement_covered(
        r.conversation_id, r.seq, r.arrived_at, r.key_id, r.public_id,
        e.scope, e.conversation_id, e.first_seq, e.last_seq, e.since, e.cutoff, e.key_id, e.statement_ids
    )
)"""
_IS_EXPIRY = "e.reason IN ('expired', 'aged', 'cleanup')"
_IS_CALL_RECORD = f"r.body_hash = {CALL_RECORD_BODY_HASH}"
_IS_IMPORT_KEY = "r.body_hash = r.key_hash"


@dataclass(frozen=True, kw_only=True)
class CascadeRule:
    table: str
    key_columns: tuple[str, ...]  # the primary key's columns after user_id
    condition: str  # true if the erasure `e` covers the row `r` of its user
    receipt_kind: str | None = None  # the key in a receipt's `removed` that counts these rows
    conversation_id: str = "r.conversation_id"  # the expression for the row's conversation id
    assignment: str | None = None  # if set, rows are updated with this SET clause instead of deleted


CASCADE_RULES = (
    CascadeRule(
        table="turns",
        key_columns=("conversation_id", "generation", "seq"),
        condition=_TURN_COVERED,
        receipt_kind="turns",
    ),
    CascadeRule(
        table="index_entries",
        key_columns=("conversation_id", "generation", "seq"),
        condition=_TURN_COVERED,
        receipt_kind="index_entries",
    ),
    CascadeRule(
        table="summaries",
        key_columns=("conversation_id", "generation", "through"),
        condition=f"""{_HAS_TURNS} AND turnkeep.is_turn_covered(
            r.conversation_id, e.first_seq, r.arrived_at, e.conversation_id, e.first_seq, e.last_seq, e.since, e.cutoff
        ) AND r.sources && int4range(e.first_seq, e.last_seq, '[]')""",
        receipt_kind="summaries",
    ),
    CascadeRule(
        table="statements",
        key_columns=("id",),
        condition=f"r.key IS NOT NULL AND {_STATEMENT_ERASED}",
        receipt_kind="facts",
    ),
    CascadeRule(
        table="statements",
        key_columns=("id",),
        condition=f"r.key IS NULL AND {_STATEMENT_ERASED}",
        receipt_kind="memories",
    ),
    CascadeRule(
        table="statements",
        key_columns=("id",),
        condition=f"{_STATEMENT_PRESERVED} AND r.quote IS NOT NULL AND {_TURN_COVERED}",
        assignment="quote = NULL, fallback_quote = NULL",
    ),
    CascadeRule(
        table="core_facts",
        key_columns=("key_id",),
        condition="""turnkeep.is_core_fact_covered(
            r.key_id, r.arrived_at, e.key_id, e.statement_ids, e.cutoff, e.scope, e.reason
        )""",
        receipt_kind="facts",
        conversation_id="NULL::bytea",
    ),
    # An erased tool loop can be continued at any time. Its records hold no hash of text, so they are kept.
    CascadeRule(
        table="idempotency_keys",
        key_columns=("conversation_id", "key_hash"),
        condition=f"NOT {_IS_EXPIRY} AND {_IS_CALL_RECORD} AND r.expires_at IS NULL AND {_TURN_COVERED}",
        assignment="expires_at = 'infinity'",
    ),
    # Expiry leaves no receipt, so only an import's keys stop the same file from restoring the turns.
    CascadeRule(
        table="idempotency_keys",
        key_columns=("conversation_id", "key_hash"),
        condition=f"""r.expires_at IS NULL AND {_TURN_COVERED}
            AND NOT CASE WHEN {_IS_EXPIRY} THEN {_IS_IMPORT_KEY} ELSE {_IS_CALL_RECORD} END""",
        assignment="""expires_at = (
            arrived_at AT TIME ZONE interval '0' + turnkeep.get_idempotency_key_retention()
        ) AT TIME ZONE interval '0'""",  # the fixed time zone makes the addition immutable, as Citus requires
    ),
    CascadeRule(
        table="idempotency_keys",
        key_columns=("conversation_id", "key_hash"),
        condition="""r.key_hash = turnkeep.get_expired_agent_key() AND turnkeep.is_expired_agent_covered(
            r.conversation_id, r.body_hash, r.arrived_at,
            e.scope, e.reason, e.conversation_id, convert_to(e.agent, 'UTF8'), e.cutoff
        )""",
    ),
    # Foreign keys delete the conversation's outbox event and dead letters.
    CascadeRule(
        table="conversations",
        key_columns=("id",),
        condition="""e.scope = 'user' AND turnkeep.is_turn_covered(
            r.id, 1, r.written_at, e.conversation_id, e.first_seq, e.last_seq, e.since, e.cutoff
        )""",
        receipt_kind="conversations",
        conversation_id="r.id",
    ),
)

CLAIM_ERASURES_SQL = """
SELECT id, user_id, conversation_id, is_receipt, requested_at > now() - $2::interval AS may_be_cached
FROM turnkeep.claim_erasures($1)
"""

_CLAIM_COLUMNS = "user_id bytea, id uuid"
# OFFSET 0 keeps the subquery from being flattened into a join, so each erasure is one index lookup.
_CLAIMED_ERASURE = """LATERAL (
    SELECT * FROM turnkeep.erasures WHERE (user_id, id) = (claim.user_id, claim.id) OFFSET 0
) e"""
CLAIMED_ERASURES = f"{build_rows_sql(_CLAIM_COLUMNS, first_parameter=2)} claim, {_CLAIMED_ERASURE}"  # follows $1


def _build_apply_rule_sql(rule: CascadeRule) -> str:
    """A row that several erasures cover is counted once, for the oldest of them.

    The locked rows are grouped by all but the last column of their primary key, so each group is one index scan.
    """
    table, key = f"turnkeep.{rule.table}", ("user_id", *rule.key_columns)
    prefix, last_column = key[:-1], key[-1]
    command = f"UPDATE {table} r SET {rule.assignment} FROM" if rule.assignment else f"DELETE FROM {table} r USING"
    return f"""
    WITH batch AS (
        SELECT DISTINCT ON ({_qualify_columns("locked", key)}) e.id AS erasure_id, locked.*
        FROM {CLAIMED_ERASURES}, LATERAL (
            SELECT {_qualify_columns("r", key)}, {rule.conversation_id} AS affected_conversation_id FROM {table} r
            WHERE r.user_id = claim.user_id AND {rule.condition} LIMIT $1 FOR UPDATE SKIP LOCKED
        ) locked
        ORDER BY {_qualify_columns("locked", key)}, e.requested_at
    ), key_groups AS MATERIALIZED (
        SELECT {", ".join(prefix)}, array_agg({last_column}) AS last_values FROM batch GROUP BY {", ".join(prefix)}
    ), changed AS (
        {command} key_groups g
        WHERE ({_qualify_columns("r", prefix)}) = ({_qualify_columns("g", prefix)})
            AND r.{last_column} = ANY (g.last_values) AND ($2::bytea IS NULL OR r.user_id = $2)
    )
    SELECT erasure_id, count(*) AS row_count,
        array_remove(array_agg(DISTINCT affected_conversation_id), NULL) AS conversation_ids
    FROM batch GROUP BY erasure_id
    """


def _qualify_columns(alias: str, columns: tuple[str, ...]) -> str:
    return ", ".join(f"{alias}.{column}" for column in columns)


APPLY_RULE_SQL = {rule: _build_apply_rule_sql(rule) for rule in CASCADE_RULES}

_REMAINING_ROW_COUNT = " + ".join(
    f"""(SELECT count(*) FROM (
        SELECT 1 FROM turnkeep.{rule.table} r WHERE r.user_id = claim.user_id AND {rule.condition}
        LIMIT {_MAX_COUNTED_ROWS}
    ) covered)"""
    for rule in CASCADE_RULES
)

_AWAITED_ERASURE_COUNT = """(
    SELECT count(*) FROM turnkeep.erasures
    WHERE user_id = claim.user_id AND id = ANY (e.awaited_ids) AND finished_at IS NULL
)"""

# An agent's conversations are deleted by child erasures, or by those that expiry had already opened.
_REMAINING_AGENT_CONVERSATION_COUNT = f"""CASE WHEN e.scope = 'agent' THEN (
    SELECT count(*) FROM (
        SELECT 1 FROM {build_remaining_conversations_sql("claim.user_id")} LIMIT {_MAX_COUNTED_CONVERSATIONS}
    ) covered
) + (
    SELECT count(*) FROM turnkeep.erasures WHERE user_id = claim.user_id AND finished_at IS NULL AND NOT is_receipt
) ELSE 0 END"""

COUNT_REMAINING_ROWS_SQL = f"""
SELECT e.id, {_REMAINING_ROW_COUNT} + {_AWAITED_ERASURE_COUNT} + {_REMAINING_AGENT_CONVERSATION_COUNT} AS row_count
FROM {build_rows_sql(_CLAIM_COLUMNS)} claim, {_CLAIMED_ERASURE}
"""

PUBLISH_COMPLETIONS_SQL = """
SELECT turnkeep.publish_erasure_completion(user_id, id) FROM unnest($1::bytea[], $2::uuid[]) AS claim (user_id, id)
"""

SAVE_PROGRESS_SQL = f"""
UPDATE turnkeep.erasures e SET
    removed = turnkeep.add_counts(removed, progress.removed_counts), remaining = progress.remaining_count,
    visited_at = now(), finished_at = CASE WHEN progress.remaining_count = 0 THEN clock.saved_at END,
    agent = CASE WHEN progress.remaining_count = 0 THEN NULL ELSE agent END,
    user_external_id = CASE WHEN progress.remaining_count = 0 THEN NULL ELSE user_external_id END,
    conversation_external_id = CASE WHEN progress.remaining_count = 0 THEN NULL ELSE conversation_external_id END
FROM {build_rows_sql(f"{_CLAIM_COLUMNS}, removed_counts jsonb, remaining_count bigint")} progress,
    (SELECT statement_timestamp() AS saved_at) clock
WHERE (e.user_id, e.id) = (progress.user_id, progress.id)
"""

# Once finished, only receipts and the parts of a cleanup are kept, because a replay needs them. The counts of any other
# erasure are added to its parent's, if it has one.
DELETE_FINISHED_ERASURES_SQL = f"""
DELETE FROM turnkeep.erasures e USING {build_rows_sql(_CLAIM_COLUMNS)} claim
WHERE (e.user_id, e.id) = (claim.user_id, claim.id) AND NOT e.is_receipt AND e.reason <> 'cleanup'
RETURNING e.parent, e.removed
"""

# The parent is looked up by id alone, because a tenant's erasure does not have the user_id of its children.
ADD_TO_PARENT_SQL = "UPDATE turnkeep.erasures SET removed = turnkeep.add_counts(removed, $2) WHERE id = $1"


@dataclass
class ClaimedErasure:
    """A pending erasure that the current transaction has locked, and its progress in that transaction."""

    id: UUID
    user_id: bytes
    is_receipt: bool
    may_be_cached: bool
    conversation_ids: set[bytes]  # the erasure's own, and those of the changed rows
    removed_counts: Counter[str] = field(default_factory=Counter)
    has_reached_limit: bool = False

    @property
    def key(self) -> tuple[bytes, UUID]:
        return self.user_id, self.id


async def claim_erasures(session: Session, *, max_erasures: int, cache_lifetime: timedelta) -> list[ClaimedErasure]:
    """Lock pending erasures: receipts first, then the least recently visited."""
    return [
        ClaimedErasure(
            id=row["id"],
            user_id=row["user_id"],
            is_receipt=row["is_receipt"],
            may_be_cached=row["may_be_cached"],
            conversation_ids={row["conversation_id"]} - {None},
        )
        for row in await session.fetch(CLAIM_ERASURES_SQL, max_erasures, cache_lifetime)
    ]


async def delete_covered_rows(session: Session, erasures: list[ClaimedErasure], max_rows: int) -> None:
    """Apply each rule to at most `max_rows` unlocked rows of each erasure, and record the progress in `erasures`."""
    erasures_by_id = {erasure.id: erasure for erasure in erasures}
    keys = [erasure.key for erasure in erasures]
    for rule, query in APPLY_RULE_SQL.items():
        for row in await fetch_with_rows(session, query, max_rows, rows=keys):
            erasure = erasures_by_id[row["erasure_id"]]
            erasure.conversation_ids.update(row["conversation_ids"])
            erasure.has_reached_limit |= row["row_count"] == max_rows
            if rule.receipt_kind:
                erasure.removed_counts[rule.receipt_kind] += row["row_count"]


async def save_progress(session: Session, erasures: list[ClaimedErasure]) -> None:
    """Store the counts, and finish each erasure that covers no remaining row."""
    counted_keys = [erasure.key for erasure in erasures if not erasure.has_reached_limit]
    count_rows = await fetch_with_rows(session, COUNT_REMAINING_ROWS_SQL, rows=counted_keys)
    remaining_counts = {row["id"]: row["row_count"] for row in count_rows}
    finished_keys = [erasure.key for erasure in erasures if remaining_counts.get(erasure.id) == 0]
    if finished_keys:
        await session.execute(PUBLISH_COMPLETIONS_SQL, *zip(*finished_keys, strict=True))
    progress_rows = [
        (*erasure.key, _encode_counts(erasure.removed_counts), remaining_counts.get(erasure.id)) for erasure in erasures
    ]
    await execute_with_rows(session, SAVE_PROGRESS_SQL, rows=progress_rows)

    counts_by_parent: defaultdict[UUID, Counter[str]] = defaultdict(Counter)
    for parent_id, removed_counts in await fetch_with_rows(session, DELETE_FINISHED_ERASURES_SQL, rows=finished_keys):
        if parent_id:
            counts_by_parent[parent_id].update(msgspec.json.decode(removed_counts))
    for parent_id, counts in sorted(counts_by_parent.items()):
        await session.execute(ADD_TO_PARENT_SQL, parent_id, _encode_counts(counts))


def _encode_counts(counts: Counter[str]) -> str:
    return msgspec.json.encode(dict(counts)).decode()
