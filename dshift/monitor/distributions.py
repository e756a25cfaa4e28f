"""The empirical distribution of each column of a batch, compressed so that many batches can be kept."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dshift.arrays import Array, cached_property
from dshift.methods.discretisation import is_missing
from dshift.stored import stored

# A number is kept at these quantiles, so every value that fills a hundredth of its rows is among them.
LEVELS = np.concatenate([[0.002, 0.005], np.arange(1, 100) / 100, [0.995, 0.998]])
RARE_SHARE = 0.005  # what a number that was not kept is taken to fill


def filled_cells(column: Array, is_category: bool) -> Array:
    """Return a column's non-missing values, sorted."""
    return np.sort(column[~is_missing(column, is_category)])


def quantiles_of(ordered: Array, levels: Array) -> Array:
    """Return the quantiles of sorted values at these levels, without interpolation."""
    return ordered[np.rint(levels * (len(ordered) - 1)).astype(int)]


@dataclass(frozen=True)
class Distribution:
    """The distribution of one column in one batch. All shares but `missing` are of its non-missing cells.

    Attributes:
        is_category: Whether its values are a category's codes.
        rows: The number of rows that it was measured on.
        missing: The share of those that have a missing value.
        values: Each code that occurs, or a number's distinct quantiles, in order.
        below: The share of the cells that are less than each value.
        at_most: The share that are no greater.
        rare_share: The share to assume for a number that is not among `values`, or for all unseen categories together.
        tolerance: How far the distribution function may be off, if it was rebuilt from an earlier release's summary.
    """

    is_category: bool
    rows: int
    missing: float
    values: Array
    below: Array
    at_most: Array
    rare_share: float = RARE_SHARE
    tolerance: float = 0.0

    @classmethod
    def of(cls, cells: Array, is_category: bool) -> "Distribution":
        """Measure a column that has at least one row."""
        filled = filled_cells(cells, is_category)
        values = np.unique(filled if is_category or not len(filled) else quantiles_of(filled, LEVELS))
        below = np.searchsorted(filled, values) / max(len(filled), 1)
        at_most = np.searchsorted(filled, values, "right") / max(len(filled), 1)
        singletons = np.sum(np.rint((at_most - below) * len(filled)) == 1)
        rare_share = (
            float(singletons / max(len(filled), 1)) if is_category else RARE_SHARE
        )  # Good and Turing's estimate
        return cls(is_category, len(cells), 1 - len(filled) / len(cells), values, below, at_most, rare_share)

    @property
    def filled_rows(self) -> int:
        """The number of rows that have a value."""
        return round(self.rows * (1 - self.missing)) if len(self.values) else 0

    @cached_property
    def shares(self) -> Array:
        """The share of the cells that equal each of `values`."""
        return self.at_most - self.below

    def share_of(self, values: Array | float) -> Array:
        """Return the share of the cells that equal each of these values. It is zero for one that was not kept."""
        indices = np.minimum(np.searchsorted(self.values, values), len(self.values) - 1)
        return np.where(self.values[indices] == values, self.shares[indices], 0.0)

    def cdf(self, values: Array | float) -> Array:
        """Return the distribution function at these values, interpolated between those that were kept."""
        heights = np.column_stack([self.below, self.at_most]).ravel()
        return np.interp(values, np.repeat(self.values, 2), heights, left=0.0, right=1.0)

    def quantile(self, levels: Array | float) -> Array:
        """Return the least value that was kept at or above each of these levels."""
        return self.values[np.minimum(np.searchsorted(self.at_most, levels), len(self.values) - 1)]

    def range_between(self, level: float) -> float:
        """Return the distance between the quantiles at `level` and at one minus that."""
        return float(self.quantile(1 - level) - self.quantile(level))

    def scaled(self, factor: float) -> "Distribution":
        """Return the distribution of the values times a factor, which is not zero."""
        if factor > 0:
            return replace(self, values=factor * self.values)
        return replace(
            self, values=factor * self.values[::-1], below=1 - self.at_most[::-1], at_most=1 - self.below[::-1]
        )


@stored("batch-profile")
@dataclass(frozen=True)
class BatchProfile:
    """The distributions of some columns of one batch, packed into a few arrays, since each array is slow to store.

    Attributes:
        rows: The number of rows that they were measured on.
        columns: The index of each column among the checked ones.
        scalars: For each, the fields `is_category`, `missing`, `rare_share` and `tolerance` of its distribution; its
            count of values; and its retention of the source's dependence, or NaN.
        steps: The fields `values`, `below` and `at_most` of all the distributions, end to end, of shape (3, values).
    """

    rows: int
    columns: Array
    scalars: Array
    steps: Array

    @classmethod
    def pack(
        cls, rows: int, distributions: Mapping[int, Distribution], retention: Mapping[int, float]
    ) -> "BatchProfile":
        """Pack the distributions and any retentions of some columns, which are given by their indices."""
        scalars = []
        steps = [np.zeros((3, 0))]
        for column, each in distributions.items():
            fields = (each.is_category, each.missing, each.rare_share, each.tolerance)
            scalars.append((*fields, len(each.values), retention.get(column, np.nan)))
            steps.append(np.array([each.values, each.below, each.at_most]))
        return cls(rows, np.array(list(distributions), int), np.array(scalars, float), np.hstack(steps))

    @cached_property
    def distributions(self) -> dict[int, Distribution]:
        """Each column's distribution, by its index."""
        unpacked = {}
        start = 0
        for column, scalars in zip(self.columns.tolist(), self.scalars.tolist(), strict=True):
            is_category, missing, rare_share, tolerance, count, _ = scalars
            values, below, at_most = self.steps[:, start : start + int(count)]
            unpacked[column] = Distribution(
                bool(is_category), self.rows, missing, values, below, at_most, rare_share, tolerance
            )
            start += int(count)
        return unpacked

    @cached_property
    def retention(self) -> dict[int, float]:
        """The share of the source's dependence that each column has kept, by its index, where that was measured."""
        pairs = zip(self.columns.tolist(), self.scalars.tolist(), strict=True)
        return {column: scalars[-1] for column, scalars in pairs if not np.isnan(scalars[-1])}
