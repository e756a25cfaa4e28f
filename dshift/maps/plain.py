"""The paper's classes of maps, which treat both domains alike: Cor_{D,K} and Proj_{D,K}."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.maps.feature_map import FeatureMap, Linear, Scale
from dshift.maps.linear import principal_axes
from dshift.maps.recipe import Recipe, Sample, usable_spread


def _scaling(sample: Sample, standardise: bool) -> Scale:
    if standardise:
        return Scale(sample.mean, usable_spread(sample.deviation))
    # Centring saves float32's precision, and a whole-number centre keeps ties between whole numbers.
    return Scale(np.round(sample.mean), np.ones_like(sample.mean))


@dataclass(frozen=True)
class Columns(Recipe):
    standardise: bool = True
    named: bool = True  # false where the columns only feed something else

    @property
    def columns(self) -> list[str] | None:
        return list(self.inputs) if self.named else None

    def dimensions(self, width: int, classes: int) -> int:
        return width

    def fit(self, sample: Sample, rows: Array | None = None) -> FeatureMap:
        chain = (_scaling(sample, self.standardise),)
        return FeatureMap(self.inputs, chain, chain)


@dataclass(frozen=True)
class Embedding(Columns):
    """An array stored with the data, whose distances are kept as they are."""

    standardise: bool = False

    @property
    def columns(self) -> None:
        return None


@dataclass(frozen=True)
class Projection(Recipe):
    """A matrix with entries in [-1, 1]: the source's principal axes, or with a seed, uniform draws."""

    size: int
    seed: tuple[int, int] | None
    standardise: bool = True

    def dimensions(self, width: int, classes: int) -> int:
        return self.size

    def fit(self, sample: Sample, rows: Array | None = None) -> FeatureMap:
        scale = _scaling(sample, self.standardise)
        if self.seed is None:
            matrix = principal_axes([scale(sample.source)], self.size)
        else:
            matrix = np.random.default_rng(self.seed).uniform(-1, 1, (len(sample.mean), self.size))
        chain = (scale, Linear(matrix, np.zeros(matrix.shape[1])))
        return FeatureMap(self.inputs, chain, chain)
