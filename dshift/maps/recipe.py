"""What a candidate is before it is fitted, and the rows that it is fitted on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from dshift.arrays import Array
from dshift.maps.feature_map import FeatureMap

NARROW_COLUMNS = 30


@dataclass(frozen=True)
class Sample:
    """The first rows of each table in its seeded order, holding one candidate's input columns."""

    source: Array
    labels: Array
    classes: int
    target: Array  # it has no rows if the user has none
    mean: Array  # of the whole source
    deviation: Array
    indicators: Array  # which columns encode a category
    weights: Array | None = None
    memo: dict[Any, Any] = field(default_factory=dict)  # work that candidates on the same columns share

    @property
    def wide(self) -> bool:
        return int(np.sum(~self.indicators)) > NARROW_COLUMNS


@dataclass(frozen=True)
class Recipe(ABC):
    name: str
    inputs: tuple[str, ...]

    supervised: ClassVar[bool] = False  # whether it depends on the source's labels

    @property
    def columns(self) -> list[str] | None:
        """The columns kept, if the map does nothing but keep and scale columns."""
        return None

    @abstractmethod
    def dimensions(self, width: int, classes: int) -> int:
        """The most coordinates that the map can have, given the width of its inputs."""

    @abstractmethod
    def fit(self, sample: Sample, rows: Array | None = None) -> FeatureMap:
        """The map, seeing the labels of these source rows alone (by default, of all)."""


def usable_spread(deviation: Array) -> Array:
    return np.where(deviation > 0, deviation, 1.0)
