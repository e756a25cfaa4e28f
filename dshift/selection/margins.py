"""The first paper's margins, in one candidate's embedding and against its index of the source.

They are its Algorithms 4 and 6, with quantiles for their extremes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.stored import stored

MARGIN_ROWS = 1500  # of the source, that are measured against the index
CONTRACTION = 3  # the paper's Λ
USUAL = 0.95  # the share of the source's own rows that count as near it
COVERED, FULLY_COVERED = 0.5, 0.9  # the shares of a target that must be near, for it to count as either
SLACK = 1.5  # times the distance within which nearly all of them lie, for a row to be supported
LEAST_RADIUS = 0.5  # in units of the source's spread


class Distances(NamedTuple):
    """From rows that are not in an index to the nearest that is."""

    source: Array
    target: Array
    aligned: Array  # the target again, once its columns are given the source's means and deviations


@stored("margins")
@dataclass(frozen=True)
class Margins:
    """The two margins are in units of the source's spread, so that maps compare. The radii are in the map's own."""

    source: float  # the 5% quantile of distances between rows that are classed differently
    target: float | None  # the distance within which 90% of the target finds the source
    coverage: float | None  # the share of the target that is `near` the source
    aligned_coverage: float | None
    near: float
    radius: float  # within which a row is supported


def margins_of(source: Array, guesses: Array, distances: Distances) -> Margins:
    """`source` is some of the source's rows in the embedding, and `guesses` their predicted classes.

    A row is near if the paper's Definition 3 says so, by lying within the source's margin over Λ. Rows are seldom so
    dense as that, so it is also near if it is as near as the source's own rows are.
    """
    spread, half = spread_of(source), len(source) // 2
    differ = guesses[:half] != guesses[half : 2 * half]
    apart = np.linalg.norm(source[:half] - source[half : 2 * half], axis=1)[differ]
    margin = float(np.quantile(apart, 0.05)) if len(apart) else 0.0
    # The floor keeps a column with a handful of values, whose distances are all zero, from refusing every new one.
    near = max(margin / CONTRACTION, float(np.quantile(distances.source, USUAL)), 0.01 * spread)
    radius = max(SLACK * float(np.quantile(distances.source, 0.99)), LEAST_RADIUS * spread, near)
    if not len(distances.target):
        return Margins(margin / spread, None, None, None, near, radius)
    coverage, aligned = (coverage_of(gaps <= near) for gaps in (distances.target, distances.aligned))
    return Margins(margin / spread, float(np.quantile(distances.target, 0.9)) / spread, coverage, aligned, near, radius)


def coverage_of(is_near: Array) -> float:
    """One for rows that are near the source as often as its own are."""
    return min(1.0, float(np.mean(is_near)) / USUAL)


def spread_of(points: Array) -> float:
    """A typical distance from the centre, which outliers do not move."""
    distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    return float(np.quantile(distances, 0.75) or distances.mean() or 1.0)
