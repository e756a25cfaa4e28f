"""Equal-frequency discretisation of one column, whether it holds numbers or the codes of a category."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.learners.examples import MISSING_CODE


def is_missing(cells: Array, is_category: bool) -> Array:
    """Return whether each cell of a column is a missing value."""
    return cells == MISSING_CODE if is_category else np.isnan(cells)


@dataclass(frozen=True)
class Bins:
    """Sorts a column's values into a few bins. One more, numbered `count`, is for the missing values.

    Attributes:
        count: How many bins there are for the values. Some may stay empty.
        edges: For a number, the largest value of each bin but the last.
        bin_of_code: For a category, each code's bin. The commonest codes have their own, and the rest share the last.

    Example:
        >>> bins = Bins.fit(np.arange(8.0), code_count=0, count=2)
        >>> bins(np.array([1.0, 7.0, np.nan])).tolist()
        [0, 1, 2]
    """

    count: int
    edges: Array | None = None
    bin_of_code: Array | None = None

    @classmethod
    def fit(cls, cells: Array, code_count: int, count: int) -> "Bins":
        """Fit `count` bins to a column. `code_count` is how many codes it can hold, or zero if it is numeric."""
        filled = cells[~is_missing(cells, bool(code_count))]
        if code_count:
            frequencies = np.bincount(filled.astype(int), minlength=code_count)
            commonest = np.argsort(-frequencies, kind="stable")[: min(count - 1, np.count_nonzero(frequencies))]
            bin_of_code = np.full(code_count, count - 1)
            bin_of_code[commonest] = np.arange(len(commonest))
            bin_of_code[MISSING_CODE] = count
            return cls(count, bin_of_code=bin_of_code)
        values = np.unique(filled)
        if len(values) <= count:
            return cls(count, edges=values[:-1])
        quantiles = np.quantile(filled, np.arange(1, count) / count, method="lower")
        # An edge at the largest value would part nothing.
        return cls(count, edges=np.unique(np.minimum(quantiles, values[-2])))

    def __call__(self, cells: Array) -> Array:
        """Return each cell's bin."""
        if self.bin_of_code is not None:
            return self.bin_of_code[cells.astype(int)]
        assert self.edges is not None
        return np.where(np.isnan(cells), self.count, np.searchsorted(self.edges, cells))


def one_hot_bins(rows: Array, bins: Sequence[Bins]) -> Array:
    """Return each cell's bin as indicators, of shape (rows, columns, bins + 1). The last is for a missing value."""
    indicators = np.zeros((len(rows), len(bins), bins[0].count + 1), np.float32)
    for index, column_bins in enumerate(bins):
        indicators[np.arange(len(rows)), index, column_bins(rows[:, index])] = 1
    return indicators
