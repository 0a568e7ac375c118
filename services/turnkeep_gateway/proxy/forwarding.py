"""The steps that both proxied APIs share: read the headers, add memory, and hand over to `ProxyResponse`."""

from typing import TYPE_CHECKING

from starlette.responses import Response
from starlette.types import Scope

from turnkeep.errors import BadRequest
from turnkeep_core.application.chat.errors import ReplyAlreadyStoredError
from turnkeep_core.application.chat.pending_turn import PendingTurn
from turnkeep_core.application.chat.plain_text_retry import PlainTextRetry
from turnkeep_core.application.container import Services
from turnkeep_gateway.http.routing import parse_body
from turnkeep_gateway.proxy.headers import ProxyHeaders
from turnkeep_gateway.proxy.interfaces import ProxyRequest
from turnkeep_gateway.proxy.optional_fields import OptionalFieldsRetry, remove_unsupported_fields
from turnkeep_gateway.proxy.provider_call import ProviderCall
from turnkeep_gateway.proxy.response import ProxyResponse

if TYPE_CHECKING:
    from turnkeep_gateway.proxy.upstream import UpstreamClient


class ProxyDisabledError(BadRequest):
    """Has status 400, because clients would retry a 5xx response and alerts would count it."""

    code = "proxy_off"


async def forward_request(scope: Scope, request_type: type[ProxyRequest]) -> Response:
    services: Services = scope["state"]["services"]
    upstream = get_upstream(scope)
    headers = ProxyHeaders.from_raw_headers(scope["headers"])
    request = request_type(parse_body(scope), services.settings.model)
    tenant, conversation = scope["caller"].tenant, None
    if headers.memory_mode != "off":
        request.fill_headers(headers)
        headers.fill_missing_ids(tenant.settings, scope["headers"], request.body)
        conversation = headers.build_conversation_ref(tenant)
    await services.rate_limiter.count_request(tenant, conversation.user if conversation else None)
    if conversation is None:
        call = ProviderCall(upstream, request.path, request.create_reader(), request.encode_unchanged())
        return ProxyResponse(call, tenant=tenant)

    options = headers.build_chat_options(has_tools=bool(request.body.get("tools")))
    pending_turn = PendingTurn(services, conversation, options, scope["body"])
    try:
        prompt = await pending_turn.prepare_prompt(await request.read_messages(services, conversation, options))
    except ReplyAlreadyStoredError as error:
        return request.create_reader().build_stored_response(error.replies)
    rejection_counts = scope["state"]["rejection_counts"]
    remove_unsupported_fields(request, rejection_counts)
    call = ProviderCall(
        upstream,
        request.path,
        request.create_reader(),
        request.encode_prompt(prompt),
        history_retry=PlainTextRetry(request.encode_plain_text, prompt, tenant) if prompt.has_stored_history else None,
        fields_retry=OptionalFieldsRetry(request, prompt, rejection_counts) if request.optional_fields else None,
    )
    if prompt.context.is_recall_omitted:
        call.extra_headers.append((b"x-turnkeep-recall", b"omitted"))
    return ProxyResponse(call, tenant=tenant, pending_turn=pending_turn if options.stores_turn else None)


def get_upstream(scope: Scope) -> UpstreamClient:
    upstream: UpstreamClient | None = scope["state"]["upstream"]
    if upstream is None:
        raise ProxyDisabledError(
            "The chat proxy is disabled because TURNKEEP_MODEL is not set. Set it, set TURNKEEP_MODEL_BASE_URL and "
            "TURNKEEP_MODEL_API_KEY if the provider requires them, and restart the gateway."
        )
    return upstream
