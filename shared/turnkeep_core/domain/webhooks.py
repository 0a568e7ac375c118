"""The rules of webhooks that need no I/O: valid URLs, the retry schedule and retention."""

import random
import re
from datetime import timedelta
from typing import Literal

from yarl import URL

from turnkeep.errors import BadRequest
from turnkeep.limits import MAX_WEBHOOK_URL_LENGTH

type MemoryChangeCause = Literal["extraction", "edit", "import", "erasure", "expiry"]

DELIVERY_RETENTION = timedelta(days=7)  # of a delivered or failed delivery

_RETRY_DELAYS = (
    *(timedelta(seconds=seconds) for seconds in (3, 10, 30)),
    *(timedelta(minutes=minutes) for minutes in (2, 10, 30)),
    *(timedelta(hours=hours) for hours in (1, 2, 4, 8, 12, 20, 24)),
)
MAX_ATTEMPTS = len(_RETRY_DELAYS) + 1
_MAX_JITTER_RATIO = 0.1

# Matches `URL.raw_host`: a name after IDNA encoding, an IPv4 address, or an IPv6 address without its brackets.
_HOST_PATTERN = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?|[0-9a-f.]*:[0-9a-f:.]+(?:%[\w.-]+)?")


def compute_retry_delay(attempt_count: int) -> timedelta | None:
    """Return the delay after `attempt_count` failed attempts, or None if no attempt remains."""
    if attempt_count >= MAX_ATTEMPTS:
        return None
    return _RETRY_DELAYS[attempt_count - 1] * random.uniform(1 - _MAX_JITTER_RATIO, 1 + _MAX_JITTER_RATIO)


def validate_url(text: str) -> None:
    """The host's address is not checked here, because it can change before any delivery."""
    if len(text) > MAX_WEBHOOK_URL_LENGTH:
        raise BadRequest(f"url has {len(text):,} characters. The limit is {MAX_WEBHOOK_URL_LENGTH:,}.", param="url")
    if not text.isprintable() or " " in text:
        raise BadRequest("url must not contain spaces or control characters. Percent-encode them.", param="url")
    try:
        url = URL(text)
    except ValueError as error:
        raise BadRequest(f"url is not a valid URL: {error}", param="url") from None
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise BadRequest("url must start with https:// or http://, followed by a host.", param="url")
    if not _HOST_PATTERN.fullmatch(url.raw_host):
        raise BadRequest("url must have a valid host name or IP address, without a wildcard.", param="url")
    if url.explicit_port == 0:
        raise BadRequest("url has port 0. The port must be from 1 to 65535.", param="url")
    if url.user is not None or url.password is not None:
        raise BadRequest("url must not contain a user name or a password. Verify the signature instead.", param="url")
