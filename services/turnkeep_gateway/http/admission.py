"""Admission control: how many requests and body bytes may be in flight, and which requests the rate limits count.

Requests that wait for the model provider have a pool of their own, so an unresponsive provider cannot affect storage.
"""

from typing import NamedTuple
from urllib.parse import unquote

from turnkeep import limits
from turnkeep.errors import Unavailable
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.redis.rate_limiter import RateLimiter
from turnkeep_core.repositories.api_keys import Caller

# Tenant limit = user limit * _HEADROOM_FACTOR; pool limit = tenant limit * _HEADROOM_FACTOR.
_HEADROOM_FACTOR = 1.125
MAX_REQUESTS_PER_POOL = int(limits.MAX_REQUESTS_IN_FLIGHT * _HEADROOM_FACTOR**2)

_CHAT_PATHS = frozenset({"/v1/chat/completions", "/v1/responses"})
PROXY_PATHS = _CHAT_PATHS | {"/v1/models"}
MCP_PATH = "/mcp"
# These routes count a request themselves, because its user id or its exemption can depend on the body.
_SELF_LIMITED_PATHS = _CHAT_PATHS | {MCP_PATH}

# (tenant id, user id as written in the request). The user id is empty if the request names no user.
type Owner = tuple[int, str | bytes]


class SharedCapacity:
    """Shares a quantity by dynamic thresholds, so that no tenant or user can exhaust it for the others.

    A tenant's limit is 8/9 of the capacity that other tenants leave free. A user's limit is 8/9 of what the tenant's
    other users leave of the tenant's limit. The largest consumer is rejected first, so the shares converge.
    """

    def __init__(self, user_limit: int, unit: str) -> None:
        self._user_limit, self._unit = user_limit, unit
        self._total_usage = 0
        self._tenant_usage: dict[int, int] = {}
        self._user_usage: dict[Owner, int] = {}

    def reserve(self, owner: Owner, amount: int) -> None:
        """Add `amount`, which must be positive, to the usage of `owner`, or raise `Unavailable`."""
        user_usage = self._user_usage.get(owner, 0) + amount
        tenant_usage = self._tenant_usage.get(owner[0], 0) + amount
        total_usage = self._total_usage + amount
        if total_usage > self._user_limit:
            other_usage = tenant_usage - user_usage + (total_usage - tenant_usage) / _HEADROOM_FACTOR
            if user_usage > (current_limit := self._user_limit - other_usage / _HEADROOM_FACTOR):
                raise build_overload_error(f"{self._unit} of this user", user_usage, max(int(current_limit), 0))
        self._user_usage[owner], self._tenant_usage[owner[0]], self._total_usage = user_usage, tenant_usage, total_usage

    def release(self, owner: Owner, amount: int) -> None:
        self._total_usage -= amount
        if tenant_usage := self._tenant_usage.pop(owner[0]) - amount:
            self._tenant_usage[owner[0]] = tenant_usage
        if user_usage := self._user_usage.pop(owner) - amount:
            self._user_usage[owner] = user_usage


class CapacityPool(NamedTuple):
    requests: SharedCapacity
    body_bytes: SharedCapacity


class AdmissionController:
    def __init__(self) -> None:
        self._proxy_pool, self._storage_pool = _create_pool("proxy"), _create_pool("storage")

    def classify_request(self, caller: Caller, path: str, headers: dict[bytes, bytes]) -> tuple[CapacityPool, Owner]:
        if path in PROXY_PATHS:
            return self._proxy_pool, (caller.tenant.id, headers.get(b"x-user-id", b""))
        if path == MCP_PATH:  # decoded as a path is, so that the user has one share for both APIs
            return self._storage_pool, (caller.tenant.id, unquote(headers.get(b"x-user-id", b"")))
        return self._storage_pool, (caller.tenant.id, _extract_user_external_id(path))


async def apply_rate_limits(rate_limiter: RateLimiter, caller: Caller, method: str, path: str) -> None:
    if path not in _SELF_LIMITED_PATHS and not _is_exempt_from_rate_limits(caller, method, path):
        external_id = _extract_user_external_id(path)
        await rate_limiter.count_request(
            caller.tenant, UserRef.from_external_id(caller.tenant, external_id) if external_id else None
        )


def _extract_user_external_id(path: str) -> str:
    return path.split("/", 4)[3] if path.startswith("/v1/users/") else ""


def _is_exempt_from_rate_limits(caller: Caller, method: str, path: str) -> bool:
    """An erasure must not wait for other traffic, and an admin must be able to raise a limit that has been reached."""
    if path in ("/v1/settings", "/v1/tenant"):  # the console polls the second as its heartbeat
        return caller.role == "admin"
    return method == "DELETE" or path == "/v1/erasures" or path.startswith("/v1/erasures/")


def build_overload_error(unit: str, count: int, limit: int) -> Unavailable:
    return Unavailable(
        f"Gateway overloaded: {count:,} {unit} in flight (limit {limit:,} at the current load). Retry the request.",
        code="overloaded",
    )


def _create_pool(name: str) -> CapacityPool:
    return CapacityPool(
        requests=SharedCapacity(limits.MAX_REQUESTS_IN_FLIGHT, f"{name} requests"),
        body_bytes=SharedCapacity(limits.MAX_BYTES_IN_FLIGHT, f"{name} body bytes"),
    )
