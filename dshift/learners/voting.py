"""Labelled points that vote: as a classifier of its own, and on the class scores of the others."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.learners.examples import Inputs
from dshift.neighbors.audit import Approximation, Audit, prepare
from dshift.neighbors.index import Index, Points, Votes, WholeIndex
from dshift.stored import stored


@stored("voters")
@dataclass(frozen=True)
class Voters:
    points: Points
    classes: int
    k: int
    approximation: Approximation | None = None
    audit: Audit | None = None

    @classmethod
    def of(
        cls, places: Array, labels: Array, weights: Array, classes: int, k: int, engine: str = "exact", seed: int = 0
    ) -> "Voters":
        """These are few enough for exact search to be fastest, so an approximate engine is built only on request."""
        order = np.arange(len(labels), dtype=np.uint32)
        points = Points(places.astype(np.float32), labels.astype(np.int32), order, weights.astype(np.float32))
        k = min(k, len(points))
        if engine in ("auto", "exact"):
            return cls(points, classes, k)
        return cls(points, classes, k, *prepare(engine, points, classes, k, points.coordinates, seed))

    @cached_property
    def index(self) -> Index:
        build = self.approximation.index if self.approximation else WholeIndex
        return build(self.points, self.classes)

    def vote(self, places: Array) -> Votes:
        return self.index.vote(places, self.k)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "index"}


@stored("nearest-rows")
@dataclass(frozen=True)
class NearestRows:
    """Class scores from the k nearest source rows."""

    voters: Voters
    shares: Array  # of the classes: one more voter's worth, so that no score is infinite
    axes: Array | None  # onto which wide rows are projected
    directions_only: bool

    def __call__(self, inputs: Inputs) -> Array:
        votes = self.voters.vote(placed(inputs.numbers, self.axes, self.directions_only))
        return np.log(self.voters.k * votes.shares + self.shares)


def placed(numbers: Array, axes: Array | None, directions_only: bool) -> Array:
    places = np.where(np.isnan(numbers), 0, numbers)
    if axes is not None:
        places = places.astype(np.float64) @ axes
    if directions_only:
        places = places / np.maximum(np.linalg.norm(places, axis=1, keepdims=True), 1e-30)
    return places
