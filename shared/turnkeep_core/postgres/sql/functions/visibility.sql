-- The rules for which rows are visible, and which rows an erasure covers. Views, functions and repositories call these
-- predicates instead of repeating them. Each is a single expression over columns, which the planner inlines.

-- Rows that arrived at or before this time exceed the tenant's maximum age. Null if the tenant never had one.
CREATE FUNCTION turnkeep.get_retention_cutoff(p_max_age interval, p_max_age_cutoff timestamptz)
RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT greatest(now() - p_max_age, p_max_age_cutoff)
$$;

-- A user's extracted facts have expired if the last standard conversation expired at or before this time.
CREATE FUNCTION turnkeep.get_fact_expiry_cutoff(p_fact_extra interval, p_fact_expiry_cutoff timestamptz)
RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT greatest(now() - p_fact_extra, p_fact_expiry_cutoff)
$$;

-- The user's rows of `p_agent`, which may be null, are erased if they were created at or before this time.
CREATE FUNCTION turnkeep.get_erased_at(p_user_erased_at timestamptz, p_erased_agents jsonb, p_agent text)
RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT greatest(p_user_erased_at, (p_erased_agents ->> p_agent)::timestamptz)
$$;

-- `p_erased_at` is the result of get_erased_at for the conversation's agent.
CREATE FUNCTION turnkeep.is_conversation_live(
    p_generation timestamptz, p_expires_at timestamptz, p_erased_at timestamptz, p_as_of timestamptz
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT p_generation > p_erased_at AND p_expires_at > p_as_of
$$;

-- For a turn or an index entry of a live conversation's current generation.
CREATE FUNCTION turnkeep.is_turn_live(
    p_seq int, p_arrived_at timestamptz, p_erased_seqs int4multirange, p_retention_cutoff timestamptz
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT NOT p_erased_seqs @> p_seq AND p_arrived_at > p_retention_cutoff
$$;

-- For a summary of a live conversation's current generation.
CREATE FUNCTION turnkeep.is_summary_live(
    p_sources int4multirange, p_arrived_at timestamptz, p_erased_seqs int4multirange, p_retention_cutoff timestamptz
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT NOT p_erased_seqs && p_sources AND p_arrived_at > p_retention_cutoff
$$;

-- The `is_..._covered` predicates take the row's columns, then the erasure's. The caller joins the two on user_id.
CREATE FUNCTION turnkeep.is_turn_covered(
    p_conversation_id bytea, p_seq int, p_arrived_at timestamptz,
    p_erased_conversation_id bytea, p_first_seq int, p_last_seq int, p_since timestamptz, p_cutoff timestamptz
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    -- A range condition can use an index, whereas "is null or equal" cannot.
    SELECT p_conversation_id >= coalesce(p_erased_conversation_id, '')
        AND p_conversation_id <= coalesce(p_erased_conversation_id, '\xffffffffffffffffffffffffffffffff')
        AND p_seq BETWEEN p_first_seq AND p_last_seq
        AND p_arrived_at BETWEEN p_since AND p_cutoff
$$;

-- A statement is covered with its cited turn. open_erasure removes the text that it has copied from any other turn.
-- An agent's erasure is matched by the statement's agent instead.
CREATE FUNCTION turnkeep.is_statement_covered(
    p_conversation_id bytea, p_seq int, p_arrived_at timestamptz, p_key_id bytea, p_public_id uuid,
    p_scope turnkeep.erasure_scope, p_erased_conversation_id bytea,
    p_first_seq int, p_last_seq int, p_since timestamptz, p_cutoff timestamptz,
    p_erased_key_id bytea, p_erased_ids uuid[]
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT p_arrived_at BETWEEN p_since AND p_cutoff AND CASE
        WHEN p_scope = 'facts' THEN (p_erased_key_id IS NULL AND p_erased_ids IS NULL)
            OR p_key_id = p_erased_key_id OR p_public_id = ANY (p_erased_ids)
        WHEN p_erased_conversation_id IS NULL THEN p_scope = 'user'
        ELSE p_conversation_id = p_erased_conversation_id AND p_seq BETWEEN p_first_seq AND p_last_seq
    END
$$;

-- Whether an erasure keeps a statement that it covers. If it erases the cited turn, it then removes only the quote.
CREATE FUNCTION turnkeep.is_statement_preserved(
    p_is_pinned boolean, p_reason turnkeep.erasure_reason, p_preserves_facts boolean
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT p_preserves_facts OR (p_is_pinned AND p_reason IN ('expired', 'aged'))
$$;

-- The key of the row in `idempotency_keys` whose `body_hash` is the agent of an expired conversation, in UTF-8.
CREATE FUNCTION turnkeep.get_expired_agent_key() RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
    SELECT 'expired agent'::bytea
$$;

CREATE FUNCTION turnkeep.is_expired_agent_covered(
    p_conversation_id bytea, p_agent bytea, p_arrived_at timestamptz, p_scope turnkeep.erasure_scope,
    p_reason turnkeep.erasure_reason, p_erased_conversation_id bytea, p_erased_agent bytea, p_cutoff timestamptz
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT p_reason = 'requested' AND p_scope IN ('user', 'conversation', 'agent')
        AND (p_scope <> 'agent' OR p_agent = p_erased_agent)
        AND turnkeep.is_turn_covered(
            p_conversation_id, 1, p_arrived_at, p_erased_conversation_id, 1, 1, '-infinity', p_cutoff
        )
$$;

CREATE FUNCTION turnkeep.is_core_fact_covered(
    p_key_id bytea, p_arrived_at timestamptz, p_erased_key_id bytea, p_erased_ids uuid[],
    p_cutoff timestamptz, p_scope turnkeep.erasure_scope, p_reason turnkeep.erasure_reason
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(p_key_id = p_erased_key_id, p_erased_ids IS NULL) AND p_arrived_at <= p_cutoff
        AND p_scope IN ('user', 'facts') AND p_reason = 'requested'
$$;
