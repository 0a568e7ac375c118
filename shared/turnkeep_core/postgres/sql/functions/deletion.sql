-- Finding and claiming the work of background deletion. Citus cannot lock rows in a query that spans shards, so each
-- claim lists candidates, and then locks them one at a time.

-- Lock up to `p_max_erasures` pending erasures: receipts first, then the least recently visited.
CREATE FUNCTION turnkeep.claim_erasures(p_max_erasures int)
RETURNS TABLE (id uuid, user_id bytea, conversation_id bytea, is_receipt boolean, requested_at timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    v_max_candidates int := 16 * p_max_erasures;  -- other workers may have locked the first ones
    v_claimed_count int := 0;
BEGIN
    FOR id, user_id, conversation_id, is_receipt, requested_at IN
        SELECT e.id, e.user_id, e.conversation_id, e.is_receipt, e.requested_at FROM turnkeep.erasures e
        WHERE e.finished_at IS NULL AND e.scope <> 'tenant'
        ORDER BY e.is_receipt DESC, e.visited_at LIMIT v_max_candidates
    LOOP
        CONTINUE WHEN NOT turnkeep.lock_pending_erasure(user_id, id);
        RETURN NEXT;
        v_claimed_count := v_claimed_count + 1;
        EXIT WHEN v_claimed_count = p_max_erasures;
    END LOOP;
END $$;

-- Lock the erasure and return true, unless it is locked or has finished.
CREATE FUNCTION turnkeep.lock_pending_erasure(p_user_id bytea, p_id uuid) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_is_pending boolean;
BEGIN
    SELECT finished_at IS NULL INTO v_is_pending FROM turnkeep.erasures WHERE user_id = p_user_id AND id = p_id
    FOR UPDATE SKIP LOCKED;
    RETURN v_is_pending IS TRUE;
END $$;

CREATE FUNCTION turnkeep.has_pending_children(p_parent uuid) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM 1 FROM turnkeep.erasures WHERE parent = p_parent AND finished_at IS NULL LIMIT 1;
    RETURN FOUND;
END $$;

-- A tenant is skipped until its previous page has been deleted, which bounds the number of its pending erasures.
CREATE FUNCTION turnkeep.claim_tenant_erasure() RETURNS TABLE (user_id bytea, id uuid, tenant_id int)
LANGUAGE plpgsql AS $$
BEGIN
    FOR user_id, id, tenant_id IN
        SELECT e.user_id, e.id, e.tenant_id FROM turnkeep.erasures e
        WHERE e.finished_at IS NULL AND e.is_receipt AND e.scope = 'tenant' ORDER BY e.visited_at
    LOOP
        CONTINUE WHEN turnkeep.has_pending_children(id);
        CONTINUE WHEN NOT turnkeep.lock_pending_erasure(user_id, id);
        RETURN NEXT;
        EXIT;
    END LOOP;
END $$;

-- A cleanup is skipped until its previous page has been deleted, so a cancellation takes effect immediately.
CREATE FUNCTION turnkeep.claim_cleanup() RETURNS SETOF turnkeep.cleanups LANGUAGE plpgsql AS $$
DECLARE
    v_id uuid;
BEGIN
    FOR v_id IN SELECT id FROM turnkeep.cleanups WHERE status = 'running' ORDER BY requested_at LOOP
        CONTINUE WHEN turnkeep.has_pending_children(v_id);
        RETURN QUERY SELECT * FROM turnkeep.cleanups WHERE id = v_id AND status = 'running' FOR UPDATE SKIP LOCKED;
        EXIT WHEN FOUND;
    END LOOP;
END $$;

-- The users who have a turn or, with `p_is_for_statements`, an unpinned statement that exceeds the maximum age.
-- It stops at the tenant with which the result reaches `p_max_users`.
CREATE FUNCTION turnkeep.list_users_with_aged_rows(p_is_for_statements boolean, p_max_users int)
RETURNS bytea[] LANGUAGE plpgsql AS $$
DECLARE
    v_tenant_id int;
    v_cutoff timestamptz;
    v_user_ids bytea[] := '{}';
BEGIN
    FOR v_tenant_id, v_cutoff IN
        SELECT id, cutoff FROM turnkeep.tenants, turnkeep.get_retention_cutoff(max_age, max_age_cutoff) cutoff
        WHERE cutoff IS NOT NULL
    LOOP
        IF p_is_for_statements THEN
            v_user_ids := v_user_ids || ARRAY(
                SELECT user_id FROM turnkeep.statements s
                WHERE tenant_id = v_tenant_id AND NOT is_pinned AND arrived_at <= v_cutoff
                    AND NOT EXISTS (SELECT 1 FROM turnkeep.erasures WHERE user_id = s.user_id AND finished_at IS NULL)
                ORDER BY arrived_at LIMIT p_max_users
            );
        ELSE
            v_user_ids := v_user_ids || ARRAY(
                SELECT user_id FROM turnkeep.conversations WHERE tenant_id = v_tenant_id AND oldest_at <= v_cutoff
                ORDER BY oldest_at LIMIT p_max_users
            );
        END IF;
        EXIT WHEN cardinality(v_user_ids) >= p_max_users;
    END LOOP;
    RETURN v_user_ids[:p_max_users];
END $$;
