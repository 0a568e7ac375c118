"""The retry of a rejected request without the fields that Turnkeep added to it for its own use.

Many providers do not name the field that they reject, so any rejection may be caused by one.
"""

from turnkeep_core.application.chat.prompt import Prompt
from turnkeep_gateway.proxy.interfaces import ProxyRequest

# A transient error also passes on a retry, so the fields are omitted only after this many consecutive rejections.
_MAX_REJECTIONS = 3
_MAX_REMEMBERED_MODELS = 100

type RejectionCounts = dict[tuple[str, str], int]  # of one gateway process, by path and model


def remove_unsupported_fields(request: ProxyRequest, rejection_counts: RejectionCounts) -> None:
    if rejection_counts.get(_build_key(request), 0) >= _MAX_REJECTIONS:
        request.optional_fields = {}


class OptionalFieldsRetry:
    def __init__(self, request: ProxyRequest, prompt: Prompt, rejection_counts: RejectionCounts) -> None:
        self._request = request
        self._prompt = prompt
        self._rejection_counts = rejection_counts
        self._key = _build_key(request)

    def build_request_body(self) -> bytes:
        self._request.optional_fields = {}
        return self._request.encode_prompt(self._prompt)

    def record_acceptance(self) -> None:
        self._rejection_counts.pop(self._key, None)

    def record_rejection(self, *, names_field: bool) -> None:
        """Call this once the provider has accepted the request without the fields."""
        rejection_count = self._rejection_counts.pop(self._key, 0) + 1
        self._rejection_counts[self._key] = _MAX_REJECTIONS if names_field else rejection_count
        if len(self._rejection_counts) > _MAX_REMEMBERED_MODELS:
            del self._rejection_counts[next(iter(self._rejection_counts))]


def _build_key(request: ProxyRequest) -> tuple[str, str]:
    return request.path, request.body["model"]
