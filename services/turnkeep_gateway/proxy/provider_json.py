"""Parses a provider's JSON, which may be invalid in ways that the OpenAI SDKs tolerate."""

import json
from typing import Any

import msgspec

from turnkeep_core.common import json_codec

# Unlike msgspec, this decoder accepts -Infinity (in log probabilities) and unpaired surrogates.
_decode_lenient_json = json.JSONDecoder(parse_constant=lambda _: None).decode


def parse_json_object(document: bytes) -> dict[str, Any]:
    """Return an empty dict if `document` is not a JSON object."""
    try:
        value = msgspec.json.decode(document)
    except ValueError, RecursionError:
        value = _parse_leniently(document)
    return value if isinstance(value, dict) else {}


def repair_surrogates(value: object) -> Any:
    """Join each surrogate pair that was split across deltas, and replace each unpaired surrogate."""
    try:
        json_codec.encode_json(value)
    except UnicodeEncodeError:
        json_text = json.dumps(value, ensure_ascii=False)
        return json_codec.decode_json(json_text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    return value


def _parse_leniently(document: bytes) -> object:
    try:
        return _decode_lenient_json(document.decode(errors="replace"))
    except ValueError, RecursionError:
        return None
