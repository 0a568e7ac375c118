-- Writing turns, for the REST API, the proxy and imports.

-- Append a batch of turns, and return one row for each turn, in order. `outcome` is one of:
--   stored          stored as `seq`; the conversation's version changed from `old_version` to `new_version`
--   repeated        stored earlier, as `seq`, under the same idempotency key
--   key_conflict    its idempotency key was used with a different body
--   tier_conflict   it is temporary, but the conversation is standard
--   agent_conflict  it names an agent, but the conversation has another one or none
--   needs_review    data was erased after `read_at`, or the turn refers to a stored one (see domain/write_rules.py)
--   busy            another transaction holds the user's lock, and `p_wait_for_lock` is false
-- `p_is_reviewed` skips the checks that return `needs_review`. `p_routing_id` is any one of the batch's users.
--
-- Consecutive turns of one conversation form a run, which locks the user and updates the conversation's row only once.
CREATE FUNCTION turnkeep.append_turns(
    p_routing_id bytea, p_turns turnkeep.new_turn[], p_wait_for_lock boolean, p_is_reviewed boolean
) RETURNS TABLE (outcome text, seq int, old_version bigint, new_version bigint) LANGUAGE plpgsql
SET lock_timeout = '2s' SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_column
DECLARE
    v_turn turnkeep.new_turn;
    v_user record;
    v_conversation turnkeep.conversations;
    v_is_run_boundary boolean := true;
    v_due_at timestamptz;  -- when the run's event is due; null until the run stores a turn
    v_checked_since timestamptz;  -- the run's user has no receipt that was requested after this time
BEGIN
    IF NOT p_wait_for_lock THEN
        -- Locked users are skipped, but a statement can still block on a row that is being inserted or deleted.
        SET LOCAL lock_timeout = '25ms';
    END IF;
    FOR v_index IN 1 .. cardinality(p_turns) LOOP
        v_turn := p_turns[v_index];
        IF v_is_run_boundary THEN
            v_user := turnkeep.lock_user(v_turn.tenant_id, v_turn.user_id, p_wait_for_lock, v_turn.conversation_id);
            v_due_at := NULL;
            v_checked_since := 'infinity';
        END IF;

        <<store_turn>> BEGIN
            outcome := CASE WHEN v_user.logical_clock IS NULL THEN 'busy' END;
            IF outcome IS NULL AND coalesce(v_turn.key_hash, v_turn.request_hash) IS NOT NULL THEN
                SELECT seq, CASE
                    WHEN v_turn.key_hash IS NULL OR is_pending
                    THEN CASE WHEN NOT p_is_reviewed AND (seq > 0 OR v_turn.key_hash IS NULL) THEN 'needs_review' END
                    WHEN body_hash = v_turn.body_hash THEN 'repeated'
                    ELSE 'key_conflict'
                END INTO seq, outcome
                FROM turnkeep.idempotency_keys
                WHERE (user_id, conversation_id, key_hash)
                    = (v_turn.user_id, v_turn.conversation_id, coalesce(v_turn.key_hash, v_turn.request_hash));
            END IF;
            IF outcome IS NULL AND v_turn.read_at < v_checked_since AND NOT p_is_reviewed THEN
                SELECT 'needs_review' INTO outcome FROM turnkeep.erasures
                WHERE user_id = v_turn.user_id AND requested_at > v_turn.read_at AND is_receipt LIMIT 1;
                v_checked_since := CASE WHEN FOUND THEN v_checked_since ELSE v_turn.read_at END;
            END IF;
            EXIT store_turn WHEN outcome IS NOT NULL;

            IF v_due_at IS NULL THEN
                SELECT * INTO v_conversation FROM turnkeep.conversations
                WHERE user_id = v_turn.user_id AND id = v_turn.conversation_id
                    AND turnkeep.is_conversation_live(
                        generation, expires_at, turnkeep.get_erased_at(v_user.erased_at, v_user.erased_agents, agent),
                        v_user.logical_clock
                    );
                IF NOT FOUND THEN
                    v_conversation := turnkeep.create_conversation(
                        v_turn.tenant_id, v_turn.user_id, v_turn.user_external_id, v_turn.conversation_id,
                        v_turn.conversation_external_id, v_turn.tier::turnkeep.tier, v_turn.agent,
                        v_turn.temporary_ttl_seconds, v_turn.standard_ttl_seconds
                    );
                    v_user.logical_clock := v_conversation.generation;
                END IF;
            END IF;

            IF v_turn.tier = 'temporary' AND v_conversation.tier = 'standard' THEN
                outcome := 'tier_conflict';
            ELSIF v_turn.agent <> coalesce(v_conversation.agent, '') THEN
                outcome := 'agent_conflict';
            ELSIF p_is_reviewed OR v_turn.is_imported THEN
                NULL;
            ELSIF v_turn.continues_tool_loop AND v_conversation.revised_at > v_turn.read_at THEN
                outcome := 'needs_review';
            ELSIF v_turn.external_id IS NOT NULL THEN
                SELECT 'needs_review' INTO outcome FROM turnkeep.turns
                WHERE (user_id, conversation_id, external_id)
                        = (v_turn.user_id, v_turn.conversation_id, v_turn.external_id)
                    AND generation = v_conversation.generation AND NOT v_conversation.erased_seqs @> seq
                LIMIT 1;
            END IF;
            EXIT store_turn WHEN outcome IS NOT NULL;

            outcome := 'stored';
            seq := greatest(v_turn.seq, v_conversation.last_seq + 1);
            old_version := v_conversation.version;
            new_version := turnkeep.generate_version();
            IF v_turn.is_imported THEN
                -- An import keeps its seqs, and can skip the model jobs. The cache entry cannot be extended.
                v_conversation.erased_seqs := v_conversation.erased_seqs
                    + int4multirange(int4range(v_conversation.last_seq + 1, seq));
                IF v_turn.skips_models AND v_conversation.summarized_seq >= v_conversation.summary_due_seq THEN
                    v_conversation.summarized_seq := seq;
                END IF;
                IF v_turn.skips_models AND v_conversation.extracted_seq = v_conversation.last_seq THEN
                    v_conversation.extracted_seq := seq;
                END IF;
                old_version := NULL;
            END IF;
            v_conversation.last_seq := seq;
            v_conversation.version := new_version;
            v_conversation.exchange_count := v_conversation.exchange_count + v_turn.counts_as_exchange::int;
            v_conversation.pending_tokens := v_conversation.pending_tokens + v_turn.token_count;
            IF v_conversation.exchange_count >= v_turn.summary_every
                OR v_conversation.pending_tokens >= v_turn.summary_threshold_tokens
            THEN
                v_conversation.exchange_count := 0;
                v_conversation.pending_tokens := 0;
                v_conversation.summary_due_seq := seq;
            END IF;
            IF v_conversation.summary_due_seq = seq OR v_turn.is_urgent THEN
                v_conversation.due_seq := seq;
                v_due_at := now();
            END IF;
            v_due_at := coalesce(v_due_at, v_user.logical_clock + make_interval(secs => v_turn.idle_seconds));

            INSERT INTO turnkeep.turns (
                user_id, conversation_id, generation, seq, arrived_at, created_at, utc_offset, interrupted,
                external_id, metadata, messages, previous_replies, attempted_at, model_call, trace_context
            ) VALUES (
                v_turn.user_id, v_turn.conversation_id, v_conversation.generation, v_conversation.last_seq,
                v_user.logical_clock, v_turn.created_at, v_turn.utc_offset, v_turn.interrupted,
                v_turn.external_id, v_turn.metadata, v_turn.messages, v_turn.previous_replies,
                least(v_turn.attempted_at, v_user.logical_clock), v_turn.model_call, v_turn.trace_context
            );
            IF v_turn.key_hash IS NOT NULL THEN
                INSERT INTO turnkeep.idempotency_keys (user_id, conversation_id, key_hash, body_hash, seq, arrived_at)
                VALUES (
                    v_turn.user_id, v_turn.conversation_id, v_turn.key_hash, v_turn.body_hash, v_conversation.last_seq,
                    v_user.logical_clock
                ) ON CONFLICT (user_id, conversation_id, key_hash) DO UPDATE
                SET (body_hash, seq, arrived_at, expires_at, is_pending)
                    = (excluded.body_hash, excluded.seq, excluded.arrived_at, NULL, false);
            END IF;
        END store_turn;

        v_is_run_boundary := (p_turns[v_index + 1]).conversation_id IS DISTINCT FROM v_turn.conversation_id;
        IF v_is_run_boundary AND v_due_at IS NOT NULL THEN
            v_conversation.expires_at := turnkeep.compute_expiry(
                v_user.logical_clock, v_conversation.tier, v_conversation.has_own_ttl, v_conversation.own_ttl_seconds,
                v_turn.temporary_ttl_seconds, v_turn.standard_ttl_seconds
            );
            UPDATE turnkeep.conversations SET
                last_seq = v_conversation.last_seq, erased_seqs = v_conversation.erased_seqs,
                version = v_conversation.version, written_at = v_user.logical_clock,
                activated_at = CASE
                    WHEN v_turn.is_imported THEN least(v_turn.created_at, v_user.activated_at)
                    ELSE greatest(activated_at, v_user.activated_at)
                END,
                expires_at = v_conversation.expires_at, sweep_at = least(sweep_at, v_conversation.expires_at),
                oldest_at = coalesce(oldest_at, v_user.logical_clock),
                exchange_count = v_conversation.exchange_count, summary_due_seq = v_conversation.summary_due_seq,
                summarized_seq = v_conversation.summarized_seq, due_seq = v_conversation.due_seq,
                extracted_seq = v_conversation.extracted_seq, pending_tokens = v_conversation.pending_tokens
            WHERE user_id = v_turn.user_id AND id = v_turn.conversation_id;
            PERFORM turnkeep.enqueue_event(
                v_turn.tenant_id, v_turn.user_id, v_turn.conversation_id, v_due_at, p_is_bulk => v_turn.is_imported
            );
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

-- Replace the messages of the turn `p_seq` with those of `p_turn`, and delete the tool rounds that follow it, up to
-- `p_last_merged_seq`. The turn keeps its times and its facts, and no erasure is opened.
CREATE FUNCTION turnkeep.revise_turn(
    p_turn turnkeep.new_turn, p_seq int, p_last_merged_seq int, p_has_new_user_message boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_user_id bytea := p_turn.user_id;
    v_conversation_id bytea := p_turn.conversation_id;
    v_user record := turnkeep.lock_user(p_turn.tenant_id, v_user_id, p_conversation_id => v_conversation_id);
    v_key_expires_at timestamptz := v_user.logical_clock + turnkeep.get_idempotency_key_retention();
    v_conversation turnkeep.conversations;
BEGIN
    PERFORM turnkeep.discard_summaries(v_user_id, v_conversation_id, p_seq, p_last_merged_seq);
    SELECT * INTO v_conversation FROM turnkeep.conversations WHERE user_id = v_user_id AND id = v_conversation_id;

    UPDATE turnkeep.turns SET
        messages = p_turn.messages, interrupted = p_turn.interrupted, previous_replies = p_turn.previous_replies,
        external_id = coalesce(p_turn.external_id, external_id), metadata = coalesce(p_turn.metadata, metadata),
        attempted_at = least(p_turn.attempted_at, v_user.logical_clock), model_call = p_turn.model_call,
        last_merged_seq = greatest(last_merged_seq, p_last_merged_seq), trace_context = p_turn.trace_context
    WHERE (user_id, conversation_id, generation, seq)
        = (v_user_id, v_conversation_id, v_conversation.generation, p_seq);
    DELETE FROM turnkeep.index_entries
    WHERE (user_id, conversation_id, generation) = (v_user_id, v_conversation_id, v_conversation.generation)
        AND seq BETWEEN p_seq AND p_last_merged_seq;
    DELETE FROM turnkeep.dead_letters
    WHERE (user_id, conversation_id) = (v_user_id, v_conversation_id) AND seq BETWEEN p_seq AND p_last_merged_seq
        AND (job <> 'extract' OR seq > p_seq);
    IF p_last_merged_seq > p_seq THEN
        DELETE FROM turnkeep.turns
        WHERE (user_id, conversation_id, generation) = (v_user_id, v_conversation_id, v_conversation.generation)
            AND seq > p_seq AND seq <= p_last_merged_seq AND NOT v_conversation.erased_seqs @> seq;
        -- Facts from the merged turns now belong to the revised turn, so that erasing it still erases them.
        UPDATE turnkeep.statements SET seq = p_seq, quote_spans = NULL
        WHERE (user_id, conversation_id, generation) = (v_user_id, v_conversation_id, v_conversation.generation)
            AND seq > p_seq AND seq <= p_last_merged_seq AND NOT v_conversation.erased_seqs @> seq;
        IF FOUND THEN
            PERFORM turnkeep.invalidate_profile(v_user_id);
            PERFORM turnkeep.publish_memory_change(v_user_id, 'extraction');
        END IF;
        UPDATE turnkeep.idempotency_keys SET expires_at = v_key_expires_at
        WHERE (user_id, conversation_id) = (v_user_id, v_conversation_id) AND expires_at IS NULL
            AND seq > p_seq AND seq <= p_last_merged_seq;
    END IF;

    -- The old messages' tokens are not subtracted, so the summary can fall due early, but never late.
    IF p_seq > v_conversation.summary_due_seq THEN
        v_conversation.pending_tokens := v_conversation.pending_tokens + p_turn.token_count;
    END IF;
    IF v_conversation.pending_tokens >= p_turn.summary_threshold_tokens THEN
        v_conversation.exchange_count := 0;
        v_conversation.pending_tokens := 0;
        v_conversation.summary_due_seq := v_conversation.last_seq;
        v_conversation.due_seq := v_conversation.last_seq;
    END IF;
    v_conversation.expires_at := turnkeep.compute_expiry(
        v_user.logical_clock, v_conversation.tier, v_conversation.has_own_ttl, v_conversation.own_ttl_seconds,
        p_turn.temporary_ttl_seconds, p_turn.standard_ttl_seconds
    );
    UPDATE turnkeep.conversations SET
        erased_seqs = erased_seqs + int4multirange(int4range(p_seq + 1, p_last_merged_seq + 1)),
        written_at = v_user.logical_clock, revised_at = v_user.logical_clock,
        activated_at = greatest(activated_at, v_user.activated_at),
        expires_at = v_conversation.expires_at, sweep_at = least(sweep_at, v_conversation.expires_at),
        indexed_seq = least(indexed_seq, p_seq - 1), embedded_seq = least(embedded_seq, p_seq - 1),
        extracted_seq = least(extracted_seq, CASE WHEN p_has_new_user_message THEN p_seq - 1 END),
        exchange_count = v_conversation.exchange_count, pending_tokens = v_conversation.pending_tokens,
        summary_due_seq = v_conversation.summary_due_seq,
        due_seq = greatest(v_conversation.due_seq, CASE WHEN p_has_new_user_message AND p_turn.is_urgent THEN p_seq END)
    WHERE user_id = v_user_id AND id = v_conversation_id;
    PERFORM turnkeep.enqueue_event(p_turn.tenant_id, v_user_id, v_conversation_id, now(), p_is_bulk => false);
END $$;

-- How long an idempotency key is kept if its turn was deleted or was never stored.
CREATE FUNCTION turnkeep.get_idempotency_key_retention() RETURNS interval LANGUAGE sql IMMUTABLE AS $$
    SELECT interval '168 hours'
$$;
