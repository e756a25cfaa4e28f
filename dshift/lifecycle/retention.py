"""Which batches may still get labels, so that the history keeps its copies of them."""

import datetime
import itertools
import statistics
from collections.abc import Sequence

from dshift.lifecycle.batches import Batch

DEFAULT_DAYS = 60


def expired_batches(batches: Sequence[Batch], tonight: datetime.date, days: int) -> list[Batch]:
    """Return those of a job's batches that are over `days` old, both by their dates and by the nights since they ran.

    A date alone would let one run under a wrong year expire them all. So each night that has run since counts for the
    job's usual period, whatever its date.
    """
    dates = sorted({tonight, *(datetime.date.fromisoformat(batch.date) for batch in batches)})
    gaps = [(later - earlier).days for earlier, later in itertools.pairwise(dates)]
    period = statistics.median_low([1, *gaps])  # a job is taken to be daily until most of its gaps say otherwise
    first_date = str(tonight - datetime.timedelta(days))

    expired = []
    later_nights = {str(tonight)}
    for batch in sorted(batches, key=lambda each: each.first_seen, reverse=True):
        if batch.date < first_date and period * len(later_nights - {batch.date}) > days:
            expired.append(batch)
        later_nights.add(batch.date)
    return expired
