-- The life cycle of an outbox event: it is enqueued, becomes ready, and is claimed, processed and completed.

-- Schedule the conversation's work for `p_due_at` at the latest. The caller holds the user's lock.
-- Work for which a user is waiting passes false for `p_is_bulk`. The event is then live until it is deleted.
CREATE FUNCTION turnkeep.enqueue_event(
    p_tenant_id int, p_user_id bytea, p_conversation_id bytea, p_due_at timestamptz, p_is_bulk boolean DEFAULT true
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- Most appends find an event that needs no change, and a read is cheaper than an upsert's row lock.
    PERFORM 1 FROM turnkeep.outbox_events
    WHERE user_id = p_user_id AND conversation_id = p_conversation_id
        AND due_at <= p_due_at AND (p_is_bulk OR NOT is_bulk);
    IF NOT FOUND THEN
        INSERT INTO turnkeep.outbox_events AS e (user_id, conversation_id, tenant_id, due_at, is_bulk, is_ready)
        VALUES (p_user_id, p_conversation_id, p_tenant_id, p_due_at, p_is_bulk, p_due_at <= now())
        ON CONFLICT (user_id, conversation_id) DO UPDATE SET
            due_at = least(e.due_at, excluded.due_at),
            is_bulk = e.is_bulk AND excluded.is_bulk,
            is_ready = e.is_ready OR (excluded.is_ready AND e.locked_until <= excluded.due_at);
    END IF;
END $$;

-- A FROM item for the events that this server stores. On a Citus node it names the local shards, because a query of the
-- distributed table would go to every node. It is used only to find keys, which are then checked in that table.
CREATE FUNCTION turnkeep.build_local_events_sql() RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_table regclass := 'turnkeep.outbox_events';
    v_shards text;
BEGIN
    IF to_regclass('pg_catalog.pg_dist_shard') IS NOT NULL THEN
        SELECT string_agg('TABLE ' || shard_name(v_table, shardid), ' UNION ALL ') INTO v_shards
        FROM pg_dist_shard JOIN pg_dist_placement USING (shardid) JOIN pg_dist_local_group USING (groupid)
        WHERE logicalrelid = v_table;
    END IF;
    RETURN coalesce('(' || v_shards || ')', 'turnkeep.outbox_events');
END $$;

-- Mark as ready up to `p_max_events` live events and as many bulk events whose idle delay, back-off or lease has ended,
-- oldest first.
CREATE FUNCTION turnkeep.mark_events_ready(p_events_sql text, p_max_events int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_user_id bytea;
    v_conversation_id bytea;
BEGIN
    FOR v_user_id, v_conversation_id IN EXECUTE format($sql$
        SELECT oldest.* FROM unnest(ARRAY[false, true]) class (is_bulk), LATERAL (
            SELECT user_id, conversation_id FROM %s e
            WHERE NOT is_ready AND e.is_bulk = class.is_bulk AND greatest(due_at, locked_until) <= now()
            ORDER BY greatest(due_at, locked_until) LIMIT $1
        ) oldest
    $sql$, p_events_sql) USING p_max_events LOOP
        CONTINUE WHEN NOT turnkeep.lock_due_event(v_user_id, v_conversation_id);
        UPDATE turnkeep.outbox_events SET is_ready = true
        WHERE (user_id, conversation_id) = (v_user_id, v_conversation_id);
    END LOOP;
END $$;

-- Lock the event and return true, unless it is locked, leased, or not due.
CREATE FUNCTION turnkeep.lock_due_event(p_user_id bytea, p_conversation_id bytea) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM 1 FROM turnkeep.outbox_events
    WHERE (user_id, conversation_id) = (p_user_id, p_conversation_id) AND greatest(due_at, locked_until) <= now()
    FOR NO KEY UPDATE SKIP LOCKED;
    RETURN FOUND;
END $$;

-- Return about `p_sample_size` live events and as many bulk events, from which a worker selects those to claim.
-- The sample is divided equally between tenants, and then between a tenant's users. It has each user's oldest events.
-- On Citus it covers the node of `p_routing_id`.
CREATE FUNCTION turnkeep.poll_ready_events(p_routing_id bytea, p_sample_size int)
RETURNS TABLE (is_bulk boolean, tenant_id int, user_id bytea, conversation_id bytea, ready_at timestamptz)
LANGUAGE plpgsql
-- With stale statistics, the planner would otherwise read and sort all of a user's events.
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET enable_incremental_sort = off
SET jit = off AS $$
DECLARE
    v_events_sql text := turnkeep.build_local_events_sql();
    v_has_ready_events boolean;
BEGIN
    PERFORM turnkeep.mark_events_ready(v_events_sql, 2 * p_sample_size);
    EXECUTE format('SELECT true FROM %s e WHERE is_ready LIMIT 1', v_events_sql) INTO v_has_ready_events;
    IF v_has_ready_events IS NULL THEN
        RETURN;  -- planning the sample would cost an idle worker more than this check
    END IF;
    -- Each `scan` is a circular skip scan from a random key. A result costs one index probe, however many events precede it.
    RETURN QUERY EXECUTE format($sql$
        WITH ready AS NOT MATERIALIZED (
            SELECT is_bulk, tenant_id, user_id, conversation_id, greatest(due_at, locked_until) AS ready_at
            FROM %s e WHERE is_ready
        )
        SELECT oldest.* FROM unnest(ARRAY[false, true]) class (is_bulk),
        LATERAL (
            WITH RECURSIVE scan (id, ids) AS (
                SELECT $2, '{}'::int[]
                UNION ALL
                SELECT next.id, ids || next.id FROM scan, LATERAL (
                    (SELECT tenant_id FROM ready WHERE is_bulk = class.is_bulk AND tenant_id > scan.id ORDER BY 1 LIMIT 1)
                    UNION ALL
                    (SELECT tenant_id FROM ready WHERE is_bulk = class.is_bulk ORDER BY 1 LIMIT 1)
                    LIMIT 1
                ) next (id)
                WHERE cardinality(ids) < $1 AND next.id <> ALL (ids)
            )
            SELECT id, $1 / count(*) OVER () AS quota FROM scan WHERE ids <> '{}'
        ) sampled_tenant,
        LATERAL (
            WITH RECURSIVE scan (id, ids) AS (
                SELECT int4send(sampled_tenant.id) || $3, '{}'::bytea[]
                UNION ALL
                SELECT next.id, ids || next.id FROM scan, LATERAL (
                    (
                        SELECT user_id FROM ready
                        WHERE (is_bulk, tenant_id) = (class.is_bulk, sampled_tenant.id) AND user_id > scan.id
                        ORDER BY user_id, ready_at LIMIT 1
                    ) UNION ALL (
                        SELECT user_id FROM ready WHERE (is_bulk, tenant_id) = (class.is_bulk, sampled_tenant.id)
                        ORDER BY user_id, ready_at LIMIT 1
                    )
                    LIMIT 1
                ) next (id)
                WHERE cardinality(ids) < sampled_tenant.quota AND next.id <> ALL (ids)
            )
            SELECT id, sampled_tenant.quota / count(*) OVER () AS quota FROM scan WHERE ids <> '{}'
        ) sampled_user,
        LATERAL (
            SELECT * FROM ready
            WHERE (is_bulk, tenant_id, user_id) = (class.is_bulk, sampled_tenant.id, sampled_user.id)
            ORDER BY ready_at LIMIT sampled_user.quota
        ) oldest
    $sql$, v_events_sql)
    USING p_sample_size, (random() * (SELECT max(id) FROM turnkeep.tenants))::int, uuid_send(gen_random_uuid());
END $$;

-- Lease the events that no other worker has claimed, and return their zero-based indexes in the arrays.
CREATE FUNCTION turnkeep.claim_events(
    p_routing_id bytea, p_user_ids bytea[], p_conversation_ids bytea[], p_lease bigint, p_lease_duration interval
) RETURNS SETOF int LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_locked_until timestamptz := now() + p_lease_duration;
BEGIN
    FOR v_index IN 1..cardinality(p_user_ids) LOOP
        CONTINUE WHEN NOT turnkeep.lock_due_event(p_user_ids[v_index], p_conversation_ids[v_index]);
        UPDATE turnkeep.outbox_events SET lease = p_lease, locked_until = v_locked_until, is_ready = false
        WHERE (user_id, conversation_id) = (p_user_ids[v_index], p_conversation_ids[v_index]);
        RETURN NEXT v_index - 1;
    END LOOP;
END $$;

-- Make each lease end `p_lease_duration` from now. A locked event is skipped, and is renewed by the next call.
CREATE FUNCTION turnkeep.renew_leases(
    p_routing_id bytea, p_user_ids bytea[], p_conversation_ids bytea[], p_leases bigint[], p_lease_duration interval
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_locked_until timestamptz := now() + p_lease_duration;
    v_event record;
BEGIN
    FOR v_event IN
        SELECT * FROM unnest(p_user_ids, p_conversation_ids, p_leases) AS e (user_id, conversation_id, lease)
    LOOP
        PERFORM 1 FROM turnkeep.outbox_events
        WHERE (user_id, conversation_id, lease) = (v_event.user_id, v_event.conversation_id, v_event.lease)
        FOR NO KEY UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        UPDATE turnkeep.outbox_events SET locked_until = v_locked_until, is_ready = false
        WHERE (user_id, conversation_id) = (v_event.user_id, v_event.conversation_id);
    END LOOP;
END $$;

-- End a lease. Reschedule the event if the conversation has more work, and delete it otherwise.
-- The user's lock prevents an append between the check and the delete.
CREATE FUNCTION turnkeep.complete_event(
    p_user_id bytea, p_conversation_id bytea, p_lease bigint, p_has_embedder boolean, p_idle_delay interval,
    p_caught_up_at timestamptz, p_back_off interval, p_failures jsonb
) RETURNS void LANGUAGE plpgsql SET lock_timeout = '3s' AS $$
DECLARE
    v_now timestamptz := now();
    v_locked_until timestamptz := v_now + p_back_off;
    v_state record;
BEGIN
    PERFORM 1 FROM turnkeep.users WHERE id = p_user_id FOR NO KEY UPDATE;
    SELECT summarized_seq < summary_due_seq AS is_summary_due, due_seq, last_seq, written_at + p_idle_delay AS idle_at,
        least(indexed_seq, extracted_seq, CASE WHEN p_has_embedder THEN embedded_seq END) AS processed_seq
    INTO v_state FROM turnkeep.live_conversations WHERE user_id = p_user_id AND id = p_conversation_id;

    IF v_state.is_summary_due OR v_state.processed_seq < v_state.last_seq THEN
        UPDATE turnkeep.outbox_events SET
            lease = NULL, locked_until = v_locked_until, is_ready = false, failures = p_failures,
            due_at = CASE
                WHEN v_state.is_summary_due OR v_state.processed_seq < v_state.due_seq
                THEN least(coalesce(p_caught_up_at, due_at), v_now)
                ELSE v_state.idle_at
            END
        WHERE user_id = p_user_id AND conversation_id = p_conversation_id AND lease = p_lease;
    ELSE
        DELETE FROM turnkeep.outbox_events
        WHERE user_id = p_user_id AND conversation_id = p_conversation_id AND lease = p_lease;
    END IF;
END $$;

-- Make all of the user's events due now, including those that wait for the idle delay or for a back-off.
CREATE FUNCTION turnkeep.expedite_events(p_user_id bytea) RETURNS void LANGUAGE plpgsql SET lock_timeout = '3s' AS $$
DECLARE
    v_now timestamptz := now();
BEGIN
    PERFORM 1 FROM turnkeep.users WHERE id = p_user_id FOR NO KEY UPDATE;
    UPDATE turnkeep.conversations SET due_seq = last_seq
    WHERE user_id = p_user_id AND due_seq < last_seq
        AND id IN (SELECT conversation_id FROM turnkeep.outbox_events WHERE user_id = p_user_id);
    UPDATE turnkeep.outbox_events
    SET due_at = least(due_at, v_now), locked_until = CASE WHEN lease IS NULL THEN v_now ELSE locked_until END
    WHERE user_id = p_user_id;
END $$;
