"""HTTP sessions for URLs that tenants choose."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult

from turnkeep_core.common.network_addresses import is_public_address

_MAX_CONCURRENT_LOOKUPS = 256


class NonPublicAddressError(OSError):
    """It has no message, because aiohttp preserves the type of several addresses' errors only if they are equal."""


def create_session(*, allows_non_public_addresses: bool) -> aiohttp.ClientSession:
    """Every request resolves its host and opens a connection. Proxy variables, .netrc and cookies are ignored."""
    connector = aiohttp.TCPConnector(
        resolver=_ThreadPoolResolver(),
        ttl_dns_cache=0,  # concurrent requests to one host still share a lookup
        force_close=True,
        limit=0,  # a limit that all endpoints share would let a slow one delay the others
        socket_factory=None if allows_non_public_addresses else _create_public_socket,
    )
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), trust_env=False)


def _create_public_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    """aiohttp connects this socket to the address in `address_info`, so no later lookup can change that address."""
    family, socket_type, protocol, _, (ip_address, *_) = address_info
    if not is_public_address(ip_address):
        raise NonPublicAddressError
    return socket.socket(family, socket_type, protocol)


class _ThreadPoolResolver(AbstractResolver):
    """The event loop resolves in four threads, which slow name servers would block for PostgreSQL and Redis too."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_MAX_CONCURRENT_LOOKUPS, thread_name_prefix="webhook-dns")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        address_infos = await asyncio.get_running_loop().run_in_executor(
            self._executor, socket.getaddrinfo, host, port, family, socket.SOCK_STREAM
        )
        return [
            ResolveResult(hostname=host, host=str(address[0]), port=port, family=family, proto=protocol, flags=0)
            for family, _, protocol, _, address in address_infos
        ]

    async def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
