"""The sequential test's false alarms and delays, by simulation."""

import numpy as np
import pytest

from dshift.lifecycle.scored_batches import WINDOW_DATES
from dshift.methods.cusum import ErrorSample, cusum_alarm_start
from dshift.methods.effective_sample_size import kish_effective_size

BASELINE = 0.1
LIMIT = 0.15


def nights(rng, error, labels, count):
    """A queue has 80 doubtful rows, of which half are wrong, and 20 that stand for 46 rows each."""
    if labels != "queue":
        return [ErrorSample(wrong / labels, labels, LIMIT) for wrong in rng.binomial(labels, error, count).tolist()]
    doubtful_error = min(0.5, error * 500 / 80)
    other_error = (1000 * error - 80 * doubtful_error) / 920
    wrong = rng.binomial(80, doubtful_error, count) + 46 * rng.binomial(20, other_error, count)
    rows = kish_effective_size(np.repeat([1.0, 46.0], [80, 20]))
    return [ErrorSample(weight / 1000, rows, LIMIT) for weight in wrong.tolist()]


def is_ringing(samples, night):
    return cusum_alarm_start(samples[max(0, night - WINDOW_DATES) : night]) is not None


def share_of_years_with_an_alarm(error, labels, years):
    rng = np.random.default_rng(0)
    simulated = (nights(rng, error, labels, 365) for _ in range(years))
    return np.mean([any(is_ringing(year, night) for night in range(1, 366)) for year in simulated])


def median_delays(error, labels, runs):
    """The nights until a rise to this error rings, and until it clears after 60 such nights."""
    rng = np.random.default_rng(1)
    delays = []
    for _ in range(runs):
        before, after = nights(rng, BASELINE, labels, 10), nights(rng, BASELINE, labels, 60)
        bad = nights(rng, error, labels, 60)
        ringing = next((n for n in range(1, 61) if is_ringing(before + bad, 10 + n)), np.inf)
        clearing = next((n for n in range(1, 61) if not is_ringing(bad + after, 60 + n)), np.inf)
        delays.append((ringing, clearing))
    return np.median(delays, axis=0).tolist()


@pytest.mark.parametrize("labels", [20, 1000, "queue"])
def test_a_year_of_nightly_tests_seldom_rings_falsely(labels):
    assert share_of_years_with_an_alarm(BASELINE, labels, years=5) == 0
    assert share_of_years_with_an_alarm(LIMIT, labels, years=20) <= 0.15


@pytest.mark.parametrize(
    ("error", "labels", "to_ring", "to_clear"),
    [(0.25, 20, 14, 3), (0.2, 200, 5, 1), (0.6, 30, 1, 2), (0.2, 2000, 1, 1)],
)
def test_a_drop_rings_soon_and_clears_soon_after_it_ends(error, labels, to_ring, to_clear):
    ringing, clearing = median_delays(error, labels, runs=41)
    assert ringing <= to_ring and clearing <= to_clear


def test_extreme_batches_are_no_trouble():
    assert cusum_alarm_start([]) is None and cusum_alarm_start([ErrorSample(1.0, 50, 1.02)]) is None
    assert cusum_alarm_start([ErrorSample(1.0, 1e9, 0.05)]) == 0
    assert cusum_alarm_start([ErrorSample(1.0, 1e9, 0.05), ErrorSample(0.0, 1e9, 0.05)]) is None
