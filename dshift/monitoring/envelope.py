"""The furthest that one column went in any of the batches that a model knows, such as its source's domains."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.monitoring.summary import filled_cells, quantiles_of, spread_of
from dshift.stored import stored

LEVELS = np.array([0.002, 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99, 0.998])
COMMON = 0.01  # of a batch's cells: a value that is rarer than this is not kept


@stored("envelope")
@dataclass(frozen=True)
class Envelope:
    blank: float  # the largest share of blank cells
    lone: float  # the largest share of filled cells that had categories, or one number, which no other batch had
    values: Array  # that were common in some batch
    shares: Array  # the largest of each, among the filled cells
    low: Array  # these two are the least and the greatest quantile at each of LEVELS. A category has none
    high: Array
    least_spread: float

    @classmethod
    def of(cls, batches: Sequence[Array], is_category: bool) -> "Envelope":
        """From the column's cells in each batch."""
        filled = [filled_cells(column, is_category) for column in batches]
        blank = max(1 - len(cells) / len(column) for cells, column in zip(filled, batches, strict=True))
        filled, nothing = [cells for cells in filled if len(cells)], np.zeros(0)
        if not filled:
            return cls(blank, 1.0, nothing, nothing, nothing, nothing, 0.0)
        heaps = _heaps(filled, is_category)
        if is_category:
            return cls(blank, *heaps, nothing, nothing, 0.0)
        quantiles = np.array([quantiles_of(cells, LEVELS) for cells in filled])
        least_spread = min(spread_of(cells)[1] for cells in filled)
        return cls(blank, *heaps, quantiles.min(axis=0), quantiles.max(axis=0), least_spread)

    def most_share_of(self, value: float) -> float:
        return max(COMMON, self.lone, *self.shares[self.values == value].tolist())


def _heaps(batches: Sequence[Array], is_category: bool) -> tuple[float, Array, Array]:
    counted = [np.unique(cells, return_counts=True) for cells in batches]
    values, places, holders = np.unique(
        np.concatenate([distinct for distinct, _ in counted]), return_inverse=True, return_counts=True
    )
    shares = np.concatenate([counts / counts.sum() for _, counts in counted])
    most = np.zeros(len(values))
    np.maximum.at(most, places, shares)
    by_batch = np.split(shares * (holders[places] == 1), np.cumsum([len(counts) for _, counts in counted])[:-1])
    lone = max(float(part.sum() if is_category else part.max()) for part in by_batch) if len(batches) > 1 else 0.0
    return lone, values[most > COMMON], most[most > COMMON]
