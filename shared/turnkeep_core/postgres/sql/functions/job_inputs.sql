-- What a worker reads to process an event. They are functions so that Citus plans them on the user's node.

-- Returns no row unless the event has the lease `p_lease`. The columns from `generation` on are null if its
-- conversation is not live. `summary_seq` is that of the latest live checkpoint at or below the summary's watermark.
CREATE FUNCTION turnkeep.get_event_state(
    p_user_id bytea, p_conversation_id bytea, p_lease bigint, p_idle_delay interval
) RETURNS TABLE (
    failures jsonb, due_at timestamptz, is_bulk boolean, read_at timestamptz,
    tenant_id int, tenant_name text, salt bytea, settings jsonb,
    generation timestamptz, input_version bigint, conversation_id bytea, conversation_external_id text, agent text,
    keeps_memories boolean, deleted_spans int8multirange, last_seq int, due_seq int, summary_due_seq int,
    summarized_seq int, extracted_seq int, indexed_seq int, embedded_seq int,
    summary_seq int, summary_text bytea, has_statements boolean
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT e.failures, e.due_at, e.is_bulk, now(), t.id, t.name, t.salt, t.settings,
        c.generation, c.input_version, c.id, c.external_id, c.agent,
        c.is_memory_enabled AND c.tier = 'standard', c.deleted_spans, c.last_seq,
        CASE WHEN c.written_at + p_idle_delay <= now() THEN c.last_seq ELSE c.due_seq END, c.summary_due_seq,
        c.summarized_seq, c.extracted_seq, c.indexed_seq, c.embedded_seq,
        summary.through, summary.text,
        EXISTS (
            SELECT 1 FROM turnkeep.statements s
            WHERE (s.user_id, s.conversation_id, s.generation) = (p_user_id, p_conversation_id, c.generation)
                AND s.seq > c.extracted_seq
        )
    FROM turnkeep.outbox_events e
    JOIN turnkeep.tenants t ON t.id = e.tenant_id
    LEFT JOIN turnkeep.live_conversations c ON (c.user_id, c.id) = (e.user_id, e.conversation_id)
    LEFT JOIN LATERAL (
        SELECT s.text, s.through FROM turnkeep.summaries s
        WHERE (s.user_id, s.conversation_id, s.generation) = (p_user_id, p_conversation_id, c.generation)
            AND s.through <= c.summarized_seq
            AND turnkeep.is_summary_live(s.sources, s.arrived_at, c.erased_seqs, c.retention_cutoff)
        ORDER BY s.through DESC LIMIT 1
    ) summary ON true
    WHERE (e.user_id, e.conversation_id, e.lease) = (p_user_id, p_conversation_id, p_lease);
END $$;

-- The live turns from `p_first_seq` on, up to `p_max_turns` or the turn that reaches `p_max_bytes`. The first is
-- usually the turn at the watermark, so two are returned at any size, which guarantees an unprocessed one.
CREATE FUNCTION turnkeep.get_turn_page(
    p_user_id bytea, p_conversation_id bytea, p_generation timestamptz, p_first_seq int,
    p_max_turns int, p_max_bytes int
) RETURNS TABLE (
    seq int, created_at timestamptz, utc_offset int, interrupted boolean, messages bytea, trace_context bytea,
    has_next boolean
) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT t.seq, t.created_at, t.utc_offset, t.interrupted, t.messages, t.trace_context, t.has_next FROM (
        SELECT t.*, lead(true, 1, false) OVER preceding_turns AS has_next,
            row_number() OVER preceding_turns AS turn_number,
            sum(length(t.messages)) OVER preceding_turns - length(t.messages) AS preceding_bytes
        FROM turnkeep.live_turns t
        WHERE (t.user_id, t.conversation_id, t.generation) = (p_user_id, p_conversation_id, p_generation)
            AND t.seq >= p_first_seq
        WINDOW preceding_turns AS (ORDER BY t.seq ROWS UNBOUNDED PRECEDING) ORDER BY t.seq LIMIT p_max_turns
    ) t WHERE t.turn_number <= 2 OR t.preceding_bytes < p_max_bytes ORDER BY t.seq;
END $$;
