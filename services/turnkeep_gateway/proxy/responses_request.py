"""A Responses API request. If its turn is stored, Turnkeep holds all state, and the provider holds none."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, override

from turnkeep.adapters.items import is_reasoning
from turnkeep.errors import BadRequest
from turnkeep_core.application.chat.options import ChatOptions
from turnkeep_core.application.chat.prompt import Prompt
from turnkeep_core.application.chat.references import resolve_references
from turnkeep_core.application.container import Services
from turnkeep_core.common.json_codec import encode_json
from turnkeep_core.domain.identifiers import ConversationRef, validate_identifier
from turnkeep_core.domain.messages import ITEMS_FIELD, ChatMessage
from turnkeep_core.domain.prompt.history_matching import RequestMessages
from turnkeep_core.domain.prompt.item_references import remove_unusable_reasoning, simplify_stored_items
from turnkeep_core.domain.response_items import Item, convert_prompt_to_items, is_directive, validate_items
from turnkeep_gateway.proxy.headers import ProxyHeaders
from turnkeep_gateway.proxy.interfaces import ProxyRequest
from turnkeep_gateway.proxy.responses_reader import ResponsesReplyReader

_ENCRYPTED_REASONING = "reasoning.encrypted_content"


class ResponsesRequest(ProxyRequest):
    path = "/responses"

    def __init__(self, body: Any, default_model: str | None) -> None:
        super().__init__(body, default_model)
        if body.get("background"):
            raise BadRequest(
                "background must be false, because Turnkeep must receive the reply in order to store it. "
                "Use `stream: true` for a long response.",
                param="background",
                code="unsupported_parameter",
            )
        # The request's values of the fields that are changed for the provider, which echoes them in its response.
        self._original_fields: dict[str, Any] = {}
        self._leading_directives: list[Item] = []
        self._stored_item_ids: Collection[str] = ()
        self._client_reasoning_ids: set[str | None] = set()  # of the items that the client itself sent

    @override
    def fill_headers(self, headers: ProxyHeaders) -> None:
        """`conversation` stands for `X-Conversation-Id`."""
        if (conversation_id := self._get_conversation_id()) is None:
            return
        if headers.conversation_external_id in ("", conversation_id):
            headers.conversation_external_id = validate_identifier(conversation_id, "conversation")
            self._original_fields["conversation"] = {"id": conversation_id}
        elif headers.memory_mode == "on":
            raise BadRequest(
                "conversation and X-Conversation-Id name different conversations. Send one of them, or equal values.",
                param="conversation",
            )

    @override
    async def read_messages(
        self, services: Services, conversation: ConversationRef, options: ChatOptions
    ) -> RequestMessages:
        previous_response_id = self._get_string_field("previous_response_id")
        instructions = self._get_string_field("instructions")
        if previous_response_id and self.body.get("conversation"):
            raise BadRequest("previous_response_id must not be combined with conversation.", param="conversation")
        items = self._parse_input()
        request, self._stored_item_ids = await resolve_references(
            services,
            conversation,
            items,
            previous_response_id,
            names_conversation="conversation" in self._original_fields,
            keeps_unknown_ids=not options.stores_turn,
        )
        self._client_reasoning_ids = {item.get("id") for item in filter(is_reasoning, items)} - {*self._stored_item_ids}
        if previous_response_id and (options.stores_turn or request.previous_seq is not None):
            self._original_fields["previous_response_id"] = previous_response_id
        for name in self._original_fields:
            del self.body[name]
        if options.stores_turn:
            self._disable_provider_state()

        if self.body.get("previous_response_id") or self.body.get("conversation"):
            request = replace(request, history_holder="provider")
        elif self._original_fields:
            request = replace(request, history_holder="turnkeep")
        self._leading_directives = [
            item for message in filter(is_directive, request.instructions) for item in message[ITEMS_FIELD]
        ]
        system_messages = [message for message in request.instructions if not is_directive(message)]
        if instructions and not system_messages:  # a system message for memory would be the template's second one
            self._original_fields["instructions"] = instructions
            system_messages = [{"role": "system", "content": instructions}]
        return replace(request, instructions=system_messages)

    @override
    def encode_prompt(self, prompt: Prompt) -> bytes:
        leading_messages, input_messages = prompt.build_messages_around_window()
        window = [message.to_dict() for message in prompt.context.window]
        items = remove_unusable_reasoning(
            convert_prompt_to_items(leading_messages, window, input_messages),
            self._client_reasoning_ids,
            has_erased_turns=bool(prompt.snapshot.recent_turns.header.erased_seqs),
        )
        return self._encode_items(items)

    @override
    def encode_plain_text(self, messages: list[ChatMessage]) -> bytes:
        items = convert_prompt_to_items(messages, [], [])
        return self._encode_items(simplify_stored_items(items, self._stored_item_ids))

    @override
    def create_reader(self) -> ResponsesReplyReader:
        return ResponsesReplyReader(
            self.body["model"], is_stream_requested=self.is_stream, original_fields=self._original_fields
        )

    def _encode_items(self, items: list[Item]) -> bytes:
        fields = {"instructions": items.pop(0)["content"]} if "instructions" in self._original_fields else {}
        return encode_json(self.body | self.optional_fields | fields | {"input": self._leading_directives + items})

    def _disable_provider_state(self) -> None:
        self.body["store"] = False
        # Some providers return replayable reasoning only on request, and reject that request for other models.
        include = self.body.get("include") or []
        if self.body.get("reasoning") and isinstance(include, list) and _ENCRYPTED_REASONING not in include:
            self.optional_fields["include"] = [*include, _ENCRYPTED_REASONING]

    def _parse_input(self) -> list[Item]:
        match self.body.get("input"):
            case str(text):
                return [{"role": "user", "content": text}]
            case [_, *_] as items:
                validate_items(items, "input")
                return list(items)
            case None | [] if any(map(self.body.get, ("prompt", "previous_response_id", "conversation"))):
                return []
        raise BadRequest("input must be a string or an array of at least 1 item.", param="input")

    def _get_conversation_id(self) -> str | None:
        match self.body.get("conversation"):
            case None:
                return None
            case str(conversation_id) | {"id": str(conversation_id)}:
                return conversation_id
        raise BadRequest("conversation must be a string, or an object with a string id.", param="conversation")

    def _get_string_field(self, name: str) -> str | None:
        if not isinstance(value := self.body.get(name), str | None):
            raise BadRequest(f"{name} must be a string.", param=name)
        return value
