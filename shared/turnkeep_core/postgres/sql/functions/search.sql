-- The reads of a search. They are functions so that each pins its planner settings and takes one round trip.
-- `lock_timeout` precedes the client's query timeout, which would be taken for an outage.
--
-- The first five parameters of a read are the fields of turnkeep_core.repositories.search_index.SearchScope.

-- A temporary conversation is searchable only while it is the current one.
CREATE FUNCTION turnkeep.is_conversation_searchable(
    p_id bytea, p_tier turnkeep.tier, p_conversation_agent text, p_current_id bytea, p_current_only boolean, p_agent text
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (p_id = p_current_id OR (p_tier = 'standard' AND NOT p_current_only))
        AND (p_conversation_agent IS NULL OR p_conversation_agent = p_agent OR (p_id = p_current_id AND p_agent IS NULL))
$$;

-- Private turns are hidden from other conversations. With no current conversation, the results go into no prompt.
CREATE FUNCTION turnkeep.get_hidden_seqs(
    p_id bytea, p_erased_seqs int4multirange, p_private_seqs int4multirange, p_current_id bytea
) RETURNS int4multirange LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN p_id <> p_current_id THEN p_erased_seqs + p_private_seqs ELSE p_erased_seqs END
$$;

CREATE FUNCTION turnkeep.get_last_searchable_seq(p_id bytea, p_last_seq int, p_current_id bytea, p_before_seq int)
RETURNS int LANGUAGE sql IMMUTABLE AS $$
    SELECT least(p_last_seq, CASE WHEN p_id = p_current_id THEN p_before_seq - 1 END)
$$;

CREATE FUNCTION turnkeep.to_microseconds(p_time timestamptz) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT (extract(epoch FROM p_time) * 1000000)::bigint
$$;

-- List the index after the cursor (`p_after_id`, `p_after_seq`) by key, and load what `p_cached_keys` lacks.
--
-- A segment is one conversation's entries in a block of 64 seqs. Its key is a hash of every value that determines
-- those entries for one `p_model`, so a cached segment is current if and only if its key is listed:
--   * Its range of seqs and the hidden seqs follow appends, erasures, tombstones and the scope.
--   * The watermarks within that range follow the jobs, which write an entry only as they pass it.
--   * `input_version` changes with a regeneration, a rebuild or a new generation.
--   * The retention cutoff counts if it may have passed one of the conversation's turns.
--   * After a restore from a backup, a seq can denote another turn. The last turn's `arrived_at` identifies the history
--     up to it. For the conversation's newest turn, `version` does so without a lookup.
--
-- `segment_keys` has at most `p_max_segments` keys. The `loaded_` arrays have the uncached segments in the same order,
-- and end once they total `p_max_bytes`. A single segment ends with the entry that reaches that size.
--
-- With an empty `p_after_id`, `turn_keys` lists the newest `p_max_turns` turns above the index watermark, and
-- `loaded_turns` has the uncached ones. `p_max_bytes` applies to them smallest first, so a large turn hides no other.
--
-- The function is STABLE, so keys and contents come from one snapshot.
CREATE FUNCTION turnkeep.read_search_index(
    p_user_id bytea, p_current_id bytea, p_current_only boolean, p_before_seq int, p_agent text,
    p_model text, p_after_id bytea, p_after_seq int, p_cached_keys bigint[],
    p_max_segments int, p_max_turns int, p_max_bytes int,
    OUT segment_keys bigint[], OUT loaded_ids bytea[], OUT loaded_last_seqs int[],
    OUT loaded_headers bytea[], OUT loaded_metadata bytea[], OUT loaded_terms bytea[], OUT loaded_vectors bytea[],
    OUT turn_keys bigint[], OUT loaded_turn_ids bytea[], OUT loaded_turns turnkeep.stored_turn[]
) LANGUAGE plpgsql STABLE SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    v_block_size CONSTANT int := 64;
    v_now CONSTANT timestamptz := now();
    v_user record;
    v_uncached record;
    v_segment record;
    v_total_bytes bigint := 0;
BEGIN
    SELECT erased_at, erased_agents, retention_cutoff INTO v_user FROM turnkeep.live_users WHERE id = p_user_id;

    -- This runs for every conversation on every search. Row hashes, range operations and a sort would double its time,
    -- so each step keeps the order of its input. `OFFSET 0` keeps the planner from repeating a subquery's expressions.
    SELECT array_agg(key) AS all_keys, bool_or(indexed_seq < to_seq) AS has_unindexed_turns,
        array_agg(id) FILTER (WHERE NOT is_cached) AS ids,
        array_agg(generation) FILTER (WHERE NOT is_cached) AS generations,
        array_agg(from_seq) FILTER (WHERE NOT is_cached) AS from_seqs,
        array_agg(to_seq) FILTER (WHERE NOT is_cached) AS to_seqs,
        array_agg(coalesce(hidden_seqs, '{}')) FILTER (WHERE NOT is_cached) AS hidden_seqs
    INTO v_uncached
    FROM (
        SELECT *, key IN (SELECT unnest(p_cached_keys)) AS is_cached FROM (
            SELECT id, generation, from_seq, to_seq, hidden_seqs, indexed_seq,
                hashint4extended(from_seq, hashint4extended(to_seq, hashint4extended(
                    least(indexed_seq, to_seq),
                    hashint4extended(least(embedded_seq, to_seq), hashtextextended(external_id, input_version))
                )))
                # coalesce(hash_multirange_extended(hidden_seqs, 1), 0)
                # CASE WHEN oldest_at <= v_user.retention_cutoff THEN turnkeep.to_microseconds(v_user.retention_cutoff) ELSE 0 END
                # CASE WHEN to_seq = last_seq THEN version ELSE coalesce((
                    SELECT turnkeep.to_microseconds(t.arrived_at) FROM turnkeep.turns t
                    WHERE (t.user_id, t.conversation_id, t.generation) = (p_user_id, s.id, s.generation)
                        AND t.seq <= s.to_seq
                    ORDER BY t.seq DESC LIMIT 1
                ), 0) END AS key
            FROM (
                SELECT *, greatest(first_seq, block * v_block_size) AS from_seq,
                    least(through, block * v_block_size + (v_block_size - 1)) AS to_seq
                FROM (
                    -- An import can leave a gap of a billion seqs, so only the blocks with a visible seq are listed.
                    SELECT *, unnest(CASE WHEN through < v_block_size THEN '{0}' ELSE ARRAY(
                        SELECT DISTINCT generate_series(lower(seqs) / v_block_size, (upper(seqs) - 1) / v_block_size)
                        FROM unnest(int4multirange(int4range(first_seq, through, '[]')) - coalesce(hidden_seqs, '{}')) seqs
                        ORDER BY 1
                    ) END) AS block
                    FROM (
                        SELECT id, external_id, generation, version, input_version, last_seq, indexed_seq, embedded_seq,
                            oldest_at, CASE WHEN id = p_after_id THEN p_after_seq + 1 ELSE 1 END AS first_seq,
                            turnkeep.get_last_searchable_seq(id, last_seq, p_current_id, p_before_seq) AS through,
                            CASE WHEN NOT (isempty(erased_seqs) AND isempty(private_seqs)) THEN
                                turnkeep.get_hidden_seqs(id, erased_seqs, private_seqs, p_current_id)
                            END AS hidden_seqs
                        FROM turnkeep.conversations
                        WHERE user_id = p_user_id AND id >= p_after_id
                            AND turnkeep.is_conversation_live(
                                generation, expires_at,
                                turnkeep.get_erased_at(v_user.erased_at, v_user.erased_agents, agent), v_now
                            )
                            AND turnkeep.is_conversation_searchable(id, tier, agent, p_current_id, p_current_only, p_agent)
                        ORDER BY id OFFSET 0
                    ) searchable_conversations WHERE first_seq <= through
                ) blocks LIMIT p_max_segments
            ) s OFFSET 0
        ) keyed_segments OFFSET 0
    ) segments;
    segment_keys := v_uncached.all_keys;
    loaded_ids := v_uncached.ids;
    loaded_last_seqs := v_uncached.to_seqs;

    FOR v_index IN 1 .. coalesce(cardinality(loaded_ids), 0) LOOP
        SELECT max(seq) AS last_seq, coalesce(sum(row_bytes), 0) AS byte_count,
            string_agg(
                int4send(seq) || int4send(length(message_metadata)) || int4send(length(terms))
                    || int4send(length(vectors)), ''
            ) AS headers,
            string_agg(message_metadata, '') AS metadata, string_agg(terms, '') AS terms,
            string_agg(vectors, '') AS vectors
        INTO v_segment
        FROM (
            SELECT *, sum(row_bytes) OVER (ORDER BY seq ROWS UNBOUNDED PRECEDING) - row_bytes AS preceding_bytes
            FROM (
                SELECT seq, message_metadata, terms, CASE WHEN model = p_model THEN vectors ELSE '' END AS vectors,
                    length(message_metadata) + length(terms)
                        + CASE WHEN model = p_model THEN length(vectors) ELSE 0 END AS row_bytes
                FROM turnkeep.index_entries
                WHERE (user_id, conversation_id, generation)
                        = (p_user_id, loaded_ids[v_index], v_uncached.generations[v_index])
                    AND seq BETWEEN v_uncached.from_seqs[v_index] AND v_uncached.to_seqs[v_index]
                    AND turnkeep.is_turn_live(seq, arrived_at, v_uncached.hidden_seqs[v_index], v_user.retention_cutoff)
                    AND message_metadata <> ''
            ) entries
        ) sized_entries WHERE preceding_bytes < p_max_bytes;

        loaded_headers[v_index] := coalesce(v_segment.headers, '');
        loaded_metadata[v_index] := coalesce(v_segment.metadata, '');
        loaded_terms[v_index] := coalesce(v_segment.terms, '');
        loaded_vectors[v_index] := coalesce(v_segment.vectors, '');
        IF v_segment.byte_count >= p_max_bytes THEN
            loaded_last_seqs[v_index] := v_segment.last_seq;
        END IF;
        v_total_bytes := v_total_bytes + v_segment.byte_count;
        EXIT WHEN v_total_bytes >= p_max_bytes;
    END LOOP;

    IF p_after_id = '' AND (v_uncached.has_unindexed_turns OR cardinality(segment_keys) = p_max_segments) THEN
        SELECT array_agg(key), array_agg(id) FILTER (WHERE NOT is_cached),
            array_agg((seq, created_at, utc_offset, interrupted, messages)::turnkeep.stored_turn)
                FILTER (WHERE NOT is_cached)
        INTO turn_keys, loaded_turn_ids, loaded_turns
        FROM (
            SELECT *, key IN (SELECT unnest(p_cached_keys)) AS is_cached,
                sum(length(messages)) OVER (ORDER BY length(messages), id, seq ROWS UNBOUNDED PRECEDING) AS total_bytes
            FROM (
                SELECT c.id, t.*, hash_record_extended((c.id, t.seq, t.arrived_at), c.input_version) AS key
                FROM (
                    SELECT * FROM turnkeep.live_conversations
                    WHERE user_id = p_user_id
                        AND indexed_seq < turnkeep.get_last_searchable_seq(id, last_seq, p_current_id, p_before_seq)
                        AND turnkeep.is_conversation_searchable(id, tier, agent, p_current_id, p_current_only, p_agent)
                    ORDER BY written_at DESC LIMIT p_max_turns
                ) c, LATERAL (
                    SELECT seq, arrived_at, created_at, utc_offset, interrupted, messages FROM turnkeep.turns
                    WHERE (user_id, conversation_id, generation) = (p_user_id, c.id, c.generation)
                        AND seq > c.indexed_seq
                        AND seq <= turnkeep.get_last_searchable_seq(c.id, c.last_seq, p_current_id, p_before_seq)
                        AND turnkeep.is_turn_live(
                            seq, arrived_at, turnkeep.get_hidden_seqs(c.id, c.erased_seqs, c.private_seqs, p_current_id),
                            c.retention_cutoff
                        )
                    ORDER BY seq DESC LIMIT p_max_turns
                ) t
                ORDER BY c.written_at DESC, t.seq DESC LIMIT p_max_turns
            ) newest_turns
        ) smallest_first WHERE total_bytes <= p_max_bytes;
    END IF;
END $$;

-- The searchable turns among `p_conversation_ids` and `p_seqs`, in order, ending with the one that reaches `p_max_bytes`.
CREATE FUNCTION turnkeep.list_found_turns(
    p_user_id bytea, p_current_id bytea, p_current_only boolean, p_before_seq int, p_agent text,
    p_conversation_ids bytea[], p_seqs int[], p_max_bytes int
) RETURNS TABLE (
    ordinal bigint, conversation_external_id text,
    seq int, created_at timestamptz, utc_offset int, interrupted boolean, messages bytea
) LANGUAGE plpgsql STABLE SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_column
DECLARE
    v_user record;
BEGIN
    SELECT erased_at, erased_agents, retention_cutoff INTO v_user FROM turnkeep.live_users WHERE id = p_user_id;
    RETURN QUERY SELECT ordinal, external_id, seq, created_at, utc_offset, interrupted, messages FROM (
        SELECT *, sum(length(messages)) OVER (ORDER BY ordinal ROWS UNBOUNDED PRECEDING) AS total_bytes
        FROM unnest(p_conversation_ids, p_seqs) WITH ORDINALITY AS keys (key_id, key_seq, ordinal), LATERAL (
            SELECT c.external_id, t.seq, t.created_at, t.utc_offset, t.interrupted, t.messages
            FROM turnkeep.conversations c JOIN turnkeep.turns t
                ON (t.user_id, t.conversation_id, t.generation, t.seq) = (c.user_id, c.id, c.generation, key_seq)
            WHERE c.user_id = p_user_id AND c.id = key_id
                AND turnkeep.is_conversation_live(
                    c.generation, c.expires_at, turnkeep.get_erased_at(v_user.erased_at, v_user.erased_agents, c.agent),
                    now()
                )
                AND turnkeep.is_conversation_searchable(c.id, c.tier, c.agent, p_current_id, p_current_only, p_agent)
                AND key_seq <= turnkeep.get_last_searchable_seq(c.id, c.last_seq, p_current_id, p_before_seq)
                AND turnkeep.is_turn_live(
                    t.seq, t.arrived_at, turnkeep.get_hidden_seqs(c.id, c.erased_seqs, c.private_seqs, p_current_id),
                    v_user.retention_cutoff
                )
            LIMIT 1
        ) found_turn
    ) found_turns WHERE total_bytes - length(messages) < p_max_bytes ORDER BY ordinal;
END $$;

-- The other conversations, newest first: the `p_recent_count` that were written last, and `p_conversation_ids`.
-- Each has its latest searchable summary, if any, and the time of that summary's last turn.
CREATE FUNCTION turnkeep.list_conversation_recaps(
    p_user_id bytea, p_current_id bytea, p_current_only boolean, p_before_seq int, p_agent text,
    p_conversation_ids bytea[], p_recent_count int
) RETURNS TABLE (id bytea, external_id text, last_seq int, text bytea, through int, created_at timestamptz, utc_offset int)
LANGUAGE plpgsql STABLE SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_column
DECLARE
    v_now CONSTANT timestamptz := now();
    v_user record;
BEGIN
    SELECT erased_at, erased_agents, retention_cutoff INTO v_user FROM turnkeep.live_users WHERE id = p_user_id;
    RETURN QUERY WITH others AS NOT MATERIALIZED (
        SELECT * FROM turnkeep.conversations
        WHERE user_id = p_user_id AND id <> p_current_id
            AND turnkeep.is_conversation_live(
                generation, expires_at, turnkeep.get_erased_at(v_user.erased_at, v_user.erased_agents, agent), v_now
            )
            AND turnkeep.is_conversation_searchable(id, tier, agent, p_current_id, p_current_only, p_agent)
            AND last_seq > 0 AND (
                (isempty(erased_seqs) AND isempty(private_seqs))
                OR NOT turnkeep.get_hidden_seqs(id, erased_seqs, private_seqs, p_current_id) @> int4range(1, last_seq + 1)
            )
    )
    SELECT c.id, c.external_id, c.last_seq, s.text, s.through, t.created_at, t.utc_offset
    FROM others c
    LEFT JOIN LATERAL (
        SELECT text, through FROM turnkeep.summaries
        WHERE (user_id, conversation_id, generation) = (p_user_id, c.id, c.generation)
            AND turnkeep.is_summary_live(
                sources, arrived_at, turnkeep.get_hidden_seqs(c.id, c.erased_seqs, c.private_seqs, p_current_id),
                v_user.retention_cutoff
            )
        ORDER BY through DESC LIMIT 1
    ) s ON true
    LEFT JOIN LATERAL (
        SELECT created_at, utc_offset FROM turnkeep.turns
        WHERE (user_id, conversation_id, generation, seq) = (p_user_id, c.id, c.generation, s.through) LIMIT 1
    ) t ON true
    WHERE c.id = ANY (p_conversation_ids || ARRAY(SELECT id FROM others ORDER BY written_at DESC LIMIT p_recent_count))
    ORDER BY c.written_at DESC;
END $$;

-- The concatenated message metadata of a few of the user's index entries.
CREATE FUNCTION turnkeep.sample_message_metadata(p_user_id bytea) RETURNS bytea
LANGUAGE plpgsql STABLE SET lock_timeout = '3s'
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN (
        SELECT coalesce(string_agg(message_metadata, ''), '') FROM (
            SELECT message_metadata FROM turnkeep.index_entries WHERE user_id = p_user_id
            ORDER BY conversation_id LIMIT 20
        ) entries
    );
END $$;
