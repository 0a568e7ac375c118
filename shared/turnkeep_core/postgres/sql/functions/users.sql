-- The user's row lock, which serializes all changes to one user's data.

CREATE FUNCTION turnkeep.generate_version() RETURNS bigint LANGUAGE sql VOLATILE AS $$
    SELECT (random() * 2 ^ 53)::bigint
$$;

-- Lock the user's row, creating it if necessary, and advance its logical clock. The results are null if
-- `p_wait_for_lock` is false and another transaction holds the lock. A caller that changes a conversation's written_at
-- passes `p_conversation_id`, and copies `activated_at` to that conversation.
CREATE FUNCTION turnkeep.lock_user(
    p_tenant_id int, p_user_id bytea, p_wait_for_lock boolean DEFAULT true, p_conversation_id bytea DEFAULT NULL,
    OUT logical_clock timestamptz, OUT erased_at timestamptz, OUT erased_agents jsonb, OUT activated_at timestamptz
) LANGUAGE plpgsql AS $$
BEGIN
    SELECT u.logical_clock, u.erased_at, u.erased_agents INTO logical_clock, erased_at, erased_agents
    FROM turnkeep.users u WHERE u.id = p_user_id FOR NO KEY UPDATE SKIP LOCKED;
    IF NOT FOUND AND NOT p_wait_for_lock THEN
        PERFORM 1 FROM turnkeep.users WHERE id = p_user_id;
        IF FOUND THEN
            RETURN;
        END IF;
    END IF;
    -- The loop repeats if the sweep deletes the row between the two statements.
    WHILE NOT FOUND LOOP
        INSERT INTO turnkeep.users (id, tenant_id) VALUES (p_user_id, p_tenant_id) ON CONFLICT DO NOTHING;
        SELECT u.logical_clock, u.erased_at, u.erased_agents INTO logical_clock, erased_at, erased_agents
        FROM turnkeep.users u WHERE u.id = p_user_id FOR NO KEY UPDATE;
    END LOOP;
    logical_clock := greatest(clock_timestamp(), logical_clock + interval '1 microsecond');
    UPDATE turnkeep.users u SET
        logical_clock = lock_user.logical_clock,
        active_conversation_id = coalesce(p_conversation_id, u.active_conversation_id),
        activated_at = CASE
            WHEN p_conversation_id IS NULL OR p_conversation_id = u.active_conversation_id THEN u.activated_at
            ELSE lock_user.logical_clock
        END
    WHERE u.id = p_user_id RETURNING u.activated_at INTO activated_at;
END $$;

-- Lock the rows of `p_user_ids` that exist, in order of id, and return their ids. No logical clock advances.
CREATE FUNCTION turnkeep.lock_existing_users(p_user_ids bytea[], p_wait_for_lock boolean)
RETURNS bytea[] LANGUAGE plpgsql AS $$
DECLARE
    v_user_id bytea;
    v_locked_ids bytea[] := '{}';
BEGIN
    FOR v_user_id IN SELECT DISTINCT user_id FROM unnest(p_user_ids) user_id ORDER BY user_id LOOP
        IF p_wait_for_lock THEN
            PERFORM 1 FROM turnkeep.users WHERE id = v_user_id FOR NO KEY UPDATE;
        ELSE
            PERFORM 1 FROM turnkeep.users WHERE id = v_user_id FOR NO KEY UPDATE SKIP LOCKED;
        END IF;
        CONTINUE WHEN NOT FOUND;
        v_locked_ids := v_locked_ids || v_user_id;
    END LOOP;
    RETURN v_locked_ids;
END $$;

-- A function, because Citus allows no subquery in the VALUES of an INSERT.
CREATE FUNCTION turnkeep.get_logical_clock(p_user_id bytea) RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT logical_clock FROM turnkeep.users WHERE id = p_user_id);
END $$;

-- Lock the user and record the external id, before data is stored for the user. Fails if the tenant is deleted.
CREATE FUNCTION turnkeep.set_user_external_id(p_tenant_id int, p_user_id bytea, p_external_id text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM turnkeep.lock_user(p_tenant_id, p_user_id);
    IF NOT EXISTS (SELECT 1 FROM turnkeep.tenants WHERE id = p_tenant_id AND name IS NOT NULL) THEN
        RAISE no_data_found USING MESSAGE = format('tenant %s has been deleted', p_tenant_id);
    END IF;
    UPDATE turnkeep.users SET external_id = p_external_id WHERE id = p_user_id AND external_id IS NULL;
END $$;

-- Invalidate the cached profile, and make the next sweep check whether the user's facts have expired.
CREATE FUNCTION turnkeep.invalidate_profile(p_user_id bytea) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_version bigint := turnkeep.generate_version();
BEGIN
    UPDATE turnkeep.users SET profile_version = v_version, sweep_at = now() WHERE id = p_user_id;
END $$;
