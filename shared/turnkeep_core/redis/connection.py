"""Redis connection options and errors."""

import ssl
from typing import Any

from redis.asyncio import ConnectionPool
from redis.exceptions import RedisError

from turnkeep.errors import Misconfigured
from turnkeep_core.settings import Settings

type RedisCommand = tuple[str | bytes | int, ...]

# uvloop raises RuntimeError for a write to a socket that has just closed, and redis-py does not convert it.
REDIS_ERRORS = (RedisError, OSError, RuntimeError)


def build_redis_options(url: str, settings: Settings, *, timeout: float) -> dict[str, Any]:
    """Return keyword arguments for redis-py's `from_url`. Options in `url` take precedence over them."""
    options: dict[str, Any] = {"socket_connect_timeout": timeout}
    if url == settings.redis_url:
        options["password"] = settings.redis_password
    if url.startswith("rediss:"):
        options["ssl_check_hostname"] = True  # by default, redis-py accepts a certificate for any host
    try:
        pool = ConnectionPool.from_url(url, **options)
        pool.connection_class(**pool.connection_kwargs)  # validates the options, and opens no socket
    except ValueError, TypeError:
        setting_name = "REDIS_URL" if url == settings.redis_url else "CACHE_URL"
        raise Misconfigured(
            f"TURNKEEP_{setting_name} is not a valid URL. Percent-encode special characters in its password."
        ) from None
    return options


def describe_redis_error(error: BaseException) -> str:
    """Return the error's type, and the reason of a TLS failure. Its message is omitted, since it can quote the URL."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return type(error).__name__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"{type(error).__name__}: TLS certificate verification failed: {cause.verify_message}"
    return f"{type(error).__name__}: TLS failed: {getattr(cause, 'reason', None) or type(cause).__name__}"
