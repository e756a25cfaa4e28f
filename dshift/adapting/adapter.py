"""An adapter: all that was fitted to one domain of the target."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dshift.adapting.corrections import Corrections
from dshift.adapting.refitting import REFITTED, Refit
from dshift.adapting.strategies import LEAVE_ALONE, Adaptation
from dshift.adapting.structure import Neighborhoods
from dshift.arrays import Array
from dshift.caching import cached_property
from dshift.maps.feature_map import Linear, Scale
from dshift.selection.target_error import TargetError
from dshift.stored import stored


@stored("side")
@dataclass(frozen=True)
class Adapter:
    adaptations: tuple[Adaptation, ...]  # the best first
    weights: Array
    temperature: float = 1.0  # before the refit. Only a model from before format 4 sets it
    refit: Refit | None = None
    refit_share: float = 0.0
    alignments: tuple[Scale, ...] = ()  # for each map of the aligned committee
    geometry_alignment: Scale | None = None
    axes: Linear | None = None  # these two are kept only if something uses the target's structure
    sample_places: Array | None = None
    corrections: Corrections | None = None
    measured: tuple[TargetError, float] | None = None  # the error on its labels, and its mean doubt at the time
    novelty: Any = None  # what the model's space keeps of this domain
    index_alignment: Scale | None = None
    calibration: float = 1.0  # the last temperature, at which the probabilities expect the estimated error

    @classmethod
    def left_alone(cls, classes: int, calibration: float = 1.0) -> "Adapter":
        return cls((Adaptation(LEAVE_ALONE, np.ones(classes), None, None),), np.ones(1), calibration=calibration)

    @property
    def number(self) -> int:
        """Of its best strategy."""
        return self.adaptations[0].number

    @property
    def aligns(self) -> bool:
        return bool(self.adaptations[0].strategy.scaling)

    @property
    def adapts(self) -> bool:
        return bool(self.corrections or self.refit_share or self.number != LEAVE_ALONE)

    def in_words(self) -> list[str]:
        return [*self.adaptations[0].strategy.in_words(), *(REFITTED.in_words() if self.refit_share else ())]

    @cached_property
    def neighborhoods(self) -> Neighborhoods:
        assert self.sample_places is not None
        return Neighborhoods(self.sample_places)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "neighborhoods"}
