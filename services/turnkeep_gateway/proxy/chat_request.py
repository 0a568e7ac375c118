"""A Chat Completions request."""

from typing import Any, override

from turnkeep.errors import BadRequest
from turnkeep_core.application.chat.options import ChatOptions
from turnkeep_core.application.chat.prompt import Prompt
from turnkeep_core.application.container import Services
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.identifiers import ConversationRef
from turnkeep_core.domain.messages import ChatMessage, validate_messages
from turnkeep_core.domain.prompt.history_matching import RequestMessages
from turnkeep_gateway.proxy.chat_reader import ChatReplyReader
from turnkeep_gateway.proxy.interfaces import ProxyRequest


class ChatRequest(ProxyRequest):
    path = "/chat/completions"

    def __init__(self, body: Any, default_model: str | None) -> None:
        super().__init__(body, default_model)
        if not isinstance(body.get("messages"), list) or not body["messages"]:
            raise BadRequest("messages must be an array of at least 1 message.", param="messages")
        self._hides_usage = False

    @override
    async def read_messages(
        self, services: Services, conversation: ConversationRef, options: ChatOptions
    ) -> RequestMessages:
        validate_messages(self.body["messages"])
        if self.is_stream:
            self._request_stream_usage()
        return RequestMessages.from_messages(self.body["messages"])

    @override
    def encode_prompt(self, prompt: Prompt) -> bytes:
        return encode_json(self.body | self.optional_fields | {"messages": prompt.build_messages()})

    @override
    def encode_plain_text(self, messages: list[ChatMessage]) -> bytes:
        return encode_json(self.body | self.optional_fields | {"messages": messages})

    @override
    def create_reader(self) -> ChatReplyReader:
        return ChatReplyReader(self.body["model"], is_stream_requested=self.is_stream, hides_usage=self._hides_usage)

    def _request_stream_usage(self) -> None:
        """A stream reports its usage only on request."""
        stream_options = self.body.get("stream_options") or {}
        if isinstance(stream_options, dict) and not stream_options.get("include_usage"):
            self.optional_fields["stream_options"] = stream_options | {"include_usage": True}
            self._hides_usage = True
