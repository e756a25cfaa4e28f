"""The ways of adapting to a target: a choice of scaling, of class shares and of structure."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dshift.adapting.structure import NEIGHBORS, Neighborhoods, neighborhood_mean, self_trained, share_factors
from dshift.arrays import Array, log_softmax, normalised
from dshift.maps.feature_map import Linear
from dshift.stored import stored

WORDS = {
    "mixed": "scaling for each domain, pooled with none",
    "aligned": "scaling for each domain",
    "estimated": "class shares re-estimated",
    "held": "class shares held to the source's",
    "smoothed": "scores averaged over near target rows",
    "self-trained": "self-training on the target's clusters",
}


class Steps(NamedTuple):
    scaling: str | None  # "mixed" or "aligned"
    shares: str | None  # "estimated" or "held"
    structure: str | None  # "smoothed" or "self-trained"

    def in_words(self) -> list[str]:
        return [WORDS[step] for step in self if step]

    @property
    def size(self) -> int:
        """How far it is from leaving the target alone."""
        return sum(step is not None for step in self) + (self.scaling == "aligned")


# Stored models refer to these by their place, so a new way goes at the end.
WAYS = [
    Steps(*steps)
    for steps in itertools.product(
        (None, "mixed", "aligned"), (None, "estimated", "held"), (None, "smoothed", "self-trained")
    )
    if not (steps[1] == "estimated" and steps[2])
    and (steps[0] != "aligned" or steps[1:] in ((None, None), ("held", None)))
]
LEAVE_ALONE = 0
FOR_CELLS = WAYS.index(Steps("mixed", None, "smoothed"))
SURE = 0.9


class Seen:
    """Some rows of a target, as the ways of adapting need them. Each form is computed when it is first asked for."""

    def __init__(
        self,
        alone: Callable[[], Array],
        aligned: Callable[[], Array],
        places: Callable[[], Array],
        neighborhoods: Callable[[], Neighborhoods] | None = None,
        cells: bool = False,
    ) -> None:
        """Without `neighborhoods`, these rows are the target's sample itself."""
        self._shares = {None: alone, "aligned": aligned, "mixed": self._mixed}
        self._known: dict[str | None, Array] = {}
        self._places, self._neighborhoods = places, neighborhoods
        self.cells = cells

    def shares(self, scaling: str | None) -> Array:
        if scaling not in self._known:
            self._known[scaling] = self._shares[scaling]()
        return self._known[scaling]

    def _mixed(self) -> Array:
        return normalised(np.sqrt(self.shares(None) * self.shares("aligned")))

    @cached_property
    def places(self) -> Array:
        """On the target's own axes."""
        return self._places()

    @cached_property
    def neighbors(self) -> Array:
        return (self._neighborhoods() if self._neighborhoods else Neighborhoods(self.places)).of(self.places)


@stored("adaptation")
@dataclass(frozen=True)
class Adaptation:
    """One way of adapting, fitted to one target."""

    way: int  # its place in WAYS
    factors: Array  # for each class
    clusters: Linear | None
    sample_shares: Array | None  # of the target's sample, to be averaged over a row's neighbours in it
    spares_rare: bool = False  # whether a row that is sure of a class too rare to fill a neighbourhood is left alone

    @classmethod
    def fit(cls, way: int, sample: Seen, prior: Array) -> "Adaptation":
        steps = WAYS[way]
        shares, factors, clusters = sample.shares(steps.scaling), np.ones(len(prior)), None
        if steps.shares:
            factors = share_factors(shares, prior, follow_target=steps.shares == "estimated")
        if steps.structure == "self-trained":
            clusters = self_trained(sample.places, np.log(normalised(shares * factors)))
        unsmoothed = cls(way, factors, clusters, None)
        return (
            cls(way, factors, clusters, unsmoothed(sample).astype(np.float32), sample.cells)
            if steps.structure
            else unsmoothed
        )

    def __call__(self, seen: Seen) -> Array:
        """Probabilities of shape (rows, classes)."""
        steps = WAYS[self.way]
        shares = seen.shares(steps.scaling)
        if steps.shares:
            shares = normalised(shares * self.factors)
        if self.clusters is not None:
            shares = 0.4 * shares + 0.6 * np.exp(log_softmax(self.clusters(seen.places)))
        if self.sample_shares is None:
            return shares
        own: Any = 0.3 if self.clusters is None else 0.5
        if self.spares_rare:
            rare = np.bincount(self.sample_shares.argmax(axis=1), minlength=shares.shape[1]) < NEIGHBORS
            own = np.where(rare[shares.argmax(axis=1)] & (shares.max(axis=1) > SURE), 1.0, own)[:, None]
        return own * shares + (1 - own) * neighborhood_mean(self.sample_shares, seen.neighbors)
