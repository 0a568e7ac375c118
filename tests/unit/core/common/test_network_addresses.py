import pytest
from pydantic import ValidationError

from turnkeep_core.common.network_addresses import is_public_address
from turnkeep_core.settings import Settings

NON_PUBLIC_IPV4 = ["0.0.0.0", "10.1.2.3", "100.64.0.1", "127.0.0.1", "169.254.1.1", "172.16.0.1", "192.168.0.1"]
NON_PUBLIC_IPV4 += ["198.18.0.1", "224.0.0.1", "255.255.255.255"]


@pytest.mark.parametrize("prefix", ["", "::ffff:", "64:ff9b::"])
def test_an_embedded_ipv4_address_is_classified_as_itself(prefix):
    assert [address for address in NON_PUBLIC_IPV4 if is_public_address(prefix + address)] == []
    assert is_public_address(f"{prefix}11.22.33.44")


def test_only_global_unicast_ipv6_is_public():
    addresses = ["::", "::1", "::127.0.0.1", "fe80::1%lo", "fec0::1", "fd00::1", "ff0e::1", "2002:7f00:1::", "2001::1"]
    assert [address for address in [*addresses, "2600::1", "localhost"] if is_public_address(address)] == ["2600::1"]


def test_allowed_hosts_are_normalized(monkeypatch):
    monkeypatch.setenv("TURNKEEP_WEBHOOK_ALLOWED_HOSTS", "App.Internal., [0::1],10.0.3.7,")
    assert Settings(_env_file=None).webhook_allowed_hosts == {"app.internal", "::1", "10.0.3.7"}


@pytest.mark.parametrize("entry", ["http://app", "app:9000", "10.0.0.0/8", "*.internal"])
def test_an_allowed_host_must_be_a_bare_host(entry):
    with pytest.raises(ValidationError, match="no scheme, port, path or wildcard"):
        Settings(_env_file=None, webhook_allowed_hosts=entry)
