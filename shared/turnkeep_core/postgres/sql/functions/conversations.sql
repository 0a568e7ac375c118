-- Creating conversations and changing their settings.

CREATE FUNCTION turnkeep.compute_expiry(
    p_written_at timestamptz, p_tier turnkeep.tier, p_has_own_ttl boolean, p_own_ttl_seconds bigint,
    p_temporary_ttl_seconds bigint, p_standard_ttl_seconds bigint
) RETURNS timestamptz LANGUAGE sql IMMUTABLE AS $$
    -- With a fixed time zone the addition is immutable, so an UPDATE on Citus can apply it to a column.
    SELECT coalesce(
        (p_written_at AT TIME ZONE interval '0' + make_interval(secs => CASE
            WHEN p_has_own_ttl THEN p_own_ttl_seconds
            WHEN p_tier = 'temporary' THEN p_temporary_ttl_seconds
            ELSE p_standard_ttl_seconds
        END)) AT TIME ZONE interval '0',
        'infinity'
    )
$$;

-- Delete the record of the agent with which a conversation expired, and return that agent unless an erasure covers it.
CREATE FUNCTION turnkeep.pop_expired_agent(p_user_id bytea, p_conversation_id bytea)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    v_agent bytea;
    v_generation timestamptz;
BEGIN
    DELETE FROM turnkeep.idempotency_keys
    WHERE (user_id, conversation_id, key_hash) = (p_user_id, p_conversation_id, turnkeep.get_expired_agent_key())
    RETURNING body_hash, arrived_at INTO v_agent, v_generation;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    PERFORM 1 FROM turnkeep.erasures
    WHERE user_id = p_user_id AND finished_at IS NULL AND turnkeep.is_expired_agent_covered(
        p_conversation_id, v_agent, v_generation, scope, reason, conversation_id, convert_to(agent, 'UTF8'), cutoff
    );
    RETURN CASE WHEN NOT FOUND THEN convert_from(v_agent, 'UTF8') END;
END $$;

-- Create a new generation of a missing, expired or erased conversation, and open an erasure for the rows of the
-- previous generation. The result's `generation` is the user's new logical clock. The caller holds the user's lock.
-- A null `p_agent` continues with an expired generation's agent, because the caller may not know of the expiry, and
-- what the user says next would otherwise reach every agent.
CREATE FUNCTION turnkeep.create_conversation(
    p_tenant_id int, p_user_id bytea, p_user_external_id text, p_conversation_id bytea, p_external_id text,
    p_tier turnkeep.tier, p_agent text, p_temporary_ttl_seconds bigint, p_standard_ttl_seconds bigint
) RETURNS turnkeep.conversations LANGUAGE plpgsql AS $$
DECLARE
    v_tier turnkeep.tier := coalesce(p_tier, 'standard');
    v_user_erasure_id uuid;
    v_expired_agent text;
    v_generation timestamptz;
    v_expires_at timestamptz;
    v_conversation turnkeep.conversations;
BEGIN
    IF EXISTS (SELECT 1 FROM turnkeep.conversations WHERE user_id = p_user_id AND id = p_conversation_id) THEN
        -- If a pending erasure of the user covers the previous generation, its rows are counted on that receipt.
        SELECT e.id INTO v_user_erasure_id
        FROM turnkeep.erasures e JOIN turnkeep.users u ON (u.id, u.erased_at) = (e.user_id, e.requested_at)
        WHERE e.user_id = p_user_id AND e.finished_at IS NULL LIMIT 1;
        PERFORM turnkeep.erase_conversation(p_tenant_id, p_user_id, p_conversation_id, 'expired', v_user_erasure_id);
    END IF;
    v_expired_agent := turnkeep.pop_expired_agent(p_user_id, p_conversation_id);
    PERFORM turnkeep.expire_facts(p_tenant_id, p_user_id);
    -- This also advances the logical clock, so the erasures opened above do not cover the new generation.
    PERFORM turnkeep.set_user_external_id(p_tenant_id, p_user_id, p_user_external_id);
    SELECT logical_clock INTO v_generation FROM turnkeep.users WHERE id = p_user_id;

    v_expires_at := turnkeep.compute_expiry(
        v_generation, v_tier, false, NULL, p_temporary_ttl_seconds, p_standard_ttl_seconds
    );
    INSERT INTO turnkeep.conversations (
        user_id, id, tenant_id, external_id, generation, tier, written_at, expires_at, sweep_at, oldest_at,
        agent, activated_at
    ) VALUES (
        p_user_id, p_conversation_id, p_tenant_id, p_external_id, v_generation, v_tier, v_generation,
        v_expires_at, v_expires_at, v_generation, coalesce(p_agent, v_expired_agent), v_generation
    ) RETURNING * INTO v_conversation;
    RETURN v_conversation;
END $$;

-- Change the given settings, creating the conversation if necessary, and restart its TTL. `p_agent` applies only to
-- a new conversation. With `p_is_imported`, an existing one keeps its position in the order by last write.
CREATE FUNCTION turnkeep.configure_conversation(
    p_tenant_id int, p_user_id bytea, p_user_external_id text, p_conversation_id bytea, p_external_id text,
    p_tier turnkeep.tier, p_sets_ttl boolean, p_ttl_seconds bigint, p_sets_metadata boolean, p_metadata bytea,
    p_temporary_ttl_seconds bigint, p_standard_ttl_seconds bigint,
    p_agent text, p_sets_title boolean, p_title bytea, p_is_imported boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_user record := turnkeep.lock_user(p_tenant_id, p_user_id, p_conversation_id => p_conversation_id);
    v_conversation turnkeep.conversations;
BEGIN
    SELECT * INTO v_conversation FROM turnkeep.conversations
    WHERE user_id = p_user_id AND id = p_conversation_id
        AND turnkeep.is_conversation_live(
            generation, expires_at, turnkeep.get_erased_at(v_user.erased_at, v_user.erased_agents, agent),
            v_user.logical_clock
        );
    IF NOT FOUND THEN
        v_conversation := turnkeep.create_conversation(
            p_tenant_id, p_user_id, p_user_external_id, p_conversation_id, p_external_id,
            p_tier, p_agent, p_temporary_ttl_seconds, p_standard_ttl_seconds
        );
        v_user.logical_clock := v_conversation.generation;
    END IF;

    IF p_tier <> v_conversation.tier THEN
        -- A temporary conversation contributes no facts. They are extracted again if it becomes standard.
        PERFORM turnkeep.expire_facts(p_tenant_id, p_user_id);
        DELETE FROM turnkeep.statements
        WHERE (user_id, conversation_id, generation) = (p_user_id, p_conversation_id, v_conversation.generation);
        IF FOUND THEN
            PERFORM turnkeep.publish_memory_change(p_user_id, 'edit');
        END IF;
        PERFORM turnkeep.reset_watermark(p_tenant_id, p_user_id, p_conversation_id, 'extract', 1, p_is_bulk => false);
        v_conversation.tier := p_tier;
    END IF;
    IF p_sets_ttl THEN
        v_conversation.has_own_ttl := true;
        v_conversation.own_ttl_seconds := p_ttl_seconds;
    END IF;
    v_conversation.expires_at := turnkeep.compute_expiry(
        v_user.logical_clock, v_conversation.tier, v_conversation.has_own_ttl, v_conversation.own_ttl_seconds,
        p_temporary_ttl_seconds, p_standard_ttl_seconds
    );

    UPDATE turnkeep.conversations SET
        tier = v_conversation.tier,
        has_own_ttl = v_conversation.has_own_ttl,
        own_ttl_seconds = v_conversation.own_ttl_seconds,
        metadata = CASE WHEN p_sets_metadata THEN p_metadata ELSE metadata END,
        title = CASE WHEN p_sets_title THEN p_title ELSE title END,
        written_at = v_user.logical_clock,
        activated_at = greatest(activated_at, CASE WHEN NOT p_is_imported THEN v_user.activated_at END),
        expires_at = v_conversation.expires_at,
        sweep_at = least(sweep_at, v_conversation.expires_at)
    WHERE user_id = p_user_id AND id = p_conversation_id;
    PERFORM turnkeep.invalidate_profile(p_user_id);
END $$;

-- Give a live conversation its own TTL, counted from now. Its written_at is unchanged. The caller holds the user's lock.
CREATE FUNCTION turnkeep.set_conversation_ttl(p_user_id bytea, p_conversation_id bytea, p_ttl_seconds bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_expires_at timestamptz := coalesce(clock_timestamp() + make_interval(secs => p_ttl_seconds), 'infinity');
BEGIN
    UPDATE turnkeep.conversations SET
        has_own_ttl = true, own_ttl_seconds = p_ttl_seconds,
        expires_at = v_expires_at, sweep_at = least(sweep_at, v_expires_at)
    WHERE user_id = p_user_id AND id = p_conversation_id;
    PERFORM turnkeep.invalidate_profile(p_user_id);
END $$;

-- A page of the user's live conversations: by last write if `p_is_recent_first`, or else by creation. It starts after
-- the sort key in `p_activated_at` and `p_generation`. A null key, `p_tier` or `p_agent` excludes nothing.
--
-- The planner assumes that a user has few conversations, so without these settings it may read and sort all of them.
CREATE FUNCTION turnkeep.list_conversations(
    p_user_id bytea, p_is_recent_first boolean, p_tier turnkeep.tier, p_agent text,
    p_activated_at timestamptz, p_generation timestamptz, p_limit int
) RETURNS SETOF turnkeep.conversations LANGUAGE plpgsql STABLE
SET enable_sort = off SET enable_incremental_sort = off SET plan_cache_mode = force_custom_plan SET jit = off AS $$
DECLARE
    v_erased_at timestamptz;
    v_erased_agents jsonb;
BEGIN
    SELECT erased_at, erased_agents INTO v_erased_at, v_erased_agents FROM turnkeep.live_users WHERE id = p_user_id;
    IF NOT FOUND THEN
        RETURN;
    ELSIF p_is_recent_first THEN
        RETURN QUERY SELECT * FROM turnkeep.conversations
        WHERE user_id = p_user_id AND (p_tier IS NULL OR tier = p_tier) AND (p_agent IS NULL OR agent = p_agent)
            AND isfinite(activated_at)
            AND (p_generation IS NULL OR (activated_at, generation) < (p_activated_at, p_generation))
            AND turnkeep.is_conversation_live(
                generation, expires_at, turnkeep.get_erased_at(v_erased_at, v_erased_agents, agent), now()
            )
        ORDER BY activated_at DESC, generation DESC LIMIT p_limit;
    ELSE
        RETURN QUERY SELECT * FROM turnkeep.conversations
        WHERE user_id = p_user_id AND (p_tier IS NULL OR tier = p_tier) AND (p_agent IS NULL OR agent = p_agent)
            AND isfinite(generation) AND (p_generation IS NULL OR generation > p_generation)
            AND turnkeep.is_conversation_live(
                generation, expires_at, turnkeep.get_erased_at(v_erased_at, v_erased_agents, agent), now()
            )
        ORDER BY generation LIMIT p_limit;
    END IF;
END $$;
