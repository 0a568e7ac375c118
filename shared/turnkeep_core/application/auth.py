"""API key authentication, with a short-lived cache of callers."""

import time
from functools import partial

from turnkeep.errors import Unauthorized
from turnkeep_core.postgres.batching import create_query_batcher
from turnkeep_core.postgres.database import Database
from turnkeep_core.repositories import api_keys
from turnkeep_core.repositories.api_keys import Caller
from turnkeep_core.settings import Settings

# The maximum delay before a key revocation or a settings change takes effect on every gateway.
_CALLER_CACHE_TTL_SECONDS = 1.0


class Authenticator:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._lookup_batcher = create_query_batcher("api_keys", partial(api_keys.find_callers, database, settings))
        self._caller_cache: dict[bytes, Caller] = {}
        self._cache_expires_at = 0.0

    async def authenticate_request(self, authorization: bytes) -> Caller:
        """Return the caller for an `Authorization` header value."""
        if (now := time.monotonic()) > self._cache_expires_at:
            self._caller_cache, self._cache_expires_at = {}, now + _CALLER_CACHE_TTL_SECONDS
        # If the cache is replaced during the lookup, the possibly stale result is stored in the discarded dict.
        callers = self._caller_cache
        return callers.get(authorization) or callers.setdefault(authorization, await self._load_caller(authorization))

    def clear_cache(self) -> None:
        """Clear the caller cache, so that a change made by this process takes effect in it immediately."""
        self._caller_cache = {}

    async def _load_caller(self, authorization: bytes) -> Caller:
        scheme, _, secret = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not secret.strip():
            raise Unauthorized("Missing API key. Send your Turnkeep key in the header `Authorization: Bearer KEY`.")
        caller = await self._lookup_batcher.submit(api_keys.hash_secret(secret.strip()))
        if caller is None:
            raise Unauthorized(
                "The API key in the Authorization header is unknown or revoked. "
                "It must be a Turnkeep key, not a model provider's key."
            )
        return caller
