"""The interface of a span, which does nothing while tracing is off."""

from collections.abc import Mapping
from typing import Self

type Attributes = Mapping[str, str | int | bool]


class Span:
    """A `with` block ends the span. Spans that start inside the block are its children."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        self.end(error)

    def end(self, error: BaseException | None = None) -> None:
        """Only the type of `error` is recorded, because its message can contain text or an id."""

    def set_name(self, name: str) -> None:
        pass

    def set_attributes(self, attributes: Attributes) -> None:
        pass

    def set_http_status(self, status: int) -> None:
        pass

    def build_headers(self) -> dict[str, str]:
        """Return the W3C Trace Context headers that make this span the parent of another service's spans."""
        return {}


NO_SPAN = Span()
