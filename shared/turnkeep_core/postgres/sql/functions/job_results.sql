-- Watermarks, and the results that jobs store. A `store_` function calls advance_watermark and returns its result,
-- so the user's lock is never held across a network round trip.

-- The compare-and-set that commits a job. Returns false if the conversation is no longer live, if its input_version
-- has changed since the job read it, or if another run has already moved the watermark from `p_expected_seq`.
CREATE FUNCTION turnkeep.advance_watermark(
    p_user_id bytea, p_conversation_id bytea, p_input_version bigint, p_job text, p_expected_seq int, p_new_seq int
) RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '3s' AS $$
DECLARE
    v_version bigint := turnkeep.generate_version();
    v_user record;
    v_now timestamptz;
BEGIN
    SELECT erased_at, erased_agents INTO v_user FROM turnkeep.users WHERE id = p_user_id FOR NO KEY UPDATE;
    IF v_user.erased_agents IS NOT NULL THEN
        SELECT turnkeep.get_erased_at(v_user.erased_at, v_user.erased_agents, agent) INTO v_user.erased_at
        FROM turnkeep.conversations WHERE user_id = p_user_id AND id = p_conversation_id;
    END IF;
    v_now := clock_timestamp();
    UPDATE turnkeep.conversations SET
        summarized_seq = CASE WHEN p_job = 'summarise' THEN p_new_seq ELSE summarized_seq END,
        extracted_seq = CASE WHEN p_job = 'extract' THEN p_new_seq ELSE extracted_seq END,
        indexed_seq = CASE WHEN p_job = 'index' THEN p_new_seq ELSE indexed_seq END,
        embedded_seq = CASE WHEN p_job = 'embed' THEN p_new_seq ELSE embedded_seq END,
        version = CASE WHEN p_job = 'summarise' THEN v_version ELSE version END
    WHERE user_id = p_user_id AND id = p_conversation_id AND input_version = p_input_version
        AND turnkeep.is_conversation_live(generation, expires_at, v_user.erased_at, v_now)
        AND p_expected_seq = CASE
            WHEN p_job = 'summarise' THEN summarized_seq WHEN p_job = 'extract' THEN extracted_seq
            WHEN p_job = 'index' THEN indexed_seq WHEN p_job = 'embed' THEN embedded_seq
        END;
    RETURN FOUND;
END $$;

-- Lower a job's watermark, so that the job processes the turns from `p_first_seq` on again.
CREATE FUNCTION turnkeep.reset_watermark(
    p_tenant_id int, p_user_id bytea, p_conversation_id bytea, p_job text, p_first_seq int,
    p_is_bulk boolean DEFAULT true
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_input_version bigint := turnkeep.generate_version();
    v_watermark int := p_first_seq - 1;
BEGIN
    PERFORM turnkeep.lock_user(p_tenant_id, p_user_id);
    IF p_job = 'summarise' THEN
        -- A summary can resume only from a checkpoint.
        SELECT coalesce(max(through), 0) INTO v_watermark FROM turnkeep.live_summaries
        WHERE user_id = p_user_id AND conversation_id = p_conversation_id AND through < p_first_seq;
    END IF;
    UPDATE turnkeep.conversations SET
        summarized_seq = least(summarized_seq, CASE WHEN p_job = 'summarise' THEN v_watermark END),
        extracted_seq = least(extracted_seq, CASE WHEN p_job = 'extract' THEN v_watermark END),
        indexed_seq = least(indexed_seq, CASE WHEN p_job = 'index' THEN v_watermark END),
        embedded_seq = least(embedded_seq, CASE WHEN p_job IN ('index', 'embed') THEN v_watermark END),
        due_seq = last_seq,
        input_version = v_input_version
    WHERE user_id = p_user_id AND id = p_conversation_id;
    IF FOUND THEN
        PERFORM turnkeep.enqueue_event(p_tenant_id, p_user_id, p_conversation_id, now(), p_is_bulk);
        DELETE FROM turnkeep.dead_letters
        WHERE user_id = p_user_id AND conversation_id = p_conversation_id AND job = p_job AND seq >= p_first_seq;
    END IF;
END $$;

-- Call this before the turns from `p_first_seq` to `p_last_seq` change or disappear. It deletes the summaries made from
-- them, resumes from an earlier checkpoint, and invalidates the cache entry and any running job. It returns the number
-- of deleted summaries. The caller holds the user's lock.
CREATE FUNCTION turnkeep.discard_summaries(p_user_id bytea, p_conversation_id bytea, p_first_seq int, p_last_seq int)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_version bigint := turnkeep.generate_version();
    v_conversation turnkeep.conversations;
    v_summary_count bigint;
BEGIN
    -- The cascade deletes an erased user's conversations without the user's lock, and an event needs its conversation.
    SELECT * INTO v_conversation FROM turnkeep.conversations WHERE user_id = p_user_id AND id = p_conversation_id
    FOR NO KEY UPDATE;
    DELETE FROM turnkeep.summaries
    WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, v_conversation.generation)
        AND sources && int4range(p_first_seq, p_last_seq, '[]');
    GET DIAGNOSTICS v_summary_count = ROW_COUNT;
    IF p_first_seq <= v_conversation.summarized_seq THEN
        SELECT coalesce(max(through), 0) INTO v_conversation.summarized_seq FROM turnkeep.summaries
        WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, v_conversation.generation)
            AND through <= v_conversation.summarized_seq;
        PERFORM turnkeep.enqueue_event(
            v_conversation.tenant_id, p_user_id, p_conversation_id, now(), p_is_bulk => false
        );
    END IF;
    UPDATE turnkeep.conversations
    SET summarized_seq = v_conversation.summarized_seq, version = v_version, input_version = v_version
    WHERE user_id = p_user_id AND id = p_conversation_id;
    RETURN v_summary_count;
END $$;

CREATE FUNCTION turnkeep.store_keywords(
    p_user_id bytea, p_conversation_id bytea, p_input_version bigint, p_job text, p_expected_seq int, p_new_seq int,
    p_generation timestamptz, p_seqs int[], p_message_metadata bytea[], p_terms bytea[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT turnkeep.advance_watermark(p_user_id, p_conversation_id, p_input_version, p_job, p_expected_seq, p_new_seq)
    THEN
        RETURN false;
    END IF;
    INSERT INTO turnkeep.index_entries (user_id, conversation_id, generation, seq, arrived_at, message_metadata, terms)
    SELECT user_id, conversation_id, generation, seq, arrived_at,
        p_message_metadata[array_position(p_seqs, seq)], p_terms[array_position(p_seqs, seq)]
    FROM turnkeep.turns
    WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, p_generation) AND seq = ANY (p_seqs)
    ON CONFLICT (user_id, conversation_id, generation, seq)
    DO UPDATE SET message_metadata = excluded.message_metadata, terms = excluded.terms;
    RETURN true;
END $$;

CREATE FUNCTION turnkeep.store_vectors(
    p_user_id bytea, p_conversation_id bytea, p_input_version bigint, p_job text, p_expected_seq int, p_new_seq int,
    p_generation timestamptz, p_model text, p_seqs int[], p_vectors bytea[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT turnkeep.advance_watermark(p_user_id, p_conversation_id, p_input_version, p_job, p_expected_seq, p_new_seq)
    THEN
        RETURN false;
    END IF;
    INSERT INTO turnkeep.index_entries (user_id, conversation_id, generation, seq, arrived_at, model, vectors)
    SELECT user_id, conversation_id, generation, seq, arrived_at, p_model, p_vectors[array_position(p_seqs, seq)]
    FROM turnkeep.turns
    WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, p_generation) AND seq = ANY (p_seqs)
    ON CONFLICT (user_id, conversation_id, generation, seq)
    DO UPDATE SET model = excluded.model, vectors = excluded.vectors;
    RETURN true;
END $$;

-- Store the summary of the checkpoint at `p_checkpoint_seq` (0 for none) and the turns `p_seqs`. Nothing is stored if
-- the checkpoint or one of the turns has been deleted, because the new summary may repeat its text.
CREATE FUNCTION turnkeep.store_summary(
    p_user_id bytea, p_conversation_id bytea, p_input_version bigint, p_job text, p_expected_seq int, p_new_seq int,
    p_generation timestamptz, p_checkpoint_seq int, p_seqs int[], p_text bytea, p_model text
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_through int := p_seqs[cardinality(p_seqs)];
    v_turns record;
    v_checkpoint record;
    v_kept_seqs int[];
BEGIN
    IF NOT turnkeep.advance_watermark(p_user_id, p_conversation_id, p_input_version, p_job, p_expected_seq, p_new_seq)
    THEN
        RETURN false;
    END IF;
    SELECT range_agg(int4range(seq, seq + 1)) AS sources, min(arrived_at) AS arrived_at, count(*) AS turn_count
    INTO v_turns FROM turnkeep.turns
    WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, p_generation) AND seq = ANY (p_seqs);
    SELECT sources, arrived_at INTO v_checkpoint FROM turnkeep.summaries
    WHERE (user_id, conversation_id, generation, through)
        = (p_user_id, p_conversation_id, p_generation, p_checkpoint_seq);

    IF v_turns.turn_count = cardinality(p_seqs) AND (FOUND OR p_checkpoint_seq = 0) THEN
        INSERT INTO turnkeep.summaries (user_id, conversation_id, generation, through, sources, arrived_at, text, model)
        VALUES (
            p_user_id, p_conversation_id, p_generation, v_through,
            v_turns.sources + coalesce(v_checkpoint.sources, '{}'),
            least(v_turns.arrived_at, v_checkpoint.arrived_at), p_text, p_model
        )
        ON CONFLICT (user_id, conversation_id, generation, through) DO UPDATE
        SET (sources, arrived_at, text, model, created_at)
            = (excluded.sources, excluded.arrived_at, excluded.text, excluded.model, excluded.created_at);
    END IF;

    -- Keep one checkpoint for each doubling of the distance from `v_through`: their count is logarithmic, and erasing a
    -- recent turn repeats little work. Rows between `p_checkpoint_seq` and `v_through` predate a rebuild.
    SELECT array_agg(min(through)) OVER () INTO v_kept_seqs FROM turnkeep.summaries
    WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, p_generation)
        AND through <= p_checkpoint_seq
    GROUP BY floor(ln(v_through - through) / ln(2));
    DELETE FROM turnkeep.summaries
    WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, p_generation) AND through < v_through
        AND through <> ALL (coalesce(v_kept_seqs, '{}'));
    RETURN true;
END $$;
