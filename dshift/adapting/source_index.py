"""The source's rows in φ̂'s embedding. They say which rows are supported, and which source rows are nearest."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.caching import cached_property
from dshift.learners.examples import Inputs
from dshift.maps.alignment import SourceMoments
from dshift.maps.encoders import Encoder
from dshift.maps.feature_map import Scale
from dshift.maps.metric import Metric
from dshift.neighbors.kdtree import KDTree
from dshift.neighbors.keys import rows_of
from dshift.selection.margins import coverage_of
from dshift.stored import stored


@stored("source-index")
@dataclass(frozen=True)
class SourceIndex:
    inputs: tuple[str, ...]
    encoder: Encoder
    moments: SourceMoments
    metric: Metric | None  # a model from before format 4 has none, and no positions: its points are a few landmarks
    points: Array
    positions: Array | None  # of the points' rows in the source's table
    near: float  # a row with a point within this is covered,
    radius: float  # and one with none within this is unsupported

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree.build(self.points)

    def embedded(self, rows: Inputs, alignment: Scale | None) -> Array:
        """`rows` are under its encoder."""
        if alignment is not None:
            rows = Inputs(alignment.in_single_precision(rows.numbers), rows.codes)
        if self.metric:
            return self.metric(rows)
        numbers = np.nan_to_num(rows.numbers) if rows.numbers.shape[1] else np.zeros((len(rows), 1))
        return np.ascontiguousarray(numbers, np.float32)

    def supports(self, points: Array) -> Array:
        return self._tree.within(points, self.radius)

    def coverage(self, points: Array) -> float:
        return coverage_of(self._tree.within(points, self.near))

    def nearest(self, points: Array, k: int) -> Array:
        """Positions in the source, of shape (points, k), nearest first."""
        assert self.positions is not None
        keys = self._tree.search(points, min(k, len(self.points)))
        return self.positions[rows_of(np.sort(keys, axis=1))].astype(np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
