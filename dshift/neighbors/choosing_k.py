"""How many neighbours vote. Every k that the user does not set is decided here."""

import math

import numpy as np

from dshift.arrays import Array

MOST = 255


def papers_k(rows: int) -> int:
    """(ln n)², which the named rules use."""
    return max(1, min(rows, math.ceil(math.log(max(rows, 1)) ** 2)))


def k_ladder(rows: int) -> list[int]:
    """The values that are tried for a listed candidate."""
    top = min(1.5 * papers_k(rows), rows / 4)
    return [k for k in (3, 7, 15, 31, 63, 127, MOST) if k <= top] or [1]


def best_rung(ladder: Array, labels: Array, weights: Array) -> int:
    """The place in the ladder of the largest k whose Brier score is within a standard error of the best.

    A larger vote is steadier under shift, and near-duplicate rows flatter a small one. `ladder` holds each
    k's shares of the vote. Half of the weight evens the classes, so that rare ones count.
    """
    balance = 1 / (np.bincount(labels)[labels] + 10)
    weights = weights / weights.mean() * (1 + balance / balance.mean())
    truth = labels[:, None] == np.arange(ladder.shape[2])
    briers = np.array([weights * ((shares - truth) ** 2).sum(axis=1) for shares in ladder])
    excess = briers - briers[briers.mean(axis=1).argmin()]
    close = excess.mean(axis=1) <= excess.std(axis=1) / math.sqrt(len(labels)) + 1e-3
    return int(np.flatnonzero(close)[-1])


def k_for_all_rows(k: int, tried_on: int, rows: int) -> int:
    """A k that was best among fewer rows, grown as the paper's would, and odd."""
    return round(k * papers_k(rows) / papers_k(tried_on)) | 1


def k_among_rows(places: Array, classes: int) -> int:
    """For a vote whose shares are pooled with other maps' scores."""
    k = math.sqrt(len(places)) / (2 if classes == 2 else 4)
    if places.shape[1] == 1:  # a column that is looked up: its own repeats must outvote the next value's
        k = min(k, len(places) / len(np.unique(places)) / 2 if _mostly_repeats(places) else k)
    return int(np.clip(k, 3, 31))


def _mostly_repeats(places: Array) -> bool:
    return len(np.unique(places)) < len(places) / 2
