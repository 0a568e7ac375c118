"""Which URLs a webhook accepts. Validation opens no connection."""

import pytest

from turnkeep.errors import BadRequest
from turnkeep_core.domain.webhooks import validate_url


@pytest.mark.parametrize(
    "host",
    ["Example.com", "example.com.", "app_1:1", "例子.example", "127.0.0.1:65535", "[::1]:9000", "[::ffff:192.0.2.1]"],
)
def test_valid_host_is_accepted(host):
    validate_url(f"https://{host}/events?scope=*")


@pytest.mark.parametrize("host", ["*", "*.example.com", "a..example", ".", "a.example,b.example", "${HOST}", "a" * 64])
def test_invalid_host_is_rejected(host):
    with pytest.raises(BadRequest, match="valid"):
        validate_url(f"https://{host}/events")


@pytest.mark.parametrize("host", ["example.com:0", "[::1]:00"])
def test_port_zero_is_rejected(host):
    with pytest.raises(BadRequest, match="port 0"):
        validate_url(f"https://{host}/events")
