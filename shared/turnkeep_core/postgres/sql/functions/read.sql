-- The reads of the request path. One with a `p_routing_id` takes a batch, and returns one row for each item, in order.
-- `p_routing_id` is any one of the batch's users. Citus runs the function on that user's node.
--
-- They are functions so that they can pin their planner settings. A plan cached while a table was small would keep
-- using a sequential scan as the table grew.

-- The versions against which every cache entry is validated. `version` is null if the conversation is not live, and
-- `profile_version` is null if the user does not exist. `has_other_conversations` is false unless `p_for_prompt`.
CREATE FUNCTION turnkeep.get_versions(
    p_routing_id bytea, p_user_ids bytea[], p_conversation_ids bytea[], p_for_prompt boolean
) RETURNS TABLE (
    version bigint, profile_version bigint, logical_clock timestamptz, read_at timestamptz,
    retention_cutoff timestamptz, has_other_conversations boolean, agent text
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    v_user_id bytea;
    v_conversation_id bytea;
    v_tenant_id int;
    v_erased_at timestamptz;
    v_erased_agents jsonb;
    v_loaded_tenant_id int;
    v_tenant_cutoff timestamptz;  -- as in live_users; null if the user or the tenant does not exist
BEGIN
    read_at := now();
    has_other_conversations := false;
    -- Each statement reads one table. Citus caches the plans of such statements, but would plan a join for every read.
    FOR v_index IN 1 .. cardinality(p_user_ids) LOOP
        v_user_id := p_user_ids[v_index];
        v_conversation_id := p_conversation_ids[v_index];
        SELECT u.tenant_id, u.profile_version, u.logical_clock, u.erased_at, u.erased_agents
        INTO v_tenant_id, profile_version, logical_clock, v_erased_at, v_erased_agents
        FROM turnkeep.users u WHERE u.id = v_user_id;
        IF v_tenant_id IS DISTINCT FROM v_loaded_tenant_id THEN
            SELECT coalesce(turnkeep.get_retention_cutoff(t.max_age, t.max_age_cutoff), 'epoch') INTO v_tenant_cutoff
            FROM turnkeep.tenants t WHERE t.id = v_tenant_id AND t.name IS NOT NULL;
            v_loaded_tenant_id := v_tenant_id;
        END IF;
        retention_cutoff := v_tenant_cutoff;
        IF v_tenant_cutoff IS NULL THEN
            version := NULL;
            agent := NULL;
            profile_version := NULL;
            logical_clock := read_at;
        ELSE
            SELECT c.version, c.agent INTO version, agent FROM turnkeep.conversations c
            WHERE c.user_id = v_user_id AND c.id = v_conversation_id AND turnkeep.is_conversation_live(
                c.generation, c.expires_at, turnkeep.get_erased_at(v_erased_at, v_erased_agents, c.agent), read_at
            );
        END IF;
        IF p_for_prompt THEN
            PERFORM 1 FROM turnkeep.conversations c
            WHERE c.user_id = v_user_id AND c.id <> v_conversation_id AND c.tier = 'standard' LIMIT 1;
            has_other_conversations := FOUND;
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

-- A conversation's summary and newest turns with a seq below `before_seq`. It returns at most `max_turns` turns, whose
-- messages total at most `max_bytes`. `version` is null if the conversation is not live. `skipped_seqs` are the live
-- turns up to `through` from which the summary was not made.
CREATE FUNCTION turnkeep.get_recent_turns(
    p_routing_id bytea, p_user_ids bytea[], p_conversation_ids bytea[],
    p_before_seqs int[], p_max_turns int[], p_max_bytes bigint[]
) RETURNS TABLE (
    version bigint, first_seq int, last_seq int, erased_seqs int4multirange, oldest_at timestamptz,
    summary bytea, through int, skipped_seqs int4multirange, newest_first turnkeep.stored_turn[]
) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    v_request record;
BEGIN
    FOR v_request IN
        SELECT * FROM unnest(p_user_ids, p_conversation_ids, p_before_seqs, p_max_turns, p_max_bytes)
            AS r (user_id, conversation_id, before_seq, max_turns, max_bytes)
    LOOP
        SELECT c.version, coalesce(oldest.seq, c.last_seq + 1), least(c.last_seq, v_request.before_seq - 1),
            c.erased_seqs, coalesce(oldest.arrived_at, now()), latest.text, latest.through,
            coalesce(
                int4multirange(int4range(least(oldest.seq, latest.through), latest.through))
                    - latest.sources - c.erased_seqs,
                '{}'
            ),
            ARRAY(
                SELECT (t.seq, t.created_at, t.utc_offset, t.interrupted, t.messages)::turnkeep.stored_turn
                FROM (
                    SELECT t.*,
                        sum(length(t.messages)) OVER (ORDER BY t.seq DESC ROWS UNBOUNDED PRECEDING) AS total_bytes
                    FROM turnkeep.turns t
                    WHERE (t.user_id, t.conversation_id, t.generation) = (v_request.user_id, c.id, c.generation)
                        AND t.seq >= oldest.seq AND t.seq < v_request.before_seq
                        AND turnkeep.is_turn_live(t.seq, t.arrived_at, c.erased_seqs, c.retention_cutoff)
                    ORDER BY t.seq DESC LIMIT v_request.max_turns
                ) t WHERE t.total_bytes <= v_request.max_bytes ORDER BY t.seq DESC
            )
        INTO version, first_seq, last_seq, erased_seqs, oldest_at, summary, through, skipped_seqs, newest_first
        FROM turnkeep.live_conversations c
        LEFT JOIN LATERAL (
            SELECT t.seq, t.arrived_at FROM turnkeep.turns t
            WHERE (t.user_id, t.conversation_id, t.generation) = (v_request.user_id, c.id, c.generation)
                AND t.seq >= lower(int4multirange(int4range(1, NULL)) - c.erased_seqs)
                AND turnkeep.is_turn_live(t.seq, t.arrived_at, c.erased_seqs, c.retention_cutoff)
            ORDER BY t.seq LIMIT 1
        ) oldest ON true
        LEFT JOIN LATERAL (
            SELECT s.text, s.through, s.sources FROM turnkeep.summaries s
            WHERE (s.user_id, s.conversation_id, s.generation) = (v_request.user_id, c.id, c.generation)
                AND s.through < v_request.before_seq
                AND turnkeep.is_summary_live(s.sources, s.arrived_at, c.erased_seqs, c.retention_cutoff)
            ORDER BY s.through DESC LIMIT 1
        ) latest ON true
        WHERE c.user_id = v_request.user_id AND c.id = v_request.conversation_id;
        RETURN NEXT;
    END LOOP;
END $$;

-- A user's statements and core facts, in order of arrival. A live user who has none gets one row, whose `public_id` is
-- null. What was derived from `p_excluded_conversation_id`, from the turn `p_excluded_seq` on, is omitted.
-- `ages_from` and `valid_until` are at most `p_max_time`.
CREATE FUNCTION turnkeep.get_statements(
    p_user_id bytea, p_includes_all_agents boolean, p_agent text,
    p_excluded_conversation_id bytea, p_excluded_seq int, p_max_time timestamptz
) RETURNS TABLE (
    profile_version bigint, is_memory_enabled boolean, user_id bytea, id bigint, public_id uuid, agent text,
    key text, value bytea, retracts boolean, core boolean, kind text, event_date text, is_pinned boolean,
    conversation text, conversation_id bytea, seq int, quote bytea, quote_spans int8multirange,
    duplicate_ids uuid[], conflict_ids uuid[],
    stated_at timestamptz, arrived_at timestamptz, ages_from timestamptz, valid_until timestamptz
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT u.profile_version, u.memory_disabled_at IS NULL, s.*
    FROM turnkeep.live_users u LEFT JOIN (
        SELECT user_id, id, public_id, agent, key, value, retracts, false, kind, event_date, is_pinned,
            conversation, CASE WHEN is_source_live THEN conversation_id END, seq, quote, quote_spans,
            duplicate_ids, conflict_ids, stated_at, arrived_at,
            CASE WHEN is_source_live OR NOT is_pinned THEN arrived_at ELSE p_max_time END,
            least(valid_until, p_max_time)
        FROM turnkeep.live_statements
        WHERE user_id = p_user_id AND (p_includes_all_agents OR agent IS NULL OR agent = p_agent) AND (
            conversation_id = p_excluded_conversation_id AND is_source_live
            AND greatest(seq, (upper(context_spans) - 1) / turnkeep.get_positions_per_turn()) >= p_excluded_seq
        ) IS NOT TRUE
        UNION ALL
        SELECT user_id, 0, public_id, NULL, key, value, false, true, 'fact', NULL, true,
            NULL, NULL, NULL, NULL, NULL, '{}', '{}', stated_at, arrived_at, p_max_time, p_max_time
        FROM turnkeep.live_core_facts WHERE user_id = p_user_id
    ) s ON s.user_id = u.id
    WHERE u.id = p_user_id ORDER BY s.arrived_at, s.id;
END $$;
