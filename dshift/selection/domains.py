"""The source's domains as codes, and the columns that give a row's domain away."""

import datetime

import numpy as np

from dshift.arrays import Array, groups_of

MOST_PERIODS = 12
LEAST_PERIOD_ROWS = 50
BLANK_PERIOD = -1


def period_starts(times: Array) -> Array:
    """Of periods of about equal sizes; or each distinct time, if they are few."""
    known = np.sort(times[~np.isnan(times)])
    starts, count = np.unique(known), int(np.clip(len(known) // LEAST_PERIOD_ROWS, 2, MOST_PERIODS))
    return starts if len(starts) <= count else np.unique(known[np.arange(count) * len(known) // count])


def period_of(times: Array, starts: Array) -> Array:
    return np.where(np.isnan(times), BLANK_PERIOD, np.maximum(np.searchsorted(starts, times, "right") - 1, 0))


def period_names(starts: Array, are_dates: bool) -> list[str]:
    """In order, with that of the blank period last."""

    def name(time: float) -> str:
        if not are_dates:
            return f"{time:.10g}"
        return f"{datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=time):%Y-%m-%d %H:%M}".removesuffix(
            " 00:00"
        )

    return [*(f"from {name(start)}" for start in starts), "no time"]


def names_the_domain(column: Array, is_category: bool, domains: Array) -> bool:
    """True of a category whose every value lies in one domain, and of a number that is one code for each domain."""
    count = len(np.unique(domains))
    if count < 2 or len(column) < 5 * count:
        return False
    values, codes = np.unique(column, return_inverse=True)
    if len(values) < 2 or (not is_category and len(values) != count):
        return False
    return len(np.unique(codes * (domains.max() + 1) + domains)) == len(values)


def follows_the_time(column: Array, times: Array) -> bool:
    """True of a counter or another clock: no later row will lie within its range."""
    known = ~np.isnan(column) & ~np.isnan(times)
    ordered = column[known][np.lexsort((column[known], times[known]))]
    return len(np.unique(times[known])) > 2 and len(np.unique(ordered)) > 2 and bool((np.diff(ordered) >= 0).all())


def lack_classes(labels: Array, domains: Array, least: float = 0.25) -> bool:
    """Whether the classes that a row's domain lacks are, on average, over this share of the source."""
    shares = np.bincount(labels) / len(labels)
    held = sum(len(rows) * shares[np.unique(labels[rows])].sum() for rows in groups_of(domains))
    return bool(1 - held / len(labels) > least)
