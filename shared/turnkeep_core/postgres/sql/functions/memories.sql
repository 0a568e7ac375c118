-- Deleting, pinning and disabling memories. Spans are defined in turnkeep_core.domain.spans.

CREATE FUNCTION turnkeep.get_positions_per_turn() RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT 100000000::bigint
$$;

-- The spans of the whole turns from `p_first_seq` to `p_last_seq`.
CREATE FUNCTION turnkeep.build_turn_spans(p_first_seq int, p_last_seq int)
RETURNS int8multirange LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT int8multirange(int8range(
        p_first_seq * turnkeep.get_positions_per_turn(), (p_last_seq + 1) * turnkeep.get_positions_per_turn()
    ))
$$;

-- Keep the text at `p_spans` out of later extractions, and its turns out of other conversations. A job that has
-- already read that text cannot commit. The caller holds the user's lock.
CREATE FUNCTION turnkeep.add_tombstones(
    p_user_id bytea, p_conversation_id bytea, p_generation timestamptz, p_spans int8multirange
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_input_version bigint := turnkeep.generate_version();
    v_seqs int4multirange;
BEGIN
    SELECT coalesce(range_agg(int4range(
        (lower(span) / turnkeep.get_positions_per_turn())::int,
        ((upper(span) - 1) / turnkeep.get_positions_per_turn())::int, '[]'
    )), '{}') INTO v_seqs FROM unnest(p_spans) span;
    UPDATE turnkeep.conversations SET
        deleted_spans = deleted_spans + p_spans, private_seqs = private_seqs + v_seqs, input_version = v_input_version
    WHERE (user_id, id, generation) = (p_user_id, p_conversation_id, p_generation);
END $$;

-- Add a tombstone for every turn that arrived from `p_since` to `p_cutoff`. With `p_agent`, the conversations of other
-- agents are skipped. The caller holds the user's lock.
CREATE FUNCTION turnkeep.add_period_tombstones(
    p_user_id bytea, p_since timestamptz, p_cutoff timestamptz, p_agent text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_conversation record;
    v_spans int8multirange;
BEGIN
    FOR v_conversation IN
        SELECT id, generation FROM turnkeep.conversations
        WHERE user_id = p_user_id AND written_at >= p_since AND (agent <> p_agent) IS NOT TRUE
    LOOP
        SELECT turnkeep.build_turn_spans(min(seq), max(seq)) INTO v_spans FROM turnkeep.turns
        WHERE (user_id, conversation_id, generation) = (p_user_id, v_conversation.id, v_conversation.generation)
            AND arrived_at BETWEEN p_since AND p_cutoff;
        CONTINUE WHEN v_spans IS NULL;
        PERFORM turnkeep.add_tombstones(p_user_id, v_conversation.id, v_conversation.generation, v_spans);
    END LOOP;
END $$;

-- Add tombstones for the quotes of the live statements that have the key `p_key_id` or one of `p_ids`, and return them
-- as an array of turnkeep.models.Tombstone. The caller holds the user's lock.
CREATE FUNCTION turnkeep.add_statement_tombstones(p_user_id bytea, p_key_id bytea, p_ids uuid[])
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    v_source record;
    v_tombstones jsonb := '[]';
BEGIN
    FOR v_source IN
        SELECT conversation_id, generation, range_agg(quote_spans) AS spans FROM turnkeep.live_statements
        WHERE user_id = p_user_id AND seq IS NOT NULL AND (key_id = p_key_id OR public_id = ANY (p_ids))
        GROUP BY conversation_id, generation
    LOOP
        PERFORM turnkeep.add_tombstones(p_user_id, v_source.conversation_id, v_source.generation, v_source.spans);
        v_tombstones := v_tombstones || (
            SELECT jsonb_agg(jsonb_build_object(
                'conversation', encode(v_source.conversation_id, 'hex'), 'generation', v_source.generation,
                'start', lower(span), 'end', upper(span)
            )) FROM unnest(v_source.spans) span
        );
    END LOOP;
    RETURN v_tombstones;
END $$;

-- Apply the tombstones of a receipt to a restored database. Returns `p_ids`. If the backup has none of those, because
-- it predates their extraction, it adds the statements that an earlier extraction made from the same text.
CREATE FUNCTION turnkeep.replay_tombstones(p_user_id bytea, p_tombstones jsonb, p_ids uuid[])
RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    v_has_ids boolean := EXISTS (
        SELECT 1 FROM turnkeep.statements WHERE user_id = p_user_id AND public_id = ANY (p_ids)
    );
    v_tombstone record;
BEGIN
    FOR v_tombstone IN
        SELECT decode(conversation, 'hex') AS conversation_id, generation,
            int8multirange(int8range(start, "end")) AS spans
        FROM jsonb_to_recordset(p_tombstones) AS t (conversation text, generation timestamptz, start int8, "end" int8)
    LOOP
        PERFORM turnkeep.add_tombstones(
            p_user_id, v_tombstone.conversation_id, v_tombstone.generation, v_tombstone.spans
        );
        CONTINUE WHEN v_has_ids;
        p_ids := p_ids || ARRAY(
            SELECT public_id FROM turnkeep.live_statements
            WHERE (user_id, conversation_id, generation)
                    = (p_user_id, v_tombstone.conversation_id, v_tombstone.generation)
                AND quote_spans && v_tombstone.spans
        );
    END LOOP;
    RETURN p_ids;
END $$;

-- Pin or unpin the statements `p_ids`, and replace their text unless `p_text` is null. The old text gets a tombstone,
-- and the new one depends only on the cited turns. The caller holds the user's lock.
CREATE FUNCTION turnkeep.update_statements(p_user_id bytea, p_ids uuid[], p_is_pinned boolean, p_text bytea)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF p_text IS NOT NULL THEN
        PERFORM turnkeep.redact_tombstones(p_user_id, turnkeep.add_statement_tombstones(p_user_id, NULL, p_ids), p_ids);
        UPDATE turnkeep.statements SET
            value = p_text, event_date = NULL, vector_model = NULL, vector = NULL,
            context_spans = '{}', fallback_value = NULL, fallback_quote = NULL, fallback_date = NULL
        WHERE user_id = p_user_id AND public_id = ANY (p_ids);
    END IF;
    UPDATE turnkeep.statements SET is_pinned = p_is_pinned WHERE user_id = p_user_id AND public_id = ANY (p_ids);
    PERFORM turnkeep.invalidate_profile(p_user_id);
END $$;

-- Turns that arrive while memory is disabled get tombstones when it is enabled again.
CREATE FUNCTION turnkeep.set_memory_enabled(p_tenant_id int, p_user_id bytea, p_external_id text, p_is_enabled boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_user turnkeep.users;
BEGIN
    PERFORM turnkeep.set_user_external_id(p_tenant_id, p_user_id, p_external_id);
    SELECT * INTO v_user FROM turnkeep.users WHERE id = p_user_id;
    IF p_is_enabled AND v_user.memory_disabled_at IS NOT NULL THEN
        PERFORM turnkeep.add_period_tombstones(p_user_id, v_user.memory_disabled_at, v_user.logical_clock);
    END IF;
    UPDATE turnkeep.users
    SET memory_disabled_at = CASE WHEN NOT p_is_enabled THEN coalesce(memory_disabled_at, logical_clock) END
    WHERE id = p_user_id;
    PERFORM turnkeep.invalidate_profile(p_user_id);
END $$;
