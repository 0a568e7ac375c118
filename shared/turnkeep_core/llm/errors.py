"""Model errors, classified by whether the provider or the input causes them."""

from turnkeep.errors import TurnkeepError, Unavailable


class ModelError(TurnkeepError):
    """`cause` contains no user text or model output, so it is safe to store and log.

    `provider_message` may quote the prompt or the API key, so it must not be stored or logged.
    """

    def __init__(self, cause: str, *, provider_message: str = "") -> None:
        super().__init__(f"The memory model failed: {cause}.")
        self.cause = cause
        self.provider_message = provider_message


class ModelOutageError(ModelError, Unavailable):
    """The request would fail with any input. Retry after `retry_delay` seconds."""

    def __init__(self, cause: str, retry_delay: float, *, provider_message: str = "") -> None:
        super().__init__(cause, provider_message=provider_message)
        self.retry_delay = retry_delay


class InvalidReplyError(ModelError):
    """The model is available, but returned no valid reply for this input in `attempt_count` attempts."""

    def __init__(self, cause: str, *, provider_message: str = "", attempt_count: int = 1) -> None:
        super().__init__(cause, provider_message=provider_message)
        self.attempt_count = attempt_count


class InputRejectedError(InvalidReplyError):
    """A deterministic failure, such as a content filter's: the same input would fail again."""


class InputTooLongError(InputRejectedError):
    """The prompt or its reply exceeded a token limit. A shorter input may succeed."""


class ReplyTruncatedError(InputTooLongError):
    """The reply, including any hidden reasoning, exceeded its token limit."""


class UnclassifiedModelError(ModelError):
    """Either an outage or an input failure. `MemoryModel` classifies it with a probe, and never propagates it."""

    def __init__(self, cause: str, *, provider_message: str = "", status: int = 0, timed_out: bool = False) -> None:
        super().__init__(cause, provider_message=provider_message)
        self.status = status  # 0 unless the provider returned an HTTP error status
        self.timed_out = timed_out


class ProviderConnectionError(Exception):
    """The connection failed before the end of the response."""


class ProviderStatusError(Exception):
    """An unsuccessful response. `body` is its decoded JSON, or else its text."""

    def __init__(self, status: int, body: object, retry_after: str) -> None:
        super().__init__(f"HTTP status {status}")
        self.status, self.body, self.retry_after = status, body, retry_after
