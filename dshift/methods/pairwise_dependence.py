"""A score test of whether each column of a batch still depends on the others as it did in the source.

This localises a shift by conditional distributions, as Kulinski, Bagchi and Inouye (2020) do, but on crosstabs.
Each pair of columns is binned, and each cell of the pair's table is scored by how much more common it is in the source
than under independence, which approximates its pointwise mutual information. A column's **retention** is the mean
score of a batch's rows, over the mean score of source rows that have the same values in that column.

It is 1 for any sample of the source, even one that was selected by that column. It is 0 if the column was joined to the
wrong rows or is stuck, and below 0 if its sign was flipped. Missing values count for nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.methods.discretisation import Bins, one_hot_bins

BINS = 8
MAX_ROWS = 4000
PSEUDO_ROWS = 10  # that shrink the score of a sparse cell
MIN_PAIR_SCORE = 0.01  # a pair that is any nearer to independence would only add noise
MIN_PAIR_SCORE_SUM = 20  # likewise, over the source's rows
MIN_COLUMN_SCORE = 0.02
MIN_STANDARD_ERRORS = 4  # by which a column's expected score must exceed zero, for its retention to be measured


class Retention(NamedTuple):
    """How much of one column's dependence a batch has kept.

    Attributes:
        share: The retention.
        expected: The mean score that a sound batch would have.
        standard_errors: That score, in units of its sampling error.
    """

    share: float
    expected: float
    standard_errors: float


@dataclass(frozen=True)
class DependenceTest:
    """The source's pairwise dependence, against which batches are scored.

    Attributes:
        bins: Those of each column.
        scores: Of shape (columns, bins, columns, bins). They are zero for a pair that is nearly independent.
        expected: The mean score of one column's bin with another column, of shape (columns, bins, columns).
        variances: The variance of that score under independence, of the same shape.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> rows = rng.normal(size=(4000, 1)) + rng.normal(size=(4000, 3)) / 2
        >>> test = DependenceTest.fit(rows[:2000], np.zeros(3, int))
        >>> batch = rows[2000:]
        >>> batch[:, 0] = rng.permutation(batch[:, 0])
        >>> [column.share < 0.2 for column in test.retention(batch)]
        [True, False, False]
    """

    bins: tuple[Bins, ...]
    scores: Array
    expected: Array
    variances: Array

    @classmethod
    def fit(cls, source: Array, code_counts: Array) -> "DependenceTest":
        """Fit the test to source rows in a random order. `code_counts` is zero for each numeric column."""
        bins = tuple(Bins.fit(column, codes, BINS) for column, codes in zip(source.T, code_counts, strict=True))
        first, second = (_joint_shares(half, bins) for half in (source[::2], source[1::2]))
        joint = (first + second) / 2
        smoothing = PSEUDO_ROWS / len(source)
        scores = _scores(joint, smoothing)

        # Scores flatter the rows that they were fitted to, so their mean is cross-fitted.
        on_second = _scores(first, smoothing) * _conditional_shares(second)
        on_first = _scores(second, smoothing) * _conditional_shares(first)
        expected = (on_first + on_second).sum(axis=3) / 2
        variances = (scores**2 * _second_column_shares(joint)).sum(axis=3)

        pair_scores = (joint.sum(axis=3) * expected).sum(axis=1)
        is_dependent = pair_scores > max(MIN_PAIR_SCORE, MIN_PAIR_SCORE_SUM / len(source))
        np.fill_diagonal(is_dependent, False)
        kept = is_dependent[:, None, :]
        return cls(bins, scores * kept[..., None], expected * kept, variances * kept)

    def retention(self, batch: Array, ignored: Collection[int] = ()) -> list[Retention | None]:
        """Measure each column's retention in a batch, against all other columns but the `ignored` ones.

        It is None for a column that depends too little on the others for so few rows to show it.
        """
        batch = batch[:MAX_ROWS]
        joint = _joint_shares(batch, self.bins)
        joint[:, :, list(ignored)] = 0
        shares = joint.sum(axis=3)
        observed = (joint * self.scores).sum(axis=(1, 2, 3))
        expected = (shares * self.expected).sum(axis=(1, 2))
        errors = np.sqrt((shares * self.variances).sum(axis=(1, 2)) / len(batch))
        retention: list[Retention | None] = []
        for score, usual, error in zip(observed.tolist(), expected.tolist(), errors.tolist(), strict=True):
            is_measured = usual > max(MIN_COLUMN_SCORE, MIN_STANDARD_ERRORS * error)
            retention.append(Retention(score / usual, usual, usual / max(error, 1e-12)) if is_measured else None)
        return retention


def _joint_shares(rows: Array, bins: tuple[Bins, ...]) -> Array:
    """Return the contingency table of every pair of columns, as shares of the rows, without the missing values."""
    flat = one_hot_bins(rows, bins)[:, :, :BINS].reshape(len(rows), len(bins) * BINS)
    counts = (flat.T @ flat).astype(np.float64)
    return counts.reshape(len(bins), BINS, len(bins), BINS) / max(len(rows), 1)


def _conditional_shares(joint: Array) -> Array:
    """Return the distribution of each pair's second column, given the bin of its first."""
    return joint / np.maximum(joint.sum(axis=3, keepdims=True), 1e-12)


def _second_column_shares(joint: Array) -> Array:
    """Return the marginal distribution of each pair's second column."""
    return _conditional_shares(joint.sum(axis=1, keepdims=True))


def _scores(joint: Array, smoothing: float) -> Array:
    """Return a bounded form of each cell's pointwise mutual information, centred to be zero under independence."""
    marginal = _second_column_shares(joint)
    independent = joint.sum(axis=3, keepdims=True) * marginal
    scores = 2 * (joint - independent) / (joint + independent + smoothing)
    return scores - (scores * marginal).sum(axis=3, keepdims=True)
