import pytest

from tests.support import citus


@pytest.fixture(autouse=True)
def skip_without_cluster():
    if not citus.COORDINATOR_URL:
        pytest.skip("TURNKEEP_TEST_CITUS_URL is not set")
