"""A model's target side: all that was fitted to one domain of the target."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dshift.adapting.corrections import Corrections, Shown
from dshift.adapting.novelty import Novelty
from dshift.adapting.steps import LEAVE_ALONE, WAYS, Adaptation, Seen, Steps
from dshift.adapting.structure import Neighborhoods
from dshift.adapting.trials import POWERS, sharpened
from dshift.arrays import Array
from dshift.maps.feature_map import Linear, Scale
from dshift.selection.target_error import TargetError
from dshift.stored import stored


@stored("side")
@dataclass(frozen=True)
class Side:
    adaptations: tuple[Adaptation, ...]  # the best first. Labels may keep several in play
    weights: Array
    power: int = 0  # its place in POWERS
    alignments: tuple[Scale, ...] = ()  # for each map of the aligned committee
    geometry_alignment: Scale | None = None
    axes: Linear | None = None  # these two are kept only if something uses the target's structure
    sample_places: Array | None = None
    corrections: Corrections | None = None
    measured: tuple[TargetError, float] | None = None  # the error on its labels, and its mean doubt at the time
    novelty: Novelty = field(default_factory=Novelty)

    @classmethod
    def left_alone(cls, classes: int) -> "Side":
        return cls((Adaptation(LEAVE_ALONE, np.ones(classes), None, None),), np.ones(1))

    @property
    def steps(self) -> Steps:
        return WAYS[self.adaptations[0].way]

    @cached_property
    def neighborhoods(self) -> Neighborhoods:
        assert self.sample_places is not None
        return Neighborhoods(self.sample_places)

    def aligned(self, encoded: Array) -> Array:
        """Rows in the geometry's columns, moved to the source."""
        return encoded if self.geometry_alignment is None else self.geometry_alignment(encoded)

    def shown(self, seen: Seen) -> Shown:
        return Shown(self._adapted(seen), seen.shares(None), seen.places, lambda: seen.neighbors)

    def _adapted(self, seen: Seen) -> Array:
        shares = [weight * adaptation(seen) for weight, adaptation in zip(self.weights, self.adaptations, strict=True)]
        return sharpened(sum(shares[1:], shares[0]), POWERS[self.power])

    def __call__(self, seen: Seen) -> Array:
        return self.corrections(self.shown(seen)) if self.corrections else self._adapted(seen)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "neighborhoods"}
