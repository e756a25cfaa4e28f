"""A domain's labelled rows, kept so that an adapter for a later batch can learn from them too."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.maps.encoders import mean_and_variance
from dshift.stored import stored

MOVED = 0.5  # deviations by which a column's mean has plainly moved


@stored("lesson")
@dataclass(frozen=True)
class Lesson:
    numbers: Array
    texts: dict[str, Array]
    labels: Array
    mean: Array  # these two are of the whole domain at the time
    variance: Array

    def moved_to(self, batch: Array, measured: Array) -> Array:
        """The numbers as they would be read now. Of the `measured` columns, those that have moved are moved too."""
        mean, variance = mean_and_variance(batch)
        moved = measured & (self.variance > 0) & ((mean - self.mean) ** 2 > MOVED**2 * self.variance)
        stretch = np.sqrt(variance / np.where(moved, self.variance, 1))
        return np.where(moved, (self.numbers - self.mean) * stretch + mean, self.numbers)
