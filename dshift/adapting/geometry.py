"""Where rows lie, apart from their classes: for the target's structure, for its kind of shift, and for support."""

from dataclasses import dataclass

import numpy as np

from dshift.adapting.novelty import ClassSpace
from dshift.arrays import Array, gaps_to
from dshift.maps.alignment import SourceMoments
from dshift.maps.encoders import Encoder
from dshift.maps.feature_map import Linear, Scale
from dshift.maps.fits import leading_axes
from dshift.maps.scored import RowsFor
from dshift.stored import stored

AXES = 30
LANDMARKS = 64


@stored("geometry")
@dataclass(frozen=True)
class Geometry:
    inputs: tuple[str, ...]
    encoders: tuple[Encoder, ...]  # all but `layers` use the first
    source: SourceMoments
    class_means: Array  # less the source's mean
    landmarks: Array  # source rows, spread out so that every source row has one near it
    radius: float  # a row with no landmark within this is unsupported
    classes: ClassSpace | None = None  # where rows that are unlike every class are looked for

    @classmethod
    def of(
        cls,
        inputs: tuple[str, ...],
        encoders: tuple[Encoder, ...],
        rows: Array,
        labels: Array,
        classes: int,
        domains: Array,
        by_class: bool = False,
    ) -> "Geometry":
        encoded = encoders[0].numbers(rows)
        source, numbers = (
            SourceMoments.of(encoded, domains, labels if by_class else None),
            np.nan_to_num(encoded).astype(np.float64),
        )
        means = np.zeros((classes, numbers.shape[1]))
        np.add.at(means, labels, numbers - source.mean)
        means /= np.maximum(np.bincount(labels, minlength=classes), 1)[:, None]
        landmarks = _landmarks(numbers[::2], means[np.unique(labels)][:LANDMARKS] + source.mean)
        gaps = gaps_to(numbers[1::2] if len(numbers) > 1 else numbers, landmarks)
        space = ClassSpace.of(source.centres, encoded, labels, classes) if source.centres else None
        return cls(inputs, encoders, source, means, landmarks, max(1.5 * float(np.quantile(gaps, 0.99)), 0.5), space)

    def encoded(self, rows_for: RowsFor) -> Array:
        return self.encoders[0].numbers(rows_for(self.inputs))

    def layers(self, rows_for: RowsFor) -> Array:
        """The rows under the scalings in which structure is sought, side by side."""
        rows = rows_for(self.inputs)
        return np.nan_to_num(
            np.hstack([encoder.numbers(rows) for encoder in self.encoders[1:] or self.encoders])
        ).astype(np.float64)

    def supports(self, encoded: Array, alignment: Scale | None) -> Array:
        numbers = encoded.astype(np.float64) if alignment is None else alignment(encoded)
        return gaps_to(np.where(np.isnan(numbers), 0, numbers), self.landmarks) <= self.radius


def own_axes(layers: Array) -> Linear:
    """Onto the axes along which these rows vary most."""
    axes = leading_axes(layers, AXES) if layers.shape[1] > AXES else np.eye(layers.shape[1], max(layers.shape[1], 1))
    return Linear(axes, -layers.mean(axis=0) @ axes)


def _landmarks(numbers: Array, means: Array) -> Array:
    """The classes' means, and then each time the row farthest from all so far."""
    chosen, gaps = list(means), gaps_to(numbers, means)
    for _ in range(min(LANDMARKS // 2, len(numbers))):
        chosen.append(numbers[gaps.argmax()])
        gaps = np.minimum(gaps, gaps_to(numbers, chosen[-1][None]))
    return np.array(chosen)
