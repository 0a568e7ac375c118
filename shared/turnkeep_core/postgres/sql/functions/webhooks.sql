-- Webhook events. A `publish_` function runs in the transaction of the change that it reports, and writes nothing
-- unless one of the tenant's webhooks subscribes to the event. Subscriptions are never cached.

CREATE FUNCTION turnkeep.list_subscribers(p_tenant_id int, p_event text) RETURNS uuid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM turnkeep.webhooks WHERE tenant_id = p_tenant_id AND disabled_at IS NULL AND p_event = ANY (events)
    );
END $$;

CREATE FUNCTION turnkeep.publish_event(p_tenant_id int, p_user_id bytea, p_event text, p_data jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := clock_timestamp();
    v_webhook_id uuid;
BEGIN
    FOREACH v_webhook_id IN ARRAY turnkeep.list_subscribers(p_tenant_id, p_event) LOOP
        INSERT INTO turnkeep.webhook_deliveries (user_id, webhook_id, event, data, created_at, due_at)
        VALUES (p_user_id, v_webhook_id, p_event, p_data, v_now, v_now);
    END LOOP;
END $$;

-- `p_cause` is a turnkeep_core.domain.webhooks.MemoryChangeCause. The caller holds the user's lock.
CREATE FUNCTION turnkeep.publish_memory_change(p_user_id bytea, p_cause text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_user record;
BEGIN
    SELECT tenant_id, external_id INTO v_user FROM turnkeep.users WHERE id = p_user_id;
    -- A user without an external id has been erased, and that erasure has published its own change.
    IF v_user.external_id IS NOT NULL THEN
        PERFORM turnkeep.publish_event(
            v_user.tenant_id, p_user_id, 'memory.changed',
            jsonb_build_object('user', v_user.external_id, 'cause', p_cause)
        );
    END IF;
END $$;

-- Publish `memory.changed` if the erasure that was just opened removes a memory, or text from one.
CREATE FUNCTION turnkeep.publish_erased_memories(p_tenant_id int, p_user_id bytea, p_erasure_id uuid)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    e turnkeep.erasures;
    v_has_changes boolean;
BEGIN
    IF cardinality(turnkeep.list_subscribers(p_tenant_id, 'memory.changed')) = 0 THEN
        RETURN;
    END IF;
    SELECT * INTO STRICT e FROM turnkeep.erasures WHERE user_id = p_user_id AND id = p_erasure_id;
    IF e.parent IS NOT NULL AND e.reason <> 'cleanup' THEN
        RETURN;  -- the parent erasure covers the same memories
    END IF;
    -- The replay of an agent's erasure deletes the statements first, and counts them in `removed`.
    v_has_changes := cardinality(e.redacted_ids) > 0 OR (e.removed ->> 'facts')::bigint > 0
        OR (e.removed ->> 'memories')::bigint > 0;
    -- The tables are read instead of the `live_` views, which hide expired rows before their erasure is opened.
    IF v_has_changes OR EXISTS (
        SELECT 1 FROM turnkeep.statements s
        WHERE s.user_id = p_user_id AND (
            (s.agent = e.agent AND s.arrived_at <= e.cutoff) OR turnkeep.is_statement_covered(
                s.conversation_id, s.seq, s.arrived_at, s.key_id, s.public_id,
                e.scope, e.conversation_id, e.first_seq, e.last_seq, e.since, e.cutoff, e.key_id, e.statement_ids
            )
        )
    ) OR EXISTS (
        SELECT 1 FROM turnkeep.core_facts f
        WHERE f.user_id = p_user_id AND turnkeep.is_core_fact_covered(
            f.key_id, f.arrived_at, e.key_id, e.statement_ids, e.cutoff, e.scope, e.reason
        )
    ) THEN
        PERFORM turnkeep.publish_memory_change(
            p_user_id, CASE WHEN e.reason IN ('requested', 'replaced') THEN 'erasure' ELSE 'expiry' END
        );
    END IF;
END $$;

-- Call this in the transaction that finishes the erasure, before its agent and external ids are set to null.
CREATE FUNCTION turnkeep.publish_erasure_completion(p_user_id bytea, p_erasure_id uuid)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    e record;
BEGIN
    SELECT tenant_id, scope, reason, parent, agent, user_external_id, conversation_external_id INTO e
    FROM turnkeep.erasures WHERE user_id = p_user_id AND id = p_erasure_id AND (is_receipt OR reason = 'cleanup')
        AND since < 'infinity';  -- excludes a replayed cleanup that keeps its conversation
    IF FOUND THEN
        PERFORM turnkeep.publish_event(e.tenant_id, p_user_id, 'erasure.completed', jsonb_build_object(
            'id', p_erasure_id, 'scope', e.scope, 'reason', e.reason, 'user', e.user_external_id,
            'conversation', e.conversation_external_id, 'agent', e.agent, 'cleanup', e.parent
        ));
    END IF;
END $$;

-- Finish a running cleanup with `p_status`, which is 'done' or 'cancelled', and publish `cleanup.completed`.
CREATE FUNCTION turnkeep.finish_cleanup(p_tenant_id int, p_cleanup_id uuid, p_status text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_cleanup record;
BEGIN
    UPDATE turnkeep.cleanups SET status = p_status, finished_at = now(), users = NULL
    WHERE tenant_id = p_tenant_id AND id = p_cleanup_id AND status = 'running'
    RETURNING id, status, matched, done INTO v_cleanup;
    IF FOUND THEN
        PERFORM turnkeep.publish_event(p_tenant_id, int4send(p_tenant_id), 'cleanup.completed', to_jsonb(v_cleanup));
    END IF;
END $$;

-- The ids of the webhooks that have a due delivery. It reads one index entry for each webhook with pending deliveries,
-- so one endpoint's backlog does not slow the poll.
CREATE FUNCTION turnkeep.list_due_webhooks() RETURNS SETOF uuid LANGUAGE plpgsql AS $$
DECLARE
    v_webhook_id uuid := '00000000-0000-0000-0000-000000000000';
    v_due_at timestamptz;
BEGIN
    LOOP
        SELECT webhook_id, due_at INTO v_webhook_id, v_due_at FROM turnkeep.webhook_deliveries
        WHERE webhook_id > v_webhook_id AND due_at IS NOT NULL ORDER BY webhook_id, due_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF v_due_at <= now() THEN
            RETURN NEXT v_webhook_id;
        END IF;
    END LOOP;
END $$;

-- Lease one of the webhook's oldest due deliveries by compare-and-set. Returns no row if there is none.
CREATE FUNCTION turnkeep.claim_delivery(p_webhook_id uuid, p_lease interval)
RETURNS SETOF turnkeep.webhook_deliveries LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := clock_timestamp();
    v_lease_end timestamptz := v_now + p_lease;
    v_candidate record;
BEGIN
    FOR v_candidate IN
        SELECT user_id, id, due_at FROM turnkeep.webhook_deliveries
        WHERE webhook_id = p_webhook_id AND due_at <= v_now ORDER BY due_at LIMIT 16
    LOOP
        RETURN QUERY
        UPDATE turnkeep.webhook_deliveries
        SET due_at = v_lease_end, attempt_count = attempt_count + 1, attempted_at = v_now
        WHERE user_id = v_candidate.user_id AND id = v_candidate.id AND due_at = v_candidate.due_at RETURNING *;
        EXIT WHEN FOUND;
    END LOOP;
END $$;
