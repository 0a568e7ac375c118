"""Cursor pagination. A cursor is the sort key of a page's last item, as base64url-encoded JSON."""

import base64
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec

from turnkeep.errors import BadRequest
from turnkeep.models import Page
from turnkeep_core.common import json_codec
from turnkeep_gateway.http.responses import JsonResponse

CursorTime = Annotated[datetime, msgspec.Meta(tz=True)]


def build_page_response[T](rows: list[T], limit: int, get_sort_key: Callable[[T], object]) -> JsonResponse:
    return JsonResponse(build_page(rows, limit, get_sort_key))


def build_page[T](rows: list[T], limit: int, get_sort_key: Callable[[T], object]) -> Page[T]:
    """`rows` must be fetched with `limit + 1`. The extra row only indicates that a next page exists."""
    items = rows[:limit]
    return Page(items, encode_cursor(get_sort_key(items[-1])) if len(rows) > limit else None)


def encode_cursor(sort_key: object) -> str:
    return base64.urlsafe_b64encode(json_codec.encode_json(sort_key)).decode().rstrip("=")


def decode_cursor(cursor: str | None, key_type: Any) -> Any:
    if not cursor:
        return None
    try:
        sort_key = msgspec.json.decode(base64.urlsafe_b64decode(cursor + "=="), type=key_type)
        for value in sort_key if isinstance(sort_key, tuple) else [sort_key]:
            if isinstance(value, datetime):
                value.astimezone(UTC)  # near datetime.min or max, raise OverflowError here instead of in the driver
        return sort_key
    except ValueError, msgspec.DecodeError, RecursionError, OverflowError:
        raise BadRequest("cursor must be the `next` value of a previous page of this list.", param="cursor") from None
