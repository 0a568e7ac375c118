"""Reads an id from the header or body field that a tenant's `user_id_source` or `conversation_id_source` names."""

from collections.abc import Iterable
from typing import Any

from turnkeep.errors import BadRequest
from turnkeep_core.domain.identifiers import validate_identifier


def read_id(source: str, raw_headers: Iterable[tuple[bytes, bytes]], body: dict[str, Any]) -> str:
    """Return the id at `source`, which is `header:NAME` or `body:FIELD`, or "" if the request has none there."""
    location, _, name = source.partition(":")
    identifier = _read_header(name, raw_headers) if location == "header" else _read_body_field(name, body)
    return identifier and validate_identifier(identifier, name)


def _read_header(name: str, raw_headers: Iterable[tuple[bytes, bytes]]) -> str:
    """The value is not percent-decoded: its sender may not encode it, and two ids would then become one."""
    lowercase_name = name.lower().encode()
    raw_values = {raw_value for raw_name, raw_value in raw_headers if raw_name == lowercase_name}
    if len(raw_values) > 1:
        raise BadRequest(f"The header {name} was sent more than once, with different values.", param=name)
    try:
        return next(iter(raw_values), b"").decode()
    except UnicodeDecodeError:
        raise BadRequest(f"The header {name} must be UTF-8.", param=name) from None


def _read_body_field(path: str, body: dict[str, Any]) -> str:
    value: Any = body
    for field_name in path.split("."):
        value = value.get(field_name) if isinstance(value, dict) else None
    if value is None:
        return ""
    if type(value) not in (str, int):
        raise BadRequest(f"{path} is used as an id, so it must be a string or an integer.", param=path)
    return str(value)
