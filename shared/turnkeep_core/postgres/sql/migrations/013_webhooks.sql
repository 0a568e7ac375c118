-- Add webhooks, their deliveries, and the trace context of a turn.

ALTER TABLE turnkeep.turns ADD trace_context bytea;
ALTER TYPE turnkeep.new_turn ADD ATTRIBUTE trace_context bytea;

ALTER TABLE turnkeep.erasures ADD user_external_id text COLLATE "C", ADD conversation_external_id text COLLATE "C";

CREATE TABLE turnkeep.webhooks (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    tenant_id int NOT NULL REFERENCES turnkeep.tenants,
    url text NOT NULL,
    events text[] NOT NULL,
    secret text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    disabled_at timestamptz
);
CREATE INDEX webhooks_of_tenant ON turnkeep.webhooks (tenant_id);

CREATE TABLE turnkeep.webhook_deliveries (
    user_id bytea NOT NULL,
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    webhook_id uuid NOT NULL,
    event text NOT NULL,
    data jsonb,
    created_at timestamptz NOT NULL,
    status text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'delivered', 'failed')),
    due_at timestamptz,
    attempt_count int NOT NULL DEFAULT 0,
    attempted_at timestamptz,
    response_status int,
    error text,
    expires_at timestamptz,
    PRIMARY KEY (user_id, id)
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX webhook_deliveries_by_id ON turnkeep.webhook_deliveries (id);
CREATE INDEX webhook_deliveries_in_order ON turnkeep.webhook_deliveries (webhook_id, status, created_at, id);
CREATE INDEX webhook_deliveries_due ON turnkeep.webhook_deliveries (webhook_id, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX webhook_deliveries_pending ON turnkeep.webhook_deliveries (created_at) WHERE status = 'pending';
CREATE INDEX webhook_deliveries_to_sweep ON turnkeep.webhook_deliveries (status, expires_at) WHERE status <> 'pending';
