"""Errors of a proxied chat request."""

from turnkeep.errors import Conflict, TurnkeepError
from turnkeep_core.domain.messages import ChatMessage


class ProviderFailedError(TurnkeepError):
    """The connection to the provider failed, or its response was truncated or malformed."""

    status = 502
    code = "provider_failed"


class ReplyAlreadyStoredError(Conflict):
    """Another attempt with the same idempotency key stored `replies`.

    The proxy returns them unless its response has started.
    """

    code = "turn_overtaken"

    def __init__(self, replies: list[ChatMessage]) -> None:
        super().__init__(
            "This reply was not stored, because another request with the same Idempotency-Key stored its reply first. "
            "Repeat the request to receive the stored reply."
        )
        self.replies = replies


class StalePreviousResponseError(Conflict):
    code = "stale_previous_response"

    def __init__(self) -> None:
        super().__init__(
            "previous_response_id is not the conversation's latest response, and the request does not repeat its "
            "latest turn. Turnkeep deletes no turn by inference. To edit or regenerate an earlier turn and erase the "
            "later ones, send that turn's X-Turn-Id. To branch, use a new conversation id.",
            param="previous_response_id",
        )
