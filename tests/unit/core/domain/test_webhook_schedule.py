from datetime import timedelta

from turnkeep_core.domain.webhooks import MAX_ATTEMPTS, compute_retry_delay


def test_retry_delays_grow_from_seconds_and_total_about_three_days():
    *delays, final_delay = map(compute_retry_delay, range(1, MAX_ATTEMPTS + 1))
    assert delays[0] < timedelta(seconds=5)
    assert round(sum(delays, timedelta()) / timedelta(days=1)) == 3
    assert final_delay is None
