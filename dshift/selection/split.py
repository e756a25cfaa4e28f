"""Which source rows a map is fitted on, and which it is scored on.

The rows are dealt into folds. For each fold, a map is fitted on rows outside it and scores the rows inside it. Those
out-of-fold scores are what is indexed for the vote, and what the probabilities are calibrated on.
"""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, scramble
from dshift.kernels import at, kernel
from dshift.stored import stored

FOLDS = 3
NEVER = -1  # the fold of the rows that are fitted on and never scored
LABEL_FOLDS = 5  # of the target's labelled rows
LEAST_OF_A_CLASS = 30  # rows that every sample keeps of each class that has them
LEAST_HELD_OUT = 30
MOST_WATCHED = 60_000  # rows times classes


@stored("split")
@dataclass(frozen=True)
class Split:
    kind: str  # "rows", "domains" or "periods"
    folds: Array
    originals: Array  # each row's first occurrence
    count: int

    def scored(self, fold: int) -> Array:
        return np.flatnonzero(self.folds == fold)

    def fitted(self, fold: int) -> Array:
        """Never a repeat of a scored row; and among periods, never a later one."""
        is_scored = np.zeros(len(self.folds), bool)
        is_scored[self.originals[self.folds == fold]] = True
        return np.flatnonzero(self.may_inform(self.folds, fold) & ~is_scored[self.originals])

    def may_inform(self, folds: Array, fold: int) -> Array:
        """Whether rows of these folds may be learned from by a model that is scored on `fold`."""
        return folds < fold if self.kind == "periods" else folds != fold

    def pairs(self) -> list[tuple[Array, Array]]:
        return [(self.fitted(fold), self.scored(fold)) for fold in range(self.count)]

    @classmethod
    def by_row(cls, labels: Array, originals: Array) -> "Split":
        """For one domain: each class is dealt evenly, and repeats go with their first occurrence."""
        firsts, group = np.unique(originals, return_inverse=True)
        folds = np.empty(len(firsts), np.int64)
        folds[np.argsort(labels[firsts], kind="stable")] = np.arange(len(firsts)) % FOLDS
        return cls("rows", folds[group], originals, min(FOLDS, len(firsts)))

    @classmethod
    def by_domain(cls, domains: Array, originals: Array) -> "Split":
        """Whole domains are dealt, largest first. One that is nearly all of the source is never held out."""
        sizes = np.bincount(domains)
        order = np.argsort(-sizes, kind="stable")
        order = order[(sizes[order] > 0) & (sizes[order] <= 0.95 * len(domains))]
        folds = np.full(len(sizes), NEVER)
        folds[order] = np.arange(len(order)) % FOLDS
        return cls("domains", folds[domains], originals, min(FOLDS, len(order)))

    @classmethod
    def by_period(cls, periods: Array, originals: Array) -> "Split":
        """The periods, numbered from zero, form up to four runs. Each run but the first is a fold."""
        runs = min(FOLDS + 1, periods.max() + 1)
        return cls("periods", np.maximum(periods, 0) * runs // (periods.max() + 1) - 1, originals, int(runs) - 1)

    def can_validate(self, labels: Array) -> bool:
        """False where the domains are so few, or so nearly one class each, that a held-out one shows nothing."""
        pairs = self.pairs()
        known = [np.isin(labels[scored], labels[fitted]) for fitted, scored in pairs]
        if not pairs or not all(is_known.any() for is_known in known):
            return False
        return bool(sum(map(np.sum, known)) >= LEAST_HELD_OUT and np.concatenate(known).mean() > 0.5)


def label_folds(labels: Array) -> Array:
    """Each labelled target row's fold, with every class spread evenly over the folds."""
    folds = np.empty(len(labels), np.int64)
    folds[np.argsort(labels, kind="stable")] = np.arange(len(labels)) % LABEL_FOLDS
    return folds


def watched_rows(originals: Array, labels: Array, seed: int) -> Array:
    """Those that a learner does not learn from, but stops by. Repeats of a row are watched together, and a small
    table or class has none to spare."""
    if len(labels) < 400:
        return np.zeros(len(labels), bool)
    share = min(1 / 8, MOST_WATCHED / len(labels) / min(labels.max() + 1, 8))
    return (scramble(originals, seed, 7) < share * 2.0**64) & (np.bincount(labels)[labels] >= 10)


def content_hashes(rows: Array) -> Array:
    if rows.dtype == object:
        from pandas.util import hash_array

        return hash_array(rows[:, 0])
    odd = scramble(np.arange(rows.shape[1]), 0, 0) | np.uint64(1)
    return scramble(_weighted_bits(np.asfortranarray(rows, np.float64).T, odd), 0, 1)


@kernel
def _weighted_bits(columns: Array, odd: Array) -> Array:
    """Every blank has the same bits, and so has every zero."""
    sums, largest = np.zeros(columns.shape[1], np.uint64), np.finfo(np.float64).max
    for column in range(len(columns)):
        for row in range(at(len(sums))):
            cell = columns[at(column), row]
            bits = np.float64(-1e300 if np.isnan(cell) else min(max(cell + 0.0, -largest), largest)).view(np.uint64)
            sums[row] += (bits ^ (bits >> at(32))) * odd[column]
    return sums


def originals_of(rows: Array) -> Array:
    """Each row's first occurrence, where equal rows are copies.

    In a table of a few coarse columns, rows are equal by chance, as a target's will be. Each is then its own original.
    """
    firsts, group = np.unique(content_hashes(rows), return_index=True, return_inverse=True)[1:]
    if len(firsts) == len(rows) or len(firsts) < max(len(rows) / 100, 10) or not _tells_rows_apart(rows):
        return np.arange(len(rows))
    return firsts[group]


def _tells_rows_apart(rows: Array) -> bool:
    """Whether the columns' entropies add up to well over what it takes to number the rows."""
    if rows.dtype == object:
        return True
    needed = np.log(len(rows)) + 3
    for column in rows[:5000].T:
        shares = np.unique(column, return_counts=True)[1] / len(column)
        if (needed := needed + shares @ np.log(shares)) < 0:
            return True
    return False


def first_rows(rows: Array, size: int, labels: Array, weights: Array) -> tuple[Array, Array]:
    """The first `size` of these rows, and more of any class that is rare among them; with weights that undo that."""
    codes, weights = labels[rows], weights[rows]
    if len(rows) <= size:
        return rows, weights
    counts = np.bincount(codes)
    order = np.argsort(codes, kind="stable")
    place_in_class = np.empty(len(rows), np.int64)
    place_in_class[order] = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    least = max(1, min(LEAST_OF_A_CLASS, size // len(counts)))
    kept = (np.arange(len(rows)) < size) | (place_in_class < least)
    rare = np.bincount(codes[:size], minlength=len(counts)) < least
    expected = counts * size / len(rows)
    factors = np.where(rare, expected / np.maximum(np.bincount(codes[kept], minlength=len(counts)), 1), 1)
    return rows[kept], weights[kept] * factors[codes[kept]]
