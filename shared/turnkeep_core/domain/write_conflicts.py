"""The reasons for which a turn is not stored. Each is a 409, which a client must not retry."""

from turnkeep.errors import Conflict


class ErasedSinceReadError(Conflict):
    code = "erased_since_read"

    def __init__(self) -> None:
        super().__init__(
            "The reply was not stored, because memory that this request depends on was erased after it was read. "
            "Do not retry the request: a retry would store the erased text again."
        )


class TurnOvertakenError(Conflict):
    code = "turn_overtaken"

    def __init__(self) -> None:
        super().__init__(
            "The reply was not stored, because a concurrent request has written the same turn. "
            "Read the conversation's turns to get the stored reply."
        )


class IdempotencyKeyReusedError(Conflict):
    code = "idempotency_key_reused"

    def __init__(self) -> None:
        super().__init__(
            "This Idempotency-Key was already used with a different request body in this conversation. "
            "Each turn, and each round of a tool loop, requires a new key.",
            param="Idempotency-Key",
        )


class TierConflictError(Conflict):
    code = "tier_conflict"

    def __init__(self) -> None:
        super().__init__(
            "The request's tier is `temporary`, but the conversation exists with the tier `standard`, so the turn "
            "would be remembered. Use a new conversation id, or change the conversation's tier with PUT.",
            param="tier",
        )


class AgentConflictError(Conflict):
    code = "agent_conflict"

    def __init__(self) -> None:
        super().__init__(
            "The request names an agent, but the conversation was created with another agent or with none. "
            "A conversation's agent cannot change. Use a new conversation id, or omit the agent.",
            param="agent",
        )


class ContextAgentConflictError(Conflict):
    code = "agent_conflict"

    def __init__(self) -> None:
        super().__init__(
            "The turn was not stored, because its read_token is from the context of an agent, but the turn would "
            "belong to another agent or to none. Pass the same `agent` as for the context.",
            param="agent",
        )


def check_agent(requested_agent: str | None, conversation_agent: str | None) -> None:
    """For an existing conversation. A request that names no agent uses the conversation's."""
    if requested_agent not in (None, conversation_agent):
        raise AgentConflictError
