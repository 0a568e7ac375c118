-- The `live_` views hide erased and expired rows that the cascade has not deleted yet.

CREATE VIEW turnkeep.live_users AS
SELECT u.*,
    coalesce(turnkeep.get_retention_cutoff(t.max_age, t.max_age_cutoff), 'epoch') AS retention_cutoff,
    -- A lower bound of the time at which the user's unpinned memories expire. Null if they have expired.
    coalesce(standard.expires_at, CASE WHEN u.active_until > t.fact_cutoff THEN u.active_until END) + t.fact_extra
        AS facts_expire_at
FROM turnkeep.users u JOIN (
    SELECT *, turnkeep.get_fact_expiry_cutoff(fact_extra, fact_expiry_cutoff) AS fact_cutoff FROM turnkeep.tenants
) t ON t.id = u.tenant_id
-- Any one such conversation. Unlike LIMIT, DISTINCT ON admits the query's filter on the user, by which Citus routes it.
LEFT JOIN LATERAL (
    SELECT DISTINCT ON (c.user_id) c.user_id, c.expires_at FROM turnkeep.conversations c
    WHERE c.user_id = u.id AND c.tier = 'standard' AND turnkeep.is_conversation_live(
        c.generation, c.expires_at, turnkeep.get_erased_at(u.erased_at, u.erased_agents, c.agent), t.fact_cutoff
    )
) standard ON standard.user_id = u.id
WHERE t.name IS NOT NULL;

CREATE VIEW turnkeep.live_conversations AS
SELECT c.*, u.retention_cutoff, u.memory_disabled_at, u.memory_disabled_at IS NULL AS is_memory_enabled
FROM turnkeep.conversations c JOIN turnkeep.live_users u ON u.id = c.user_id
WHERE turnkeep.is_conversation_live(
    c.generation, c.expires_at, turnkeep.get_erased_at(u.erased_at, u.erased_agents, c.agent), now()
);

CREATE VIEW turnkeep.live_turns AS
SELECT t.*
FROM turnkeep.turns t JOIN turnkeep.live_conversations c
    ON (c.user_id, c.id, c.generation) = (t.user_id, t.conversation_id, t.generation)
WHERE turnkeep.is_turn_live(t.seq, t.arrived_at, c.erased_seqs, c.retention_cutoff);

CREATE VIEW turnkeep.live_summaries AS
SELECT s.*
FROM turnkeep.summaries s JOIN turnkeep.live_conversations c
    ON (c.user_id, c.id, c.generation) = (s.user_id, s.conversation_id, s.generation)
WHERE turnkeep.is_summary_live(s.sources, s.arrived_at, c.erased_seqs, c.retention_cutoff);

-- A statement can outlive its conversation, so it is checked against the pending erasures directly.
CREATE VIEW turnkeep.live_statements AS
SELECT s.user_id, s.id, s.public_id, s.conversation_id, s.conversation, s.generation, s.seq, s.arrived_at, s.stated_at,
    s.key, s.key_id, s.value, s.retracts, s.model, s.kind, s.event_date, s.is_pinned,
    s.duplicate_ids, s.conflict_ids, s.context_spans, s.fallback_value, s.fallback_date, s.agent,
    coalesce(s.quote_spans, turnkeep.build_turn_spans(s.seq, s.seq)) AS quote_spans,
    (c.expires_at > now() AND s.arrived_at > u.retention_cutoff) IS TRUE AS is_source_live,
    CASE WHEN c.expires_at > now() AND s.arrived_at > u.retention_cutoff THEN s.quote END AS quote,
    CASE WHEN c.expires_at > now() AND s.arrived_at > u.retention_cutoff THEN s.fallback_quote END AS fallback_quote,
    -- No TTL changes this row before this time.
    least(u.facts_expire_at, CASE WHEN c.expires_at > now() THEN c.expires_at END) AS valid_until
FROM turnkeep.statements s
JOIN turnkeep.live_users u ON u.id = s.user_id
LEFT JOIN turnkeep.conversations c ON (c.user_id, c.id, c.generation) = (s.user_id, s.conversation_id, s.generation)
WHERE s.arrived_at > turnkeep.get_erased_at('-infinity', u.erased_agents, s.agent)
AND (s.is_pinned OR (s.arrived_at > u.retention_cutoff AND u.facts_expire_at IS NOT NULL)) AND NOT EXISTS (
    SELECT 1 FROM turnkeep.erasures e
    WHERE e.user_id = s.user_id AND e.finished_at IS NULL
        AND NOT turnkeep.is_statement_preserved(s.is_pinned, e.reason, e.preserves_facts)
        AND turnkeep.is_statement_covered(
            s.conversation_id, s.seq, s.arrived_at, s.key_id, s.public_id,
            e.scope, e.conversation_id, e.first_seq, e.last_seq, e.since, e.cutoff, e.key_id, e.statement_ids
        )
);

CREATE VIEW turnkeep.live_core_facts AS
SELECT f.*
FROM turnkeep.core_facts f JOIN turnkeep.live_users u ON u.id = f.user_id
WHERE NOT EXISTS (
    SELECT 1 FROM turnkeep.erasures e
    WHERE e.user_id = f.user_id AND e.finished_at IS NULL
        AND turnkeep.is_core_fact_covered(
            f.key_id, f.arrived_at, e.key_id, e.statement_ids, e.cutoff, e.scope, e.reason
        )
);
