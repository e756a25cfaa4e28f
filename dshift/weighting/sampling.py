"""Rejection sampling, and what it did to a sample, as chunk → combine → finish."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dshift.arrays import Array, uniform
from dshift.stored import stored

DISJOINT, UNSUPPORTED = 0.99, 0.02  # of the target's mass outside the source: refused, and warned of
_FOLDS, _ACCEPTANCE = 1, 2


def halves(positions: Array, seed: int) -> Array:
    """Each row's half. Its weight is estimated on the other one."""
    return (uniform(positions, seed, _FOLDS) < 0.5).astype(np.int64)


def accept(weights: Array, ceiling: float, positions: Array, seed: int) -> Array:
    return uniform(positions, seed, _ACCEPTANCE) * ceiling < weights


def total_variation(first: Array, second: Array) -> float:
    """Between two histograms on the same cells."""
    return float(np.abs(first / first.sum() - second / second.sum()).sum() / 2) if first.any() and second.any() else 1.0


@stored("tally")
@dataclass(frozen=True)
class Tally:
    weight: float
    squared_weight: float
    clipped_rows: int
    clipped_weight: float
    largest: float  # before clipping
    accepted_cells: Array
    classes: Array  # (2, classes): all rows, and accepted ones

    @classmethod
    def of(
        cls, raw: Array, weights: Array, accepted: Array, cells: Array, cell_count: int, labels: Array, classes: int
    ) -> "Tally":
        by_class = [np.bincount(labels[kept & (labels >= 0)], minlength=classes) for kept in (True, accepted)]
        return cls(
            float(weights.sum()),
            float((weights**2).sum()),
            int(np.sum(raw > weights)),
            float((raw - weights).sum()),
            float(raw.max()),
            np.bincount(cells[accepted], minlength=cell_count),
            np.array(by_class),
        )

    def __add__(self, other: "Tally") -> "Tally":
        sums: dict[str, Any] = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums["largest"] = max(self.largest, other.largest)
        return Tally(**sums)

    @property
    def effective_rows(self) -> float:
        """Kish's: how many unweighted rows would give a mean as precise."""
        return self.weight**2 / self.squared_weight if self.squared_weight else 0.0


@stored("ratio-estimate")
@dataclass(frozen=True)
class Estimate:
    """What either estimator of the ratio knows before any row is sampled."""

    method: str
    weight_ratio: float
    ceiling: float  # the weight that is accepted for certain; none is larger
    unsupported_mass: float
    source_cells: Array  # histograms, for total variation
    target_cells: Array
