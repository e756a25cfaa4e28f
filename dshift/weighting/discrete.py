"""The paper's estimator: count both domains in every cell."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.stored import stored
from dshift.weighting.sampling import Estimate


@stored("cell-counts")
@dataclass(frozen=True)
class CellCounts:
    cells: Array  # sorted hashes of the columns' values
    counts: Array  # (cells, 3): the source's two halves, and the target

    TARGET = 2

    @classmethod
    def of(cls, cells: Array, groups: Array | int) -> "CellCounts":
        distinct, places = np.unique(cells, return_inverse=True)
        return cls(distinct, np.bincount(3 * places + groups, minlength=3 * len(distinct)).reshape(-1, 3))

    def __add__(self, other: "CellCounts") -> "CellCounts":
        cells = np.union1d(self.cells, other.cells)
        counts = np.zeros((len(cells), 3), np.int64)
        for part in (self, other):
            counts[np.searchsorted(cells, part.cells)] += part.counts
        return CellCounts(cells, counts)

    def _ratios(self) -> Array:
        """(cells, 2): the weight of a row in each half, from the other half's count, or from itself if that is zero."""
        others, target = self.counts[:, 1::-1], self.counts[:, self.TARGET :]
        return (target / target.sum()) / (np.maximum(others, 1) / np.maximum(others.sum(axis=0), 1))

    def weigh(self, cells: Array, halves: Array) -> tuple[Array, Array]:
        """Each source row's weight, and its place in the histograms."""
        places = np.searchsorted(self.cells, cells)
        return self._ratios()[places, halves], places

    def estimate(self) -> Estimate:
        source, target = self.counts[:, :2].sum(axis=1), self.counts[:, self.TARGET]
        ratios = (target / target.sum())[source > 0] / (source / source.sum())[source > 0]
        ceiling = self._ratios()[self.counts[:, :2] > 0].max()
        return Estimate(
            "counts",
            float(ratios.max()),
            float(ceiling),
            float(target[source == 0].sum() / target.sum()),
            source,
            target,
        )
