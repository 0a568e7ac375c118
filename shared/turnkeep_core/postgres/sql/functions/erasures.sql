-- Opening erasures. Each function hides its scope immediately, at a cost that is independent of the scope's size, and
-- inserts the row from which the cascade deletes the data. All but open_erasure lock the user themselves.

-- Insert a pending erasure, and remove its text from the statements that it does not cover. `p_cutoff` defaults to the
-- user's logical clock. The caller holds the user's lock.
CREATE FUNCTION turnkeep.open_erasure(
    p_user_id bytea, p_scope turnkeep.erasure_scope,
    p_reason turnkeep.erasure_reason,
    p_conversation_id bytea DEFAULT NULL, p_key_id bytea DEFAULT NULL,
    p_first_seq int DEFAULT 1, p_last_seq int DEFAULT NULL,
    p_since timestamptz DEFAULT '-infinity', p_cutoff timestamptz DEFAULT NULL, p_is_truncation boolean DEFAULT false,
    p_parent uuid DEFAULT NULL, p_removed jsonb DEFAULT '{}', p_id uuid DEFAULT gen_random_uuid(),
    p_statement_ids uuid[] DEFAULT NULL, p_tombstones jsonb DEFAULT NULL,
    p_agent_id bytea DEFAULT NULL, p_agent text DEFAULT NULL, p_requested_by text DEFAULT NULL,
    p_conversation_external_id text DEFAULT NULL
) RETURNS turnkeep.erasures LANGUAGE plpgsql AS $$
DECLARE
    v_user record;
    v_redacted_ids uuid[];
    v_erasure turnkeep.erasures;
BEGIN
    PERFORM turnkeep.invalidate_profile(p_user_id);
    SELECT tenant_id, external_id, logical_clock INTO STRICT v_user FROM turnkeep.users WHERE id = p_user_id;
    p_last_seq := coalesce(p_last_seq, 2147483646);
    p_cutoff := coalesce(p_cutoff, v_user.logical_clock);
    -- The maximum age is exempt, because the turns of one extraction reach it within minutes of each other.
    IF p_scope = 'turns' AND p_reason <> 'aged' THEN
        v_redacted_ids := turnkeep.redact_turns(
            p_user_id, p_conversation_id, p_first_seq, p_last_seq, p_since, p_cutoff
        );
    ELSIF p_tombstones IS NOT NULL THEN
        v_redacted_ids := turnkeep.redact_tombstones(p_user_id, p_tombstones, coalesce(p_statement_ids, '{}'));
    END IF;
    INSERT INTO turnkeep.erasures (
        id, tenant_id, scope, reason, parent, user_id, conversation_id, key_id, first_seq, last_seq,
        since, cutoff, is_truncation, removed, requested_at, statement_ids, redacted_ids, tombstones,
        agent_id, agent, requested_by, user_external_id, conversation_external_id
    ) VALUES (
        p_id, v_user.tenant_id, p_scope, p_reason, p_parent, p_user_id, p_conversation_id, p_key_id, p_first_seq,
        p_last_seq, p_since, p_cutoff, p_is_truncation, p_removed, v_user.logical_clock,
        p_statement_ids, v_redacted_ids, p_tombstones, p_agent_id, p_agent, p_requested_by,
        v_user.external_id, p_conversation_external_id
    ) RETURNING * INTO v_erasure;
    PERFORM turnkeep.publish_erased_memories(v_user.tenant_id, p_user_id, p_id);
    RETURN v_erasure;
END $$;

CREATE FUNCTION turnkeep.erase_user(
    p_tenant_id int, p_user_id bytea, p_parent uuid DEFAULT NULL, p_requested_by text DEFAULT NULL
) RETURNS turnkeep.erasures LANGUAGE plpgsql AS $$
DECLARE
    v_erasure turnkeep.erasures;
BEGIN
    PERFORM turnkeep.lock_user(p_tenant_id, p_user_id);
    v_erasure := turnkeep.open_erasure(
        p_user_id, 'user', 'requested', p_parent => p_parent, p_requested_by => p_requested_by
    );
    -- A user who has disabled memory keeps that choice, unless `p_parent` is erasing the whole tenant.
    UPDATE turnkeep.users SET
        external_id = NULL, erased_at = logical_clock, active_until = '-infinity',
        memory_disabled_at = CASE WHEN p_parent IS NULL THEN memory_disabled_at END
    WHERE id = p_user_id;
    RETURN v_erasure;
END $$;

-- A user who deletes their only standard conversation is still active, so their other facts get a grace period.
CREATE FUNCTION turnkeep.extend_active_period(
    p_user_id bytea, p_conversation_expires_at timestamptz, p_reason turnkeep.erasure_reason
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_active_until timestamptz := least(
        p_conversation_expires_at, now() + CASE p_reason WHEN 'requested' THEN interval '30 days' ELSE '0' END
    );
BEGIN
    UPDATE turnkeep.users SET active_until = greatest(active_until, v_active_until) WHERE id = p_user_id;
END $$;

-- Hide the agent's conversations and statements. A worker then calls erase_conversation for each conversation.
CREATE FUNCTION turnkeep.erase_agent(
    p_tenant_id int, p_user_id bytea, p_agent_id bytea, p_agent text, p_requested_by text
) RETURNS turnkeep.erasures LANGUAGE plpgsql AS $$
DECLARE
    v_user record := turnkeep.lock_user(p_tenant_id, p_user_id);
    v_erased_agents jsonb := coalesce(v_user.erased_agents, '{}') || jsonb_build_object(p_agent, v_user.logical_clock);
    v_expires_at timestamptz;
BEGIN
    SELECT expires_at INTO v_expires_at FROM turnkeep.conversations
    WHERE user_id = p_user_id AND agent = p_agent AND tier = 'standard' AND generation > v_user.erased_at
        AND isfinite(activated_at)
    ORDER BY activated_at DESC LIMIT 1;
    IF FOUND THEN
        PERFORM turnkeep.extend_active_period(p_user_id, v_expires_at, 'requested');
    END IF;
    UPDATE turnkeep.users SET erased_agents = v_erased_agents WHERE id = p_user_id;
    RETURN turnkeep.open_erasure(
        p_user_id, 'agent', 'requested', p_agent_id => p_agent_id, p_agent => p_agent, p_requested_by => p_requested_by
    );
END $$;

CREATE FUNCTION turnkeep.erase_conversation(
    p_tenant_id int, p_user_id bytea, p_conversation_id bytea, p_reason turnkeep.erasure_reason,
    p_parent uuid DEFAULT NULL, p_requested_by text DEFAULT NULL
) RETURNS turnkeep.erasures LANGUAGE plpgsql AS $$
DECLARE
    v_user record := turnkeep.lock_user(p_tenant_id, p_user_id);
    v_deleted record;
    v_agent_erasure_id uuid;
    v_since timestamptz := '-infinity';
BEGIN
    DELETE FROM turnkeep.conversations WHERE user_id = p_user_id AND id = p_conversation_id
    RETURNING tier, generation, expires_at, agent, external_id INTO v_deleted;
    IF v_deleted.agent IS NOT NULL THEN
        SELECT id INTO v_agent_erasure_id FROM turnkeep.erasures
        WHERE user_id = p_user_id AND finished_at IS NULL AND scope = 'agent'
            AND (id = p_parent OR (agent = v_deleted.agent AND cutoff >= v_deleted.generation))
        ORDER BY requested_at LIMIT 1;
    END IF;
    IF v_agent_erasure_id IS NOT NULL THEN
        -- This row fences the retries and imports that name the conversation, but not its agent.
        INSERT INTO turnkeep.idempotency_keys (
            user_id, conversation_id, key_hash, body_hash, seq, arrived_at, expires_at
        ) VALUES (
            p_user_id, p_conversation_id, uuid_send(v_agent_erasure_id), 'agent', 0, v_user.logical_clock, 'infinity'
        ) ON CONFLICT DO NOTHING;
        -- Unless this is a request of its own, it is a part of that erasure, even if the sweep or a write got here
        -- first. Earlier generations may have had another agent.
        IF p_parent IS NOT NULL OR p_reason <> 'requested' THEN
            p_parent := v_agent_erasure_id;
            p_reason := 'requested';
            v_since := v_deleted.generation;
        END IF;
    ELSIF v_deleted.agent IS NOT NULL AND p_reason <> 'requested' THEN
        INSERT INTO turnkeep.idempotency_keys (
            user_id, conversation_id, key_hash, body_hash, seq, arrived_at, expires_at
        ) VALUES (
            p_user_id, p_conversation_id, turnkeep.get_expired_agent_key(), convert_to(v_deleted.agent, 'UTF8'), 0,
            v_deleted.generation, 'infinity'
        );
    END IF;
    IF v_deleted.tier = 'standard' AND v_deleted.generation > v_user.erased_at THEN
        PERFORM turnkeep.extend_active_period(p_user_id, v_deleted.expires_at, p_reason);
    END IF;
    RETURN turnkeep.open_erasure(
        p_user_id, 'conversation', p_reason, p_conversation_id, p_since => v_since, p_parent => p_parent,
        p_removed => CASE WHEN v_deleted.tier IS NULL THEN '{}' ELSE '{"conversations": 1}' END::jsonb,
        p_requested_by => p_requested_by, p_conversation_external_id => v_deleted.external_id
    );
END $$;

-- Erase the turns from `p_first_seq` to `p_last_seq`, or to the newest turn if `p_last_seq` is null.
CREATE FUNCTION turnkeep.erase_turns(
    p_tenant_id int, p_user_id bytea, p_conversation_id bytea, p_first_seq int, p_last_seq int,
    p_reason turnkeep.erasure_reason, p_parent uuid DEFAULT NULL, p_requested_by text DEFAULT NULL
) RETURNS turnkeep.erasures LANGUAGE plpgsql AS $$
DECLARE
    v_is_truncation boolean := p_last_seq IS NULL AND p_reason = 'requested';
    v_conversation turnkeep.conversations;
    v_erased_seqs int4multirange;
    v_removed jsonb;
BEGIN
    PERFORM turnkeep.lock_user(p_tenant_id, p_user_id);
    SELECT * INTO v_conversation FROM turnkeep.conversations WHERE user_id = p_user_id AND id = p_conversation_id;
    IF NOT FOUND OR p_first_seq > v_conversation.last_seq THEN
        -- No such turn is stored, but facts can remain from a turn with that seq in an expired generation.
        RETURN turnkeep.open_erasure(
            p_user_id, 'turns', p_reason, p_conversation_id, p_first_seq => p_first_seq, p_last_seq => p_last_seq,
            p_cutoff => v_conversation.generation - interval '1 microsecond', p_is_truncation => v_is_truncation,
            p_parent => p_parent, p_requested_by => p_requested_by
        );
    END IF;

    p_last_seq := least(p_last_seq, v_conversation.last_seq);
    v_erased_seqs := v_conversation.erased_seqs + int4multirange(int4range(p_first_seq, p_last_seq, '[]'));
    -- The few summaries are deleted here. A job could overwrite them before the cascade counts them for the receipt.
    v_removed := jsonb_build_object(
        'summaries', turnkeep.discard_summaries(p_user_id, p_conversation_id, p_first_seq, p_last_seq)
    );
    UPDATE turnkeep.conversations SET
        erased_seqs = v_erased_seqs,
        exchange_count = CASE
            WHEN v_is_truncation THEN least(exchange_count, greatest(p_first_seq - 1 - summary_due_seq, 0))
            ELSE exchange_count
        END
    WHERE user_id = p_user_id AND id = p_conversation_id;
    DELETE FROM turnkeep.dead_letters
    WHERE user_id = p_user_id AND conversation_id = p_conversation_id AND v_erased_seqs @> seq;
    -- A regeneration may have moved an erased tool round into the previous replies of the preceding turn.
    UPDATE turnkeep.turns SET previous_replies = NULL
    WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, v_conversation.generation)
        AND seq = upper(int4multirange(int4range(0, p_first_seq)) - v_erased_seqs) - 1
        AND last_merged_seq >= p_first_seq;

    IF v_is_truncation AND p_first_seq = 1 THEN
        -- Clearing a conversation also erases the facts that remain from its earlier generations.
        RETURN turnkeep.open_erasure(
            p_user_id, 'turns', p_reason, p_conversation_id, p_is_truncation => true, p_parent => p_parent,
            p_removed => v_removed, p_requested_by => p_requested_by
        );
    END IF;
    RETURN turnkeep.open_erasure(
        p_user_id, 'turns', p_reason, p_conversation_id, p_first_seq => p_first_seq, p_last_seq => p_last_seq,
        p_since => v_conversation.generation, p_is_truncation => v_is_truncation, p_parent => p_parent,
        p_removed => v_removed, p_requested_by => p_requested_by
    );
END $$;

-- Replace the messages of the turn `p_seq` with `p_messages`, which lack those of an erased tool loop, and discard what
-- was derived from the old ones. A turn that arrived after `p_cutoff` is unchanged. The caller holds the user's lock.
CREATE FUNCTION turnkeep.redact_messages(
    p_tenant_id int, p_user_id bytea, p_conversation_id bytea, p_seq int, p_messages bytea, p_cutoff timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_generation timestamptz;
    v_copying_ids uuid[];
BEGIN
    SELECT generation INTO v_generation FROM turnkeep.conversations WHERE user_id = p_user_id AND id = p_conversation_id;
    p_cutoff := coalesce(p_cutoff, 'infinity');
    UPDATE turnkeep.turns SET messages = p_messages
    WHERE (user_id, conversation_id, generation, seq) = (p_user_id, p_conversation_id, v_generation, p_seq)
        AND arrived_at <= p_cutoff;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    DELETE FROM turnkeep.index_entries
    WHERE (user_id, conversation_id, generation, seq) = (p_user_id, p_conversation_id, v_generation, p_seq);
    PERFORM turnkeep.reset_watermark(p_tenant_id, p_user_id, p_conversation_id, 'index', p_seq, p_is_bulk => false);
    PERFORM turnkeep.discard_summaries(p_user_id, p_conversation_id, p_seq, p_seq);
    v_copying_ids := ARRAY(
        SELECT public_id FROM turnkeep.statements
        WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, v_generation)
            AND context_spans && turnkeep.build_turn_spans(p_seq, p_seq)
    );
    IF cardinality(turnkeep.apply_fallbacks(p_user_id, v_copying_ids)) > 0 THEN
        PERFORM turnkeep.publish_memory_change(p_user_id, 'erasure');
    END IF;
END $$;

-- Erase the statements and the core fact of `p_key_id`, and the statements `p_ids`. If both are null, erase all.
CREATE FUNCTION turnkeep.open_memory_erasure(
    p_tenant_id int, p_user_id bytea, p_key_id bytea, p_ids uuid[], p_requested_by text
) RETURNS turnkeep.erasures LANGUAGE plpgsql AS $$
DECLARE
    v_user record := turnkeep.lock_user(p_tenant_id, p_user_id);
    v_tombstones jsonb;
BEGIN
    IF p_key_id IS NULL AND p_ids IS NULL THEN
        PERFORM turnkeep.add_period_tombstones(p_user_id, '-infinity', v_user.logical_clock);
    ELSE
        v_tombstones := turnkeep.add_statement_tombstones(p_user_id, p_key_id, p_ids);
    END IF;
    RETURN turnkeep.open_erasure(
        p_user_id, 'facts', 'requested', p_key_id => p_key_id, p_statement_ids => p_ids, p_tombstones => v_tombstones,
        p_requested_by => p_requested_by
    );
END $$;

-- Erase the unpinned statements that arrived up to `p_cutoff` (by default, all), because they have expired or aged.
CREATE FUNCTION turnkeep.erase_old_statements(
    p_tenant_id int, p_user_id bytea, p_reason turnkeep.erasure_reason, p_cutoff timestamptz DEFAULT NULL
) RETURNS turnkeep.erasures LANGUAGE plpgsql AS $$
BEGIN
    PERFORM turnkeep.lock_user(p_tenant_id, p_user_id);
    RETURN turnkeep.open_erasure(p_user_id, 'facts', p_reason, p_cutoff => p_cutoff);
END $$;

-- Erase the user's unpinned memories if they have expired. Call it under the user's lock before any change that extends
-- their lifetime, or facts that reads have already hidden would reappear.
CREATE FUNCTION turnkeep.expire_facts(p_tenant_id int, p_user_id bytea) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM 1 FROM turnkeep.statements WHERE user_id = p_user_id AND NOT is_pinned LIMIT 1;
    IF FOUND AND (SELECT facts_expire_at IS NULL FROM turnkeep.live_users WHERE id = p_user_id) THEN
        PERFORM turnkeep.erase_old_statements(p_tenant_id, p_user_id, 'expired');
    END IF;
END $$;

-- Erase the conversation's turns that arrived at or before `p_retention_cutoff`.
CREATE FUNCTION turnkeep.erase_aged_turns(
    p_tenant_id int, p_user_id bytea, p_conversation_id bytea, p_retention_cutoff timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_summary_cutoff timestamptz := p_retention_cutoff + (now() - p_retention_cutoff) / 10;
    v_conversation turnkeep.conversations;
    v_oldest_retained record;
    v_summary_start_seq int;
BEGIN
    PERFORM turnkeep.lock_user(p_tenant_id, p_user_id);
    SELECT * INTO v_conversation FROM turnkeep.conversations WHERE user_id = p_user_id AND id = p_conversation_id;
    SELECT seq, arrived_at INTO v_oldest_retained FROM turnkeep.turns
    WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, v_conversation.generation)
        AND arrived_at > p_retention_cutoff
    ORDER BY seq LIMIT 1;
    IF NOT v_conversation.erased_seqs @> int4range(1, coalesce(v_oldest_retained.seq, v_conversation.last_seq + 1)) THEN
        PERFORM turnkeep.erase_turns(p_tenant_id, p_user_id, p_conversation_id, 1, v_oldest_retained.seq - 1, 'aged');
    END IF;

    -- A summary that must restart skips turns in the last tenth of the maximum age. Otherwise a long conversation would
    -- be summarized from the start each time that one more turn reached that age.
    SELECT seq INTO v_summary_start_seq FROM turnkeep.turns
    WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, v_conversation.generation)
        AND arrived_at > v_summary_cutoff
    ORDER BY seq LIMIT 1;
    UPDATE turnkeep.conversations SET
        oldest_at = v_oldest_retained.arrived_at,
        summarized_seq = CASE
            WHEN summarized_seq < v_conversation.summarized_seq
            THEN greatest(summarized_seq, least(v_summary_start_seq - 1, v_conversation.summarized_seq))
            ELSE summarized_seq
        END
    WHERE user_id = p_user_id AND id = p_conversation_id;
END $$;

-- Reopen an erasure from its receipt, in a database restored from an earlier backup. It keeps the original `p_cutoff`,
-- so data written after the original erasure survives. `p_agent` is null unless the user has data of `p_agent_id`.
CREATE FUNCTION turnkeep.replay_erasure(
    p_tenant_id int, p_user_id bytea, p_receipt_id uuid, p_scope turnkeep.erasure_scope,
    p_reason turnkeep.erasure_reason,
    p_conversation_id bytea, p_key_id bytea, p_first_seq int, p_last_seq int, p_since timestamptz, p_cutoff timestamptz,
    p_statement_ids uuid[], p_tombstones jsonb, p_agent_id bytea, p_agent text, p_requested_by text
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_conversation record;
    v_conversation_external_id text;
    v_covered record;
    v_agent_bytes bytea := convert_to(p_agent, 'UTF8');
    v_removed jsonb := '{}';
BEGIN
    PERFORM turnkeep.lock_user(p_tenant_id, p_user_id);
    IF p_reason = 'cleanup' AND EXISTS (
        SELECT 1 FROM turnkeep.conversations
        WHERE user_id = p_user_id AND id = p_conversation_id AND generation <= p_cutoff AND written_at > p_cutoff
    ) THEN
        p_since := 'infinity';  -- the conversation has been continued since the restore, so no row is covered
    ELSIF p_scope = 'facts' AND p_tombstones IS NULL THEN
        PERFORM turnkeep.add_period_tombstones(p_user_id, '-infinity', p_cutoff);
    ELSIF p_scope = 'facts' THEN
        p_statement_ids := turnkeep.replay_tombstones(p_user_id, p_tombstones, p_statement_ids);
    ELSIF p_scope = 'agent' THEN
        DELETE FROM turnkeep.idempotency_keys
        WHERE user_id = p_user_id AND key_hash = turnkeep.get_expired_agent_key() AND body_hash = v_agent_bytes
            AND arrived_at <= p_cutoff;
        -- `erased_agents` is not used, because it would also hide the turns that were appended after the restore.
        WITH deleted AS (
            DELETE FROM turnkeep.statements WHERE user_id = p_user_id AND agent = p_agent AND arrived_at <= p_cutoff
            RETURNING key
        )
        SELECT jsonb_build_object('facts', count(key), 'memories', count(*) - count(key)) INTO v_removed FROM deleted;
    END IF;
    SELECT external_id INTO v_conversation_external_id FROM turnkeep.conversations
    WHERE user_id = p_user_id AND id = p_conversation_id AND generation <= p_cutoff;
    PERFORM turnkeep.open_erasure(
        p_user_id, p_scope, p_reason, p_conversation_id, p_key_id, p_first_seq, p_last_seq, p_since, p_cutoff,
        p_id => p_receipt_id, p_statement_ids => p_statement_ids, p_tombstones => p_tombstones,
        p_removed => v_removed, p_agent_id => p_agent_id, p_requested_by => p_requested_by,
        p_conversation_external_id => v_conversation_external_id
    );
    FOR v_conversation IN
        SELECT id, generation, written_at FROM turnkeep.conversations
        WHERE user_id = p_user_id AND id = coalesce(p_conversation_id, id) AND generation <= p_cutoff
            AND p_scope <> 'facts' AND (p_scope <> 'agent' OR agent = p_agent)
    LOOP
        SELECT min(seq) AS first_seq, max(seq) AS last_seq INTO v_covered FROM turnkeep.turns
        WHERE (user_id, conversation_id, generation) = (p_user_id, v_conversation.id, v_conversation.generation)
            AND turnkeep.is_turn_covered(
                conversation_id, seq, arrived_at, p_conversation_id, p_first_seq, p_last_seq, p_since, p_cutoff
            );
        IF p_scope <> 'turns' AND v_conversation.written_at <= p_cutoff THEN
            -- A second erasure with the reason 'cleanup' would be kept and exported too.
            PERFORM turnkeep.erase_conversation(
                p_tenant_id, p_user_id, v_conversation.id, coalesce(nullif(p_reason, 'cleanup'), 'expired'), p_receipt_id
            );
        ELSIF v_covered.first_seq IS NOT NULL THEN
            PERFORM turnkeep.erase_turns(
                p_tenant_id, p_user_id, v_conversation.id, v_covered.first_seq, v_covered.last_seq,
                p_reason, p_receipt_id
            );
        END IF;
    END LOOP;
    IF p_scope = 'user'
        AND NOT EXISTS (SELECT 1 FROM turnkeep.conversations WHERE user_id = p_user_id)
        AND NOT EXISTS (SELECT 1 FROM turnkeep.live_core_facts WHERE user_id = p_user_id)
        AND NOT EXISTS (SELECT 1 FROM turnkeep.live_statements WHERE user_id = p_user_id)
    THEN
        UPDATE turnkeep.users SET external_id = NULL WHERE id = p_user_id;
    END IF;
END $$;

-- Add two JSON objects of counts, key by key.
CREATE FUNCTION turnkeep.add_counts(p_left jsonb, p_right jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(
        jsonb_object_agg(key, coalesce((p_left -> key)::bigint, 0) + coalesce((p_right -> key)::bigint, 0)), '{}'
    )
    FROM jsonb_object_keys(p_left || p_right) AS key
$$;
