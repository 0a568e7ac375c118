-- Facts become memories with a key. `statements` and `core_facts` are rewritten, to give each row a random public id.

ALTER TABLE turnkeep.users ADD memory_disabled_at timestamptz;

ALTER TABLE turnkeep.conversations
    ADD deleted_spans int8multirange NOT NULL DEFAULT '{}',
    ADD private_seqs int4multirange NOT NULL DEFAULT '{}',
    ADD forget_spans int8multirange NOT NULL DEFAULT '{}';

ALTER TABLE turnkeep.statements
    ALTER conversation_id DROP NOT NULL, ALTER conversation DROP NOT NULL,
    ALTER generation DROP NOT NULL, ALTER seq DROP NOT NULL,
    ALTER key DROP NOT NULL, ALTER key_id DROP NOT NULL,
    ADD public_id uuid NOT NULL DEFAULT gen_random_uuid(),
    ADD kind text NOT NULL DEFAULT 'fact',
    ADD event_date text,
    ADD quote_spans int8multirange,
    ADD is_pinned boolean NOT NULL DEFAULT false,
    ADD duplicate_ids uuid[] NOT NULL DEFAULT '{}',
    ADD conflict_ids uuid[] NOT NULL DEFAULT '{}',
    ADD vector_model text,
    ADD vector bytea,
    ADD context_spans int8multirange NOT NULL DEFAULT '{}',
    ADD fallback_value bytea,
    ADD fallback_quote bytea,
    ADD fallback_date text;
DROP INDEX turnkeep.statements_by_age;
CREATE INDEX statements_by_age ON turnkeep.statements (tenant_id, arrived_at) WHERE NOT is_pinned;

ALTER TABLE turnkeep.core_facts ADD public_id uuid NOT NULL DEFAULT gen_random_uuid();

ALTER TABLE turnkeep.erasures
    ADD statement_ids uuid[], ADD redacted_ids uuid[], ADD tombstones jsonb, ADD awaited_ids uuid[];

ALTER TABLE turnkeep.activity
    ADD kept_proposals bigint NOT NULL DEFAULT 0, ADD dropped_proposals bigint NOT NULL DEFAULT 0;

-- Earlier versions did not record the sources of a deleted fact, so every turn that precedes its erasure is covered.
UPDATE turnkeep.conversations c SET
    private_seqs = int4multirange(int4range(1, covered.last_seq + 1)),
    deleted_spans = int8multirange(int8range(100000000, (covered.last_seq + 1::bigint) * 100000000))
FROM (
    SELECT t.user_id, t.conversation_id, t.generation, max(t.seq) AS last_seq
    FROM turnkeep.turns t JOIN (
        SELECT user_id, max(cutoff) AS cutoff FROM turnkeep.erasures
        WHERE scope = 'facts' AND reason = 'requested' GROUP BY user_id
    ) e ON e.user_id = t.user_id AND t.arrived_at <= e.cutoff
    GROUP BY t.user_id, t.conversation_id, t.generation
) covered
WHERE (c.user_id, c.id, c.generation) = (covered.user_id, covered.conversation_id, covered.generation);
