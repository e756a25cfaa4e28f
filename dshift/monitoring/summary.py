"""What some rows' columns look like, by statistics that one odd value cannot move."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.maps.encoders import BLANK
from dshift.stored import stored

CLIPPED = 0.025  # of a number's cells at each end, before its mean and spread are taken


def filled_cells(column: Array, is_category: bool) -> Array:
    """In order. The column is compact: NaN or code 0 where blank."""
    return np.sort(column[column != BLANK] if is_category else column[~np.isnan(column)])


def quantiles_of(ordered: Array, levels: Array) -> Array:
    return ordered[np.rint(levels * (len(ordered) - 1)).astype(int)]


def spread_of(ordered: Array) -> tuple[float, float]:
    """The mean and the deviation, with the ends drawn in; but not of a column that varies only at its ends."""
    low, high = quantiles_of(ordered, np.array([CLIPPED, 1 - CLIPPED]))
    clipped = np.clip(ordered, low, high) if low < high else ordered
    return float(clipped.mean()), float(clipped.std())


@stored("column-summary")
@dataclass(frozen=True)
class Summary:
    """Each array has an entry for each column, and NaN where that is not known."""

    rows: int
    blank: Array  # the share of cells
    varied: Array  # the share of filled cells that differ from the commonest value
    typical: Array  # that value
    mean: Array
    spread: Array
    shares: dict[int, Array]  # of each code among the filled cells, for the columns that are categories

    @classmethod
    def of(cls, cells: Array, code_counts: Array) -> "Summary":
        blank, varied, typical, mean, spread = np.full((5, cells.shape[1]), np.nan)
        shares = {}
        for i, column in enumerate(cells.T):
            filled = filled_cells(column, bool(code_counts[i]))
            blank[i] = 1 - len(filled) / len(column)
            if not len(filled):
                continue
            values, counts = np.unique(filled, return_counts=True)
            varied[i], typical[i] = 1 - counts.max() / len(filled), values[counts.argmax()]
            if code_counts[i]:
                shares[i] = np.bincount(filled.astype(int), minlength=code_counts[i]) / len(filled)
            else:
                mean[i], spread[i] = spread_of(filled)
        return cls(len(cells), blank, varied, typical, mean, spread, shares)
