"""This module finds the newest of a ledger's rows, which are held out to compare the models on."""

import numpy as np
import pandas as pd

from dshift.arrays import Array
from dshift.lifecycle.updates.marks import Marks
from dshift.monitor.reference import follows_the_calendar

HELD_OUT_SHARE = 0.25
MOST_HELD_OUT = 10_000


def recency_of(marks: Marks, entries: Array, dates: Array) -> Array:
    """Return a rank for each row, which is larger the newer the row is.

    Rows are ordered by their time if all have one, and then by their batch's date, their entry and their
    position. Duplicate rows share a rank, unless rows are often equal by chance.

    Args:
        marks: The hashes, positions and times of the rows.
        entries: The index of each row's entry.
        dates: Each entry's date, as a number.
    """
    places = marks.positions.copy()
    for rows in pd.Series(entries).groupby(entries).indices.values():
        is_sorted_by_label = len(rows) > 1 and follows_the_calendar(pd.factorize(marks.labels[rows])[0], ())
        if is_sorted_by_label:
            places[rows] = marks.contents[rows]
    keys = [places, entries, dates[entries]]
    keys.insert(1 if np.isnan(marks.times).any() else 3, np.nan_to_num(marks.times))
    ranks = np.argsort(np.lexsort(keys))
    if 2 * len(pd.unique(marks.contents)) <= len(marks):  # rows are alike by chance
        return ranks
    return pd.Series(ranks).groupby(marks.contents).transform("min").to_numpy()  # copies stay together


def newest_rows(recency: Array, among: Array) -> Array:
    """Return a mask of the newest quarter of the rows in `among`, limited to about `MOST_HELD_OUT` rows."""
    count = min(MOST_HELD_OUT, round(HELD_OUT_SHARE * among.sum()))
    return among & (recency >= np.sort(recency[among])[-count]) if count else among & False
