"""What differs between the proxied APIs: the format of a request, and of a provider's response."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from starlette.responses import Response

from turnkeep.errors import BadRequest, TurnkeepError
from turnkeep_core.application.chat.options import ChatOptions
from turnkeep_core.application.chat.prompt import Prompt
from turnkeep_core.application.container import Services
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import ChatMessage
from turnkeep_core.domain.new_turn import ModelCall
from turnkeep_core.domain.prompt.history_matching import RequestMessages
from turnkeep_gateway.proxy.headers import ProxyHeaders
from turnkeep_gateway.proxy.provider_json import repair_surrogates


class ReplyReader(ABC):
    """Reads one response of the provider as it is forwarded, and writes Turnkeep's own output in the same format."""

    def __init__(self, requested_model: str = "", *, is_stream_requested: bool = False) -> None:
        self.requested_model = requested_model
        self.is_stream_requested = is_stream_requested
        self.is_complete = False  # the model has finished its reply
        self.has_error = False
        self.is_terminated = False  # the stream's last event or an error was received, after which clients stop reading
        self.usage: dict[str, Any] | None = None
        self._reported_model = requested_model

    @abstractmethod
    def read_body(self, body: bytes) -> bytes:
        """Read a non-streaming response with a 2xx status, and return the body to forward."""

    @abstractmethod
    def read_event(self, event: bytes) -> bytes:
        """Read a server-sent event, and return the bytes to forward in its place."""

    @abstractmethod
    def build_replies(self) -> list[ChatMessage]:
        """Return the messages to store. An incomplete reply has no tool calls, because they will never get results."""

    @abstractmethod
    def build_error_event(self, error: TurnkeepError) -> bytes: ...

    @abstractmethod
    def build_stored_response(self, replies: list[ChatMessage]) -> Response:
        """Return the response to a request that repeats its `Idempotency-Key`."""

    def check_error_response(self, status: int, body: bytes) -> None:  # noqa: B027 - optional
        """Raise a `TurnkeepError` if it explains the provider's error better than forwarding that error would."""

    def is_preamble(self, event_data: bytes) -> bool:
        """Whether the provider may still reject the prompt after this event."""
        return False

    def build_model_call(self) -> ModelCall:
        return ModelCall(**repair_surrogates({"model": self._reported_model, "usage": self.usage}))

    def _read_model_call(self, document: dict[str, Any]) -> None:
        if (model := document.get("model")) and isinstance(model, str):
            self._reported_model = model
        if (usage := document.get("usage")) and isinstance(usage, dict):
            self.usage = usage


class ProxyRequest(ABC):
    """A decoded request body. It is released once the provider has accepted the prompt."""

    path: ClassVar[str]  # relative to the provider's base URL

    def __init__(self, body: Any, default_model: str | None) -> None:
        if not isinstance(body, dict):
            raise BadRequest("The request body must be a JSON object.", param="body")
        body["model"] = body.get("model") or default_model
        if not isinstance(body["model"], str):
            raise BadRequest("model must be a string.", param="model")
        self.body: dict[str, Any] = body
        self.is_stream = body.get("stream") is True
        self.optional_fields: dict[str, Any] = {}  # sent in place of those of `body`, unless the provider rejects them

    def fill_headers(self, headers: ProxyHeaders) -> None:  # noqa: B027 - optional
        """Set the values that the API's body gives in place of a header."""

    @abstractmethod
    async def read_messages(
        self, services: Services, conversation: ConversationRef, options: ChatOptions
    ) -> RequestMessages:
        """Validate and return the input. This is called once, and only if memory is added."""

    @abstractmethod
    def encode_prompt(self, prompt: Prompt) -> bytes:
        """Return the provider's request body, with `prompt` in place of the input."""

    @abstractmethod
    def encode_plain_text(self, messages: list[ChatMessage]) -> bytes:
        """Return the provider's request body for the retry after a rejection."""

    @abstractmethod
    def create_reader(self) -> ReplyReader: ...

    def encode_unchanged(self) -> bytes:
        return encode_json(self.body)
