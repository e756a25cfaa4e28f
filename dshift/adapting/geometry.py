"""Where rows lie, apart from their classes: for the target's structure, and for its kind of shift."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.maps.alignment import SourceMoments
from dshift.maps.candidate import RowsFor
from dshift.maps.encoders import Encoder
from dshift.maps.feature_map import Linear
from dshift.maps.linear import leading_axes
from dshift.maps.recipe import NARROW_COLUMNS
from dshift.stored import stored

AXES = 30


@stored("row-geometry")
@dataclass(frozen=True)
class Geometry:
    inputs: tuple[str, ...]
    encoders: tuple[Encoder, ...]  # all but `layers` use the first
    source: SourceMoments

    @property
    def wide(self) -> bool:
        return len(self.source.mean) > NARROW_COLUMNS

    def encoded(self, rows_for: RowsFor) -> Array:
        return self.encoders[0].numbers(rows_for(self.inputs))

    def layers(self, rows_for: RowsFor) -> Array:
        """The rows under the scalings in which structure is sought, side by side."""
        rows = rows_for(self.inputs)
        layers = [encoder.numbers(rows) for encoder in self.encoders[1:] or self.encoders]
        return np.nan_to_num(np.hstack(layers)).astype(np.float64)


def widest_axes(layers: Array) -> Linear:
    """Onto the axes along which these rows vary most, scaled so that their total variance is one."""
    axes = leading_axes(layers, AXES) if layers.shape[1] > AXES else np.eye(layers.shape[1], max(layers.shape[1], 1))
    axes = axes / (np.sqrt((layers @ axes).var(axis=0).sum()) or 1.0)
    return Linear(axes, -layers.mean(axis=0) @ axes)
