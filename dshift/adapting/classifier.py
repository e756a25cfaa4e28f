"""The classifier: a committee fitted to the source, and an adapter for each domain of the target."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from dshift.adapting.adapter import Adapter
from dshift.adapting.baseline import Baseline, SourceSample
from dshift.adapting.committee import Committee
from dshift.adapting.domain_rows import DomainRows
from dshift.adapting.geometry import Geometry
from dshift.adapting.refitting import Refitter
from dshift.adapting.source_index import SourceIndex
from dshift.adapting.spaces import Space
from dshift.adapting.strategies import STRATEGIES
from dshift.adapting.validation import Validation
from dshift.arrays import Array, groups_of, normalised
from dshift.maps.candidate import RowsFor
from dshift.maps.encoders import mean_and_variance
from dshift.maps.feature_map import Side
from dshift.stored import stored

NO_DOMAIN = 0  # the key of a target that is one unnamed domain
UNKNOWN = -1  # the place of a domain that has no adapter


class Prediction(NamedTuple):
    codes: Array
    proba: Array
    supported: Array

    @property
    def confidence(self) -> Array:
        return self.proba[np.arange(len(self.codes)), self.codes]


def some_rows(rows_for: RowsFor, rows: Array | slice) -> RowsFor:
    taken = cache(lambda inputs: rows_for(inputs)[rows])
    return lambda inputs: taken(tuple(inputs))


@stored("target-domains")
@dataclass(frozen=True)
class TargetDomains:
    """Which of the target's domains a row belongs to."""

    keys: Array
    means: Array  # (domains, encoded columns)
    variances: Array

    @classmethod
    def of(cls, keys: Sequence[int], samples: Sequence[Array], width: int) -> "TargetDomains":
        moments = np.array([mean_and_variance(sample) for sample in samples], np.float32).reshape(len(keys), 2, width)
        return cls(np.array(keys, np.int64), moments[:, 0], moments[:, 1] + np.float32(0.05))

    def places(self, geometry: Geometry, rows_for: RowsFor, keys: Array | None) -> Array:
        """By the row's own key. Without one, it is the domain under whose means and variances the row is likeliest."""
        if not len(self.keys) or (len(self.keys) == 1 and (keys is None or self.keys[0] == NO_DOMAIN)):
            return np.full(len(rows_for(geometry.inputs)), 0 if len(self.keys) else UNKNOWN)
        if keys is not None:
            order = np.argsort(self.keys)
            nearest = order[np.minimum(np.searchsorted(self.keys, keys, sorter=order), len(order) - 1)]
            return np.where(self.keys[nearest] == keys, nearest, UNKNOWN)
        numbers = np.nan_to_num(geometry.encoded(rows_for)).astype(np.float64)
        precisions = 1 / self.variances.astype(np.float64)
        constant = (self.means**2 * precisions - np.log(precisions)).sum(axis=1)
        return (numbers**2 @ precisions.T - 2 * numbers @ (self.means * precisions).T + constant).argmin(axis=1)


@stored("shift-classifier")
@dataclass(frozen=True)
class Classifier:
    committee: Committee
    aligned_committee: Committee | None  # fitted with each of the source's domains aligned, if it has several
    geometry: Geometry
    space: Space
    validation: Validation
    baseline: Baseline
    domains: TargetDomains
    strategies: tuple[int, ...]  # that may be taken
    adapters: tuple[Adapter, ...] = ()
    refitter: Refitter | None = None
    index: SourceIndex | None = None
    sample: SourceSample | None = None
    adapting: str = "auto"  # as --adapt says
    calibration: float = 1.0  # the temperature for rows that have no adapter

    @cached_property
    def prior(self) -> Array:
        return np.exp(self.committee.log_prior)

    @property
    def committees(self) -> list[Committee]:
        return [self.committee, *filter(None, [self.aligned_committee])]

    @property
    def can_adapt(self) -> bool:
        return any(map(self.space.suits, STRATEGIES[1:]))

    def adapter_at(self, place: int) -> Adapter:
        return Adapter.left_alone(len(self.prior), self.calibration) if place == UNKNOWN else self.adapters[place]

    def rows(self, rows_for: RowsFor, adapter: Adapter) -> DomainRows:
        return DomainRows(rows_for, adapter, self.committee, self.committees[-1], self.geometry, self.index)

    def by_domain(self, rows_for: RowsFor, places: Array) -> Iterator[tuple[Array, DomainRows]]:
        for rows in groups_of(places):
            taken = rows_for if len(rows) == len(places) else some_rows(rows_for, rows)
            yield rows, self.rows(taken, self.adapter_at(places[rows[0]]))

    def predict(self, rows_for: RowsFor, keys: Array | None = None) -> Prediction:
        """`keys` are of the rows' domains, if the table names them."""
        places = self.domains.places(self.geometry, rows_for, keys)
        proba, supported = np.empty((len(places), len(self.prior)), np.float32), np.empty(len(places), bool)
        for rows, domain in self.by_domain(rows_for, places):
            proba[rows], supported[rows] = self.space.predict(domain)
        # Rounding to single precision removes what the size of a batch does to the last bits.
        exact = normalised(proba.astype(np.float64))
        return Prediction(exact.argmax(axis=1), exact, supported)

    def embed(self, rows_for: RowsFor, side: Side, keys: Array | None = None) -> Array:
        """The rows in the space that source and target share."""
        places = self.domains.places(self.geometry, rows_for, keys)
        places = places if side == "target" else np.full_like(places, UNKNOWN)
        return self._of_each_row(rows_for, places, lambda domain: self.space.coordinates(domain, side))

    def neighbors(self, rows_for: RowsFor, k: int, keys: Array | None = None) -> Array:
        """The positions in the source of each row's nearest rows in φ̂'s embedding."""
        assert self.index
        places = self.domains.places(self.geometry, rows_for, keys)
        return self.index.nearest(self._of_each_row(rows_for, places, lambda domain: domain.points), k)

    def _of_each_row(self, rows_for: RowsFor, places: Array, function: Callable[[DomainRows], Array]) -> Array:
        domains = list(self.by_domain(rows_for, places))
        answers = np.concatenate([function(domain) for _, domain in domains])
        return answers[np.argsort(np.concatenate([rows for rows, _ in domains]))]
