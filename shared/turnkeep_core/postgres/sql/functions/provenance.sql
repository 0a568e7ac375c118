-- Removing erased text from the statements that have copied it. See turnkeep_core.domain.statements.Provenance.
-- Each function returns the public ids of the statements that it changed. The caller holds the user's lock, and
-- invalidates the profile.

-- Replace the text of the statements `p_ids` with their fallback, which depends only on their own quote. A statement
-- that has no fallback is deleted.
CREATE FUNCTION turnkeep.apply_fallbacks(p_user_id bytea, p_ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    v_statement record;
    v_changed_ids uuid[] := '{}';
BEGIN
    IF cardinality(p_ids) = 0 THEN
        RETURN v_changed_ids;
    END IF;
    FOR v_statement IN
        SELECT s.id, s.public_id, coalesce(live.fallback_quote, s.fallback_value) AS value
        FROM turnkeep.statements s LEFT JOIN turnkeep.live_statements live ON (live.user_id, live.id) = (s.user_id, s.id)
        WHERE s.user_id = p_user_id AND s.public_id = ANY (p_ids) AND s.context_spans <> '{}'
    LOOP
        IF v_statement.value IS NULL THEN
            DELETE FROM turnkeep.statements WHERE user_id = p_user_id AND id = v_statement.id;
        ELSE
            UPDATE turnkeep.statements SET
                value = v_statement.value, event_date = fallback_date, vector_model = NULL, vector = NULL,
                context_spans = '{}', fallback_value = NULL, fallback_quote = NULL, fallback_date = NULL
            WHERE user_id = p_user_id AND id = v_statement.id;
        END IF;
        v_changed_ids := v_changed_ids || v_statement.public_id;
    END LOOP;
    RETURN v_changed_ids;
END $$;

-- Remove the text of the turns that an erasure covers from the statements that cite other turns.
CREATE FUNCTION turnkeep.redact_turns(
    p_user_id bytea, p_conversation_id bytea, p_first_seq int, p_last_seq int, p_since timestamptz, p_cutoff timestamptz
) RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    v_ids uuid[] := ARRAY(
        SELECT public_id FROM turnkeep.statements
        WHERE (user_id, conversation_id) = (p_user_id, p_conversation_id) AND arrived_at BETWEEN p_since AND p_cutoff
            AND seq NOT BETWEEN p_first_seq AND p_last_seq
            AND context_spans && turnkeep.build_turn_spans(p_first_seq, p_last_seq)
    );
BEGIN
    RETURN turnkeep.apply_fallbacks(p_user_id, v_ids);
END $$;

-- Remove the text at `p_spans` from the texts and quotes of all statements except `p_excluded_ids`.
CREATE FUNCTION turnkeep.redact_spans(
    p_user_id bytea, p_conversation_id bytea, p_generation timestamptz, p_spans int8multirange,
    p_excluded_ids uuid[] DEFAULT '{}'
) RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    v_ids uuid[];
BEGIN
    UPDATE turnkeep.statements SET quote = NULL, fallback_quote = NULL
    WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, p_generation)
        AND quote_spans && p_spans AND public_id <> ALL (p_excluded_ids);
    v_ids := ARRAY(
        SELECT public_id FROM turnkeep.statements
        WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, p_generation)
            AND context_spans && p_spans AND public_id <> ALL (p_excluded_ids)
    );
    RETURN turnkeep.apply_fallbacks(p_user_id, v_ids);
END $$;

-- Call redact_spans for `p_tombstones`, an array of turnkeep.models.Tombstone.
CREATE FUNCTION turnkeep.redact_tombstones(p_user_id bytea, p_tombstones jsonb, p_excluded_ids uuid[])
RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    v_source record;
    v_changed_ids uuid[] := '{}';
BEGIN
    FOR v_source IN
        SELECT decode(conversation, 'hex') AS conversation_id, generation, range_agg(int8range(start, "end")) AS spans
        FROM jsonb_to_recordset(p_tombstones) AS t (conversation text, generation timestamptz, start int8, "end" int8)
        GROUP BY conversation, generation
    LOOP
        v_changed_ids := v_changed_ids || turnkeep.redact_spans(
            p_user_id, v_source.conversation_id, v_source.generation, v_source.spans, p_excluded_ids
        );
    END LOOP;
    RETURN v_changed_ids;
END $$;
