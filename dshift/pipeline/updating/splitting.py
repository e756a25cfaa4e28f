"""Which of the late labels are repeats, and which are the newest: pure functions of a few numbers for each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.stored import stored

HELD_OUT_SHARE, MOST_HELD_OUT = 0.25, 10_000


@stored("label-marks")
@dataclass(frozen=True)
class Marks:
    """Of each row of one set."""

    contents: Array  # a hash of its features
    labels: Array  # a hash of its label, or zero if it has none
    times: Array
    counts: list[tuple[Any, int]]  # of each label in the set


def usable_rows(sets: Sequence[Marks]) -> list[Array]:
    """Whether each row has a label, and is no repeat from an earlier set, as the rows of a growing file are.

    Rows that are alike by chance are no repeats, and nor are rows that were labelled afresh.
    """
    usable, contents, pairs = [], np.zeros(0, np.uint64), np.zeros(0, np.uint64)
    for marks in sets:
        labelled = marks.labels != 0
        seen, same = (
            np.isin(marks.contents, contents) & labelled,
            np.isin(marks.contents ^ marks.labels, pairs) & labelled,
        )
        are_repeats = 2 * len(np.unique(marks.contents)) > len(labelled) and same.sum() >= 0.98 * seen.sum()
        usable.append(labelled & ~same if are_repeats else labelled)
        contents = np.concatenate([contents, marks.contents[labelled]])
        pairs = np.concatenate([pairs, (marks.contents ^ marks.labels)[labelled]])
    return usable


def newest_rows(sets: Sequence[Marks], among: Sequence[Array]) -> list[Array]:
    """Whether each row is in the newest quarter of those. Rows of one set and time go by their content, so that
    copies of a row stay together."""
    left = min(MOST_HELD_OUT, round(HELD_OUT_SHARE * sum(flags.sum() for flags in among)))
    newest = [np.zeros(len(flags), bool) for flags in among]
    for marks, flags, chosen in reversed(list(zip(sets, among, newest, strict=True))):
        rows = np.flatnonzero(flags)
        order = rows[np.lexsort((marks.contents[rows], marks.times[rows]))][::-1]
        chosen[order[:left]] = True
        left = max(0, left - len(rows))
    return newest
