from tests.support.limit_cases import LIMIT_CASES
from turnkeep import limits

LIMITS_WITH_DEDICATED_TESTS = {
    "REQUEST_READ_TIMEOUT_SECONDS",
    "MAX_HEADER_BYTES",
    "MAX_READ_BYTES",
    "MAX_REQUESTS_IN_FLIGHT",
    "MAX_BYTES_IN_FLIGHT",
    "MAX_SEQ",
    "MAX_PINNED_MEMORIES",
    "MAX_WEBHOOKS",
    "MAX_WEBHOOK_URL_LENGTH",
}


def test_every_limit_has_a_test():
    assert {name for name in vars(limits) if name.isupper()} == LIMIT_CASES.keys() | LIMITS_WITH_DEDICATED_TESTS
