"""Comparing host names, and classifying IP addresses."""

from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

from yarl import URL

_GLOBAL_UNICAST_NETWORK = IPv6Network("2000::/3")
_NAT64_NETWORK = IPv6Network("64:ff9b::/96")


def normalize_host(host: str) -> str:
    """Return the form in which hosts are compared. Raises `ValueError` unless `host` is a bare name or IP address."""
    if "*" in host:
        raise ValueError("host must not contain a wildcard")
    return (URL.build(host=host.removeprefix("[").removesuffix("]")).raw_host or "").removesuffix(".")


def is_public_address(text: str) -> bool:
    """Whether `text` is a globally routable unicast address. A mapped or NAT64 address counts as its IPv4 address."""
    try:
        address = ip_address(text)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64_NETWORK:
            address = IPv4Address(address.packed[-4:])
        elif address not in _GLOBAL_UNICAST_NETWORK:
            return False
    return address.is_global and not address.is_multicast
