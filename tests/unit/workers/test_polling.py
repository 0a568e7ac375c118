import pytest

from turnkeep_workers.runtime.polling import compute_poll_interval


@pytest.mark.parametrize(("idle_seconds", "expected_seconds"), [(0, 0.05), (2, 0.05), (5, 0.1), (3600, 0.25)])
def test_poll_interval_grows_with_idle_time_up_to_a_maximum(idle_seconds, expected_seconds):
    assert compute_poll_interval(idle_seconds) == pytest.approx(expected_seconds)
