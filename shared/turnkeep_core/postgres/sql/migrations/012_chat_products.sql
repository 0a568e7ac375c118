-- Add titles, agents, the order by last write, chat usage, and the key that requested an erasure. Every row of
-- `conversations` is updated once.

ALTER TABLE turnkeep.users ADD active_conversation_id bytea, ADD activated_at timestamptz, ADD erased_agents jsonb;

DROP INDEX turnkeep.conversations_in_order;
ALTER TABLE turnkeep.conversations ADD title bytea, ADD agent text COLLATE "C", ADD activated_at timestamptz;
UPDATE turnkeep.conversations SET activated_at = written_at;
ALTER TABLE turnkeep.conversations ALTER activated_at SET NOT NULL;
CREATE INDEX conversations_in_order ON turnkeep.conversations (user_id, generation, tier, agent)
    WHERE isfinite(generation);
CREATE INDEX conversations_by_recency ON turnkeep.conversations (user_id, activated_at, generation, tier, agent)
    WHERE isfinite(activated_at);

ALTER TABLE turnkeep.turns ADD model_call bytea;

ALTER TABLE turnkeep.statements ADD agent text COLLATE "C";

ALTER TABLE turnkeep.erasures ADD requested_by text, ADD agent_id bytea, ADD agent text COLLATE "C";
-- A new enum value is unusable until its transaction commits, so no view or SQL-language function may name it.
ALTER TYPE turnkeep.erasure_scope ADD VALUE 'agent';
DROP INDEX turnkeep.erasures_of_parent;
CREATE INDEX erasures_of_parent ON turnkeep.erasures (parent) WHERE parent IS NOT NULL AND finished_at IS NULL;

ALTER TABLE turnkeep.activity
    ADD chat_prompt_tokens bigint NOT NULL DEFAULT 0, ADD chat_completion_tokens bigint NOT NULL DEFAULT 0;

ALTER TYPE turnkeep.new_turn ADD ATTRIBUTE agent text, ADD ATTRIBUTE model_call bytea;
