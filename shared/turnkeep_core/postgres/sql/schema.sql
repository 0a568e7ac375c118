-- The current tables, indexes and types. A new database is created from this file, and an existing one reaches the
-- same state through migrations/. A test compares the two, so every change here needs a numbered migration.
--
-- * A user's `id` is the tenant's id followed by a salted hash of `external_id`, the id that the caller chose.
--   A conversation's `id` is a salted hash alone. The key of every table of user data starts with the user's `id`.
-- * Every change to a user's data first locks the user's row and advances its `logical_clock`. One user's writes
--   and erasures are therefore strictly ordered, even if the system clock moves backward.
-- * Users' text is stored as UTF-8 in bytea columns, because `text` and `jsonb` cannot hold NUL.
-- * Erased and expired rows stay in these tables until the cascade deletes them. Read through the `live_` views.
-- * Versions are random, not sequential. After a restore from a backup, a counter would repeat values that the
--   cache still associates with other contents.

CREATE TYPE turnkeep.tier AS ENUM ('temporary', 'standard');
CREATE TYPE turnkeep.erasure_scope AS ENUM ('tenant', 'user', 'conversation', 'turns', 'facts', 'agent');
CREATE TYPE turnkeep.erasure_reason AS ENUM ('requested', 'replaced', 'expired', 'aged', 'cleanup');

CREATE TABLE turnkeep.tenants (
    id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text UNIQUE,  -- null after the tenant is deleted
    salt bytea NOT NULL,
    settings jsonb NOT NULL DEFAULT '{}',
    max_age interval GENERATED ALWAYS AS (make_interval(secs => (settings ->> 'max_age_seconds')::float8)) STORED,
    fact_extra interval NOT NULL
        GENERATED ALWAYS AS (make_interval(secs => coalesce((settings ->> 'fact_extra_seconds')::float8, 0))) STORED,
    max_age_cutoff timestamptz,  -- the retention cutoff at the last change of settings; raising max_age cannot lower it
    ttl_update_cursor bytea,  -- the last user id to which changed TTLs were applied; null if no update is pending
    created_at timestamptz NOT NULL DEFAULT now(),
    fact_expiry_cutoff timestamptz  -- like max_age_cutoff, for fact_extra
);

CREATE TABLE turnkeep.api_keys (
    id text PRIMARY KEY,
    tenant_id int NOT NULL REFERENCES turnkeep.tenants,
    hash bytea NOT NULL UNIQUE,
    role text NOT NULL CHECK (role IN ('app', 'admin')),
    label text,
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz
);

CREATE TABLE turnkeep.users (
    id bytea PRIMARY KEY,
    tenant_id int NOT NULL REFERENCES turnkeep.tenants,
    external_id text COLLATE "C",  -- null after the user is erased
    logical_clock timestamptz NOT NULL DEFAULT clock_timestamp(),
    erased_at timestamptz NOT NULL DEFAULT '-infinity',
    profile_version bigint NOT NULL DEFAULT (random() * 2 ^ 53)::bigint,
    active_until timestamptz NOT NULL DEFAULT '-infinity',  -- the latest expiry of a deleted standard conversation
    sweep_at timestamptz DEFAULT now(),  -- when the sweep next checks whether the memories or this row have expired
    memory_disabled_at timestamptz,  -- the logical clock when memory was disabled; null while it is enabled
    active_conversation_id bytea,  -- the conversation for which the row was last locked
    activated_at timestamptz,  -- the logical clock when active_conversation_id last changed
    erased_agents jsonb  -- maps an agent to the logical clock at its erasure; null once no erasure is pending
) WITH (fillfactor = 70);
CREATE INDEX users_by_external_id ON turnkeep.users (tenant_id, external_id);
CREATE INDEX users_to_sweep ON turnkeep.users (sweep_at) WHERE sweep_at IS NOT NULL;

-- An append to the user's active conversation changes no indexed column, so its update is heap-only (HOT).
CREATE TABLE turnkeep.conversations (
    user_id bytea NOT NULL,
    id bytea NOT NULL,
    tenant_id int NOT NULL,
    external_id text COLLATE "C" NOT NULL,
    generation timestamptz NOT NULL,  -- the creation time; reusing an erased or expired id starts a new generation
    version bigint NOT NULL DEFAULT (random() * 2 ^ 53)::bigint,  -- changes whenever cached data changes
    input_version bigint NOT NULL DEFAULT (random() * 2 ^ 53)::bigint,  -- changes when a running job's input is stale
    last_seq int NOT NULL DEFAULT 0,
    erased_seqs int4multirange NOT NULL DEFAULT '{}',

    tier turnkeep.tier NOT NULL,
    has_own_ttl boolean NOT NULL DEFAULT false,
    own_ttl_seconds bigint,  -- null with has_own_ttl means no expiry
    metadata bytea,
    written_at timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    sweep_at timestamptz NOT NULL,  -- a lower bound of expires_at, which the sweep advances
    oldest_at timestamptz,  -- a lower bound of the oldest turn's arrived_at, which the sweep advances

    -- A job has work while its watermark is below the due seq that precedes it here.
    exchange_count int NOT NULL DEFAULT 0,  -- turns that start an exchange, since summary_due_seq last changed
    summary_due_seq int NOT NULL DEFAULT 0,
    summarized_seq int NOT NULL DEFAULT 0,
    due_seq int NOT NULL DEFAULT 0,
    extracted_seq int NOT NULL DEFAULT 0,
    indexed_seq int NOT NULL DEFAULT 0,
    embedded_seq int NOT NULL DEFAULT 0,

    revised_at timestamptz,  -- the user's logical clock when a reply was last regenerated
    pending_tokens int NOT NULL DEFAULT 0,  -- the tokens written since summary_due_seq last changed

    -- A span is a range of positions in the user's messages. See turnkeep_core.domain.spans.
    deleted_spans int8multirange NOT NULL DEFAULT '{}',  -- tombstones: the text that extraction must never read again
    private_seqs int4multirange NOT NULL DEFAULT '{}',  -- turns with a tombstone, which no other conversation recalls
    forget_spans int8multirange NOT NULL DEFAULT '{}',  -- requests to forget, for statements that are extracted later

    title bytea,
    agent text COLLATE "C",  -- the caller's id of the agent, which is fixed for the generation
    -- The user's activated_at at the last write. It sorts one user's conversations as written_at does, but
    -- consecutive writes to one conversation leave it unchanged, so it can be indexed. An imported turn sets it to
    -- the turn's created_at instead, which keeps the order of the source.
    activated_at timestamptz NOT NULL,

    PRIMARY KEY (user_id, id)
) WITH (fillfactor = 70);
-- `isfinite` is always true. It stops the planner from using these indexes to look up a single conversation.
-- With tier and agent in the key, a filtered listing skips the other conversations without reading their rows.
CREATE INDEX conversations_in_order ON turnkeep.conversations (user_id, generation, tier, agent)
    WHERE isfinite(generation);
CREATE INDEX conversations_by_recency ON turnkeep.conversations (user_id, activated_at, generation, tier, agent)
    WHERE isfinite(activated_at);
CREATE INDEX conversations_to_sweep ON turnkeep.conversations (sweep_at);
CREATE INDEX conversations_by_age ON turnkeep.conversations (tenant_id, oldest_at);

CREATE TABLE turnkeep.turns (
    user_id bytea NOT NULL,
    conversation_id bytea NOT NULL,
    generation timestamptz NOT NULL,
    arrived_at timestamptz NOT NULL,  -- the user's logical clock at the append
    created_at timestamptz NOT NULL,  -- the time that the caller gave
    seq int NOT NULL,
    utc_offset int NOT NULL,  -- of created_at as the caller wrote it, in seconds
    interrupted boolean NOT NULL,
    external_id text COLLATE "C",
    metadata bytea,
    messages bytea NOT NULL,  -- a JSON array of turnkeep_core.domain.messages.StoredMessage
    attempted_at timestamptz,  -- when the request that wrote the reply started; null for turns of earlier releases
    previous_replies bytea,  -- the replies that inferred regenerations replaced: a JSON array of arrays of messages
    last_merged_seq int,  -- the later turns up to this seq were tool rounds of a replaced reply
    model_call bytea,  -- for a proxied turn: turnkeep_core.domain.new_turn.ModelCall as JSON
    trace_context bytea,  -- the trace id and span id of the request that wrote the turn, if that was traced
    PRIMARY KEY (user_id, conversation_id, generation, seq)
);
-- Long turns are read several times faster with lz4 than with pglz. A server may be built without lz4.
DO $$ BEGIN
    ALTER TABLE turnkeep.turns ALTER messages SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN NULL;
END $$;
CREATE INDEX turns_by_external_id ON turnkeep.turns (user_id, conversation_id, external_id)
    WHERE external_id IS NOT NULL;

-- Holds no text, so a row can outlive an erasure and stop a late retry from storing the turn again.
-- A proxy request without a key gets a short-lived row under its request hash if it fails or is retried.
-- Other rows record tool calls, erased inputs, and the agent of an expired conversation.
CREATE TABLE turnkeep.idempotency_keys (
    user_id bytea NOT NULL,
    conversation_id bytea NOT NULL,
    key_hash bytea NOT NULL,
    body_hash bytea NOT NULL,
    seq int NOT NULL,
    arrived_at timestamptz NOT NULL,
    expires_at timestamptz,  -- null while the turn is stored, and for an imported turn that has expired
    -- An attempt has started, but no complete reply is stored. Then `arrived_at` is the user's logical clock at the
    -- first attempt, and `seq` is the turn that it left interrupted or was regenerating, or 0.
    is_pending boolean NOT NULL DEFAULT false,
    PRIMARY KEY (user_id, conversation_id, key_hash)
);
CREATE INDEX idempotency_keys_to_sweep ON turnkeep.idempotency_keys (expires_at) WHERE expires_at IS NOT NULL;

-- The row with the highest `through` is the current summary. The others are checkpoints for use after an erasure.
CREATE TABLE turnkeep.summaries (
    user_id bytea NOT NULL,
    conversation_id bytea NOT NULL,
    generation timestamptz NOT NULL,
    through int NOT NULL,
    sources int4multirange NOT NULL,  -- the seq of every input turn, including those of earlier summaries
    arrived_at timestamptz NOT NULL,  -- of the oldest input turn
    text bytea NOT NULL,
    model text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (user_id, conversation_id, generation, through)
);

-- One row each time that a user states a memory, or states or retracts a fact, which is a memory with a key.
-- Memories and the profile are computed from the live rows. A statement that was added through the API has no source.
CREATE TABLE turnkeep.statements (
    user_id bytea NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    tenant_id int NOT NULL,
    conversation_id bytea,
    conversation text,  -- the conversation's external_id
    generation timestamptz,
    seq int,  -- the cited turn
    arrived_at timestamptz NOT NULL,
    stated_at timestamptz NOT NULL,
    key text,
    key_id bytea,
    value bytea,  -- the text of a memory, or the value of a fact
    retracts boolean NOT NULL,
    quote bytea,  -- set to null when the source turn expires, or gets a tombstone within the quote
    model text NOT NULL,
    public_id uuid NOT NULL DEFAULT gen_random_uuid(),
    kind text NOT NULL DEFAULT 'fact',
    event_date text,
    quote_spans int8multirange,  -- null stands for the whole cited turn
    is_pinned boolean NOT NULL DEFAULT false,  -- exempt from expiry
    duplicate_ids uuid[] NOT NULL DEFAULT '{}',  -- the public ids of statements of the same memory
    conflict_ids uuid[] NOT NULL DEFAULT '{}',  -- of two conflicting statements, the later one supersedes the other
    vector_model text,  -- the embedding model of `vector`; null until a search needs the vector
    vector bytea,
    -- The fields of turnkeep_core.domain.statements.Provenance.
    context_spans int8multirange NOT NULL DEFAULT '{}',
    fallback_value bytea,
    fallback_quote bytea,
    fallback_date text,
    agent text COLLATE "C",  -- only this agent's conversations read the statement; null if all do
    PRIMARY KEY (user_id, id)
);
CREATE INDEX statements_by_age ON turnkeep.statements (tenant_id, arrived_at) WHERE NOT is_pinned;

CREATE TABLE turnkeep.core_facts (
    user_id bytea NOT NULL,
    key_id bytea NOT NULL,
    key text NOT NULL,
    value bytea NOT NULL,
    arrived_at timestamptz NOT NULL,
    stated_at timestamptz NOT NULL,
    public_id uuid NOT NULL DEFAULT gen_random_uuid(),
    PRIMARY KEY (user_id, key_id)
);

-- The search index: one row for each turn, in the formats of turnkeep_core.search.index_format. A search scans all of
-- one user's rows, because an approximate index shared by all users would lose hits to the filter on user_id.
-- The `index` and `embed` jobs each write their own columns, in either order.
CREATE TABLE turnkeep.index_entries (
    user_id bytea NOT NULL,
    conversation_id bytea NOT NULL,
    generation timestamptz NOT NULL,
    arrived_at timestamptz NOT NULL,
    seq int NOT NULL,
    message_metadata bytea NOT NULL DEFAULT '',
    terms bytea NOT NULL DEFAULT '',
    model text,  -- the embedding model of `vectors`
    vectors bytea,
    PRIMARY KEY (user_id, conversation_id, generation, seq)
) WITH (toast_tuple_target = 8160);
-- Hashes and vectors do not compress.
ALTER TABLE turnkeep.index_entries ALTER terms SET STORAGE EXTERNAL, ALTER vectors SET STORAGE EXTERNAL;

-- The turn-completed event: one row for each conversation with pending work, so a burst of turns is one event.
-- The row schedules the work, and the conversation's watermarks define it.
CREATE TABLE turnkeep.outbox_events (
    user_id bytea NOT NULL,
    conversation_id bytea NOT NULL,
    tenant_id int NOT NULL,
    due_at timestamptz NOT NULL,  -- an append can only lower it
    locked_until timestamptz NOT NULL DEFAULT '-infinity',  -- the end of a lease or of a back-off
    lease bigint,
    failures jsonb NOT NULL DEFAULT '{}',  -- maps a job name to {"attempts", "through", "cause"}
    is_bulk boolean NOT NULL DEFAULT false,  -- enqueued only by an import or a rebuild, so no user is waiting
    -- is_ready is set once due_at and locked_until have passed. It keeps idle and leased events out of the index that
    -- is searched by user.
    is_ready boolean NOT NULL DEFAULT false,
    PRIMARY KEY (user_id, conversation_id),
    FOREIGN KEY (user_id, conversation_id) REFERENCES turnkeep.conversations ON DELETE CASCADE
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX outbox_events_waiting ON turnkeep.outbox_events (is_bulk, greatest(due_at, locked_until))
    WHERE NOT is_ready;
CREATE INDEX outbox_events_ready ON turnkeep.outbox_events (is_bulk, tenant_id, user_id, greatest(due_at, locked_until))
    WHERE is_ready;

CREATE TABLE turnkeep.dead_letters (
    user_id bytea NOT NULL,
    conversation_id bytea NOT NULL,
    job text NOT NULL,
    seq int NOT NULL,
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    cause text NOT NULL,
    failed_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (user_id, conversation_id, job, seq),
    FOREIGN KEY (user_id, conversation_id) REFERENCES turnkeep.conversations ON DELETE CASCADE
);

-- A pending row is the cascade's work item. A finished row is the receipt, and the fence that rejects late writes.
-- It holds no text and, once finished, no external id.
CREATE TABLE turnkeep.erasures (
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    tenant_id int NOT NULL,
    scope turnkeep.erasure_scope NOT NULL,
    reason turnkeep.erasure_reason NOT NULL,
    parent uuid,  -- the erasure or clean-up that this row is a part of

    user_id bytea NOT NULL,  -- the tenant's sentinel user id if scope is 'tenant'
    conversation_id bytea,
    key_id bytea,
    first_seq int NOT NULL DEFAULT 1,
    last_seq int NOT NULL DEFAULT 2147483646,
    -- Only rows whose arrived_at is between `since` and `cutoff` are covered, so later writes survive.
    since timestamptz NOT NULL DEFAULT '-infinity',
    cutoff timestamptz NOT NULL,
    is_truncation boolean NOT NULL DEFAULT false,  -- covers every turn from first_seq on, including one in flight

    is_receipt boolean NOT NULL GENERATED ALWAYS AS (reason IN ('requested', 'replaced') AND parent IS NULL) STORED,
    preserves_facts boolean NOT NULL
        GENERATED ALWAYS AS (scope = 'conversation' AND reason IN ('expired', 'cleanup')) STORED,

    removed jsonb NOT NULL DEFAULT '{}',
    remaining bigint,
    requested_at timestamptz NOT NULL,
    visited_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz,

    -- With the scope 'facts', the covered statements besides those of key_id. If both are null, all are covered.
    statement_ids uuid[],
    redacted_ids uuid[],  -- the other statements from which the erased text was removed
    tombstones jsonb,  -- for a replay: an array of turnkeep.models.Tombstone; null if every turn up to `cutoff` got one
    awaited_ids uuid[],  -- the erasures of the statements' source turns, which must finish before this one does
    requested_by text,  -- the id of the API key; null if no key requested the erasure
    agent_id bytea,  -- with the scope 'agent', the salted hash of the agent
    agent text COLLATE "C",  -- the caller's id of that agent, until the erasure finishes
    -- For the event `erasure.completed`. Both are null once the erasure finishes.
    user_external_id text COLLATE "C",
    conversation_external_id text COLLATE "C",
    PRIMARY KEY (user_id, id)
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX erasures_by_id ON turnkeep.erasures (id);
CREATE INDEX erasures_of_user ON turnkeep.erasures (user_id, requested_at);
CREATE INDEX erasures_pending_of_user ON turnkeep.erasures (user_id) WHERE finished_at IS NULL;
CREATE INDEX erasures_pending ON turnkeep.erasures (is_receipt DESC, visited_at) WHERE finished_at IS NULL;
CREATE INDEX erasures_of_parent ON turnkeep.erasures (parent) WHERE parent IS NOT NULL AND finished_at IS NULL;
CREATE INDEX receipts ON turnkeep.erasures (tenant_id, requested_at, id) WHERE is_receipt;

CREATE TABLE turnkeep.cleanups (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    tenant_id int NOT NULL,
    status text NOT NULL CHECK (status IN ('preview', 'running', 'done', 'cancelled')),
    idle_since timestamptz NOT NULL,
    tier turnkeep.tier,
    users bytea[],
    matched bigint NOT NULL,
    done bigint NOT NULL DEFAULT 0,
    cursor bytea[],  -- the user_id and id of the last conversation that was examined
    requested_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz
);
CREATE INDEX cleanups_running ON turnkeep.cleanups (requested_at) WHERE status = 'running';

CREATE TABLE turnkeep.webhooks (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    tenant_id int NOT NULL REFERENCES turnkeep.tenants,
    url text NOT NULL,
    events text[] NOT NULL,
    secret text NOT NULL,  -- not hashed, because it is the signing key
    created_at timestamptz NOT NULL DEFAULT now(),
    disabled_at timestamptz  -- when the endpoint responded with 410
);
CREATE INDEX webhooks_of_tenant ON turnkeep.webhooks (tenant_id);

-- One row for each event and each webhook that subscribes to it. `webhook_id` has no foreign key, so that deleting a
-- webhook cannot fail a concurrent write of a user.
CREATE TABLE turnkeep.webhook_deliveries (
    user_id bytea NOT NULL,  -- for an event of the whole tenant, only the tenant's id
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    webhook_id uuid NOT NULL,
    event text NOT NULL,
    data jsonb,  -- holds the caller's ids; null once delivered
    created_at timestamptz NOT NULL,
    status text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'delivered', 'failed')),
    due_at timestamptz,  -- the end of a lease or of a back-off; null unless pending
    attempt_count int NOT NULL DEFAULT 0,  -- a claim increments it, so it also identifies the lease
    attempted_at timestamptz,
    response_status int,
    error text,
    expires_at timestamptz,  -- set when the row is first delivered or failed; a pending row is never deleted by age
    PRIMARY KEY (user_id, id)
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX webhook_deliveries_by_id ON turnkeep.webhook_deliveries (id);
CREATE INDEX webhook_deliveries_in_order ON turnkeep.webhook_deliveries (webhook_id, status, created_at, id);
CREATE INDEX webhook_deliveries_due ON turnkeep.webhook_deliveries (webhook_id, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX webhook_deliveries_pending ON turnkeep.webhook_deliveries (created_at) WHERE status = 'pending';
CREATE INDEX webhook_deliveries_to_sweep ON turnkeep.webhook_deliveries (status, expires_at) WHERE status <> 'pending';

-- Worker heartbeats.
CREATE TABLE turnkeep.workers (
    id uuid PRIMARY KEY,
    model text NOT NULL,
    seen_at timestamptz NOT NULL
);

-- Each tenant's usage by minute, for the console's charts.
CREATE TABLE turnkeep.activity (
    tenant_id int NOT NULL,
    minute timestamptz NOT NULL,
    requests bigint NOT NULL DEFAULT 0,
    errors bigint NOT NULL DEFAULT 0,
    prompt_tokens bigint NOT NULL DEFAULT 0,
    completion_tokens bigint NOT NULL DEFAULT 0,
    backlog bigint NOT NULL DEFAULT 0,  -- the highest sampled count of conversations with work due
    plain_text_retries bigint NOT NULL DEFAULT 0,  -- proxied requests repeated with their stored history as plain text
    kept_proposals bigint NOT NULL DEFAULT 0,  -- statements that the memory model proposed and that were verified
    dropped_proposals bigint NOT NULL DEFAULT 0,
    chat_prompt_tokens bigint NOT NULL DEFAULT 0,  -- of proxied requests; prompt_tokens counts the memory model's
    chat_completion_tokens bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (tenant_id, minute)
) WITH (fillfactor = 70);
CREATE INDEX activity_by_age ON turnkeep.activity (minute);

-- A single row, which lets only one process sample the backlog in each interval.
CREATE TABLE turnkeep.activity_sample_state (sampled_at timestamptz NOT NULL);
INSERT INTO turnkeep.activity_sample_state VALUES ('-infinity');

-- The element types of append_turns' argument and of get_recent_turns' result. They are not recreated with the
-- functions, because open connections cache a type's OID.
CREATE TYPE turnkeep.new_turn AS (
    tenant_id int, user_id bytea, user_external_id text, conversation_id bytea, conversation_external_id text,
    messages bytea, created_at timestamptz, utc_offset int, interrupted boolean, external_id text, metadata bytea,
    tier text, counts_as_exchange boolean, continues_tool_loop boolean, is_urgent boolean,
    is_imported boolean, skips_models boolean, seq int, previous_replies bytea,
    key_hash bytea, body_hash bytea, request_hash bytea, read_at timestamptz, attempted_at timestamptz,
    temporary_ttl_seconds bigint, standard_ttl_seconds bigint, summary_every int, idle_seconds float8,
    token_count int, summary_threshold_tokens int, agent text, model_call bytea, trace_context bytea
);
CREATE TYPE turnkeep.stored_turn AS (
    seq int, created_at timestamptz, utc_offset int, interrupted boolean, messages bytea
);
