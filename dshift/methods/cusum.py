"""Page's CUSUM test, which watches a sequence of batches for an error rate that has risen above a limit.

Each batch adds its log likelihood ratio to a sum that never falls below zero, and an alarm rings when the sum reaches a
threshold. If every batch's true error is at most its limit, each ratio has a mean of at most one. So the mean number of
batches until a false alarm is at least `MIN_RUN_LENGTH`, however often the test is consulted.

It assumes that labelled rows are independent. For weighted rows give the effective sample size, with which the bound is
approximate. It departs from the textbook's in two ways. The alternative is a mixture of a small rise, which depends on
the batch's size, and a gross one. And the sum is capped at the threshold, so that the time which an alarm takes to
clear does not depend on how bad or how long the rise was.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

MIN_RUN_LENGTH = 1000
CLEARING_RATIO = 20  # an alarm clears once later batches are so many times likelier at the limit than above it
SMALL_RISE = 2.0  # in standard errors of a batch's error, so that a large batch can show a slight rise
MAX_SMALL_RISE = 0.1  # so that the evidence of tiny batches adds up too
GROSS_RISE_WEIGHT = 0.1


class ErrorSample(NamedTuple):
    """What the labels of one batch show.

    Attributes:
        error: The measured error rate.
        rows: The number of labelled rows, or their effective sample size.
        limit: The highest true error rate under the null hypothesis. It must be above zero.
    """

    error: float
    rows: float
    limit: float


def cusum_alarm_start(samples: Sequence[ErrorSample]) -> int | None:
    """Return the index of the batch with which the error rose, if the alarm is ringing after the last batch.

    Args:
        samples: The batches, oldest first.

    Returns:
        The first index since the sum was last zero or an alarm last cleared, or None if there is no alarm.

    Example:
        Five mistakes in twenty rows prove nothing once, but do if they go on. Good batches then clear the alarm.

        >>> good, bad = ErrorSample(0.05, 20, limit=0.1), ErrorSample(0.25, 20, limit=0.1)
        >>> print(cusum_alarm_start([good, bad]))
        None
        >>> cusum_alarm_start([good] + [bad] * 5)
        1
        >>> print(cusum_alarm_start([good] + [bad] * 50 + [good] * 2))
        None
    """
    threshold = math.log(MIN_RUN_LENGTH)
    clearing_level = threshold - math.log(CLEARING_RATIO)
    total = 0.0
    start = 0
    is_ringing = False
    for index, sample in enumerate(samples):
        total = min(threshold, max(0.0, total + _log_mixture_ratio(sample)))
        clears = is_ringing and total <= clearing_level
        if clears or total == 0:
            start = index + 1
        is_ringing = total == threshold or (is_ringing and not clears)
    return start if is_ringing else None


def _log_mixture_ratio(sample: ErrorSample) -> float:
    """Return the log likelihood ratio of a batch, for a small or a gross rise against an error at the limit."""
    limit = sample.limit
    if limit >= 1 or sample.rows <= 0:  # such a batch can show nothing
        return 0.0
    gross_rise = (1 - limit) / 2
    standard_error = math.sqrt(limit * (1 - limit) / sample.rows)
    small_rise = min(SMALL_RISE * standard_error, MAX_SMALL_RISE, gross_rise)
    small = math.log(1 - GROSS_RISE_WEIGHT) + _log_ratio(sample, limit + small_rise)
    gross = math.log(GROSS_RISE_WEIGHT) + _log_ratio(sample, limit + gross_rise)
    return max(small, gross) + math.log1p(math.exp(-abs(small - gross)))


def _log_ratio(sample: ErrorSample, alternative: float) -> float:
    """Return the binomial log likelihood ratio of a batch, for this error rate against the limit."""
    of_mistake = math.log(alternative / sample.limit)
    of_success = math.log((1 - alternative) / (1 - sample.limit))
    return sample.rows * (sample.error * of_mistake + (1 - sample.error) * of_success)
